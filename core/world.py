"""The workers of a run, and the collectives between them. One process is a world of one."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    hosts: dist.ProcessGroup | None = None  # for host values, so that exchanging them never waits for a GPU

    def sum(self, x: Tensor) -> Tensor:
        """Carries gradients."""
        return x if self.size == 1 else _Sum.apply(x)

    def mean(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else self.sum(x) / self.size

    def max(self, x: Tensor) -> Tensor:
        return x.detach() if self.size == 1 else _all_reduce(x.detach(), dist.ReduceOp.MAX)

    def gather(self, x: Tensor, micro_steps: int = 1) -> Tensor:
        """All workers' rows in global order: by micro-step, then by worker. Carries gradients."""
        if self.size == 1:
            return x
        return _Gather.apply(x, self.rank, self.size).unflatten(1, (micro_steps, -1)).transpose(0, 1).flatten(0, 2)

    def any(self, *flags: bool) -> list[bool]:
        votes = torch.tensor(flags, dtype=torch.int32)
        if self.size > 1:
            dist.all_reduce(votes, group=self.hosts)
        return votes.bool().tolist()

    def collect(self, value: Any) -> list[Any]:
        """Every worker's host value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values


def _all_reduce(x: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, operation)
    return total


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _all_reduce(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _all_reduce(grad)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rank: int, size: int) -> Tensor:
        ctx.rank = rank
        everyone = x.new_empty(size, *x.shape)
        dist.all_gather(list(everyone), x.contiguous())
        return everyone

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # Every worker's loss used this worker's rows.
        return _all_reduce(grad)[ctx.rank], None, None

"""The workers of a run, and the collectives between them. One process is a world of one.

Every method of `World` is a collective: all workers must call it in the same order, or they deadlock.

Shapes: W is the number of workers, and b the number of examples on one worker.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from untaught.data_pipeline.base.devices import to_device

_MOST_WORKERS_FOR_ONE_ROUND = 8

_exchanging = True


@contextmanager
def no_exchange() -> Iterator[None]:
    """Within it, collectives on the device give tensors of the right shapes without reaching any other worker.

    It is for trial passes: one worker can fail in such a pass, and the others are not left waiting for it.
    """
    global _exchanging
    was_exchanging = _exchanging
    _exchanging = False
    try:
        yield
    finally:
        _exchanging = was_exchanging


@dataclass(frozen=True)
class World:
    """This worker's place among the others. With one worker, every collective is the identity."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    hosts: dist.ProcessGroup | None = None  # for host values, so that exchanging them never waits for a GPU

    def sum(self, x: Tensor) -> Tensor:
        """The element-wise sum over workers, with gradients."""
        if self.size == 1:
            return x
        if torch.compiler.is_compiling():
            return _compilable_sum(x)
        return _Sum.apply(x)

    def sum_in_place(self, x: Tensor) -> Tensor:
        """Overwrites a contiguous tensor with its sum over workers, without gradients."""
        if self.size > 1 and _exchanging:
            dist.all_reduce(x)
        return x

    def sum_of_few(self, x: Tensor) -> Tensor:
        """`sum` without gradients, for a tensor so small that only the latency counts.

        Among a few CPUs, each sends all of it to every other. That is one round, where Gloo's ring takes several.
        """
        if not (1 < self.size <= _MOST_WORKERS_FOR_ONE_ROUND and self.device.type == "cpu" and _exchanging):
            return self.sum(x.detach())
        one_each = [1] * self.size
        return self.exchange(x.detach().expand(self.size, *x.shape), one_each, one_each).sum(0)

    def mean(self, x: Tensor) -> Tensor:
        """The element-wise mean over workers, with gradients."""
        if self.size == 1:
            return x
        return self.sum(x) / self.size

    def max(self, x: Tensor) -> Tensor:
        """The element-wise maximum over workers, without gradients."""
        if self.size == 1:
            return x.detach()
        return _all_reduce(x.detach(), dist.ReduceOp.MAX)

    def gather(self, x: Tensor, micro_steps: int = 1) -> Tensor:
        """From [b, ...] to [W * b, ...], with gradients, in the global batch's order: by micro-step, then by worker."""
        if self.size == 1:
            return x
        by_worker = _Gather.apply(x, self.rank, self.size)  # [W, b, ...]
        by_micro_step = by_worker.unflatten(1, (micro_steps, -1)).transpose(0, 1)  # [micro_steps, W, micro_batch, ...]
        return by_micro_step.flatten(0, 2)

    def move_rows(self, x: Tensor, places: Tensor) -> Tensor:
        """Permutes the examples of all workers, without gradients.

        `x` is [b, ...], and `places` is a permutation [W * b] on the host, the same on every worker. The example at
        global position i moves to position `places[i]`.
        """
        per_worker = len(x)
        destinations = places.view(self.size, per_worker)[self.rank]  # [b] where each of this worker's examples goes
        origins = places.argsort().view(self.size, per_worker)[self.rank]  # [b] where each new one comes from

        # With the channels last, images stay in that memory format and are contiguous for NCCL.
        channel_dim = min(1, x.ndim - 1)
        by_destination = to_device(destinations.argsort(), x.device)
        moved = x.detach().movedim(channel_dim, -1).index_select(0, by_destination)
        if _exchanging and _any_changes_worker(places, per_worker):
            moved = self._all_to_all(moved, senders=origins // per_worker, receivers=destinations // per_worker)
        return moved.movedim(-1, channel_dim)

    def _all_to_all(self, outgoing: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        """`outgoing` is sorted by destination. `senders` [b] has the worker that fills each position of the result."""
        incoming_counts = senders.bincount(minlength=self.size).tolist()
        outgoing_counts = receivers.bincount(minlength=self.size).tolist()
        incoming = self.exchange(outgoing, outgoing_counts, incoming_counts)
        # The examples arrive sorted by their sender, and then by their position here.
        arrival_of_position = senders.argsort(stable=True).argsort()
        return incoming.index_select(0, to_device(arrival_of_position, outgoing.device))

    def exchange(self, outgoing: Tensor, outgoing_counts: list[int], incoming_counts: list[int]) -> Tensor:
        """Sends consecutive rows to each worker in turn, and returns those that arrive, by sender. No gradients.

        The counts are by rank. A tensor on the host is exchanged among the hosts.
        """
        if self.size == 1:
            return outgoing
        incoming = outgoing.new_empty(sum(incoming_counts), *outgoing.shape[1:])
        if _exchanging:
            group = None if outgoing.device.type == self.device.type else self.hosts
            dist.all_to_all_single(incoming, outgoing.contiguous(), incoming_counts, outgoing_counts, group)
        return incoming

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether it is true on any worker. It runs on the hosts."""
        votes = torch.tensor(flags, dtype=torch.int32)
        if self.size > 1:
            dist.all_reduce(votes, group=self.hosts)
        return votes.bool().tolist()

    def barrier(self) -> None:
        """Returns once every worker's host has come here. It does not wait for any GPU."""
        self.any(False)

    def collect(self, value: Any) -> list[Any]:
        """Every worker's picklable value, by rank. It runs on the hosts."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values


def _any_changes_worker(places: Tensor, per_worker: int) -> bool:
    workers_before = torch.arange(len(places)) // per_worker
    workers_after = places // per_worker
    return not workers_after.equal(workers_before)


def _all_reduce(x: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    if _exchanging:
        dist.all_reduce(total, operation)
    return total


@torch.library.custom_op("untaught::sum_over_workers", mutates_args=())
def _compilable_sum(x: Tensor) -> Tensor:
    """The compiler neither looks inside this operator nor repeats it in the backward pass."""
    return _all_reduce(x)


_compilable_sum.register_fake(lambda x: x.new_empty(x.shape))
_compilable_sum.register_autograd(lambda ctx, grad: _compilable_sum(grad))


# PyTorch has deprecated its own collectives with gradients, so these two stand here.


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _all_reduce(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _all_reduce(grad)


class _Gather(torch.autograd.Function):
    """From [b, ...] to [W, b, ...]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rank: int, size: int) -> Tensor:
        ctx.rank = rank
        if not _exchanging:
            return x.expand(size, *x.shape).clone()
        gathered = x.new_empty(size, *x.shape)
        dist.all_gather(list(gathered), x.contiguous())
        return gathered

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # Every worker's loss has used this worker's examples, so their gradients add up.
        return _all_reduce(grad)[ctx.rank], None, None

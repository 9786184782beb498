"""BatchNorm whose statistics span fixed groups of the global batch, whatever the layout."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from untaught.core.grouping import Grouping
from untaught.core.surgery import replace_layers
from untaught.core.synced_norm import SyncedBatchNorm, native_statistics_are_rough
from untaught.core.world import World
from untaught.data_pipeline.devices import to_device
from untaught.data_pipeline.errors import UserError


class NormGroups:
    """Takes over a model's BatchNorm layers, tells them their groups, and moves their running statistics."""

    def __init__(self, model: nn.Module, world: World, batch_size: int, micro_batch: int, norm_batch: int) -> None:
        self._world, self._rows = world, torch.arange(world.size * micro_batch)
        self._micro_step = self.current = Grouping(self._rows // norm_batch, norm_batch, world)
        self._whole_batch = Grouping(torch.zeros(batch_size, dtype=torch.long), batch_size, world)
        self.recording = True
        self._momenta: Tensor | None = None
        replace_layers(model, self._substitute)
        self._layers = [layer for layer in model.modules() if isinstance(layer, GroupedBatchNorm)]

    def _substitute(self, name: str, layer: nn.Module) -> nn.Module | None:
        if not isinstance(layer, _BatchNorm):
            return None
        known = (
            _BatchNorm.forward,
            nn.SyncBatchNorm.forward,
            BatchNormAct2d.forward,
            GroupedBatchNorm.forward,
        )
        if type(layer).forward not in known or layer.momentum is None:
            raise UserError(
                f"{name} is a {type(layer).__name__} with its own forward or no momentum, so its statistics cannot "
                "be synchronised. Use one of PyTorch's BatchNorm layers there."
            )
        return GroupedBatchNorm(layer, self)

    @contextmanager
    def _using(self, grouping: Grouping, recording: bool = True) -> Iterator[None]:
        before = (self.current, self.recording)
        self.current, self.recording = grouping, self.recording and recording
        try:
            yield
        finally:
            self.current, self.recording = before

    def as_now(self) -> Callable[[], AbstractContextManager[None]]:
        """For running a layer again later, with the present groups and without counting it twice."""
        return partial(self._using, self.current, recording=False)

    def whole_batch(self) -> AbstractContextManager[None]:
        return self._using(self._whole_batch)

    def split(self, size: int, shuffle: torch.Generator | None) -> AbstractContextManager[None]:
        """Cuts each `norm_batch` into at least two groups, where it can, and permutes them within it."""
        block = self._micro_step.size
        size = max((n for n in range(2, min(size, block // 2) + 1) if block % n == 0), default=block)
        places = self._rows.view(-1, block)
        if shuffle is not None:
            places = places[:, torch.randperm(block, generator=shuffle)]
        return self._using(Grouping(places.flatten() // size, size, self._world))

    def other_buffers(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """The model's buffers that `commit` does not look after."""
        own = {buffer for layer in self._layers for buffer in layer.buffers()}
        return ((name, buffer) for name, buffer in model.named_buffers() if buffer not in own)

    def commit(self, finite: Tensor) -> None:
        """Moves the running statistics once, towards their mean over the step's groups and calls."""
        if not (layers := [layer for layer in self._layers if layer.running_mean is not None]):
            return
        # All layers side by side, or a GPU would get hundreds of tiny launches.
        tallies, widths = [layer.tally for layer in layers], [layer.num_features for layer in layers]
        tally = self._world.mean(torch.cat(tallies, 1))
        if self._momenta is None:
            momenta = torch.tensor([layer.momentum for layer in layers], dtype=tally.dtype)
            self._momenta = to_device(momenta.repeat_interleave(torch.tensor(widths)), tally.device)
        moves = finite & (tally[2] > 0)
        for name, total in zip(("running_mean", "running_var"), tally, strict=False):
            running = torch.cat(buffers := [getattr(layer, name) for layer in layers])
            moved = torch.where(moves, running.lerp(total / tally[2], self._momenta), running)
            torch._foreach_copy_(buffers, moved.split(widths))
        counts = [part[0] for part in moves.long().split(widths)]
        torch._foreach_add_([layer.num_batches_tracked for layer in layers], counts)
        torch._foreach_zero_(tallies)


class GroupedBatchNorm(nn.Module):
    """Stands in for a BatchNorm layer, with the same state."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    tally: Tensor  # [3, features] over this step's calls: the sums of means, of unbiased variances and of ones

    def __init__(self, layer: Any, groups: NormGroups) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = layer.num_features, layer.eps, layer.momentum
        for name in ("weight", "bias"):
            self.register_parameter(name, getattr(layer, name))
        for name in ("running_mean", "running_var", "num_batches_tracked"):
            self.register_buffer(name, getattr(layer, name))
        for name, child in layer.named_children():  # timm's dropout and activation, in their order
            self.add_module(name, child)
        self.groups = groups
        tally = None if layer.running_mean is None else layer.running_mean.new_zeros(3, layer.num_features)
        self.register_buffer("tally", tally, persistent=False)

    def reset_parameters(self) -> None:
        for name, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            if getattr(self, name) is not None:
                nn.init.constant_(getattr(self, name), value)

    def forward(self, x: Tensor) -> Tensor:
        tracked = self.running_mean is not None
        if self.training or not tracked:
            x, statistics = self._normalise(x, self.groups.current)
            if tracked and self.groups.recording:
                self.tally.add_(F.pad(statistics, (0, 0, 0, 1), value=1))
        else:
            x = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        for child in self.children():
            x = child(x)
        return x

    def _normalise(self, x: Tensor, grouping: Grouping) -> tuple[Tensor, Tensor]:
        parts = grouping.split(x)
        if grouping.shared or (native_statistics_are_rough(x) and not torch.compiler.is_compiling()):
            *parts, statistics = SyncedBatchNorm.apply(grouping, self.eps, self.weight, self.bias, *parts)
            return grouping.join(parts), statistics
        # With momentum 1, the native kernel hands back each group's statistics.
        dtype = torch.promote_types(x.dtype, torch.float32)
        found = [[x.new_zeros(self.num_features, dtype=dtype) for _ in range(2)] for _ in parts]
        parts = [
            F.batch_norm(part, mean, var, self.weight, self.bias, training=True, momentum=1.0, eps=self.eps)
            for part, (mean, var) in zip(parts, found, strict=True)
        ]
        statistics = [torch.stack(both) for both in found]
        return grouping.join(parts), statistics[0] if len(parts) == 1 else torch.stack(statistics).mean(0)

"""BatchNorm whose statistics span fixed groups of the global batch, whatever the layout.

With PyTorch's layer, the number of workers and the micro-batch size would decide what a statistic is taken over, and
the running statistics would move at every call. Here a group is `norm_batch` examples, and they move once a step.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from untaught.core.base.world import World
from untaught.core.layers.norm_groups import Grouping
from untaught.core.layers.norm_statistics import SUM_SCALE, StatisticSums
from untaught.core.layers.replace import replace_layers
from untaught.core.layers.synced_norm import batch_norm_by_formula, native_statistics_are_rough, synced_batch_norm
from untaught.data_pipeline.base.accelerated import accelerated
from untaught.data_pipeline.base.devices import to_device
from untaught.data_pipeline.base.errors import UserError

SUM_BUFFERS = ("mean_sum", "variance_sum", "call_sum")  # the buffers that hold a layer's `StatisticSums`
_KNOWN_FORWARDS = (_BatchNorm.forward, nn.SyncBatchNorm.forward, BatchNormAct2d.forward)


class NormGroups:
    """Replaces a model's BatchNorm layers, sets their groups, and moves their running statistics.

    Attributes:
        current: The groups that every layer uses at present. The context managers below change them for a while.
    """

    def __init__(self, model: nn.Module, world: World, batch_size: int, micro_batch: int, norm_batch: int) -> None:
        self._world = world
        self._norm_batch = norm_batch
        self._examples = torch.arange(world.size * micro_batch)  # of one micro-step, on all workers
        self.current = Grouping(self._examples // norm_batch, norm_batch, world)
        self._whole_batch = Grouping(torch.zeros(batch_size, dtype=torch.long), batch_size, world)
        self._consecutive: dict[int, Grouping] = {}  # by size
        self._momenta: Tensor | None = None
        replace_layers(model, self._replacement)
        self._layers = [layer for layer in model.modules() if isinstance(layer, GroupedBatchNorm)]

    def whole_batch(self) -> AbstractContextManager[None]:
        """Within it, the global batch is one group. This is for layers that run in a method's `loss`."""
        return self._using(self._whole_batch)

    def split(self, size: int, shuffle: torch.Generator | None) -> AbstractContextManager[None]:
        """Within it, each `norm_batch` is cut into at least two groups of at most `size`, where it divides so.

        With `shuffle`, the examples are dealt into those groups at random, as in MoCo.
        """
        size = self._subgroup_size(size)
        if shuffle is not None:
            return self._using(Grouping(self._shuffled_positions(shuffle) // size, size, self._world))
        if size not in self._consecutive:
            self._consecutive[size] = Grouping(self._examples // size, size, self._world)
        return self._using(self._consecutive[size])

    @torch.no_grad()
    def shuffled(self, network: Callable[[Tensor], Tensor], x: Tensor, size: int, shuffle: torch.Generator) -> Tensor:
        """`network(x)` within `split(size, shuffle)`, without a gradient.

        It is faster, since the examples move to their groups once instead of being sorted by every layer.
        """
        if len(x) * self._world.size != len(self._examples):
            raise UserError(f"step.shuffled takes one row per example, not {len(x)}. Give it one view at a time.")
        if not self._layers:
            return network(x)
        positions = self._shuffled_positions(shuffle)
        with self.split(size, None):
            output = network(self._world.move_rows(x, positions))
        return self._world.move_rows(output, positions.argsort())

    def remember_groups(self) -> Callable[[], AbstractContextManager[None]]:
        """Returns a way back to the present groups, for running a layer again later."""
        return partial(self._using, self.current)

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Calls within it leave no trace in the running statistics.

        The layers still record them, and that is undone afterwards: a recomputed block must run exactly as it first
        did, whether it is compiled or not.
        """
        buffers = [buffer for layer in self._tracking_layers() for buffer in layer.sums]
        if not buffers:
            yield
            return
        before = torch.cat(buffers).split([len(buffer) for buffer in buffers])  # One launch copies them all.
        yield
        torch._foreach_copy_(buffers, before)

    def commit(self, finite: Tensor) -> None:
        """Moves the running statistics once, towards their mean over the step's groups and calls.

        Nothing moves unless `finite`, a flag on the device, is true. This is a collective: every worker must call it.
        """
        layers = self._tracking_layers()
        if not layers:
            return
        # All layers' channels are laid side by side, or a GPU would get hundreds of tiny launches.
        widths = [layer.num_features for layer in layers]
        buffers = [getattr(layer, name) for name in SUM_BUFFERS for layer in layers]
        means, variances, calls = self._world.mean(torch.cat(buffers).view(3, -1))  # each [channels]
        momenta = self._momentum_by_channel(layers, like=means)
        moves = finite & (calls > 0)

        def move(running_buffers: list[Tensor], sums: Tensor) -> None:
            running = torch.cat(running_buffers)
            moved = torch.where(moves, running.lerp(sums / calls, momenta), running)
            torch._foreach_copy_(running_buffers, moved.split(widths))

        move([layer.running_mean for layer in layers], means)
        move([layer.running_var for layer in layers], variances)
        increments = [channels[0] for channels in moves.long().split(widths)]
        torch._foreach_add_([layer.num_batches_tracked for layer in layers], increments)
        torch._foreach_zero_(buffers)

    def other_buffers(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """The model's buffers that `commit` does not look after."""
        own = {buffer for layer in self._layers for buffer in layer.buffers()}
        return ((name, buffer) for name, buffer in model.named_buffers() if buffer not in own)

    def _replacement(self, name: str, layer: nn.Module) -> nn.Module | None:
        if isinstance(layer, GroupedBatchNorm):  # The model has been in another run, whose groups no longer apply.
            return GroupedBatchNorm(layer, self)
        if not isinstance(layer, _BatchNorm):
            return None
        if type(layer).forward not in _KNOWN_FORWARDS or layer.momentum is None:
            raise UserError(
                f"{name} is a {type(layer).__name__} with its own forward or no momentum, so its statistics cannot "
                "be synchronised. Use one of PyTorch's BatchNorm layers there."
            )
        return GroupedBatchNorm(layer, self)

    @contextmanager
    def _using(self, grouping: Grouping) -> Iterator[None]:
        before = self.current
        self.current = grouping
        try:
            yield
        finally:
            self.current = before

    def _subgroup_size(self, at_most: int) -> int:
        """The largest size from 2 up that divides `norm_batch` into several groups, or else `norm_batch` itself."""
        largest = min(at_most, self._norm_batch // 2)
        for size in range(largest, 1, -1):
            if self._norm_batch % size == 0:
                return size
        return self._norm_batch

    def _shuffled_positions(self, shuffle: torch.Generator) -> Tensor:
        """A new position for each example. Every `norm_batch` gets the same permutation, whatever the layout."""
        permutation = torch.randperm(self._norm_batch, generator=shuffle)
        return self._examples.view(-1, self._norm_batch)[:, permutation].flatten()

    def _tracking_layers(self) -> list["GroupedBatchNorm"]:
        return [layer for layer in self._layers if layer.running_mean is not None]

    def _momentum_by_channel(self, layers: list["GroupedBatchNorm"], like: Tensor) -> Tensor:
        if self._momenta is None:
            momenta = torch.tensor([layer.momentum for layer in layers], dtype=like.dtype)
            widths = torch.tensor([layer.num_features for layer in layers])
            self._momenta = to_device(momenta.repeat_interleave(widths), like.device)
        return self._momenta


class GroupedBatchNorm(nn.Module):
    """Replaces a BatchNorm layer. It shares that layer's tensors, and has the same `state_dict`.

    In training it normalises each of `groups.current` on its own, and adds the statistics to `sums`.
    """

    weight: Tensor | None
    bias: Tensor | None
    # These are None in a layer that tracks no running statistics.
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    mean_sum: Tensor
    variance_sum: Tensor
    call_sum: Tensor

    def __init__(self, layer: Any, groups: NormGroups) -> None:
        super().__init__()
        self.num_features = layer.num_features
        self.eps = layer.eps
        self.momentum = layer.momentum
        self.groups = groups
        self.keeps_statistics: bool = getattr(layer, "keeps_statistics", False)  # True in a frozen part of a backbone
        for name in ("weight", "bias"):
            self.register_parameter(name, getattr(layer, name))
        for name in ("running_mean", "running_var", "num_batches_tracked"):
            self.register_buffer(name, getattr(layer, name))
        for name in SUM_BUFFERS:
            zeros = None if layer.running_mean is None else torch.zeros_like(layer.running_mean)
            self.register_buffer(name, zeros, persistent=False)
        for name, child in layer.named_children():  # timm's layer has a dropout and an activation, in this order.
            self.add_module(name, child)

    @property
    def sums(self) -> StatisticSums:
        """What the layer has seen since the last `NormGroups.commit`."""
        return StatisticSums(self.mean_sum, self.variance_sum, self.call_sum)

    def reset_parameters(self) -> None:
        """Gives the weights and the running statistics the values of a new layer."""
        for name, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            tensor = getattr(self, name)
            if tensor is not None:
                nn.init.constant_(tensor, value)

    def forward(self, x: Tensor) -> Tensor:
        """Takes [rows, channels, ...], with the rows laid out as `norm_groups.py` describes."""
        if self.running_mean is None:
            x = self._normalise(x, self.groups.current, sums=None)
        elif self.training and not self.keeps_statistics:
            x = self._normalise(x, self.groups.current, self.sums)
        else:
            x = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        for child in self.children():
            x = child(x)
        return x

    def _normalise(self, x: Tensor, grouping: Grouping, sums: StatisticSums | None) -> Tensor:
        """Chooses the fastest of four implementations that is exact for this input."""
        grouping.rows_per_example(x)  # This refuses a ragged input.
        compiling = torch.compiler.is_compiling()
        native_is_exact = compiling or not native_statistics_are_rough(x)

        if grouping.single and native_is_exact:
            (y,) = self._native([x], sums)
            return y

        if compiling:
            y, statistics = batch_norm_by_formula(x, self.weight, self.bias, grouping, self.eps)
            if sums is not None:
                sums.add(*statistics)
            return y

        if x.dtype != torch.float64 and accelerated.takes("batch_norm", x.device):
            from untaught.core.layers.triton_norm import FusedBatchNorm

            return FusedBatchNorm.apply(x, self.weight, self.bias, grouping, self.eps, sums)

        if native_is_exact and not grouping.shared:
            return grouping.join(self._native(grouping.split(x), sums))

        y, statistics = synced_batch_norm(x, self.weight, self.bias, grouping, self.eps)
        if sums is not None:
            sums.unversioned().add(*statistics)
        return y

    def _native(self, groups: list[Tensor], sums: StatisticSums | None) -> list[Tensor]:
        """PyTorch's own kernel for each group. With `sums` as its running statistics, it adds the groups' mean."""
        means = None
        variances = None
        if sums is not None:
            means = sums.means
            variances = sums.variances
            sums.count_call()
        momentum = SUM_SCALE / len(groups)
        return [
            F.batch_norm(x, means, variances, self.weight, self.bias, training=True, momentum=momentum, eps=self.eps)
            for x in groups
        ]

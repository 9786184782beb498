"""Networks that give targets and get no gradient."""

import copy
from collections import deque
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import Any, Self

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from typing_extensions import override

from untaught.core.base.clock import Clock
from untaught.core.layers.drop_path import SeededDropPath
from untaught.data_pipeline.base.accelerated import accelerated


class Teacher(nn.Module):
    """An exponential moving average of `student`, or with no momentum, `student` itself, frozen.

    After each optimizer step the engine moves the average: θt ← m·θt + (1 - m)·θs. The momentum m rises to
    `final_momentum`, if one is given, on a cosine or a `linear` ramp. A moving average keeps BatchNorm in training
    mode, as the papers do. No teacher applies dropout or drop-path.

    A method calls the teacher like any module, or uses `run`, and may save its `network` as the encoder. `follow`,
    `followed`, `outputs` and `replaying` are for the engine only.
    """

    def __init__(
        self, student: nn.Module, momentum: float | None, final_momentum: float | None = None, linear: bool = False
    ) -> None:
        super().__init__()
        if momentum is None:
            # A network that was loaded from a file joins the rest of the method, which a dry run builds on `meta`.
            self.network = student.to(torch.get_default_device())
        else:
            self.network = copy.deepcopy(student)
        self.network.requires_grad_(False)
        self._student = [student]  # in a list, so that it does not become a submodule
        self._momentum = momentum
        self._final_momentum = final_momentum
        self._linear = linear
        # Gradient caching runs `embed` twice. The engine sets these two, so that the teacher runs only the first time.
        self.outputs: deque[Any] | None = None
        self.replaying = False
        self.train()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The network's output, without a gradient."""
        return self.run(lambda network: network(*args, **kwargs))

    @torch.no_grad()
    def run(self, work: Callable[[Any], Any]) -> Any:
        """`work(network)` without a gradient, to reach more of the network than its `forward`.

        Use this in `embed` rather than `network` itself: if the engine runs `embed` again, it reuses the result.
        """
        if self.outputs is None:
            return work(self.network)
        if self.replaying:
            return self.outputs.popleft()
        output = work(self.network)
        self.outputs.append(output)
        return output

    def train(self, mode: bool = True) -> Self:
        """Sets the mode, except that a frozen teacher and all dropout layers stay in evaluation mode."""
        super().train(mode and self._momentum is not None)
        for layer in self.modules():
            if isinstance(layer, DropPath | SeededDropPath | _DropoutNd):
                layer.eval()
        return self

    def followed(self) -> list[nn.Parameter]:
        """For the engine only: the student's parameters if this is their moving average, and otherwise none."""
        if self._momentum is None:
            return []
        return list(self._student[0].parameters())

    @torch.no_grad()
    def follow(self, clock: Clock, finite: Tensor, local: Callable[[Tensor], Tensor]) -> None:
        """For the engine only: moves the average towards the student, if the step's gradient was `finite`.

        `local` gives the shard of a parameter that this worker holds.
        """
        if self._momentum is None:
            return
        # A weight of 0 skips the step, without waiting for a GPU to tell whether it was finite.
        weight = finite * (1 - self._momentum_at(clock))
        parameters = zip(self.network.parameters(), self.followed(), strict=True)
        pairs = [(local(teachers), local(students)) for teachers, students in parameters]
        fits_kernel = bool(pairs) and all(_is_contiguous_fp32(x) for x in chain(*pairs))
        if fits_kernel and accelerated.takes("teacher", weight.device):
            self._fused_lerp(pairs, weight)
            return
        for teachers, students in pairs:
            teachers.lerp_(students, weight)

    def _momentum_at(self, clock: Clock) -> float:
        first = self._momentum
        assert first is not None
        final = first if self._final_momentum is None else self._final_momentum
        if self._linear:
            return first + (final - first) * clock.progress
        return clock.cosine(first, final)

    @cached_property
    def _fused_lerp(self) -> Callable[..., None]:
        from untaught.core.kernels.triton_kernels import FusedLerp  # Triton is imported only where there is a GPU

        return FusedLerp()


class Snapshot(Teacher):
    """A frozen copy of a moving average's `network`, or of a part of it, which is taken again now and then.

    The engine takes it at the end of each step for which `due` is true, which must depend on the clock alone. Add it to
    the method after the `Teacher` that it copies, so that this has moved by then.
    """

    def __init__(self, original: nn.Module, due: Callable[[Clock], bool]) -> None:
        super().__init__(copy.deepcopy(original), momentum=None)
        self._original = [original]  # in a list, so that it does not become a submodule
        self._due = due

    @override
    @torch.no_grad()
    def follow(self, clock: Clock, finite: Tensor, local: Callable[[Tensor], Tensor]) -> None:
        # `finite` does not matter: a skipped step leaves the moving average sound, and the copy must not be missed.
        if not self._due(clock):
            return
        (original,) = self._original
        for copied, parameter in zip(self.network.parameters(), original.parameters(), strict=True):
            local(copied).copy_(local(parameter))
        for copied_buffer, buffer in zip(self.network.buffers(), original.buffers(), strict=True):
            copied_buffer.copy_(buffer)


def _is_contiguous_fp32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.is_contiguous()

"""The optimizer's passes over the flat buffer, which exist in PyTorch and in Triton."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from untaught.core.optim.segments import Piece
from untaught.core.optim.torch_kernels import TorchKernels
from untaught.data_pipeline.base.accelerated import accelerated


class Kernels(Protocol):
    """Each pass works in place on flat buffers.

    Its `table` is [segments, columns], and gives each segment its own numbers. The first column is always `active`:
    where that is 0, the segment does not change.
    """

    def products(self, x: Tensor, weights: Tensor) -> Tensor:
        """[segments, 3]: x·x, x·w and w·w over this worker's pieces."""

    def momentum(self, weights: Tensor, grads: Tensor, velocity: Tensor, table: Tensor, nesterov: bool) -> None:
        """The columns are active, grad_scale, weight_scale, lr and beta.

        u = grad_scale · g + weight_scale · w
        v = beta · v + u
        w −= lr · v, or with `nesterov` w −= lr · (beta · v + u)
        """

    def adam(
        self, grads: Tensor, mean: Tensor, square: Tensor, table: Tensor, betas: tuple[float, float], eps: float
    ) -> None:
        """The columns are active, clip, mean_correction and square_correction.

        m = beta1 · m + (1 − beta1) · clip · g
        v = beta2 · v + (1 − beta2) · (clip · g)², or with a beta2 of 1, v += (clip · g)²
        g = (m / mean_correction) / (√(v / square_correction) + eps)
        """

    def look_ahead(self, grads: Tensor, mean: Tensor, table: Tensor) -> None:
        """Nesterov's momentum as a direction. The columns are active, clip and beta.

        m = beta · m + (1 − beta) · clip · g
        g = beta · m + (1 − beta) · clip · g
        """

    def descend(self, weights: Tensor, direction: Tensor, table: Tensor) -> None:
        """The columns are active, lr and decay. It may overwrite `direction`.

        w −= lr · (direction + decay · w)
        """


def best_kernels(pieces: Sequence[Piece], segments: int, device: torch.device) -> Kernels:
    """Triton's, where they have passed their check on this device, and otherwise PyTorch's."""
    if accelerated.takes("optimizer", device):
        from untaught.core.optim.triton_kernels import TritonKernels

        return TritonKernels(pieces, segments, device)
    return TorchKernels(pieces, segments)

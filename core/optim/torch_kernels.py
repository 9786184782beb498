"""The optimizer's passes over the flat buffer, in PyTorch: the CPU's path and the Triton kernels' oracle.

`table` is [segments, columns]; its first column is 0 for a segment that must not change.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from untaught.core.optim.segments import Piece


class TorchKernels:
    def __init__(self, pieces: Sequence[Piece], segments: int) -> None:
        self._pieces, self._segments = pieces, segments

    def products(self, x: Tensor, weights: Tensor) -> Tensor:
        """[segments, 3]: x·x, x·w and w·w over this worker's pieces."""
        result = x.new_zeros(self._segments, 3)
        for piece in self._pieces:
            a, w = piece.of(x), piece.of(weights)
            result[piece.segment] += torch.stack([a @ a, a @ w, w @ w])
        return result

    def momentum(self, weights: Tensor, grads: Tensor, velocity: Tensor, table: Tensor, nesterov: bool) -> None:
        for (of_grad, of_weight, lr, beta), (w, g, v) in self._active(table, weights, grads, velocity):
            v.mul_(beta).add_(g, alpha=of_grad).add_(w, alpha=of_weight)
            w.sub_((beta * v).add_(g, alpha=of_grad).add_(w, alpha=of_weight) if nesterov else v, alpha=lr)

    def adam(
        self,
        grads: Tensor,
        mean: Tensor,
        square: Tensor,
        table: Tensor,
        betas: tuple[float, float],
        eps: float,
    ) -> None:
        """Moves the moments, and overwrites `grads` with Adam's direction. A second beta of 1 sums the squares."""
        for (clip, mean_bias, square_bias), (g, m, v) in self._active(table, grads, mean, square):
            m.lerp_(g.mul_(clip), 1 - betas[0])
            v.mul_(betas[1]).addcmul_(g, g, value=1 - betas[1] or 1)
            torch.div(m, torch.sqrt(v, out=g).mul_(mean_bias / square_bias**0.5).add_(eps * mean_bias), out=g)

    def descend(self, weights: Tensor, direction: Tensor, table: Tensor) -> None:
        for (lr, decay), (w, d) in self._active(table, weights, direction):
            w.sub_(d.add_(w, alpha=decay), alpha=lr)

    def _active(self, table: Tensor, *flats: Tensor) -> Iterator[tuple[list[float], list[Tensor]]]:
        rows = table.tolist()
        for piece in self._pieces:
            active, *columns = rows[piece.segment]
            if active:
                yield columns, [piece.of(flat) for flat in flats]

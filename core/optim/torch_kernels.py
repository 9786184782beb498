"""The optimizer's passes in PyTorch: the CPU's path, and the reference for the Triton kernels.

`kernel_interface.Kernels` gives each pass's formula.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from untaught.core.optim.segments import Piece


class TorchKernels:
    """`Kernels` that loop over the pieces, and work in place wherever they can."""

    def __init__(self, pieces: Sequence[Piece], segments: int) -> None:
        self._pieces = pieces
        self._segments = segments

    def products(self, x: Tensor, weights: Tensor) -> Tensor:
        """See `Kernels.products`."""
        result = x.new_zeros(self._segments, 3)
        for piece in self._pieces:
            own_x = piece.of(x)
            w = piece.of(weights)
            result[piece.segment] += torch.stack([own_x @ own_x, own_x @ w, w @ w])
        return result

    def momentum(self, weights: Tensor, grads: Tensor, velocity: Tensor, table: Tensor, nesterov: bool) -> None:
        """See `Kernels.momentum`."""
        for piece, (grad_scale, weight_scale, lr, beta) in self._active_pieces(table):
            w = piece.of(weights)
            g = piece.of(grads)
            v = piece.of(velocity)
            v.mul_(beta).add_(g, alpha=grad_scale).add_(w, alpha=weight_scale)
            if nesterov:
                v = (beta * v).add_(g, alpha=grad_scale).add_(w, alpha=weight_scale)
            w.sub_(v, alpha=lr)

    def adam(
        self, grads: Tensor, mean: Tensor, square: Tensor, table: Tensor, betas: tuple[float, float], eps: float
    ) -> None:
        """See `Kernels.adam`."""
        beta1, beta2 = betas
        for piece, (clip, mean_correction, square_correction) in self._active_pieces(table):
            g = piece.of(grads)
            m = piece.of(mean)
            v = piece.of(square)
            g.mul_(clip)
            m.lerp_(g, 1 - beta1)
            v.mul_(beta2).addcmul_(g, g, value=weight_of_new_square(beta2))
            # Both corrections go into the denominator, which is built in the gradient's memory.
            denominator = torch.sqrt(v, out=g)
            denominator.mul_(mean_correction / square_correction**0.5).add_(eps * mean_correction)
            torch.div(m, denominator, out=g)

    def look_ahead(self, grads: Tensor, mean: Tensor, table: Tensor) -> None:
        """See `Kernels.look_ahead`."""
        for piece, (clip, beta) in self._active_pieces(table):
            g = piece.of(grads).mul_(clip)
            m = piece.of(mean).lerp_(g, 1 - beta)
            g.lerp_(m, beta)

    def descend(self, weights: Tensor, direction: Tensor, table: Tensor) -> None:
        """See `Kernels.descend`."""
        for piece, (lr, decay) in self._active_pieces(table):
            w = piece.of(weights)
            update = piece.of(direction).add_(w, alpha=decay)
            w.sub_(update, alpha=lr)

    def _active_pieces(self, table: Tensor) -> Iterator[tuple[Piece, list[float]]]:
        """Each piece of an active segment, with the segment's other columns."""
        rows = table.tolist()
        for piece in self._pieces:
            active, *columns = rows[piece.segment]
            if active:
                yield piece, columns


def weight_of_new_square(beta2: float) -> float:
    """1 − beta2, except that a beta2 of 1 asks for AdaGrad's plain sum."""
    return 1.0 if beta2 == 1 else 1 - beta2

"""The optimizer's passes for a GPU, each as one launch over the whole flat buffer.

`kernel_interface.Kernels` gives each pass's formula and the columns of its `table`. A program handles one block of
one piece. It finds that in `blocks`, which is [programs, 3]: the segment, the start in the flat buffer, the length.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from untaught.core.optim.segments import Piece
from untaught.core.optim.torch_kernels import weight_of_new_square

BLOCK = 1024  # With more, a thread's share no longer fits its registers.


@triton.jit
def _own_block(blocks: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """This program's segment, its offsets in the flat buffer, and which of them lie within its piece."""
    block = blocks + 3 * tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    segment = tl.load(block)
    offsets = tl.load(block + 1) + lanes
    inside = lanes < tl.load(block + 2)
    return segment, offsets, inside


@triton.jit
def products_kernel(blocks: tl.tensor, xs: tl.tensor, weights: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Writes each block's x·x, x·w and w·w to `out`, which is [programs, 3]."""
    _, offsets, inside = _own_block(blocks, BLOCK)
    x = tl.load(xs + offsets, inside, 0.0)
    w = tl.load(weights + offsets, inside, 0.0)
    row = out + 3 * tl.program_id(0)
    tl.store(row, tl.sum(x * x))
    tl.store(row + 1, tl.sum(x * w))
    tl.store(row + 2, tl.sum(w * w))


@triton.jit
def momentum_kernel(
    blocks: tl.tensor,
    weights: tl.tensor,
    grads: tl.tensor,
    velocity: tl.tensor,
    table: tl.tensor,
    NESTEROV: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One block of `Kernels.momentum`."""
    segment, offsets, inside = _own_block(blocks, BLOCK)
    row = table + 5 * segment
    active = tl.load(row)
    if active != 0:
        grad_scale = tl.load(row + 1)
        weight_scale = tl.load(row + 2)
        lr = tl.load(row + 3)
        beta = tl.load(row + 4)

        w = tl.load(weights + offsets, inside)
        u = grad_scale * tl.load(grads + offsets, inside) + weight_scale * w
        v = beta * tl.load(velocity + offsets, inside) + u
        tl.store(velocity + offsets, v, inside)
        if NESTEROV:
            v = beta * v + u
        tl.store(weights + offsets, w - lr * v, inside)


@triton.jit
def adam_kernel(
    blocks: tl.tensor,
    grads: tl.tensor,
    mean: tl.tensor,
    square: tl.tensor,
    table: tl.tensor,
    one_minus_beta1: tl.float32,
    one_minus_beta2: tl.float32,
    new_square_weight: tl.float32,
    eps: tl.float32,
    BLOCK: tl.constexpr,
) -> None:
    """One block of `Kernels.adam`. It takes 1 − beta, which fp32 holds far more exactly than a beta near 1."""
    segment, offsets, inside = _own_block(blocks, BLOCK)
    row = table + 4 * segment
    active = tl.load(row)
    if active != 0:
        clip = tl.load(row + 1)
        mean_correction = tl.load(row + 2)
        square_correction = tl.load(row + 3)

        g = tl.load(grads + offsets, inside, 0.0) * clip
        m = tl.load(mean + offsets, inside, 0.0)
        v = tl.load(square + offsets, inside, 0.0)
        m += one_minus_beta1 * (g - m)
        v += new_square_weight * g * g - one_minus_beta2 * v
        tl.store(mean + offsets, m, inside)
        tl.store(square + offsets, v, inside)
        direction = m / mean_correction / (tl.sqrt_rn(v / square_correction) + eps)
        tl.store(grads + offsets, direction, inside)


@triton.jit
def look_ahead_kernel(
    blocks: tl.tensor, grads: tl.tensor, mean: tl.tensor, table: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One block of `Kernels.look_ahead`."""
    segment, offsets, inside = _own_block(blocks, BLOCK)
    row = table + 3 * segment
    active = tl.load(row)
    if active != 0:
        clip = tl.load(row + 1)
        beta = tl.load(row + 2)
        fresh = (1 - beta) * clip * tl.load(grads + offsets, inside)
        m = beta * tl.load(mean + offsets, inside) + fresh
        tl.store(mean + offsets, m, inside)
        tl.store(grads + offsets, beta * m + fresh, inside)


@triton.jit
def descend_kernel(
    blocks: tl.tensor, weights: tl.tensor, direction: tl.tensor, table: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One block of `Kernels.descend`."""
    segment, offsets, inside = _own_block(blocks, BLOCK)
    row = table + 3 * segment
    active = tl.load(row)
    if active != 0:
        lr = tl.load(row + 1)
        decay = tl.load(row + 2)
        w = tl.load(weights + offsets, inside)
        d = tl.load(direction + offsets, inside)
        tl.store(weights + offsets, w - lr * (d + decay * w), inside)


class TritonKernels:
    """`Kernels` for a GPU."""

    def __init__(self, pieces: Sequence[Piece], segments: int, device: torch.device) -> None:
        blocks = _in_blocks(pieces)
        self._grid = (len(blocks),)
        self._blocks = blocks.to(device)
        self._blocks_per_segment = blocks[:, 0].bincount(minlength=segments).to(device)

    def products(self, x: Tensor, weights: Tensor) -> Tensor:
        """See `Kernels.products`."""
        by_block = x.new_empty(len(self._blocks), 3)
        products_kernel[self._grid](self._blocks, x, weights, by_block, BLOCK)
        # Atomic additions in the kernel would spare this launch, but their order would vary from run to run.
        return torch.segment_reduce(by_block, "sum", lengths=self._blocks_per_segment, unsafe=True, initial=0)

    def momentum(self, weights: Tensor, grads: Tensor, velocity: Tensor, table: Tensor, nesterov: bool) -> None:
        """See `Kernels.momentum`."""
        momentum_kernel[self._grid](self._blocks, weights, grads, velocity, table, nesterov, BLOCK)

    def adam(
        self, grads: Tensor, mean: Tensor, square: Tensor, table: Tensor, betas: tuple[float, float], eps: float
    ) -> None:
        """See `Kernels.adam`."""
        beta1, beta2 = betas
        new_square_weight = weight_of_new_square(beta2)
        adam_kernel[self._grid](
            self._blocks, grads, mean, square, table, 1 - beta1, 1 - beta2, new_square_weight, eps, BLOCK
        )

    def look_ahead(self, grads: Tensor, mean: Tensor, table: Tensor) -> None:
        """See `Kernels.look_ahead`."""
        look_ahead_kernel[self._grid](self._blocks, grads, mean, table, BLOCK)

    def descend(self, weights: Tensor, direction: Tensor, table: Tensor) -> None:
        """See `Kernels.descend`."""
        descend_kernel[self._grid](self._blocks, weights, direction, table, BLOCK)


def _in_blocks(pieces: Sequence[Piece]) -> Tensor:
    """The kernels' `blocks`, sorted by segment as `segment_reduce` needs them."""
    blocks = []
    for piece in sorted(pieces):
        for start in range(0, piece.length, BLOCK):
            blocks.append((piece.segment, piece.at + start, min(BLOCK, piece.length - start)))
    if not blocks:  # A worker's shard may be all padding, and a launch needs a program.
        blocks.append((0, 0, 0))
    return torch.tensor(blocks)

"""Compares each Triton kernel with its PyTorch form. Importing this module imports Triton.

A check takes a device and whether to use the fused kernel, and returns tensors that should be alike either way.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from untaught.core.base.world import World
from untaught.core.kernels import triton_kernels
from untaught.core.layers.norm_groups import Grouping
from untaught.core.layers.norm_statistics import StatisticSums
from untaught.core.layers.synced_norm import synced_batch_norm
from untaught.core.layers.triton_norm import FusedBatchNorm
from untaught.core.optim.kernel_interface import Kernels
from untaught.core.optim.segments import Piece
from untaught.core.optim.torch_kernels import TorchKernels
from untaught.core.optim.triton_kernels import TritonKernels
from untaught.data_pipeline.base.randomness import derive, uniform
from untaught.data_pipeline.views.operations import blur_radius, colours
from untaught.data_pipeline.views.parameters import draw_parameters
from untaught.data_pipeline.views.triton_kernels import fused_colours
from untaught.data_pipeline.views.view import STRONG

_TOLERANCE = 1e-4  # as a share of a result's largest value


def check_kernel(name: str, device: torch.device) -> None:
    """Raises if the kernel cannot be built, or gives other values than the plain form."""
    check = _CHECKS[name]
    fused_results = check(device, True)
    plain_results = check(device, False)
    for fused, plain in zip(fused_results, plain_results, strict=True):
        error = (fused - plain).abs().max().item()
        largest = plain.abs().max().item()
        if not error <= _TOLERANCE * largest:  # NaN fails this too.
            raise ArithmeticError(f"its result is off by {error:.2g}, in values of up to {largest:.2g}")


def _numbers(device: torch.device, *shape: int) -> Tensor:
    """Numbers in [0, 1) that are the same at every call with this shape."""
    return uniform(derive(0, *shape), *shape).to(device)


def _optimizer(device: torch.device, fused: bool) -> list[Tensor]:
    pieces = [Piece(segment=0, at=0, offset=0, length=2500), Piece(segment=1, at=2500, offset=0, length=220)]
    segments = len(pieces)
    kernels: Kernels = TritonKernels(pieces, segments, device) if fused else TorchKernels(pieces, segments)

    def table(columns: int) -> Tensor:
        return 0.5 + _numbers(device, segments, columns)

    weights, grads, velocity, mean, square = _numbers(device, 5, 2720)
    products = kernels.products(grads, weights)
    kernels.momentum(weights, grads, velocity, table(5), False)
    kernels.adam(grads, mean, square, table(4), (0.9, 0.99), 1e-8)
    kernels.look_ahead(grads, velocity, table(3))
    kernels.descend(weights, grads, table(3))
    return [products, weights, velocity, mean, square]


def _teacher(device: torch.device, fused: bool) -> list[Tensor]:
    teacher, student = _numbers(device, 2, 9008)
    (weight,) = _numbers(device, 1)
    if fused:
        follow = triton_kernels.FusedLerp()
        follow([(teacher, student)], weight)
    else:
        teacher.lerp_(student, weight)
    return [teacher]


def _softmax(device: torch.device, fused: bool) -> list[Tensor]:
    logits = 10 * _numbers(device, 3, 9216)
    if not fused:
        return [logits.logsumexp(1), logits.softmax(1)]
    logsumexps = triton_kernels.softmax_in_place(logits)
    return [logsumexps, logits]


def _views(device: torch.device, fused: bool) -> list[Tensor]:
    count = 9
    size = 32
    crops = (256 * _numbers(device, count, size, size, 3)).byte().permute(0, 3, 1, 2)
    view = STRONG.but(size=size, solarise=0.5)
    drawn = draw_parameters(view, torch.full((count, 2), size), derive(0, torch.arange(count)))
    if fused:
        return [fused_colours(crops, 1 / 255, drawn, blur_radius(drawn))]
    return [colours(crops / 255, drawn)]


def _batch_norm(device: torch.device, fused: bool) -> list[Tensor]:
    """Two views of four examples, in two groups that interleave."""
    channels = 64
    eps = 1e-5
    grouping = Grouping(torch.tensor([0, 1, 1, 0]), 2, World(device=device))
    sums = StatisticSums(*torch.zeros(3, channels, device=device))
    x, upstream = _numbers(device, 2, 8, 7, 7, channels).movedim(-1, 2)  # Each is channels-last.
    weight, bias = _numbers(device, 2, channels)
    x, weight, bias = (tensor.detach().requires_grad_() for tensor in (x, weight, bias))

    with torch.enable_grad():
        if fused:
            y = FusedBatchNorm.apply(x, weight, bias, grouping, eps, sums)
        else:
            y, (mean, variance) = synced_batch_norm(x, weight, bias, grouping, eps)
            sums.add(mean, variance)
        grads = torch.autograd.grad(y, (x, weight, bias), upstream)
    return [y, *grads, *sums]


_CHECKS: dict[str, Callable[[torch.device, bool], list[Tensor]]] = {
    "optimizer": _optimizer,
    "teacher": _teacher,
    "softmax": _softmax,
    "views": _views,
    "batch_norm": _batch_norm,
}

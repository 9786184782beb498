"""For `doctor`: each Triton kernel against its PyTorch form, on a node's own GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from untaught.core import triton_kernels
from untaught.core.optim.segments import Piece
from untaught.core.optim.torch_kernels import TorchKernels
from untaught.core.optim.triton_kernels import TritonKernels
from untaught.data_pipeline.errors import UserError
from untaught.data_pipeline.operations import blur_radius, colours
from untaught.data_pipeline.parameters import draw_parameters
from untaught.data_pipeline.randomness import derive
from untaught.data_pipeline.triton_views import fused_colours
from untaught.data_pipeline.views import STRONG


def check_kernels(device: torch.device) -> str:
    pieces = [Piece(0, 0, 0, 9000), Piece(1, 9000, 0, 216)]
    optimizers: dict[bool, Any] = {True: TritonKernels(pieces, 2, device), False: TorchKernels(pieces, 2)}
    start, table = torch.rand(3, 9216, device=device), 0.5 + torch.rand(2, 5, device=device)
    drawn = draw_parameters(STRONG.but(size=32, solarise=0.5), torch.full((9, 2), 32), derive(0, torch.arange(9)))

    def softmax(fused: bool, x: Tensor) -> Tensor:
        return torch.column_stack([triton_kernels.softmax_in_place(x), x] if fused else [x.logsumexp(1), x.softmax(1)])

    def views(fused: bool, x: Tensor) -> Tensor:
        images = x.view(9, 3, 32, 32)
        return fused_colours(images, 1, drawn, blur_radius(drawn)) if fused else colours(images, drawn)

    # Each changes its tensor, or returns a new one.
    calls: dict[str, Callable[[bool, Tensor], Tensor | None]] = {
        "products": lambda fused, x: optimizers[fused].products(x[0], x[1]),
        "momentum": lambda fused, x: optimizers[fused].momentum(x[0], x[1], x[2], table, True),
        "adam": lambda fused, x: optimizers[fused].adam(x[0], x[1], x[2], table[:, :4].contiguous(), (0.9, 0.99), 1e-8),
        "descend": lambda fused, x: optimizers[fused].descend(x[0], x[1].clone(), table[:, :3].contiguous()),
        "teacher": lambda fused, x: (
            triton_kernels.Follower()([(x[0], x[1])], table[0, 0]) if fused else _follow(x, table[0, 0])
        ),
        "softmax": softmax,
        "views": views,
    }
    for name, call in calls.items():
        results = []
        for fused in (True, False):
            result = call(fused, x := start.clone())
            results.append(x if result is None else result)
        if not results[0].allclose(results[1], rtol=1e-4, atol=1e-5):
            raise UserError(f"The fused kernel `{name}` disagrees with its reference.")
    return f"{len(calls)} agree with their references"


def _follow(x: Tensor, weight: Tensor) -> None:
    x[0].lerp_(x[1], weight)

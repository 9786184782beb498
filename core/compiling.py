"""`torch.compile` for one block of a backbone at a time, so that blocks of one shape share their kernels.

What differs from step to step (row seeds, BatchNorm's groups) is settled outside the graph, and enters it as tensors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from untaught.core.drop_path import RowDropPath
from untaught.core.norm import GroupedBatchNorm, NormGroups
from untaught.core.surgery import repeated_blocks

_VARIANTS = 512  # of one block's code: its shapes, times student, teacher and replay. PyTorch gives up at 8


def compile_blocks(model: nn.Module, norm: NormGroups, recomputes: bool, backend: Any = "inductor") -> None:
    for block in repeated_blocks(model):
        drops = [layer for layer in block.modules() if isinstance(layer, RowDropPath)]
        has_norm = any(isinstance(layer, GroupedBatchNorm) for layer in block.modules())
        # Convolutions are much faster at fixed shapes. Tokens may change in number at every step.
        convolves = any(isinstance(layer, nn.Conv2d) for layer in block.modules())
        # A recomputed block must meet the graph of its first run, so it may not turn dynamic in between.
        compiled = torch.compile(block.forward, backend=backend, dynamic=False if convolves else recomputes or None)
        block.forward = partial(_forward, block.forward, compiled, drops, norm if has_norm else None)


def _forward(
    plain: Callable[..., Any],
    compiled: Callable[..., Any],
    drops: list[RowDropPath],
    norm: NormGroups | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not (args and isinstance(args[0], Tensor)) or (norm and not norm.current.prepare(len(args[0]))):
        return plain(*args, **kwargs)
    for layer in drops:
        layer.draw_ahead(len(args[0]))
    with torch._dynamo.config.patch(recompile_limit=_VARIANTS, accumulated_recompile_limit=_VARIANTS):
        return compiled(*args, **kwargs)

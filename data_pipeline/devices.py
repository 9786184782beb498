"""Reaching a GPU without waiting for it."""

import os
import shutil
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """A host tensor on `device`. It goes through pinned memory, since any other copy may wait for the queued work."""
    return (x.contiguous().pin_memory() if x.is_cpu and device.type == "cuda" else x).to(device, non_blocking=True)


@cache
def has_triton(device: torch.device) -> bool:
    """Whether fused kernels run there. Triton supports Ampere and later, and builds its launchers with a C compiler."""
    compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and compiler
        and bool(find_spec("triton"))
    )

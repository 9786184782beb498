"""Sizes `convnet_quick` and the batch to the work that a run under `--fast` can afford.

A larger network learns more from each image, and a smaller one sees more images in the same time. So each size has a
number of examples from which on it beats the size below, and a run takes the largest that gets as many.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from untaught.core.assembly.config import RunConfig, seconds
from untaught.core.backbones.timm_additions import QUICK, ConvNetQuick
from untaught.core.hardware.machine import Hardware
from untaught.core.hardware.peak_flops import peak_flops
from untaught.data_pipeline.views.view import SMALL_IMAGE_SIZE


class Size(NamedTuple):
    """One size of the network, with its batch."""

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    batch_size: int
    least_examples: float


SIZES = (
    Size((64, 128, 256), (0, 1, 0), batch_size=256, least_examples=0),
    Size((96, 192, 384), (0, 2, 2), batch_size=256, least_examples=1e6),
)

# What whole steps of these networks reach, in FLOP/s. A rough figure does, since the sizes lie far apart.
_CORE_WITH_BF16 = 200e9
_CORE_WITHOUT_BF16 = 70e9
_SHARE_OF_GPU_PEAK = 0.15
_USUAL_GPU_PEAK = 150e12  # for a card that is not listed, or is on another machine
_PASSES = 6  # A step takes two views' pixels forwards, and backwards at twice the cost.


def sized_network(draft: RunConfig, asked: Mapping[str, Any], images: int, image_size: int) -> dict[str, Any]:
    """The settings of the network and the batch. Only a run with `--time` depends on the hardware."""
    stem_stride = 2 if image_size <= SMALL_IMAGE_SIZE else 4

    def examples(size: Size) -> float:
        if draft.time:
            flops = _PASSES * _forward_flops(size, stem_stride, image_size)
            return seconds(draft.time) * _flops_a_second(draft) / flops
        if draft.epochs:
            return draft.epochs * images
        return (draft.max_steps or 0) * asked.get("batch_size", size.batch_size)

    *_, size = (size for size in SIZES if examples(size) >= size.least_examples)
    backbone = {"name": QUICK, "widths": list(size.widths), "depths": list(size.depths), "stem_stride": stem_stride}
    return {"backbone": backbone, "batch_size": size.batch_size}


@cache
def _forward_flops(size: Size, stem_stride: int, image_size: int) -> int:
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        network = ConvNetQuick(3, size.widths, size.depths, stem_stride).eval()
        network(torch.empty(1, 3, image_size, image_size))
    return counter.get_total_flops()


def _flops_a_second(draft: RunConfig) -> float:
    """Of all workers together. A cluster's machines are not known yet, so they are taken to be like this one."""
    hardware = Hardware.detect()
    if draft.device == "cpu" or (draft.device == "auto" and not hardware.gpus and not draft.address):
        return hardware.cores * (_CORE_WITH_BF16 if hardware.cpu_bf16 else _CORE_WITHOUT_BF16)
    peak = peak_flops(hardware.cards[0].name, "fp16") if hardware.cards else None
    return draft.workers * _SHARE_OF_GPU_PEAK * (peak or _USUAL_GPU_PEAK)

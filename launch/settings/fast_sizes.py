"""Sizes the network, the batch and the rate of `--fast` to the number of examples that a run can afford.

Only a run with `--time` depends on the hardware here. What is chosen is saved with the run, like any other default.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from untaught.core.assembly.config import RunConfig, seconds
from untaught.core.backbones.architectures import is_plugin
from untaught.core.backbones.backbone import Backbones, BackboneSettings
from untaught.core.backbones.timm_additions import QUICK
from untaught.core.hardware.machine import Hardware
from untaught.core.hardware.peak_flops import peak_flops
from untaught.data_pipeline.views.view import SMALL_IMAGE_SIZE


class _Size(NamedTuple):
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    least_examples: float  # from which on it beats the size below, which would see more in the same time


QUICK_SHAPE = ("widths", "depths", "stem_stride")  # the arguments of `convnet_quick` that are chosen here
_SIZES = (
    _Size((64, 128, 256), (0, 1, 0), least_examples=0),
    _Size((96, 192, 384), (0, 1, 0), least_examples=1.5e5),
    _Size((128, 256, 512), (0, 1, 1), least_examples=4e5),
)
_EXAMPLES_FOR_A_USUAL_NETWORK = 3e6  # From here on, a shallow network would waste the run.
_MOST_STEPS_AT_FULL_RATE = 2000
_SMALLEST_BATCH = 32
_SMALLEST_GPU_BATCH = 256  # A smaller one takes a GPU just as long.
_LARGEST_BATCH = 1024  # of small images. Larger ones keep within the recipe's batch, which suits a GPU's memory.

# What whole steps reach, in FLOP/s. Rough figures do, since the sizes lie far apart.
_CORE_WITH_BF16 = 200e9
_CORE_WITHOUT_BF16 = 70e9
_SHARE_OF_GPU_PEAK = 0.15
_USUAL_GPU_PEAK = 150e12  # for a card that is not listed, or is on another machine
_PASSES = 4  # A step takes about 1.3 full views forwards, and backwards at twice the cost.


class Budget:
    """How much training a new run has asked for, in epochs, steps or time."""

    def __init__(self, draft: RunConfig, images: int, image_size: int) -> None:
        self._draft = draft
        self._images = images
        self._image_size = image_size
        self._hardware = Hardware.detect() if draft.time else None

    def affords(self, backbone: Mapping[str, Any]) -> bool:
        """Whether the run is long enough for this network, which the method takes without `--fast`."""
        return self._examples(backbone) >= _EXAMPLES_FOR_A_USUAL_NETWORK

    def quick_network(self) -> dict[str, Any]:
        """The settings of the largest `convnet_quick` that gets enough examples."""
        stem_stride = 2 if self._image_size <= SMALL_IMAGE_SIZE else 4
        chosen: dict[str, Any] = {}
        for size in _SIZES:
            network = {"name": QUICK, "widths": [*size.widths], "depths": [*size.depths], "stem_stride": stem_stride}
            if chosen and self._examples(network) < size.least_examples:
                break
            chosen = network
        return chosen

    def batch_size(self, backbone: Mapping[str, Any]) -> int:
        """About half the square root of the examples, so that a short run still has many steps."""
        draft = self._draft
        if draft.max_steps is not None or (draft.time and is_plugin(backbone["name"])):
            return draft.batch_size  # The examples follow from the batch, or their cost is unknown.
        wanted = 2 ** round(math.log2(math.sqrt(max(self._examples(backbone), 1)) / 2))
        smallest = _SMALLEST_GPU_BATCH if self._is_timed_on_gpus else _SMALLEST_BATCH
        largest = _LARGEST_BATCH if self._image_size <= SMALL_IMAGE_SIZE else draft.batch_size
        unit = math.lcm(draft.workers * draft.micro_batch if draft.micro_batch else 1, draft.norm_batch or 1)
        return unit * math.ceil(min(max(wanted, smallest), largest) / unit)

    def calmed(self, optimizer: Mapping[str, Any], backbone: Mapping[str, Any], batch_size: int) -> dict[str, float]:
        """A fast recipe's rate and decay, which are for short runs. Both fall with the cube root of a long run's steps.

        That leads to the values that are usual for AdamW, such as 0.001 and 0.06 at half a million steps.
        """
        draft = self._draft
        if draft.time and is_plugin(backbone["name"]):
            return {}  # The cost of a step is unknown.
        steps = draft.max_steps if draft.max_steps is not None else self._examples(backbone) / batch_size
        factor = min(_MOST_STEPS_AT_FULL_RATE / max(steps, 1), 1) ** (1 / 3)
        # Three digits keep rounding noise out of config.yaml.
        return {key: float(f"{factor * optimizer[key]:.3g}") for key in ("lr", "weight_decay") if key in optimizer}

    def _examples(self, backbone: Mapping[str, Any]) -> float:
        draft = self._draft
        if draft.time:
            return seconds(draft.time) * self._flops_a_second() / (_PASSES * self._forward_flops(backbone))
        if draft.epochs:
            return draft.epochs * self._images
        return (draft.max_steps or 0) * draft.batch_size

    def _forward_flops(self, backbone: Mapping[str, Any]) -> int:
        with torch.device("meta"):
            network = Backbones(BackboneSettings.parse(backbone, "backbone."), self._image_size)().eval()
            side = network.patch_size * math.ceil(self._image_size / network.patch_size)
            with FlopCounterMode(display=False) as counter:
                network(torch.empty(1, 3, side, side))
        return counter.get_total_flops()

    @property
    def _is_timed_on_gpus(self) -> bool:
        """A cluster's machines are not known yet, so they are taken to have GPUs."""
        draft = self._draft
        if self._hardware is None or draft.device == "cpu":
            return False
        return bool(draft.device == "cuda" or draft.address or self._hardware.gpus)

    def _flops_a_second(self) -> float:
        """Of all workers together."""
        hardware = self._hardware
        assert hardware is not None
        if not self._is_timed_on_gpus:
            return hardware.cores * (_CORE_WITH_BF16 if hardware.cpu_bf16 else _CORE_WITHOUT_BF16)
        peak = peak_flops(hardware.cards[0].name, "fp16") if hardware.cards else None
        return self._draft.workers * _SHARE_OF_GPU_PEAK * (peak or _USUAL_GPU_PEAK)

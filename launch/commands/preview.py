"""The `preview` command: a picture of what a method really hands to its backbones, with a line for each example.

Shapes: n images in one call of a backbone, which may be several crops of each example.
"""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.utils import make_grid

from untaught.core.assembly.builders import build_loader, build_method, describe_data
from untaught.core.assembly.config import RunConfig
from untaught.core.backbones.backbone import Backbone
from untaught.core.backbones.multicrop import by_example
from untaught.core.base.world import World
from untaught.core.contract.method import Data, Method
from untaught.core.engine.forward import ForwardPasses
from untaught.core.engine.model_preparation import prepare_model
from untaught.core.formats.output_files import claim_file, writing_result
from untaught.core.formats.run_folder import RunFolder
from untaught.core.planning.one_batch import load_first_examples, on_one_process
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.randomness import derive
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.storage.files import as_path
from untaught.launch.base.display import new_console
from untaught.launch.guards.output_location import keep_out_of_data
from untaught.launch.settings.resolve import resolve

_SMALLEST_CELL = 128  # pixels, to which a view of the run's size is enlarged
_MARGIN = 2  # pixels of white around each cell
_GREY = 0.5
_MOST_EXAMPLES = 64
_FEWEST_EXAMPLES_RUN = 4  # BatchNorm needs several, even if fewer are drawn.


def run_preview(asked: dict[str, Any], out: str | Path, count: int, quiet: bool) -> dict[str, Any]:
    """Writes a PNG of the first `count` examples of the run that these settings describe."""
    if not 0 < count <= _MOST_EXAMPLES or not str(out).lower().endswith(".png"):
        raise UserError(f"Give a --count from 1 to {_MOST_EXAMPLES}, and an --out that ends in .png.")
    file = as_path(out)
    claim_file(file)
    no_folder = RunFolder(Path(os.devnull, "run"))
    config, index, _ = resolve(no_folder, asked, console=new_console(quiet), load_init=False)
    keep_out_of_data(file, config.data, index)
    with writing_result(file) as partial_file:
        draw_views(config, index, count).save(partial_file, "PNG")
    return {"out": str(file), "views": config.views}


@torch.no_grad()
def draw_views(config: RunConfig, index: Index, count: int) -> Image.Image:
    """One line for each of the first `count` examples, and one column for each crop. Masked patches are grey."""
    if index.holds_vectors:
        raise UserError("Feature vectors have no picture.")
    examples = max(count, _FEWEST_EXAMPLES_RUN)
    method = build_method(config, describe_data(config, index))
    zoom = math.ceil(_SMALLEST_CELL / config.image_size)
    columns = []
    for images, visible in _backbone_inputs(method, config, index, examples):
        if len(images) % examples:
            continue  # These images cannot be told apart by example.
        pixels = as_rgb(_in_unit_range(images, method.data))
        if visible is not None:
            pixels = pixels * visible + _GREY * (1 - visible)
        pixels = F.interpolate(pixels, scale_factor=zoom)
        columns += _columns(by_example(pixels, examples)[:count])
    return as_picture(_contact_sheet(columns))


def as_picture(pixels: Tensor) -> Image.Image:
    """From [3, height, width] in [0, 1] to a Pillow image."""
    as_bytes = (255 * pixels.clamp(0, 1)).round().byte()
    return Image.fromarray(as_bytes.permute(1, 2, 0).numpy())


def as_rgb(pixels: Tensor) -> Tensor:
    """From [n, channels, ...] to [n, 3, ...]: the first, the middle and the last channel. One channel gives grey."""
    channels = torch.linspace(0, pixels.shape[1] - 1, 3).round().long()
    return pixels[:, channels]


class _Input(NamedTuple):
    """What one call gave to a backbone."""

    images: Tensor  # [n, channels, height, width]
    visible: Tensor | None  # [n, 1, height, width], with 0 where a patch is masked; None without a mask

    def same_as(self, other: "_Input") -> bool:
        if self.visible is None or other.visible is None:
            same_mask = self.visible is other.visible
        else:
            same_mask = self.visible.equal(other.visible)
        return same_mask and self.images.equal(other.images)


class _InputRecorder:
    """Wraps the ways into a method's backbones, and keeps each distinct input. A teacher often sees a student's."""

    def __init__(self, method: Method) -> None:
        self.inputs: list[_Input] = []
        self._inside_backbone = False
        for module in method.modules():
            from_factory = isinstance(module, Backbone) and module.number is not None
            if from_factory:
                for name in ("forward", "dense", "tokens"):
                    setattr(module, name, partial(self._record_and_call, module, getattr(module, name)))

    def _record_and_call(
        self, backbone: Any, call: Callable[..., Any], images: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self._inside_backbone:  # One way in has called another.
            return call(images, *args, **kwargs)
        masks = [argument for argument in (*args, *kwargs.values()) if argument is not None]
        given = _Input(images.detach(), _visible_pixels(backbone, images, masks) if masks else None)
        if not any(given.same_as(earlier) for earlier in self.inputs):
            self.inputs.append(given)
        self._inside_backbone = True
        result = call(images, *args, **kwargs)
        self._inside_backbone = False
        return result


def _backbone_inputs(method: Method, config: RunConfig, index: Index, examples: int) -> list[_Input]:
    """Embeds the run's first examples. If the method calls no backbone, the batch's views are the result."""
    recorder = _InputRecorder(method)
    order = method.order(0)
    seeds = derive(config.seed, "position", torch.arange(examples))  # as in the run's first step
    batch = load_first_examples(build_loader(config, index, method, torch.device("cpu")), order, seeds)

    plain_config = on_one_process(config).but(batch_size=examples, fast=None)
    world = World()
    passes = ForwardPasses(prepare_model(method, plain_config, world), plain_config, world)
    passes.embed(batch, 0, config.clock(len(order)))
    return recorder.inputs or [_Input(view.flatten(0, -4), None) for view in batch.views]


def _visible_pixels(backbone: Backbone, images: Tensor, masks: Sequence[Any]) -> Tensor:
    """[n, 1, height, width], with 0 in the patches that the `keep` or the `edit` of `Backbone.tokens` hides."""
    side = images.shape[-1] // backbone.patch_size
    visible = torch.ones(len(images), side**2)  # [n, patches]
    for mask in masks:
        if isinstance(mask, Tensor):  # `keep` has the numbers of the patches to see.
            visible *= torch.zeros_like(visible).scatter(1, mask, 1)
        elif callable(mask):  # `edit` replaces some tokens, so those that are still NaN after it are visible.
            marked_tokens = torch.full((*visible.shape, backbone.width), torch.nan)
            visible *= mask(marked_tokens)[..., 0].isnan()
    return F.interpolate(visible.view(-1, 1, side, side), images.shape[2:])


def _in_unit_range(images: Tensor, data: Data) -> Tensor:
    if images.shape[1] == data.normalisation.channels:
        return data.pixels(images)
    # The method has made other channels, such as edges. Two standard deviations each way fill the range.
    return images / (4 * images.std()) + _GREY


def _columns(crops: Tensor) -> list[Tensor]:
    """From [examples, crops, 3, height, width] to a list of [examples, 3, height, width].

    Nine or more crops that make a square are the patches of one image, and are drawn as one.
    """
    crop_count = crops.shape[1]
    side = math.isqrt(crop_count)
    if side < 3 or side**2 != crop_count:
        return list(crops.unbind(1))
    return [torch.stack([make_grid(patches, side, pad_value=1) for patches in crops])]


def _contact_sheet(columns: Sequence[Tensor]) -> Tensor:
    """Sets the columns side by side and the examples under each other, on white: [3, height, width]."""
    tallest = max(column.shape[2] for column in columns)
    padded = []
    for column in columns:
        below = _MARGIN + tallest - column.shape[2]
        padded.append(F.pad(column, (_MARGIN, _MARGIN, _MARGIN, below), value=1))
    lines = torch.cat(padded, dim=3)  # [examples, 3, height of a line, width]
    return torch.cat(list(lines), dim=1)

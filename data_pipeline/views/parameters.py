"""The one place where views draw their random parameters. Executors and operations only apply them.

n is the number of images. `sizes` is always [n, 2]: each image's height and width.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from untaught.data_pipeline.base.randomness import counter_of, derive, uniform
from untaught.data_pipeline.views.view import View, each_draw

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)  # the columns of `ViewParameters.jitter_amount`
CROP_TRIES = 10  # as in torchvision's RandomResizedCrop
_STAIN_SHIFT = 0.25  # The largest shift of a stain's amount, as a share of `View.stain`.


@dataclass(frozen=True)
class ViewParameters:
    """One draw of a view for n images, on the host."""

    view: View
    box: Tensor  # [n, 4] top, left, height and width of the crop, in pixels
    quarter_turns: Tensor  # [n] from 0 to 3, anticlockwise
    stain_factors: Tensor  # [n, 3] of haematoxylin, eosin and the residual
    stain_shifts: Tensor  # [n, 3] in optical density
    gamma: Tensor  # [n] the exponent
    flip: Tensor  # [n] bool
    vertical_flip: Tensor  # [n] bool
    angle: Tensor  # [n] degrees, anticlockwise
    jitter: Tensor  # [n] bool
    jitter_order: Tensor  # [n, 4] a permutation of the columns of `jitter_amount`
    jitter_amount: Tensor  # [n, 4] factors of brightness, contrast and saturation, and the hue's shift in turns
    greyscale: Tensor  # [n] bool
    blur: Tensor  # [n] bool
    sigma: Tensor  # [n] of the blur, in pixels
    solarise: Tensor  # [n] bool
    one_channel: Tensor  # [n] bool
    seeds: Tensor  # [n] for what has too many numbers to draw here: noise, and the places of patches and channels

    def __getitem__(self, images: slice) -> "ViewParameters":
        return ViewParameters(self.view, **{name: x[images] for name, x in self._tensors().items()})

    def chunks(self, count: int) -> list["ViewParameters"]:
        """Splits the images into `count` equal parts."""
        if count == 1:
            return [self]
        chunked = {name: x.chunk(count) for name, x in self._tensors().items()}
        return [
            ViewParameters(self.view, **{name: parts[number] for name, parts in chunked.items()})
            for number in range(count)
        ]

    @staticmethod
    def joined(draws: Sequence["ViewParameters"]) -> "ViewParameters":
        """The inverse of `chunks`, for draws of views that are alike."""
        tensors = [drawn._tensors() for drawn in draws]
        return ViewParameters(draws[0].view, **{name: torch.cat([own[name] for own in tensors]) for name in tensors[0]})

    def jitter_steps(self) -> Tensor:
        """[n, 4]: `jitter_order`, with -1 throughout for an image that gets no jitter."""
        return torch.where(self.jitter[:, None], self.jitter_order, -1)

    def _tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if name != "view"}


class _Uniforms(NamedTuple):
    """The numbers in [0, 1) behind one draw. Each operation has its own, so changing one moves no other."""

    switches: Tensor
    angle: Tensor
    jitter_order: Tensor
    jitter_amount: Tensor
    sigma: Tensor
    corner: Tensor
    area: Tensor
    aspect: Tensor
    one_channel: Tensor
    quarter_turns: Tensor
    stain_factors: Tensor
    stain_shifts: Tensor
    gamma: Tensor


# How many numbers an image needs for each field of `_Uniforms`, in their order.
# A number depends on its place, so a new field goes last, where it changes no stored run.
_WIDTHS = (6, 1, 4, 4, 1, 2, CROP_TRIES, CROP_TRIES, 1, 1, 3, 3, 1)


def draw_parameters(view: View, sizes: Tensor, seeds: Tensor) -> ViewParameters:
    """One draw of one view, from each image's seed."""
    return _parameters(view, sizes, seeds, uniform(seeds, sum(_WIDTHS)))


def draw_all_views(views: Sequence[View], sizes: Tensor, seeds: Tensor) -> list[ViewParameters]:
    """Every draw of every view, from seeds that are keyed by the view's name and the draw's number.

    The draws are made together, since calling an operator costs the host more than computing its numbers.
    """
    name_keys = torch.tensor([counter_of(view.name) for view in each_draw(views)])
    draw_numbers = torch.tensor([number for view in views for number in range(view.count)])
    draw_seeds = derive(seeds, name_keys[:, None], draw_numbers[:, None])  # [draws, n]
    uniforms = uniform(draw_seeds, sum(_WIDTHS))  # [draws, n, numbers]

    counts = [view.count for view in views]
    drawn = []
    for view, view_seeds, view_uniforms in zip(views, draw_seeds.split(counts), uniforms.split(counts), strict=True):
        if view.count:
            # The view's draws are treated as one draw for `count` times as many images.
            together = _parameters(view, sizes.repeat(view.count, 1), view_seeds.flatten(), view_uniforms.flatten(0, 1))
            drawn += together.chunks(view.count)
    return drawn


def _parameters(view: View, sizes: Tensor, seeds: Tensor, uniforms: Tensor) -> ViewParameters:
    numbers = _Uniforms(*uniforms.split(_WIDTHS, 1))
    chances = torch.tensor([view.flip, view.vertical_flip, view.jitter, view.greyscale, view.blur, view.solarise])
    flip, vertical_flip, jitter, greyscale, blur, solarise = (numbers.switches < chances).unbind(1)

    strength = torch.tensor([view.brightness, view.contrast, view.saturation])
    least_jitter = torch.cat([(1 - strength).clamp(min=0), torch.tensor([-view.hue])])
    most_jitter = torch.cat([1 + strength, torch.tensor([view.hue])])
    least_sigma, most_sigma = view.blur_sigma
    stain_shift = _STAIN_SHIFT * view.stain

    return ViewParameters(
        view=view,
        box=_boxes(view, sizes, numbers),
        quarter_turns=(4 * numbers.quarter_turns[:, 0]).long() * view.quarter_turns,
        stain_factors=_between(1 - view.stain, 1 + view.stain, numbers.stain_factors),
        stain_shifts=_between(-stain_shift, stain_shift, numbers.stain_shifts),
        gamma=(1 + view.gamma) ** _between(-1, 1, numbers.gamma[:, 0]),
        flip=flip,
        vertical_flip=vertical_flip,
        angle=_between(-view.rotation, view.rotation, numbers.angle[:, 0]),
        jitter=jitter,
        jitter_order=numbers.jitter_order.argsort(dim=1, stable=True),
        jitter_amount=_between(least_jitter, most_jitter, numbers.jitter_amount),
        greyscale=greyscale,
        blur=blur,
        sigma=_between(least_sigma, most_sigma, numbers.sigma[:, 0]),
        solarise=solarise,
        one_channel=numbers.one_channel[:, 0] < view.one_channel,
        seeds=seeds,
    )


def _between(low: float | Tensor, high: float | Tensor, share: Tensor) -> Tensor:
    return low + (high - low) * share


def _boxes(view: View, sizes: Tensor, numbers: _Uniforms) -> Tensor:
    # Boxes are computed in float64, so that no machine's rounding of exp and sqrt moves one by a pixel.
    sizes = sizes.double()
    if view.crop is None:
        return _central_boxes(sizes, view.centre)
    return _random_boxes(sizes, view.crop, view.aspect, numbers)


def _central_boxes(sizes: Tensor, share: float) -> Tensor:
    side = (sizes.amin(1, keepdim=True) * share).round().clamp(min=1)
    shape = side.expand(-1, 2)
    corner = ((sizes - shape) / 2).round()
    return torch.cat([corner, shape], 1).long()


def _random_boxes(
    sizes: Tensor, areas: tuple[float, float], aspects: tuple[float, float], numbers: _Uniforms
) -> Tensor:
    """torchvision's RandomResizedCrop, with all of its tries made at once."""
    height, width = sizes.unbind(1)
    smallest, largest = areas
    narrowest, widest = aspects

    area = _between(smallest, largest, numbers.area.double()) * (height * width)[:, None]  # [n, tries]
    aspect = _between(math.log(narrowest), math.log(widest), numbers.aspect.double()).exp()  # [n, tries]
    tries = torch.stack([area / aspect, area * aspect], 2).sqrt().round()  # [n, tries, 2]
    fits = ((tries >= 1) & (tries <= sizes[:, None])).all(2)  # [n, tries]
    first_that_fits = tries[torch.arange(len(sizes)), fits.byte().argmax(1)]  # [n, 2]

    # Where no try fits, the box is the largest central one that has an allowed aspect ratio.
    fallback = torch.stack([width / narrowest, height * widest], 1).round().clamp(min=1).minimum(sizes)
    found = fits.any(1, keepdim=True)
    shape = torch.where(found, first_that_fits, fallback)

    random_corner = numbers.corner * (sizes - shape + 1)
    central_corner = (sizes - shape) / 2
    corner = torch.where(found, random_corner, central_corner).floor()
    return torch.cat([corner, shape], 1).long()

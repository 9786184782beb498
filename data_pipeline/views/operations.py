"""What follows the crop, in batched PyTorch, after either executor. Operations equal torchvision's, if it has them.

Images are [n, channels, size, size] floats in [0, 1]. An operation's amounts are [n, 1, 1, 1].
Operations may overwrite their input.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.data_pipeline.base.accelerated import accelerated
from untaught.data_pipeline.base.devices import to_device
from untaught.data_pipeline.base.randomness import derive, normal, uniform
from untaught.data_pipeline.views.blur import gaussian_blur
from untaught.data_pipeline.views.parameters import (
    BRIGHTNESS,
    CONTRAST,
    HUE,
    SATURATION,
    ViewParameters,
    draw_parameters,
)
from untaught.data_pipeline.views.patches import cut_patches
from untaught.data_pipeline.views.stains import jitter_stains

# From this many values in an image on, gathering the chosen images costs a CPU more than a call for each.
_LARGE_IMAGE = 2**16


def apply_operations(crops: Tensor, drawn: ViewParameters) -> Tensor:
    """Turns an executor's crops, with values from 0 to 255, into augmented views in [0, 1].

    A view with a grid comes out as [n, grid², channels, side, side].
    """
    view = drawn.view
    scale = 1 / 255
    if view.quarter_turns or view.stain or view.gamma:
        crops = _change_whole_view(_as_floats(crops, scale), drawn)
        scale = 1.0

    if not view.grid:
        return _augment(crops, scale, drawn)
    if not view.each_patch:
        return _cut(_augment(crops, scale, drawn), drawn)

    patches = _cut(_as_floats(crops, scale), drawn)
    patch_seeds = derive(drawn.seeds[:, None], "patch", torch.arange(view.grid**2)).flatten()
    unused_sizes = torch.ones(len(patch_seeds), 2)
    drawn_for_patches = draw_parameters(view.but(size=view.side, crop=None), unused_sizes, patch_seeds)
    return _augment(patches.flatten(0, 1), 1, drawn_for_patches).reshape(patches.shape)


def colours(images: Tensor, drawn: ViewParameters) -> Tensor:
    """The operations from the flips to solarising. `triton_kernels.fused_colours` is their fused form."""
    _apply_where(drawn.flip, _flip_horizontally, images)
    _apply_where(drawn.vertical_flip, _flip_vertically, images)
    _apply_where(drawn.angle != 0, _rotate, images, drawn.angle)
    if drawn.jitter.any():
        _jitter(images, drawn)
    _apply_where(drawn.greyscale, _greyscale, images)
    _apply_where(drawn.blur, partial(gaussian_blur, radius=blur_radius(drawn)), images, drawn.sigma)
    _apply_where(drawn.solarise, _solarise, images)
    return images


def blur_radius(drawn: ViewParameters) -> int:
    """Three times the largest sigma, as far as reflecting the image allows."""
    largest_sigma = drawn.view.blur_sigma[1]
    return min(math.ceil(3 * largest_sigma), drawn.view.pixels - 1)


def _as_floats(crops: Tensor, scale: float) -> Tensor:
    """A contiguous copy, which the operations may overwrite."""
    return crops.new_empty(crops.shape, dtype=torch.float32).copy_(crops).mul_(scale)


def _change_whole_view(images: Tensor, drawn: ViewParameters) -> Tensor:
    """The operations from the quarter turns to gamma. All patches of a grid share them, and no kernel fuses them."""
    for turns in (1, 2, 3):
        _apply_where(drawn.quarter_turns == turns, partial(torch.rot90, k=turns, dims=(2, 3)), images)
    if drawn.view.stain:
        images = jitter_stains(images, drawn.stain_factors, drawn.stain_shifts)
    if drawn.view.gamma:
        exponents = to_device(drawn.gamma.view(-1, 1, 1, 1), images.device)
        images.clamp_(min=0).pow_(exponents)  # Bicubic resizing may overshoot.
    return images


def _cut(images: Tensor, drawn: ViewParameters) -> Tensor:
    view = drawn.view
    places = to_device(uniform(derive(drawn.seeds, "places"), view.grid**2, 2), images.device)
    return cut_patches(images, view.grid, view.cell_pixels, view.side, places).contiguous()


def _augment(crops: Tensor, scale: float, drawn: ViewParameters) -> Tensor:
    """The operations from the flips to the noise. Multiplying by `scale` brings `crops` into [0, 1]."""
    view = drawn.view
    is_rgb = crops.shape[1] == 3
    if is_rgb and not view.rotation and accelerated.takes("views", crops.device):
        from untaught.data_pipeline.views.triton_kernels import fused_colours

        images = fused_colours(crops, scale, drawn, blur_radius(drawn))
    else:
        images = colours(_as_floats(crops, scale), drawn)

    _apply_where(drawn.one_channel, _keep_one_channel, images, drawn.seeds)
    if view.channel_shift:
        images = _shift_channels(images, to_device(drawn.seeds, images.device), view.channel_shift)
    if view.noise:
        noise_seeds = to_device(derive(drawn.seeds, "noise"), images.device)
        images.add_(normal(noise_seeds, *images.shape[1:]), alpha=view.noise).clamp_(0, 1)
    return images


def _apply_where(chosen: Tensor, operation: Callable[..., Tensor], images: Tensor, *amounts: Tensor) -> None:
    """Overwrites the chosen images with `operation(images, *amounts)`.

    `chosen` and each amount are [n] and on the host, so that finding the images never waits for a GPU.
    """
    numbers = chosen.nonzero()[:, 0]
    if images.is_cpu and images[0].numel() >= _LARGE_IMAGE:
        for number in numbers.tolist():
            one = slice(number, number + 1)
            own_amounts = [amount[number].view(1, 1, 1, 1) for amount in amounts]
            images[one] = operation(images[one], *own_amounts)
    elif len(numbers):
        own_amounts = [to_device(amount[numbers].view(-1, 1, 1, 1), images.device) for amount in amounts]
        numbers = to_device(numbers, images.device)
        images[numbers] = operation(images.index_select(0, numbers), *own_amounts)


def _flip_horizontally(images: Tensor) -> Tensor:
    return images.flip(3)


def _flip_vertically(images: Tensor) -> Tensor:
    return images.flip(2)


def _rotate(images: Tensor, degrees: Tensor) -> Tensor:
    angle = degrees.flatten().deg2rad()
    cos = angle.cos()
    sin = angle.sin()
    zero = torch.zeros_like(angle)
    matrices = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def _jitter(images: Tensor, drawn: ViewParameters) -> None:
    """Each image has its own order, so each of the four steps applies each adjustment to the images that it is due."""
    adjustments: dict[int, Callable[[Tensor, Tensor], Tensor]] = {
        BRIGHTNESS: _brightness,
        CONTRAST: _contrast,
        SATURATION: _saturation,
    }
    if images.shape[1] == 3:
        adjustments[HUE] = _hue
    for due in drawn.jitter_steps().T:  # [n]
        for kind, adjust in adjustments.items():
            _apply_where(due == kind, adjust, images, drawn.jitter_amount[:, kind])


def _luma(images: Tensor) -> Tensor:
    """[n, 1, size, size]. Channels that are not RGB count equally."""
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    red, green, blue = images.split(1, 1)
    return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _brightness(images: Tensor, factor: Tensor) -> Tensor:
    """factor · image."""
    return images.mul_(factor).clamp_(0, 1)


def _contrast(images: Tensor, factor: Tensor) -> Tensor:
    """factor · image + (1 − factor) · the image's mean luma."""
    pivot = _luma(images.mean((2, 3), keepdim=True)).mul_(1 - factor)
    return images.mul_(factor).add_(pivot).clamp_(0, 1)


def _saturation(images: Tensor, factor: Tensor) -> Tensor:
    """factor · image + (1 − factor) · each pixel's luma."""
    pivot = _luma(images).mul_(1 - factor)
    return images.mul_(factor).add_(pivot).clamp_(0, 1)


def _hue(images: Tensor, turns: Tensor) -> Tensor:
    """Shifts HSV's hue. No pixel needs a comparison or a remainder, which cost the CPU ten times an addition."""
    red, green, blue = images.split(1, 1)
    low = images.amin(1, keepdim=True)
    chroma = images.amax(1, keepdim=True).sub_(low)

    # The hue in sixths of a turn, from -3 to 3: the way round the colour hexagon from red, signed by the side.
    hue = (green + blue).sub_(red).sub_(low).add_(chroma).div_(chroma + 1e-12)
    hue.copysign_(green - blue)

    # Red, green and blue have the hues 0, 2 and 4. Each channel gets the shifted hue's distance from its opposite.
    channel_hues = torch.arange(0, 6, 2, device=images.device).view(1, 3, 1, 1)
    offset = (6 * turns - channel_hues + 3).remainder(6) - 3
    from_opposite = torch.add(hue, offset, out=images).abs_().sub_(3).abs_()

    # A channel is `low` within one sixth of its opposite, and rises to `low + chroma` at two sixths.
    return from_opposite.clamp_(1, 2).mul_(chroma).add_(low.sub_(chroma))


def _greyscale(images: Tensor) -> Tensor:
    return _luma(images).expand_as(images)


def _solarise(images: Tensor) -> Tensor:
    return torch.minimum(images, 1 - images)


def _keep_one_channel(images: Tensor, seeds: Tensor) -> Tensor:
    channel = (uniform(derive(seeds, "channel")) * images.shape[1]).long()  # [n, 1, 1, 1]
    return images.take_along_dim(channel, 1).expand_as(images)


def _shift_channels(images: Tensor, seeds: Tensor, most_pixels: int) -> Tensor:
    """Pads each channel, and cuts one patch of the original size out of it at a random place."""
    _, channels, _, size = images.shape
    padded = F.pad(images, (most_pixels,) * 4, mode="replicate")
    planes = padded.flatten(0, 1)[:, None]  # [n · channels, 1, padded size, padded size]
    places = uniform(derive(seeds, "shift"), channels, 2).view(-1, 1, 2)
    return cut_patches(planes, grid=1, cell=planes.shape[-1], side=size, places=places).reshape(images.shape)

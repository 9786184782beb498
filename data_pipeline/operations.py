"""What follows the crop, in batched PyTorch, for either executor. Each operation is torchvision's.

Images are [n, channels, size, size] floats in [0, 1]; amounts are [n, 1, 1, 1]. Operations may overwrite their input.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.data_pipeline.parameters import CONTRAST, HUE, SATURATION, ViewParameters, draw_parameters
from untaught.data_pipeline.patches import cut_patches
from untaught.data_pipeline.randomness import derive, normal, uniform


def apply_operations(crops: Tensor, drawn: ViewParameters) -> Tensor:
    """From an executor's crops, in 0 to 255, to finished views in [0, 1]; patches are [n, grid², ...]."""
    images, view = crops.new_empty(crops.shape, dtype=torch.float32).copy_(crops).mul_(1 / 255), drawn.view
    if not view.each_patch or not view.grid:
        images = _augment(images, drawn)
    if not view.grid:
        return images
    places = uniform(derive(drawn.seeds, "places"), view.grid**2, 2).to(images.device, non_blocking=True)
    patches = cut_patches(images, view.grid, view.cell_pixels, view.side, places).contiguous()
    if view.each_patch:
        seeds = derive(drawn.seeds[:, None], "patch", torch.arange(view.grid**2)).flatten()
        own = draw_parameters(view.but(size=view.side, crop=None), torch.ones(len(seeds), 2), seeds)
        patches = _augment(patches.flatten(0, 1), own).view_as(patches)
    return patches


def _augment(images: Tensor, drawn: ViewParameters) -> Tensor:
    def apply(operation: Callable[..., Tensor], chosen: Tensor, *amounts: Tensor) -> None:
        rows = chosen.nonzero()[:, 0]  # on the host, so a GPU never waits
        if len(rows):
            amounts = tuple(a[rows].view(-1, 1, 1, 1).to(images.device, non_blocking=True) for a in amounts)
            rows = rows.to(images.device, non_blocking=True)
            images.index_copy_(0, rows, operation(images.index_select(0, rows), *amounts))

    apply(lambda x: x.flip(3), drawn.flip)
    apply(lambda x: x.flip(2), drawn.vertical_flip)
    apply(_rotate, drawn.angle != 0, drawn.angle)
    if drawn.jitter.any():
        # Each image has its own order. Three of the four operations are one blend, which all take together.
        hue_turn = (drawn.jitter_order == HUE).byte().argmax(1)
        blends = _blend_weights(drawn).to(images.device, non_blocking=True)
        for turn in range(4):
            apply(_hue, drawn.jitter & (hue_turn == turn) & (images.shape[1] == 3), drawn.jitter_amount[:, HUE])
            if turn < len(blends):
                _blend(images, *blends[turn])
    apply(lambda x: _grey(x).expand_as(x), drawn.greyscale)
    apply(partial(_blur, radius=blur_radius(drawn)), drawn.blur, drawn.sigma)
    apply(lambda x: torch.minimum(x, 1 - x), drawn.solarise)
    apply(_one_channel, drawn.one_channel, drawn.seeds)
    if drawn.view.channel_shift:
        images = _shift_channels(images, drawn.seeds.to(images.device, non_blocking=True), drawn.view.channel_shift)
    if drawn.view.noise:
        noise = normal(derive(drawn.seeds, "noise").to(images.device, non_blocking=True), *images.shape[1:])
        images.add_(noise, alpha=drawn.view.noise).clamp_(0, 1)
    return images


def _one_channel(images: Tensor, seeds: Tensor) -> Tensor:
    return images.take_along_dim((uniform(derive(seeds, "channel")) * images.shape[1]).long(), 1).expand_as(images)


def _shift_channels(images: Tensor, seeds: Tensor, most: int) -> Tensor:
    planes = F.pad(images, (most,) * 4, mode="replicate").flatten(0, 1)[:, None]
    places = uniform(derive(seeds, "shift"), images.shape[1], 2).view(-1, 1, 2)
    return cut_patches(planes, 1, planes.shape[-1], images.shape[-1], places).reshape(images.shape)


def blur_radius(drawn: ViewParameters) -> int:
    """Three of the largest sigma, as far as reflecting the image allows."""
    return min(math.ceil(3 * drawn.view.blur_sigma[1]), drawn.view.pixels - 1)


def _rotate(images: Tensor, degrees: Tensor) -> Tensor:
    angle = degrees.flatten().deg2rad()
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    matrices = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    red, green, blue = images.split(1, 1)
    return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _blend_weights(drawn: ViewParameters) -> Tensor:
    """[3 turns, 3 weights, n, 1, 1, 1]. Brightness blends with black, contrast with the mean, saturation with grey."""
    order = drawn.jitter_order[drawn.jitter_order != HUE].view(-1, 3)
    factor = torch.where(drawn.jitter[:, None], drawn.jitter_amount.gather(1, order), 1)
    weights = torch.stack([factor, (1 - factor) * (order == CONTRAST), (1 - factor) * (order == SATURATION)])
    return weights.permute(2, 0, 1)[..., None, None, None].contiguous()


def _blend(images: Tensor, of_image: Tensor, of_mean: Tensor, of_grey: Tensor) -> Tensor:
    grey = _grey(images)
    mean = grey.mean((2, 3), keepdim=True)
    return images.mul_(of_image).add_(grey.mul_(of_grey).add_(mean * of_mean)).clamp_(0, 1)


def _hue(images: Tensor, turns: Tensor) -> Tensor:
    """Turns HSV's hue, with no comparison or remainder per pixel: those cost the CPU ten times an addition."""
    red, green, blue = images.split(1, 1)
    low = images.amin(1, keepdim=True)
    chroma = images.amax(1, keepdim=True).sub_(low)
    # Hue in sixths of a turn, from -3 to 3: the way round the colour hexagon from red, signed by the side.
    hue = (green + blue).sub_(red).sub_(low).add_(chroma).div_(chroma + 1e-12).copysign_(green - blue)
    # A channel is full within one sixth of its own hue (0, 2, 4), and fades out by two.
    own_hue = torch.arange(0, 6, 2, device=images.device).view(1, 3, 1, 1)
    offset = (6 * turns - own_hue + 3).remainder(6) - 3
    from_opposite = torch.add(hue, offset, out=images).abs_().sub_(3).abs_()
    return from_opposite.clamp_(1, 2).mul_(chroma).add_(low.sub_(chroma))


def _blur(images: Tensor, sigma: Tensor, radius: int) -> Tensor:
    taps = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-0.5 * (taps / sigma) ** 2).softmax(-1).repeat_interleave(images.shape[1], 0)
    planes = F.pad(images.flatten(0, 1)[None], (radius,) * 4, mode="reflect")
    planes = F.conv2d(planes, kernels, groups=len(kernels))
    return F.conv2d(planes, kernels.mT, groups=len(kernels)).view_as(images)

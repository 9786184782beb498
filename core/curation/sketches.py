"""A sketch is a tiny grey copy of an image, stretched to its own contrast, with the levels that it had.

Features say what an image shows, and cannot tell a copy from a look-alike. Sketches can. They travel from the workers
as more columns of the features. Shapes: B images, C channels.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 30
_PIXELS_PER_FLOAT = 3  # float32 holds 24 bits exactly.
_LEVELS = 3  # as in `Sketches`
_COLUMNS = SIDE**2 // _PIXELS_PER_FLOAT + _LEVELS


class Sketches(NamedTuple):
    """What `without_sketches` takes from the features."""

    pixels: np.ndarray  # [B, SIDE, SIDE] of uint8
    levels: np.ndarray  # [B, 3] The lowest and the highest mean of a channel, and the largest deviation. White is 255.


def with_sketches(features: Tensor, images: Tensor) -> Tensor:
    """The features [B, D] with more columns, from images [B, C, height, width] in which white is 1."""
    deviations, means = torch.std_mean(255 * images, (2, 3))
    levels = torch.stack([means.amin(1), means.amax(1), deviations.amax(1)], 1)
    grey = F.interpolate(images.mean(1, keepdim=True), SIDE, mode="bilinear", antialias=True).flatten(1)
    lowest, highest = grey.aminmax(dim=1, keepdim=True)
    pixels = (255 * (grey - lowest) / (highest - lowest).clamp(min=1e-6)).round().cpu()
    packed = (pixels.view(len(pixels), -1, _PIXELS_PER_FLOAT) * 256.0 ** torch.arange(_PIXELS_PER_FLOAT)).sum(2)
    return torch.cat([features, packed, levels.cpu()], 1)


def without_sketches(columns: Tensor) -> tuple[Tensor, Sketches]:
    """The inverse of `with_sketches`."""
    features, packed, levels = columns.split([columns.shape[1] - _COLUMNS, _COLUMNS - _LEVELS, _LEVELS], 1)
    pixels = packed.long()[..., None] >> 8 * torch.arange(_PIXELS_PER_FLOAT) & 255
    return features, Sketches(pixels.to(torch.uint8).view(-1, SIDE, SIDE).numpy(), levels.numpy())

"""Makes stored pixels [height, width, channels] smaller, in their own type."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from untaught.data_pipeline.decoding.normalisation import real_values


def shrink(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """With antialiasing. Pixels of that size already come back as they are."""
    if pixels.shape[:2] == (height, width):
        return pixels
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
        return np.atleast_3d(np.asarray(resize_8_bit(pixels, height, width)))
    return shrink_deep(pixels, height, width)


def resize_8_bit(pixels: np.ndarray, height: int, width: int) -> Image.Image:
    """Resizes band by band, since Pillow would weigh the colours by a fourth band, as if it were alpha."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    bands = [band.resize((width, height), Image.Resampling.BICUBIC) for band in image.split()]
    return Image.merge(image.mode, bands)


def shrink_deep(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Keeps a raster's no-data value out of the blend, by normalised convolution.

    A new pixel is the mean of the real values under it, or no-data if most of what is under it is.
    """

    def resized(values: np.ndarray) -> np.ndarray:
        planes = torch.from_numpy(values.astype(np.float64)).permute(2, 0, 1)[None]  # [1, channels, height, width]
        planes = F.interpolate(planes, (height, width), mode="bilinear", antialias=True)
        return planes[0].permute(1, 2, 0).numpy()

    is_real = real_values(pixels)
    real_share = resized(is_real)
    means = resized(np.where(is_real, pixels, 0)) / np.maximum(real_share, 0.5)
    if pixels.dtype.kind != "f":
        means = means.round()
    shrunk = means.astype(pixels.dtype)
    if is_real.all():
        return shrunk
    no_data = pixels[~is_real][0]
    return np.where(real_share >= 0.5, shrunk, no_data)

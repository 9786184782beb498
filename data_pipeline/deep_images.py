"""Images that Pillow would cut down to 8 bits or to three channels. All come out as [height, width, channels]."""

import io
from typing import Any

import numpy as np

from untaught.data_pipeline.errors import BadFile

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MOST_CHANNELS = 512
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)
_ALPHA = (1, 2)


def is_deep_png(data: bytes) -> bool:
    return data.startswith(b"\x89PNG") and data[24:25] == b"\x10"


def decode_deep_png(data: bytes) -> np.ndarray:
    import imagecodecs

    pixels = np.atleast_3d(imagecodecs.png_decode(data))
    return pixels if pixels.shape[2] % 2 else _over_white(pixels)


class Tiff:
    def __init__(self, data: bytes) -> None:
        import tifffile

        self._series: Any = tifffile.TiffFile(io.BytesIO(data)).series[0]
        self._page = page = self._series.keyframe
        shape, axes = self._series.shape, self._series.axes
        if len(shape) > 3 or set(axes) & set("ZT"):
            raise BadFile(f"it is a stack of shape {shape}, not one image")
        # Where the file does not say which axis has the channels, it is the shortest.
        self._axis = None if len(shape) < 3 else int(np.argmin(shape)) if "Q" in axes else 2 * (axes[0] == "Y")
        self.height, self.width = (side for axis, side in enumerate(shape) if axis != self._axis)
        self.channels = 1 if self._axis is None else shape[self._axis]
        simple = (
            page.bitspersample <= 8
            and page.dtype.kind in "ub"
            and (axes == "YX" or (page.photometric, self.channels) == (_RGB, 3))
        )
        self.is_deep = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) and not simple

    def decode(self, keep_alpha: bool) -> np.ndarray:
        page, pixels = self._page, self._series.asarray(maxworkers=1)
        pixels = pixels[..., None] if self._axis is None else np.moveaxis(pixels, self._axis, 2)
        if page.photometric == _WHITE_IS_ZERO and pixels.dtype.kind == "u":
            pixels = 2**page.bitspersample - 1 - pixels
        marked = self.channels in (2, 4) and set(page.extrasamples) & set(_ALPHA)
        if marked and not keep_alpha and _is_transparency(pixels[..., -1]):
            pixels = _over_white(pixels)
        return upright(pixels, int(page.tags.valueof("Orientation", 1)))


def _is_transparency(band: np.ndarray) -> bool:
    """Writers call any fourth band alpha, near infrared included. Real alpha is mostly opaque where not clear."""
    return band.dtype.kind == "u" and 2 * (band == np.iinfo(band.dtype).max).sum() > (band > 0).sum()


def _over_white(pixels: np.ndarray) -> np.ndarray:
    colour, full = pixels[..., :-1], np.iinfo(pixels.dtype).max
    alpha, white = pixels[..., -1:] / np.float32(full), 2 ** max(int(colour.max()).bit_length(), 8) - 1
    return (colour * alpha + white * (1 - alpha)).round().astype(pixels.dtype)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """`orientation` is EXIF's, from 1 to 8."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]

"""TIFF files of any depth and with any number of bands, through tifffile."""

import io
from typing import Any

import numpy as np

from untaught.data_pipeline.base.errors import BadFile
from untaught.data_pipeline.decoding.alpha import MAY_HAVE_ALPHA, is_opaque, is_transparency, over_white
from untaught.data_pipeline.decoding.orientation import UPRIGHT, upright

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # classic and BigTIFF, in both byte orders

# Values of the tag PhotometricInterpretation.
_WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_RGB = 2
PALETTE = 3
_YCBCR = 6
# A value of the tag Compression.
_JPEG = 7
# Values of the tag ExtraSamples.
_UNSPECIFIED = 0
_PREMULTIPLIED_ALPHA = 1
# A bit of the tag NewSubfileType.
_PAGE_OF_DOCUMENT = 2

_FEW_BANDS = 16  # as many as a multispectral sensor has


class IsStack(BadFile):
    """The file is many images, in depth or in time. `cutting` reads those."""


class Tiff:
    """The first image of a TIFF file. Constructing it reads the header alone.

    Attributes:
        is_deep: Pillow would lose bits or bands of it.
        can_decode: `decode` gives intensities. It does not for a palette or for inks, which are left to Pillow.
    """

    def __init__(self, data: bytes) -> None:
        import tifffile

        series: Any = tifffile.TiffFile(io.BytesIO(data)).series[0]
        page = series.keyframe
        self._page = page
        self._image = first_image(series)

        shape = self._image.shape
        self._channel_axis = channel_axis(self._image)
        self.height, self.width = (side for axis, side in enumerate(shape) if axis != self._channel_axis)
        self.channels = 1 if self._channel_axis is None else shape[self._channel_axis]

        self.is_deep = holds_intensities(page) and not self._is_plain_grey_or_rgb()
        is_direct = holds_intensities(page) or is_ycbcr_jpeg(page)
        self.can_decode = self.is_deep or (is_direct and page.bitspersample in (1, 8))

    def decode(self, channels: int | None) -> np.ndarray:
        """Upright pixels [height, width, channels]. A run of 2 or 4 `channels` gets the last band whatever it is."""
        pixels = self._image.asarray(maxworkers=1)
        pixels = self._with_channels_last(pixels)
        pixels = with_black_at_zero(self._page, pixels)
        may_drop_alpha = channels not in MAY_HAVE_ALPHA and may_have_alpha(self._page, self.channels)
        if may_drop_alpha and is_alpha(self._page, pixels[..., -1]):
            pixels = laid_over_white(self._page, pixels)
        return upright(pixels, int(self._page.tags.valueof("Orientation", UPRIGHT)))

    def _is_plain_grey_or_rgb(self) -> bool:
        page = self._page
        if page.bitspersample > 8 or page.dtype.kind not in "ub":
            return False
        is_grey = self._image.axes == "YX"
        is_rgb = page.photometric == _RGB and self.channels == 3
        return is_grey or is_rgb

    def _with_channels_last(self, pixels: np.ndarray) -> np.ndarray:
        if self._channel_axis is None:
            return pixels[..., None]
        return np.moveaxis(pixels, self._channel_axis, 2)


def holds_intensities(page: Any) -> bool:
    """Whether the stored values are grey levels, colours or bands, and not inks or places in a palette."""
    return page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)


def is_ycbcr_jpeg(page: Any) -> bool:
    """Only where it is compressed as JPEG does tifffile turn YCbCr into RGB."""
    return page.photometric == _YCBCR and page.compression == _JPEG


def with_black_at_zero(page: Any, pixels: np.ndarray) -> np.ndarray:
    """Inverts the values if the page says so. Single bits become 0 and 255."""
    is_inverted = page.photometric == _WHITE_IS_ZERO
    if pixels.dtype == bool:
        return (pixels != is_inverted) * np.uint8(255)
    if is_inverted and pixels.dtype.kind == "u":
        return 2**page.bitspersample - 1 - pixels
    return pixels


def may_have_alpha(page: Any, channels: int) -> bool:
    """Whether the header allows the last of these channels to be transparency."""
    return channels in MAY_HAVE_ALPHA and len(page.extrasamples) == 1


def is_alpha(page: Any, band: np.ndarray) -> bool:
    """Writers label measurements as alpha and masks as unspecified, so the band's values decide too."""
    return is_opaque(band) if page.extrasamples[0] == _UNSPECIFIED else is_transparency(band)


def laid_over_white(page: Any, pixels: np.ndarray) -> np.ndarray:
    """The pixels without their alpha band."""
    return over_white(pixels, premultiplied=page.extrasamples[0] == _PREMULTIPLIED_ALPHA)


def first_image(series: Any) -> Any:
    """The series, or a document's first page, as an animation gives its first frame."""
    return series.keyframe if _is_document(series) else series


def _is_document(series: Any) -> bool:
    """Whether the pages are black and white, or are numbered as scanners and fax software do."""
    page = series.keyframe
    if page.bitspersample == 1:
        return True
    is_numbered = bool(page.subfiletype & _PAGE_OF_DOCUMENT) or "PageNumber" in page.tags
    return series.axes[0] == "I" and is_numbered


def channel_axis(image: Any) -> int | None:
    """Which axis of a page or a series holds the bands, if there is one. Raises `IsStack`, or `BadFile` if unclear.

    Its `axes` has tifffile's letters: Y is the height, Z the depth and T the time. I is pages that nothing describes,
    and Q is a dimension of an array that has no name.
    """
    shape, axes, bits = image.shape, image.axes, image.keyframe.bitspersample
    if len(shape) > 3 or "Z" in axes or "T" in axes:
        raise IsStack(f"it is a stack of shape {shape}, not one image")
    if len(shape) < 3:
        return None
    if axes[0] == "Y":
        return 2
    if axes[0] not in "IQ":
        return 0

    # The file does not say what its axes are, so their lengths must.
    first, middle, last = shape
    if axes[0] == "I" and first == 3 and bits <= 8:
        raise BadFile("its three grey pages may be a document or colours; save them as three files, or as RGB")
    # tifffile stores an array [height, width, bands] as one page for each row of pixels.
    if axes[0] == "Q" and _looks_bands_last(first, middle, last):
        return 2
    if first <= min(middle, last):
        return 0
    raise IsStack(
        f"it is a stack of shape {shape}, not one image; if one axis has bands, save it with tifffile's planarconfig"
    )


def _looks_bands_last(height: int, width: int, bands: int) -> bool:
    shorter_side = min(height, width)
    is_square = height == width and width != bands
    has_few_bands = bands < shorter_side and bands <= max(_FEW_BANDS, shorter_side // 4)
    return is_square or has_few_bands

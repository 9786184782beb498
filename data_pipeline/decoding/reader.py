"""From bytes or Python objects to pictures.

`open_picture` reads a header, and `decode` gives the pixels that a run needs. Ordinary JPEGs skip the second step:
they stay encoded, for the executors' faster decoders. Pixels are [height, width, channels] throughout.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from untaught.data_pipeline.base.errors import BadFile, UserError
from untaught.data_pipeline.decoding.alpha import MAY_HAVE_ALPHA, is_transparency, over_white
from untaught.data_pipeline.decoding.high_bit_depth import JPEG2000_SIGNATURES, Jpeg2000, decode_deep_png, is_deep_png
from untaught.data_pipeline.decoding.jpeg import Jpeg, open_jpeg
from untaught.data_pipeline.decoding.normalisation import Normalisation
from untaught.data_pipeline.decoding.orientation import UPRIGHT, upright
from untaught.data_pipeline.decoding.pillow_files import open_image
from untaught.data_pipeline.decoding.tiff import TIFF_SIGNATURES, Tiff
from untaught.data_pipeline.storage.errors import StoreUnavailable

MOST_PIXELS = 250_000_000  # with up to three channels; in proportion fewer with more
MOST_CHANNELS = 512
GREY_OR_RGB = (1, 3)  # numbers of channels
LUMA = (0.299, 0.587, 0.114)  # the weights of red, green and blue in grey

# Past this many pixels Pillow warns of a JPEG or a TIFF, and past twice as many it refuses. Its limit is shared by the
# whole process, so it is left alone, and other decoders take such files.
_LARGEST_FOR_PILLOW = 89_000_000
# The `format` of what was not a file. The second is a Pillow image that has transparency.
_ARRAY = "array"
_ARRAY_WITH_ALPHA = "array with alpha"


class Picture(NamedTuple):
    """One image on its way through the loader, either still encoded or as pixels."""

    height: int  # Height and width may still swap, when the image is decoded and turned upright.
    width: int
    content: Any  # the file's bytes, or upright pixels
    ordinary: bool = False  # It is a JPEG that an executor can decode.
    deep: bool = False  # It has more than 8 bits, or is neither grey nor RGB, so no executor takes it.
    channels: int = 3  # at most
    format: str = _ARRAY  # Pillow's name for the file's format
    ready: bool = False  # `content` is pixels in the form that cropping needs.

    @property
    def encoded(self) -> bool:
        """Whether `content` is a file's bytes."""
        return isinstance(self.content, bytes)

    @property
    def decoded_bytes(self) -> int:
        """The most memory that `decode`'s result takes: float32 if it is deep, and otherwise RGB of uint8."""
        bytes_per_pixel = 4 * self.channels if self.deep else 3
        return self.height * self.width * bytes_per_pixel


def open_picture(content: Any) -> Picture:
    """Takes a file's bytes, of which it reads the header alone, or an image object. Raises `BadFile`."""
    if isinstance(content, BadFile):  # The fetcher could not read the file.
        raise content
    if not isinstance(content, bytes):
        return _within_limits(_open_object(content))
    jpeg = open_jpeg(content)
    if jpeg is not None and _too_large_for_pillow(jpeg):
        return _within_limits(Picture(jpeg.height, jpeg.width, content, format="JPEG"))
    if jpeg is not None and jpeg.is_ordinary:
        return Picture(jpeg.height, jpeg.width, content, ordinary=True, format="JPEG")
    with errors_as_bad_file():
        return _within_limits(_open_file(content))


def stored_pixels(picture: Picture, at_least: int | None = None, channels: int | None = None) -> np.ndarray:
    """Upright pixels in the file's own type and channels. Raises `BadFile`.

    Args:
        picture: What `open_picture` gave.
        at_least: Allows a JPEG to come smaller, which is faster, down to sides of this length.
        channels: The run's, which say whether an alpha band is kept. Without them, the band's own values decide.
    """
    if picture.encoded:
        with errors_as_bad_file():
            return _decode_file(picture, at_least, channels)
    if picture.format == _ARRAY_WITH_ALPHA:
        return _without_transparency(picture.content, channels)
    return picture.content


def fits(found: int, channels: int) -> bool:
    """Whether a run of `channels` takes an image of `found`. Grey and colour convert into each other."""
    return found == channels or (found in GREY_OR_RGB and channels in GREY_OR_RGB)


def pixels_for_run(picture: Picture, channels: int) -> np.ndarray:
    """`stored_pixels`, or `BadFile` if a run of `channels` cannot take them."""
    pixels = stored_pixels(picture, channels=channels)
    if not fits(pixels.shape[2], channels):
        raise BadFile(f"it has {pixels.shape[2]} channels, and the run has {channels}")
    return pixels


def decode(picture: Picture, normalisation: Normalisation) -> Picture:
    """The picture, ready to crop. Raises `BadFile`.

    Its pixels are RGB of uint8, for an executor. If it is deep, they are float32 in which white is 255, and have
    the run's channels.
    """
    pixels = pixels_for_run(picture, normalisation.channels)
    deep = picture.deep or normalisation.channels not in GREY_OR_RGB
    channels = normalisation.channels if deep else 3
    if deep:
        pixels = 255 * normalisation.scale(pixels)
        if pixels.shape[2] > channels:  # This is a colour image in a grey run.
            pixels = pixels @ np.array(LUMA, np.float32)[:, None]

    height, width = pixels.shape[:2]
    return picture._replace(
        height=height,
        width=width,
        content=np.array(np.broadcast_to(pixels, (height, width, channels)), order="C"),
        ordinary=False,
        deep=deep,
        format=_ARRAY if picture.format == _ARRAY_WITH_ALPHA else picture.format,
        ready=True,
    )


def reduced(picture: Picture, factor: int) -> Picture:
    """An ordinary JPEG decoded at 1/2, 1/4 or 1/8 of its size.

    One that Pillow refuses comes back as it was, so that the usual decoding finds and reports it.
    """
    try:
        with errors_as_bad_file():
            image = open_image(picture.content)
            image.draft(None, (picture.width // factor, picture.height // factor))
            pixels = np.array(image.convert("RGB"))
    except BadFile:
        return picture
    return picture._replace(height=image.height, width=image.width, content=pixels, ordinary=False, ready=True)


def _open_file(data: bytes) -> Picture:
    """A format that Pillow cannot read in full has a branch here and one in `_decode_file`."""
    if not data:
        raise BadFile("it is empty")
    if data.startswith(TIFF_SIGNATURES):
        tiff = Tiff(data)
        if tiff.is_deep:
            return Picture(tiff.height, tiff.width, data, deep=True, channels=tiff.channels, format="TIFF")
        if tiff.can_decode and _too_large_for_pillow(tiff):
            return Picture(tiff.height, tiff.width, data, format="TIFF")
    if data.startswith(JPEG2000_SIGNATURES):
        jp2 = Jpeg2000(data)
        if jp2.is_deep:
            return Picture(jp2.height, jp2.width, data, deep=True, channels=jp2.channels, format="JPEG2000")
    image = open_image(data)
    deep = is_deep_png(data) or _has_deep_mode(image)
    return Picture(image.height, image.width, data, deep=deep, format=image.format or "")


def _decode_file(picture: Picture, at_least: int | None, channels: int | None) -> np.ndarray:
    data = picture.content
    if picture.format == "JPEG" and _too_large_for_pillow(picture):
        jpeg = open_jpeg(data)
        if jpeg is not None:
            return jpeg.decode()
    if picture.format == "TIFF" and (picture.deep or _too_large_for_pillow(picture)):
        tiff = Tiff(data)
        if tiff.can_decode:
            return tiff.decode(channels)
    if picture.format == "JPEG2000" and picture.deep:
        return Jpeg2000(data).decode()

    image = open_image(data)
    if is_deep_png(data):
        pixels = upright(decode_deep_png(data), image.getexif().get(ExifTags.Base.Orientation, UPRIGHT))
    else:
        if at_least and picture.format in ("JPEG", "MPO"):  # A draft of a HEIC file would be its thumbnail.
            image.draft(None, (at_least, at_least))
        pixels = _pillow_pixels(image)
    return _without_transparency(pixels, channels)


def _too_large_for_pillow(image: Picture | Jpeg | Tiff) -> bool:
    return image.height * image.width > _LARGEST_FOR_PILLOW


def _open_object(image: Any) -> Picture:
    pixels = _pixels_of_object(image)
    height, width, channels = pixels.shape
    if isinstance(image, Image.Image) and channels in MAY_HAVE_ALPHA:
        return Picture(height, width, pixels, format=_ARRAY_WITH_ALPHA)
    deep = pixels.dtype != np.uint8 or channels not in GREY_OR_RGB
    return Picture(height, width, pixels, deep=deep, channels=channels)


def _pixels_of_object(image: Any) -> np.ndarray:
    if isinstance(image, Image.Image):
        with errors_as_bad_file():
            return _pillow_pixels(image)
    if isinstance(image, torch.Tensor) and image.ndim in (2, 3):
        channels_last = image.permute(1, 2, 0) if image.ndim == 3 else image
        return np.atleast_3d(channels_last.numpy(force=True))
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        return np.atleast_3d(image)
    raise UserError(
        f"A data set gave a {type(image).__name__} as an image. Give a Pillow image, a tensor [channels, height, "
        "width], an array [height, width, channels], a file's bytes or its path."
    )


def _has_deep_mode(image: Image.Image) -> bool:
    """Whether Pillow holds it as integers of more than 8 bits, or as floats."""
    return image.mode.startswith(("I", "F"))


def _pillow_pixels(image: Image.Image) -> np.ndarray:
    """Upright grey or RGB, with alpha as the last band if there is any."""
    image = ImageOps.exif_transpose(image)
    if not _has_deep_mode(image):
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        if image.has_transparency_data:
            mode += "A"
        image = image.convert(mode)
    return np.atleast_3d(np.asarray(image))


def _without_transparency(pixels: np.ndarray, run_channels: int | None) -> np.ndarray:
    """Blends alpha over white, in a format that defines a second or fourth band as alpha."""
    channels = pixels.shape[2]
    if channels not in MAY_HAVE_ALPHA:
        return pixels
    keeps_last_band = run_channels in MAY_HAVE_ALPHA if run_channels else not is_transparency(pixels[..., -1])
    if keeps_last_band:
        return pixels
    if pixels.dtype != np.uint8:
        return over_white(pixels)

    # Pillow blends many times faster than NumPy.
    image = Image.fromarray(pixels).convert("RGBA")
    blended = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return np.asarray(blended)[..., : channels - 1]


def _within_limits(picture: Picture) -> Picture:
    values = picture.height * picture.width * max(picture.channels, 3)
    if not 0 < values <= 3 * MOST_PIXELS:
        raise BadFile(f"it is {picture.width:,} × {picture.height:,}, and the limit is {MOST_PIXELS:,} pixels")
    if picture.channels > MOST_CHANNELS:
        raise BadFile(f"it has {picture.channels} channels, and the limit is {MOST_CHANNELS}")
    return picture


@contextmanager
def errors_as_bad_file() -> Iterator[None]:
    """A lack of memory or of a library, or a read that fails, is not the file's fault, so those errors pass."""
    try:
        yield
    except (BadFile, MemoryError, ImportError, UserError):
        raise
    except Image.UnidentifiedImageError:
        raise BadFile("it is not an image") from None
    except Image.DecompressionBombError:
        raise BadFile("it is past Pillow's limit of pixels for its format; save it as PNG or JPEG") from None
    except Exception as error:  # Decoders raise errors of every type for a damaged file.
        if isinstance(error, StoreUnavailable) or (isinstance(error, OSError) and error.errno):
            raise
        raise BadFile(str(error) or type(error).__name__) from None

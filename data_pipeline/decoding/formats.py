"""The image formats that are read. A new one starts with an entry in `FORMATS`.

This module imports no decoder, so that listing a folder can use it.
"""

import re
from typing import NamedTuple

SIGNATURE_LENGTH = 132  # bytes that `has_image_signature` and `has_dicom_signature` need

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8", ".svs", ".qptiff")
# These are no image formats. `cutting` reads their frames and slices.
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv")
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")


class ImageFormat(NamedTuple):
    """How the files of one format are recognised. They are always decoded by their contents, not by their names."""

    name: str  # Pillow's name for it
    suffixes: tuple[str, ...]  # in lower case; a file that has one counts as an image
    signature: bytes | None = None  # a pattern of first bytes, by which a file with an unknown suffix counts too


# Pillow is allowed these alone. It knows many more, and one of them (EPS) starts another program.
FORMATS = (
    ImageFormat("JPEG", (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"), rb"\xff\xd8\xff"),
    ImageFormat("PNG", (".png", ".apng"), rb"\x89PNG"),
    ImageFormat("WEBP", (".webp",), rb"RIFF....WEBP"),
    ImageFormat("BMP", (".bmp",)),
    ImageFormat("GIF", (".gif",), rb"GIF8[79]a"),
    ImageFormat("TIFF", TIFF_SUFFIXES),
    ImageFormat("AVIF", (".avif",), rb"....ftypavi[fs]"),
    ImageFormat("PPM", (".ppm", ".pgm", ".pbm", ".pnm")),
    ImageFormat("JPEG2000", (".jp2", ".j2k", ".j2c", ".jpf", ".jpx"), rb"....jP  \r\n"),
    ImageFormat("HEIF", (".heic", ".heif", ".hif"), rb"....ftyp(hei[cx]|mif1)"),
)

EXTENSIONS = tuple(suffix for image_format in FORMATS for suffix in image_format.suffixes)
ALL_SUFFIXES = EXTENSIONS + VIDEO_SUFFIXES + DICOM_SUFFIXES
_SIGNATURES = [re.compile(image_format.signature, re.DOTALL) for image_format in FORMATS if image_format.signature]


def has_image_signature(first_bytes: bytes) -> bool:
    """Whether a file that starts with these bytes is surely an image, whatever its name."""
    return any(signature.match(first_bytes) for signature in _SIGNATURES)


def has_dicom_signature(first_bytes: bytes) -> bool:
    """Whether it is a DICOM file. Scanners often write them without a suffix."""
    return first_bytes[128:132] == b"DICM"

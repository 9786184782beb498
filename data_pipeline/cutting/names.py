"""A piece is a tile, a frame or a slice. Its name is its file's, with a fragment that says where in there it lies.

    slide.svs#x=448&y=0&w=448&h=448&scale=0.5     video.mp4#t=12.5     IM0001#slice=0&series=3f1c09ab52d7

The name is all that is needed to read the piece. So an index, a manifest or a table of features holds it like any path.
"""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from untaught.data_pipeline.base.errors import BadFile
from untaught.data_pipeline.index.index import binary_parts

_NUMBER = r"\d{1,12}(?:\.\d{1,12})?"
WINDOW = rf"-?{_NUMBER}:{_NUMBER}"  # a DICOM window's centre and width
_FIELD = rf"(?:(?:t|scale)={_NUMBER}|(?:slice|x|y|w|h)=\d{{1,12}}|series=[0-9a-f]+|window={WINDOW})"
FRAGMENT = rf"#{_FIELD}(?:&{_FIELD})*$"  # Python and Arrow both read this expression.
_FRAGMENT = re.compile(FRAGMENT, re.ASCII)
_TYPES = {"t": float, "scale": float, "series": str, "window": str}  # The other fields are integers.


class Piece(NamedTuple):
    """Where a piece lies in its file. The fields have the names and the order that they have in a fragment."""

    t: float | None = None  # in seconds from a video's first frame
    slice: int | None = None  # counted from 0
    series: str | None = None  # a hash that the slices of one DICOM series share
    window: str | None = None  # in the place of a DICOM file's own
    x: int | None = None  # A tile's box, in pixels of the upright image at its full resolution.
    y: int | None = None
    w: int | None = None
    h: int | None = None
    scale: float | None = None  # by which the box is shrunk

    @staticmethod
    def parse(fragment: str) -> "Piece":
        """The inverse of `fragment`."""
        fields = (field.split("=") for field in fragment[1:].split("&") if field)
        return Piece(**{key: _TYPES.get(key, int)(value) for key, value in fields})

    @property
    def fragment(self) -> str:
        """What follows the file's name. It is empty for a whole image."""
        fields = [f"{key}={as_text(value)}" for key, value in zip(self._fields, self, strict=True) if value is not None]
        return f"#{'&'.join(fields)}" if fields else ""

    @property
    def plane(self) -> "Piece":
        """The whole image, frame or slice that this is a part of."""
        return Piece(self.t, self.slice, self.series, self.window)

    @property
    def is_tile(self) -> bool:
        """Whether it is less than its plane."""
        return self != self.plane

    def box(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Its top, left, height and width in a plane of this size. Raises `BadFile` if it does not lie within."""
        top, left = self.y or 0, self.x or 0
        own_height = height - top if self.h is None else self.h
        own_width = width - left if self.w is None else self.w
        if not (0 < own_height <= height - top and 0 < own_width <= width - left):
            raise BadFile(f"the tile does not lie within the image, which is {width:,} × {height:,}")
        if self.scale is not None and not 0 < self.scale <= 1:
            raise BadFile("a tile's scale must be above 0 and at most 1")
        return top, left, own_height, own_width

    def scaled(self, length: int) -> int:
        """How long so many pixels of the plane are in this piece."""
        return max(round(length * (self.scale or 1)), 1)


def as_text(value: object) -> str:
    """A field's value. Floats have up to six decimals, and no exponent."""
    return f"{value:.6f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)


def split_fragment(name: str) -> tuple[str, str]:
    """An item's file, and its fragment, which is empty unless the item is a piece."""
    match = _FRAGMENT.search(name) if "#" in name else None
    return (name[: match.start()], match[0]) if match else (name, "")


def file_of(name: str) -> str:
    """The name without any fragment."""
    return split_fragment(name)[0]


def are_pieces(paths: pa.Array) -> np.ndarray:
    """Which of these paths have a fragment."""
    _, text = binary_parts(paths)
    if not (text == ord("#")).any():  # This is many times faster than the expression.
        return np.zeros(len(paths), bool)
    return matching(paths, FRAGMENT)


def matching(paths: pa.Array, expression: str) -> np.ndarray:
    """Which of these paths hold the regular expression."""
    return pc.match_substring_regex(paths, expression).to_numpy(zero_copy_only=False)


def group_of(name: str) -> str:
    """What a piece shares with those that are too alike to stand on both sides of a split: its series or its file."""
    file, fragment = split_fragment(name)
    series = Piece.parse(fragment).series if "series=" in fragment else None
    return f"series {series}" if series else file

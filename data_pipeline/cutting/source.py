"""What every kind of file that is cut offers, and the simplest kind: an image that can only be decoded whole.

A plane is a whole image, frame or slice. Pixels are upright and [height, width, channels], in the file's own type.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from importlib import import_module
from itertools import groupby
from typing import IO, Any, NamedTuple

import numpy as np

from untaught.data_pipeline.base.errors import BadFile, UserError
from untaught.data_pipeline.cutting.names import Piece
from untaught.data_pipeline.cutting.settings import Cutting
from untaught.data_pipeline.decoding.reader import open_picture, stored_pixels
from untaught.data_pipeline.decoding.shrinking import shrink


class Overview(NamedTuple):
    """Evenly spaced pixels of a plane, and the plane's own size."""

    pixels: np.ndarray
    height: int
    width: int


class Source(ABC):
    """An open file. Constructing one reads its header alone.

    Attributes:
        height: That of each plane. It may still swap with the width, when a plane is turned upright.
        width: That of each plane.
        pixel_bytes: What one decoded pixel takes.
        no_data: The value that marks pixels without a measurement, if the file declares one.
    """

    height: int
    width: int
    pixel_bytes: float
    no_data: float | None = None

    def planes(self, cutting: Cutting) -> list[Piece]:
        """The planes that are items. There are none if the file holds no image."""
        return [Piece()]

    def as_listed(self, piece: Piece, cutting: Cutting) -> Piece:
        """A piece that a manifest names, under these settings."""
        return piece

    def keeps_as_jpeg(self, pixels: int) -> bool:
        """Whether a piece of so many pixels is cached as a JPEG, and not exactly."""
        return False

    @abstractmethod
    def block_of(self, piece: Piece) -> Hashable | None:
        """The same value for pieces that are best decoded together. None where a piece is cheap to read alone."""

    @abstractmethod
    def pixels_of(self, planes: Sequence[Piece]) -> Iterator[np.ndarray]:
        """Each of these whole planes."""

    def read(self, pieces: Sequence[Piece]) -> Iterator[np.ndarray]:
        """Each of these pieces. Those of one plane should follow each other."""
        by_plane = [list(group) for _, group in groupby(pieces, lambda piece: piece.plane)]
        for group, pixels in zip(by_plane, self.pixels_of([group[0].plane for group in by_plane]), strict=True):
            for piece in group:
                top, left, height, width = piece.box(*pixels.shape[:2])
                yield shrink(pixels[top : top + height, left : left + width], piece.scaled(height), piece.scaled(width))

    def overviews(self, planes: Sequence[Piece], stride: int) -> Iterator[Overview]:
        """About every `stride`-th pixel of each of these planes."""
        for pixels in self.pixels_of(planes):
            yield Overview(pixels[::stride, ::stride], *pixels.shape[:2])


class WholeImage(Source):
    """A JPEG, a PNG or any other image that `decoding.reader` takes. Its limit of pixels holds."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._picture = open_picture(stream.read())
        self.height = self._picture.height
        self.width = self._picture.width
        self.pixel_bytes = self._picture.decoded_bytes / (self.height * self.width)

    def block_of(self, piece: Piece) -> Hashable:
        """All its tiles are one block."""
        return 0

    def pixels_of(self, planes: Sequence[Piece]) -> Iterator[np.ndarray]:
        """It has only one plane."""
        for plane in planes:
            if plane != Piece():
                raise BadFile("it is a single image, without frames or slices")
            yield stored_pixels(self._picture)


def import_extra(module: str, purpose: str, packages: str) -> Any:
    """A library that is not installed with untaught."""
    try:
        return import_module(module)
    except ImportError:
        raise UserError(f"{purpose} needs a library that is not installed. Run: pip install {packages}") from None

"""A TIFF as a source: a slide, a scene or a stack. It is read by window, from the level that suits the scale."""

import math
import threading
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import groupby, product
from typing import IO, Any

import numpy as np
import torch

from untaught.data_pipeline.base.errors import BadFile
from untaught.data_pipeline.cutting.names import Piece
from untaught.data_pipeline.cutting.settings import Cutting
from untaught.data_pipeline.cutting.source import Overview, Source
from untaught.data_pipeline.cutting.tiff_windows import Level, Map, Window
from untaught.data_pipeline.decoding import tiff
from untaught.data_pipeline.decoding.orientation import UPRIGHT
from untaught.data_pipeline.decoding.shrinking import shrink

_LEVEL_TOLERANCE = 1.01  # A level's sides are rounded, so one that is meant as a quarter may be a little less.
_MOST_WASTE = 4  # A tile is read alone unless the segments are more than this many times as wide.
_ALPHA_PROBES = 5  # along each side
_ALPHA_PROBE_SIDE = 32


class TiffPlanes(Source):
    """The first image of a TIFF file, as in `decoding.tiff`. Use it only if `has_windows`."""

    def __init__(self, stream: IO[bytes], in_a_store: bool) -> None:
        import tifffile

        # An OME header may name other files, which are items of their own.
        self._series: Any = tifffile.TiffFile(stream, _multifile=False).series[0]
        self._lock = threading.Lock()
        self._in_a_store = in_a_store
        page = self._page = self._series.keyframe
        self.height, self.width = page.imagelength, page.imagewidth
        self._page_axes = len(self._series.shape) - len(page.shape)  # how many of the axes count pages
        self._is_stack = False
        self._bands_are_columns = False
        self._why_unclear = ""  # whether its pages are bands
        try:
            self._bands_are_columns = tiff.channel_axis(tiff.first_image(self._series)) == 2 and self._page_axes > 0
        except tiff.IsStack:
            self._is_stack = True
        except BadFile as fault:
            self._why_unclear = str(fault)
        pages_of_a_plane = self._stack.shape[1] if self._is_stack else self._stack.size
        self.pixel_bytes = pages_of_a_plane * page.samplesperpixel * page.bitspersample / 8
        # tifffile's own `nodata` is 0 wherever it cannot cast this text to the pixels' type.
        with suppress(ValueError):
            self.no_data = float(page.tags.valueof("GDAL_NODATA", "").replace(",", "."))
        # tifffile reads this tag on first use, which threads must not do at once.
        self._palette = (page.colormap.T >> 8).astype(np.uint8) if page.photometric == tiff.PALETTE else None

    @property
    def has_windows(self) -> bool:
        """Whether its pages are planes, upright, and in colours that need no conversion by Pillow."""
        page = self._page
        return (
            self._series.shape[self._page_axes :] == page.shape
            and page.imagedepth == 1
            and not self._bands_are_columns
            and (self._is_stack or page.tags.valueof("Orientation", UPRIGHT) == UPRIGHT)
            and (tiff.holds_intensities(page) or tiff.is_ycbcr_jpeg(page) or page.photometric == tiff.PALETTE)
        )

    def planes(self, cutting: Cutting) -> list[Piece]:
        """A stack has one for each depth and time, with all its channels."""
        if self._is_stack or (cutting.pages == "slices" and len(self._stack) > 1):
            return [Piece(slice=number) for number in range(len(self._stack))]
        return [Piece()]

    def block_of(self, piece: Piece) -> Hashable | None:
        """Tiles that share strips, or large segments, are a block."""
        level = self._level_for(1 / (piece.scale or 1))
        top, left, height, width = piece.box(self.height, self.width)
        downsampling = self.width / level.width
        seeks_cheaply = level.is_raw and not self._in_a_store
        if seeks_cheaply or level.segment_width * downsampling <= _MOST_WASTE * width:
            return None
        row = top // max(level.segment_height * downsampling, height)
        return piece.slice, piece.scale, row, left // (level.segment_width * downsampling)

    def pixels_of(self, planes: Sequence[Piece]) -> Iterator[np.ndarray]:
        """At the full resolution."""
        return self.read(planes)

    def read(self, pieces: Sequence[Piece]) -> Iterator[np.ndarray]:
        """The tiles of a block are cut from one window that spans them."""
        for _, group in groupby(pieces, lambda piece: self.block_of(piece) or piece):
            block = list(group)
            level = self._level_for(1 / (block[0].scale or 1))
            windows = [self._window_of(piece, level) for piece in block]
            top = min(rows.start for rows, _ in windows)
            left = min(columns.start for _, columns in windows)
            bottom = max(rows.stop for rows, _ in windows)
            right = max(columns.stop for _, columns in windows)
            pixels = self._pixels(level, block[0], Window(range(top, bottom), range(left, right)))
            for piece, (rows, columns) in zip(block, windows, strict=True):
                _, _, height, width = piece.box(self.height, self.width)
                tile = pixels[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
                yield shrink(tile, piece.scaled(height), piece.scaled(width))

    def overviews(self, planes: Sequence[Piece], stride: int) -> Iterator[Overview]:
        """Without a pyramid, this decodes every segment once."""
        level = self._level_for(stride)
        step = math.ceil(stride * level.width / self.width / _LEVEL_TOLERANCE)
        window = Window(range(0, level.height, step), range(0, level.width, step))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for plane in planes:
                yield Overview(self._pixels(level, plane, window, pool.map), self.height, self.width)

    @cached_property
    def _levels(self) -> list[Level]:
        """The finest comes first."""
        return [Level(series, self._lock) for series in self._series.levels]

    def _level_for(self, downsampling: float) -> Level:
        """The coarsest that has enough pixels."""
        with self._lock:  # Opening the levels reads the file.
            levels = self._levels
        return [level for level in levels if self.width / level.width <= _LEVEL_TOLERANCE * downsampling][-1]

    def _window_of(self, piece: Piece, level: Level) -> Window:
        def in_level(start: int, length: int, full_side: int, side: int) -> range:
            count = max(round(length * side / full_side), 1)
            first = min(round(start * side / full_side), side - count)
            return range(first, first + count)

        top, left, height, width = piece.box(self.height, self.width)
        return Window(in_level(top, height, self.height, level.height), in_level(left, width, self.width, level.width))

    @cached_property
    def _stack(self) -> np.ndarray:
        """[slices, channels] The numbers of the pages, where the file is taken as a stack."""
        axes = self._series.axes[: self._page_axes]
        numbers = np.arange(math.prod(self._series.shape[: self._page_axes])).reshape(self._series.shape[: len(axes)])
        if "C" not in axes:
            return numbers.reshape(-1, 1)
        numbers = np.moveaxis(numbers, axes.index("C"), -1)
        return numbers.reshape(-1, numbers.shape[-1])

    def _pages_of(self, plane: Piece) -> list[int]:
        """The pages that are this plane's channels."""
        if plane.slice is None and not self._is_stack:
            if self._why_unclear:
                raise BadFile(self._why_unclear)
            is_document = tiff.first_image(self._series) is self._page
            return [0] if is_document else list(range(self._stack.size))
        if (plane.slice or 0) >= len(self._stack):
            raise BadFile(f"it has only {len(self._stack):,} slices")
        return self._stack[plane.slice or 0].tolist()

    def _pixels(self, level: Level, plane: Piece, window: Window, map_rows: Map = map) -> np.ndarray:
        pages = [level.read(number, window, map_rows) for number in self._pages_of(plane)]
        pixels = pages[0] if len(pages) == 1 else np.concatenate(pages, 2)
        if self._palette is not None:
            return self._palette[pixels[..., 0].astype(np.intp)]
        pixels = tiff.with_black_at_zero(self._page, pixels)
        return tiff.laid_over_white(self._page, pixels) if len(pages) == 1 and self._has_alpha else pixels

    @cached_property
    def _has_alpha(self) -> bool:
        """It is decided once, from windows across the image, so that all tiles have the same channels."""
        if not tiff.may_have_alpha(self._page, self._page.samplesperpixel):
            return False

        def spread(side: int) -> list[range]:
            starts = [(2 * number + 1) * side // (2 * _ALPHA_PROBES) for number in range(_ALPHA_PROBES)]
            return [range(start, min(start + _ALPHA_PROBE_SIDE, side)) for start in starts]

        level = self._level_for(1)
        windows = product(spread(self.height), spread(self.width))
        band = np.concatenate([level.read(0, Window(*window))[..., -1].ravel() for window in windows])
        return tiff.is_alpha(self._page, band)

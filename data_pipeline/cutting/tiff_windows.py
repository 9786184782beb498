"""Any window of a TIFF, from the segments that it touches alone. A segment is one of the file's own tiles or strips.

A level is one resolution of a pyramid, and has one page or many. Pixels are [height, width, samples].
"""

import math
import threading
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from untaught.data_pipeline.base.errors import BadFile
from untaught.data_pipeline.decoding.reader import MOST_PIXELS

Map = Callable[[Callable[[Any], None], Iterable[Any]], Iterable[None]]  # `map`, or that of a pool of threads


class Window(NamedTuple):
    """The rows and the columns that are wanted of a level. Their steps may be above 1."""

    rows: range
    columns: range


class Level:
    """Threads may share it. `lock` guards the position of the file's stream."""

    def __init__(self, series: Any, lock: threading.Lock) -> None:
        self._series = series
        self._lock = lock
        page = self._keyframe = series.keyframe
        self._separate_samples, _, self.height, self.width, self._interleaved_samples = page.shaped
        self.is_raw = series.dataoffset is not None  # It is one uncompressed array, in which any row can be found.
        self.segment_height = page.tilelength if page.is_tiled else min(page.rowsperstrip, self.height)
        if self.is_raw:
            self.segment_height = 1
        self.segment_width = page.tilewidth if page.is_tiled else self.width

    def read(self, page_number: int, window: Window, map_rows: Map = map) -> np.ndarray:
        """`map_rows` goes through the rows of segments."""
        samples = self._separate_samples * self._interleaved_samples
        sizes = [len(window.rows) * len(window.columns)]
        if not self.is_raw:
            sizes.append(self.segment_height * self.segment_width)
        if max(sizes) * max(samples, 3) > 3 * MOST_PIXELS:
            raise BadFile(f"more than {MOST_PIXELS:,} of its pixels would be decoded at once; save it as a tiled TIFF")

        shape = (len(window.rows), len(window.columns), self._separate_samples, self._interleaved_samples)
        pixels = np.full(shape, self._keyframe.nodata, self._keyframe.dtype)  # A sparse file leaves segments out.
        if self.is_raw:
            self._read_raw(page_number, window, pixels)
        else:
            with self._lock:
                page = self._series[page_number]
            if page is not None:  # An OME file need not hold every plane.
                rows = _segments_touched(window.rows, self.segment_height)
                list(map_rows(partial(self._read_segments, page, window.columns, pixels), rows))
        return pixels.reshape(*shape[:2], samples)

    def _bytes_at(self, offset: int, length: int) -> bytes:
        stream = self._series.parent.filehandle
        if offset + length > stream.size:
            raise BadFile("it is cut off")
        with self._lock:
            stream.seek(offset)
            return stream.read(length)

    def _read_raw(self, page_number: int, window: Window, pixels: np.ndarray) -> None:
        dtype = self._keyframe.dtype.newbyteorder(self._series.parent.byteorder)
        pixel_bytes = dtype.itemsize * self._interleaved_samples
        columns = window.columns
        length = (columns[-1] + 1 - columns[0]) * pixel_bytes
        for sample, (place, row) in product(range(self._separate_samples), enumerate(window.rows)):
            rows_before = (page_number * self._separate_samples + sample) * self.height + row
            data = self._bytes_at(
                self._series.dataoffset + (rows_before * self.width + columns[0]) * pixel_bytes, length
            )
            pixels[place, :, sample] = np.frombuffer(data, dtype).reshape(-1, self._interleaved_samples)[
                :: columns.step
            ]

    def _read_segments(self, page: Any, columns: range, pixels: np.ndarray, row: "_Overlap") -> None:
        keyframe = self._keyframe
        down = math.ceil(self.height / self.segment_height)
        across = math.ceil(self.width / self.segment_width)
        for sample, column in product(range(self._separate_samples), _segments_touched(columns, self.segment_width)):
            number = (sample * down + row.segment) * across + column.segment
            offset, length = page.dataoffsets[number], page.databytecounts[number]
            if offset and length:
                data = self._bytes_at(offset, length)
                segment, _, _ = keyframe.decode(
                    data, number, jpegtables=page.jpegtables, jpegheader=keyframe.jpegheader
                )
                pixels[row.in_window, column.in_window, sample] = segment[0, row.in_segment, column.in_segment]


class _Overlap(NamedTuple):
    """What a window and a segment have in common, along one axis."""

    segment: int
    in_window: slice
    in_segment: slice


def _segments_touched(wanted: range, segment_length: int) -> list[_Overlap]:
    overlaps = []
    done = 0
    while done < len(wanted):
        segment, first = divmod(wanted[done], segment_length)
        count = min(math.ceil((segment_length - first) / wanted.step), len(wanted) - done)
        last = first + (count - 1) * wanted.step
        overlaps.append(_Overlap(segment, slice(done, done + count), slice(first, last + 1, wanted.step)))
        done += count
    return overlaps

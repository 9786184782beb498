"""From a source's planes to their tiles."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from untaught.data_pipeline.cutting.blanks import judge_tiles
from untaught.data_pipeline.cutting.names import Piece
from untaught.data_pipeline.cutting.settings import Cutting
from untaught.data_pipeline.cutting.source import Overview, Source

_SAMPLES_PER_SIDE = 32  # of a tile, by which it is judged
_FEWEST_SAMPLES_PER_SIDE = 4
_MOST_OVERVIEW_BYTES = 2**28


def tile_starts(length: int, side: int) -> list[int]:
    """Along one axis. A rest of half a tile or more gets a tile that ends at the edge, and a smaller one gets none."""
    count = max(math.floor(length / side + 0.5), 1)
    return [max(min(number * side, length - side), 0) for number in range(count)]


def cut_tiles(
    source: Source, planes: Sequence[Piece], cutting: Cutting, left_out: Counter[str]
) -> Iterator[list[Piece]]:
    """Each plane's tiles, row by row. Those that are `blank` or `no-data` are counted in `left_out`."""
    side = cutting.box_side
    if all(len(tile_starts(length, side)) == 1 for length in (source.height, source.width)):
        yield from ([plane] for plane in planes)
        return
    fitting_stride = math.ceil(
        math.sqrt(source.height * source.width * max(source.pixel_bytes, 3) / _MOST_OVERVIEW_BYTES)
    )
    stride = max(side // _SAMPLES_PER_SIDE, min(fitting_stride, side // _FEWEST_SAMPLES_PER_SIDE), 1)
    if cutting.blanks == "keep":  # Only the overview's size is needed.
        stride = max(source.height, source.width)
    for plane, overview in zip(planes, source.overviews(planes, stride), strict=True):
        yield list(_tiles_of(plane, overview, cutting, source.no_data, left_out))


def _tiles_of(
    plane: Piece, overview: Overview, cutting: Cutting, no_data: float | None, left_out: Counter[str]
) -> Iterator[Piece]:
    side = cutting.box_side
    height, width = min(side, overview.height), min(side, overview.width)
    tops, lefts = tile_starts(overview.height, side), tile_starts(overview.width, side)
    sampled_height, sampled_width, channels = overview.pixels.shape
    rows = _samples_within(tops, height, overview.height, sampled_height)
    columns = _samples_within(lefts, width, overview.width, sampled_width)
    scale = None if cutting.tile_scale == 1 else cutting.tile_scale
    for top, own_rows in zip(tops, rows, strict=True):
        kept = np.ones(len(lefts), bool)
        if cutting.blanks == "drop":
            samples = overview.pixels[own_rows][:, columns]  # [rows, tiles, columns, channels]
            is_blank, is_missing = judge_tiles(samples.transpose(1, 3, 0, 2).reshape(len(lefts), channels, -1), no_data)
            left_out.update({"blank": int(is_blank.sum()), "no-data": int(is_missing.sum())})
            kept = ~(is_blank | is_missing)
        for left in np.array(lefts)[kept].tolist():
            yield plane._replace(x=left, y=top, w=width, h=height, scale=scale)


def _samples_within(starts: list[int], length: int, full_side: int, sampled_side: int) -> np.ndarray:
    """[tiles, samples] The overview's pixels in each tile, along one axis.

    The outermost are left out, since rounding or a pyramid's filter may have taken them from the neighbouring tile.
    """
    ratio = sampled_side / full_side
    margin = 1 if ratio < 1 else 0
    count = max(math.floor(length * ratio) - 2 * margin, 1)
    firsts = np.floor(np.array(starts) * ratio).astype(np.int64) + margin
    return np.minimum(firsts[:, None] + np.arange(count), sampled_side - 1)

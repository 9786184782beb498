"""Reads the pieces of an index: one at a time where that is cheap, and otherwise a block at a time for the cache."""

import io
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from untaught.data_pipeline.base.errors import BadFile
from untaught.data_pipeline.cutting.names import Piece, split_fragment
from untaught.data_pipeline.cutting.opening import open_source
from untaught.data_pipeline.cutting.source import Source
from untaught.data_pipeline.cutting.tiff_planes import TiffPlanes
from untaught.data_pipeline.decoding.formats import TIFF_SUFFIXES
from untaught.data_pipeline.decoding.reader import errors_as_bad_file
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.sources.listing import change_mark
from untaught.data_pipeline.sources.shards import as_block, read_from_block
from untaught.data_pipeline.storage.cache import key_of
from untaught.data_pipeline.storage.remote import is_remote

DECODERS = min(os.cpu_count() or 1, 4)  # Files that are decoded at a time. Each may take 2 GB.
REMOTE_PIECES_PER_BLOCK = 16
_OPEN_FILES = 256
_BLOCKS_REMEMBERED = 2**12
_JPEG_QUALITY = 95
# In a block, a piece is a .npy file, a JPEG file, or this mark and the reason why it cannot be read.
_FAULT = b"!"


class PieceBlock(NamedTuple):
    """The pieces of an index that are decoded together."""

    key: str
    fetch: Callable[[], bytes]
    places: dict[Piece, int]  # where each piece is in the block

    def read(self, descriptor: int, fragment: str) -> np.ndarray | bytes:
        """One piece, from the open file in the cache."""
        data = read_from_block(descriptor, self.places[Piece.parse(fragment)])
        if data.startswith(_FAULT):
            raise BadFile(data.removeprefix(_FAULT).decode())
        return np.load(io.BytesIO(data)) if data.startswith(np.lib.format.MAGIC_PREFIX) else data


class PieceReader:
    """Threads may share it. Close it after use."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._decoders = threading.Semaphore(DECODERS)
        self._is_closed = False
        self._open_tiff = lru_cache(_OPEN_FILES)(_open_if_tiff)  # A slide's header lists many thousands of segments.
        self.block = lru_cache(_BLOCKS_REMEMBERED)(self._block)

    def close(self) -> None:
        """Blocks that still wait for their turn are not decoded any more."""
        self._is_closed = True
        self._open_tiff.cache_clear()

    def read_alone(self, file: str, fragment: str) -> np.ndarray | bytes:
        """A piece that is in no block."""
        source = (self._open_tiff(file) if file.lower().endswith(TIFF_SUFFIXES) else None) or _opened(file)
        with errors_as_bad_file():
            (pixels,) = source.read([Piece.parse(fragment)])
        return _as_jpeg(pixels) if source.keeps_as_jpeg(pixels[..., 0].size) else pixels

    @cached_property
    def _by_block(self) -> tuple[np.ndarray, np.ndarray]:
        """Every item's container and block as one rising number, and the items' positions in that order."""
        assert self._index.places is not None
        containers, blocks, _ = self._index.places.numpy().T
        numbers = blocks * len(self._index.containers) + containers
        order = numbers.argsort(kind="stable")
        return numbers[order], order

    def _block(self, container: int, block: int) -> PieceBlock:
        numbers, order = self._by_block
        number = block * len(self._index.containers) + container
        first, after_last = numbers.searchsorted([number, number + 1])
        names = [split_fragment(name) for name in self._index.locations(torch.from_numpy(order[first:after_last]))]
        file, _ = names[0]
        pieces = sorted({Piece.parse(fragment) for _, fragment in names}, key=_reading_order)
        key = key_of(file, self._index.stamp if is_remote(file) else change_mark(file), pieces)
        return PieceBlock(key, partial(self._decode, file, pieces), {piece: n for n, piece in enumerate(pieces)})

    def _decode(self, file: str, pieces: list[Piece]) -> bytes:
        # A remote slice, or a few tiles, is mostly a wait for the store, and needs little memory.
        is_light = is_remote(file) and pieces[0].t is None and len(pieces) <= REMOTE_PIECES_PER_BLOCK
        with nullcontext() if is_light else self._decoders:
            if self._is_closed:
                raise BadFile("it is no longer needed")
            encoded = []
            try:
                source = _opened(file)
                with errors_as_bad_file():
                    for pixels in source.read(pieces):
                        encoded.append(
                            _as_jpeg(pixels) if source.keeps_as_jpeg(pixels[..., 0].size) else _as_npy(pixels)
                        )
            except BadFile as fault:  # The pieces before the damage are still good.
                encoded += [_FAULT + str(fault).encode(errors="replace")] * (len(pieces) - len(encoded))
            return as_block(pa.array(encoded, pa.large_binary()))


def _opened(file: str) -> Source:
    source = open_source(file)
    assert source is not None
    return source


def _open_if_tiff(file: str) -> Source | None:
    source = open_source(file, whole_images=False)
    return source if isinstance(source, TiffPlanes) else None


def _reading_order(piece: Piece) -> tuple[float, int, str, int, int, str]:
    return piece.t or 0, piece.slice or 0, piece.plane.fragment, piece.y or 0, piece.x or 0, piece.fragment


def _as_npy(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, np.ascontiguousarray(pixels))
    return file.getvalue()


def _as_jpeg(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=_JPEG_QUALITY)
    return file.getvalue()

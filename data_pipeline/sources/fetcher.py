"""From positions in an index to what is there: a file's bytes, a piece's pixels, or an item from Python."""

import os
import stat
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from untaught.data_pipeline.base.errors import BadFile, UserError
from untaught.data_pipeline.cutting.names import split_fragment
from untaught.data_pipeline.index.block_shuffle import Blocks
from untaught.data_pipeline.index.index import ROW_BITS, Container, Index
from untaught.data_pipeline.sources.piece_blocks import PieceReader
from untaught.data_pipeline.sources.python_datasets import find_dataset
from untaught.data_pipeline.sources.shards import read_from_block, row_group_block
from untaught.data_pipeline.storage.cache import DEFAULT_SIZE, BlockCache, key_of, size_in_bytes
from untaught.data_pipeline.storage.errors import NOT_THE_FILES_FAULT, StoreUnavailable
from untaught.data_pipeline.storage.remote import cannot_read, download, is_remote, read_with_retries

_LARGEST_FILE_BYTES = 2**32
_DOWNLOADS_AT_ONCE = 32
_MOST_IMAGES_AHEAD = 2048
_CACHE_PARTS = 8  # Reading ahead fills at most one such part of the cache.
_LENGTHS_SAMPLED = 256
_USUAL_FILE_BYTES = 2**17  # Assumed where the index has no lengths.
_MOST_BLOCKS_REMEMBERED = 2**14
_NO_BLOCK = -1


class _CacheEntry(NamedTuple):
    """A remote file, or a block of a shard or of pieces."""

    key: str
    fetch: Callable[[], bytes]
    start: int = 0  # The offset in its tar shard at which the block begins.


class Fetcher:
    """Reads an index's images, through the machine's cache where they are remote or in blocks. Close it after use."""

    def __init__(self, index: Index, cache_size: str = DEFAULT_SIZE) -> None:
        if index.holds_vectors:
            raise UserError(f"{index.containers[0].location} holds feature vectors, and this needs images.")
        self.index = index
        self._cache_bytes = size_in_bytes(cache_size)
        self._pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "untaught-download")
        self._pending: dict[str, Future[None]] = {}
        self._blocks = Blocks.of(index) if index.in_blocks else None
        self._block_entries: dict[int, _CacheEntry] = {}
        self._pieces = PieceReader(index)

    def close(self) -> None:
        """Waits for the downloads in progress, and drops the others."""
        self._pieces.close()
        self._pool.shutdown(cancel_futures=True)

    @cached_property
    def _cache(self) -> BlockCache:
        """It is made on first use, since local files need no cache folder."""
        return BlockCache(self._cache_bytes)

    @cached_property
    def reach(self) -> int:
        """How many images to read ahead: not so many that they push out of the cache what is still needed."""
        sample = torch.linspace(0, len(self.index) - 1, _LENGTHS_SAMPLED, dtype=torch.float64).long()
        lengths = self.index.places_of(sample)[:, 2]
        mean_length = int(lengths.sum()) // _LENGTHS_SAMPLED or _USUAL_FILE_BYTES
        return min(self._cache_bytes // (_CACHE_PARTS * mean_length), _MOST_IMAGES_AHEAD)

    def read_ahead(self, positions: Tensor) -> bool:
        """Starts the downloads that these items will need, and says whether they need any."""
        blocks = self._blocks_of(positions).unique().tolist()
        entries = [self._block_entry(block) for block in blocks if block != _NO_BLOCK]
        places = self.index.places_of(positions).tolist()
        for (container, offset, length), location in zip(places, self.index.locations(positions), strict=True):
            if self.index.containers[container].kind != "files":
                continue
            if length:
                block = self._pieces.block(container, offset)
                entries.append(_CacheEntry(block.key, block.fetch))
            elif is_remote(location) and not split_fragment(location)[1]:
                entries.append(self._file_entry(location))
        self._pending = {key: future for key, future in self._pending.items() if not future.done()}
        for entry in entries:
            if entry.key not in self._pending and entry.key not in self._cache:
                # Nothing waits for the result. If this fails, `read` tries again and reports the failure.
                self._pending[entry.key] = self._pool.submit(self._fill_cache, entry)
        return bool(entries)

    def read(self, positions: Tensor) -> list[Any]:
        """For each position a file's bytes, an image object, or the `BadFile` that says why not."""
        locations = self.index.locations(positions)
        places = self.index.places_of(positions).tolist()
        blocks = self._blocks_of(positions).tolist()
        contents: list[Any] = []
        for location, (container, offset, length), block in zip(locations, places, blocks, strict=True):
            try:
                contents.append(self._read(container, location, offset, length, block))
            except (BadFile, OSError) as error:
                contents.append(as_bad_file(error, location))
        return contents

    def _read(self, container_number: int, location: str, offset: int, length: int, block: int) -> Any:
        container = self.index.containers[container_number]
        if container.kind == "files":
            file, fragment = split_fragment(location)
            if length:
                return self._read_from_pieces(container_number, offset, fragment)
            if fragment:
                return self._pieces.read_alone(file, fragment)
            if is_remote(location):
                return _read_and_close(self._open(self._file_entry(location)))
            return _read_file(location)
        if container.kind == "dataset":
            image, _ = find_dataset(container.location).item(offset)
            return _read_file(os.fspath(image)) if isinstance(image, str | os.PathLike) else image
        return self._read_from_shard(container, offset, length, block)

    def _read_from_pieces(self, container: int, number: int, fragment: str) -> Any:
        block = self._pieces.block(container, number)
        descriptor = self._cache.open(block.key, block.fetch)
        try:
            return block.read(descriptor, fragment)
        finally:
            os.close(descriptor)

    def _read_from_shard(self, shard: Container, offset: int, length: int, block: int) -> bytes:
        _refuse_huge_file(length)
        if block == _NO_BLOCK:
            descriptor = os.open(shard.location, os.O_RDONLY)
        else:
            entry = self._block_entry(block)
            descriptor = self._open(entry)
            offset -= entry.start
        try:
            if shard.kind == "parquet":
                return read_from_block(descriptor, offset % 2**ROW_BITS)
            return os.pread(descriptor, length, offset)
        finally:
            os.close(descriptor)

    def _open(self, entry: _CacheEntry) -> int:
        return self._cache.open(entry.key, entry.fetch)

    def _fill_cache(self, entry: _CacheEntry) -> None:
        os.close(self._open(entry))

    def _file_entry(self, location: str) -> _CacheEntry:
        return _CacheEntry(key_of(location, self.index.stamp), partial(download, location))

    def _blocks_of(self, positions: Tensor) -> Tensor:
        """Each item's block, or `_NO_BLOCK` for one that is read alone."""
        if self._blocks is None:
            return torch.full_like(positions, _NO_BLOCK)
        containers = self.index.places_of(positions)[:, 0]
        return torch.where(self._container_in_blocks[containers], self._blocks.containing(positions), _NO_BLOCK)

    @cached_property
    def _container_in_blocks(self) -> Tensor:
        return torch.tensor([container.in_blocks for container in self.index.containers])

    def _block_entry(self, block: int) -> _CacheEntry:
        """Every image of a block asks for this, so the answer is remembered."""
        entry = self._block_entries.get(block)
        if entry is None:
            if len(self._block_entries) > _MOST_BLOCKS_REMEMBERED:
                self._block_entries.clear()
            entry = self._new_block_entry(block)
            self._block_entries[block] = entry
        return entry

    def _new_block_entry(self, block: int) -> _CacheEntry:
        assert self._blocks is not None
        first, after_last = self._blocks.starts[block : block + 2].tolist()
        first_place, last_place = self.index.places_of(torch.tensor([first, after_last - 1])).tolist()
        container, start, _ = first_place
        shard = self.index.containers[container]
        if shard.kind == "parquet":
            group = start >> ROW_BITS
            read = partial(row_group_block, shard, group)
            return _CacheEntry(key_of(shard, group), partial(read_with_retries, read, shard.location))
        _, last_offset, last_length = last_place
        end = last_offset + last_length
        return _CacheEntry(key_of(shard, start, end), partial(download, shard.location, start, end), start)


def as_bad_file(error: BadFile | OSError, location: str) -> BadFile:
    """Raises a `UserError` instead, if the error says nothing about the file."""
    if isinstance(error, BadFile):
        return error
    if error.errno in NOT_THE_FILES_FAULT or isinstance(error, StoreUnavailable):
        raise UserError(cannot_read(location, error)) from None
    if error.strerror:
        return BadFile(error.strerror)
    # A store's FileNotFoundError holds nothing but the path.
    return BadFile("it does not exist" if isinstance(error, FileNotFoundError) else str(error))


def _refuse_huge_file(size: int) -> None:
    if size > _LARGEST_FILE_BYTES:
        raise BadFile(f"it has more than {_LARGEST_FILE_BYTES:,} bytes")


def _read_file(path: str) -> bytes:
    if "\0" in path:
        raise BadFile("its name has a null character")
    # Without O_NONBLOCK, opening a named pipe would wait for ever.
    return _read_and_close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))


def _read_and_close(descriptor: int) -> bytes:
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise BadFile("it is not a regular file")
        _refuse_huge_file(status.st_size)
        with open(descriptor, "rb", buffering=0, closefd=False) as stream:
            return stream.readall()
    finally:
        os.close(descriptor)

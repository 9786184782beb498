"""What images hold, as hashes: to tell whether saved work was made from them, and whether two sets share any."""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from untaught.data_pipeline.base.errors import BadFile
from untaught.data_pipeline.cutting.names import are_pieces, file_of, split_fragment
from untaught.data_pipeline.decoding.reader import open_picture, stored_pixels
from untaught.data_pipeline.index.index import NO_LABEL, Container, Index, new_stamp, spread_positions
from untaught.data_pipeline.sources.fetcher import Fetcher
from untaught.data_pipeline.sources.listing import Advance, change_mark, no_progress
from untaught.data_pipeline.sources.vectors import read_vectors
from untaught.data_pipeline.storage.cache import key_of
from untaught.data_pipeline.storage.remote import is_remote, size_in_version

UNREADABLE = 0  # Stands in the place of a hash.

# How many images a fingerprint reads, by what one costs. Saved fingerprints depend on these.
_SAMPLE_FROM_DISK = 20_000
_SAMPLE_OF_DOWNLOADS = 256
_SAMPLE_OF_BLOCKS = 16

_LOCATIONS_CHECKED = 16
_THREADS = 8
_IMAGES_PER_TASK = 64
_VECTORS_AT_ONCE = 2**13
_SIZES_AT_ONCE = 2**16
_UNKNOWN_SIZE = -1


def content_hashes(
    index: Index, positions: Tensor, decoded: bool = False, advance: Advance = no_progress
) -> np.ndarray:
    """64 bits for each of these items: of its vector, its file's bytes or, if `decoded`, its pixels."""
    if index.holds_vectors:
        return np.fromiter(_vector_hashes(index, positions), np.int64, len(positions))
    # Under a saved index's own stamp, remote files would come from the cache, as they were when it was made.
    fetcher = Fetcher(replace(index, stamp=new_stamp()))
    hash_images = partial(_image_hashes, fetcher, decoded=decoded)
    hashes: list[int] = []
    with closing(fetcher), ThreadPoolExecutor(_THREADS) as pool:
        for chunk in positions.split(_IMAGES_PER_TASK * _THREADS):
            fetcher.read_ahead(chunk)
            for of_task in pool.map(hash_images, chunk.split(_IMAGES_PER_TASK)):
                hashes += of_task
            advance(len(chunk))
    return np.array(hashes, np.int64)


def _vector_hashes(index: Index, positions: Tensor) -> Iterator[int]:
    for chunk in positions.split(_VECTORS_AT_ONCE):
        for vector in read_vectors(index, chunk).numpy():
            yield _hash(vector.tobytes())


def _image_hashes(fetcher: Fetcher, positions: Tensor, decoded: bool = False) -> list[int]:
    return [_image_hash(content, decoded) for content in fetcher.read(positions)]


def _image_hash(content: Any, decoded: bool) -> int:
    if isinstance(content, bytes) and not decoded:
        return _hash(content)
    try:
        return _hash(stored_pixels(open_picture(content)).tobytes())
    except BadFile:
        return UNREADABLE


def _hash(data: bytes) -> int:
    if not data:
        return UNREADABLE
    return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)


def is_read_cheaply(index: Index) -> bool:
    """Whether single images come from a local disk, without their neighbours."""
    if index.in_blocks:
        return False
    locations = index.locations(spread_positions(len(index), _LOCATIONS_CHECKED))
    return not any(map(is_remote, locations))


def fingerprint(index: Index, whole: bool = False) -> str:
    """A hash of the names, labels and contents, and not of where they lie or when they were written.

    Unless `whole`, the contents are those of an even sample, so that the cost does not grow with the data.
    """
    sample = spread_positions(len(index), len(index) if whole else _affordable_sample(index))
    contents = hashlib.sha256(content_hashes(index, sample).data).hexdigest()
    sizes = [size_in_version(container.version) for container in index.containers]
    return key_of(index.digest, index.classes, sizes, contents)


def _affordable_sample(index: Index) -> int:
    if index.in_blocks or index.decoded_bytes:
        return _SAMPLE_OF_BLOCKS
    if split_fragment(index.name(0))[1]:  # Each tile or slice has to be decoded.
        return _SAMPLE_OF_DOWNLOADS
    return _SAMPLE_FROM_DISK if is_read_cheaply(index) else _SAMPLE_OF_DOWNLOADS


def change_marks(fetcher: Fetcher, positions: Tensor) -> str:
    """A hash that changes whenever one of these images or its label does.

    Local files and shards show a change in their status. Only the other images are read.
    """
    index = fetcher.index
    containers = index.containers_of(positions)
    shards = {container for container in containers if container.kind in ("tar", "parquet")}
    shard_marks = {shard: shard.version + change_mark(shard.location) for shard in shards}
    marks: list[str | None] = []
    for container, location in zip(containers, index.locations(positions), strict=True):
        is_local = _is_local_file(container, location)
        marks.append(change_mark(file_of(location)) if is_local else shard_marks.get(container))
    without_mark = positions[torch.tensor([mark is None for mark in marks])]
    hashes = []
    for chunk in without_mark.split(_IMAGES_PER_TASK):
        fetcher.read_ahead(chunk)
        hashes += _image_hashes(fetcher, chunk)
    labels = [index.classes[label] for label in index.labels[positions].tolist() if label != NO_LABEL]
    return key_of(marks, hashes, labels)


def _is_local_file(container: Container, location: str) -> bool:
    return container.kind == "files" and not is_remote(location)


def shared_items(index: Index, other: Index, advance: Advance = no_progress) -> Tensor:
    """For each item of `index`, whether `other` holds it too, under any name."""
    # A data set from Python, or a piece, gives pixels, which can equal a file only once that is decoded.
    decoded = any(container.kind == "dataset" for container in index.containers + other.containers)
    decoded |= bool(are_pieces(index.paths).any() and are_pieces(other.paths).any())
    our_sizes = _comparable_sizes(index, decoded)
    their_sizes = _comparable_sizes(other, decoded)
    our_candidates = _possible_copies(our_sizes, their_sizes)
    their_candidates = _possible_copies(their_sizes, our_sizes)
    our_hashes = content_hashes(index, our_candidates, decoded, advance)
    their_hashes = content_hashes(other, their_candidates, decoded, advance)
    shared = torch.zeros(len(index), dtype=torch.bool)
    shared[our_candidates] = torch.from_numpy(np.isin(our_hashes, their_hashes) & (our_hashes != UNREADABLE))
    return shared


def _possible_copies(sizes: np.ndarray, other_sizes: np.ndarray) -> Tensor:
    """The positions that are worth reading, since only files of equal size can be equal."""
    is_possible = np.isin(sizes, other_sizes) | (sizes == _UNKNOWN_SIZE) | (_UNKNOWN_SIZE in other_sizes)
    return torch.from_numpy(np.flatnonzero(is_possible))


def _comparable_sizes(index: Index, decoded: bool) -> np.ndarray:
    """Each image's bytes, where they are known without reading it. They say nothing about decoded pixels."""
    if decoded:
        return np.full(len(index), _UNKNOWN_SIZE)
    return np.fromiter(_sizes(index), np.int64)


def _sizes(index: Index) -> Iterator[int]:
    for chunk in torch.arange(len(index)).split(_SIZES_AT_ONCE):
        for location, (number, _, length) in zip(index.locations(chunk), index.places_of(chunk).tolist(), strict=True):
            container = index.containers[number]
            if container.kind == "tar":
                yield length
            elif _is_local_file(container, location) and location == file_of(location):
                yield _file_size(location)
            else:
                yield _UNKNOWN_SIZE


def _file_size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except (OSError, ValueError):  # The loader will report it as a bad file.
        return 0


def repeated_items(index: Index, advance: Advance = no_progress) -> Tensor:
    """For each item, whether an earlier one is the same."""
    hashes = content_hashes(index, torch.arange(len(index)), advance=advance)
    _, first_occurrences = np.unique(hashes, return_index=True)
    repeated = hashes != UNREADABLE
    repeated[first_occurrences] = False
    return torch.from_numpy(repeated)

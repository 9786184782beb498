"""From an index of files to one of their pieces: tiles, frames and slices.

A piece keeps its file's label. Pieces that are decoded together are a block: in `Index.places`, their offset is the
block's number, and their length is about what they take in the cache. Any other item has zeros there.
"""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from untaught.data_pipeline.base.errors import BadFile, UserError
from untaught.data_pipeline.cutting.names import FRAGMENT, Piece, are_pieces, matching, split_fragment
from untaught.data_pipeline.cutting.opening import open_source
from untaught.data_pipeline.cutting.settings import Cutting
from untaught.data_pipeline.cutting.source import Source
from untaught.data_pipeline.cutting.tiles import cut_tiles
from untaught.data_pipeline.decoding.formats import DICOM_SUFFIXES, EXTENSIONS, TIFF_SUFFIXES, VIDEO_SUFFIXES
from untaught.data_pipeline.decoding.reader import MOST_PIXELS, errors_as_bad_file
from untaught.data_pipeline.index.builder import as_bytes_column
from untaught.data_pipeline.index.cache import cache_index, cached_index
from untaught.data_pipeline.index.index import Index, binary_parts, spread_positions
from untaught.data_pipeline.sources.fetcher import as_bad_file
from untaught.data_pipeline.sources.listing import Advance, change_mark, version
from untaught.data_pipeline.sources.piece_blocks import DECODERS, REMOTE_PIECES_PER_BLOCK
from untaught.data_pipeline.storage.cache import cache_folder, key_of, writing_to_cache
from untaught.data_pipeline.storage.remote import is_remote, is_web_address

_RULES_VERSION = 1  # Raise it when the same file would give other pieces.
_PROBED_ON_DISK = 256
_PROBED_IN_A_STORE = 8
_REMOTE_HEADERS_AT_ONCE = 32
_JPEG_BYTES_PER_PIXEL = 0.4
_WORTH_KEEPING_SECONDS = 0.2
_ITEMS_AT_ONCE = 2**16


class _FilePieces(NamedTuple):
    """The n pieces that one file's items become."""

    counts: list[int]  # of the pieces of each item
    fragments: list[str]  # [n]
    blocks: list[int]  # [n] counted from 1 within the file, or 0
    lengths: list[int]  # [n]
    left_out: dict[str, int]  # by the reason
    fault: str = ""  # why the file cannot be read
    may_pass: bool = False  # The fault was the storage's, so the same file may be readable next time.


def cut_index(index: Index, source: str, cutting: Cutting, advance: Advance) -> Index:
    """The index with each file replaced by its pieces, in the same order. `source` names the data in messages."""
    if any(container.kind != "files" for container in index.containers):
        if cutting.tile and not are_pieces(index.paths).all():
            raise UserError(
                f"--tile cuts image files, and {source} holds shards, feature vectors or Python objects. Tile the "
                "images as you pack or embed them. To cut only one source, write it as PATH@tile=N."
            )
        return index
    positions = np.arange(len(index)) if cutting.tile else _worth_opening(index, source, cutting)
    if not len(positions):
        return index

    items_of_file: dict[str, list[int]] = defaultdict(list)
    fragments_of_file: dict[str, list[str]] = defaultdict(list)
    for chunk in torch.from_numpy(positions).split(_ITEMS_AT_ONCE):
        for position, location in zip(chunk.tolist(), index.locations(chunk), strict=True):
            file, fragment = split_fragment(location)
            items_of_file[file].append(position)
            fragments_of_file[file].append(fragment)

    pool = ThreadPoolExecutor(_REMOTE_HEADERS_AT_ONCE if is_remote(source) and not cutting.tile else DECODERS)
    try:
        marks = list((pool.map if is_remote(source) else map)(_mark_of, items_of_file))
        key = key_of(source, index.digest, cutting, _RULES_VERSION)
        state = key_of(marks, index.containers, index.classes, index.notes, index.other_files)
        cached = cached_index(key, lambda saved: saved == state)
        if cached:
            return cached
        cuts = pool.map(partial(_cut_once, cutting), fragments_of_file, marks, fragments_of_file.values())
        joiner = _Joiner(index)
        for (file, items), pieces in zip(items_of_file.items(), cuts, strict=True):
            joiner.add(file, items, pieces)
            advance(max(len(pieces.fragments) - len(items), 0))
    finally:
        pool.shutdown(cancel_futures=True)
    cut = joiner.finish(source, cutting)
    return cut if joiner.may_change else cache_index(key, cut, state)


def _ending_in(suffixes: tuple[str, ...]) -> str:
    return rf"(?i)\.({'|'.join(suffix[1:] for suffix in suffixes)})$"


def _worth_opening(index: Index, source: str, cutting: Cutting) -> np.ndarray:
    """Without tiles, the positions of the items that are pieces, or may have some."""
    ends, text = binary_parts(index.paths)
    # Nearly all names end in jpg, jpeg or png, and few others in g. This spares millions of them the expressions.
    last_letters = text[ends[1:] - 1] | 0x20
    letters_before = text[np.maximum(ends[1:] - 3, 0)] | 0x20
    is_usual = (last_letters == ord("g")) & np.isin(letters_before, (ord("j"), ord("p")))
    others = np.flatnonzero(~is_usual)
    paths = index.paths.take(others)
    is_certain = matching(paths, _ending_in(VIDEO_SUFFIXES + DICOM_SUFFIXES)) | are_pieces(paths)
    is_unclear = ~is_certain & (matching(paths, _ending_in(TIFF_SUFFIXES)) | ~matching(paths, _ending_in(EXTENSIONS)))
    is_all_the_data = is_unclear.sum() == len(index)
    if is_unclear.any() and _sample_has_pieces(index, others[is_unclear], source, cutting, is_all_the_data):
        is_certain |= is_unclear
    return others[is_certain]


def _sample_has_pieces(index: Index, positions: np.ndarray, source: str, cutting: Cutting, is_all: bool) -> bool:
    """Only its header says that a TIFF is a stack, or that a file without a suffix is DICOM. Most data has neither."""
    (first,) = index.locations(torch.from_numpy(positions[:1]))
    if is_web_address(first):  # Dead links would take minutes.
        return False
    sample = spread_positions(len(positions), _PROBED_IN_A_STORE if is_remote(first) else _PROBED_ON_DISK)
    too_large = []
    for location in index.locations(torch.from_numpy(positions)[sample]):
        with suppress(BadFile, OSError):
            opened = open_source(location, whole_images=False)
            if opened and opened.planes(cutting) != [Piece()]:
                return True
            if opened and opened.height * opened.width > MOST_PIXELS:
                too_large.append(f"{location} is {opened.width:,} × {opened.height:,}")
    if is_all and len(too_large) == len(sample):  # Otherwise each would be read whole, only to be refused.
        raise UserError(
            f"The images of {source} are past the limit of {MOST_PIXELS:,} pixels: {too_large[0]}. "
            "Cut them into tiles, as with --tile 224."
        )
    return False


def _mark_of(file: str) -> str:
    if not is_remote(file):
        return change_mark(file)
    try:
        return version(file) or ""
    except OSError:
        return ""


def _cut_once(cutting: Cutting, file: str, mark: str, fragments: list[str]) -> _FilePieces:
    """A slide takes seconds, and there may be thousands, so the pieces of each are kept while it is unchanged."""
    key = key_of(file, mark, fragments, cutting, _RULES_VERSION)
    with suppress(OSError, ValueError, UserError):
        return _FilePieces(*json.loads((cache_folder("pieces") / key).read_bytes()))
    began = time.monotonic()
    try:
        with errors_as_bad_file():
            pieces = _cut(file, fragments, cutting)
    except (BadFile, OSError) as error:
        return _unreadable(file, fragments, str(as_bad_file(error, file)))._replace(may_pass=isinstance(error, OSError))
    if time.monotonic() - began >= _WORTH_KEEPING_SECONDS:
        with suppress(UserError), writing_to_cache(cache_folder("pieces") / key) as draft:
            draft.write_text(json.dumps(pieces))
    return pieces


def _unreadable(file: str, fragments: list[str], fault: str) -> _FilePieces:
    """Its items stay, so that they count as bad files. With a fragment, reading one gives the same reason."""
    first = Piece()
    if file.lower().endswith(VIDEO_SUFFIXES + DICOM_SUFFIXES):
        first = Piece(t=0.0) if file.lower().endswith(VIDEO_SUFFIXES) else Piece(slice=0)
    zeros = [0] * len(fragments)
    return _FilePieces([1] * len(fragments), [each or first.fragment for each in fragments], zeros, zeros, {}, fault)


def _cut(file: str, fragments: list[str], cutting: Cutting) -> _FilePieces:
    source = open_source(file, whole_images=bool(cutting.tile) or any(fragments))
    if source is None:
        zeros = [0] * len(fragments)
        return _FilePieces([1] * len(fragments), fragments, zeros, zeros, {})
    of_items = [
        [source.as_listed(Piece.parse(fragment), cutting)] if fragment else source.planes(cutting)
        for fragment in fragments
    ]
    left_out = Counter({"no image": sum(not pieces for pieces in of_items)})
    if cutting.tile:
        planes = list(dict.fromkeys(piece for pieces in of_items for piece in pieces if not piece.is_tile))
        tiles = dict(zip(planes, cut_tiles(source, planes, cutting, left_out), strict=True))
        of_items = [[tile for piece in pieces for tile in tiles.get(piece, [piece])] for pieces in of_items]

    pieces = [piece for own in of_items for piece in own]
    names = [piece.fragment for piece in pieces]
    if all(fragments) and len(pieces) == len(fragments):  # They keep the user's spelling, by which a table finds them.
        names = [
            given if Piece.parse(given) == piece else piece.fragment
            for given, piece in zip(fragments, pieces, strict=True)
        ]
    blocks = _blocks_of(pieces, source, is_remote(file))
    lengths = [_cached_bytes(piece, source) if block else 0 for piece, block in zip(pieces, blocks, strict=True)]
    return _FilePieces(list(map(len, of_items)), names, blocks, lengths, dict(left_out))


def _blocks_of(pieces: list[Piece], source: Source, in_a_store: bool) -> list[int]:
    numbers: dict[Hashable, int] = {}
    blocks = []
    for place, piece in enumerate(pieces):
        block = None
        with suppress(BadFile):  # A manifest may name a tile outside the image, which then is a bad file of its own.
            if piece != Piece():
                piece.box(*[max(source.height, source.width)] * 2)
                block = source.block_of(piece)
                if block is None and in_a_store:  # Only blocks are read ahead and cached.
                    block = ("run", place // REMOTE_PIECES_PER_BLOCK)
        blocks.append(0 if block is None else numbers.setdefault(block, len(numbers) + 1))
    return blocks


def _cached_bytes(piece: Piece, source: Source) -> int:
    pixels = piece.scaled(piece.h or source.height) * piece.scaled(piece.w or source.width)
    return max(round(pixels * (_JPEG_BYTES_PER_PIXEL if source.keeps_as_jpeg(pixels) else source.pixel_bytes)), 1)


class _Joiner:
    """Collects the files' pieces in columns, and puts them where their items stood."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._is_replaced = np.zeros(len(index), bool)
        self._fragments: list[pa.Array] = []
        self._numbers: list[np.ndarray] = []  # [n, 3] each: the item's position, the block and the length
        self._blocks_before = 0
        self._files = 0
        self._left_out: Counter[str] = Counter()
        self._faults: list[str] = []
        self.may_change = False

    def add(self, file: str, items: list[int], pieces: _FilePieces) -> None:
        """`items` are the positions of the file's items."""
        self._is_replaced[items] = True
        blocks = np.array(pieces.blocks, np.int64)
        blocks[blocks > 0] += self._blocks_before
        self._blocks_before += max(pieces.blocks, default=0)
        self._numbers.append(np.stack([np.repeat(items, pieces.counts), blocks, np.array(pieces.lengths, np.int64)], 1))
        self._fragments.append(as_bytes_column(pieces.fragments))
        self._files += any(pieces.fragments) and not pieces.fault
        self._left_out.update(pieces.left_out)
        self.may_change |= pieces.may_pass
        if pieces.fault:
            self._faults.append(f"{file}: {pieces.fault}")

    def finish(self, source: str, cutting: Cutting) -> Index:
        """The new index, with notes on what was cut and left out."""
        index = self._index
        untouched = np.flatnonzero(~self._is_replaced)
        numbers = np.concatenate([*self._numbers, np.pad(untouched[:, None], ((0, 0), (0, 2)))])
        fragments = pa.concat_arrays([*self._fragments, as_bytes_column([""] * len(untouched))])
        order = numbers[:, 0].argsort(kind="stable")
        parents, blocks, lengths = numbers[order].T
        files = pc.replace_substring_regex(index.paths, FRAGMENT, "").take(parents)
        paths = pc.binary_join_element_wise(files, fragments.take(order), pa.scalar(b"", pa.large_binary()))

        notes = self._notes(source, int(are_pieces(paths).sum()), cutting)
        if not len(paths):
            raise UserError(" ".join([f"{source} holds no images.", *notes]))
        places = torch.from_numpy(np.stack([np.zeros_like(blocks), blocks, lengths], 1)) if blocks.any() else None
        return replace(
            index,
            paths=paths,
            labels=index.labels[parents],
            places=places,
            other_files=index.other_files + self._left_out["no image"],
            notes=(*index.notes, *notes),
        ).digested()

    def _notes(self, source: str, pieces: int, cutting: Cutting) -> list[str]:
        notes = []
        if self._files:
            kind = "tiles" if cutting.tile else "frames, slices or tiles"
            notes.append(f"{pieces:,} {kind} come from {self._files:,} files of {source}.")
        blank, missing = self._left_out["blank"], self._left_out["no-data"]
        if blank or missing:
            notes.append(
                f"{blank:,} blank and {missing:,} no-data tiles are left out. "
                "To keep them, add @blanks=keep to the path."
            )
        if self._faults:
            notes.append(f"{len(self._faults):,} files cannot be read, such as {self._faults[0]}.")
        return notes

"""From what a user gives as DATA to an index. A large source is indexed once, for as long as it does not change."""

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import Any

import pyarrow as pa

from untaught.data_pipeline.cache import cache_root, key_of, replacing
from untaught.data_pipeline.datasets import add_dataset, is_dataset
from untaught.data_pipeline.errors import UserError
from untaught.data_pipeline.index import Container, Index, IndexBuilder
from untaught.data_pipeline.index_files import LARGE, load_index, mapped, shared
from untaught.data_pipeline.listing import (
    EXTENSIONS,
    Advance,
    Listing,
    is_pattern,
    list_folder,
    list_pattern,
    unchanged,
    version,
)
from untaught.data_pipeline.manifests import add_manifest
from untaught.data_pipeline.shards import PACK_INDEX, PACK_PLAN, holds_images, read_shard
from untaught.data_pipeline.stores import canonical, is_remote, open_file
from untaught.data_pipeline.tables import TABLES
from untaught.data_pipeline.vectors import index_vectors, vector_column

Sources = str | os.PathLike[str] | Sequence[str]
_SHARDS = (".tar", ".parquet")
_SHARDS_AT_ONCE = 8
_RULES = 1  # goes up when the same files would give another index, which makes every cached one void


def listed(data: Sources) -> list[str]:
    return [os.fspath(data)] if isinstance(data, str | os.PathLike) else list(map(str, data))


def canonical_sources(data: Sources) -> str | list[str]:
    sources = [source if is_dataset(source) else canonical(source) for source in listed(data)]
    for outer, inner in permutations(sources, 2):
        if inner == outer or (inner.startswith(f"{outer}/") and os.path.isdir(inner)):
            raise UserError(f"{inner} is given twice, or lies within {outer}, so its images would count double.")
    return sources[0] if len(sources) == 1 else sources


def open_index(data: Sources, advance: Advance = lambda count: None, with_labels: bool = True) -> Index:
    """`advance` hears of the files and rows as they are found."""
    indexes = [_open(source, advance, with_labels) for source in listed(canonical_sources(data))]
    if len(indexes) == 1:
        return indexes[0]
    if len({index.holds_vectors for index in indexes}) > 1:
        raise UserError("Some of these sources hold images and some feature vectors. Give one kind.")
    builder = IndexBuilder()
    for index in indexes:
        builder.extend(index)
    return shared(builder.finish()) if len(builder) >= LARGE else builder.finish()


def _open(source: str, advance: Advance, with_labels: bool) -> Index:
    try:
        if is_dataset(source):
            add_dataset(builder := IndexBuilder(), source, with_labels, advance)
            index = builder.finish()
        elif is_pattern(source) or not (mark := version(source)):
            index = _open_folder(source, advance)
        else:
            index = _open_file(source, mark, advance)
    except FileNotFoundError as error:
        raise UserError(
            f"{error.filename or source} does not exist. Give a folder of images, a manifest, or tar or Parquet shards."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or source}: {error.strerror or error}.") from None
    if not len(index):
        raise UserError(f"{source} holds no images. Looked for shards and for {' '.join(EXTENSIONS)} files.")
    return index


def _open_file(source: str, mark: str, advance: Advance) -> Index:
    (folder, _, file), name = source.rpartition("/"), source.lower()
    if name.endswith((".tar", *EXTENSIONS)) or (name.endswith(".parquet") and holds_images(source)):
        return _open_listing(source, Listing(folder, [file], {file: mark}), advance)
    if name.endswith(".npy") or (name.endswith(".parquet") and vector_column(source)):
        return index_vectors(source, mark)
    if not name.endswith(TABLES):
        advice = "Unpack it" if name.endswith((".gz", ".tgz", ".xz", ".bz2", ".zst", ".zip")) else "Give a folder"
        raise UserError(f"{source} is not an image, a plain .tar shard or a manifest ({' '.join(TABLES)}). {advice}.")

    def build() -> Index:
        add_manifest(builder := IndexBuilder(), source, advance)
        return builder.finish()

    return _recall(source, lambda saved: saved == mark) or _remember(source, build(), mark)


def _open_folder(source: str, advance: Advance) -> Index:
    if index := _recall(source, lambda saved: isinstance(saved, dict) and unchanged(saved)):
        return index
    return _open_listing(source, (list_pattern if is_pattern(source) else list_folder)(source, advance), advance)


def _open_listing(source: str, listing: Listing, advance: Advance) -> Index:
    images = list(filter(listing.is_image, listing.files))
    shards = [file for file in listing.files if file.lower().endswith(_SHARDS) and not file.endswith(PACK_INDEX)]
    tars = {file[:-4] for file in shards if file.endswith(".tar")}  # img2dataset writes a table beside each
    shards = [file for file in shards if file.removesuffix(".parquet") not in tars]
    # A stray archive among photographs is not data, and nor is a picture in the README of some shards.
    if len(shards) >= max(len(images), 1):
        return _open_shards(source, listing, shards, advance)
    builder = IndexBuilder()
    builder.begin(Container("files", listing.root))
    builder.other_files = len(listing.files) - len(images)
    folders = [os.fsencode(path.partition("/")[0]) if "/" in path else b"" for path in images]
    builder.add(pa.array(map(os.fsencode, images), pa.large_binary()), pa.array(folders, pa.binary()))
    return _remember(source, builder.finish(), listing.folders) if listing.folders else builder.finish()


def _open_shards(source: str, listing: Listing, shards: list[str], advance: Advance) -> Index:
    versions = {f"{listing.root}/{file}": listing.version(file) for file in shards}
    if PACK_PLAN in listing.files and PACK_INDEX not in listing.files:
        raise UserError(f"{source} is not completely packed. Repeat the `untaught pack` command.")
    if PACK_INDEX in listing.files:  # it spares reading every shard, unless they are no longer the ones packed
        index = load_index(open_file(f"{listing.root}/{PACK_INDEX}"))
        sizes = [(file, mark.partition(":")[0]) for file, mark in zip(shards, versions.values(), strict=True)]
        if [(container.location, container.version) for container in index.containers] == sizes:
            return replace(index, containers=tuple(Container("tar", *shard) for shard in versions.items()))
    if recalled := _recall(source, lambda saved: saved == key_of(versions)):
        return recalled
    builder = IndexBuilder()
    pool = ThreadPoolExecutor(_SHARDS_AT_ONCE if is_remote(source) else 1)
    try:
        for container, paths, labels, spans in pool.map(read_shard, versions, versions.values()):
            builder.begin(container)
            builder.add(paths, labels, spans)
            advance(len(paths))
    finally:
        pool.shutdown(cancel_futures=True)
    return _remember(source, builder.finish(), key_of(versions))


def _note_of(source: str) -> Path:
    return cache_root() / "indexes" / f"{key_of(source, _RULES)}.json"


def _recall(source: str, still_holds: Callable[[Any], bool]) -> Index | None:
    try:
        note = json.loads(_note_of(source).read_bytes())
    except (OSError, ValueError):
        return None
    return mapped(note["about"]) if still_holds(note["evidence"]) else None


def _remember(source: str, index: Index, evidence: Any) -> Index:
    """`evidence` is what must be unchanged for this index to be used again."""
    if len(index) < LARGE:
        return index
    about = {key: value for key, value in index.about().items() if key != "stamp"}
    index = shared(index)
    with suppress(UserError), replacing(_note_of(source)) as partial:
        Path(partial).write_text(json.dumps({"about": about, "evidence": evidence}))
    return index

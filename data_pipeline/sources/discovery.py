"""From what a user gives as DATA to an index. This module decides which kind of source each is.

A large source is indexed once, for as long as it does not change.
"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import permutations
from posixpath import basename

import numpy as np

from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.cutting.names import split_fragment
from untaught.data_pipeline.decoding.formats import ALL_SUFFIXES
from untaught.data_pipeline.index.builder import IndexBuilder, as_bytes_column
from untaught.data_pipeline.index.cache import cache_index, cached_index, in_shared_memory, is_large
from untaught.data_pipeline.index.files import load_index
from untaught.data_pipeline.index.index import Container, Index
from untaught.data_pipeline.sources.cut_index import cut_index
from untaught.data_pipeline.sources.listing import (
    Advance,
    Listing,
    change_mark,
    is_pattern,
    list_folder,
    list_pattern,
    no_progress,
    settled_mark,
    unchanged,
    version,
)
from untaught.data_pipeline.sources.manifests import METADATA_FILES, index_manifest, labels_in_metadata
from untaught.data_pipeline.sources.python_datasets import index_dataset, is_dataset
from untaught.data_pipeline.sources.shard_cache import ShardCache
from untaught.data_pipeline.sources.shard_members import shards_named_in, with_members_found
from untaught.data_pipeline.sources.shards import PACK_INDEX, PACK_PLAN, ShardContents, holds_images
from untaught.data_pipeline.sources.splits import (
    Split,
    SplitRequest,
    folder_splits,
    settled_suffix,
    shard_splits,
    split_suffix,
)
from untaught.data_pipeline.sources.tables.table import TABLE_EXTENSIONS
from untaught.data_pipeline.sources.vectors import index_vectors, vector_column
from untaught.data_pipeline.storage.cache import cache_root, home, key_of
from untaught.data_pipeline.storage.remote import cannot_read, canonical, is_remote, open_file, size_in_version

Sources = str | os.PathLike[str] | Sequence[str]

_SHARD_EXTENSIONS = (".tar", ".parquet")
_COMPRESSED_EXTENSIONS = (".gz", ".tgz", ".xz", ".bz2", ".zst", ".zip")
_REMOTE_SHARDS_AT_ONCE = 8
_RULES_VERSION = 3  # Raise it when the same files would give another index. That makes every cached one void.


def listed(data: Sources) -> list[str]:
    """One source or several, as a list."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    return [str(source) for source in data]


def canonical_sources(data: Sources) -> str | list[str]:
    """The sources as a run saves them, which is the same in any working directory. Overlapping ones are refused."""
    sources = []
    for given in listed(data):
        source, suffix = split_suffix(given)
        if not is_dataset(source):
            source = canonical(source)
        sources.append(source + settled_suffix(suffix))
    for outer, inner in permutations(sources, 2):
        (outer, outer_suffix), (inner_path, inner_suffix) = split_suffix(outer), split_suffix(inner)
        is_within = inner_path == outer or (inner_path.startswith(f"{outer}/") and os.path.isdir(inner_path))
        if is_within and inner_suffix == outer_suffix:
            raise UserError(f"{inner} is given twice, or lies within {outer}, so its images would count double.")
    return sources[0] if len(sources) == 1 else sources


def with_cutting(data: Sources, cutting: Mapping[str, object]) -> str | list[str]:
    """The sources with these settings of `Cutting` after their paths, where they have none of their own."""
    sources = []
    for given in listed(data):
        source, suffix = split_suffix(given)
        if is_dataset(source) and "tile" in cutting:
            raise UserError("tile= cuts image files, and not a data set from Python. Give the files' folder.")
        sources.append(given if is_dataset(source) else source + settled_suffix(suffix, cutting))
    return sources[0] if len(sources) == 1 else sources


def open_index(
    data: Sources, advance: Advance = no_progress, with_labels: bool = True, split: Split = "all", cut: bool = True
) -> Index:
    """Lists the items of one source, or of several in turn.

    `advance` is called as files and records are found. `split` is the part to read of a source that names its splits.
    Without `with_labels`, a data set from Python is spared a pass over all its items. Without `cut`, a video, a
    stack or a large image stays one item, and is not opened.
    """
    requests = [SplitRequest.parse(source, split) for source in listed(canonical_sources(data))]
    indexes = [_open_source(request, advance, with_labels) for request in requests]
    if cut:
        indexes = [
            cut_index(index, each.source, each.cutting, advance) for index, each in zip(indexes, requests, strict=True)
        ]
    return indexes[0] if len(indexes) == 1 else _joined(indexes)


def _joined(indexes: list[Index]) -> Index:
    if len({index.holds_vectors for index in indexes}) > 1:
        raise UserError("Some of these sources hold images and some feature vectors. Give one kind.")
    builder = IndexBuilder()
    for index in indexes:
        builder.extend(index)
    joined = builder.finish()
    return in_shared_memory(joined) if is_large(len(joined)) else joined


def _open_source(request: SplitRequest, advance: Advance, with_labels: bool) -> Index:
    source = request.source
    try:
        if is_dataset(source):
            index = index_dataset(source, with_labels, advance)
        elif split_fragment(source)[1]:  # One piece, by the name that a result gave it.
            index = _open_piece(source)
        else:
            file_version = None if is_pattern(source) else version(source)
            index = _open_file(request, file_version, advance) if file_version else _open_folder(request, advance)
    except FileNotFoundError as error:
        raise UserError(
            f"{error.filename or source} does not exist. Give a folder of images, a manifest, or tar or Parquet shards."
        ) from None
    except OSError as error:
        raise UserError(cannot_read(error.filename or source, error)) from None
    if not len(index):
        raise UserError(f"{source} holds no images. Looked for shards and for {' '.join(ALL_SUFFIXES)} files.")
    return index


def _open_piece(name: str) -> Index:
    version(split_fragment(name)[0])  # It raises if the file does not exist.
    builder = IndexBuilder()
    builder.begin(Container("files", _folder_of(name)))
    builder.add(as_bytes_column([basename(name)]))
    return builder.finish()


def _cache_key(request: SplitRequest) -> str:
    return key_of(request, _RULES_VERSION)


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def _open_file(request: SplitRequest, file_version: str, advance: Advance) -> Index:
    """A single image, shard, array of vectors or manifest. A Parquet file may be any of the last three."""
    source = request.source
    name = source.lower()
    is_parquet = name.endswith(".parquet")
    file = basename(source)
    listing = Listing(_folder_of(source), [file], {file: file_version})
    if name.endswith(".tar") or listing.kind_of(file) or (is_parquet and holds_images(source)):
        return _open_listing(request, listing, advance)
    if name.endswith(".npy") or (is_parquet and vector_column(source)):
        request.choose(present=())  # Vectors name no splits, so this refuses a request for one.
        return index_vectors(source, file_version)
    if name.endswith(TABLE_EXTENSIONS):
        state = [file_version, change_mark(source)]
        cached = cached_index(_cache_key(request), lambda saved: saved == state)
        manifest = cached or cache_index(_cache_key(request), index_manifest(request, advance), state)
        shards = shards_named_in(manifest)
        return with_members_found(manifest, open_index(shards, advance), source) if shards else manifest
    advice = "Unpack it" if name.endswith(_COMPRESSED_EXTENSIONS) else "Give a folder"
    raise UserError(
        f"{source} is not an image, a video, a plain .tar shard or a manifest ({' '.join(TABLE_EXTENSIONS)}). {advice}."
    )


def _open_folder(request: SplitRequest, advance: Advance) -> Index:
    """A folder or a pattern. Only a folder of images is cached with the marks that spare listing it again."""
    cached = cached_index(_cache_key(request), lambda saved: isinstance(saved, dict) and unchanged(saved))
    if cached:
        return cached
    list_files = list_pattern if is_pattern(request.source) else list_folder
    return _open_listing(request, list_files(request.source, advance), advance)


def _open_listing(request: SplitRequest, listing: Listing, advance: Advance) -> Index:
    """Reads the files as shards or as loose images, whichever there are more of."""
    images, notes = _images_among(listing, request)
    tables = [file for file in listing.files if file.endswith(METADATA_FILES) and basename(file) in METADATA_FILES]
    shards = [file for file in _shards_among(listing.files) if file not in tables]
    # A stray archive among photographs is not data, and nor is a picture in the README of some shards.
    if shards and len(shards) >= len(images):
        return _open_shards(request, listing, shards, advance)

    # Editing a table leaves its folder's mark as it was, so each table needs a mark of its own.
    marks = listing.marks | {path: settled_mark(path) for path in map(listing.location, tables)}
    index = _index_images(request, listing, images, tables, notes)
    if not listing.marks:  # Nothing short of listing it again shows whether a remote folder has changed.
        return index
    return cache_index(_cache_key(request), index, marks)


def _images_among(listing: Listing, request: SplitRequest) -> tuple[list[str], list[str]]:
    """The files to read, and notes for the user. A stray video or DICOM file among images is not data."""
    kinds = list(map(listing.kind_of, listing.files))
    counts = Counter(kinds)
    wanted = {"image"}
    notes = []
    is_asked_for = {"video": request.cutting.frame_interval is not None, "DICOM": request.cutting.window is not None}
    advice = {"video": "give --frame-interval", "DICOM": "give them by a pattern, or in a folder of their own"}
    for kind in ("video", "DICOM"):
        if counts[kind] > counts["image"] or is_asked_for[kind]:
            wanted.add(kind)
        elif counts[kind]:
            notes.append(
                f"{counts[kind]:,} {kind} files among the images of {request.source} are passed over. "
                f"To read them, {advice[kind]}."
            )
    return [file for file, kind in zip(listing.files, kinds, strict=True) if kind in wanted], notes


def _shards_among(files: list[str]) -> list[str]:
    shards = [file for file in files if file.lower().endswith(_SHARD_EXTENSIONS) and not file.endswith(PACK_INDEX)]
    # img2dataset writes a Parquet table beside each tar shard.
    tar_stems = {file.removesuffix(".tar") for file in shards if file.endswith(".tar")}
    return [file for file in shards if file.removesuffix(".parquet") not in tar_stems]


def _index_images(
    request: SplitRequest, listing: Listing, images: list[str], tables: list[str], notes: list[str]
) -> Index:
    """Loose images. Their labels come from the `tables` beside them, or else from their folders."""
    builder = IndexBuilder()
    builder.begin(Container("files", listing.root))
    builder.other_files = len(listing.files) - len(images)
    splits = folder_splits(set(map(_folder_of, images)))
    chosen, split_notes = request.choose({split for split, _ in splits.values()})
    if splits:
        class_of_folder = {folder: name for folder, (split, name) in splits.items() if split in chosen}
        images = [path for path in images if _folder_of(path) in class_of_folder]
        labels = [class_of_folder[_folder_of(path)] for path in images]
    else:
        labels = [path.partition("/")[0] if "/" in path else "" for path in images]
    labels, table_notes = _relabelled_by_tables(request.source, listing, tables, images, labels)
    builder.notes += notes + split_notes + table_notes
    builder.add(as_bytes_column(images), as_bytes_column(labels))
    return builder.finish()


def _relabelled_by_tables(
    source: str, listing: Listing, tables: list[str], images: list[str], folder_labels: list[str]
) -> tuple[list[str], list[str]]:
    """The images' labels, and notes for the user. An image that its folder's table leaves out has no label."""
    table_labels: dict[str, str] = {}
    labelled_folders: tuple[str, ...] = ()
    notes = []
    for table in tables:
        own_labels, own_notes = labels_in_metadata(listing.root, table)
        notes += own_notes
        if own_labels:
            table_labels |= own_labels
            labelled_folders += (table.removesuffix(basename(table)),)
    if table_labels.keys().isdisjoint(images):
        return folder_labels, notes
    notes.append(f"The labels of {source} come from {basename(tables[0])}.")
    labels = []
    for path, folder_label in zip(images, folder_labels, strict=True):
        otherwise = "" if path.startswith(labelled_folders) else folder_label
        labels.append(table_labels.get(path, otherwise))
    return labels, notes


def _open_shards(request: SplitRequest, listing: Listing, shards: list[str], advance: Advance) -> Index:
    # A single tar file may be an archive of a whole data set's folder, with the splits inside it.
    is_archive = len(shards) == 1 and shards[0].lower().endswith(".tar") and PACK_INDEX not in listing.files
    notes: list[str] = []
    if not is_archive:
        splits = shard_splits(shards)
        chosen, notes = request.choose(set(splits.values()))
        if splits:
            shards = [shard for shard in shards if splits[shard] in chosen]
    versions = {shard: listing.version(shard) for shard in shards}
    packed = _open_pack(request.source, listing, versions)
    if packed:
        return packed

    locations = list(map(listing.location, shards))
    state = key_of(locations, versions, list(map(change_mark, locations)), notes)
    cached = cached_index(_cache_key(request), lambda saved: saved == state)
    if cached:
        return cached

    builder = IndexBuilder()
    builder.notes += notes
    shard_cache = ShardCache(_RULES_VERSION)
    pool = ThreadPoolExecutor(_REMOTE_SHARDS_AT_ONCE if is_remote(request.source) else 1)
    try:
        for contents in pool.map(shard_cache.read, locations, versions.values()):
            if is_archive:
                contents = _split_of_archive(contents, request)
            contents.add_to(builder)
            advance(len(contents.paths))
    finally:
        pool.shutdown(cancel_futures=True)
    index = cache_index(_cache_key(request), builder.finish(), state)
    # A cache elsewhere stays behind when a job moves to other nodes, and then the shards' own entries are still of use.
    if cache_root().is_relative_to(home()):
        shard_cache.forget()
    return index


def _split_of_archive(archive: ShardContents, request: SplitRequest) -> ShardContents:
    folders = [_folder_of(os.fsdecode(path)) for path in archive.paths.to_pylist()]
    splits = folder_splits(set(folders))
    chosen, notes = request.choose({split for split, _ in splits.values()})
    if not splits or archive.labels is None:
        return archive
    kept = np.array([splits[folder][0] in chosen for folder in folders])
    return archive._replace(
        paths=archive.paths.filter(kept),
        labels=archive.labels.filter(kept),
        spans=archive.spans[kept],
        notes=tuple(notes),
    )


def _open_pack(source: str, listing: Listing, versions: dict[str, str]) -> Index | None:
    """The index that `pack` wrote. It spares reading every shard, unless they are no longer the ones packed."""
    if PACK_INDEX not in listing.files:
        if PACK_PLAN in listing.files:
            raise UserError(f"{source} is not completely packed. Repeat the `untaught pack` command.")
        return None
    # So that a pack can be moved, its index has each shard's bare name as its location, and its size as its version.
    index = load_index(open_file(listing.location(PACK_INDEX)))
    absent = [container.location for container in index.containers if container.location not in versions]
    if absent:
        raise UserError(
            f"{source} lacks {len(absent):,} of its {len(index.containers):,} shards, such as {absent[0]}. "
            f"Restore them, or repeat the `untaught pack` command. To read the others, give '{listing.root}/*.tar'."
        )
    packed_sizes = [(container.location, container.version) for container in index.containers]
    present_sizes = [(shard, size_in_version(shard_version)) for shard, shard_version in versions.items()]
    if packed_sizes != present_sizes:
        return None
    containers = (Container("tar", listing.location(shard), versions[shard]) for shard in versions)
    return replace(index, containers=tuple(containers))

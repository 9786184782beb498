"""The columns of the tables that describe a data set's items, such as a manifest's `slide` or `age`.

An index keeps only paths and labels, so these are read from the tables again when a command needs them.
"""

import os
import posixpath

import pyarrow as pa
import pyarrow.compute as pc
import torch

from untaught.data_pipeline.cutting.names import FRAGMENT
from untaught.data_pipeline.index.index import Container, Index
from untaught.data_pipeline.sources.discovery import Sources, canonical_sources, listed
from untaught.data_pipeline.sources.listing import is_pattern
from untaught.data_pipeline.sources.manifests import METADATA_FILES, PATH_COLUMNS, tidy_paths
from untaught.data_pipeline.sources.python_datasets import is_dataset
from untaught.data_pipeline.sources.shards import holds_images
from untaught.data_pipeline.sources.splits import split_suffix
from untaught.data_pipeline.sources.tables.columns import Schema, find_column
from untaught.data_pipeline.sources.tables.table import TABLE_EXTENSIONS, Table
from untaught.data_pipeline.sources.vectors import ID_COLUMNS, names_beside
from untaught.data_pipeline.storage.remote import read_with_retries, store_of

_KEY = "\0key"  # The name of the column that says which item a record is about. No table can have it.
_DEPTH_OF_METADATA = 3  # Splits may lie this many folders down, each with its own table.


def read_columns(data: Sources, index: Index) -> dict[str, pa.Array]:
    """Each column but the path, as text [len(index)], with "" where an item has no value.

    `index` is that of `data`, or a subset of it. The columns come from manifests, from a folder's `metadata.csv`, and
    from the table of feature vectors. Other sources have none. Columns of lists or structures are left out.
    """
    tables = [table for source in listed(canonical_sources(data)) for table in _tables_of(source, index)]
    if not tables:
        return {}
    records = pa.concat_tables(tables, promote_options="default").combine_chunks()
    locations = index.locations(torch.arange(len(index)))
    keys = _as_keys(locations if index.holds_vectors else [posixpath.normpath(path) for path in locations])
    if index.holds_vectors and len(index.containers) == 1:
        rows = index.places_of(torch.arange(len(index)))[:, 1]
        if rows.max() < len(records):  # Each vector has the record of its own row, whereas ids may repeat.
            records = records.take(rows.numpy())
    # A path that is listed twice has two records, which a lookup would not tell apart.
    if not records[_KEY].combine_chunks().equals(keys):
        rows = pc.index_in(keys, records[_KEY])
        if rows.null_count:  # A piece that has no record of its own has its file's.
            rows = pc.coalesce(rows, pc.index_in(pc.replace_substring_regex(keys, FRAGMENT, ""), records[_KEY]))
        records = records.take(rows)
    names = [name for name in records.column_names if name != _KEY]
    return {name: pc.fill_null(records[name], "").combine_chunks() for name in names}


def as_numbers_if_exact(column: pa.Array) -> pa.Array:
    """The column as integers or floats, with nulls for "", unless that would lose something, as of the id `007`."""
    values = pc.if_else(pc.equal(column, ""), None, column)
    if values.null_count == len(values):
        return column
    for pattern, kind in ((r"^(0|-?[1-9]\d{0,17})$", pa.int64()), (r"^-?(0|[1-9]\d{0,14})(\.\d+)?$", pa.float64())):
        if pc.all(pc.match_substring_regex(values, pattern)).as_py():
            numbers = values.cast(kind)
            # `1.1` and `1.10` may be two names.
            return numbers if pc.count_distinct(numbers) == pc.count_distinct(values) else column
    return column


def _as_keys(locations: list[str]) -> pa.Array:
    return pa.array(map(os.fsencode, locations), pa.large_binary())


def _tables_of(source: str, index: Index) -> list[pa.Table]:
    source, _ = split_suffix(source)
    if is_dataset(source) or is_pattern(source):
        return []
    name = source.lower()
    if index.holds_vectors:
        files = [names_beside(source) if name.endswith(".npy") else source]
    elif name.endswith(TABLE_EXTENSIONS):
        files = [] if name.endswith(".parquet") and holds_images(source) else [source]
    else:
        files = _possible_metadata_files(source, index)
    schema = Schema({"key": ID_COLUMNS if index.holds_vectors else PATH_COLUMNS}, required=["key"])
    tables = [Table(file, schema) for file in files if _exists(file)]
    return [_read(table, index.holds_vectors) for table in tables if table.has_required_columns()]


def _possible_metadata_files(folder: str, index: Index) -> list[str]:
    if Container("files", folder) not in index.containers:
        return []
    parents = {tuple(name.split("/")[:-1][:_DEPTH_OF_METADATA]) for name in index.names()}
    subfolders = {parent[:depth] for parent in parents for depth in range(_DEPTH_OF_METADATA + 1)}
    return ["/".join([folder, *parts, file]) for parts in sorted(subfolders) for file in METADATA_FILES]


def _exists(file: str) -> bool:
    store, key = store_of(file)
    return read_with_retries(lambda: store.exists(key), file)


def _read(table: Table, keys_are_ids: bool) -> pa.Table:
    columns = table.every_column()
    keys = columns.pop(str(find_column(list(columns), table.schema.roles["key"])))
    if keys_are_ids:
        locations = keys.to_pylist()
    else:
        folder = Container("files", posixpath.dirname(table.location))
        locations = [posixpath.normpath(folder.locate(path)) for path in tidy_paths(keys).to_pylist()]
    return pa.table({_KEY: _as_keys(locations), **columns})

"""A manifest, which is a table of paths and perhaps labels, as an index."""

import posixpath
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from untaught.data_pipeline.base.credentials import CREDENTIALS
from untaught.data_pipeline.cutting.names import file_of
from untaught.data_pipeline.decoding.formats import ALL_SUFFIXES
from untaught.data_pipeline.index.builder import IndexBuilder
from untaught.data_pipeline.index.index import Container, Index
from untaught.data_pipeline.sources.listing import Advance
from untaught.data_pipeline.sources.splits import SplitRequest, named_splits
from untaught.data_pipeline.sources.tables.columns import Schema, filtered, find_column, find_columns, plain
from untaught.data_pipeline.sources.tables.table import Table
from untaught.data_pipeline.storage.remote import refuse_credentials

PATH_COLUMNS = (
    "path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "imagefile", "imagename", "img", "url",
    "imageurl", "uri", "paths", "files", "images", "filenames",
)  # fmt: skip
_CLASS_COLUMNS = ("class", "classname", "category", "target", "labels", "classid", "finelabel", "cls")
GROUP_COLUMNS = ("group", "groupid")
LABEL_COLUMNS = ("label", *_CLASS_COLUMNS, *GROUP_COLUMNS)
_SPLIT_COLUMNS = ("split", "set", "subset", "partition")
METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # Hugging Face puts these beside images.
_MANIFEST = Schema({"path": PATH_COLUMNS}, required=["path"])


def index_manifest(request: SplitRequest, advance: Advance) -> Index:
    """The files that a manifest lists, in its order. Their paths start from the manifest's folder."""
    builder = IndexBuilder()
    builder.begin(Container("files", request.source.rpartition("/")[0]))
    table, label_notes = with_label_role(Table(request.source, _MANIFEST, _guess_columns))
    split_of_value = _splits_in_column(table)
    chosen, split_notes = request.choose(set(split_of_value.values()))
    builder.notes += label_notes + split_notes
    if split_of_value:
        table = table.with_role("split", _SPLIT_COLUMNS)
    chosen_values = pa.array([value for value, split in split_of_value.items() if split in chosen], pa.string())

    for columns in table.complete_batches():
        if split_of_value:
            columns = filtered(columns, pc.is_in(columns["split"], chosen_values))
        _refuse_credentials_in(columns["path"])
        labels = label_names(columns["label"]) if "label" in columns else None
        builder.add(tidy_paths(columns["path"]), labels)
        advance(len(columns["path"]))
    return builder.finish()


def _guess_columns(cells: list[str]) -> dict[str, int] | None:
    """A list of files, or of files with one label each, needs no header."""
    is_path = [file_of(cell.strip()).lower().endswith(ALL_SUFFIXES) for cell in cells]
    if sum(is_path) != 1 or len(cells) > 2:
        return None
    columns = {"path": is_path.index(True)}
    if len(cells) == 2:
        columns["label"] = is_path.index(False)
    return columns


def _splits_in_column(table: Table) -> dict[str, str]:
    """The split that each value of the table's split column stands for. Empty if the table names no splits."""
    if not find_column(table.column_names(), _SPLIT_COLUMNS):
        return {}
    values: set[str] = set()
    for columns in table.with_role("split", _SPLIT_COLUMNS).batches():
        values.update(columns["split"].unique().to_pylist())
    named = named_splits(values)
    return {value: named.get(value, "train") for value in values} if named else {}


def _refuse_credentials_in(paths: pa.Array) -> None:
    # The plain search comes first, because it is much faster and most manifests have no URLs.
    urls = paths.filter(pc.match_substring(paths, "://"))
    with_secrets = urls.filter(pc.match_substring_regex(urls, CREDENTIALS, ignore_case=True))
    if len(with_secrets):
        refuse_credentials(with_secrets[0].as_py())


def tidy_paths(paths: pa.Array) -> pa.Array:
    """Turns the backslashes that Windows writes into slashes."""
    return pc.replace_substring(paths, "\\", "/")


def label_column(names: Sequence[str]) -> tuple[str | None, list[str]]:
    """The column with the labels, and a note for the user where there was a choice."""
    found = find_columns(names, {"label": ("label",), "class": _CLASS_COLUMNS, "group": GROUP_COLUMNS})
    if not found:
        return None, []
    if "label" in found:
        return names[found["label"]], []
    candidates = [name for name in names if plain(name) in LABEL_COLUMNS]
    listed = ", ".join(map(repr, candidates))
    if len(found) > 1:  # A group may be what is to be learnt, or only a patient or a batch.
        return None, [f"Any of the columns {listed} could hold the labels, so none is read. Call one 'label'."]
    (number,) = found.values()
    column = names[number]
    if len(candidates) == 1:
        return column, []
    return column, [f"Of the columns {listed}, the labels come from {column!r}. To choose, call one 'label'."]


def with_label_role(table: Table) -> tuple[Table, list[str]]:
    """The table with the role `label`, unless it is unclear which column that is; and a note of the choice."""
    table = table.with_role("label", LABEL_COLUMNS)
    column, notes = label_column(table.column_names())
    is_ambiguous = column is None and bool(notes)
    if is_ambiguous:
        table = table.with_role("label", ())
    return table, notes


def label_names(labels: pa.Array) -> pa.Array:
    """A column of labels as class names. Class 3 is the same class where pandas has made it 3.0, and -1 is none."""
    encoded = pc.dictionary_encode(labels.cast(pa.string()))
    names = pc.replace_substring_regex(encoded.dictionary, r"^(-?\d+)\.0+$", r"\1")
    names = pc.if_else(pc.equal(names, "-1"), "", names)
    return names.take(encoded.indices)


def labels_in_metadata(root: str, file: str) -> tuple[dict[str, str], list[str]]:
    """The labels in one of the `METADATA_FILES`, by each image's path within `root`; and notes for the user.

    There are no labels where the table is about something else, such as captions.
    """
    table = Table(f"{root}/{file}", _MANIFEST)
    if not table.has_required_columns():
        return {}, []
    table, notes = with_label_role(table)
    column, _ = label_column(table.column_names())
    if column is None:
        return {}, notes
    folder = posixpath.dirname(file)
    labels = {}
    for columns in table.batches():
        paths = tidy_paths(columns["path"]).to_pylist()
        names = label_names(columns["label"]).to_pylist()
        for path, name in zip(paths, names, strict=True):
            labels[posixpath.normpath(posixpath.join(folder, path))] = name
    return labels, notes

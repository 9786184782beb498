"""Files that hold many images: WebDataset tar shards, and Parquet with image bytes. Nothing is ever extracted.

In a tar shard, the members whose names agree up to the first dot form one sample, as `001.jpg` and `001.cls` do.
"""

import json
import os
import re
import struct
import tarfile
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.decoding.formats import EXTENSIONS
from untaught.data_pipeline.index.builder import IndexBuilder, as_bytes_column, numbers_as_names
from untaught.data_pipeline.index.index import ROW_BITS, Container, binary_parts
from untaught.data_pipeline.sources.listing import is_clutter
from untaught.data_pipeline.sources.manifests import PATH_COLUMNS, label_column, label_names
from untaught.data_pipeline.sources.tables.columns import find_column
from untaught.data_pipeline.storage.remote import open_file, read_with_retries

PACK_PLAN = "pack.json"  # `untaught pack` writes this first,
PACK_INDEX = "pack-index.parquet"  # and this last.

_TAR_READ_BYTES = 2**23
_LARGEST_METADATA_BYTES = 2**16
# A member's role is its name between the sample's key and the extension, as in 001.image.jpg and 001.mask.png.
_IMAGE_ROLE = re.compile("|image|img|rgb|input|photo")
_ANNOTATION_ROLE = re.compile(
    r"(.*[^a-z])?(mask|seg|segmentation|label|depth|normal|annotation|gt|target|alpha)s?([^a-z].*)?"
)
_IMAGE_COLUMNS = ("image", "img", "jpg", *PATH_COLUMNS)

Metadata = dict[str, Any]  # What a sample's .cls and .json members say of it.


class ShardContents(NamedTuple):
    """The n images of one shard."""

    container: Container
    paths: pa.Array
    labels: pa.Array | None
    spans: np.ndarray  # [n, 2] Each image's offset and length.
    annotations: int = 0  # How many image files describe another image, as masks do.
    notes: tuple[str, ...] = ()  # For the user.

    def add_to(self, builder: IndexBuilder) -> None:
        """Appends the shard and its images to an index."""
        builder.begin(self.container)
        builder.add(self.paths, self.labels, self.spans)
        builder.other_files += self.annotations
        builder.notes += self.notes


def read_shard(location: str, version: str) -> ShardContents:
    """Finds where the shard's images lie, and their labels."""
    read = _read_tar if location.lower().endswith(".tar") else _read_parquet
    return read_with_retries(partial(read, location, version), location)


def _read_tar(location: str, version: str) -> ShardContents:
    with open_file(location, block_size=_TAR_READ_BYTES) as stream:
        try:
            images, metadata = _scan_tar(stream)
        except tarfile.TarError as error:
            raise UserError(f"Cannot read the shard {location}: {error}. Replace it, or leave it out.") from None
    annotations = _annotations_among(images)
    paths = []
    labels = []
    spans = []
    for name, member in images.items():
        if name in annotations:
            continue
        stem = name.rpartition(".")[0]
        sample_key, _ = _key_and_role(name)
        about = metadata.get(stem) or metadata.get(sample_key) or {}
        path = name.removeprefix("./")
        folder_name = path.rpartition("/")[0].rpartition("/")[2]
        paths.append(about.get("untaught_path") or path)
        labels.append(str(about.get("label", folder_name)))
        spans.append((member.offset_data, member.size))
    return ShardContents(
        container=Container("tar", location, version),
        paths=as_bytes_column(paths),
        labels=as_bytes_column(labels),
        spans=np.array(spans, np.int64).reshape(-1, 2),
        annotations=len(annotations),
    )


def _scan_tar(stream: IO[bytes]) -> tuple[dict[str, tarfile.TarInfo], dict[str, Metadata]]:
    """The image members by name, and the metadata by its members' name without the extension."""
    images = {}
    metadata: dict[str, Metadata] = {}
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            if not member.isreg() or member.issparse() or is_clutter(member.name):
                continue
            stem, _, extension = member.name.rpartition(".")
            if member.name.lower().endswith(EXTENSIONS):
                images[member.name] = member
            elif extension in ("cls", "json") and member.size < _LARGEST_METADATA_BYTES:
                stream.seek(member.offset_data)
                data = stream.read(member.size)
                about = metadata.setdefault(stem, {})
                # A class's name in the .json beats its number in the .cls, whichever comes first.
                if extension == "json":
                    about.update(_json_metadata(data))
                else:
                    about.setdefault("label", os.fsdecode(data.strip()))
        # tarfile takes a cut or a spoilt header for the end, whereas a whole archive ends with zeros.
        stream.seek(archive.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it is cut off or damaged at byte {archive.offset:,}")
    return images, metadata


def _json_metadata(data: bytes) -> Metadata:
    try:
        values = json.loads(data)
    except ValueError:
        return {}
    if not isinstance(values, dict):
        return {}
    return {key: values[key] for key in ("label", "untaught_path") if isinstance(values.get(key), str | int)}


def _key_and_role(name: str) -> tuple[str, str]:
    """`a/001.mask.png` is the `mask` of the sample `a/001`."""
    folder, slash, file = name.rpartition("/")
    key, _, role_and_extension = file.partition(".")
    return folder + slash + key, role_and_extension.rpartition(".")[0].lower()


def _annotations_among(images: Collection[str]) -> set[str]:
    """Whatever lies beside a sample's own image; or if none is called that, what is called a mask or the like."""
    samples: dict[str, dict[str, str]] = defaultdict(dict)
    for name in images:
        key, role = _key_and_role(name)
        samples[key][name] = role
    annotations: set[str] = set()
    for roles in samples.values():
        if len(roles) == 1:
            continue
        kept = [name for name, role in roles.items() if _IMAGE_ROLE.fullmatch(role)]
        if not kept:
            kept = [name for name, role in roles.items() if not _ANNOTATION_ROLE.fullmatch(role)]
        if kept:
            annotations |= roles.keys() - kept
    return annotations


def _has_field(kind: pa.DataType, name: str) -> bool:
    return pa.types.is_struct(kind) and kind.get_field_index(name) >= 0


def _image_column(schema: pa.Schema) -> str | None:
    """The column of bytes, or of Hugging Face's structs with `bytes`, that holds the images."""

    def holds_bytes(kind: pa.DataType) -> bool:
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or _has_field(kind, "bytes")

    names = [field.name for field in schema if holds_bytes(field.type) and field.name != "path"]
    if not names:
        return None
    return find_column(names, _IMAGE_COLUMNS) or names[0]


def parquet_schema(location: str) -> pa.Schema:
    """A damaged file has no columns here. Whatever goes on to read it names the damage."""
    with open_file(location) as stream:
        try:
            return pq.read_schema(stream)
        except pa.ArrowInvalid:
            return pa.schema([])


def holds_images(location: str) -> bool:
    """Whether a Parquet file has the images' bytes, and not only their paths."""
    return _image_column(parquet_schema(location)) is not None


def _read_parquet(location: str, version: str) -> ShardContents:
    with open_file(location, cache_type="none") as stream:
        try:
            file = pq.ParquetFile(stream)
        except pa.ArrowInvalid as error:
            raise UserError(f"Cannot read {location}: {error}") from None
        column = _image_column(file.schema_arrow)
        if not column:
            raise UserError(f"{location} has no column of image bytes. If it lists paths, give that file alone.")
        label, notes = label_column(file.schema_arrow.names)
        return ShardContents(
            container=Container("parquet", location, version, column),
            paths=_parquet_paths(file, column),
            labels=_parquet_labels(file, label) if label else None,
            spans=_parquet_spans(file),
            notes=tuple(notes),
        )


def _parquet_paths(file: pq.ParquetFile, column: str) -> pa.Array:
    """The paths that Hugging Face stores beside the bytes, or else the records' numbers."""
    numbers = numbers_as_names(file.metadata.num_rows)
    if not _has_field(file.schema_arrow.field(column).type, "path"):
        return numbers
    stored = file.read([f"{column}.path"])[column].combine_chunks().field("path")
    return pc.coalesce(stored.cast(pa.string()), numbers)


def _parquet_labels(file: pq.ParquetFile, column: str) -> pa.Array | None:
    schema = file.schema_arrow
    if pa.types.is_nested(schema.field(column).type):
        return None
    labels = file.read([column])[column].combine_chunks()
    # Hugging Face stores class numbers, and their names in the metadata.
    description = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = description.get("info", {}).get("features", {}).get(column, {}).get("names")
    if names and pa.types.is_integer(labels.type):
        numbers = pc.if_else(pc.less(labels, 0), None, labels)
        return pa.array(names).take(numbers)
    return label_names(labels)


def _parquet_spans(file: pq.ParquetFile) -> np.ndarray:
    """An image's own length is unknown without reading it, so each gets the mean of its row group."""
    spans = [np.zeros((0, 2), np.int64)]
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        offsets = (number << ROW_BITS) + np.arange(group.num_rows)
        mean_length = group.total_byte_size // max(group.num_rows, 1)
        spans.append(np.stack([offsets, np.full_like(offsets, mean_length)], 1))
    return np.concatenate(spans)


def row_group_block(container: Container, group: int) -> bytes:
    """A row group's images, as a block for the cache."""
    with open_file(container.location, cache_type="none") as stream:
        images = pq.ParquetFile(stream).read_row_group(group, [container.column])[container.column]
    if pa.types.is_struct(images.type):
        images = pc.struct_field(images, "bytes")
    return as_block(pc.fill_null(images.cast(pa.large_binary()), b"").combine_chunks())


def as_block(images: pa.Array) -> bytes:
    """For n images, n + 1 offsets within the block as int64, and then the images' bytes."""
    ends, data = binary_parts(images)
    offsets = ends + ends.nbytes
    return b"".join([offsets.data, data.data])


def read_from_block(descriptor: int, number: int) -> bytes:
    """One image from an open file that holds what `as_block` gave."""
    start, end = struct.unpack("<2q", os.pread(descriptor, 16, 8 * number))
    return os.pread(descriptor, end - start, start)

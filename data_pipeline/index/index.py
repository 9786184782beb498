"""The list of a data set's items: where each is, and its label. It is kept in columns, so that it holds many millions.

An item is an image or a feature vector, and its position is its number in this list. Shapes: N items.
"""

import hashlib
import os
import uuid
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from untaught.data_pipeline.base.randomness import permutation
from untaught.data_pipeline.storage.remote import is_remote

NO_LABEL = -1
# In a Parquet file, an image's offset is its row group above these bits, and its row within the group below them.
ROW_BITS = 32


class Container(NamedTuple):
    """What holds some of the items: a folder, a shard, a data set from Python or an array of vectors."""

    kind: Literal["files", "tar", "parquet", "dataset", "vectors"]
    location: str  # For files, the folder that relative paths start from.
    version: str = ""
    column: str = ""  # Of a Parquet file, the column with the images or vectors.

    @property
    def in_blocks(self) -> bool:
        """Whether one image cannot be had cheaply without its neighbours."""
        return self.kind == "parquet" or (self.kind == "tar" and is_remote(self.location))

    def locate(self, path: str) -> str:
        """The whole path or URL of an item in here."""
        if self.kind == "files" and (path.startswith("/") or "://" in path):
            return path
        return f"{self.location}/{path}"


def new_stamp() -> str:
    """A value for `Index.stamp` under which nothing has been cached yet."""
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Index:
    """A data set's items, in a fixed order. `sources.discovery.open_index` makes one."""

    containers: tuple[Container, ...]
    paths: pa.Array  # [N] Within the container. They are bytes, since a file name need not be UTF-8.
    labels: Tensor  # [N] Numbers into `classes`, or NO_LABEL.
    classes: tuple[str, ...]
    places: Tensor | None = None  # [N, 3] Container, offset and length. None where one folder holds all files.
    other_files: int = 0  # How many files are not images.
    notes: tuple[str, ...] = ()  # For the user: what was chosen or left out in reading the source.
    digest: str = ""  # A hash of the columns.
    whole: tuple[int, str] | None = None  # For a subset, the size and digest of what it was drawn from.
    relations: Any = None  # The `Relations` between the items, which a run saves beside the index.
    stamp: str = field(default_factory=new_stamp)  # Remote files are cached under it, so a new index reads them anew.

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def holds_vectors(self) -> bool:
        """Whether the items are feature vectors. An index never mixes those with images."""
        return self.containers[0].kind == "vectors"

    @property
    def in_blocks(self) -> bool:
        """Whether any of the images is fetched together with its neighbours."""
        return any(container.in_blocks for container in self.containers)

    @property
    def decoded_bytes(self) -> int:
        """About what the cache needs for the pieces that are decoded in blocks, such as a video's frames."""
        if self.places is None:
            return 0
        is_file = torch.tensor([container.kind == "files" for container in self.containers])
        return int(self.places[is_file[self.places[:, 0]], 2].sum()) if is_file.any() else 0

    @property
    def has_ascii_names(self) -> bool:
        """Whether every item's location is plain ASCII."""
        _, text = binary_parts(self.paths)
        return bool(text.max(initial=0) < 128) and all(container.location.isascii() for container in self.containers)

    def places_of(self, positions: Tensor) -> Tensor:
        """[len(positions), 3] Each item's container, and its offset and length in there."""
        if self.places is None:
            return torch.zeros(len(positions), 3, dtype=torch.long)
        return self.places[positions]

    def containers_of(self, positions: Tensor) -> list[Container]:
        """The container of each of these items."""
        return [self.containers[number] for number in self.places_of(positions)[:, 0].tolist()]

    def locations(self, positions: Tensor) -> list[str]:
        """A file's path or URL; for an image inside a shard, the shard's and then its own; a vector's id."""
        paths = map(os.fsdecode, self.paths.take(positions.numpy()).to_pylist())
        if self.holds_vectors:
            return list(paths)
        containers = self.containers_of(positions)
        return [container.locate(path) for container, path in zip(containers, paths, strict=True)]

    def name(self, position: int) -> str:
        """An item's path within its source."""
        return os.fsdecode(self.paths[position].as_py())

    def names(self) -> list[str]:
        """Every item's path within its source."""
        return list(map(os.fsdecode, self.paths.to_pylist()))

    def select(self, positions: Tensor) -> "Index":
        """The subset of these items. It keeps all classes, and drops the relations, whose positions no longer hold."""
        subset = replace(
            self,
            paths=self.paths.take(positions.numpy()),
            labels=self.labels[positions],
            places=None if self.places is None else self.places[positions],
            relations=None,
            whole=self.whole or (len(self), self.digest),
        )
        return subset.digested()

    def sample(self, count: int | None, seed: int) -> "Index":
        """A seeded subset, in the original order."""
        if count is None or count >= len(self):
            return self
        return self.select(sample_positions(len(self), count, seed))

    def stratified(self, fraction: float, seed: int) -> "Index":
        """That share of each class, and at least one image. A smaller share lies within a larger one."""
        if fraction >= 1:
            return self
        shuffled = permutation(len(self), seed, "labelled")
        labels, by_class = self.labels[shuffled].sort(stable=True)
        rank_in_class = torch.arange(len(self)) - torch.searchsorted(labels, labels)
        groups = labels - NO_LABEL  # From 0, so that the items without a label are a group too.
        class_sizes = groups.bincount()[groups]
        quotas = (class_sizes.double() * fraction).round().clamp(min=1)
        chosen = shuffled[by_class[rank_in_class < quotas]]
        return self.select(chosen.sort().values)

    def numbered_like(self, classes: tuple[str, ...]) -> "Index":
        """For a classifier of as many `classes`: those that remain keep their numbers, and new ones take the others."""
        if classes == self.classes or len(classes) != len(self.classes):
            return self
        own_numbers = {name: number for number, name in enumerate(self.classes)}
        known = set(classes)
        new_classes = (number for name, number in own_numbers.items() if name not in known)
        order = [own_numbers[name] if name in own_numbers else next(new_classes) for name in classes]
        # NO_LABEL is -1, so it looks up the last entry.
        renumbering = torch.cat([torch.tensor(order).argsort(), torch.tensor([NO_LABEL])])
        reordered = tuple(self.classes[number] for number in order)
        return replace(self, labels=renumbering[self.labels], classes=reordered).digested()

    def columns(self) -> dict[str, Tensor]:
        """What grows with the data, as tensors that share its memory. Their order is part of the digest."""
        ends, names = binary_parts(self.paths)
        columns = {"ends": torch.from_numpy(ends), "names": torch.from_numpy(names), "labels": self.labels}
        if self.places is not None:
            columns["places"] = self.places
        return columns

    def digested(self) -> "Index":
        """The same index, with the digest of its present columns."""
        digest = hashlib.sha256()
        for column in self.columns().values():
            digest.update(column.contiguous().numpy().data)
        return replace(self, digest=digest.hexdigest()[:32])

    def about(self) -> dict[str, Any]:
        """Everything but the columns and the relations, for JSON."""
        keys = ("containers", "classes", "other_files", "notes", "digest", "whole", "stamp")
        return {key: getattr(self, key) for key in keys}

    @staticmethod
    def assemble(columns: dict[str, Tensor], about: dict[str, Any]) -> "Index":
        """The inverse of `columns` and `about`. It copies no column."""
        ends = pa.py_buffer(columns["ends"].numpy())
        names = pa.py_buffer(columns["names"].numpy())
        return Index(
            containers=tuple(Container(*container) for container in about["containers"]),
            paths=pa.Array.from_buffers(pa.large_binary(), len(columns["labels"]), [None, ends, names]),
            labels=columns["labels"],
            classes=tuple(about["classes"]),
            places=columns.get("places"),
            other_files=about["other_files"],
            notes=tuple(about["notes"]),
            digest=about["digest"],
            whole=tuple(about["whole"]) if about["whole"] else None,
            stamp=about["stamp"],
        )


def sample_positions(size: int, count: int | None, seed: int) -> Tensor:
    """The positions of a seeded subset of `size` items, in rising order. None takes them all."""
    return permutation(size, seed, "subset")[:count].sort().values


def spread_positions(size: int, count: int) -> Tensor:
    """At most `count` positions, evenly spaced over an index of `size` items."""
    count = min(count, size)
    return torch.arange(count) * size // count


def valid_text(name: str) -> str:
    """A file's name need not be UTF-8, but text in a table must be."""
    return name.encode(errors="backslashreplace").decode()


def binary_parts(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Arrow's layout of strings or bytes: where each value ends, after a leading 0, and all their bytes."""
    values = values.cast(pa.large_binary())
    _, ends_buffer, data_buffer = values.buffers()
    # The array may be a slice of longer buffers.
    ends = np.frombuffer(ends_buffer, np.int64)[values.offset : values.offset + len(values) + 1]
    data = np.frombuffer(data_buffer or bytearray(), np.uint8)[ends[0] : ends[-1]]
    if ends[0]:
        ends = ends - ends[0]
    return ends, data

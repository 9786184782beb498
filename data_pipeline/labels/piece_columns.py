"""What the names of tiles, frames and slices say of them: their groups, and where they lie."""

import os
import posixpath

import numpy as np
import pyarrow as pa
import torch

from untaught.data_pipeline.cutting.names import Piece, are_pieces, group_of, matching, split_fragment
from untaught.data_pipeline.index.index import Container, Index, valid_text
from untaught.data_pipeline.sources.shard_members import IN_A_SHARD

_COLUMN_OF_FIELD = {"t": "time", "slice": "slice", "x": "x", "y": "y", "w": "width", "h": "height"}


def groups_of(index: Index, positions: torch.Tensor) -> list[str]:
    """Each item's source image, video, stack or series. An item that is no piece is a group of its own."""
    return [group_of(before_packing(location)) for location in index.locations(positions)]


def before_packing(location: str) -> str:
    """The name without its shard, since the pieces of one file may lie in several shards of a pack."""
    in_a_shard = IN_A_SHARD.fullmatch(location)
    if not in_a_shard or os.path.isdir(in_a_shard[1]):
        return location
    shard, name = in_a_shard.groups()
    return Container("files", posixpath.dirname(shard)).locate(name)


def piece_groups(index: Index) -> np.ndarray | None:
    """`groups_of` all items, or None if there are no pieces."""
    return np.array(groups_of(index, torch.arange(len(index)))) if are_pieces(index.paths).any() else None


class PieceColumns:
    """The columns that a table of results gets beside `path`. Data without pieces has none."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._fields: list[str] = []
        self._has_pieces = bool(are_pieces(index.paths).any())
        if self._has_pieces:
            self._fields = [key for key in _COLUMN_OF_FIELD if matching(index.paths, rf"[#&]{key}=[^/]*$").any()]

    def take(self, positions: torch.Tensor) -> dict[str, pa.Array]:
        """`source`, and those of `time`, `slice`, `x`, `y`, `width` and `height` that any item has."""
        if not self._has_pieces:
            return {}
        pieces = [Piece.parse(split_fragment(self._index.name(position))[1]) for position in positions.tolist()]
        columns = {"source": pa.array(map(valid_text, groups_of(self._index, positions)), pa.string())}
        for key in self._fields:
            kind = pa.float64() if key == "t" else pa.int64()
            columns[_COLUMN_OF_FIELD[key]] = pa.array([getattr(piece, key) for piece in pieces], kind)
        return columns

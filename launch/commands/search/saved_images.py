"""From saved features back to the images that they were computed from."""

import os

import pyarrow as pa
import torch
from torch import Tensor

from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.cutting.names import file_of
from untaught.data_pipeline.decoding.formats import EXTENSIONS
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.sources.discovery import open_index
from untaught.data_pipeline.sources.shard_members import IN_A_SHARD


class SavedImages:
    """Finds each image by the path that `embed` wrote beside its features."""

    def __init__(self, features: Index, columns: dict[str, pa.Array]) -> None:
        self._features = features
        self._paths = columns.get("path")  # It is a column of its own only where an `id` names the vectors.
        self._shards: dict[str, tuple[Index, dict[str, int]]] = {}

    def paths(self, positions: Tensor) -> list[str]:
        """The paths of these items of the features."""
        if self._paths is None:
            return self._features.locations(positions)
        return self._paths.take(positions.numpy()).to_pylist()

    def image(self, position: int) -> Index | None:
        """An index of that one image, or None if it is no longer there."""
        (path,) = self.paths(torch.tensor([position]))
        in_a_shard = None if os.path.isfile(file_of(path)) else IN_A_SHARD.fullmatch(path)
        try:
            if in_a_shard:
                return self._member(*in_a_shard.groups())
            is_piece = path != file_of(path)
            return open_index(path) if is_piece or path.lower().endswith(EXTENSIONS) else None
        except UserError:  # Features outlive their images, and can still be searched.
            return None

    def _member(self, shard: str, name: str) -> Index | None:
        if shard not in self._shards:
            index = open_index(shard)
            self._shards[shard] = (index, {member: position for position, member in enumerate(index.names())})
        index, positions = self._shards[shard]
        return index.select(torch.tensor([positions[name]])) if name in positions else None

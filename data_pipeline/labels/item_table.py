"""The columns that describe a data set's items in a table of results."""

import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from untaught.data_pipeline.index.index import NO_LABEL, Index, spread_positions, valid_text
from untaught.data_pipeline.labels.columns import as_numbers_if_exact, read_columns
from untaught.data_pipeline.labels.piece_columns import PieceColumns
from untaught.data_pipeline.sources.discovery import Sources
from untaught.data_pipeline.sources.manifests import GROUP_COLUMNS
from untaught.data_pipeline.sources.tables.columns import find_column, plain

_ROWS_COMPARED = 256


class ItemTable:
    """Each image's path, its label, the other columns of its manifest, and for a piece its source and place."""

    def __init__(self, data: Sources, index: Index) -> None:
        self.index = index
        self._pieces = PieceColumns(index)
        self.columns: dict[str, pa.Array] = {}
        given = read_columns(data, index)
        names = pa.array([valid_text(name) for name in index.classes], pa.string())
        labels = names.take(pa.array(index.labels.numpy(), mask=index.labels.numpy() == NO_LABEL))
        label_column = find_column(list(given), ["label"])
        if label_column:  # It stays as it is. Images from a source without that column get their own labels.
            cells = given[label_column]
            given[label_column] = pc.if_else(pc.equal(cells, ""), pc.fill_null(labels, ""), cells)
        elif index.classes and not find_column(list(given), GROUP_COLUMNS):  # Groups are not repeated as labels.
            self.columns["label"] = labels
        sample = spread_positions(len(index), _ROWS_COMPARED)
        own = self._pieces.take(sample)
        for name, column in given.items():
            if name in own and _as_text(own[name]).equals(column.take(sample.numpy()).cast(pa.string())):
                continue  # The manifest is an earlier result.
            is_taken = plain(name) in ("path", "embedding") or name in own
            self.columns[f"original_{name}" if is_taken else name] = as_numbers_if_exact(column)

    @property
    def is_ascii(self) -> bool:
        """Whether the labels and the manifest's columns are plain ASCII."""
        texts = [column for column in self.columns.values() if pa.types.is_string(column.type)]
        are_ascii = (pc.all(pc.string_is_ascii(column), min_count=0).as_py() for column in texts)
        return "".join(self.columns).isascii() and all(are_ascii)

    def take(self, positions: Tensor) -> pa.Table:
        """The rows of these items."""
        paths = [valid_text(path) for path in self.index.locations(positions)]
        given = {name: column.take(positions.numpy()) for name, column in self.columns.items()}
        return pa.table({"path": paths} | self._pieces.take(positions) | given)


def _as_text(column: pa.Array) -> pa.Array:
    return pc.fill_null(column.cast(pa.string()), "")

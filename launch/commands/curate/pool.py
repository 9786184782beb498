"""What `curate` knows of each item. Features and sketches wait on the disk, since 10 million would not fit in memory.

A row is a readable item. Those of `--against` come first. Shapes: N rows.
"""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.core.curation.neighbours import project
from untaught.core.curation.sketches import SIDE, without_sketches
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.cutting.blanks import are_blank
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.sources.vectors import read_vectors
from untaught.data_pipeline.storage.cache import cache_folder
from untaught.data_pipeline.storage.files import naming_write_errors
from untaught.launch.inference.runner import Runner

_CONSTANT = 1e-3  # a standard deviation, where white is 255


class Pool(NamedTuple):
    """The rows of all the sets together."""

    positions: list[np.ndarray]  # for each set, its rows' positions in its index
    points: np.ndarray  # [N, 64] as `project` gives them
    sketches: np.ndarray | None  # [N, side, side], or None for feature vectors
    is_blank: np.ndarray  # [N]


class Rows:
    """From a pool's rows back to the items of its sets, of which the last is the data."""

    def __init__(self, sets: Sequence[Index], positions: Sequence[np.ndarray]) -> None:
        self._sets = sets
        self.positions = np.concatenate(positions)  # [N] each in its own set
        self.of_test = len(self.positions) - len(positions[-1])  # how many rows come before the data's

    def item(self, row: int) -> tuple[Index, int]:
        """The row's set, and its position in there."""
        return self._sets[0 if row < self.of_test else -1], int(self.positions[row])

    def location(self, row: int) -> str:
        """The item's path."""
        index, position = self.item(row)
        return index.locations(torch.tensor([position]))[0]


def pool_of_vectors(sets: Sequence[Index], seed: int) -> Pool:
    """Saved features are taken as they are."""
    starts = np.cumsum([0, *map(len, sets)]).tolist()

    def read(rows: Tensor) -> Tensor:
        parts = [
            read_vectors(index, rows[(rows >= start) & (rows < start + len(index))] - start)
            for index, start in zip(sets, starts, strict=False)
        ]
        if len({part.shape[1] for part in parts}) > 1:
            raise UserError("The features of --against have another width than the data's. Embed both alike.")
        return torch.cat(parts)

    positions = [np.arange(len(index)) for index in sets]
    return Pool(positions, project(read, starts[-1], seed), None, np.zeros(starts[-1], bool))


def pool_of_images(sets: Sequence[Index], runner: Runner, is_deep: bool, lifetime: ExitStack) -> Pool:
    """Runs the encoder. The files on the disk have no names, and go when `lifetime` closes."""
    folder = cache_folder("scratch")
    features_file = lifetime.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
    sketches_file = lifetime.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
    positions: list[list[Tensor]] = [[] for _ in sets]
    blanks = []
    for index, own_positions in zip(sets, positions, strict=True):
        for batch_positions, columns in runner.stream(index, sketches=True):
            features, sketches = without_sketches(columns)
            with naming_write_errors(folder):
                features_file.write(F.normalize(features).half().numpy().tobytes())
                sketches_file.write(sketches.pixels.tobytes())
            own_positions.append(batch_positions)
            means, deviations = sketches.levels[:, :2], sketches.levels[:, 2:]
            # With more than 8 bits, a faint signal may still be a good one.
            blanks.append(deviations[:, 0] < _CONSTANT if is_deep else are_blank(means, deviations))

    is_blank = np.concatenate(blanks)
    stored = _mapped(features_file, np.float16).reshape(len(is_blank), -1)
    points = project(lambda rows: torch.from_numpy(stored[rows.numpy()]).float(), len(stored), runner.settings.seed)
    pixels = _mapped(sketches_file, np.uint8).reshape(-1, SIDE, SIDE)
    return Pool([torch.cat(own).numpy() for own in positions], points, pixels, is_blank)


def _mapped(file: IO[bytes], dtype: type[np.generic]) -> np.ndarray:
    file.flush()
    return np.asarray(np.memmap(file, dtype, "r"))

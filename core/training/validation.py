"""What a run keeps about `--val`, so that its end can be compared with its start, image by image.

A position is an item's place in `val.parquet`. n is the number of items, and d the width of their features.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from untaught.core.assembly.config import RunConfig
from untaught.core.assembly.encoder import describe_encoder
from untaught.core.contract.method import Method
from untaught.core.contract.monitor import Observation
from untaught.core.formats.encoder_file import save_encoder
from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.index.files import load_index
from untaught.data_pipeline.storage.files import atomically, copy_file, local_copy, write_text


class ValFeatures(NamedTuple):
    """The features of the items that could be read, at one step."""

    step: int
    features: Tensor  # [n, d]
    positions: Tensor  # [n], rising

    def save(self, file: Path) -> None:
        """Writes the file whole or not at all."""
        tensors = {"step": torch.tensor(self.step), "features": self.features, "positions": self.positions}
        with atomically(file) as partial:
            save_file(tensors, partial)

    @staticmethod
    def load(file: Path) -> "ValFeatures":
        """Reads what `save` wrote."""
        with local_copy(file) as local:
            tensors = load_file(local)
        return ValFeatures(int(tensors["step"]), tensors["features"], tensors["positions"])


@dataclass(frozen=True)
class ValLabels:
    """The targets and groups that the items are scored by. They may change when a run resumes, but the items do not."""

    asked: dict[str, Any]  # the `label`, `group` and `task` that they were read with
    positions: list[int]  # [n], rising: the items that have a target
    targets: list[int] | list[float]  # [n]: class numbers, or values to regress
    groups: list[int] | None  # [n]
    since: int = 0  # The scores that were logged up to this step had other labels or groups.
    # These are fixed when the run begins. One that an earlier release began has the defaults, and keeps its last step.
    chooses: bool = False  # whether the run's encoder is chosen by these labels
    trained_start: bool = False  # whether the run starts from trained weights, which are worth blending with
    hashes: list[int] = field(default_factory=list)  # of each item's content, by its position

    def save(self, folder: RunFolder) -> None:
        """Replaces the run's labels atomically."""
        write_text(folder.val_labels, json.dumps(asdict(self)))

    @staticmethod
    def load(folder: RunFolder) -> "ValLabels":
        """The run's labels. An earlier release kept only the classes in `val.parquet`."""
        if folder.val_labels.exists():
            return ValLabels(**json.loads(folder.val_labels.read_bytes()))
        classes = load_index(folder.val_index.open("rb")).labels.tolist()
        return ValLabels(dict.fromkeys(("label", "group", "task")), list(range(len(classes))), classes, None)

    def observed_with(self, measured: ValFeatures) -> dict[str, Any]:
        """The fields of an `Observation` that describe the items which have both features and a target."""
        positions = torch.tensor(self.positions)
        has_features = torch.isin(positions, measured.positions)
        has_target = torch.isin(measured.positions, positions)
        targets = torch.tensor(self.targets, dtype=torch.float64 if isinstance(self.targets[0], float) else torch.int64)
        return {
            "val": (measured.features[has_target], targets[has_features]),
            "val_groups": None if self.groups is None else torch.tensor(self.groups)[has_features],
            "val_positions": positions[has_features],
        }

    def observe(self, measured: ValFeatures) -> Observation:
        """What a monitor sees of these features."""
        return Observation(measured.step, {}, **self.observed_with(measured))

    def observe_saved(self, file: Path) -> Observation | None:
        """What a monitor sees of the features in this file, if it exists."""
        return self.observe(ValFeatures.load(file)) if file.exists() else None


class StartingEncoder:
    """A copy of the encoder on the host, taken before any layout shards it.

    A checkpoint would do as well, but it would fix the settings of a run that has not yet managed one step.
    """

    def __init__(self, method: Method, config: RunConfig) -> None:
        self._description = describe_encoder(method, config)
        self._weights = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in method.encoder().state_dict().items()
        }

    def save(self, folder: RunFolder, step: int) -> None:
        """Writes it as the run's start, and frees the copy."""
        save_encoder(folder.start_encoder, self._weights, {**self._description, "step": step})
        self._weights = {}


def make_start_the_best(folder: RunFolder) -> None:
    """The start is the best encoder until another beats it."""
    with atomically(folder.best_encoder) as partial:
        copy_file(folder.start_encoder, partial)

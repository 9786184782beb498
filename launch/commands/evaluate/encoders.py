"""The encoders of one evaluation. They are scored on the same images, so that their scores can be subtracted."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from rich.console import Console
from torch import Tensor

from untaught.core.formats.encoder_file import find_encoder
from untaught.data_pipeline.index.index import Index
from untaught.launch.commands.evaluate.settings import Evaluation
from untaught.launch.guards.scored_sets import choosers_among
from untaught.launch.inference.runner import Runner

_LARGEST_QUICK_SIZE = 320  # A stock model's own size beyond this is worth a word.


class Embedded(NamedTuple):
    """The items that every encoder could read, and each encoder's features for them."""

    positions: Tensor  # [items], rising, in the index that was given
    features: list[Tensor]  # [items, width] for each encoder


def settings_of(runner: Runner) -> Evaluation:
    """The evaluation's settings, with this runner's encoder."""
    assert isinstance(runner.settings, Evaluation)
    return runner.settings


class Encoders:
    """One `Runner` for each encoder, in the order in which they were given."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        self.runners = list(runners)
        self.chosen_on_images = 0  # The most test images that any encoder's run has chosen it by, as its --val.

    @property
    def console(self) -> Console:
        """For notes and progress."""
        return self.runners[0].console

    @property
    def device(self) -> torch.device:
        """Where this process computes."""
        return self.runners[0].device

    @property
    def names(self) -> list[str]:
        """As the user gave them."""
        return [runner.settings.encoder for runner in self.runners]

    @property
    def bad_files(self) -> int:
        """How many images were left out because they cannot be read."""
        return sum(runner.bad_files for runner in self.runners)

    def note_test_set(self, test: Index) -> None:
        """Counts `chosen_on_images`, so that the result itself says when it is optimistic."""
        self.chosen_on_images = max(choosers_among(name, test) for name in self.names)

    def load(self) -> list[int | None]:
        """Loads them all, so that a mistyped name fails before any long work, and returns their image sizes.

        An encoder of feature vectors has no size.
        """
        return [None if runner.encoder.takes_vectors else runner.encoder.image_size for runner in self.runners]

    def announce_sizes(self) -> list[int | None]:
        """Like `load`, for a protocol that uses each encoder's own size. It says where `--image-size` would help."""
        sizes = self.load()
        if self.runners[0].settings.image_size:
            return sizes
        for name, size in zip(self.names, sizes, strict=True):
            if size and size > _LARGEST_QUICK_SIZE and find_encoder(name) is None:
                self.console.print(f"{name} takes images at {size} px, which is slow. --image-size 224 is quicker.")
        if len(set(sizes)) > 1 and all(sizes):
            listed = " and ".join(f"{size} px" for size in sizes)
            self.console.print(f"The encoders take images at {listed}. --image-size gives them all one size.")
        return sizes

    def embed(self, index: Index) -> Embedded:
        """Runs each encoder over the set once. An image that one of them cannot read is left out for all."""
        positions = torch.arange(len(index))
        features: list[Tensor] = []
        for runner in self.runners:
            readable, own = runner.features(index)
            if len(readable) < len(index):
                index = index.select(readable)
                positions = positions[readable]
                features = [earlier[readable] for earlier in features]
            features.append(own)
            if len(self.runners) > 1:
                runner.encoder.cpu()  # The next one needs the GPU's memory.
        return Embedded(positions, features)

"""Measures what monitors see of a model in training: features, embeddings and the entropies of its assignments."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor

from untaught.core.assembly.config import RunConfig
from untaught.core.assembly.encoder import preprocessing_of, view_of
from untaught.core.contract.method import Method
from untaught.core.contract.monitor import Entropies
from untaught.core.engine.loop import Loop
from untaught.core.training.monitor_budget import sample_size
from untaught.core.training.validation import ValFeatures
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.loading.batch import Batch
from untaught.data_pipeline.loading.loader import Loader

_MOST_EMBEDDINGS = 256
_FEWEST_ASSIGNED = 8  # Fewer images may share one prototype by chance.


class MonitorInputs:
    """Takes the measurements. Each is a collective that gives every worker the same result, on the host."""

    def __init__(self, loop: Loop, config: RunConfig) -> None:
        self._loop = loop
        self._config = config
        self._world = loop.world
        self.encoder = loop.method.encoder()
        # The sample is the run's first images, which even a remote store has at hand.
        self._sample_items = loop.first_items[: sample_size(loop)]
        self._sample_batches: list[Batch] = []

    def sample_features(self) -> Tensor:
        """The encoder's features [sample, width] of the same few training images every time."""
        if not self._sample_batches:
            self._sample_batches = list(self._load_share(self._loop.loader, self._sample_items))
        features, _ = self._encode(self._sample_batches, len(self._sample_items))
        return features

    def val_features(self, val_index: Index, asked: Tensor) -> ValFeatures:
        """The features of the validation images at these rising positions, as far as they can be read."""
        loader = replace(self._loop.loader, index=val_index, resident=None, report=lambda position, reason: None)
        features, loaded = self._encode(self._load_share(loader, asked), len(asked))
        readable = loaded == asked  # The loader substitutes another image for one that it cannot read.
        return ValFeatures(self._loop.clock.index, features[readable], asked[readable])

    def embeddings(self) -> Tensor | None:
        """Some of the embeddings [sample, dim] that the last loss saw, if the method names any."""
        own = self._own_embeddings()
        return None if own is None else self._world.gather(own).cpu()

    def entropies(self) -> Entropies | None:
        """The entropies of those embeddings' assignments to prototypes, if the method has `assignments`."""
        loop = self._loop
        own = self._own_embeddings()
        has_assignments = type(loop.method).assignments is not Method.assignments
        if own is None or not has_assignments or len(own) * self._world.size < _FEWEST_ASSIGNED:
            return None
        step = loop.engine.step(loop.clock)
        probabilities = loop.engine.sharding.call(lambda: loop.method.assignments(own, step))  # [examples, prototypes]
        mean_entropy = self._world.mean(torch.special.entr(probabilities).sum(1).mean())
        entropy_of_mean = torch.special.entr(self._world.mean(probabilities.mean(0))).sum()
        entropy_of_uniform = math.log(probabilities.shape[1])
        return Entropies(float(mean_entropy), float(entropy_of_mean), entropy_of_uniform)

    def _own_embeddings(self) -> Tensor | None:
        embeddings = self._loop.engine.passes.last_embeddings
        if embeddings is None:
            return None
        return embeddings[: math.ceil(_MOST_EMBEDDINGS / self._world.size)]

    def _load_share(self, loader: Loader, items: Tensor) -> Iterator[Batch]:
        """This worker's consecutive share of `items`. The last wraps round, so that all run as many collectives."""
        share_size = math.ceil(len(items) / self._world.size)
        places = torch.arange(share_size) + self._world.rank * share_size
        share = items[places % len(items)]
        view = view_of(preprocessing_of(self._config)).but(normalise=True)
        with closing(replace(loader, views=[view]).load_in_order(share, self._config.examples_per_worker)) as batches:
            yield from batches

    def _encode(self, batches: Iterable[Batch], count: int) -> tuple[Tensor, Tensor]:
        """The features [count, width] and index positions [count] of all workers' shares, without their padding."""
        own_features = []
        own_positions = []
        for batch in batches:
            own_features.append(self._loop.engine.infer(lambda given: self.encoder(given.views[0]), batch))
            own_positions.append(batch.index)
        features = self._world.gather(torch.cat(own_features))[:count].cpu()
        positions = self._world.gather(torch.cat(own_positions))[:count].cpu()
        return features, positions

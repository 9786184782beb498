"""What a method sees of the data."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from untaught.data_pipeline.base.devices import to_device
from untaught.data_pipeline.base.randomness import derive, normal, uniform


@dataclass(frozen=True)
class Batch:
    """One micro-batch of b examples, on the training device. `Method.embed` receives it.

    An example is usually one item of the data set. Where `Method.order` gives it k items, such as a pair or a list,
    every tensor but `seeds` has one more dimension: [b, k, ...] in the place of [b, ...].

    An image that cannot be read is substituted with a neighbour in the data set, so that a batch is always full.
    `views`, `index`, `labels` and `boxes` then all describe the substitute, which is harmless for a loss that looks
    at one image at a time. But a pair or a list that was chosen for the unreadable image says nothing about its
    substitute, so mask such examples out with `intact`:

        def embed(self, batch, step):
            return {"z": self.network(batch.views[0]), "intact": batch.intact.all(1)}  # [b, k, d] and [b]

        def loss(self, out, step):
            losses = pair_losses(out["z"])  # [b]
            return Loss((losses * out["intact"]).mean())
    """

    views: list[Tensor]
    """One float tensor [b, channels, size, size] for each draw of each view, in the order of `Method.views`.

    A view with a grid is [b, grid², channels, side, side]. Precomputed feature vectors are [b, width].
    """
    index: Tensor
    """[b] int64: each item's position in the data set."""
    labels: Tensor
    """[b] int64: each item's class number, or -1 where it has none."""
    boxes: Tensor
    """[b, len(views), 4]: the top, left, height and width of each crop, as shares of its image, before any flip."""
    seeds: Tensor
    """[b] int64: unique to each example's position in the run. `uniform` and `normal` draw from these."""
    asked: Tensor | None = None
    """[b] int64: `index` as it was before any substitution. None means that there was none."""
    frozen: dict[str, Tensor] = field(default_factory=dict)
    """What `Method.frozen` gave for these views, if they are fixed views. Otherwise it is empty."""
    _host_seeds: Tensor | None = None

    def __len__(self) -> int:
        return len(self.seeds)

    @property
    def intact(self) -> Tensor:
        """[b] bool: False where an unreadable image was substituted. Use it to mask pair and list losses."""
        asked = self.index if self.asked is None else self.asked
        return self.index == asked

    def uniform(self, key: str, *shape: int, host: bool = False) -> Tensor:
        """[b, *shape] random numbers in [0, 1), each example's from its own seed.

        One `key` gives the same numbers on any layout and when a micro-batch is replayed, which `torch.rand` would
        not. With `host` they stay on the CPU, where they can decide shapes without waiting for a GPU.
        """
        return uniform(derive(self._seeds(host), key), *shape)

    def normal(self, key: str, *shape: int) -> Tensor:
        """[b, *shape] standard normal numbers, drawn as `uniform` draws its own."""
        return normal(derive(self.seeds, key), *shape)

    def to(self, device: torch.device) -> "Batch":
        """A copy on `device`, made without waiting for it. The seeds also stay available on the host."""
        return Batch(
            views=[to_device(view, device) for view in self.views],
            index=to_device(self.index, device),
            labels=to_device(self.labels, device),
            boxes=to_device(self.boxes, device),
            seeds=to_device(self.seeds, device),
            asked=None if self.asked is None else to_device(self.asked, device),
            frozen={name: to_device(x, device) for name, x in self.frozen.items()},
            _host_seeds=self._seeds(host=True),
        )

    def _seeds(self, host: bool) -> Tensor:
        if host and self._host_seeds is not None:
            return self._host_seeds
        return self.seeds

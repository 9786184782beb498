"""Triplet losses: an anchor lies nearer to its positive than to a negative, by a margin.

Items that belong together follow each other in the order, so a batch has P groups of K. Mining spans the global batch.
"""

from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from untaught.core import (
    Backbones,
    Batch,
    Data,
    Embedder,
    Kinship,
    Loss,
    Method,
    Optimizer,
    Recipe,
    Settings,
    Step,
    View,
    mined_triplets,
)


class Triplet(Method):
    """FaceNet (Schroff et al., 2015): every positive pair against negatives that are mined in the batch."""

    class Config(Settings):
        margin: float = Field(0.2, gt=0, le=4)  # on squared distances
        mining: Literal["random", "hard", "hardest", "semi-hard", "nearest-semi-hard", "all"] = "semi-hard"
        group: int = Field(40, ge=2)  # K: the items of one label in a row, or as many as the usual label has
        dim: PositiveInt = 128

    family = "metric learning"
    needs_labels = learns_from_relations = True
    collapse_advice = (
        "The hardest negatives pull everything to one point: use method.mining=semi-hard, or a lower optimizer.lr."
    )
    recipe = Recipe(
        epochs=100,
        batch_size=1800,
        optimizer=Optimizer(name="adagrad", lr=0.05, lr_scaling="none", warmup_epochs=1),
        small={
            "backbone": "resnet18",
            "batch_size": 128,
            "optimizer": {"name": "adamw", "lr": 2e-3, "warmup_epochs": 5},
            "method": {"group": 8},
            "views": {"crop": (0.75, 1)},
        },
        vectors={"batch_size": 512, "method": {"group": 4}, "optimizer": {"name": "adamw", "lr": 1e-3}},
    )
    views = (View(crop=(0.35, 1)),)

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.network, self.kinship = Embedder(backbone, config.dim), Kinship(data)

    def order(self, epoch: int) -> Tensor:
        return self.kinship.groups(epoch, self.config.group).flatten()

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        return {
            "z": self.network(batch.views[0]),
            "i": batch.index,
            "draws": batch.uniform("negative"),
        }

    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        """Equation 3, as a mean over the triplets that are not yet satisfied; 0 if there is none."""
        own, everyone = out["i"], step.gather(out["i"])

        def related(rows: slice) -> tuple[Tensor, Tensor]:
            known = self.kinship.related(own[rows, None], everyone)
            return known & (own[rows, None] != everyone), known

        z, c = out["z"], self.config
        sums = mined_triplets(z, step.gather(z), related, c.margin, c.mining, out["draws"])
        total, active, possible = map(step.sum, sums)
        metrics = {"active_triplets": active, "active_share": active / possible.clamp(min=1)}
        return Loss(total / active.clamp(min=1).to(total.dtype), metrics)

    def encoder(self) -> nn.Module:
        return self.network


class CDML(Triplet):
    """CDML (Lee et al., 2018): a graph's edges are the positives, for a small network on frozen features."""

    class Config(Triplet.Config):
        mining: Literal["random", "hard", "hardest", "semi-hard", "nearest-semi-hard", "all"] = "nearest-semi-hard"
        dim: PositiveInt = 256

    recipe = Triplet.recipe.but(
        {"batch_size": 512, "optimizer": {"name": "adamw", "lr": 1e-3}, "vectors": {"batch_size": 1536}}
    )

    def order(self, epoch: int) -> Tensor:
        """Anchor, positive, and a negative that mining may then replace by a better one."""
        pairs = self.kinship.groups(epoch, 2)
        candidates = self.candidates(pairs[:, 0], self.data.rng("negatives", epoch))
        return torch.cat([pairs, self.kinship.strangers(pairs[:, 0], candidates)[:, None]], 1).flatten()

    def candidates(self, anchors: Tensor, rng: torch.Generator) -> Tensor:
        return torch.randint(self.data.size, (len(anchors), 4), generator=rng)


class GCML(CDML):
    """GCML (Lee et al., 2020): CDML, with negatives from the graph's clusters next to the anchor's own."""

    class Config(CDML.Config):
        level: int = Field(1, ge=1, le=10)  # of the sibling clusters; lower is harder

    recipe = CDML.recipe.but({"vectors": {"batch_size": 768}})

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self._levels: list[Tensor] = []

    def candidates(self, anchors: Tensor, rng: torch.Generator) -> Tensor:
        """Items under the anchor's parent but outside its own cluster; random ones where it has no sibling."""
        self._levels = self._levels or self.kinship.hierarchy(self.config.level + 1)[-2:]
        clusters, parents = self._levels
        keys, members = (parents * self.data.size + clusters).sort(stable=True)
        family, own = parents[anchors] * self.data.size, parents[anchors] * self.data.size + clusters[anchors]
        start, end, own_start, own_end = (
            torch.searchsorted(keys, x)[:, None] for x in (family, family + self.data.size, own, own + 1)
        )
        places = (
            start
            + (
                torch.rand(len(anchors), 4, generator=rng).double() * (siblings := end - start - (own_end - own_start))
            ).long()
        )
        places = torch.where(places >= own_start, places + own_end - own_start, places).clamp(max=self.data.size - 1)
        fallback = super().candidates(anchors, rng)
        return torch.cat([torch.where(siblings > 0, members[places], fallback), fallback], 1)

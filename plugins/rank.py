"""Learning to rank: a query's items are scored by their cosine to it, and the scores should follow their relevance.

s are the scores and y the grades, [b, L], of which `real` marks those that are not padding.
"""

import math
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from untaught.core import (
    Backbones,
    Batch,
    Data,
    Embedder,
    Kinship,
    Method,
    Optimizer,
    Recipe,
    Settings,
    Step,
    UserError,
    View,
)


def pointwise(s: Tensor, y: Tensor, real: Tensor) -> Tensor:
    return (F.binary_cross_entropy_with_logits(s, y, reduction="none") * real).sum(1)


def pairwise(s: Tensor, y: Tensor, real: Tensor, penalty: Any) -> Tensor:
    ordered = (y[:, :, None] > y[:, None]) & real[:, :, None] & real[:, None]
    return (penalty(s[:, :, None] - s[:, None]) * ordered).sum((1, 2))


def listnet(s: Tensor, y: Tensor, real: Tensor) -> Tensor:
    return -(y * real * s.masked_fill(~real, -1e9).log_softmax(1)).sum(1)


def listmle(s: Tensor, y: Tensor, real: Tensor) -> Tensor:
    """Lists come shuffled, so a stable sort breaks ties at random."""
    order = y.masked_fill(~real, -1).argsort(dim=1, descending=True, stable=True)
    s, real = s.masked_fill(~real, -1e4).gather(1, order), real.gather(1, order)
    return ((s.flip(1).logcumsumexp(1).flip(1) - s) * real).sum(1)


def approx_ndcg(s: Tensor, y: Tensor, real: Tensor) -> Tensor:
    ranks = 0.5 + ((s[:, None] - s[:, :, None]).sigmoid() * real[:, None]).sum(2)  # the item itself adds the other half
    top = (y * real).amax(1, keepdim=True)  # scaling by it changes no ratio, and nothing overflows
    gains, places = ((y * real - top).exp2() - (-top).exp2()), torch.arange(2, y.shape[1] + 2, device=y.device)
    ideal = (gains.sort(1, descending=True).values / places.log2()).sum(1)
    return -(gains / (1 + ranks).log2()).sum(1) / ideal.clamp(min=1e-12)


LIST_LOSSES: dict[str, Any] = {
    "hinge": partial(pairwise, penalty=lambda gap: F.relu(1 - gap)),
    "ranknet": partial(pairwise, penalty=lambda gap: F.softplus(-gap)),
    "listnet": listnet,
    "listmle": listmle,
    "approx-ndcg": approx_ndcg,
}


class Rank(Method):
    class Config(Settings):
        objective: Literal["squared", "sigmoid", "ordinal", "hinge", "ranknet", "listnet", "listmle", "approx-ndcg"] = (
            "listnet"
        )
        items: PositiveInt = 8  # of a query's list in one example, or as many as the longest list has
        unlisted: NonNegativeInt = 2  # random items that join each example with grade 0
        temperature: PositiveFloat = 0.1
        dim: PositiveInt = 128

    family = "metric learning"
    separable = learns_from_relations = True
    recipe = Recipe(
        epochs=100,
        optimizer=Optimizer(name="adamw", lr=1e-3, lr_scaling="none", weight_decay=1e-4, warmup_epochs=2),
        small={"backbone": "resnet18", "optimizer": {"lr": 3e-3}, "views": {"crop": (0.6, 1)}},
    )
    views = (View(crop=(0.35, 1)),)

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.network, self.kinship = Embedder(backbone, config.dim), Kinship(data)
        self.top = max(float(data.relations.strengths.max()), 1e-9) if data.relations else 1.0
        if config.objective in ("sigmoid", "ordinal"):  # where the score passes from each grade to the next
            steps = min(math.ceil(self.top), 100) if config.objective == "ordinal" else 1
            self.thresholds = nn.Parameter((torch.arange(steps) + 0.5) / steps)

    def order(self, epoch: int) -> Tensor:
        """The query, a stretch of its shuffled list, and unlisted items. The query itself pads a short stretch."""
        if (relations := self.data.relations) is None:
            raise UserError("rank needs --rankings: a table of query, item and relevance.")
        rng, (queries, sizes) = self.data.rng("lists", epoch), relations.first.unique_consecutive(return_counts=True)
        shuffled, length = torch.randperm(len(relations.keys), generator=rng), min(self.config.items, int(sizes.max()))
        items, counts = relations.second[shuffled[relations.first[shuffled].argsort(stable=True)]], -(-sizes // length)
        owner = torch.repeat_interleave(counts)
        places = (torch.arange(len(owner)) - (counts.cumsum(0) - counts)[owner])[:, None] * length + torch.arange(
            length
        )
        listed = items[((sizes.cumsum(0) - sizes)[owner, None] + places).clamp(max=len(items) - 1)]
        query, unlisted = (
            queries[owner, None],
            torch.randint(self.data.size, (len(owner), self.config.unlisted), generator=rng),
        )
        examples = torch.cat([query, torch.where(places < sizes[owner, None], listed, query), unlisted], 1)
        return examples[torch.randperm(len(examples), generator=rng)]

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        return {"z": self.network(batch.views[0]), "i": batch.index, "intact": batch.intact}

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor:
        z, (query, items), c = out["z"], out["i"].tensor_split([1], 1), self.config
        cosines, grades = (z[:, :1] * z[:, 1:]).sum(-1), self.kinship.grades(query, items)
        # An unlisted item is no negative if it lists the query in turn.
        real = ((grades >= 0) | ~self.kinship.related(query, items)) & out["intact"][:, :1] & out["intact"][:, 1:]
        y = grades.clamp(min=0)
        if c.objective == "squared":
            return ((cosines - y / self.top).square() * real).sum(1).mean()
        if c.objective in LIST_LOSSES:
            return LIST_LOSSES[c.objective](cosines / c.temperature, y, real).mean()
        targets = (
            [y / self.top]
            if c.objective == "sigmoid"
            else [(y > grade).float() for grade in range(len(self.thresholds))]
        )
        pairs = zip(self.thresholds, targets, strict=True)
        return (
            torch.stack([pointwise((cosines - cut) / c.temperature, target, real) for cut, target in pairs])
            .sum(0)
            .mean()
        )

    def encoder(self) -> nn.Module:
        return self.network

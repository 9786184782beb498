"""Classifiers for very many classes, which score an item's own class and a few sampled ones, never all."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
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
    to_device,
)


class SampledSoftmax(Method):
    """Sampled softmax (Jean et al., 2015): a softmax over the true class and some draws, corrected by log Q."""

    class Config(Settings):
        samples: PositiveInt = 4096  # for each step; at most as many as there are classes
        power: float = Field(0.75, ge=0, le=1)  # classes are drawn by their frequency to this power
        temperature: PositiveFloat = 0.05
        level: int = Field(1, ge=1, le=10)  # with --pairs, the graph's clusters at this level are the classes
        dim: PositiveInt = 128

    family = "metric learning"
    separable = needs_labels = learns_from_relations = True
    recipe = Recipe(
        epochs=100,
        optimizer=Optimizer(name="adamw", lr=1e-3, lr_scaling="sqrt", weight_decay=1e-4, warmup_epochs=2),
        small={
            "backbone": "resnet18",
            "optimizer": {"lr": 5e-3},
            "method": {"temperature": 0.1},
            "views": {"crop": (0.6, 1)},
        },
    )
    views = (View(crop=(0.35, 1)),)

    labels: Tensor
    kindred: Tensor
    chances: Tensor
    totals: Tensor

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.network, self.kinship = Embedder(backbone, config.dim), Kinship(data)
        with torch.device("cpu"):
            labels = data.labels if data.relations is None else self.kinship.hierarchy(config.level)[-1]
            self._known = (labels >= 0).nonzero()[:, 0]
            weights = labels[self._known].bincount(minlength=1).double() ** config.power
            # Item · classes + class, for each class that holds a neighbour of the item.
            first, second = (self._known[:0],) * 2 if data.relations is None else self.kinship.edges()[:2]
            kindred = (first * len(weights) + labels[second]).unique()
        self.classes = nn.Embedding(len(weights), config.dim)
        nn.init.normal_(self.classes.weight, std=0.01)
        for name, x in (
            ("labels", labels),
            ("kindred", kindred),
            ("chances", weights / weights.sum()),
            ("totals", weights.cumsum(0) / weights.sum()),
        ):
            self.register_buffer(name, x.to(torch.get_default_device()), persistent=False)

    def order(self, epoch: int) -> Tensor:
        if self.classes.num_embeddings < 2:
            raise UserError(
                "This method needs at least two classes: folders, a label column, or a graph that "
                "has two clusters at method.level."
            )
        rows = self.data.shuffled(epoch)
        return rows[torch.isin(rows, self._known)] if len(self._known) < len(rows) else rows

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        return {"z": self.network(batch.views[0]), "labels": self.labels[batch.index], "i": batch.index}

    def logits(self, out: dict[str, Tensor], step: Step) -> tuple[Tensor, Tensor]:
        """Scores less log Q: of the true classes [b], and of the draws [b, samples], with -inf for a kindred one."""
        z, true, count = (
            out["z"] / self.config.temperature,
            out["labels"].clamp(min=0),
            min(self.config.samples, len(self.totals)),
        )
        marks = to_device(torch.rand(count, generator=step.rng, dtype=torch.float64), z.device)
        drawn = torch.searchsorted(self.totals, marks).clamp(max=len(self.totals) - 1)
        wanted = torch.cat([true, drawn])
        own, others = F.normalize(self.classes(wanted)).split([len(z), count])
        own_log_q, log_q = (count * self.chances[wanted]).log().to(z.dtype).split([len(z), count])
        barred = true[:, None] == drawn
        if self.data.relations is not None:
            asked = out["i"][:, None] * len(self.totals) + drawn
            barred |= self.kindred[torch.searchsorted(self.kindred, asked).clamp(max=len(self.kindred) - 1)] == asked
        return (z * own).sum(1) - own_log_q, torch.addmm(-log_q, z, others.T).masked_fill(barred, -torch.inf)

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor:
        true, drawn = self.logits(out, step)
        return ((torch.cat([true[:, None], drawn], 1).logsumexp(1) - true) * (out["labels"] >= 0)).mean()

    def encoder(self) -> nn.Module:
        return self.network


class NCE(SampledSoftmax):
    """NCE (Gutmann and Hyvärinen, 2010): tells an item's true class from sampled noise classes, one at a time."""

    class Config(SampledSoftmax.Config):
        temperature: PositiveFloat = 0.2  # scores are not normalised, so sharper ones start far off

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.log_partition = nn.Parameter(torch.tensor([math.log(self.classes.num_embeddings)]))

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor:
        true, drawn = (x - self.log_partition for x in self.logits(out, step))
        return ((F.softplus(-true) + F.softplus(drawn).sum(1)) * (out["labels"] >= 0)).mean()

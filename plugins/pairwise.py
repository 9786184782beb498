"""The contrastive loss (Hadsell et al., 2006): similar pairs close in, and dissimilar ones keep a margin apart."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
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
)


class Pairwise(Method):
    class Config(Settings):
        margin: PositiveFloat = 1.0
        dim: PositiveInt = 128

    family = "metric learning"
    separable = needs_labels = learns_from_relations = True
    collapse_advice = "Raise method.margin, or lower optimizer.lr."
    recipe = Recipe(
        epochs=100,
        optimizer=Optimizer(name="adamw", lr=1e-3, lr_scaling="sqrt", weight_decay=1e-4, warmup_epochs=2),
        small={"backbone": "resnet18", "batch_size": 128, "optimizer": {"lr": 3e-3}, "views": {"crop": (0.6, 1)}},
    )
    views = (View(crop=(0.35, 1)),)

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.network, self.kinship = Embedder(backbone, config.dim), Kinship(data)

    def order(self, epoch: int) -> Tensor:
        """The similar pairs and the listed dissimilar ones, with random strangers until those are as many."""
        similar, rng, listed = self.kinship.groups(epoch, 2), self.data.rng("dissimilar", epoch), self.data.relations
        dissimilar = similar[:0]
        if listed is not None:
            unlike = (listed.strengths == 0) & ((listed.first < listed.second) | (not listed.mutual))
            dissimilar = torch.stack([listed.first[unlike], listed.second[unlike]], 1)
        anchors = similar[len(dissimilar) :, 0]
        others = self.kinship.strangers(anchors, torch.randint(self.data.size, (len(anchors), 8), generator=rng))
        pairs = torch.cat([similar, dissimilar, torch.stack([anchors, others], 1)])
        return pairs[torch.randperm(len(pairs), generator=rng)]

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        return {"z": self.network(batch.views[0]), "i": batch.index, "intact": batch.intact.all(1)}

    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        """Equation 4. The hinge is on the distance, not on its square."""
        d, similar = (out["z"][:, 0] - out["z"][:, 1]).square().sum(1), self.kinship.related(*out["i"].unbind(1))
        apart = F.relu(self.config.margin - d.clamp(min=1e-12).sqrt())
        value = (torch.where(similar, d, apart.square()) * out["intact"]).mean() / 2
        return Loss(value, {"similar_share": similar.float().mean()})

    def encoder(self) -> nn.Module:
        return self.network

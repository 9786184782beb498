"""DeepCluster (Caron et al., 2018): k-means labels the images before each epoch, and the network learns the labels."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from untaught.core import (
    Backbone,
    Backbones,
    Batch,
    Clock,
    Data,
    Loss,
    Method,
    Optimizer,
    Recipe,
    Rule,
    Scan,
    Settings,
    Step,
    View,
    k_means,
    normalised_mutual_information,
    pca_whitening,
    sobel,
)

_PCA_SAMPLE = 2**16  # images


class OnEdges(nn.Module):
    """A backbone behind a Sobel filter, which takes away colour as a shortcut."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, x: Tensor) -> Tensor:
        return self.backbone(sobel(x).contiguous(memory_format=torch.channels_last))


class DeepCluster(Method):
    class Config(Settings):
        clusters: int = Field(10_000, ge=2)  # at most one for every 8 images
        sobel: bool = True
        pca_dim: PositiveInt = 256
        iterations: PositiveInt = 20
        fewest_steps: PositiveInt = 10  # between clusterings, or on tiny data the new head would never learn

    family = "clustering"
    separable = True
    recipe = Recipe(
        epochs=500,
        optimizer=Optimizer(
            name="sgd", lr=0.05, weight_decay=1e-5, decay_vectors=True, warmup_epochs=0, schedule="constant"
        ),
        small={
            "backbone": "resnet18",
            "batch_size": 128,
            "optimizer": {"lr": 0.3},
            "method": {"clusters": 300, "pca_dim": 64},
            "views": {"crop": (0.3, 1)},
        },
    )
    views = (View(),)

    labels: Tensor
    stability: Tensor

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        plain = backbone(channels=2 if config.sobel else None)
        self.network = OnEdges(plain) if config.sobel else plain
        self.clusters = min(config.clusters, max(data.size // 8, 2))
        self.head = SmallLinear(plain.width, self.clusters)
        self.register_buffer("labels", torch.zeros(data.size, dtype=torch.long))
        self.register_buffer("stability", torch.tensor(0.0))

    def refresh_due(self, clock: Clock) -> bool:
        epochs = math.ceil(self.config.fewest_steps * clock.batch_size / clock.epoch_size)
        return clock.opens_epoch and -(-clock.index * clock.batch_size // clock.epoch_size) % epochs == 0

    def refresh(self, step: Step, scan: Scan) -> None:
        centre = View(crop=None, centre=0.875, flip=0)
        rows, x = scan(lambda batch: self.network(batch.views[0]), centre, limit=_PCA_SAMPLE)
        mean, matrix = pca_whitening(x, min(self.config.pca_dim, self.data.size // 4 + 1), step)

        def project(features: Tensor) -> Tensor:
            return F.normalize((features - mean) @ matrix)

        x = project(x)
        if self.data.size > _PCA_SAMPLE:  # only narrow features are ever kept for the whole data set
            rows, x = scan(lambda batch: self.network(batch.views[0]), centre, then=project)
        labels = scan.everyone(rows, k_means(rows, x, self.clusters, step, self.config.iterations))
        self.stability.copy_(normalised_mutual_information(self.labels, labels))
        self.labels.copy_(labels)
        step.reset(self.head)

    def order(self, epoch: int) -> Tensor:
        """Every cluster in equal measure, repeating an image only when its cluster has run out."""
        labels, rng = self.labels.cpu(), self.data.rng(epoch)
        shuffled = torch.randperm(len(labels), generator=rng)
        members, sizes = shuffled[labels[shuffled].argsort(stable=True)], labels.unique(return_counts=True)[1]
        draws = torch.arange(len(labels) // len(sizes) + 1)
        picks = members[(sizes.cumsum(0) - sizes)[:, None] + draws % sizes[:, None]].flatten()
        return picks[torch.randperm(len(picks), generator=rng)[: len(labels)]]

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        return {"logits": self.head(self.network(batch.views[0])), "labels": self.labels[batch.index]}

    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        return Loss(F.cross_entropy(out["logits"], out["labels"]), metrics={"nmi": self.stability})

    def rules(self) -> list[Rule]:
        return [Rule(self.head, momentum=False)]

    def encoder(self) -> nn.Module:
        return self.network


class SmallLinear(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.01)
        nn.init.zeros_(self.bias)

"""SeLa (Asano et al., 2020): learns labels of its own making, which optimal transport keeps equally frequent."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from untaught.core import (
    Backbones,
    Batch,
    Clock,
    Data,
    Method,
    Optimizer,
    Recipe,
    Scan,
    Settings,
    Step,
    View,
    most_similar,
    sinkhorn,
)

_SAMPLE = 2**18  # images that the transport is solved on; its solution then labels all


class SeLa(Method):
    class Config(Settings):
        clusters: int = Field(3000, ge=2)  # at most one for every 8 images
        heads: PositiveInt = 10
        relabellings: int = Field(100, ge=2)  # and at most two for each epoch
        sharpness: PositiveFloat = 25  # λ

    family = "clustering"
    separable = True
    recipe = Recipe(
        epochs=400,
        optimizer=Optimizer(
            name="sgd",
            lr=0.08,
            weight_decay=1e-5,
            decay_vectors=True,
            warmup_epochs=0,
            schedule="steps",
            drops=(0.375, 0.75, 0.875),
        ),
        small={
            "backbone": "resnet18",
            "batch_size": 128,
            "optimizer": {"lr": 0.3, "schedule": "cosine"},
            "method": {"clusters": 32, "heads": 8, "sharpness": 10},
            "views": {"crop": (0.3, 1), "hue": 0.1},
        },
    )
    views = (View(jitter=1, hue=0.4, greyscale=0.2),)

    labels: Tensor

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone, self.clusters = backbone(), min(config.clusters, max(data.size // 8, 2))
        self.heads = nn.Linear(self.backbone.width, config.heads * self.clusters)
        labels = [torch.randperm(data.size, dtype=torch.int32) % self.clusters for _ in range(config.heads)]
        self.register_buffer("labels", torch.stack(labels, 1))

    def refresh_due(self, clock: Clock) -> bool:
        """Often at first, at the shares (j / count)² of the run."""
        count = min(self.config.relabellings - 1, math.ceil(2 * clock.total * clock.batch_size / clock.epoch_size))
        return any(clock.index == j * j * clock.total // count**2 for j in range(count))

    def refresh(self, step: Step, scan: Scan) -> None:
        # The classifiers' own biases only scale whole clusters, which the transport undoes.
        keys = self.config.sharpness * step.read(self.heads.weight).unflatten(0, (-1, self.clusters))
        rows, x = scan(lambda batch: self.backbone(batch.views[0]), limit=_SAMPLE)
        biases = [sinkhorn(x, own, step, 200, bias=own.new_zeros(self.clusters), tolerance=0.05) for own in keys]

        def label(features: Tensor) -> Tensor:
            return torch.stack([most_similar(features, *head) for head in zip(keys, biases, strict=True)], 1).int()

        x = label(x)
        if self.data.size > _SAMPLE:
            rows, x = scan(lambda batch: self.backbone(batch.views[0]), then=label)
        self.labels.copy_(scan.everyone(rows, x))

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        return {"logits": self.heads(self.backbone(batch.views[0])), "labels": self.labels[batch.index].long()}

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor:
        return F.cross_entropy(out["logits"].reshape(-1, self.clusters), out["labels"].flatten())

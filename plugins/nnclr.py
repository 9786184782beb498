"""NNCLR (Dwibedi et al., 2021): a view's nearest neighbour among earlier images stands in for it as the positive."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from untaught.core import (
    ASYMMETRIC,
    Backbones,
    Batch,
    Data,
    Loss,
    Method,
    Optimizer,
    Queue,
    Recipe,
    Settings,
    Step,
    info_nce,
    mlp,
    most_similar,
)


class NNCLR(Method):
    class Config(Settings):
        temperature: PositiveFloat = 0.1
        queue: PositiveInt = 98304  # at most the size of the data set
        hidden: PositiveInt = 2048
        predictor_hidden: PositiveInt = 4096
        dim: PositiveInt = 256

    family = "contrastive"
    recipe = Recipe(
        epochs=1000,
        optimizer=Optimizer(name="lars", lr=0.3, weight_decay=1e-6),
        small={
            "backbone": "resnet18",
            "recipe_epochs": 200,
            "optimizer": {"lr": 3.0},
            "method": {"temperature": 0.2, "queue": 4096, "hidden": 512, "predictor_hidden": 512, "dim": 128},
            "views": {"crop": (0.25, 1), "blur": 0},
        },
    )
    views = ASYMMETRIC

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone = backbone()
        self.projector = mlp(self.backbone.width, config.hidden, config.hidden, config.dim, last_norm="affine")
        self.predictor = mlp(config.dim, config.predictor_hidden, config.dim)
        self.queue = Queue(min(config.queue, data.size), config.dim)

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        z = [self.projector(h) for h in self.backbone.each(batch.views)]
        return {"z": torch.stack(z, 1), "p": torch.stack([self.predictor(view) for view in z], 1)}

    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        z, p = F.normalize(out["z"].detach(), dim=-1), step.gather(F.normalize(out["p"], dim=-1))
        nn1, nn2 = self.queue.rows[most_similar(z.flatten(0, 1), self.queue.rows)].view_as(z).unbind(1)
        tau = self.config.temperature
        value = (info_nce(nn1, p[:, 1], step.rows, tau) + info_nce(nn2, p[:, 0], step.rows, tau)) / 2
        return Loss(value, rows={"z": z[:, 0]})

    def update(self, stats: dict[str, Tensor], step: Step) -> None:
        self.queue.push(stats["z"])

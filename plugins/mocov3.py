"""MoCo v3 (Chen et al., 2021): a prediction picks out its key among the batch's, with no queue."""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from untaught.core import (
    ASYMMETRIC,
    Backbones,
    Batch,
    Data,
    Method,
    Optimizer,
    Recipe,
    Settings,
    Step,
    Teacher,
    info_nce,
    mlp,
)


class MoCoV3(Method):
    class Config(Settings):
        temperature: PositiveFloat = 1.0
        momentum: float = Field(0.99, ge=0, le=1)  # rises to 1
        hidden: PositiveInt = 4096
        dim: PositiveInt = 256

    family = "contrastive"
    embedding = "k"
    recipe = Recipe(
        epochs=300,
        optimizer=Optimizer(name="lars", lr=0.3, weight_decay=1e-6),
        small={
            "backbone": "resnet18",
            "optimizer": {"lr": 3.0},
            "method": {"temperature": 0.2, "hidden": 512, "momentum": 0.95},
            "views": {"blur": 0},
        },
        vit={
            "optimizer": {
                "name": "adamw",
                "lr": 1.5e-4,
                "weight_decay": 0.1,
                "decay_vectors": True,
                "warmup_epochs": 40,
            },
            "method": {"temperature": 0.2},
        },
    )

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone = backbone()
        vit = self.backbone.is_vit
        if vit:
            self.backbone.fix_positions()
            self.backbone.model.patch_embed.requires_grad_(False)  # training it makes the run unstable
        self.projector = mlp(self.backbone.width, *[config.hidden] * (1 + vit), config.dim, last_norm="plain")
        self.predictor = mlp(config.dim, config.hidden, config.dim, last_bias=False, last_norm="plain" if vit else None)
        self.teacher = Teacher(nn.Sequential(self.backbone, self.projector), config.momentum, final_momentum=1.0)
        self.views = [view.but(crop=(0.08 if vit else 0.2, 1)) for view in ASYMMETRIC]

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        return {
            "q": torch.stack([self.predictor(self.projector(h)) for h in self.backbone.each(batch.views)], 1),
            "k": torch.stack([self.teacher(x) for x in batch.views], 1),
        }

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor:
        """Algorithm 1."""
        q, k = F.normalize(out["q"], dim=-1), step.gather(F.normalize(out["k"], dim=-1).detach())
        tau = self.config.temperature
        return 2 * tau * (info_nce(q[:, 0], k[:, 1], step.rows, tau) + info_nce(q[:, 1], k[:, 0], step.rows, tau))

"""BYOL. b is the number of examples, and d the projection's width."""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from untaught.core import (
    ASYMMETRIC,
    FAST_MUON,
    Backbones,
    Batch,
    Data,
    Method,
    Optimizer,
    Recipe,
    Settings,
    Step,
    Teacher,
    mlp,
)


class BYOL(Method):
    """BYOL (Grill et al., 2020): a student predicts what its own moving average makes of the other view.

    With the student's predictions p and the teacher's projections z:

        loss = (2 - 2·cos(p1, z2)) + (2 - 2·cos(p2, z1))
    """

    class Config(Settings):
        """The defaults are those of the reference's 300-epoch run."""

        momentum: float = Field(0.99, ge=0, le=1)  # the teacher's, which rises to 1
        hidden: PositiveInt = 4096
        dim: PositiveInt = 256

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone = backbone()
        self.projector = mlp(self.backbone.width, config.hidden, config.dim, last_bias=False)
        self.predictor = mlp(config.dim, config.hidden, config.dim, last_bias=False)
        self.teacher = Teacher(nn.Sequential(self.backbone, self.projector), config.momentum, final_momentum=1.0)

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """Both views through the student and through the teacher, [b, 2, d] each."""
        p = [self.predictor(self.projector(h)) for h in self.backbone.each(batch.views)]
        z = [self.teacher(x) for x in batch.views]  # a teacher gives no gradient
        return {"p": torch.stack(p, 1), "z": torch.stack(z, 1)}

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor:
        """Equation 2, summed over both directions."""
        p1, p2 = out["p"].unbind(1)
        z1, z2 = out["z"].unbind(1)
        return (4 - 2 * F.cosine_similarity(p1, z2) - 2 * F.cosine_similarity(p2, z1)).mean()

    family = "teacher and student"
    separable = True
    collapse_advice = "The teacher may follow too closely: raise method.momentum, or lower --lr."
    views = ASYMMETRIC
    recipe = Recipe(
        epochs=300,
        optimizer=Optimizer(name="lars", lr=0.3, weight_decay=1e-6),
        momentum_batch=4096,
        small={
            "backbone": "resnet18",
            "optimizer": {"lr": 2.0, "weight_decay": 1e-5},
            "method": {"hidden": 1024, "momentum": 0.9},
            "views": {"crop": (0.25, 1), "blur": 0},
        },
        fast={"optimizer": FAST_MUON},
    )

"""SimSiam (Chen and He, 2021): each view predicts the other, through a stop-gradient."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from untaught.core import WEAK, Backbones, Batch, Data, Method, Optimizer, Recipe, Rule, Settings, Step, mlp


class SimSiam(Method):
    class Config(Settings):
        layers: PositiveInt = 3  # of the projector
        dim: PositiveInt = 2048
        predictor_hidden: PositiveInt = 512

    family = "teacher and student"
    collapse_advice = (
        "It needs its stop-gradient and its predictor, whose rate must stay high; also try a lower optimizer.lr."
    )
    separable = True
    recipe = Recipe(
        epochs=100,
        optimizer=Optimizer(name="sgd", lr=0.05, weight_decay=1e-4, decay_vectors=True, warmup_epochs=0),
        small={
            "backbone": "resnet18",
            "optimizer": {"lr": 0.5, "weight_decay": 1e-4},
            "method": {"layers": 2, "dim": 512, "predictor_hidden": 128},
            "views": {"blur": 0},
        },
    )
    views = (WEAK.but(crop=(0.2, 1)), WEAK.but(crop=(0.2, 1)))

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone = backbone()  # timm starts each residual block's last scale at zero, as the paper asks
        self.projector = mlp(self.backbone.width, *[config.dim] * config.layers, last_norm="plain")
        self.predictor = mlp(config.dim, config.predictor_hidden, config.dim)

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        z = [self.projector(h) for h in self.backbone.each(batch.views)]
        return {"z": torch.stack(z, 1), "p": torch.stack([self.predictor(view) for view in z], 1)}

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor:
        """Equation 4."""
        return -F.cosine_similarity(out["p"], out["z"].flip(1).detach(), dim=-1).mean()

    def rules(self) -> list[Rule]:
        return [Rule(self.predictor, constant_lr=True)]

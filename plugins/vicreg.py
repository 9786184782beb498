"""VICReg (Bardes et al., 2022): the views agree, while every dimension varies and none repeats another."""

import math

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from untaught.core import Loss, Optimizer, Recipe, Settings, Step, cross_products
from untaught.plugins.barlow_twins import Expanded


class VICReg(Expanded):
    class Config(Settings):
        invariance: NonNegativeFloat = 25
        variance: NonNegativeFloat = 25
        covariance: NonNegativeFloat = 1
        hidden: PositiveInt = 8192
        dim: PositiveInt = 8192

    collapse_advice = "Raise method.variance against method.invariance, or lower optimizer.lr."
    recipe = Recipe(
        epochs=1000,
        optimizer=Optimizer(name="lars", lr=0.2, final_lr=2e-4, weight_decay=1e-6),
        small={
            "backbone": "resnet18",
            "recipe_epochs": 200,
            "optimizer": {"name": "adamw", "lr": 3e-3, "final_lr": 0, "weight_decay": 0.05},
            "method": {"hidden": 512, "dim": 512},
            "views": {"crop": (0.25, 1), "blur": 0},
        },
    )

    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        """Equation 6, with the variance term halved as in the reference code."""
        z, c = out["z"], self.config
        s = F.mse_loss(z[:, 0], z[:, 1])
        centred = (z - step.mean(z)) / math.sqrt(step.batch_size - 1)
        (var1, cov1), (var2, cov2) = (cross_products(view, view, step) for view in centred.unbind(1))
        v = F.relu(1 - (torch.stack([var1, var2]) + 1e-4).sqrt()).mean()
        terms = {"invariance": s, "variance": v, "covariance": (cov1 + cov2) / z.shape[-1]}
        return Loss(c.invariance * s + c.variance * v + c.covariance * terms["covariance"], metrics=terms)

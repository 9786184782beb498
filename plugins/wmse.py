"""W-MSE (Ermolov et al., 2021): the views agree after whitening, which leaves no room to collapse.

G is slices of the batch, S a slice's examples, V the views, D the projection's width.
"""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from untaught.core import STRONG, Backbones, Batch, Data, Method, Optimizer, Recipe, Settings, Step, by_example, mlp


class WMSE(Method):
    class Config(Settings):
        hidden: PositiveInt = 1024
        dim: PositiveInt = 128  # at most half the batch
        shrinkage: float = Field(0.0, ge=0, le=1)

    family = "information maximisation"
    embedding = "v"
    recipe = Recipe(
        epochs=400,
        # The reference's L2 penalty of 1e-6 is too small for its coupling with Adam to matter.
        optimizer=Optimizer(
            name="adamw",
            lr=2e-3,
            lr_scaling="none",
            weight_decay=1e-6,
            decay_vectors=True,
            warmup_epochs=0.1,
            schedule="steps",
            drops=(0.875, 0.9375),
            drop_factor=0.2,
        ),
        small={
            "backbone": "resnet18",
            "optimizer": {"lr": 3e-3, "warmup_epochs": 5},
            "method": {"dim": 64},
            "views": {
                "count": 2,
                "crop": (0.2, 1),
                "blur": 0,
                "greyscale": 0.1,
                "brightness": 0.4,
                "contrast": 0.4,
                "saturation": 0.4,
                "hue": 0.1,
            },
        },
    )
    views = (STRONG.but(name="crops", count=4),)

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone, self.dim = backbone(), min(config.dim, max(data.batch_size // 2, 1))
        self.projector = mlp(self.backbone.width, config.hidden, self.dim, last_bias=False)  # centring cancels a bias

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        return {"v": by_example(self.projector(torch.cat([self.backbone(x) for x in batch.views])), len(batch))}

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor:
        """Equations 2 and 6. In float64, because the factorisation squares the projections' condition number."""
        v = step.groups(out["v"], 2 * self.dim, shuffle=True).permute(0, 2, 3, 1).double()  # [G, V, D, S]
        v = v - v.mean(-1, keepdim=True)
        identity = torch.eye(self.dim, dtype=v.dtype, device=v.device)
        root, failed = torch.linalg.cholesky_ex((v @ v.mT / (v.shape[-1] - 1)).lerp(identity, self.config.shrinkage))
        root = root * torch.where(failed > 0, torch.nan, 1)[..., None, None]  # so the engine skips the step
        z = F.normalize(torch.linalg.solve_triangular(root, v, upper=False), dim=2)
        views = z.shape[1]
        cosine = (z.sum(1).square().sum(1) - views) / (views * (views - 1))  # the mean over pairs
        return (2 - 2 * cosine).mean().float()

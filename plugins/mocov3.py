"""MoCo v3. b is the number of this worker's examples, B that of the global batch, and d the keys' width."""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from timm.models import named_apply
from timm.models.vision_transformer import init_weights_vit_moco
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
    """MoCo v3 (Chen et al., 2021): a prediction picks out its key among the batch's, with no queue.

    With the student's predictions q and the teacher's projections k:

        ctr(q, k) = 2τ·cross_entropy(q @ k.T / τ, each example's own position)
        loss = ctr(q1, k2) + ctr(q2, k1)
    """

    class Config(Settings):
        """The defaults are the reference's for a ResNet. The recipe changes them for a ViT."""

        temperature: PositiveFloat = 1.0  # τ
        momentum: float = Field(0.99, ge=0, le=1)  # the teacher's, which rises to 1
        hidden: PositiveInt = 4096
        dim: PositiveInt = 256
        xavier_init: bool = False  # of a ViT, as in the reference
        as_convnet: bool = False  # a ViT gets a ResNet's heads and crops, and its patch embedding and positions train

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone = backbone(vit=config.xavier_init)
        if config.xavier_init:
            named_apply(_xavier, self.backbone.model)
        width = self.backbone.width
        as_vit = self.backbone.is_vit and not config.as_convnet
        if as_vit:
            self.backbone.fix_positions()
            self.backbone.model.patch_embed.requires_grad_(False)  # training it makes the run unstable
            self.projector = mlp(width, config.hidden, config.hidden, config.dim, last_norm="plain")
            self.predictor = mlp(config.dim, config.hidden, config.dim, last_norm="plain")
        else:
            self.projector = mlp(width, config.hidden, config.dim, last_norm="plain")
            self.predictor = mlp(config.dim, config.hidden, config.dim, last_bias=False)
        self.teacher = Teacher(nn.Sequential(self.backbone, self.projector), config.momentum, final_momentum=1.0)
        least_area = 0.08 if as_vit else 0.2
        self.views = [view.but(crop=(least_area, 1)) for view in ASYMMETRIC]

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """Both views through the student and through the teacher, [b, 2, d] each."""
        q = [self.predictor(self.projector(h)) for h in self.backbone.each(batch.views)]
        k = [self.teacher(x) for x in batch.views]
        return {"q": torch.stack(q, 1), "k": torch.stack(k, 1)}

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor:
        """Algorithm 1."""
        q = F.normalize(out["q"], dim=-1)  # [b, 2, d]
        k = step.gather(F.normalize(out["k"], dim=-1).detach())  # [B, 2, d]
        tau = self.config.temperature
        return 2 * tau * (info_nce(q[:, 0], k[:, 1], step.rows, tau) + info_nce(q[:, 1], k[:, 0], step.rows, tau))

    family = "contrastive"
    embedding = "k"
    recipe = Recipe(
        epochs=300,
        optimizer=Optimizer(name="lars", lr=0.3, weight_decay=1e-6),
        momentum_batch=4096,
        large=lambda setup: {"method": {"xavier_init": bool(setup.vit_width)}, "views": {"interpolation": "bilinear"}},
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


def _xavier(module: nn.Module, name: str) -> None:
    """The patch embedding counts as a linear layer, and the queries, keys and values as three."""
    if isinstance(module, nn.Linear):
        init_weights_vit_moco(module, name)
    elif isinstance(module, nn.Conv2d) and name == "patch_embed.proj":
        nn.init.xavier_uniform_(module.weight.view(len(module.weight), -1))
        if module.bias is not None:
            nn.init.zeros_(module.bias)

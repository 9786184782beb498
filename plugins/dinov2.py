"""DINOv2 (Oquab et al., 2023): iBOT, with a term that spreads the features apart.

The defaults are the reference's short recipe. The full one has `shared_head=false` and `centring=sinkhorn`.
"""

from dataclasses import replace

from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from untaught.core import Loss, Rule, Step, koleo, layer_decay
from untaught.plugins.ibot import IBOT


class DINOv2(IBOT):
    class Config(IBOT.Config):
        prototypes: PositiveInt = 65536
        learn_gain: bool = True
        drop_path: float = Field(0.3, ge=0, lt=1)
        momentum: float = Field(0.992, ge=0, le=1)
        koleo: NonNegativeFloat = 0.1
        koleo_group: int = Field(64, ge=2)  # the reference's images per GPU
        layer_decay: float = Field(0.9, gt=0, le=1)
        patch_embedding_lr_scale: NonNegativeFloat = 0.2

    separable = False
    # An epoch of the reference's schedules is 1,250 steps.
    recipe = IBOT.recipe.but(
        {
            "epochs": 100,
            "backbone": "vit_small_patch14_dinov2",
            "optimizer": {"lr": 2e-3, "lr_scaling": "sqrt", "clip_each_tensor": False},
            "small": {"optimizer": {"lr": 8e-4}, "method": {"drop_path": 0.1}},
        }
    )
    local_crops, local_area, centre_on_all_patches = 8, 0.32, False

    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        ibot = super().loss(out, step)
        spread = 2 * koleo(step.groups(out["features"], self.config.koleo_group).transpose(1, 2))  # both crops' sum
        return replace(ibot, value=ibot.value + self.config.koleo * spread, metrics={**ibot.metrics, "koleo": spread})

    def rules(self) -> list[Rule]:
        vit = self.backbone.model
        return [
            *super().rules(),
            *layer_decay(vit, self.config.layer_decay),
            Rule(vit.patch_embed, lr_scale=self.config.patch_embedding_lr_scale),
            Rule([vit, self.mask_token], clip_alone=True),
            Rule(self.patch_head or [], clip_alone=True),
        ]

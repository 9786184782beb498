"""SimCLR. b is the number of this worker's examples, B that of the global batch, and d the projection's width."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from untaught.core import (
    FAST_MUON,
    STRONG,
    Backbones,
    Batch,
    Data,
    Method,
    Optimizer,
    Recipe,
    Settings,
    Step,
    UserError,
    by_example,
    info_nce,
    join_by_size,
    mlp,
)


class SimCLR(Method):
    """SimCLR (Chen et al., 2020): each view picks out its twin among all other views of the batch.

    For each of the 2B unit vectors z_i, where z_j is the other view of the same image:

        loss = -log[ exp(z_i·z_j / τ) / Σ_(k≠i) exp(z_i·z_k / τ) ]

    With V > 2 views, the loss is the mean of that over the V - 1 other views j.
    """

    class Config(Settings):
        """The defaults are the paper's."""

        temperature: PositiveFloat = 0.1  # τ
        hidden: PositiveInt = 2048
        dim: PositiveInt = 128
        one_pass: bool = False  # All views of one size pass together, so BatchNorm's statistics span them.

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone = backbone()
        self.projector = mlp(self.backbone.width, config.hidden, config.dim, last_norm="affine")
        self.projector[-1].bias.requires_grad_(False)  # the reference's last BatchNorm has no shift

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """The views' projections, [b, V, d]."""
        passes = join_by_size(batch.views) if self.config.one_pass else batch.views
        z = [self.projector(h) for h in self.backbone.each(passes)]
        return {"z": by_example(torch.cat(z), len(batch))}

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor:
        """Equation 1, averaged over both directions as in the paper. The reference code adds them."""
        z = F.normalize(out["z"], dim=-1)  # [b, V, d]
        V = z.shape[1]
        if V < 2:
            raise UserError("simclr needs at least two views of each image.")
        keys = step.gather(z).flatten(0, 1)  # [V·B, d]
        i = V * step.rows[:, None] + torch.arange(V, device=z.device)  # [b, V]: where each view is among the keys
        j = torch.stack([i.roll(shift, 1) for shift in range(1, V)], 2)  # [b, V, V - 1]: and where its twins are
        return info_nce(z.flatten(0, 1), keys, j.flatten(0, 1), self.config.temperature, exclude=i.flatten())

    any_count = True
    family = "contrastive"
    views = (STRONG, STRONG)
    recipe = Recipe(
        epochs=200,
        # The paper's 0.075·√B, which suits small batches better than its linear rule and equals it at 4,096.
        optimizer=Optimizer(name="lars", lr=1.2, lr_scaling="sqrt", weight_decay=1e-6, lr_in_momentum=True),
        large=lambda setup: {"views": {"interpolation": "bicubic"}},
        small={
            "backbone": "resnet18",
            "optimizer": {"lr": 3.0},
            "method": {"temperature": 0.2, "hidden": 512},
            "views": {
                "crop": (0.25, 1),
                "blur": 0,
                "brightness": 0.4,
                "contrast": 0.4,
                "saturation": 0.4,
                "hue": 0.1,
            },
        },
        fast={
            "backbone": "convnet_quick",
            "optimizer": FAST_MUON,
            "method": {"temperature": 0.15, "hidden": 1024, "one_pass": True},
            "fast": {"sizes": (0.5, 0.5, 0.5, 0.5, 0.75), "tokens": 1, "draws": 2, "area": 0.6},
        },
    )

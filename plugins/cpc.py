"""Contrastive predictive coding: the patches above pick out those below, among all patches of several images.

b is the examples, n the grid's side, G groups of g examples that lend each other negatives.
"""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from untaught.core import (
    Backbone,
    Backbones,
    Batch,
    Data,
    Method,
    Optimizer,
    Recipe,
    Settings,
    Step,
    UserError,
    View,
    by_example,
    by_view,
    cut_patches,
)


def context_block(width: int, hidden: int) -> nn.Sequential:
    """Sees its own row and the one above, never one below."""
    across, down = nn.Conv2d(hidden, hidden, (1, 3), padding=(0, 1)), nn.Conv2d(hidden, hidden, (2, 1))
    layers = (nn.Conv2d(width, hidden, 1), across, nn.Sequential(nn.ZeroPad2d((0, 0, 1, 0)), down))
    return nn.Sequential(*(m for layer in layers for m in (layer, nn.ReLU())), nn.Conv2d(hidden, width, 1))


class Direction(nn.Module):
    """From a grid z [b, n, n, width] to targets [b, n, n, d] and predictions [b, n, n, offsets, d]."""

    def __init__(self, width: int, config: Any) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(context_block(width, config.context_width) for _ in range(config.context_depth))
        self.target = nn.Linear(width, config.dim, bias=False) if config.dim else nn.Identity()
        self.predictors = nn.Linear(width, config.offsets * (config.dim or width), bias=False)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        c, targets = z.permute(0, 3, 1, 2), self.target(z)
        for block in self.blocks:
            c = c + block(c)
        return targets, self.predictors(c.permute(0, 2, 3, 1)).unflatten(-1, (-1, targets.shape[-1]))


class PatchMean(nn.Module):
    """The paper's features: the mean over a grid of patches, each encoded alone."""

    def __init__(self, backbone: Backbone, view: View) -> None:
        super().__init__()
        self.backbone, self.view = backbone, view

    def forward(self, x: Tensor) -> Tensor:
        x = F.interpolate(x, self.view.pixels, mode="bilinear")
        if self.view.greyscale == 1:  # it has never seen colour
            x = x.mean(1, keepdim=True).expand_as(x)
        patches = cut_patches(x, self.view.grid, self.view.cell_pixels, self.view.side, x.new_full((1, 1, 2), 0.5))
        return self.backbone(patches.flatten(0, 1)).unflatten(0, (-1, patches.shape[1])).mean(1)


class CPC(Method):
    """CPC (van den Oord et al., 2018): the patches above pick out those below."""

    class Config(Settings):
        grid: int = Field(7, ge=2)  # patches that overlap by half, along each side
        first_offset: PositiveInt = 2  # rows; the next row shares pixels with the context
        offsets: PositiveInt = 5
        context_width: PositiveInt = 256
        context_depth: PositiveInt = 5
        dim: NonNegativeInt = 0  # of projected targets; 0 leaves them as they are
        logit_scale: PositiveFloat = 1.0
        group: PositiveInt = 16  # the paper's images per GPU

    family = "contrastive"
    recipe = Recipe(
        epochs=200,
        optimizer=Optimizer(name="adamw", lr=2e-4, lr_scaling="none", warmup_epochs=0, schedule="constant"),
        small={
            "backbone": "resnet18",
            "batch_size": 64,
            "optimizer": {"lr": 2e-3, "schedule": "cosine", "warmup_epochs": 10},
            "method": {
                "grid": 3,
                "first_offset": 2,
                "offsets": 1,
                "context_width": 32,
                "context_depth": 1,
                "dim": 64,
                "logit_scale": 0.1,
            },
            # Patches this small and close match by their edges, unless each is flipped and coloured on its own.
            "views": {"patch": 1.0, "each_patch": True, "jitter": 0.8, "greyscale": 0.2},
        },
    )
    directions, colours = 1, View(greyscale=1.0)

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        if config.first_offset + config.offsets > config.grid:
            raise UserError("The last offset lies outside the grid: keep first_offset + offsets at most method.grid.")
        self.backbone = backbone(batch_norm=False)  # batch statistics would carry the targets into the context
        self.heads = nn.ModuleList(Direction(self.backbone.width, config) for _ in range(self.directions))
        cell = self.backbone.fit(data.image_size * 2 / min(config.grid + 1, 7))
        shape = {"size": cell * (config.grid + 1) // 2, "grid": config.grid, "cell": 2 / (config.grid + 1)}
        jitter = 15 / 16 if self.backbone.patch_size == 1 else 1
        self.views = (self.colours.but(name="patches", crop=(0.6, 1), patch=jitter, **shape),)

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        n = self.config.grid
        z = by_example(self.backbone(by_view(batch.views[0])), len(batch)).unflatten(1, (n, n))
        targets, predictions = zip(*(head(z.rot90(turn, (1, 2))) for turn, head in enumerate(self.heads)), strict=True)
        return {"targets": torch.stack(targets, 1), "predictions": torch.stack(predictions, 1)}

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor:
        """Equation 4: a mean over places and offsets, summed over directions."""
        c, terms = self.config, []
        # [G, directions, g, n, n, ...]
        z, predictions = (step.groups(out[name], c.group).transpose(1, 2) for name in ("targets", "predictions"))
        for number, k in enumerate(range(c.first_offset, c.first_offset + c.offsets)):
            p = predictions[:, :, :, :-k, :, number] * c.logit_scale
            others = (p.flatten(2, 4) @ z.flatten(2, 4).mT).logsumexp(-1)
            terms.append(others.mean() - (p * z[:, :, :, k:]).sum(-1).mean())
        return self.directions * torch.stack(terms).mean()

    def encoder(self) -> nn.Module:
        return PatchMean(self.backbone, self.views[0])


class CPCv2(CPC):
    """CPC v2 (Hénaff et al., 2020): CPC in four directions, with each patch augmented on its own."""

    class Config(CPC.Config):
        grid: int = Field(6, ge=2)
        first_offset: PositiveInt = 3
        offsets: PositiveInt = 3
        dim: NonNegativeInt = 64
        logit_scale: PositiveFloat = 0.1

    recipe = CPC.recipe.but(
        {"optimizer": {"lr": 4e-4}, "small": {"views": {"rotation": 0, "greyscale": 0, "one_channel": 0.25}}}
    )
    directions, colours = 4, View(each_patch=True, rotation=15, jitter=0.8, solarise=0.1, one_channel=1.0)

"""The stacked autoencoder (Vincent et al., 2010): one stage at a time learns to denoise its input, then all do."""

from contextlib import nullcontext
from typing import Any

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from untaught.core import Backbones, Batch, Clock, Data, Rule, Step
from untaught.plugins.autoencoder import Denoising


class Stacked(Denoising):
    class Config(Denoising.Config):
        layerwise_share: float = Field(0.4, ge=0, lt=1)  # of the run, divided evenly among the stages

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.stages, self.stage_decoders = self.backbone.stages(), nn.ModuleList()
        channels, reduction = data.channels, 1
        for stage in self.stages:
            factor = max(stage.reduction // reduction, 1)
            layer = nn.Conv2d(stage.channels, channels * factor**2, 3, padding=1)
            self.stage_decoders.append(nn.Sequential(layer, nn.PixelShuffle(factor)))
            channels, reduction = stage.channels, stage.reduction

    def phase(self, clock: Clock) -> int:
        """The stage that is learning; after the last, all are."""
        share = self.config.layerwise_share
        return int(clock.progress / share * len(self.stages)) if clock.progress < share else len(self.stages)

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        if (number := self.phase(step)) == len(self.stages):
            return super().embed(batch, step)
        (x,), below = batch.views, []
        codes: list[Tensor] = []

        def swap_in_noise(clean: Tensor) -> Tensor:
            below.append(self.backbone.as_grid(clean.detach(), x).permute(0, 3, 1, 2))
            return self.corrupt(clean.detach(), batch)

        stages, backbone = self.stages, self.backbone
        with (
            backbone.watch(stages[number], codes.append),
            backbone.watch(stages[number - 1], swap_in_noise) if number else nullcontext(),
        ):
            backbone(x if number else self.corrupt(x, batch))
        clean, code = below[0] if number else x, self.backbone.as_grid(codes[0], x).permute(0, 3, 1, 2)
        drawn = F.adaptive_avg_pool2d(
            self.stage_decoders[number](code), (clean.shape[2], clean.shape[3])
        )  # a small stem strides less
        return {"error": (drawn - clean.float()).square().sum((1, 2, 3))}

    def rules(self) -> list[Rule]:
        def during(*phases: int) -> Any:
            return lambda clock: self.phase(clock) in phases

        final = len(self.stages)
        return [
            Rule([self.bottleneck, self.decoder], active=during(final)),
            *(Rule(stage.weights, active=during(number, final)) for number, stage in enumerate(self.stages)),
            *(Rule(decoder, active=during(number)) for number, decoder in enumerate(self.stage_decoders)),
        ]

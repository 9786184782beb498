"""The stacked denoising autoencoder, whose layers are the stages of the backbone."""

from collections.abc import Callable

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from untaught.core import Backbones, Batch, Clock, Data, Rule, Step
from untaught.plugins.autoencoder import Denoising


class Stacked(Denoising):
    """The stacked autoencoder (Vincent et al., 2010): one stage at a time learns to denoise its input, then all do.

    While stage k learns, with a decoder g_k of its own, its input h is the frozen output of the stage below:

        loss = ‖g_k(f_k(corrupt(h))) - h‖²

    After the last stage, the whole network trains as a denoising autoencoder.
    """

    class Config(Denoising.Config):
        """How long the stages learn one by one."""

        layerwise_share: float = Field(0.4, ge=0, lt=1)  # of the run, divided evenly among the stages

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.stages = self.backbone.stages()
        self.stage_decoders = nn.ModuleList()
        input_channels = data.channels
        input_reduction = 1
        for stage in self.stages:
            upscale = max(stage.reduction // input_reduction, 1)
            convolution = nn.Conv2d(stage.channels, input_channels * upscale**2, 3, padding=1)
            self.stage_decoders.append(nn.Sequential(convolution, nn.PixelShuffle(upscale)))
            input_channels = stage.channels
            input_reduction = stage.reduction

    def phase(self, clock: Clock) -> int:
        """The number of the stage that is learning, or the number of stages once they all learn together."""
        share = self.config.layerwise_share
        if clock.progress >= share:
            return len(self.stages)
        return int(clock.progress / share * len(self.stages))

    def step_kind(self, clock: Clock) -> int:
        """A lower stage's steps are cheaper."""
        return self.phase(clock)

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """The reconstruction error of the stage that is learning, or of the whole network."""
        k = self.phase(step)
        if k == len(self.stages):
            return super().embed(batch, step)
        clean, code = self._run_stage(k, batch)
        decoded = self.stage_decoders[k](code)
        # A stem for small images strides less than timm reports, so the decoder may have upscaled too far.
        decoded = F.adaptive_avg_pool2d(decoded, (clean.shape[2], clean.shape[3]))
        return {"error": (decoded - clean.float()).square().sum((1, 2, 3))}

    def _run_stage(self, k: int, batch: Batch) -> tuple[Tensor, Tensor]:
        """Stage k's clean input, and its output for the corrupted input. Both are [b, channels, rows, columns]."""
        (x,) = batch.views
        inputs: list[Tensor] = []
        outputs: list[Tensor] = []

        def corrupt_input(clean: Tensor) -> Tensor:
            inputs.append(clean.detach())
            return self.corrupt(clean.detach(), batch)

        def as_map(features: Tensor) -> Tensor:
            return self.backbone.as_grid(features, x).permute(0, 3, 1, 2)

        with self.backbone.watch(self.stages[k], outputs.append):
            if k == 0:
                self.backbone(self.corrupt(x, batch))
                return x, as_map(outputs[0])
            with self.backbone.watch(self.stages[k - 1], corrupt_input):
                self.backbone(x)
            return as_map(inputs[0]), as_map(outputs[0])

    def rules(self) -> list[Rule]:
        """Each part trains only in its own phases, so that weight decay does not move it in the others."""

        def during(*phases: int) -> Callable[[Clock], bool]:
            return lambda clock: self.phase(clock) in phases

        together = len(self.stages)
        return [
            Rule([self.bottleneck, self.decoder], active=during(together)),
            *(Rule(stage.weights, active=during(k, together)) for k, stage in enumerate(self.stages)),
            *(Rule(decoder, active=during(k)) for k, decoder in enumerate(self.stage_decoders)),
        ]

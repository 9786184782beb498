"""CMC (Tian et al., 2020): an image's lightness and its colour pick each other out of memory banks."""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from untaught.core import (
    Backbones,
    Batch,
    Clock,
    Data,
    Loss,
    MemoryBank,
    Method,
    Optimizer,
    Recipe,
    Scan,
    Settings,
    Step,
    UserError,
    View,
    lab,
)


class TwoStreams(nn.Module):
    """From normalised RGB to the features of L and of ab, side by side."""

    def __init__(self, backbone: Backbones, data: Data) -> None:
        super().__init__()
        if data.channels != 3:
            raise UserError(
                f"cmc splits RGB images into lightness and colour, and these have {data.channels} channels."
            )
        self.light, self.colour, self.data = backbone(channels=1), backbone(channels=2), data

    def forward(self, x: Tensor) -> Tensor:
        light, a, b = lab(self.data.pixels(x)).split(1, 1)
        colour = torch.cat([(a - 6.03) / 92.21, (b + 6.69) / 101.17], 1).contiguous(memory_format=torch.channels_last)
        return torch.cat([self.light((light - 50) / 50), self.colour(colour)], 1)


class CMC(Method):
    class Config(Settings):
        temperature: PositiveFloat = 0.07
        negatives: PositiveInt = 16384  # at most the size of the data set
        bank_momentum: float = Field(0.5, ge=0, lt=1)
        fill_bank: bool = False  # from the untrained network, not at random
        dim: PositiveInt = 128

    family = "contrastive"
    recipe = Recipe(
        epochs=240,
        batch_size=128,
        optimizer=Optimizer(
            name="sgd",
            lr=0.06,
            weight_decay=1e-4,
            decay_vectors=True,
            warmup_epochs=0,
            schedule="steps",
            drops=(1 / 2, 2 / 3, 5 / 6),
        ),
        small={
            "backbone": "resnet18",
            "method": {"negatives": 4096, "temperature": 0.2, "fill_bank": True},
            "optimizer": {"schedule": "cosine"},
        },
    )
    views = (View(crop=(0.2, 1)),)

    partitions: Tensor

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.streams = TwoStreams(backbone, data)
        self.heads = nn.ModuleList(nn.Linear(self.streams.light.width, config.dim) for _ in range(2))
        self.light_bank, self.colour_bank = MemoryBank(data.size, config.dim), MemoryBank(data.size, config.dim)
        self.register_buffer("partitions", torch.zeros(2))

    def refresh_due(self, clock: Clock) -> bool:
        return self.config.fill_bank and clock.index == 0

    def refresh(self, step: Step, scan: Scan) -> None:
        self.light_bank.fill(lambda batch: self.embed(batch, step)["z"][:, 0], step, scan)
        self.colour_bank.fill(lambda batch: self.embed(batch, step)["z"][:, 1], step, scan)

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        features = self.streams(batch.views[0]).chunk(2, 1)
        return {"z": torch.stack([head(x) for head, x in zip(self.heads, features, strict=True)], 1), "i": batch.index}

    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        z, i, c = F.normalize(out["z"], dim=-1), out["i"], self.config
        light, first = self.colour_bank.nce(z[:, 0], i, c.negatives, c.temperature, self.partitions[0], step)
        colour, second = self.light_bank.nce(z[:, 1], i, c.negatives, c.temperature, self.partitions[1], step)
        return Loss(light + colour, means={"partitions": torch.stack([first, second])}, rows={"z": z, "i": i})

    def update(self, stats: dict[str, Tensor], step: Step) -> None:
        self.partitions.copy_(stats["partitions"])
        self.light_bank.blend(stats["i"], stats["z"][:, 0], self.config.bank_momentum)
        self.colour_bank.blend(stats["i"], stats["z"][:, 1], self.config.bank_momentum)

    def encoder(self) -> nn.Module:
        return self.streams

"""The evaluations that train the encoder further. They are methods, to get the engine's loop, layouts and resuming."""

import json
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from typing_extensions import override

from untaught.core.assembly.encoder import rebuild_network
from untaught.core.backbones.backbone import Backbone, Backbones
from untaught.core.backbones.pretrained import Pretrained
from untaught.core.contract.method import Data, Loss, Method, Recipe
from untaught.core.contract.step import Step
from untaught.core.formats.encoder_file import find_encoder, read_description, read_weights
from untaught.core.optim.segments import Rule, layer_decay
from untaught.core.optim.settings import Optimizer
from untaught.data_pipeline.base.settings import Settings
from untaught.data_pipeline.loading.batch import Batch
from untaught.data_pipeline.views.view import View

_VALUE = "value "


class Transfer(Method):
    """A method whose `network` is a saved encoder, whatever that is made of. `--init` gives its weights."""

    class Config(Settings):
        """What every such evaluation takes."""

        encoder: str  # Its description as JSON, so that the result opens without the encoder's own file.
        layer_decay: float = Field(0.75, gt=0, le=1)  # Each block of a ViT learns at this share of the next one's rate.

    family = "evaluation"
    separable = True

    def __init__(self, config: Any, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.network = rebuild_network(json.loads(config.encoder))

    @override
    def initialise(self, source: str) -> None:
        file = find_encoder(source)
        # Neither way uses `load_encoder`, which would want the user's own code named again.
        if file and read_description(file):
            weights = read_weights(file)
            for name, tensor in self.network.state_dict().items():
                tensor.copy_(weights[name])
        else:
            assert isinstance(self.network, Backbone)  # Only an encoder of untaught's can be anything else.
            Pretrained(source).load_backbones([self.network])

    @override
    def rules(self) -> list[Rule]:
        rules: list[Rule] = []
        for module in self.network.modules():
            if isinstance(module, Backbone) and module.is_vit:
                rules += layer_decay(module.model, self.config.layer_decay)
        return rules


class _WithHead(Transfer):
    """A new linear head on the encoder, and both are trained."""

    class Config(Transfer.Config):
        """What classification and regression share."""

        head_lr_scale: float = Field(10.0, gt=0)

    needs_labels = True
    recipe = Recipe(
        epochs=20,
        optimizer=Optimizer(name="adamw", lr=1e-3, lr_scaling="sqrt", weight_decay=0.05, warmup_epochs=2),
        small={"batch_size": 64, "optimizer": {"lr": 2e-3}, "views": {"crop": (0.6, 1)}},
        vit={"optimizer": {"lr": 5e-4}},
    )
    views = (View(crop=(0.2, 1), interpolation="bicubic"),)

    def __init__(self, config: Config, backbone: Backbones, data: Data, outputs: int) -> None:
        super().__init__(config, backbone, data)
        # An encoder that a method put together does not say how wide it is.
        blank = torch.zeros(1, data.channels, data.image_size, data.image_size)
        width = self.network.eval()(blank).shape[1]
        self.head = nn.Linear(width, outputs)
        nn.init.zeros_(self.head.weight)  # So that its first gradients do not scramble the features.

    @override
    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        features = self.network(batch.views[0])  # [b, width]
        return {"logits": self.head(features), "labels": batch.labels}

    @override
    def rules(self) -> list[Rule]:
        return [*super().rules(), Rule(self.head, lr_scale=self.config.head_lr_scale)]

    @override
    def encoder(self) -> nn.Module:
        return nn.Sequential(self.network, self.head)


class Finetune(_WithHead):
    """Classification: a new linear head on the encoder, and both are trained."""

    class Config(_WithHead.Config):
        """The settings of `evaluate finetune`."""

        smoothing: float = Field(0.1, ge=0, lt=1)  # Of the labels.

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data, len(data.classes))

    @override
    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        return Loss(F.cross_entropy(out["logits"], out["labels"], label_smoothing=self.config.smoothing))


class Regress(_WithHead):
    """Regression, for `fit`. A run's labels are classes, so each value is a class with a name from `label_of_value`.

    The values should be standardised.
    """

    # A value is often a count or a size, which a small crop would change.
    recipe = _WithHead.recipe.but({"small": {"views": {"crop": (0.8, 1)}}})
    views = (View(crop=(0.8, 1), interpolation="bicubic"),)

    def __init__(self, config: _WithHead.Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data, 1)
        nn.init.zeros_(self.head.bias)
        self.values: Tensor  # [classes]
        self.register_buffer("values", torch.tensor([float(name.removeprefix(_VALUE)) for name in data.classes]))

    @override
    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        return Loss(F.smooth_l1_loss(out["logits"][:, 0], self.values[out["labels"]].float()))


def label_of_value(value: float) -> str:
    """The label under which `Regress` learns a value. A bare number would not do, since -1 means no label."""
    return f"{_VALUE}{value!r}"

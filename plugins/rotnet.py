"""RotNet. b is the number of examples."""

import torch
from torch import Tensor, nn

from untaught.core import Backbones, Batch, Data, Method, Optimizer, Recipe, Settings, Step, View, by_example


class RotNet(Method):
    """RotNet (Gidaris et al., 2018): tells by how many quarter turns an image was rotated.

    loss = -¼ Σ_r log p(r | the image after r quarter turns)
    """

    def __init__(self, config: Settings, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone = backbone()
        self.head = nn.Linear(self.backbone.width, 4)

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """The logits of each image's four rotations, [b, 4, 4]."""
        (x,) = batch.views
        # All four rotations go in one batch, or BatchNorm's statistics would give the answer away.
        rotated = torch.cat([x.rot90(turns, (2, 3)) for turns in range(4)])
        logits = self.head(self.backbone(rotated.contiguous(memory_format=torch.channels_last)))
        return {"logits": by_example(logits, len(batch))}

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor:
        """The cross-entropy. Rotation r has the label r, so the right answers lie on the diagonal."""
        log_p = out["logits"].log_softmax(-1)
        return -log_p.diagonal(dim1=1, dim2=2).mean()

    family = "generative and pretext"
    separable = True
    views = (View(crop=(0.6, 1), aspect=(1, 1), upright=True),)
    recipe = Recipe(
        epochs=50,
        optimizer=Optimizer(
            name="sgd",
            lr=0.01,
            lr_scaling="none",
            nesterov=True,
            weight_decay=5e-4,
            decay_vectors=True,
            warmup_epochs=0,
            schedule="steps",
            drops=(0.3, 0.6, 0.9),
        ),
        batch_size=192,
        small={
            "backbone": "resnet18",
            "recipe_epochs": 200,
            "batch_size": 128,
            "optimizer": {"lr": 0.1, "drops": (0.3, 0.6, 0.8), "drop_factor": 0.2},
        },
    )

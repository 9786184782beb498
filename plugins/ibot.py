"""iBOT, and its masked forward pass and patch loss, which DINOv2 and DINOv3 are composed from too.

b is the number of examples, V that of all crops, L that of a global crop's patches, M the most patches that a crop has
masked, d the projection's width, and K the number of prototypes.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from untaught.core import (
    Backbone,
    Backbones,
    Batch,
    BlockMasks,
    Data,
    Logits,
    Loss,
    Method,
    Prototypes,
    Rule,
    Step,
    Teacher,
    by_example,
    join_by_size,
)
from untaught.plugins.dino import (
    DINO,
    TokenHead,
    add_head_and_teacher,
    freeze_prototypes_at_first,
    multi_crop,
    project_tokens,
    teacher_distribution,
)


@dataclass(frozen=True)
class IBOTLoss:
    """iBOT's equation 3: DINO's cross-entropy at each masked patch, as a mean over each crop's masked patches."""

    prototypes: Prototypes
    teacher_prototypes: Teacher
    config: DINO.Config

    def __call__(self, out: dict[str, Tensor], C: Tensor, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the means that `move_centre` needs."""
        weights, (s_patches, t_patches) = BlockMasks.unpad(out["masked"], out["s_patches"], out["t_patches"])
        s = Logits.of(s_patches, self.prototypes())  # [masked patches, K]
        t = Logits.of(t_patches, self.teacher_prototypes())
        p_t = teacher_distribution(t, C, self.config, step)  # softmax((t - C) / τt)
        log_p_s = (s / self.config.student_temperature).log_softmax()
        # Crops differ in their number of masked patches, so the mean logit is kept as a sum and a count.
        means = {"patch_sum": Logits(out["t_sum"], t.keys).mean(), "count": out["t_count"].mean()}
        return log_p_s.cross_entropy(p_t, weights), means

    def move_centre(self, C: Tensor, stats: dict[str, Tensor]) -> None:
        """C ← m·C + (1 - m)·mean(t) over the patches. A batch that has none to count leaves C as it is."""
        mean = torch.where(stats["count"] > 0, stats["patch_sum"] / stats["count"], C)
        C.lerp_(mean, 1 - self.config.centre_momentum)


@dataclass(frozen=True)
class MaskedPass:
    """iBOT's forward pass: the student sees the global crops with masked patches, and the teacher sees them whole.

    The method owns the networks that this refers to.
    """

    backbone: Backbone
    projector: nn.Module
    teacher: Teacher  # the moving average of those two, in sequence
    patch_head: TokenHead | None  # without one, the patches share the class token's head
    config: "IBOT.Config"
    centre_on_all_patches: bool  # or on the masked ones only

    def __call__(self, batch: Batch, mask_token: Tensor, with_grid: bool = False) -> dict[str, Tensor]:
        """The outputs for `embed`, each [b, crops, ...]. Those of patches are padded to M, and `masked` marks them.

        `with_grid` adds the student's features of all patches, before its head, as `grid`.
        """
        global_crops = torch.cat(batch.views[:2])  # [2b, channels, size, size]
        masks = self.masks(batch)
        out = {
            **self._teacher(global_crops, masks),
            **self._student(global_crops, batch.views[2:], masks, mask_token),
            "masked": masks.masked_on_host[:, : masks.most],  # [2b, M]
        }
        return {name: by_example(x, len(batch)) for name, x in out.items() if with_grid or name != "grid"}

    def masks(self, batch: Batch) -> BlockMasks:
        """The masks of both global crops."""
        side = batch.views[0].shape[-1] // self.backbone.patch_size
        return BlockMasks.draw(batch, 2, side, self.config.mask_ratio, self.config.masked_crops)

    def _student(
        self, global_crops: Tensor, local_crops: list[Tensor], masks: BlockMasks, mask_token: Tensor
    ) -> dict[str, Tensor]:
        is_masked = masks.on_grid()[..., None]  # [2b, L, 1]
        features, grid = self.backbone.dense(global_crops, edit=lambda x: torch.where(is_masked, mask_token, x))
        patches = masks.masked_first(grid, masks.most)
        local_features = [self.backbone(crops) for crops in join_by_size(local_crops)]
        patch_projector = self.projector if self.patch_head is None else self.patch_head.projector
        return {
            "features": features,  # [2b, width]: the class tokens
            "grid": grid,  # [2b, rows, columns, width]
            "s": self.projector(torch.cat([features, *local_features])),  # [Vb, d]
            "s_patches": project_tokens(patch_projector, patches),  # [2b, M, d]
        }

    def _teacher(self, global_crops: Tensor, masks: BlockMasks) -> dict[str, Tensor]:
        features, grid = self.teacher.run(lambda network: network[0].dense(global_crops))
        count = masks.order.shape[1] if self.centre_on_all_patches else masks.most  # L or M
        patches = masks.masked_first(grid, count)
        if self.patch_head is None:
            t_patches = self.teacher.run(lambda network: project_tokens(network[1], patches))
        else:
            t_patches = project_tokens(self.patch_head.teacher, patches)
        # Logits are linear in the unit projections, so the centre needs only their sum.
        in_centre = masks.masked[:, :count, None] | self.centre_on_all_patches
        return {
            "t": self.teacher.run(lambda network: network[1](features)),  # [2b, d]
            "t_patches": t_patches[:, : masks.most],  # [2b, M, d]
            "t_sum": (F.normalize(t_patches.float(), dim=-1) * in_centre).sum(1),  # [2b, d]
            "t_count": in_centre.sum((1, 2)).float(),  # [2b]
        }


class IBOT(Method):
    """iBOT (Zhou et al., 2022): DINO, where masked patches also predict what the teacher makes of them unmasked.

        loss = dino + ibot

    Both terms are -Σ softmax((t - C) / τt) · log_softmax(s / τs), each with a centre of its own. `dino` compares the
    class tokens of different crops, and `ibot` compares the same patch of the same crop.
    """

    class Config(DINO.Config):
        """DINO's settings, and those of the masks."""

        prototypes: PositiveInt = 8192
        teacher_temperature: PositiveFloat = 0.07
        shared_head: bool = True  # whether the patches use the class token's head
        masked_crops: float = Field(0.5, ge=0, le=1)  # the share of global crops that get a mask
        mask_ratio: tuple[float, float] = (0.1, 0.5)  # the least and the most that a mask covers

    teacher: Teacher
    mask_token: nn.Parameter
    centre: Tensor
    patch_centre: Tensor

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone = backbone(vit=True, drop_path=config.drop_path)
        self.dino_loss = add_head_and_teacher(self, config)
        self.masked_pass, self.ibot_loss = add_patch_head(self, config, centre_on_all_patches=True)
        self.views = multi_crop(self.backbone, data, local_crops=10, local_area=0.25)

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """The projections of the class tokens and of the masked patches, by student and teacher."""
        return self.masked_pass(batch, self.mask_token)

    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        """The two terms, with equal weight."""
        dino, image_means = self.dino_loss(out, self.centre, step)
        ibot, patch_means = self.ibot_loss(out, self.patch_centre, step)
        return Loss(dino + ibot, metrics={"patch": ibot}, means=image_means | patch_means)

    def update(self, stats: dict[str, Tensor], step: Step) -> None:
        """Moves both centres."""
        self.centre.lerp_(stats["centre"], 1 - self.config.centre_momentum)
        self.ibot_loss.move_centre(self.patch_centre, stats)

    def assignments(self, embeddings: Tensor, step: Step) -> Tensor:
        """P_t of the class tokens, whose entropies the monitors watch."""
        return self.dino_loss.targets(embeddings, self.centre, step)

    def rules(self) -> list[Rule]:
        """The prototypes do not train at first."""
        return [freeze_prototypes_at_first(self)]

    def encoder(self) -> nn.Module:
        """The teacher's backbone."""
        return self.teacher.network.get_submodule("0")

    family = "teacher and student"
    separable = True
    embedding = "t"
    collapse_advice = DINO.collapse_advice
    recipe = DINO.recipe.but(
        {
            "epochs": 800,
            "momentum_batch": 1024,
            # The reference learns the gain with ViT-S, and finds that unstable with wider ones.
            "large": lambda setup: {"method": {"learn_gain": setup.vit_width <= 384}},
            "small": {
                "recipe_epochs": 100,
                "batch_size": 64,
                "optimizer": {"lr": 1.2e-3},
                "method": {"hidden": 256, "teacher_temperature": 0.04, "shared_head": False},
                "views": {"crop": (0.5, 1), "jitter": 0.3, "greyscale": 0.05, "solarise": 0},
            },
        }
    )


def add_patch_head(method: Any, config: IBOT.Config, centre_on_all_patches: bool) -> tuple[MaskedPass, IBOTLoss]:
    """After `add_head_and_teacher`: gives a method what iBOT adds to DINO, and returns the pass and the loss on it."""
    width = method.backbone.width
    method.mask_token = nn.Parameter(torch.zeros(width))
    method.patch_head = None if config.shared_head else TokenHead(width, config)
    method.register_buffer("patch_centre", torch.zeros(config.prototypes))

    masked_pass = MaskedPass(
        method.backbone, method.projector, method.teacher, method.patch_head, config, centre_on_all_patches
    )
    head = method if config.shared_head else method.patch_head
    return masked_pass, IBOTLoss(head.prototypes, head.teacher_prototypes, config)

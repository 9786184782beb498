"""I-JEPA.

b is the number of examples, L that of an image's patches, C that of the context's, and T that of one target block's.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from timm.layers import build_sincos2d_pos_embed
from timm.models.vision_transformer import Block, init_weights_vit_timm
from torch import Tensor, nn

from untaught.core import (
    Backbones,
    Batch,
    Data,
    Method,
    Optimizer,
    Recipe,
    Settings,
    Step,
    Teacher,
    View,
    choose,
    rectangles,
)


class IJEPA(Method):
    """I-JEPA (Assran et al., 2023): from one region, predicts a teacher's features for blocks elsewhere in the image.

    For each target block:

        h = layer_norm(teacher(image))[block]
        z = predictor(student(image[context]), the positions of the block)
        loss = smooth_l1(z, h)
    """

    class Config(Settings):
        """The masks and the predictor."""

        blocks: PositiveInt = 4
        momentum: float = Field(0.996, ge=0, le=1)  # the teacher's, which rises to 1
        mask_group: PositiveInt | None = None  # contexts are cut to the shortest of so many, by default of the batch
        predictor_width: int = Field(384, gt=0, multiple_of=4)
        predictor_depth: PositiveInt = 6
        predictor_heads: PositiveInt = 12

    positions: Tensor  # [L, predictor_width]

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        # The paper's ViT has no class token. Pretrained weights keep theirs, and the loss does not use it.
        norm_before_pooling: dict[str, Any] = {"fc_norm": False, "use_fc_norm": False}  # timm has two names for it
        self.backbone = backbone(vit=True, class_token=backbone.pretrained, global_pool="avg", **norm_before_pooling)
        self.backbone.fix_positions()
        self.teacher = Teacher(self.backbone, config.momentum, final_momentum=1.0, linear=True)

        width = config.predictor_width
        self.predictor_in = nn.Linear(self.backbone.width, width)
        self.mask_token = nn.Parameter(torch.zeros(width))
        blocks = [Block(width, config.predictor_heads, qkv_bias=True) for _ in range(config.predictor_depth)]
        self.predictor = nn.Sequential(*blocks, nn.LayerNorm(width, eps=1e-6))
        self.predictor.apply(init_weights_vit_timm)
        self.predictor_out = nn.Linear(width, self.backbone.width)
        grid = [data.image_size // self.backbone.patch_size] * 2
        self.register_buffer("positions", build_sincos2d_pos_embed(grid, width), persistent=False)

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """Each example's error, [b]."""
        (x,) = batch.views
        context, targets = self._masks(batch, step)  # [b, C] and [b, blocks, T]

        h = self.teacher.run(lambda network: network.dense(x)[1]).flatten(1, 2)  # [b, L, width]
        h = F.layer_norm(h.float(), h.shape[-1:])
        h = h.take_along_dim(targets.flatten(1)[..., None], 1)  # [b, blocks·T, width]

        z = self._predict(x, context, targets).float().view_as(h)
        return {"error": F.smooth_l1_loss(z, h, reduction="none").mean((1, 2))}

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor:
        """The mean error."""
        return out["error"].mean()

    def _predict(self, x: Tensor, context: Tensor, targets: Tensor) -> Tensor:
        """[b·blocks, T, width]. The predictor runs once for each block, on the context and that block's mask tokens."""
        length = context.shape[1]
        encoded = self.backbone.tokens(x, context)[:, -length:]  # [b, C, width], without a class token
        context_tokens = self.predictor_in(encoded) + self.positions[context]
        mask_tokens = self.mask_token + self.positions[targets.flatten(0, 1)]
        tokens = torch.cat([context_tokens.repeat_interleave(self.config.blocks, 0), mask_tokens], 1)
        return self.predictor_out(self.predictor(tokens)[:, length:])

    def _masks(self, batch: Batch, step: Step) -> list[Tensor]:
        # The reference cuts contexts to the shortest on each GPU. So that the layout does not matter, every worker
        # draws the same group of masks, and each example picks one.
        side = batch.views[0].shape[-1] // self.backbone.patch_size
        group = self.config.mask_group or step.batch_size
        contexts, targets = draw_masks(side, self.config.blocks, group, step.rng)
        return choose(batch, "mask", contexts, targets)

    def encoder(self) -> nn.Module:
        """The teacher, whose features are the mean over its patches."""
        return self.teacher.network

    family = "teacher and student"
    separable = True
    any_size = False  # the predictor's positions are for one grid
    collapse_advice = "The teacher may follow too closely: raise method.momentum, or lower --lr."
    views = (View(crop=(0.3, 1), flip=0),)
    recipe = Recipe(
        epochs=600,
        backbone="vit_base_patch16_224",
        optimizer=Optimizer(
            name="adamw",
            lr=1e-3 / math.sqrt(8),
            lr_scaling="sqrt",
            final_lr=1e-6,
            warmup_epochs=40,
            weight_decay=0.04,
            final_weight_decay=0.4,
        ),
        momentum_batch=2048,
        # The reference has 128 images on each GPU.
        large=lambda setup: {"method": {"mask_group": 128, "predictor_depth": 12 if setup.large_vit else 6}},
        small={
            "backbone": "vit_tiny_patch16_224",
            "batch_size": 64,
            "optimizer": {"lr": 2e-3},
            "method": {"predictor_width": 64, "predictor_depth": 1, "predictor_heads": 2},
            "views": {"crop": (0.5, 1)},
        },
    )


def draw_masks(side: int, blocks: int, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """The patches of n contexts [n, C] and of their target blocks [n, blocks, T], where n is at most `count`.

    All blocks have one shape, and all contexts start from a square of one size. Only their places differ.
    """
    area_draw, aspect_draw, context_draw = torch.rand(3, generator=rng).tolist()
    area = (0.15 + 0.05 * area_draw) * side**2
    aspect = 0.75 + 0.75 * aspect_draw
    block_shape = torch.tensor([area * aspect, area / aspect]).sqrt().round().clamp(1, side - 1)
    longest_side = side - 1 if side > 4 else side
    context_side = min(round(side * math.sqrt(0.85 + 0.15 * context_draw)), longest_side)

    in_target = rectangles(side, block_shape, torch.rand(count, blocks, 2, generator=rng))  # [count, blocks, L]
    in_square = rectangles(side, torch.full((2,), context_side), torch.rand(count, 2, generator=rng))  # [count, L]
    in_context = in_square & ~in_target.any(1)

    # The reference draws again until more than 10 of 196 patches remain. Here the shorter contexts are dropped.
    lengths = in_context.sum(1)
    long_enough = lengths >= min(side**2 // 19 + 1, int(lengths.max()))
    shortest = max(int(lengths[long_enough].min()), 1)
    contexts = _first_true(in_context[long_enough], shortest)
    targets = _first_true(in_target[long_enough], int(block_shape.prod()))
    return contexts, targets


def _first_true(mask: Tensor, count: int) -> Tensor:
    """The positions [..., count] of the first true entries along the last dimension."""
    return mask.byte().argsort(dim=-1, descending=True, stable=True)[..., :count]

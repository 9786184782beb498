"""The masked autoencoder. b is the number of examples, L that of an image's patches, and p the side of a patch."""

import torch
from pydantic import Field, PositiveInt
from timm.layers import build_sincos2d_pos_embed
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from untaught.core import (
    FAST_MUON,
    Backbones,
    Batch,
    Data,
    Method,
    Optimizer,
    Recipe,
    Settings,
    Step,
    View,
    random_order,
)


class MAE(Method):
    """MAE (He et al., 2022): a ViT sees a quarter of the patches, and a small decoder draws the rest.

    With each target patch standardised by its own mean and variance:

        loss = mean (decoder(encoder(visible patches), mask tokens) - target)², over the masked patches
    """

    class Config(Settings):
        """The defaults are the paper's."""

        mask_ratio: float = Field(0.75, gt=0, lt=1)
        normalise_targets: bool = True
        decoder_width: int = Field(512, gt=0, multiple_of=4)
        decoder_depth: PositiveInt = 8
        decoder_heads: PositiveInt = 16

    decoder_positions: Tensor  # [L, decoder_width]

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone = backbone(vit=True)
        vit = self.backbone.model
        width = config.decoder_width
        patch_values = data.channels * self.backbone.patch_size**2

        self.decoder_in = nn.Linear(vit.embed_dim, width)
        self.mask_token = nn.Parameter(torch.randn(1, 1, width) * 0.02)
        blocks = [Block(width, config.decoder_heads, qkv_bias=True) for _ in range(config.decoder_depth)]
        self.decoder = nn.Sequential(*blocks, nn.LayerNorm(width, eps=1e-6), nn.Linear(width, patch_values))
        positions = build_sincos2d_pos_embed([data.image_size // self.backbone.patch_size] * 2, width)
        self.register_buffer("decoder_positions", positions, persistent=False)
        self.backbone.fix_positions()
        self._initialise_as_the_reference()

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """Each example's error, [b]."""
        (images,) = batch.views
        patches = _patchify(images, self.backbone.patch_size)  # [b, L, p·p·channels]
        L = patches.shape[1]
        order = random_order(batch, "mask", L)  # [b, L]: the visible patches first, and then the masked ones
        visible = max(int(L * (1 - self.config.mask_ratio)), 1)

        latent = self.backbone.tokens(images, keep=order[:, :visible])
        prediction = self._decode(latent, order, visible)

        target = patches.take_along_dim(order[:, visible:, None], 1)
        if self.config.normalise_targets:
            target = (target - target.mean(-1, keepdim=True)) / (target.var(-1, keepdim=True) + 1e-6).sqrt()
        return {"error": (prediction - target).square().mean((1, 2))}

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor:
        """The mean error."""
        return out["error"].mean()

    def _decode(self, latent: Tensor, order: Tensor, visible: int) -> Tensor:
        """The pixels of the masked patches, [b, L - visible, p·p·channels]."""
        b, L = order.shape
        prefix = self.backbone.model.num_prefix_tokens  # the class token and any registers
        encoded = self.decoder_in(latent)
        # The paper restores the patches' order. Attention ignores order, so here the positions are shuffled instead.
        patch_tokens = torch.cat([encoded[:, prefix:], self.mask_token.expand(b, L - visible, -1)], 1)
        tokens = torch.cat([encoded[:, :prefix], patch_tokens + self.decoder_positions[order]], 1)
        transformer = self.decoder[:-1]
        to_pixels = self.decoder[-1]
        return to_pixels(transformer(tokens)[:, prefix + visible :])

    def _initialise_as_the_reference(self) -> None:
        """Xavier's initialisation throughout, with the patch embedding counted as a linear layer."""
        vit = self.backbone.model
        for layer in self.modules():
            if isinstance(layer, nn.Linear) or layer is vit.patch_embed.proj:
                nn.init.xavier_uniform_(layer.weight.view(len(layer.weight), -1))
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                nn.init.zeros_(layer.bias)
        if vit.cls_token is not None:
            nn.init.normal_(vit.cls_token, std=0.02)

    family = "generative and pretext"
    separable = True
    any_size = False  # the decoder's positions are for one grid
    views = (View(crop=(0.2, 1), interpolation="bicubic"),)
    recipe = Recipe(
        epochs=1600,
        backbone="vit_base_patch16_224",
        optimizer=Optimizer(name="adamw", lr=1.5e-4, betas=(0.9, 0.95), weight_decay=0.05, warmup_epochs=40),
        small={
            "backbone": "vit_tiny_patch16_224",
            "recipe_epochs": 400,
            "optimizer": {"lr": 1e-3},
            "method": {"decoder_width": 128, "decoder_depth": 2, "decoder_heads": 4},
            "views": {"crop": (0.5, 1)},
        },
        fast={"optimizer": FAST_MUON | {"lr": 4e-3, "weight_decay": 0.1}},
    )


def _patchify(images: Tensor, p: int) -> Tensor:
    """From [b, channels, height, width] to [b, L, p·p·channels]."""
    grid = images.unfold(2, p, p).unfold(3, p, p)  # [b, channels, rows, columns, p, p]
    return grid.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)

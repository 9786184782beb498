"""MAE (He et al., 2022): a ViT sees a quarter of the patches, and a small decoder draws the rest.

b is the examples, L the patches, p their side.
"""

import torch
from pydantic import Field, PositiveInt
from timm.layers import build_sincos2d_pos_embed
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from untaught.core import Backbones, Batch, Data, Method, Optimizer, Recipe, Settings, Step, View, random_order


class MAE(Method):
    class Config(Settings):
        mask_ratio: float = Field(0.75, gt=0, lt=1)
        normalise_targets: bool = True
        decoder_width: int = Field(512, gt=0, multiple_of=4)
        decoder_depth: PositiveInt = 8
        decoder_heads: PositiveInt = 16

    family = "generative and pretext"
    separable, any_size = True, False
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
    )
    views = (View(crop=(0.2, 1), interpolation="bicubic"),)
    decoder_positions: Tensor

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone = backbone(vit=True)
        vit, width, p = self.backbone.model, config.decoder_width, self.backbone.patch_size
        self.prefix, grid = vit.num_prefix_tokens, vit.patch_embed.grid_size
        self.decoder_in = nn.Linear(vit.embed_dim, width)
        self.mask_token = nn.Parameter(torch.randn(1, 1, width) * 0.02)
        blocks = [Block(width, config.decoder_heads, qkv_bias=True) for _ in range(config.decoder_depth)]
        self.decoder = nn.Sequential(*blocks, nn.LayerNorm(width, eps=1e-6), nn.Linear(width, data.channels * p * p))
        self.register_buffer("decoder_positions", build_sincos2d_pos_embed(grid, width), persistent=False)
        self.backbone.fix_positions()
        for layer in self.modules():
            if isinstance(layer, nn.Linear) or layer is vit.patch_embed.proj:
                nn.init.xavier_uniform_(layer.weight.view(len(layer.weight), -1))
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                nn.init.zeros_(layer.bias)
        if vit.cls_token is not None:
            nn.init.normal_(vit.cls_token, std=0.02)

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        (images,), p = batch.views, self.backbone.patch_size
        patches = images.unfold(2, p, p).unfold(3, p, p).permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)
        b, L = patches.shape[:2]
        shuffled = random_order(batch, "mask", L)
        kept = max(int(L * (1 - self.config.mask_ratio)), 1)
        keep, masked = shuffled[:, :kept], shuffled[:, kept:]

        seen = self.decoder_in(self.backbone.tokens(images, keep))
        # Attention ignores order, so the tokens stay shuffled and their positions follow them.
        x = torch.cat([seen[:, self.prefix :], self.mask_token.expand(b, L - kept, -1)], 1)
        x = torch.cat([seen[:, : self.prefix], x + self.decoder_positions[shuffled]], 1)
        prediction = self.decoder[-1](self.decoder[:-1](x)[:, self.prefix + kept :])

        target = patches.take_along_dim(masked[..., None], 1)
        if self.config.normalise_targets:
            target = (target - target.mean(-1, keepdim=True)) / (target.var(-1, keepdim=True) + 1e-6).sqrt()
        return {"error": (prediction - target).square().mean((1, 2))}

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor:
        return out["error"].mean()

"""ViTs with rotary positions or registers, against timm's own forward pass."""

import pytest
import torch

from untaught.core import Backbones
from untaught.core.backbones.backbone import BackboneSettings

DINOV3 = "vit_small_patch16_dinov3"
# LayerScale starts near zero, where the blocks and their rotations would hardly change the tokens.
TINY = {"patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2, "init_values": 1.0}


def build(name, **wishes):
    backbone = Backbones(BackboneSettings(name=name, **TINY), image_size=16)(vit=True, **wishes)
    for block in backbone.model.blocks:  # Sharp attention depends on the positions.
        torch.nn.init.normal_(block.attn.qkv.weight, std=0.3)
    return backbone


@pytest.mark.parametrize("name", [DINOV3, "vit_small_patch16_rope_mixed_ape_224", "vit_small_patch14_reg4_dinov2"])
def test_kept_patches_keep_their_positions_and_blocks_run_in_parts(name):
    backbone, images = build(name), torch.randn(2, 3, 12, 20)
    vit, prefix = backbone.model, backbone.model.num_prefix_tokens
    x, rotations = backbone.embed_patches(images)
    in_parts = backbone.run_blocks(backbone.run_blocks(x, rotations, stop=-1), rotations, start=-1)
    torch.testing.assert_close(vit.norm(in_parts), vit.forward_features(images))

    # Dropping a patch is the same as letting no token attend to it.
    keep = torch.tensor([[14, 0, 5, 6], [3, 1, 9, 12]])
    kept_tokens = torch.cat([torch.arange(prefix).expand(2, -1), prefix + keep], 1)
    mask = torch.full((2, prefix + 15), -torch.inf).scatter(1, kept_tokens, 0)
    expected = vit.forward_features(images, attn_mask=mask[:, None, None]).take_along_dim(kept_tokens[..., None], 1)
    torch.testing.assert_close(backbone.tokens(images, keep), expected, atol=1e-4, rtol=1e-4)

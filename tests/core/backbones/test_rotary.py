"""ViTs with rotary positions or registers, against timm's own forward pass and transformers' DINOv3."""

from contextlib import closing

import pytest
import torch
from support import train, trainer

from untaught.core import Backbones, UserError, layer_decay, load_encoder
from untaught.core.backbones.backbone import BackboneSettings
from untaught.core.backbones.pretrained import Pretrained

DINOV3 = "vit_small_patch16_dinov3"
# LayerScale starts near zero, where the blocks and their rotations would hardly change the tokens.
TINY = {"patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2, "init_values": 1.0}


def build(name):
    backbone = Backbones(BackboneSettings(name=name, authors_pooling=True, **TINY), image_size=16)(vit=True)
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


def test_dinov3_gives_the_features_that_transformers_does():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.DINOv3ViTConfig(patch_size=4, num_register_tokens=4, initializer_range=0.3, **sizes)
    theirs, ours = transformers.DINOv3ViTModel(config).eval(), build(DINOV3)
    embeddings, vit = theirs.embeddings, ours.model
    vit.cls_token, vit.reg_token = embeddings.cls_token, embeddings.register_tokens
    vit.patch_embed.proj = embeddings.patch_embeddings
    for block, layer in zip(vit.blocks, theirs.model.layer, strict=True):  # Norms and LayerScale start alike.
        attention = layer.attention
        block.attn.qkv.weight.data = torch.cat([getattr(attention, f"{name}_proj").weight for name in "qkv"])
        block.attn.proj, block.mlp.fc1, block.mlp.fc2 = attention.o_proj, layer.mlp.up_proj, layer.mlp.down_proj
    images = torch.randn(2, 3, 12, 20)
    expected = theirs(images)
    torch.testing.assert_close(ours.tokens(images), expected.last_hidden_state, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours(images), expected.pooler_output, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [DINOV3, "vit_small_patch14_reg4_dinov2"])
def test_registers_learn_as_slowly_as_the_patch_embedding(name):
    vit = build(name).model
    scales = {weight: rule.lr_scale for rule in layer_decay(vit, 0.5) for weight in rule.target}
    assert scales[vit.reg_token] == scales[vit.patch_embed.proj.weight] == scales[vit.blocks[0].attn.qkv.weight] / 2


def test_dinov3s_attention_biases_are_dropped_only_if_they_are_zero(tmp_path):
    backbone = build(DINOV3)
    weights = backbone.model.state_dict() | {"blocks.1.attn.qkv.bias": torch.zeros(96)}
    weights["storage_tokens"] = weights.pop("reg_token")  # The authors' name, by which timm knows their files.
    torch.save(weights, tmp_path / "zero.pth")
    Pretrained(str(tmp_path / "zero.pth")).load_backbones([backbone])
    torch.save(weights | {"blocks.1.attn.qkv.bias": torch.ones(96)}, tmp_path / "biased.pth")
    with pytest.raises(UserError, match=f"{DINOV3}_qkvb"):
        Pretrained(str(tmp_path / "biased.pth")).load_backbones([backbone])


def test_new_runs_take_the_class_token_and_older_ones_keep_the_mean(images, tmp_path):
    x = torch.randn(2, 3, 16, 16)
    # A config or an encoder from before the setting existed has its default, which is false.
    for older in ({}, {"authors_pooling": False}):
        run = train(images, tmp_path / str(len(older)), backbone={"name": DINOV3, **TINY, **older}, max_steps=0)["run"]
        continued = trainer(images, tmp_path / "continued", backbone=DINOV3, init=run).method.backbone
        for backbone in (load_encoder(run).network, continued):
            tokens = backbone.tokens(x)
            torch.testing.assert_close(backbone(x), tokens[:, 5:].mean(1) if older else tokens[:, 0])
    assert not BackboneSettings(name=DINOV3).authors_pooling


@pytest.mark.parametrize("method", ["mae", "ijepa", "ibot", "esvit"])
def test_patch_methods_train_every_weight_of_a_rotary_vit(images, tmp_path, method):
    more = {"backbone": {"name": DINOV3, **TINY}, "activation_checkpointing": True}
    loop = trainer(images, tmp_path, {"name": method}, **more)
    with closing(loop.batches()) as steps:
        loop.engine.accumulate_gradients(next(steps), loop.clock)
    vit = loop.method.backbone.model
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in vit.parameters())
    assert vit.global_pool == ("avg" if method == "ijepa" else "token")

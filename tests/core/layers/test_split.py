"""A backbone's top, run on its trunk's output, against the model's own forward pass."""

import pytest
import torch
from support import TINY_VIT
from torch import nn

from untaught.core import Backbones, Split, UserError
from untaught.core.backbones.backbone import BackboneSettings

BACKBONES = {
    "vit": TINY_VIT,
    "registers": {**TINY_VIT, "name": "vit_small_patch14_reg4_dinov2", "init_values": 1.0},
    "rotary": {**TINY_VIT, "name": "vit_small_patch16_dinov3", "init_values": 1.0},
    "swin": {"name": "swin_tiny_patch4_window7_224", "embed_dim": 12, "depths": [2, 2], "num_heads": [1, 2]},
    "resnet": {"name": "resnet10t", "channels": [8, 8, 16, 16], "stem_width": 8},
    "convnext": {"name": "convnext_atto", "dims": [8, 8, 16, 16], "depths": [1, 1, 2, 1]},
    "plain stack": {"name": "convnet_tiny"},
}


def build(settings):
    return Backbones(BackboneSettings.parse(settings), 32)().eval()


@pytest.mark.parametrize("name", BACKBONES)
def test_the_top_gives_the_models_own_features(name):
    backbone = build(BACKBONES[name])
    split = Split(backbone)
    for count in (1, 2, 5):
        images = torch.randn(count, 3, 32, 32)
        inside = split.look_inside(images)
        torch.testing.assert_close(split.run_top(inside.trunk, (3, 32, 32)), backbone(images))
        assert inside.features.equal(backbone(images)) and len(inside.middle) == count
        torch.testing.assert_close(split.run_top_dense(inside.trunk, (3, 32, 32))[1], inside.patches)
        torch.testing.assert_close(inside.patches, backbone.dense(images)[1].flatten(1, 2))

    split.freeze_trunk()
    frozen = {weight for weight in backbone.parameters() if not weight.requires_grad}
    assert frozen == set(split.trunk_weights()) and 0 < len(frozen) < len(list(backbone.parameters()))
    assert split.drops_patches == (name in ("vit", "registers"))


def test_the_middle_is_described_by_the_moments_of_its_normalised_patches():
    backbone = build(TINY_VIT)
    images = torch.randn(3, 3, 32, 32)
    tokens = backbone.run_blocks(*backbone.embed_patches(images), stop=1)[:, 1:].double()
    patches = (tokens - tokens.mean(2, keepdim=True)) / (tokens.var(2, correction=0, keepdim=True) + 1e-5).sqrt()
    inside = Split(backbone).look_inside(images)
    expected = patches.mean(1).float(), patches.std(1, correction=0).float()
    torch.testing.assert_close((inside.middle, inside.spread), expected)


def test_a_path_around_the_cut_fails_and_does_not_broadcast():
    backbone = build({"name": "convnet_tiny"})
    layers = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(3))
    backbone.model = layers
    layers.forward = lambda x: (layers[2](layers[1](layers[0](x))) + x).mean((2, 3))
    split = Split(backbone)
    with pytest.raises(RuntimeError, match="size"):
        split.run_top(split.look_inside(torch.randn(4, 3, 32, 32)).trunk, (3, 32, 32))


def test_more_blocks_than_there_are_is_refused():
    with pytest.raises(UserError, match="has 2 blocks"):
        Split(build(TINY_VIT), 3)

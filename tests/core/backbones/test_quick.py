"""`convnet_quick` and its fixed stem."""

import pytest
import torch
from scipy.fft import dctn
from support import trainer

from untaught.core.backbones.timm_additions import ConvNetQuick


@pytest.mark.parametrize(("channels", "stride"), [(3, 2), (1, 2), (13, 4)])
def test_the_stem_gives_the_lowest_cosine_coefficients_with_both_signs(channels, stride):
    positive, negative = ConvNetQuick(channels, stem_stride=stride)[0].weight.double().chunk(2)
    spectra = torch.from_numpy(dctn(positive.numpy(), axes=(1, 2, 3), norm="ortho")).flatten(1)
    chosen = spectra.argmax(1)
    torch.testing.assert_close(spectra, torch.eye(spectra.shape[1]).double()[chosen], atol=1e-5, rtol=0)
    assert len(set(chosen.tolist())) == len(chosen) and negative.equal(-positive)
    assert set(range(0, spectra.shape[1], (2 * stride) ** 2)) <= set(chosen.tolist())  # No channel's mean is lost.


def test_its_filters_start_as_diracs_and_its_features_are_standardised():
    network = ConvNetQuick(widths=[40, 16], depths=[0, 1])
    for block in (layer for layer in network if hasattr(layer, "conv")):
        passing = block.conv.weight[: block.conv.in_channels]
        assert passing.equal(torch.nn.init.dirac_(torch.empty_like(passing)))
    images = torch.randn(32, 3, 14, 22)
    features = network.forward_head(network.forward_features(images))
    assert features.equal(network(images))
    torch.testing.assert_close(features.var(0, correction=0), torch.ones(16), atol=0.01, rtol=0)


def test_training_moves_every_weight_but_the_stem(images, tmp_path):
    loop = trainer(images, tmp_path, backbone={"name": "convnet_quick", "widths": [8, 16], "depths": [1, 0]}, fast=True)
    before = {name: weight.clone() for name, weight in loop.method.backbone.model.named_parameters()}
    assert len(list(loop.steps())) == 3
    after = loop.method.backbone.model.named_parameters()
    assert [name for name, weight in after if weight.equal(before[name])] == ["0.weight"]

"""A fused ConvNet against the original in float64, and the cases in which the original must run."""

import copy

import pytest
import timm
import torch
from torch import nn

from untaught.core.assembly.encoder import Encoder, evaluation_view
from untaught.core.evaluation import features
from untaught.core.evaluation.fused_convnet import fuse_convnet, round_balanced
from untaught.core.hardware.precision import autocast
from untaught.data_pipeline.decoding.normalisation import Normalisation
from untaught.data_pipeline.sources.discovery import open_index

CPU = torch.device("cpu")


def with_statistics(network):
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                tensor.data.uniform_(0.5, 1.5)
    return network.eval()


def fused_or_skip(network, precision, image_size=32):
    if fuse_convnet(nn.BatchNorm2d(1).eval(), precision, 32) is None:
        pytest.skip(f"this CPU has no oneDNN kernels for {precision}")
    return fuse_convnet(network, precision, image_size)


@pytest.mark.parametrize(
    ("precision", "size", "tolerance"), [("fp32", 32, 1e-5), ("bf16", 32, 3e-2), ("bf16", 224, 3e-2)]
)
@pytest.mark.parametrize(
    ("name", "arguments"), [("resnet10t", {"channels": (8, 8, 16, 16)}), ("test_efficientnet", {})]
)
@torch.no_grad()
def test_a_fused_network_gives_the_same_features_and_has_no_batch_norm(name, arguments, precision, size, tolerance):
    network = with_statistics(timm.create_model(name, num_classes=0, **arguments))
    exact = copy.deepcopy(network).double()
    fused = fused_or_skip(network, precision, size)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in fused.modules())
    for shape in [(2, 3, 32, 32), (5, 3, 32, 32), (1, 3, 32, 32), (2, 3, 18, 40)]:
        images = torch.randn(shape)
        with autocast(CPU, precision):
            found = fused(images)
        expected = exact(images.double())
        assert (found - expected).norm() < tolerance * expected.norm()
    torch.testing.assert_close(network.state_dict(), exact.float().state_dict(), rtol=0, atol=0)


def test_balanced_rounding_keeps_the_sum_of_each_filter():
    weight = torch.randn(16, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    errors = round_balanced(weight, torch.bfloat16).double() - weight
    usual = weight.bfloat16().double() - weight
    assert errors.sum((2, 3)).norm() < usual.sum((2, 3)).norm() / 20
    assert errors.norm() < 2 * usual.norm()


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, images):
        return self.norm(self.convolution(images)).relu().mean((2, 3))


class Branching(Plain):
    def forward(self, images):
        return super().forward(images if images.sum() > -1e9 else -images)


class MisleadsTheTracer(Plain):
    def forward(self, images):
        return super().forward(images if isinstance(images, torch.Tensor) else -images)


@pytest.mark.parametrize(("kind", "is_fused"), [(Plain, True), (Branching, False), (MisleadsTheTracer, False)])
def test_embedding_fuses_only_what_keeps_its_features(photos, monkeypatch, kind, is_fused):
    def embed():
        batches = features.stream_outputs(encoder, index, torch.arange(24), "torch", CPU, "fp32", print)
        return [torch.cat(column) for column in zip(*batches, strict=True)]

    fused_or_skip(Plain(), "fp32")
    encoder = Encoder(with_statistics(kind()), Normalisation(), evaluation_view(16), {"backbone": {"name": "own"}})
    index, threads = open_index(photos), torch.get_num_threads()
    monkeypatch.setitem(features._PIXELS_PER_BATCH, "cpu", 5 * 16**2)
    expected = embed()

    used, outputs = [], features._outputs
    monkeypatch.setattr(features, "_FEWEST_PIXELS_TO_FUSE", 0)
    monkeypatch.setattr(features, "_outputs", lambda *given, **named: used.append(given[1]) or outputs(*given, **named))
    torch.testing.assert_close(embed(), expected)
    assert (used[-1] is not encoder.network) == is_fused
    assert torch.get_num_threads() == threads

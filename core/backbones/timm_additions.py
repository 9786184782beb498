"""Our additions to timm's networks. It imports timm and PyTorch alone, since exports carry a copy of it."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import product
from typing import Any

import timm
import torch
from timm.layers import BatchNormAct2d, GroupNormAct
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

TINY = "convnet_tiny"
QUICK = "convnet_quick"
VECTOR_NETWORK = "mlp"
# For each name, timm's model and the factor by which it is widened.
WIDE_RESNETS = {"resnet50x2": ("resnet50", 2), "resnet50x4": ("resnet50", 4), "resnet200x2": ("resnet200", 2)}


def build(name: str, **arguments: Any) -> Any:
    """One of the networks in this file or any of timm's, without a classifier."""
    if name == TINY:
        return ConvNetTiny(**arguments)
    if name == QUICK:
        return ConvNetQuick(**arguments)
    if name == VECTOR_NETWORK:
        return VectorNetwork(**arguments)
    if name in WIDE_RESNETS:
        narrow_name, factor = WIDE_RESNETS[name]
        return _wide_resnet(narrow_name, factor, **arguments)
    return timm.create_model(name, num_classes=0, **arguments)


def adapt(model: Any, small_stem: bool, batch_norm: bool) -> Any:
    """Makes, in place, the changes for which timm has no argument. Returns the model."""
    if small_stem:
        _keep_resolution(model)
    if not batch_norm:
        _normalise_each_image(model)
    return model


def with_classifier(model: Any, outputs: int) -> Any:
    """The model with a new last layer: in timm's own place for one, or else as `fc`. With 0 outputs it gets none."""
    if not outputs:
        return model
    if hasattr(model, "reset_classifier"):
        model.reset_classifier(outputs)
        return model
    return nn.Sequential(OrderedDict(encoder=model, fc=nn.Linear(model.num_features, outputs)))


def first_convolution(model: nn.Module) -> tuple[str, nn.Conv2d] | None:
    """The name and the layer of the convolution that sees the images, or None if the model has none."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d):
            return name, layer
    return None


def _wide_resnet(name: str, factor: int, **arguments: Any) -> nn.Module:
    """Every layer is wider, as in SimCLR and BYOL."""
    channels = tuple(factor * width for width in (64, 128, 256, 512))
    model = timm.create_model(name, num_classes=0, channels=channels, **arguments)

    # timm leaves the stem at 64 channels, so the stem and the two layers that read it are replaced.
    stem_width = channels[0]
    model.bn1 = nn.BatchNorm2d(stem_width)
    stem = model.conv1
    model.conv1 = _resnet_convolution(stem.in_channels, stem_width, stem.kernel_size[0], stem.stride[0])
    for path in ("layer1.0.conv1", "layer1.0.downsample.0"):
        old = model.get_submodule(path)
        model.set_submodule(path, _resnet_convolution(stem_width, old.out_channels, old.kernel_size[0], old.stride[0]))
    return model


def _resnet_convolution(in_channels: int, out_channels: int, size: int, stride: int) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, out_channels, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def _keep_resolution(model: Any) -> None:
    """Gives the first convolution stride 1. A ResNet gets the usual CIFAR stem: 3 × 3, with no pooling."""
    name, stem = first_convolution(model)  # type: ignore[misc]
    has_pooling = hasattr(model, "maxpool")
    if has_pooling and stem.kernel_size == (7, 7):
        stem = _resnet_convolution(stem.in_channels, stem.out_channels, size=3, stride=1)
        model.set_submodule(name, stem)
    stem.stride = (1, 1)
    if has_pooling:
        model.maxpool = nn.Identity()


def _normalise_each_image(model: nn.Module) -> None:
    """Puts LayerNorm over channels and positions in the place of every BatchNorm, with the same scale and shift."""
    for name, old in list(model.named_modules()):
        if not isinstance(old, _BatchNorm):
            continue
        kind = GroupNormAct if isinstance(old, BatchNormAct2d) else nn.GroupNorm
        new = kind(num_channels=old.num_features, num_groups=1, affine=old.affine)
        new.weight = old.weight
        new.bias = old.bias
        for child_name, child in old.named_children():  # timm's layer holds its activation.
            new.add_module(child_name, child)
        model.set_submodule(name, new)


class _PooledConvNet(nn.Sequential):
    """Layers and a global average, with as much of timm's interface as a `Backbone` uses."""

    def __init__(self, layers: Sequence[nn.Module], feature_info: list[dict[str, Any]]) -> None:
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.num_features = feature_info[-1]["num_chs"]
        self.feature_info = feature_info
        self._head_starts_at = len(layers)

    def forward_features(self, x: Tensor) -> Tensor:
        """The feature map [b, num_features, rows, columns], before pooling."""
        for layer in list(self)[: self._head_starts_at]:
            x = layer(x)
        return x

    def forward_head(self, x: Tensor) -> Tensor:
        """Pools the feature map to [b, num_features]."""
        for layer in list(self)[self._head_starts_at :]:
            x = layer(x)
        return x


class ConvNetTiny(_PooledConvNet):
    """Four convolutions."""

    def __init__(self, in_chans: int = 3) -> None:
        layers: list[nn.Module] = []
        feature_info = []
        for number, width in enumerate((32, 64, 128, 256)):
            stride = 1 if number == 0 else 2
            layers.append(nn.Conv2d(in_chans, width, 3, stride, padding=1, bias=False))
            layers.append(nn.BatchNorm2d(width))
            layers.append(nn.ReLU(inplace=True))
            feature_info.append({"module": str(len(layers) - 1), "num_chs": width, "reduction": 2**number})
            in_chans = width
        super().__init__(layers, feature_info)


class ConvNetQuick(_PooledConvNet):
    """A shallow residual network behind a fixed whitening stem, which learns much in few operations.

    Each stage has one convolution to its width, and then `depths` residual ones. All but the first halve the map
    before that. The pooled features are standardised, so that no channel outweighs the others in a cosine.
    """

    def __init__(
        self,
        in_chans: int = 3,
        widths: Sequence[int] = (64, 128, 256),
        depths: Sequence[int] = (0, 1, 0),
        stem_stride: int = 2,
    ) -> None:
        if len(widths) != len(depths) or stem_stride not in (2, 4, 8):
            raise ValueError("it needs one depth for each width, and a stem_stride of 2, 4 or 8")
        layers = _whitening_stem(in_chans, stem_stride)
        channels = layers[0].out_channels
        feature_info = []
        for number, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            if number:
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
            layers.append(_ConvBlock(channels, width))
            layers += [_ConvBlock(width, width, residual=True) for _ in range(depth)]
            reduction = stem_stride * 2**number
            feature_info.append({"module": str(len(layers) - 1), "num_chs": width, "reduction": reduction})
            channels = width
        super().__init__(layers, feature_info)
        self.append(nn.BatchNorm1d(channels, affine=False))


class _ConvBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, residual: bool = False) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)
        self.act = nn.ReLU(inplace=True)
        self.residual = residual
        # The first filters start by passing their channels on, as `nn.init.dirac_` sets them in a slow loop.
        passing = self.conv.weight.detach()[:in_channels].zero_()
        passing[:, :, 1, 1].diagonal().fill_(1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.act(self.norm(self.conv(x)))
        return x + y if self.residual else y


def _whitening_stem(in_channels: int, stride: int) -> list[Any]:
    """Fixed filters whose outputs are nearly uncorrelated on images, scaled to equal variance.

    Each filter also appears negated, so that the ReLU loses nothing.
    """
    filters = _cosine_filters(in_channels, side=2 * stride, count=max(8 * stride, 2 * in_channels))
    convolution = nn.Conv2d(in_channels, 2 * len(filters), 2 * stride, stride, padding=stride // 2, bias=False)
    convolution.weight = nn.Parameter(torch.cat([filters, -filters]), requires_grad=False)
    # The large eps keeps the faintest frequencies, which are mostly noise, from being amplified.
    return [convolution, nn.BatchNorm2d(2 * len(filters), eps=0.02, affine=False), nn.ReLU(inplace=True)]


def _cosine_filters(channels: int, side: int, count: int) -> Tensor:
    """[count, channels, side, side]: the filters of the cosine basis that usually vary most on images.

    That basis is close to the principal components of image patches, and needs no data.
    """

    def usual_variance(frequencies: tuple[int, ...]) -> float:
        colour, vertical, horizontal = frequencies
        return (0.08 if colour else 1) / (0.125 + vertical**2 + horizontal**2) ** 1.3

    def waves(length: int, frequencies: Sequence[int]) -> Tensor:
        angles = torch.tensor(frequencies)[:, None] * (torch.arange(length) + 0.5) * math.pi / length
        return nn.functional.normalize(angles.cos(), dim=1)

    ordered = sorted(product(range(channels), range(side), range(side)), key=usual_variance, reverse=True)
    colours, verticals, horizontals = zip(*ordered[:count], strict=True)
    return torch.einsum("fc,fy,fx->fcyx", waves(channels, colours), waves(side, verticals), waves(side, horizontals))


class VectorNetwork(nn.Module):
    """An MLP for items that are feature vectors.

    `parts` are the lengths of consecutive parts of a vector, such as its image and audio features. Each part gets an
    MLP of its own, and their outputs are multiplied.
    """

    def __init__(self, in_chans: int = 3, hidden: int = 1024, depth: int = 1, parts: list[int] | None = None) -> None:
        super().__init__()
        self.num_features = hidden
        self.parts = list(parts or [in_chans])
        if sum(self.parts) != in_chans or depth < 1:
            raise ValueError(f"its parts must add up to {in_chans}, and its depth must be at least 1")
        self.towers = nn.ModuleList(_tower(part, hidden, depth) for part in self.parts)

    def forward(self, x: Tensor) -> Tensor:
        """From vectors [b, in_chans] to features [b, hidden]."""
        parts = x.split(self.parts, 1)
        outputs = [tower(part) for tower, part in zip(self.towers, parts, strict=True)]
        return torch.stack(outputs).prod(0)


def _tower(in_width: int, hidden: int, depth: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(depth):
        layers += [nn.Linear(in_width, hidden), nn.GELU()]
        in_width = hidden
    return nn.Sequential(*layers)

"""From a backbone's name to a network: a plugin, any timm model, or one of a few of our own."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from timm.layers import BatchNormAct2d, GroupNormAct
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from untaught.core.extensions import BACKBONES, names_a_file
from untaught.core.surgery import replace_layers
from untaught.data_pipeline.errors import UserError, did_you_mean

TINY = "convnet_tiny"
WIDE_RESNETS = {"resnet50x2": ("resnet50", 2), "resnet50x4": ("resnet50", 4), "resnet200x2": ("resnet200", 2)}


def is_plugin(name: str) -> bool:
    return names_a_file(name) or name.lower() in BACKBONES.names()


def _builder(name: str) -> Callable[..., Any]:
    built_in = name in (TINY, *WIDE_RESNETS) or timm.is_model(name)
    if is_plugin(name):
        if built_in:
            raise UserError(f"An installed package provides the backbone {name}, which is a built-in name. Rename it.")
        return BACKBONES.load(name)
    if not built_in:
        own = [TINY, *WIDE_RESNETS, *BACKBONES.names()]
        raise UserError(
            f"Unknown backbone {name!r}.{did_you_mean(name, [*own, *timm.list_models()])} "
            f"Use {', '.join(own)}, any name in timm.list_models(), or file.py:Class."
        )
    if name in WIDE_RESNETS:
        return partial(_wide_resnet, *WIDE_RESNETS[name])
    return ConvNetTiny if name == TINY else partial(timm.create_model, name, num_classes=0)


def create(name: str, arguments: dict[str, Any]) -> Any:
    build = _builder(name)
    try:
        return build(**arguments)
    except (TypeError, ValueError, AssertionError, RuntimeError) as error:
        raise UserError(f"Cannot build the backbone {name} with {arguments}: {error}") from error


def examine(name: str) -> tuple[type, set[str]]:
    """The network's class, and the arguments that it is known to take."""
    if is_plugin(name):
        build = _builder(name)
        return build if isinstance(build, type) else nn.Module, set(inspect.signature(build).parameters)
    with torch.device("meta"):
        kind = type(create(name, {}))
    return kind, {"in_chans", *(key for base in kind.__mro__ for key in inspect.signature(base).parameters)}


def _wide_resnet(name: str, factor: int, **arguments: Any) -> nn.Module:
    """Every layer is wider, as in SimCLR and BYOL. timm leaves the stem at 64 channels."""
    channels = tuple(factor * width for width in (64, 128, 256, 512))
    model = timm.create_model(name, num_classes=0, channels=channels, **arguments)
    model.bn1 = nn.BatchNorm2d(channels[0])
    for path in ("conv1", "layer1.0.conv1", "layer1.0.downsample.0"):
        old = model.get_submodule(path)
        before, after = (old.in_channels, channels[0]) if path == "conv1" else (channels[0], old.out_channels)
        model.set_submodule(path, _resnet_convolution(before, after, old.kernel_size[0], old.stride[0]))
    return model


def _resnet_convolution(before: int, after: int, size: int, stride: int) -> nn.Conv2d:
    layer = nn.Conv2d(before, after, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def first_convolution(model: nn.Module) -> tuple[str, nn.Conv2d] | None:
    return next(((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)), None)


def keep_resolution(model: Any) -> None:
    """Gives the first convolution stride 1; a ResNet gets the usual CIFAR stem, 3×3 with no pooling."""
    name, first = first_convolution(model)  # type: ignore[misc]
    if first.kernel_size == (7, 7) and hasattr(model, "maxpool"):
        first = _resnet_convolution(first.in_channels, first.out_channels, size=3, stride=1)
        model.set_submodule(name, first)
    first.stride = (1, 1)
    if hasattr(model, "maxpool"):
        model.maxpool = nn.Identity()


def normalise_each_image(model: nn.Module) -> None:
    """Puts LayerNorm over channels and positions in the place of every BatchNorm, with the same scale and shift."""

    def substitute(name: str, layer: nn.Module) -> nn.Module | None:
        if not isinstance(layer, _BatchNorm):
            return None
        kind = GroupNormAct if isinstance(layer, BatchNormAct2d) else nn.GroupNorm
        new = kind(num_channels=layer.num_features, num_groups=1, affine=layer.affine)
        new.weight, new.bias = layer.weight, layer.bias
        for child_name, child in layer.named_children():
            new.add_module(child_name, child)
        return new

    replace_layers(model, substitute)


class ConvNetTiny(nn.Sequential):
    """Four convolutions, with as much of timm's interface as a `Backbone` uses."""

    def __init__(self, in_chans: int = 3) -> None:
        layers: list[nn.Module] = []
        stages = []
        for number, width in enumerate((32, 64, 128, 256)):
            convolution = nn.Conv2d(in_chans, width, 3, 2 if number else 1, 1, bias=False)
            layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(True)]
            stages.append({"module": str(len(layers) - 1), "num_chs": width, "reduction": 2**number})
            in_chans = width
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.num_features, self.feature_info = in_chans, stages

    def forward_features(self, x: Tensor) -> Tensor:
        for layer in list(self)[:-2]:
            x = layer(x)
        return x

    def forward_head(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))

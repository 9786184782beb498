"""Freezing the early part of a backbone, so that only its last blocks train."""

from timm.layers import DropPath
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from untaught.core.backbones.backbone import Backbone
from untaught.core.layers.replace import repeated_blocks
from untaught.data_pipeline.base.errors import UserError


def freeze_all_but_last(backbone: Backbone, blocks: int) -> None:
    """Freezes everything before the last `blocks` residual or transformer blocks. Call it before training starts.

    The frozen part has no gradients and no optimizer state. It computes in training what it does in evaluation:
    its BatchNorm keeps its statistics, and it drops no paths.
    """
    layers = list(backbone.model.modules())
    starts = first_layers_of_blocks(backbone)
    if not 0 < blocks <= len(starts):
        raise UserError(f"{backbone.settings.name} has {len(starts)} blocks, so its last {blocks} cannot be trained.")
    # A module comes before its children, so a ViT's class token and positions are among these.
    for layer in layers[: layers.index(starts[-blocks])]:
        for parameter in layer.parameters(recurse=False):
            parameter.requires_grad_(False)
        if isinstance(layer, _BatchNorm):
            layer.keeps_statistics = True  # type: ignore[assignment]  # `GroupedBatchNorm` takes this over.
        elif isinstance(layer, DropPath):
            layer.drop_prob = 0.0


def first_layers_of_blocks(backbone: Backbone) -> list[nn.Module]:
    """In a plain stack of layers, each convolution or linear layer begins a block."""
    plain_layers = [layer for layer in backbone.model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    return repeated_blocks(backbone.model) or list(plain_layers)

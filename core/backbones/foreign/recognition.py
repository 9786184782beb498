"""From the shapes of weights under timm's names to the backbone's settings, for ViTs and ResNets."""

import math
from typing import Any

from untaught.core.backbones.foreign.tensor_files import Weights

Architecture = dict[str, Any]  # The `backbone` settings: a timm model's name, and arguments for it.

# By a ViT's width and depth, its size and its number of heads, which no shape shows.
_VITS = {
    (192, 12): ("tiny", 3),
    (384, 12): ("small", 6),
    (768, 12): ("base", 12),
    (1024, 24): ("large", 16),
    (1280, 32): ("huge", 16),
    (1536, 40): ("giant", 24),
}
_MOCO_V3_PREFIX = "base_encoder"
_MOCO_V3_SMALL_HEADS = 12  # Its ViT-S has twice the usual number.
_VIT_TENSORS = {
    "pos_embed",
    "patch_embed.proj.weight",
    "blocks.0.attn.qkv.weight",
    "blocks.0.mlp.fc1.weight",
    "blocks.0.mlp.fc2.weight",
}
# By the blocks in each stage, whether they are bottlenecks, and the channels (out, in) of the first 3 × 3 convolution.
_RESNETS: dict[tuple[tuple[int, ...], bool, tuple[int, int]], str] = {
    ((2, 2, 2, 2), False, (64, 64)): "resnet18",
    ((3, 4, 6, 3), False, (64, 64)): "resnet34",
    ((2, 2, 2, 2), True, (64, 64)): "resnet26",
    ((3, 4, 6, 3), True, (64, 64)): "resnet50",
    ((3, 4, 23, 3), True, (64, 64)): "resnet101",
    ((3, 8, 36, 3), True, (64, 64)): "resnet152",
    ((3, 4, 6, 3), True, (128, 128)): "wide_resnet50_2",
    ((3, 4, 23, 3), True, (128, 128)): "wide_resnet101_2",
    ((3, 4, 6, 3), True, (128, 4)): "resnext50_32x4d",
    ((3, 4, 23, 3), True, (256, 8)): "resnext101_32x8d",
}


def recognise(weights: Weights, prefix: str) -> Architecture | None:
    """A ViT or ResNet of a standard size, or None. `prefix` is where the weights were in their file."""
    if not weights.keys() >= _VIT_TENSORS:
        return standard_resnet(weights)
    size, heads = _VITS.get(_width_and_depth(weights), (None, 0))
    if size == "small" and _MOCO_V3_PREFIX in prefix:
        heads = _MOCO_V3_SMALL_HEADS
    return vit_with_heads(weights, heads) if size else None


def standard_resnet(weights: Weights) -> Architecture | None:
    """One with a 3 × 3 stem is taken for the usual variant for CIFAR, which has stride 1 and no pooling."""
    if not {"conv1.weight", "layer1.0.conv2.weight"} <= weights.keys():
        return None
    depths = tuple(_count(weights, f"layer{stage}") for stage in range(1, 5))
    out_channels, in_channels = weights["layer1.0.conv2.weight"].shape[:2]
    name = _RESNETS.get((depths, "layer1.0.conv3.weight" in weights, (out_channels, in_channels)))
    return {"name": name, "small_stem": weights["conv1.weight"].shape[-1] == 3} if name else None


def vit_with_heads(weights: Weights, heads: int) -> Architecture | None:
    """The ViT that these weights fit, or None if they are no plain ViT's."""
    if not weights.keys() >= _VIT_TENSORS:
        return None
    width, depth = _width_and_depth(weights)
    hidden = len(weights["blocks.0.mlp.fc1.weight"])
    architecture = {
        "name": _vit_name(weights),
        "patch_size": weights["patch_embed.proj.weight"].shape[-1],
        "embed_dim": width,
        "depth": depth,
        "num_heads": heads,
        "mlp_ratio": (hidden + 0.5) / width if hidden % width else hidden // width,  # timm rounds the product down.
    }
    if "blocks.0.attn.qkv.bias" not in weights:
        architecture["qkv_bias"] = False
    if "blocks.0.ls1.gamma" in weights:
        architecture["init_values"] = 1.0  # Any value switches LayerScale on.
    if "reg_token" in weights:
        architecture["reg_tokens"] = weights["reg_token"].shape[1]
    if _prefix_tokens(weights) and not _prefix_has_positions(weights):
        architecture["no_embed_class"] = True
    if "cls_token" not in weights or "fc_norm.weight" in weights:  # As in I-JEPA, and in a fine-tuned MAE.
        architecture |= {
            "class_token": "cls_token" in weights,
            "global_pool": "avg",
            "fc_norm": "fc_norm.weight" in weights,
        }
    return architecture


def size_of_positions(weights: Weights) -> int | None:
    """The side of the images that a ViT's learned positions are for, or None if there are none."""
    if not {"pos_embed", "patch_embed.proj.weight"} <= weights.keys() or weights["pos_embed"].ndim != 3:
        return None
    patches = weights["pos_embed"].shape[1] - _prefix_has_positions(weights) * _prefix_tokens(weights)
    return math.isqrt(patches) * weights["patch_embed.proj.weight"].shape[-1]


def _vit_name(weights: Weights) -> str:
    """The nearest of timm's models. It decides the kind of MLP, and the arguments decide all else."""
    is_gated = len(weights["blocks.0.mlp.fc1.weight"]) == 2 * weights["blocks.0.mlp.fc2.weight"].shape[1]
    if is_gated:
        return "vit_giant_patch14_dinov2"
    size, _ = _VITS.get(_width_and_depth(weights), ("base", 0))
    patch_size = weights["patch_embed.proj.weight"].shape[-1]
    if "blocks.0.ls1.gamma" in weights and patch_size == 14 and size in ("small", "base", "large"):
        return f"vit_{size}_patch14_dinov2"
    return f"vit_{size}_patch14_224" if size in ("huge", "giant") else f"vit_{size}_patch16_224"


def _width_and_depth(weights: Weights) -> tuple[int, int]:
    return len(weights["patch_embed.proj.weight"]), _count(weights, "blocks")


def _count(weights: Weights, sequence: str) -> int:
    return len({name.split(".")[1] for name in weights if name.startswith(f"{sequence}.")})


def _prefix_tokens(weights: Weights) -> int:
    return sum(weights[name].shape[1] for name in ("cls_token", "reg_token", "dist_token") if name in weights)


def _prefix_has_positions(weights: Weights) -> bool:
    """Whether a square number of positions remains for the patches, if the class token and registers have some."""
    patches = weights["pos_embed"].shape[1] - _prefix_tokens(weights)
    return math.isqrt(max(patches, 0)) ** 2 == patches

"""The names that timm's layers have in transformers' checkpoints, for loading those and for exporting to them.

They are the names on the Hugging Face Hub, which stay the same when the library renames its modules.
"""

import re

import torch

from untaught.core.backbones.foreign.tensor_files import Weights

# For each layer of timm's block, its name in a layer of transformers' encoder.
VIT_LAYERS = {
    "norm1": "layernorm_before",
    "attn.proj": "attention.output.dense",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}
DINOV2_LAYERS = {name: name for name in VIT_LAYERS} | {"attn.proj": "attention.output.dense"}
SWIGLU_LAYERS = DINOV2_LAYERS | {"mlp.fc1": "mlp.weights_in", "mlp.fc2": "mlp.weights_out"}
LAYER_SCALES = {"ls1.gamma": "layer_scale1.lambda1", "ls2.gamma": "layer_scale2.lambda1"}
QKV_LAYERS = ("attention.attention.query", "attention.attention.key", "attention.attention.value")  # timm joins them.
# What lies outside the blocks. timm has no mask token, and adds positions to its registers in another way.
OUTER_NAMES = {
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "mask_token": "embeddings.mask_token",
    "register_tokens": "embeddings.register_tokens",
    "norm": "layernorm",
}
BLOCKS = "encoder.layer"

VIT_STEM = f"{OUTER_NAMES['patch_embed.proj']}.weight"
RESNET_STEM = "embedder.embedder.convolution.weight"

_RESNET_LAYER = re.compile(r"encoder\.stages\.(\d+)\.layers\.(\d+)\.(?:layer\.(\d+)|shortcut)\.(\w+)\.(\w+)")
_RESNET_STEM_LAYERS = {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"}


def from_transformers_vit(weights: Weights) -> Weights:
    """A ViT's or DINOv2's tensors under timm's names. Any that is unknown keeps its name."""
    renamed = {_vit_name(name): tensor for name, tensor in weights.items()}
    for name in [name for name in renamed if QKV_LAYERS[0] in name]:
        parts = [name.replace(QKV_LAYERS[0], layer) for layer in QKV_LAYERS]
        if all(part in renamed for part in parts):
            renamed[name.replace(QKV_LAYERS[0], "attn.qkv")] = torch.cat([renamed.pop(part) for part in parts])
    return renamed


def from_transformers_resnet(weights: Weights) -> Weights:
    """A ResNet's tensors under timm's names. Any that is unknown keeps its name."""
    return {_resnet_name(name): tensor for name, tensor in weights.items()}


def _vit_name(name: str) -> str:
    if not name.startswith(f"{BLOCKS}."):
        return _translated(name, OUTER_NAMES)
    number, _, inner = name.removeprefix(f"{BLOCKS}.").partition(".")
    return f"blocks.{number}.{_translated(inner, VIT_LAYERS, SWIGLU_LAYERS, LAYER_SCALES)}"


def _resnet_name(name: str) -> str:
    match = _RESNET_LAYER.fullmatch(name)
    if not match:
        return _translated(name, _RESNET_STEM_LAYERS)
    stage, block, number, kind, tensor = match.groups()
    is_convolution = kind == "convolution"
    if number is None:
        layer = "downsample.0" if is_convolution else "downsample.1"
    else:
        layer = f"{'conv' if is_convolution else 'bn'}{int(number) + 1}"
    return f"layer{int(stage) + 1}.{block}.{layer}.{tensor}"


def _translated(name: str, *tables: dict[str, str]) -> str:
    for table in tables:
        for ours, theirs in table.items():
            if name == theirs or name.startswith(f"{theirs}."):
                return ours + name.removeprefix(theirs)
    return name

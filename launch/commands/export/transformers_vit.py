"""From timm's `VisionTransformer` to the checkpoints of transformers' ViT, DINOv2 and DINOv2 with registers.

Shapes: d is the width of a token.
"""

from typing import Any

import torch
from timm.layers import Attention, GluMlp, Mlp, PatchEmbed, resample_abs_pos_embed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from untaught.core.backbones.foreign.tensor_files import Weights
from untaught.core.backbones.foreign.transformers_names import (
    BLOCKS,
    DINOV2_LAYERS,
    LAYER_SCALES,
    OUTER_NAMES,
    QKV_LAYERS,
    SWIGLU_LAYERS,
    VIT_LAYERS,
)

_CLASS_PREFIXES = {"vit": "ViT", "dinov2": "Dinov2", "dinov2_with_registers": "Dinov2WithRegisters"}


def is_plain_vit(model: Any) -> bool:
    """Whether the features are the class token of a ViT with no layer that transformers' models lack."""
    if type(model) is not VisionTransformer or type(model.patch_embed) is not PatchEmbed:
        return False
    if model.global_pool != "token" or model.cls_token is None or model.pos_embed is None:
        return False
    if not all(type(block) is Block and type(block.attn) is Attention for block in model.blocks):
        return False

    block = model.blocks[0]
    if not (_has_gelu(block) or _has_swiglu(block)):
        return False
    mlp_ratio = block.mlp.fc1.out_features / model.embed_dim
    if _has_gelu(block) and _model_type(model) != "vit" and not mlp_ratio.is_integer():  # DINOv2's config has an int.
        return False
    optional_layers = [model.norm_pre, model.fc_norm, model.patch_embed.norm, block.attn.q_norm, block.mlp.norm]
    optional_layers += [getattr(block.attn, name, None) for name in ("norm", "gate")]
    if not all(layer is None or isinstance(layer, nn.Identity) for layer in optional_layers):
        return False
    biased_layers = [model.patch_embed.proj, block.attn.proj, block.mlp.fc1, model.norm]
    return (
        isinstance(model.norm, nn.LayerNorm)
        and all(layer.bias is not None for layer in biased_layers)
        and not model.patch_embed.dynamic_img_pad
    )


def convert_vit(vit: Any, image_size: int, head: nn.Linear | None) -> tuple[dict[str, Any], Weights]:
    """The contents of `config.json` and the weights, of the base model or, with a head, of the image classifier."""
    model_type = _model_type(vit)
    config = _config(vit, model_type, image_size)
    weights = _embeddings(vit, model_type, image_size)
    for number, block in enumerate(vit.blocks):
        weights |= _prefixed(f"{BLOCKS}.{number}", _block_weights(block, model_type))
    weights |= _prefixed(OUTER_NAMES["norm"], vit.norm.state_dict())

    if head is None:
        config["architectures"] = [f"{_CLASS_PREFIXES[model_type]}Model"]
        if model_type == "vit":
            # `AutoModel` would give a missing pooler random weights. This one passes the class token on.
            config["pooler_act"] = "linear"
            weights["pooler.dense.weight"] = torch.eye(vit.embed_dim)
            weights["pooler.dense.bias"] = torch.zeros(vit.embed_dim)
        return config, weights

    config["architectures"] = [f"{_CLASS_PREFIXES[model_type]}ForImageClassification"]
    classifier = head.state_dict()
    if model_type != "vit":  # DINOv2's classifier also reads the mean of the patches, which our head does not use.
        classifier["weight"] = torch.cat([classifier["weight"], torch.zeros_like(classifier["weight"])], 1)
    return config, _prefixed(model_type, weights) | _prefixed("classifier", classifier)


def _has_gelu(block: Any) -> bool:
    mlp = block.mlp
    return type(mlp) is Mlp and isinstance(mlp.act, nn.GELU) and mlp.act.approximate == "none"


def _has_swiglu(block: Any) -> bool:
    """That of DINOv2's giant model, with the one width that transformers can give it."""
    mlp = block.mlp
    if type(mlp) is not GluMlp or not isinstance(mlp.act, nn.SiLU) or mlp.gate_last:
        return False
    return mlp.fc2.in_features == (int(mlp.fc1.in_features * 4 * 2 / 3) + 7) // 8 * 8


def _model_type(vit: Any) -> str:
    block = vit.blocks[0]
    if vit.reg_token is not None:
        return "dinov2_with_registers"
    has_layer_scale = not isinstance(block.ls1, nn.Identity)
    return "dinov2" if has_layer_scale or _has_swiglu(block) else "vit"


def _config(vit: Any, model_type: str, image_size: int) -> dict[str, Any]:
    block = vit.blocks[0]
    config = {
        "model_type": model_type,
        "image_size": image_size,
        "patch_size": vit.patch_embed.patch_size[0],
        "num_channels": vit.patch_embed.proj.in_channels,
        "hidden_size": vit.embed_dim,
        "num_hidden_layers": len(vit.blocks),
        "num_attention_heads": block.attn.num_heads,
        "hidden_act": "gelu",
        "layer_norm_eps": vit.norm.eps,
        "qkv_bias": block.attn.qkv.bias is not None,
    }
    if model_type == "vit":
        return config | {"intermediate_size": block.mlp.fc1.out_features}
    config["use_swiglu_ffn"] = _has_swiglu(block)
    config["mlp_ratio"] = 4 if _has_swiglu(block) else block.mlp.fc1.out_features // vit.embed_dim
    if vit.reg_token is not None:
        config["num_register_tokens"] = vit.num_reg_tokens
    return config


def _embeddings(vit: Any, model_type: str, image_size: int) -> Weights:
    """transformers has a position for the class token and none for registers, and timm has them for both or neither."""
    prefix_count = vit.num_prefix_tokens
    positions = vit.pos_embed  # [1, prefix + patches, d]
    if vit.no_embed_class:
        positions = torch.cat([torch.zeros(1, prefix_count, vit.embed_dim), positions], 1)
    # The two libraries interpolate positions differently, so they are stored for the size that the encoder takes.
    grid = [image_size // side for side in vit.patch_embed.patch_size]
    positions = resample_abs_pos_embed(positions, grid, list(vit.patch_embed.grid_size), prefix_count)

    weights = _prefixed(OUTER_NAMES["patch_embed.proj"], vit.patch_embed.proj.state_dict())
    weights[OUTER_NAMES["cls_token"]] = vit.cls_token
    weights[OUTER_NAMES["pos_embed"]] = torch.cat([positions[:, :1], positions[:, prefix_count:]], 1)
    if model_type != "vit":
        weights[OUTER_NAMES["mask_token"]] = torch.zeros(1, vit.embed_dim)
    if vit.reg_token is not None:
        weights[OUTER_NAMES["register_tokens"]] = vit.reg_token + positions[:, 1:prefix_count]
    return weights


def _block_weights(block: Any, model_type: str) -> Weights:
    if model_type == "vit":
        layers = VIT_LAYERS
    elif _has_swiglu(block):
        layers = SWIGLU_LAYERS
    else:
        layers = DINOV2_LAYERS
    weights: Weights = {}
    for ours, theirs in layers.items():
        weights |= block.get_submodule(ours).state_dict(prefix=f"{theirs}.")
    for kind, joined in block.attn.qkv.state_dict().items():
        for name, part in zip(QKV_LAYERS, joined.chunk(3), strict=True):
            weights[f"{name}.{kind}"] = part
    if model_type != "vit":
        no_scaling = torch.ones_like(block.norm1.weight)
        weights[LAYER_SCALES["ls1.gamma"]] = getattr(block.ls1, "gamma", no_scaling)
        weights[LAYER_SCALES["ls2.gamma"]] = getattr(block.ls2, "gamma", no_scaling)
    return weights


def _prefixed(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": tensor for name, tensor in weights.items()}

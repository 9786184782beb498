"""Finds the backbone among a checkpoint's tensors, and gives them timm's names."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from untaught.core.backbones.foreign.tensor_files import Weights
from untaught.core.backbones.foreign.transformers_names import (
    RESNET_STEM,
    VIT_STEM,
    from_transformers_resnet,
    from_transformers_vit,
)
from untaught.data_pipeline.base.errors import UserError

# Lightning's users often save `nn.Sequential(*resnet.children())`, which numbers a ResNet's parts.
_NUMBERED_RESNET = "4.0.conv1.weight"
_NUMBERED_PARTS = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
# Whatever precedes one of these names in a checkpoint is the prefix of a backbone.
_LANDMARKS = ("patch_embed.proj.weight", "layer1.0.conv1.weight", VIT_STEM, RESNET_STEM, _NUMBERED_RESNET)

# Of a method's two networks, its authors evaluate DINO's teacher, I-JEPA's target, and MoCo's and BYOL's online one.
_EVALUATED = re.compile(r"teacher|target_encoder|(?<![a-z])ema(?![a-z])")
_NOT_EVALUATED = re.compile(r"momentum|encoder_k|target")
# What training put on a backbone. Any other tensor without a place means that the architecture is another.
_HEAD = re.compile(
    r"(\w+_)?head(_dist)?|fc|classifier|pooler|pre_logits|decoder\w*|projector|projection|predictor|prototypes"
    r"|mask_token|masked_embed"
)


class Selection(NamedTuple):
    """One backbone of a checkpoint."""

    prefix: str  # What preceded its names in the file.
    weights: Weights  # Under timm's names.
    left: list[str]  # The other parts of the file, such as `student` or `teacher.head`.


def select_backbone(tensors: Weights, source: str, wanted: Collection[str] = ()) -> Selection:
    """`wanted` are the names of the network that will get the weights, if it is known yet."""
    # A network's longest name is the least likely to occur in a head too.
    longest = sorted((name for name in wanted if not name.endswith("num_batches_tracked")), key=len)[-1:]
    prefixes = _prefixes_of(longest, tensors) or _prefixes_of(_LANDMARKS, tensors) or [""]
    prefix = _choose(prefixes, tensors, source)

    inner_copies = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
    outside = {name for name in tensors if not name.startswith(prefix) or name.startswith(inner_copies)}
    weights = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name not in outside}
    if not weights.keys() >= set(wanted) or not wanted:
        weights = _with_timms_names(weights)

    heads = {name for name in weights if name not in wanted and _HEAD.fullmatch(name.partition(".")[0])}
    left = {_part_beside(prefix, name) for name in outside | {prefix + name for name in heads}}
    return Selection(prefix, {name: x for name, x in weights.items() if name not in heads}, sorted(left))


def under_prefix(tensors: Weights, prefix: str) -> Weights:
    """The tensors whose names start so, without that start."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _prefixes_of(landmarks: Iterable[str], tensors: Weights) -> list[str]:
    """For the first landmark that occurs at all."""
    for landmark in landmarks:
        prefixes = [name.removesuffix(landmark) for name in tensors if f".{name}".endswith(f".{landmark}")]
        if prefixes:
            return prefixes
    return []


def _choose(prefixes: list[str], tensors: Weights, source: str) -> str:
    evaluated = [prefix for prefix in prefixes if _EVALUATED.search(prefix)]
    online = [prefix for prefix in prefixes if not _NOT_EVALUATED.search(prefix)]
    first, *others = evaluated or online or prefixes
    chosen = under_prefix(tensors, first)
    for other in others:  # A network that is two attributes of its method is saved twice.
        if any(name in chosen and not x.equal(chosen[name]) for name, x in under_prefix(tensors, other).items()):
            raise UserError(
                f"{source} holds several backbones, under {first!r} and {other!r}. Save the one that you want as a "
                "file of its own."
            )
    return first


def _part_beside(prefix: str, name: str) -> str:
    """A name up to where it leaves the prefix. Beside `teacher.backbone.`, `teacher.head.0.bias` is `teacher.head`."""
    parts = name.split(".")
    shared = 0
    while shared < len(parts) - 1 and prefix.startswith(".".join(parts[: shared + 1]) + "."):
        shared += 1
    return ".".join(parts[: shared + 1])


def _with_timms_names(weights: Weights) -> Weights:
    if RESNET_STEM in weights:
        return from_transformers_resnet(weights)
    if _NUMBERED_RESNET in weights:
        split = ((name.partition("."), tensor) for name, tensor in weights.items())
        return {_NUMBERED_PARTS.get(part, part) + dot + rest: tensor for (part, dot, rest), tensor in split}
    if VIT_STEM in weights:
        weights = from_transformers_vit(weights)
    return _from_dinov2(weights) if "cls_token" in weights else weights


def _from_dinov2(weights: Weights) -> Weights:
    """DINOv2 groups its blocks in chunks for FSDP, has its own names for SwiGLU, and gives registers no position."""
    renamed = {}
    for name, tensor in weights.items():
        unchunked = re.sub(r"^blocks\.\d+\.(\d+)\.", r"blocks.\1.", name)
        renamed[unchunked.replace("mlp.w12.", "mlp.fc1.").replace("mlp.w3.", "mlp.fc2.")] = tensor
    if {"register_tokens", "pos_embed"} <= renamed.keys():
        # timm has positions for all of the prefix or for none, so the class token takes its own in.
        positions = renamed["pos_embed"].float()
        renamed["reg_token"] = renamed.pop("register_tokens")
        renamed["cls_token"] = renamed["cls_token"] + positions[:, :1]
        renamed["pos_embed"] = positions[:, 1:]
    return renamed

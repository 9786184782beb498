"""What the JSON files of a model from the Hugging Face Hub say about its network and its preprocessing."""

import json
from pathlib import Path
from typing import Any

import timm

from untaught.core.backbones.foreign.recognition import Architecture, standard_resnet, vit_with_heads
from untaught.core.backbones.foreign.tensor_files import Weights
from untaught.core.formats.hub import CONFIG_FILE, PROCESSOR_FILE, WEIGHT_FILES
from untaught.data_pipeline.base.errors import UserError

Json = dict[str, Any]

_VIT_TYPES = ("vit", "vit_mae", "vit_msn", "ijepa", "dinov2", "dinov2_with_registers")
# From transformers' names to timm's.
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu", "relu": "relu"}
_PILLOW_BILINEAR = 2
_CHOSEN_BY_THE_RUN = ("num_classes", "in_chans", "drop_path_rate", "pretrained", "checkpoint_path")


def read_configs(weights_file: Path) -> tuple[Json, Json]:
    """The model's config and its processor's, which lie beside its weights. Either may be empty."""
    if weights_file.name not in WEIGHT_FILES:
        return {}, {}
    config = _read_json(weights_file.with_name(CONFIG_FILE))
    is_a_models = "architecture" in config or "model_type" in config
    return (config, _read_json(weights_file.with_name(PROCESSOR_FILE))) if is_a_models else ({}, {})


def architecture_in(config: Json, weights: Weights) -> Architecture | None:
    """The backbone's settings, or None for a model that timm cannot rebuild from its config."""
    if "architecture" in config:  # timm's own format, which transformers' wrapper has too.
        return _timm_architecture(config)
    if config["model_type"] in _VIT_TYPES:
        return _transformers_vit(config, weights)
    if config["model_type"] == "resnet":
        return _transformers_resnet(config, weights)
    return None


def why_unknown(config: Json, source: str) -> str:
    """Tells the user why `architecture_in` found none."""
    if "architecture" in config:
        return (
            f"{source} is a {config['architecture']}, and timm {timm.__version__} has no model of that name. "
            "Name its architecture with --backbone."
        )
    return (
        f"{source} is transformers' {config['model_type']}, in a form that cannot be loaded. Those that can are "
        f"the usual {', '.join(_VIT_TYPES)} and resnet. timm may have the same weights under a name of its own."
    )


def preprocessing_in(config: Json, processor: Json, source: str) -> Json:
    """The fields of `Preprocessing` that the two files state."""
    if "architecture" in config:
        return _timm_preprocessing(config)
    if not processor:
        return {}
    if not processor.get("do_rescale", True) or abs(255 * processor.get("rescale_factor", 1 / 255) - 1) > 1e-3:
        raise UserError(f"{source} is not for 8-bit images, and does not say which levels its images have.")
    interpolation = "bilinear" if processor.get("resample", _PILLOW_BILINEAR) == _PILLOW_BILINEAR else "bicubic"
    preprocessing = {"interpolation": interpolation, **_resize_and_crop(processor)}
    if not processor.get("do_normalize", True):
        channels = config.get("num_channels", 3)
        preprocessing["normalisation"] = {"mean": [0] * channels, "std": [1] * channels}
    elif "image_mean" in processor:
        preprocessing["normalisation"] = {"mean": processor["image_mean"], "std": processor["image_std"]}
    return preprocessing


def _read_json(file: Path) -> Json:
    if not file.exists():
        return {}
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is damaged: {error}") from None


def _timm_architecture(config: Json) -> Architecture | None:
    name = config["architecture"]
    if not timm.is_model(name):  # A downloaded file must never name code of the user's.
        return None
    arguments = config.get("model_args") or {}
    return {key: value for key, value in arguments.items() if key not in _CHOSEN_BY_THE_RUN} | {"name": name}


def _timm_preprocessing(config: Json) -> Json:
    data = config.get("pretrained_cfg", config)  # Older files have no such group.
    stated: Json = {"squash": data.get("crop_mode") == "squash"}
    if "input_size" in data:
        stated["image_size"] = data["input_size"][-1]
    if "crop_pct" in data:
        stated["centre"] = min(data["crop_pct"], 1)
    if data.get("interpolation") == "bilinear":
        stated["interpolation"] = "bilinear"
    if "mean" in data:
        levels = {key: config[key] for key in ("black", "white") if key in config}  # Our own exports have these.
        stated["normalisation"] = {"mean": data["mean"], "std": data["std"], **levels}
    return stated


def _transformers_vit(config: Json, weights: Weights) -> Architecture | None:
    architecture = vit_with_heads(weights, config["num_attention_heads"])
    activation = config.get("hidden_act", "gelu")
    if architecture is None or activation == "gelu" or config.get("use_swiglu_ffn"):
        return architecture
    return architecture | {"act_layer": _ACTIVATIONS[activation]} if activation in _ACTIVATIONS else None


def _transformers_resnet(config: Json, weights: Weights) -> Architecture | None:
    has_other_strides = config.get("downsample_in_first_stage") or config.get("downsample_in_bottleneck")
    if has_other_strides or config.get("hidden_act", "relu") != "relu":
        return None
    standard = standard_resnet(weights)
    if standard:
        return standard
    name, expansion = ("resnet50", 4) if config["layer_type"] == "bottleneck" else ("resnet18", 1)
    channels = [width // expansion for width in config["hidden_sizes"]]
    return {"name": name, "layers": config["depths"], "channels": channels}


def _resize_and_crop(processor: Json) -> Json:
    """A size is one number in older files, and otherwise a height and width, or a shortest edge."""

    def side(size: int | dict[str, int]) -> int:
        return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]

    if "size" not in processor:
        return {}
    resized = side(processor["size"])
    if processor.get("crop_pct"):  # ConvNeXt's processor, which ResNets use. Its size is that of the crop.
        return {"image_size": resized, "centre": processor["crop_pct"], "squash": resized >= 384}
    if processor.get("do_center_crop"):
        cropped = side(processor["crop_size"])
        return {"image_size": cropped, "centre": min(cropped / resized, 1)}
    return {"image_size": resized, "squash": True}

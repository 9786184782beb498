"""`--init`: loads pretrained weights into a method's backbones. They fit whole, or the run does not start."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import timm
import torch
from timm.models import Eva, SwinTransformer, adapt_input_conv, eva, swin_transformer, vision_transformer
from torch import nn

from untaught.core.backbones.backbone import Backbone
from untaught.core.backbones.description import BackboneDescription, MethodDescription, describe_file
from untaught.core.backbones.foreign.selection import under_prefix
from untaught.core.backbones.foreign.tensor_files import Weights
from untaught.core.backbones.foreign.weights import ForeignWeights
from untaught.core.backbones.timm_additions import first_convolution
from untaught.core.formats.encoder_file import find_encoder, read_weights, timm_name
from untaught.data_pipeline.base.errors import UserError

Shapes = dict[str, tuple[int, ...]]

# Of the arguments that a method chose for its backbone, these decide which weights there are.
_ARGUMENTS_THAT_SHAPE_WEIGHTS = (
    "img_size",
    "patch_size",
    "class_token",
    "global_pool",
    "fc_norm",
    "use_fc_norm",
    "batch_norm",
)
_RESIZE_AND_CROP = ("image_size", "centre", "squash", "interpolation")


@dataclass(frozen=True)
class Pretrained:
    """`--init`: a timm name, a run folder, an encoder's file, or `ForeignWeights`."""

    source: str

    def defaults(self, chosen_backbone: str | None = None) -> dict[str, Any]:
        """The backbone, image size, crop and normalisation that these weights were trained with, as far as they say."""
        foreign = ForeignWeights.open(self.source)
        if foreign:
            architecture, preprocessing = foreign.describe(chosen_backbone)
            stated = preprocessing.model_dump(mode="json", include=preprocessing.model_fields_set)
            known: dict[str, Any] = {key: stated[key] for key in (*_RESIZE_AND_CROP, "normalisation") if key in stated}
            own_size = {"img_size": known["image_size"]} if "image_size" in known else {}
            return {"backbone": own_size | architecture, **known}

        file = find_encoder(self.source)
        description = describe_file(file) if file else None
        if description is None:
            name = timm_name(self.source)
            data = timm.models.get_pretrained_cfg(name)
            size = data.input_size[-1]
            normalisation = {"mean": data.mean, "std": data.std}
            pixels = {"image_size": size, "centre": min(data.crop_pct, 1), "normalisation": normalisation}
            interpolation = "bilinear" if data.interpolation == "bilinear" else "bicubic"
            resize = {"squash": data.crop_mode == "squash", "interpolation": interpolation}
            return {"backbone": {"name": name, "img_size": size}, **pixels, **resize}

        backbone = {"img_size": description.image_size} | description.backbone.model_dump()
        if isinstance(description, BackboneDescription):
            arguments = description.arguments.items()
            backbone |= {key: value for key, value in arguments if key in _ARGUMENTS_THAT_SHAPE_WEIGHTS}
        normalisation = description.normalisation.model_dump(mode="json", exclude_unset=True)
        sizes = description.model_dump(include=set(_RESIZE_AND_CROP))
        return {"backbone": backbone, **sizes, "normalisation": normalisation}

    def load_into(self, method: Any) -> None:
        """Teachers' copies get the weights too. On the meta device this only checks that they fit."""
        backbones = factory_built(method)
        if not backbones:
            raise UserError(f"This method has no backbone to take the weights of {self.source}.")
        self.load_backbones(backbones)
        with torch.device("cpu"):
            self._load_whole_encoder(method.encoder())

    @torch.no_grad()
    def load_backbones(self, backbones: Sequence[Backbone]) -> None:
        """Each backbone gets the state dict with its `number`, or the only one that there is."""
        needed = len({backbone.number for backbone in backbones})
        with torch.device("cpu"):
            state_dicts = self._read(backbones[0].model)
            if len(state_dicts) not in (1, needed):
                raise UserError(f"{self.source} holds {len(state_dicts)} backbones, and this method has {needed}.")
            for backbone in backbones:
                weights = _adapted(state_dicts[(backbone.number or 0) % len(state_dicts)], backbone)
                self._require_fit(weights, backbone)
                copy_weights(weights, backbone.model)

    def _read(self, model: nn.Module) -> list[Weights]:
        """One state dict for each backbone that the source holds."""
        foreign = ForeignWeights.open(self.source)
        if foreign:
            return [foreign.select_for(model).weights]
        file = find_encoder(self.source)
        description = describe_file(file) if file else None
        if file is None or description is None:
            return [Backbone.download(timm_name(self.source)).model.state_dict()]
        weights = read_weights(file)
        return [under_prefix(weights, prefix) for prefix in description.weight_prefixes]

    def _load_whole_encoder(self, encoder: nn.Module) -> None:
        """Where the saved encoder has heads beside its backbones, and this one is made alike, they are loaded too."""
        file = find_encoder(self.source)
        if file is None or not isinstance(describe_file(file), MethodDescription):
            return
        weights = read_weights(file)
        if _shapes(weights) == _shapes(encoder.state_dict()):
            copy_weights(weights, encoder)

    def _require_fit(self, weights: Weights, backbone: Backbone) -> None:
        here = _shapes(backbone.model.state_dict())
        there = _shapes(weights)
        different = [name for name in here | there if here.get(name) != there.get(name)]
        if not different:
            return
        examples = "; ".join(
            f"{name} is {there.get(name, 'absent')} there and {here.get(name, 'absent')} here" for name in different[:3]
        )
        raise UserError(
            f"{self.source} does not fit {backbone.settings.name} as this method builds it: "
            f"{len(different)} tensors differ ({examples}). {_advice(different, backbone)}"
        )


def factory_built(method: nn.Module) -> list[Backbone]:
    """The backbones that the method got from its factory, and their copies. A frozen teacher's is not among them."""
    return [module for module in method.modules() if isinstance(module, Backbone) and module.number is not None]


@torch.no_grad()
def copy_weights(weights: Weights, network: nn.Module) -> None:
    """Copies the tensors that both have. Unlike `load_state_dict`, it is silent on the meta device."""
    for name, tensor in network.state_dict().items():
        if name in weights:
            tensor.copy_(weights[name])


def _shapes(weights: Weights) -> Shapes:
    """Without BatchNorm's counters, which many published weights lack."""
    return {name: tuple(tensor.shape) for name, tensor in weights.items() if not name.endswith("num_batches_tracked")}


def _advice(different: list[str], backbone: Backbone) -> str:
    if not backbone.changes["batch_norm"] and any("running_mean" in name for name in different):
        return "This method works without BatchNorm, so it needs weights that have none, such as a ViT's."
    return "Give the --backbone that the weights are for."


def _adapted(weights: Weights, backbone: Backbone) -> Weights:
    """Makes only the changes that lose nothing: no classifier, positions for this size, filters for these channels."""
    weights = _without_classifier(weights, backbone.model)
    found = first_convolution(backbone.model)
    if found is None:
        return weights
    stem_name, stem = found
    filters = weights.get(f"{stem_name}.weight")  # [out channels, in channels, height, width]
    if filters is None:
        return weights

    same_patch_size = filters.shape[2:] == stem.weight.shape[2:]
    if same_patch_size:
        try:
            weights = _with_resized_positions(weights, backbone)
        except RuntimeError:  # The positions have another layout, which `_require_fit` then names.
            return weights
    for_rgb = filters.shape[1:2] == (3,)
    if for_rgb and stem.in_channels != 3:
        weights[f"{stem_name}.weight"] = adapt_input_conv(stem.in_channels, filters)
    return weights


def _without_classifier(weights: Weights, model: nn.Module) -> Weights:
    layers = getattr(model, "pretrained_cfg", {}).get("classifier") or ()
    if isinstance(layers, str):
        layers = [layers]
    dropped = {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")}
    return {name: tensor for name, tensor in weights.items() if name not in dropped}


def _require_room_for_attention_biases(weights: Weights, backbone: Backbone) -> None:
    """timm's filter drops DINOv3's biases for a model that has none, which is right only if they are zero."""
    attention = backbone.model.blocks[0].attn
    if attention.qkv is None or attention.qkv.bias is not None or getattr(attention, "q_bias", None) is not None:
        return
    biases = (bias * weights.get(f"{name}_mask", 1) for name, bias in weights.items() if name.endswith("attn.qkv.bias"))
    if any(bias.any() for bias in biases):
        name = backbone.settings.name.partition(".")[0]
        remedy = f"--backbone {name}_qkvb" if timm.is_model(f"{name}_qkvb") else "--set backbone.qkv_bias=true"
        raise UserError(f"These weights have biases in their attention, and {name} has none. Give {remedy}.")


def _with_resized_positions(weights: Weights, backbone: Backbone) -> Weights:
    if isinstance(backbone.model, Eva):
        _require_room_for_attention_biases(weights, backbone)
        return eva.checkpoint_filter_fn(weights, backbone.model)
    if backbone.is_vit:
        return vision_transformer.checkpoint_filter_fn(weights, backbone.model)
    if isinstance(backbone.model, SwinTransformer):
        return swin_transformer.checkpoint_filter_fn(weights, backbone.model)
    return weights

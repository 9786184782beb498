"""One source of foreign weights: which backbone it is for, how its images are prepared, and its tensors."""

from dataclasses import dataclass
from pathlib import Path

import timm
from torch import nn

from untaught.core.backbones.description import Preprocessing
from untaught.core.backbones.foreign.hub_configs import architecture_in, preprocessing_in, read_configs, why_unknown
from untaught.core.backbones.foreign.recognition import Architecture, recognise, size_of_positions
from untaught.core.backbones.foreign.selection import Selection, select_backbone
from untaught.core.backbones.foreign.tensor_files import Weights, read_tensors
from untaught.core.formats.encoder_file import find_encoder, read_description
from untaught.core.formats.hub import download, hub_repository
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.decoding.normalisation import Normalisation

_CIFAR_SIZE = 32
_PARTS_SHOWN = 8


@dataclass(frozen=True)
class ForeignWeights:
    """A file of weights that untaught did not save, with the configs beside it if it is a model of the hub."""

    source: str
    file: Path
    tensors: Weights

    @classmethod
    def open(cls, source: str | Path) -> "ForeignWeights | None":
        """None for a timm model's name and for an encoder of untaught's. A model of the hub is downloaded."""
        repository = hub_repository(str(source))
        file = download(repository) if repository else find_encoder(source)
        if file is None or read_description(file):
            return None
        return cls(str(source), file, read_tensors(file))

    def describe(self, backbone: str | None) -> tuple[Architecture, Preprocessing]:
        """The backbone's settings and the preprocessing, in which only the fields that are known are set.

        `backbone` is the user's `--backbone`, which wins over what the files show.
        """
        config, processor = read_configs(self.file)
        prefix, weights, _ = select_backbone(self.tensors, self.source)
        found = architecture_in(config, weights) if config else None
        if config and not (found or backbone):
            raise UserError(why_unknown(config, self.source))
        found = found or recognise(weights, prefix)
        if backbone and not (found and found["name"] == backbone.partition(".")[0]):
            found = {"name": backbone}
        if found is None:
            raise UserError(f"{self.source} does not show which architecture it is for. Name that with --backbone.")

        size = size_of_positions(weights)
        if size:
            found["img_size"] = size
        size = size or _usual_size(found)
        usual = {"image_size": size} if size else {}
        if _takes_rgb(weights):
            usual["normalisation"] = Normalisation()  # type: ignore[assignment]
        return found, Preprocessing.model_validate(usual | preprocessing_in(config, processor, self.source))

    def select_for(self, model: nn.Module) -> Selection:
        """The backbone's tensors. Whether they fit the model is for the caller to check."""
        return select_backbone(self.tensors, self.source, model.state_dict().keys())

    def provenance(self, model: nn.Module, name: str) -> str:
        """Tells the user what the model, which is called `name`, gets of the file, and what had to be assumed."""
        prefix, weights, left = self.select_for(model)
        place = f" under {prefix.rstrip('.')}" if prefix else ""
        text = f"From {self.source}, {name} takes the {len(weights)} tensors{place}."
        if left:
            more = f" and {len(left) - _PARTS_SHOWN} more" if len(left) > _PARTS_SHOWN else ""
            text += f" Left out: {', '.join(left[:_PARTS_SHOWN])}{more}."

        config, processor = read_configs(self.file)
        heads = next((layer.num_heads for layer in model.modules() if hasattr(layer, "num_heads")), None)
        assumed = [f"{heads} attention heads"] if heads and size_of_positions(weights) and not config else []
        if "normalisation" not in preprocessing_in(config, processor, self.source):
            assumed.append("ImageNet's normalisation")
        return f"{text} Assumed, unless you set otherwise: {' and '.join(assumed)}." if assumed else text


def _usual_size(architecture: Architecture) -> int | None:
    if architecture.get("small_stem"):
        return _CIFAR_SIZE
    if not timm.is_model(architecture["name"]):
        return None
    published = timm.models.get_pretrained_cfg(architecture["name"].partition(".")[0])
    return published.input_size[-1] if published else None


def _takes_rgb(weights: Weights) -> bool:
    return any(tensor.ndim == 4 and tensor.shape[1] == 3 for tensor in weights.values())

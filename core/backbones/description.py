"""What an encoder's file says about its network and its preprocessing.

The file stores this as JSON, in one of two shapes. Most encoders are one backbone, which is built again from its name
and arguments. Any other network is put together by the method, so the whole method is built again.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Tag, TypeAdapter

from untaught.core.backbones.backbone import BackboneSettings
from untaught.core.formats.encoder_file import read_description
from untaught.core.formats.run_folder import FORMAT_VERSION
from untaught.data_pipeline.decoding.normalisation import Normalisation


class Preprocessing(BaseModel):
    """The part that both shapes share.

    The defaults upgrade older files, which lack later fields. They also fill in for a timm model that is fine-tuned,
    whose description has the network alone.
    """

    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    image_size: int = 224
    centre: float | None = None  # The side of the central crop, as a share of the image's shorter side.
    normalisation: Normalisation = Normalisation()
    interpolation: Literal["bilinear", "bicubic"] = "bicubic"
    squash: bool = False  # The whole image is resized to a square, in the place of a central crop.

    def as_stored(self) -> dict[str, Any]:
        """The fields that were given, as the file holds them."""
        return self.model_dump(include=self.model_fields_set)


class BackboneDescription(Preprocessing):
    """An encoder that is one `Backbone`."""

    backbone: BackboneSettings
    arguments: dict[str, Any] = {}  # What the model was built with.

    def as_stored(self) -> dict[str, Any]:
        """Without `authors_pooling`, whose effect `arguments` hold already."""
        stored = super().as_stored()
        del stored["backbone"]["authors_pooling"]
        return stored

    @property
    def maker(self) -> str:
        """The name of the code that builds the network."""
        return self.backbone.name

    @property
    def weight_prefixes(self) -> list[str]:
        """For each backbone, what precedes the model's own names in the encoder's state dict."""
        return ["model."]


class DataDescription(BaseModel):
    """What the method knew of its data set when it was built."""

    size: int
    image_size: int
    seed: int = 0
    channels: int = 3
    classes: tuple[str, ...] = ()


class MethodDescription(Preprocessing):
    """An encoder that a method's `encoder()` puts together."""

    config: dict[str, Any]  # The run's settings, without its layout.
    data: DataDescription
    backbones: list[str] = [""]  # The paths of the backbones among the network's modules.

    @property
    def backbone(self) -> BackboneSettings:
        """What the run's `--backbone` was."""
        return BackboneSettings.parse(self.config["backbone"])

    @property
    def maker(self) -> str:
        """The name of the code that builds the network."""
        return self.config["method"]["name"]

    @property
    def weight_prefixes(self) -> list[str]:
        """For each backbone, what precedes the model's own names in the encoder's state dict."""
        return [f"{path}.model." if path else "model." for path in self.backbones]


def _shape_of(stored: Mapping[str, Any]) -> str:
    return "backbone" if "backbone" in stored else "method"


Description = Annotated[
    Annotated[BackboneDescription, Tag("backbone")] | Annotated[MethodDescription, Tag("method")],
    Discriminator(_shape_of),
]
_DESCRIPTION: TypeAdapter[Description] = TypeAdapter(Description)


def parse_description(stored: Mapping[str, Any]) -> Description:
    """From the JSON that any release has written."""
    return _DESCRIPTION.validate_python(stored)


def describe_file(file: Path) -> Description | None:
    """None for any file that untaught did not save."""
    stored = read_description(file)
    return parse_description(stored) if stored else None

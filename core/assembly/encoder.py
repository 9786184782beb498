"""The product of a run: a network from images to features, with its preprocessing, and how to load and rebuild it."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn

from untaught.core.assembly.builders import build_method
from untaught.core.assembly.config import LAYOUT, RunConfig
from untaught.core.assembly.preprocessing import load_view
from untaught.core.backbones.backbone import Backbone, Backbones, BackboneSettings
from untaught.core.backbones.description import (
    BackboneDescription,
    DataDescription,
    MethodDescription,
    Preprocessing,
    parse_description,
)
from untaught.core.backbones.foreign.weights import ForeignWeights
from untaught.core.backbones.pretrained import Pretrained
from untaught.core.backbones.timm_additions import VECTOR_NETWORK
from untaught.core.base.code_store import CODE
from untaught.core.base.plugin_loading import BACKBONES, METHODS, canonical_name
from untaught.core.base.trust import is_file_name, is_object_name, missing_object, names_own_code, running_only
from untaught.core.contract.method import Data, Method
from untaught.core.formats.encoder_file import (
    canonical_source,
    find_encoder,
    read_description,
    read_weights,
    save_encoder,
    timm_name,
)
from untaught.core.formats.run_folder import FORMAT_VERSION
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.decoding.normalisation import LARGEST_VALUE, NO_DATA, Normalisation, marks_gaps
from untaught.data_pipeline.decoding.reader import LUMA
from untaught.data_pipeline.storage.files import as_path, local_copy
from untaught.data_pipeline.views.view import SMALL_IMAGE_SIZE, WHOLE, View

OneImage = Image.Image | str | os.PathLike[str]
Images = OneImage | Sequence[OneImage]

# When only its encoder is wanted, a method is told of at most this many images, to spare a memory bank's gigabytes.
_MOST_IMAGES = 2**18


class Encoder(nn.Module):
    """A network from images to features [n, d], with its own preprocessing.

        encoder("cat.jpg")              # [1, d]
        encoder([image, "dog.jpg"])     # [2, d], from Pillow images or paths
        encoder(pixels)                 # [n, d], from a tensor [n, channels, height, width]

    Pillow images and paths are resized and cropped as `embed` does it. A tensor is taken at its own size, and holds
    integers as a file stores them or floats in [0, 1]. The encoder normalises either itself.

    Attributes:
        network: The network alone, which takes normalised images.
        normalisation: The mean and deviation of each channel, and the levels of images with more than 8 bits.
        view: The resize and the central crop.
        image_size: The side of that crop. It follows `--image-size`, whereas `trained_size` stays.
        about: The description as its file stores it, which is enough for `rebuild_network`.
        source: The file or timm name that it was loaded from.
        provenance: For weights that another library saved, a sentence on what was taken of them and what was left.
        code: The user's own `method` and `backbone` that it was loaded with, so that a verb can load it again.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, normalisation: Normalisation, view: View, about: dict[str, Any]) -> None:
        super().__init__()
        self.network = network
        self.normalisation = normalisation
        self.view = view
        self.image_size = view.pixels
        self.trained_size = view.pixels
        self.about = about
        self.source: str | None = None
        self.provenance: str | None = None
        self.code: dict[str, Any] = {}
        self.takes_vectors = parse_description(about).backbone.name == VECTOR_NETWORK

        shape = (-1,) if self.takes_vectors else (-1, 1, 1)
        self.register_buffer("mean", torch.tensor(normalisation.mean).view(shape), persistent=False)
        self.register_buffer("std", torch.tensor(normalisation.std).view(shape), persistent=False)

    @property
    def channels(self) -> int:
        """Of the images that it was trained on, or the length of the vectors."""
        return len(self.mean)

    @property
    def input_shape(self) -> list[int]:
        """Of one example after preprocessing."""
        if self.takes_vectors:
            return [self.channels]
        return [self.channels, self.image_size, self.image_size]

    def forward(self, images: Tensor | Images) -> Tensor:
        """The features [n, d]. One Pillow image or path gives [1, d]."""
        # The test is not for `Tensor`, since tracers pass objects of their own.
        if isinstance(images, (Image.Image, str, os.PathLike, list, tuple)):
            images = self.preprocess(images)
        return self.network(self.normalise(images))  # type: ignore[arg-type]

    def preprocess(self, images: Images) -> Tensor:
        """From a Pillow image, a path, or a list of these, to the tensor that the encoder takes.

        It holds floats [n, channels, image_size, image_size] in [0, 1], on the encoder's device.
        """
        if self.takes_vectors:
            raise UserError("This encoder takes feature vectors, as a tensor [n, width], and not images.")
        listed = images if isinstance(images, list | tuple) else [images]
        return load_view(listed, self.view, self.normalisation).to(self.mean)

    def normalise(self, images: Tensor) -> Tensor:
        """From the tensor that the encoder takes to the one that its `network` takes."""
        if not (images.is_floating_point() or self.takes_vectors):
            images = images / 255 if images.dtype == torch.uint8 else self.scale(images)
        if self.channels == 1 and images.shape[1] == 3:
            luma = images.new_tensor(LUMA)[:, None, None]
            images = (images * luma).sum(1, keepdim=True)
        return (images - self.mean) / self.std

    def scale(self, stored: Tensor) -> Tensor:
        """From the values in images of more than 8 bits, floats included, to [0, 1] as in training.

        Values that mark missing data become 0.
        """
        levels = self.normalisation
        if not (levels.black and levels.white):
            raise UserError("This encoder was trained on 8-bit images. Give it uint8, or floats in [0, 1].")
        black = self.mean.new_tensor(levels.black)[:, None, None]
        white = self.mean.new_tensor(levels.white)[:, None, None]

        values = stored.float()
        is_data = (values.abs() < LARGEST_VALUE) & ~torch.isin(values, values.new_tensor(NO_DATA))
        if not stored.is_floating_point():
            largest = torch.iinfo(stored.dtype).max
            if marks_gaps(largest, max(levels.white)):
                is_data &= values < largest
        return torch.where(is_data, (values - black) / (white - black), 0)

    def save(self, file: str | Path) -> None:
        """Writes the weights and the preprocessing, as they are now, to a .safetensors file for `load_encoder`."""
        save_encoder(as_path(file), weights_to_save(self.network), self.describe())

    def describe(self) -> dict[str, Any]:
        """The description to store with its weights: `about`, with the preprocessing as it is now."""
        return self.about | self.describe_preprocessing().as_stored()

    def describe_preprocessing(self) -> Preprocessing:
        """As it is now, in the terms of the encoder's file."""
        return Preprocessing(
            format_version=FORMAT_VERSION,
            image_size=self.view.pixels,
            centre=self.view.centre,
            normalisation=self.normalisation,
            interpolation=self.view.interpolation,
            squash=self.view.crop is not None,
        )


def weights_to_save(network: nn.Module) -> dict[str, Tensor]:
    """A copy of the state dict as safetensors needs it: on the CPU, contiguous, and with no memory shared."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in network.state_dict().items()
    }


def evaluation_view(size: int, centre: float | None = None, interpolation: Any = "bicubic") -> View:
    """A central crop of `centre` of the shorter side: by default ImageNet's 87.5%, or all of a small image."""
    if not centre:
        centre = 1.0 if size <= SMALL_IMAGE_SIZE else 0.875
    return View(
        name="centre", size=size, crop=None, centre=centre, interpolation=interpolation, flip=0, normalise=False
    )


def view_of(preprocessing: Preprocessing) -> View:
    """The resize and the crop that a description asks for."""
    if preprocessing.squash:
        return WHOLE.but(size=preprocessing.image_size, interpolation=preprocessing.interpolation)
    return evaluation_view(preprocessing.image_size, preprocessing.centre, preprocessing.interpolation)


def preprocessing_of(config: RunConfig) -> Preprocessing:
    """How a run's encoder prepares its images."""
    return Preprocessing(
        format_version=FORMAT_VERSION,
        image_size=config.image_size,
        centre=evaluation_view(config.image_size, config.centre).centre,
        normalisation=config.normalisation,
        **config.model_dump(include={"squash", "interpolation"}, exclude_defaults=True),
    )


def describe_encoder(method: Method, config: RunConfig) -> dict[str, Any]:
    """The description to store with the weights of `method.encoder()`."""
    preprocessing = preprocessing_of(config).as_stored()
    network = method.encoder()
    if type(network) is Backbone:
        return BackboneDescription(**preprocessing, backbone=network.settings, arguments=network.arguments).as_stored()
    return MethodDescription(
        **preprocessing,
        config=config.model_dump(exclude=set(LAYOUT)),
        data=DataDescription.model_validate(method.data, from_attributes=True),
        backbones=[path for path, module in network.named_modules() if isinstance(module, Backbone)],
    ).as_stored()


def load_encoder(encoder: str | Path | Mapping[str, Any], method: Any = None, backbone: Any = None) -> Encoder:
    """Loads an encoder, on the CPU and in evaluation mode.

    A run folder never decides which code gets executed. So where the network is built by your own code, give that
    again: the same class, factory or instance, or its `file.py:Name`.

    Args:
        encoder: A run folder, what `pretrain` returned, an encoder's file, or the name of a pretrained timm model.
            A fitted model's folder, or what `fit` returned, gives that model's encoder. It may also be a model of
            the Hugging Face Hub, by name or as a folder, or the checkpoint of a method such as DINO or MoCo.
        method: Your own method, if it has an `encoder()` of its own.
        backbone: Your own backbone, or the architecture of a checkpoint that does not show it.
    """
    source = run_in_result(encoder) if isinstance(encoder, Mapping) else encoder
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"A {type(source).__name__} cannot be loaded. Give a run folder, what `pretrain` returned, an encoder's "
            "file or a timm model's name."
        )
    with torch.device("cpu"), torch.random.fork_rng([]):
        foreign = ForeignWeights.open(source)
        if foreign:
            return _load_foreign(foreign, backbone).eval()
        file = find_encoder(source)
        if file is None:
            return _load_timm_model(timm_name(source)).eval()
        with local_copy(file) as local:
            loaded = _load_file(local, {"method": method, "backbone": backbone})
        loaded.source = str(file)
        return loaded.eval()


def run_in_result(result: Mapping[str, Any]) -> str:
    """The run folder in what `pretrain` returned, or the model's folder in what `fit` returned."""
    if "run" not in result and "model" in result:
        return result["model"]
    if "run" not in result:
        raise UserError(f"This is not what `pretrain` returned: it has no `run`, only {', '.join(map(str, result))}.")
    return result["run"]


def _load_timm_model(name: str) -> Encoder:
    network = Backbone.download(name)
    data = timm.data.resolve_model_data_config(network.model)
    preprocessing = Preprocessing(
        image_size=data["input_size"][-1],
        centre=min(data["crop_pct"], 1),
        normalisation=Normalisation(mean=data["mean"], std=data["std"]),
        interpolation=data["interpolation"],
        squash=data["crop_mode"] == "squash",
    )
    about = BackboneDescription(backbone=network.settings, arguments=network.arguments).as_stored()
    encoder = Encoder(network, preprocessing.normalisation, view_of(preprocessing), about)
    encoder.source = name
    return encoder


def _load_foreign(foreign: ForeignWeights, backbone: Any) -> Encoder:
    with _allowing({"backbone": backbone}) as own_code:
        architecture, preprocessing = foreign.describe(own_code.get("backbone", backbone))
        settings = BackboneSettings.parse(architecture | {"authors_pooling": True}, "backbone.")
        network = Backbones(settings, preprocessing.image_size, preprocessing.normalisation.channels)()
    network.number = None  # As a method's teacher, it must not pass for one of that method's own backbones.
    Pretrained(foreign.source).load_backbones([network])

    about = BackboneDescription(backbone=network.settings, arguments=network.arguments).as_stored()
    encoder = Encoder(network, preprocessing.normalisation, view_of(preprocessing), about)
    encoder.source = canonical_source(foreign.source)
    encoder.provenance = foreign.provenance(network.model, settings.name)
    if backbone is not None:
        encoder.code = {"backbone": settings.name if isinstance(backbone, str) else backbone}
    return encoder


@contextmanager
def _allowing(code: dict[str, Any]) -> Iterator[dict[str, str]]:
    """Within it, no user's code may run but what the caller gave as `method` and `backbone`. It yields their names."""
    with CODE.scope() as scope:
        names = {}
        for key, given in code.items():
            plugins = METHODS if key == "method" else BACKBONES
            if given is not None:
                names[key] = canonical_name(given) if isinstance(given, str) else plugins.name_of(given, scope)
        own_code = {key: name for key, name in names.items() if names_own_code(name)}
        with running_only(own_code.values()):
            yield own_code


def _load_file(file: Path, code: dict[str, Any]) -> Encoder:
    """`code` has what the caller gave as `method` and `backbone`."""
    about = read_description(file)
    assert about  # Any other file is foreign.
    with _allowing(code) as own_code:
        _use_given_code(about, own_code)
        network = rebuild_network(about)

    try:
        network.load_state_dict(read_weights(file))
    except RuntimeError as error:
        raise UserError(f"The weights in {file} do not fit the network that the code builds. {error}") from None
    description = parse_description(about)
    encoder = Encoder(network, description.normalisation, view_of(description), about)
    encoder.code = {key: name if isinstance(code[key], str) else code[key] for key, name in own_code.items()}
    return encoder


def _use_given_code(about: dict[str, Any], given: dict[str, str], nested: bool = False) -> None:
    """Puts the caller's names into a stored description, since code may have moved, or gone from a cell to a file."""
    settings = about.get("config", about)
    for key, name in given.items():
        saved = settings.get(key, {}).get("name", "")
        if is_object_name(saved) and is_object_name(name) and name != saved:
            raise missing_object(saved, key, namesake=name)
        if is_object_name(saved) or (is_file_name(saved) and not nested):
            settings[key]["name"] = name

    # A fine-tuned encoder holds the description of the one that it started from, as text.
    method = settings.get("method", {})
    if given and method.get("name", "").startswith("evaluate:"):
        original = json.loads(method["encoder"])
        _use_given_code(original, given, nested=True)
        method["encoder"] = json.dumps(original)


def rebuild_network(about: Mapping[str, Any]) -> nn.Module:
    """The network of a stored description, with new weights. This runs whatever code the description names."""
    description = parse_description(about)
    if isinstance(description, BackboneDescription):
        input_shape = (description.normalisation.channels, description.image_size, description.image_size)
        return Backbone(description.backbone, description.arguments, input_shape=input_shape)

    config = RunConfig.parse(description.config)
    size = min(description.data.size, _MOST_IMAGES)
    data = Data(
        size=size,
        image_size=description.data.image_size,
        seed=description.data.seed,
        channels=description.data.channels,
        classes=description.data.classes,
        labels=torch.zeros(size, dtype=torch.long, device="cpu"),
        batch_size=config.batch_size,
        normalisation=config.normalisation,
    )
    # A method may save its teacher, whose weights are frozen.
    return build_method(config, data).encoder().requires_grad_()

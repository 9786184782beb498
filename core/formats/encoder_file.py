"""An encoder's file: its weights as safetensors, and in the metadata a description of how to rebuild it.

Wherever an encoder is taken, its `source` is a run folder, such a file, the name of a pretrained model in timm or on
the Hugging Face Hub, or a folder or file of weights that another library saved.

A fitted model's file is an encoder's file that also holds a head, and a second description. So it can be taken as an
encoder too, and one rename replaces the whole model.
"""

import json
from pathlib import Path
from typing import Any

import timm
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from untaught.core.formats.hub import CONFIG_FILE, HUB_SCHEME, TIMM_OWNER, WEIGHT_FILES, hub_repository
from untaught.core.formats.run_folder import RunFolder, check_format
from untaught.data_pipeline.base.errors import UserError, did_you_mean
from untaught.data_pipeline.storage.files import as_path, atomically, local_copy, naming_read_errors

MODEL_FILE = "fitted.safetensors"  # In a fitted model's folder.
NO_WEIGHTS = "none"  # `--init none` starts from random weights, even where the method's recipe has an `init`.

_METADATA_KEY = "untaught"
_MODEL_KEY = "untaught_model"
_HEAD_PREFIX = "untaught_head."


def save_encoder(file: Path, weights: dict[str, Tensor], about: dict[str, Any]) -> None:
    """Writes the file whole or not at all. `about` is the description, as JSON's types."""
    with atomically(file) as partial:
        save_file(weights, partial, metadata={_METADATA_KEY: json.dumps(about)})


def write_model(
    file: Path, weights: dict[str, Tensor], about: dict[str, Any], head: dict[str, Tensor], about_model: dict[str, Any]
) -> None:
    """Writes a fitted model to a local file: what `save_encoder` takes, and the head with its own description."""
    tensors = weights | {_HEAD_PREFIX + name: tensor for name, tensor in head.items()}
    save_file(tensors, file, metadata={_METADATA_KEY: json.dumps(about), _MODEL_KEY: json.dumps(about_model)})


def read_description(file: Path) -> dict[str, Any] | None:
    """The description as it is stored, or None for any file that untaught did not save."""
    return _read_metadata(file, _METADATA_KEY)


def read_model_description(file: Path) -> dict[str, Any] | None:
    """What a fitted model's file says about its head, or None for any other file."""
    return _read_metadata(file, _MODEL_KEY)


def _read_metadata(file: Path, key: str) -> dict[str, Any] | None:
    try:
        with local_copy(file) as local, safe_open(local, "pt") as contents:
            metadata = contents.metadata() or {}
    except SafetensorError:
        return None
    if key not in metadata:
        return None
    about = json.loads(metadata[key])
    check_format(about["format_version"], file)
    return about


def read_weights(file: Path) -> dict[str, Tensor]:
    """The network's state dict, on the CPU, without a fitted model's head. The file may be in an object store."""
    with local_copy(file) as local:
        return {name: tensor for name, tensor in load_file(local).items() if not name.startswith(_HEAD_PREFIX)}


def read_head(file: Path) -> dict[str, Tensor]:
    """The state dict of the head in a fitted model's local file."""
    with safe_open(file, "pt") as contents:
        return {name: contents.get_tensor(_HEAD_PREFIX + name) for name in ("weight", "bias")}


def encoder_in(folder: Path) -> Path:
    """Where the folder of a run, a fitted model or a model of the hub has its encoder. There may be no such file."""
    of_a_run = RunFolder(folder).encoder
    candidates = (folder / MODEL_FILE, of_a_run, *(folder / name for name in WEIGHT_FILES))
    return next((file for file in candidates if file.exists()), of_a_run)


def _source_path(source: str | Path) -> Path:
    """In the hub's cache a model's weights are a link to a blob, and only the link has the config beside it."""
    given = Path(source).expanduser()
    if given.name in WEIGHT_FILES and given.is_symlink() and given.with_name(CONFIG_FILE).exists():
        return as_path(given.parent) / given.name
    return as_path(source)


def find_encoder(source: str | Path) -> Path | None:
    """The file that a run's folder, a model's folder or a file's name stands for, or None if there is no such path."""
    if hub_repository(str(source)):
        return None
    path = _source_path(source)
    with naming_read_errors(path):
        if not path.exists():
            return None
    file = encoder_in(path) if path.is_dir() else path
    if not file.exists():
        raise UserError(f"{path} has no {file.name}: it is not a run, or has not saved a checkpoint yet.")
    return file


def run_of(source: str) -> RunFolder | None:
    """The run that an encoder's file belongs to. The file is in the run's folder, or in its `encoders/`."""
    file = find_encoder(source)
    # A model's folder or an export may lie within a run's, and is no part of it.
    if file is None or file.name in (MODEL_FILE, *WEIGHT_FILES):
        return None
    runs = map(RunFolder, file.parents[:2])
    return next((run for run in runs if run.config.exists()), None)


def canonical_source(source: str | Path) -> str:
    """A name for an encoder that means the same in any working directory."""
    repository = hub_repository(str(source))
    if repository:
        return HUB_SCHEME + repository
    if names_a_published_model(str(source)):
        return str(source)
    return str(_source_path(source))


def names_a_published_model(source: str) -> bool:
    """Whether it names a model of timm or the hub on any machine. A bare OWNER/NAME may be a path on another."""
    return timm.is_model(source) or source.startswith((TIMM_OWNER, HUB_SCHEME))


def timm_name(source: str | Path) -> str:
    """timm's name for a source that is no path. Raises unless timm has pretrained weights for it."""
    name = str(source).removeprefix(TIMM_OWNER)
    if not timm.is_model(name):
        of_the_hub = f" A model on the Hugging Face Hub is named {HUB_SCHEME}OWNER/NAME." if "/" in name else ""
        raise UserError(
            f"{source} is neither a run folder, a file nor the name of a timm model."
            f"{did_you_mean(Path(name).name, timm.list_models())}{of_the_hub}"
        )
    architecture, has_tag, _ = name.partition(".")  # As in resnet18.a1_in1k.
    known = timm.list_pretrained(f"{architecture}.*")
    if not known or (has_tag and name not in known):
        raise UserError(f"timm has no pretrained weights called {name}.{did_you_mean(name, known)}")
    return name

"""Models on the Hugging Face Hub: their names, the files of their folders, and downloading those."""

import os
import re
from pathlib import Path

from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

from untaught.data_pipeline.base.errors import UserError

HUB_SCHEME = "hf-hub:"
TIMM_OWNER = "timm/"  # As in timm/resnet18.a1_in1k. timm itself loads these models.
CONFIG_FILE = "config.json"
PROCESSOR_FILE = "preprocessor_config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # The first that exists is used.

_OWNER_AND_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(@[\w.-]+)?")
_PUBLISHERS = ("apple", "facebook", "google", "laion", "microsoft", "nvidia", "openai")
_SUFFIXES_OF_FILES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")


def hub_repository(source: str) -> str | None:
    """`OWNER/NAME[@REVISION]` if the source names a model of the hub that is not one of timm's own.

    Without `hf-hub:`, the owner must be a well-known publisher or the model be in the hub's cache, and there must be
    no folder OWNER. Otherwise a mistyped path could load a stranger's weights.
    """
    if source.startswith((HUB_SCHEME, "hf_hub:")):
        return source[len(HUB_SCHEME) :]
    match = _OWNER_AND_NAME.fullmatch(source)
    if not match or os.path.exists(match[1]) or source.startswith(TIMM_OWNER) or source.endswith(_SUFFIXES_OF_FILES):
        return None
    return source if match[1] in _PUBLISHERS or _is_cached(source) else None


def _is_cached(repository: str) -> bool:
    folder = "models--" + repository.partition("@")[0].replace("/", "--")
    return any(Path(constants.HF_HUB_CACHE, folder).glob(f"snapshots/*/{CONFIG_FILE}"))


def download(repository: str) -> Path:
    """The model's weights in the hub's local cache, with its configs beside them."""
    name, _, revision = repository.partition("@")

    def fetch(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file, revision=revision or None))
        except EntryNotFoundError:  # Without a network, that is any file which is not in the cache.
            return None

    unknown = f"{repository} is neither a run folder, a file nor a model that the Hugging Face Hub gives"
    try:
        weights = next(filter(None, map(fetch, WEIGHT_FILES)), None) if fetch(CONFIG_FILE) else None
        if weights is None:
            raise UserError(f"{unknown}: its {CONFIG_FILE} and {' or '.join(WEIGHT_FILES)} cannot be downloaded.")
        fetch(PROCESSOR_FILE)
    except (HfHubHTTPError, HFValidationError, OSError) as error:
        raise UserError(f"{unknown}. {error}") from None
    return weights

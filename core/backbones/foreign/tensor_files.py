"""Reads the tensors of a checkpoint, however they are nested, and runs none of the code that it names."""

import pickle
import pickletools
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.storage.files import local_copy

Weights = dict[str, Tensor]

_UNREADABLE = (
    *(SafetensorError, pickle.UnpicklingError, zipfile.BadZipFile),
    *(RuntimeError, EOFError, ValueError, TypeError, AttributeError, LookupError),
)
_PICKLES_OF_OLD_FORMAT = 4  # Before PyTorch 1.6: a magic number, a version, facts about the machine, and the object.
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}  # Pickle's protocol 2 writes the old names.


def read_tensors(file: Path) -> Weights:
    """Every tensor of a file from safetensors or `torch.save`. The keys of nested dicts are joined with dots."""
    try:
        with local_copy(file) as local:
            contents = load_file(local) if _is_safetensors(local) else _load_pickled(local)
        tensors = dict(_flattened(contents))
    except _UNREADABLE:
        tensors = {}
    if not tensors:
        raise UserError(
            f"{file} is damaged, or is not a state dict. It must hold named tensors, from safetensors or torch.save. "
            "A whole pickled model is code, and is never loaded."
        )
    return tensors


def _is_safetensors(file: Path) -> bool:
    """By its header, which is a length and then JSON. A file in the hub's cache has no suffix."""
    with file.open("rb") as stream:
        return stream.read(9)[8:] == b"{"


def _flattened(contents: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    if not isinstance(contents, Mapping):
        return
    for key, value in contents.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value.detach()
        else:
            yield from _flattened(value, f"{prefix}{key}.")


class _NoAttributes(dict[str, Any]):
    def update(self, *_: Any, **__: Any) -> None:
        """Discards an object's pickled state, which need not be a mapping."""


def _stand_in(*_: Any) -> OrderedDict[Any, Any]:
    """The one type to which PyTorch's restricted unpickler gives both items and attributes."""
    placeholder: OrderedDict[Any, Any] = OrderedDict()
    placeholder.__dict__ = _NoAttributes()
    return placeholder


class _StandIn:
    """Takes the place of every class and function that PyTorch does not know to be safe, such as `Namespace`."""

    __new__ = _stand_in  # type: ignore[assignment]


def _load_pickled(file: Path) -> Any:
    """PyTorch looks in its own list of safe names first, so tensors are built as usual."""
    with torch.serialization.safe_globals([(_StandIn, name) for name in _named_code(file)]):
        return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))


def _named_code(file: Path) -> set[str]:
    """The classes and functions that the file's pickles refer to. They are only disassembled."""
    if not zipfile.is_zipfile(file):
        with file.open("rb") as stream:
            return {name for _ in range(_PICKLES_OF_OLD_FORMAT) for name in _globals_in(stream)}
    return set(torch.serialization.get_unsafe_globals_in_checkpoint(file))


def _globals_in(stream: IO[bytes]) -> Iterator[str]:
    for operation, argument, _ in pickletools.genops(stream):
        if operation.name == "GLOBAL":
            module, name = str(argument).split(" ")
            yield f"{_PYTHON_2_MODULES.get(module, module)}.{name}"

"""Turns the Python objects among a verb's arguments into names and paths.

| Argument or setting | Also takes |
|---|---|
| `data`, `labelled`, `train`, `test`, `val` | A map-style data set, or what `pack` or `embed` returned |
| `method`, `backbone`, `monitors` | A class, a factory or an instance |
| `encoder`, `encoders`, `run`, `init`, `teacher`, `from_` | What `pretrain` returned, or a loaded `Encoder` |

The same holds within `set=`, `sweep=` and lists.
"""

import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL.Image import Image
from torch import nn

from untaught.core.base.code_store import CODE, label_of
from untaught.core.base.plugin_loading import BACKBONES, METHODS, MONITORS
from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.sources.python_datasets import naming
from untaught.data_pipeline.storage.files import as_path
from untaught.launch.base.display import new_console

if TYPE_CHECKING:
    from untaught.core.assembly.encoder import Encoder

_DATA = ("data", "labelled", "train", "test", "val", "like", "against")
_METHODS = ("method", "method.name", "methods", "names")
_BACKBONES = ("backbone", "backbone.name")
_ENCODERS = ("encoder", "encoders", "run", "init", "teacher", "method.teacher", "from_", "origin")
_GROUPS = ("set", "sweep")  # Their keys are settings, as if they were arguments.
_VERBS_THAT_TRAIN_IN_OUT = ("pretrain", "compare", "evaluate")


class ArgumentNamer:
    """Names the objects of one call. The names, and any temporary files, last until `lifetime` closes.

    Modules that import timm are imported only once an object needs them, since that takes seconds.
    """

    def __init__(self, verb: str, arguments: Mapping[str, Any], lifetime: ExitStack) -> None:
        self._verb = verb
        self._arguments = arguments
        self._lifetime = lifetime
        self._scope = lifetime.enter_context(CODE.scope())
        self._given_settings: set[str] = set()  # As in "method.temperature".
        self._fixed_settings: set[str] = set()  # Those that came with a method's object.
        self._code_of_encoders: dict[str, Any] = {}  # By the setting that takes it.

    def named_arguments(self) -> dict[str, Any]:
        """The verb's arguments, with a name in the place of each object."""
        named = {key: self._name(key, value) for key, value in self._arguments.items()}
        self._add_code_of_encoders(named)
        conflicts = sorted(self._given_settings & self._fixed_settings)
        if conflicts:
            raise UserError(f"{conflicts[0]} is set twice: in the method that you passed, and as a setting.")
        if self._arguments.get("detach") and self._scope.objects:
            raise UserError(
                "A detached job outlives this process, so it cannot take Python objects. Put the code in a file on "
                "the cluster, and give /path/to/file.py:Name."
            )
        return named

    def _name(self, key: str, value: Any) -> Any:
        """`key` is the argument or the dotted setting that `value` is given for."""
        if value is None:
            return None
        if key in _GROUPS:
            return self._name_group(key, value)
        self._given_settings.add(key)
        if isinstance(value, str | int | float):  # The settings check these, and know what the verb takes.
            return value
        if key == "like" and isinstance(value, Image):
            value = [value]
        if key in _DATA:
            return self._lifetime.enter_context(naming(_outputs_as_paths(key, value)))
        if isinstance(value, os.PathLike):
            return value
        if type(value) in (list, tuple):
            return type(value)(self._name(key, each) for each in value)
        if key in _ENCODERS:
            return self._name_encoder(key, value)
        if isinstance(value, Mapping):
            return {inner: self._name(f"{key}.{inner}", each) for inner, each in value.items()}
        return self._name_code(key, value)

    def _name_group(self, group: str, settings: Any) -> Any:
        if not isinstance(settings, Mapping):  # Texts such as "method.temperature=0.2", which hold no objects.
            texts = [settings] if isinstance(settings, str) else settings
            self._given_settings.update(str(text).partition("=")[0].strip() for text in texts)
            return settings
        named = {}
        for key, value in settings.items():
            if group == "sweep" and isinstance(value, list | tuple):
                named[key] = [self._name(str(key), each) for each in value]
            else:
                named[key] = self._name(str(key), value)
        return named

    # Code.

    def _name_code(self, key: str, value: Any) -> Any:
        if key == "monitors":
            return self._name_monitor(value)
        if not callable(value):
            return value
        if key in _METHODS:
            return self._name_method(value)
        if key in _BACKBONES:
            return self._name_backbone(value)
        if key.startswith("method."):
            # A teacher's instance may have the same name as the student's, whose weights are the ones that matter.
            earlier = dict(self._scope.objects)
            name = BACKBONES.name_of(value, self._scope)
            self._scope.objects.update(earlier)
            return name
        return value

    def _name_method(self, method: Any) -> str:
        from untaught.core.contract.method_objects import as_method_class, fixed_settings

        self._fixed_settings.update(f"method.{key}" for key in fixed_settings(as_method_class(method)))
        if isinstance(method, nn.Module) and self._verb in ("pretrain", "compare"):
            new_console().print(
                f"{label_of(method)} is built again for this data, with the settings of your instance and new weights. "
                "To start from its backbone's weights, pass that network as backbone=."
            )
        return METHODS.name_of(method, self._scope)

    def _name_backbone(self, backbone: Any) -> str:
        from untaught.core.assembly.encoder import Encoder

        if isinstance(backbone, Encoder):
            raise UserError("A loaded encoder is more than a backbone. To train it further, pass it as init=.")
        if self._resumes() and not self._arguments.get("init"):
            # The name covers the code alone, and a class or a factory may load other weights with the same code.
            holds = "has" if isinstance(backbone, nn.Module) else "may load"
            new_console().print(
                f"Training has started in {self._arguments['out']} already, so it keeps its own weights. To start "
                f"from those that your {label_of(backbone)} {holds} now, choose another out=."
            )
        return BACKBONES.name_of(backbone, self._scope)

    def _resumes(self) -> bool:
        if self._verb not in ("pretrain", "compare"):
            return False
        runs = runs_in(as_path(self._arguments["out"]))
        return any(run.encoder.exists() for run in runs)

    def _name_monitor(self, monitor: Any) -> Any:
        if hasattr(monitor, "observe") and not isinstance(monitor, type):
            return self._scope.add(partial(_watching, monitor), label=label_of(monitor))
        return MONITORS.name_of(monitor, self._scope) if callable(monitor) else monitor

    # Runs and encoders.

    def _name_encoder(self, key: str, value: Any) -> Any:
        from untaught.core.assembly.encoder import Encoder, run_in_result
        from untaught.core.assembly.fitted_model import FittedModel

        if isinstance(value, Mapping):
            return run_in_result(value)
        if isinstance(value, FittedModel):
            if self._verb != "export":
                return self._name_encoder(key, value.encoder)
            self._note_code_of(key, value.encoder)
            folder = self._lifetime.enter_context(tempfile.TemporaryDirectory(prefix="untaught-"))
            value.save(folder)
            return folder
        if isinstance(value, Encoder):
            self._note_code_of(key, value)
            return self._location_of(key, value)
        if isinstance(value, nn.Module):
            raise UserError(
                f"{key}= takes a run or an encoder from `load_encoder`, and {label_of(value)} is neither. "
                "`pretrain(data, backbone=network, max_steps=0, out=...)` makes a run of a network as it is."
            )
        return value

    def _location_of(self, key: str, encoder: "Encoder") -> str:
        from untaught.launch.base import loaded_encoders

        if key == "run":
            return loaded_encoders.run_of_loaded(encoder)
        if key in ("from_", "origin"):
            return loaded_encoders.checkpoint_of_loaded(encoder)
        if key in ("encoder", "encoders"):
            # Its own run is the best name, since scores are recorded there, and its training images are known.
            source = loaded_encoders.unchanged_source(encoder)
            if source:
                return source

        out = self._arguments.get("out")
        if out and self._verb in _VERBS_THAT_TRAIN_IN_OUT:
            folder = as_path(out)
            return self._lifetime.enter_context(loaded_encoders.kept_in(folder, encoder, partial(runs_in, folder)))
        if self._arguments.get("address") not in (None, "local"):
            raise UserError(
                "This encoder's weights are in this process alone, where the cluster cannot read them. Write them to "
                "shared storage with `encoder.save(file)`, and pass that file."
            )
        return self._lifetime.enter_context(loaded_encoders.temporary_file(encoder))

    def _note_code_of(self, key: str, encoder: "Encoder") -> None:
        """The caller gave this code to `load_encoder`, and so need not give it again."""
        code = encoder.code
        if key == "init":
            self._code_of_encoders["backbone"] = code.get("backbone")
        elif key in ("teacher", "method.teacher"):
            self._code_of_encoders["method.teacher_backbone"] = code.get("backbone")
        else:
            self._code_of_encoders |= code

    def _add_code_of_encoders(self, named: dict[str, Any]) -> None:
        for key, code in self._code_of_encoders.items():
            if code is None or self._given_settings & {key, f"{key}.name"}:
                continue
            name = self._name(key, code)
            if key in named:
                named[key] = name
            elif "set" in named:
                named["set"] = _with_setting(named.get("set"), key, name)


def runs_in(out: Path) -> list[RunFolder]:
    """The run in a verb's `out`, or the trials of a comparison there."""
    runs = [RunFolder(path) for path in (out, *out.glob("trials/*"))]
    return [run for run in runs if run.config.exists()]


def _watching(monitor: Any, run: Any) -> Any:
    """A run builds a monitor by calling its class. This takes the place of the class, for the user's instance."""
    monitor.run = run
    return monitor


def _outputs_as_paths(key: str, data: Any) -> Any:
    """`pack` and `embed` return where they wrote, under `out`."""
    if _is_written_data(data):
        return data["out"]
    if isinstance(data, dict) and "run" in data:
        raise UserError(f"{key}= takes images, or what `pack` or `embed` wrote, and this is a run.")
    if isinstance(data, tuple) and hasattr(data, "features"):
        raise UserError(f"{key}= reads features from a file. Give `embed` an out=, and pass what it returns then.")
    if isinstance(data, list | tuple) and any(map(_is_written_data, data)):
        return [_outputs_as_paths(key, each) for each in data]
    return data


def _is_written_data(value: Any) -> bool:
    return isinstance(value, dict) and {"out", "images"} <= value.keys()


def _with_setting(settings: Any, key: str, value: str) -> Any:
    """`settings` is a verb's `set`, in any of its forms."""
    if settings is None or isinstance(settings, Mapping):
        return {key: value, **(settings or {})}
    texts = [settings] if isinstance(settings, str) else settings
    return [f"{key}={value}", *texts]

"""From a backbone's name to a network: any timm model, one of a few of our own, or a user's."""

import copy
import inspect
import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import timm
import torch
from timm.models import Eva, VisionTransformer
from torch import nn

from untaught.core.backbones.timm_additions import QUICK, TINY, VECTOR_NETWORK, WIDE_RESNETS, build
from untaught.core.base.plugin_loading import BACKBONES
from untaught.core.base.trust import is_object_name, names_own_code
from untaught.data_pipeline.base.errors import UserError, did_you_mean

_USUAL_ARGUMENTS = {"in_chans": 3, "img_size": 224}


class Architecture(NamedTuple):
    """What is known of a backbone before it is built."""

    kind: type  # Its class, or `nn.Module` where that is unknown.
    arguments: set[str]  # Those that it is known to take.


def is_plain_vit(kind: type) -> bool:
    """Whether networks of this class keep one token for each patch through all their blocks. A Swin does not.

    timm builds the ViTs with rotary positions, DINOv3's among them, as `Eva`.
    """
    return issubclass(kind, VisionTransformer | Eva)


def pooling_of_authors(name: str) -> dict[str, str]:
    """The arguments with which a timm model pools as its authors do. For DINOv3's ViTs, timm averages the patches."""
    return {"global_pool": "token"} if re.search(r"\bvit_\w+_dinov3", name) else {}


def is_plugin(name: str) -> bool:
    """Whether this is a user's backbone: in an installed package, in a file, or passed from Python."""
    return names_own_code(name) or name.lower() in BACKBONES.names()


def passed_instance(name: str) -> nn.Module | None:
    """The caller's own network, if the name stands for one. It must not be changed."""
    if not is_object_name(name):
        return None
    passed = BACKBONES.load(name)
    return passed if isinstance(passed, nn.Module) else None


def create(name: str, arguments: dict[str, Any]) -> Any:
    """A new network. One that was passed from Python is on the CPU, and any other on the default device."""
    builder = _builder(name)
    try:
        return builder(**arguments)
    except (TypeError, ValueError, AssertionError, RuntimeError) as error:
        raise UserError(f"Cannot build the backbone {name} with {arguments}: {error}") from error


def examine(name: str) -> Architecture:
    """Finds out what a name builds. It leaves the random generators as they were."""
    if is_object_name(name):
        return _examine_passed(name)
    if is_plugin(name):
        plugin = _builder(name)
        kind = plugin if isinstance(plugin, type) else nn.Module
        return Architecture(kind, set(inspect.signature(plugin).parameters))
    return _examine_built_in(name)


@cache  # Resolving a run's settings asks several times, and each answer builds the whole network.
def _examine_built_in(name: str) -> Architecture:
    with torch.device("meta"):
        kind = type(create(name, {}))
    # timm's functions take `**kwargs`, so the arguments are found in the classes.
    arguments = {argument for base in kind.__mro__ for argument in inspect.signature(base).parameters}
    return Architecture(kind, {"in_chans", *arguments})


def _builder(name: str) -> Callable[..., Any]:
    if is_object_name(name):
        return partial(_build_passed, BACKBONES.load(name))
    built_in = name in (TINY, QUICK, VECTOR_NETWORK, *WIDE_RESNETS) or timm.is_model(name)
    if is_plugin(name):
        if built_in:
            raise UserError(f"An installed package provides the backbone {name}, which is a built-in name. Rename it.")
        return BACKBONES.load(name)
    if not built_in:
        own = [TINY, QUICK, *WIDE_RESNETS, *BACKBONES.names()]
        raise UserError(
            f"Unknown backbone {name!r}.{did_you_mean(name, [*own, *timm.list_models()])} "
            f"Use {', '.join(own)}, any name in timm.list_models(), or file.py:Class."
        )
    return partial(build, name)


def _build_passed(passed: Any, /, **arguments: Any) -> nn.Module:
    """Builds on the CPU even for a dry run, since such code often loads weights or wraps layers that exist already."""
    with torch.device("cpu"):
        if not isinstance(passed, nn.Module):
            network = passed(**arguments)
        elif arguments:
            raise TypeError("an instance takes no arguments. Pass its class instead.")
        else:
            network = passed
        if not isinstance(network, nn.Module):
            raise TypeError(f"it gives a {type(network).__name__}, and not an nn.Module.")
        # A class or a factory may hand out the caller's own layers too, as `lambda: net` does.
        return copy.deepcopy(network).cpu().float().train()


def _examine_passed(name: str) -> Architecture:
    passed = BACKBONES.load(name)
    if isinstance(passed, nn.Module):
        return Architecture(type(passed), set())
    chosen_by_the_user = passed.keywords if isinstance(passed, partial) else {}
    arguments = set(inspect.signature(passed).parameters) - set(chosen_by_the_user)
    return Architecture(passed if isinstance(passed, type) else _kind_from_factory(name), arguments)


@lru_cache(maxsize=8)
def _kind_from_factory(name: str) -> type:
    """Calls the factory once, since a ViT gets another recipe than a ConvNet. The name holds the code's digest."""
    parameters = inspect.signature(BACKBONES.load(name)).parameters.values()
    required = {
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    if not required <= _USUAL_ARGUMENTS.keys():
        return nn.Module
    with torch.random.fork_rng([]):
        return type(create(name, {key: _USUAL_ARGUMENTS[key] for key in required}))

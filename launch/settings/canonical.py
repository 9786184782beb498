"""One spelling for each name and path that the user gave.

A run saves that spelling. So it means the same in any working directory, and a repeated command compares equal to it.
"""

from collections.abc import Mapping
from typing import Any

from untaught.core.base.plugin_loading import MONITORS, canonical_name
from untaught.core.base.trust import names_own_code
from untaught.core.formats.encoder_file import NO_WEIGHTS, canonical_source
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.sources.discovery import canonical_sources, listed
from untaught.data_pipeline.storage.remote import canonical
from untaught.launch.settings.overrides import NAMED, normalise

_GROUPS = (*NAMED, "views", "normalisation", "unfreeze")


def canonical_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """A normalised copy of the user's settings, with absolute paths and canonical names."""
    asked = normalise(given)
    for key in _GROUPS:
        if not isinstance(asked.get(key, {}), Mapping):
            raise UserError(f"Bad setting {key}={asked[key]!r}: it is a group of settings, as in {key}.NAME=VALUE.")
    if asked.get("init") and asked.get("origin"):
        raise UserError("Give --init or --from, not both: --from takes its weights from the other run.")
    _respell_data(asked)
    _respell_names(asked)
    _respell_weights(asked)
    return asked


def _respell_data(asked: dict[str, Any]) -> None:
    asked["data"] = canonical_sources(asked["data"])
    if asked.get("val"):
        asked["val"] = canonical_sources(asked["val"])
    for key in ("pairs", "rankings"):
        if asked.get(key):
            asked[key] = canonical(str(asked[key]))


def _respell_names(asked: dict[str, Any]) -> None:
    for key, respell in (("method", canonical_name), ("backbone", _backbone_name), ("optimizer", str.lower)):
        group = asked.get(key, {})
        if "name" in group:
            group["name"] = respell(str(group["name"]))

    monitors = asked.get("monitors")
    if isinstance(monitors, str | list):
        asked["monitors"] = [canonical_name(str(name)) for name in listed(monitors)]
        for name in asked["monitors"]:
            MONITORS.load(name)  # A mistyped name is refused now, and not by a worker.


def _respell_weights(asked: dict[str, Any]) -> None:
    if isinstance(asked.get("init"), str):
        asked["init"] = None if asked["init"] == NO_WEIGHTS else canonical_source(asked["init"])
    method = asked.get("method", {})
    if isinstance(method.get("teacher"), str):
        method["teacher"] = canonical_source(method["teacher"])


def _backbone_name(name: str) -> str:
    """Unlike a method's name, a timm model's keeps its case."""
    if names_own_code(name):
        return canonical_name(name)
    return name.removeprefix("timm/")

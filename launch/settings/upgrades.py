"""Upgrades the config.yaml of an earlier release, so that it means the same training as it did then."""

from collections.abc import Mapping
from typing import Any

from timm.models import is_model_in_modules

from untaught.core.assembly.unfreezing import Unfreeze
from untaught.data_pipeline.base.settings import deep_merge

_ADAPT_IN_0_5 = {"texture": 0.0, "described_draws": 3, "patch_weight": 0.0}


def predates_0_5(stored: Mapping[str, Any]) -> bool:
    """Whether 0.4.0 or an earlier release wrote this config. Every later one lists `unfreeze`."""
    return "unfreeze" not in stored


def upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The config with the settings that did not exist yet, at the values that change nothing. No user's code runs."""
    if not predates_0_5(stored):
        return deep_merge({"method": _ADAPT_IN_0_5}, stored) if _name_of("method", stored) == "adapt" else dict(stored)
    added: dict[str, Any] = {
        "unfreeze": Unfreeze().model_dump(mode="json"),
        "centre": None,
        "squash": False,
        "interpolation": "bicubic",
        "backbone": {"authors_pooling": False},
    }
    if _name_of("method", stored) == "distill":  # Every step had fresh views.
        added["method"] = {"cache_teacher": False}
    return deep_merge(added, stored, _without_vit_treatment(stored))


def _without_vit_treatment(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Up to 0.4.0, timm's `Eva` models did not count as ViTs, so what is for a ViT alone had no effect on them."""
    if not is_model_in_modules(_name_of("backbone", stored), ["eva"]):
        return {}
    settings: dict[str, Any] = {}
    if stored.get("fast"):
        settings["fast"] = {"tokens": [1.0]}
    method = _name_of("method", stored)
    if method.startswith("evaluate:"):
        settings["method"] = {"layer_decay": 1.0}
    elif method == "mocov3":
        settings["method"] = {"as_convnet": True}
    return settings


def _name_of(group: str, stored: Mapping[str, Any]) -> str:
    """Empty where an edited file has none, which validation then reports."""
    settings = stored.get(group)
    return str(settings.get("name", "")) if isinstance(settings, Mapping) else ""

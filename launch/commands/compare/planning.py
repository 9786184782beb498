"""Turns a comparison into its trials. Every mistake in their settings is found here, before the first one starts."""

import math
import re
from itertools import product
from pathlib import Path
from typing import Any

from untaught.core.backbones.timm_additions import QUICK
from untaught.core.base.plugin_loading import canonical_name
from untaught.core.contract.registry import load_method
from untaught.core.formats.encoder_file import NO_WEIGHTS, canonical_source
from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.base.errors import UserError
from untaught.launch.commands.compare.existing import short_name
from untaught.launch.commands.compare.settings import Comparison
from untaught.launch.commands.compare.trial import Trial
from untaught.launch.settings.defaults import default_method
from untaught.launch.settings.fast_sizes import QUICK_SHAPE
from untaught.launch.settings.overrides import merge
from untaught.launch.settings.resolve import resolve
from untaught.launch.settings.training_data import learns_from_labels
from untaught.launch.settings.upgrades import predates_0_5, upgraded

Variants = dict[str, dict[str, Any]]  # The settings in which each differs from the others, by its name.

_MOST_TRIALS = 10_000
_UNTRAINED = "untrained"
# The settings whose defaults depend on the release or the machine. With `format_version`, they count as complete.
_FROM_AN_EARLIER_SEED = (
    "format_version",
    "method",
    "backbone",
    "optimizer",
    "unfreeze",
    "centre",
    "squash",
    "interpolation",
    "fast",
    "batch_size",
)


def plan_trials(comparison: Comparison, shared: dict[str, Any], folder: Path) -> list[Trial]:
    """A trial for each variant and seed. `shared` holds the settings that the user gave for all of them."""
    shared = dict(shared)
    stored = _stored_trials(folder)
    earlier = [config for config in stored.values() if config.get("init") and predates_0_5(config)]
    if earlier and shared.get("init") and not {"backbone", "image_size"} & set(comparison.sweep):
        shared = {"image_size": earlier[0]["image_size"], **shared}
    init = None if earlier else shared.get("init")  # `--init` did not choose the method then.
    variants = _variants(comparison, method_settings=shared.pop("method", {}), init=init)
    shared = merge(_common_network(merge(shared, {"time": comparison.time}), variants, folder, stored), shared)
    if comparison.baselines:
        variants = _with_baselines(variants, comparison)

    first_seed = shared.get("seed", 0)
    trials = []
    for name, variant in variants.items():
        settings = merge(shared, variant)
        title = name
        folder_name = name
        seeds = comparison.seeds
        if name == _UNTRAINED and comparison.labelled:  # It is built by another method than with `--train`.
            folder_name = f"{name}_{settings['method']['name'].rpartition(':')[2]}"
        if name == _UNTRAINED and settings.get("init") not in (None, NO_WEIGHTS):
            title = f"stock {short_name(str(settings['init']))}"
            seeds = 1  # Its weights do not depend on the seed.

        for seed in range(first_seed, first_seed + seeds):
            asked = {key: value for key, value in (settings | {"seed": seed}).items() if value is not None}
            run = RunFolder(folder / "trials" / re.sub(r"[^\w.=+-]+", "_", f"{folder_name}-seed{seed}"))
            sibling = stored.get(run.path.name.rpartition("-seed")[0])
            if sibling and not run.config.exists():  # The seeds of one variant must train alike.
                chosen = {key: value for key, value in upgraded(sibling).items() if key in _FROM_AN_EARLIER_SEED}
                asked = merge(chosen, asked)
            # A new trial can have no mistake that the first seed lacks, but one that exists may hold other settings.
            if seed == first_seed or run.config.exists():
                config = resolve(run, merge(asked)).config
            trials.append(Trial(title, run.path, asked, learns_from_labels(config) and config.max_steps != 0))
    return trials


def _stored_trials(folder: Path) -> Variants:
    """A stored config of each variant that has `--init` or `--fast`, whose defaults may be others by now."""
    trials = {}
    for file in sorted((folder / "trials").glob("[!.]*/config.yaml")):
        stored = RunFolder(file.parent).read_config()
        if stored and (stored.get("init") or stored.get("fast")):
            trials[file.parent.name.rpartition("-seed")[0]] = stored
    return trials


def _variants(comparison: Comparison, method_settings: dict[str, Any], init: str | None) -> Variants:
    """Each method with each combination of the swept values."""
    methods = list(dict.fromkeys(map(canonical_name, comparison.methods or [default_method(init)])))
    count = len(methods) * math.prod(len(values) for values in comparison.sweep.values())
    if count * comparison.seeds > _MOST_TRIALS:
        raise UserError(f"That is more than {_MOST_TRIALS:,} trials.")

    variants = {}
    for method in methods:
        settings = {"method": _settings_of_method(method, method_settings)}
        method_name = method.rpartition(":")[2]
        for values in product(*comparison.sweep.values()):
            swept = dict(zip(comparison.sweep, values, strict=True))
            assignments = [f"{key}={value}" for key, value in swept.items()]
            variants[" ".join([method_name, *assignments])] = merge(settings, swept)
    if len(variants) < count:
        raise UserError("Two of these methods or values have the same name.")
    return variants


def _settings_of_method(method: str, given: dict[str, Any]) -> dict[str, Any]:
    """`--teacher` goes only to the methods that take one."""
    settings = {**given, "name": method}
    teacher = settings.pop("teacher", None)
    if teacher and "teacher" in load_method(method).Config.model_fields:
        settings["teacher"] = canonical_source(teacher)
    return settings


def _common_network(shared: dict[str, Any], variants: Variants, folder: Path, stored: Variants) -> dict[str, Any]:
    """The image size, and a backbone or weights that suit every method, since each recipe would choose its own."""
    no_run = RunFolder(folder / ".nowhere")
    configs = [resolve(no_run, merge(shared, variant))[0] for variant in variants.values()]
    if any("backbone" in variant or "image_size" in variant for variant in variants.values()):
        return {}
    pretrained = [config for config in configs if config.init]
    if pretrained and "init" not in shared and not any("init" in variant for variant in variants.values()):
        return {"init": pretrained[0].init, "image_size": pretrained[0].image_size}
    backbones = [config.backbone.model_dump() for config in configs]
    if "backbone" not in shared:
        backbones = [config["backbone"] for config in stored.values() if config.get("fast")] or backbones
    # Some methods need a ViT, and every method can use one. `convnet_quick` serves only if all would choose it.
    vits = [backbone for backbone in backbones if backbone["name"].startswith("vit")]
    usual = [backbone for backbone in backbones if backbone["name"] != QUICK]
    chosen = (vits or usual or backbones)[0]
    shape = QUICK_SHAPE if chosen["name"] == QUICK else ()
    backbone = {key: value for key, value in chosen.items() if key in ("name", *shape)}
    return {"backbone": backbone, "image_size": configs[0].image_size}


def _with_baselines(variants: Variants, comparison: Comparison) -> Variants:
    """Adds the network before training first, and last the one that is trained on the labels of `--train`."""
    if comparison.labelled:
        # Every label of `--data` is tested, so none is left to train a network on.
        method, *_ = variants.values()
        return {_UNTRAINED: merge(method, {"max_steps": 0}), **variants}

    # They share the network and the budget, but not what was set for the methods' own training.
    unset = dict.fromkeys(("optimizer", "views", "pairs", "rankings"))
    supervised = {"method": "supervised", "data": comparison.train, **unset}
    variants = {_UNTRAINED: {**supervised, "max_steps": 0}, **variants}
    variants.setdefault("supervised", supervised)
    return variants

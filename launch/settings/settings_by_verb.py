"""Which settings each verb uses. Any other is refused, since a user who gives it expects something to change."""

from collections.abc import Iterator, Mapping
from typing import Any

from untaught.core.assembly.config import LAYOUT, RunConfig
from untaught.core.contract.method import Method
from untaught.core.contract.registry import load_method
from untaught.core.optim.algorithms import OPTIMIZERS_THAT_USE
from untaught.data_pipeline.base.errors import UserError, did_you_mean
from untaught.launch.settings.overrides import CUTTING

# A group's name, such as `method`, stands for all of its settings, and `method.name` for that one alone.
_RECORDED_BY_THE_RUN = {"format_version", "method_source", "backbone_source"}
_WHOLE_RUN = set(RunConfig.model_fields) - _RECORDED_BY_THE_RUN
_MACHINES = {"workers", "most_workers", "device", "cpus_per_worker", "timeout"}
_CLUSTER = {"address", "gpu_type"}
_MEMORY = {"zero", "micro_batch", "activation_checkpointing", "offload_optimizer"}
_SPEED = {"device", "compile", "kernels", "gpu_decoding"}

# To build a method and train it. Each set includes the one before.
_IMAGES = {"data", "limit", "seed", "image_size", "channels", "normalisation", "shuffle", "loader", "cache_size"}
_VIEWS = {"views", "domain"}
_EXAMPLES = {*_IMAGES, *_VIEWS, "method", "backbone", "batch_size", "label_fraction", "pairs", "rankings", "origin"}
_TRAINING = {
    *_EXAMPLES,
    "optimizer",
    "epochs",
    "max_steps",
    "recipe_epochs",
    "norm_batch",
    "precision",
    "fast",
    "init",
    "unfreeze",
}

# To use a trained encoder. Of a method or a backbone, it needs only the name of the code that builds it.
_ENCODER = {"encoder", "method.name", "backbone.name", "precision"}
_READING = {"limit", "seed", "image_size", "normalisation", "loader", "gpu_decoding", "max_bad_share"}
_ENCODING = {*_ENCODER, *_READING, *_MACHINES}
SCORING = {*_ENCODING, *_CLUSTER, "protocol", "train", "test", "tracking", "experiment"}
FINE_TUNING = {*SCORING, *LAYOUT, "method", "out", "epochs", "max_steps", "batch_size", "optimizer", "views"}
FITTING_A_HEAD = {*_ENCODING, *_CLUSTER, "data", "out", "label", "group", "task", "folds", "finetune"}

# The rows for `evaluate` are in its table of protocols.
USES: dict[str, set[str]] = {
    "pretrain": _WHOLE_RUN,
    "compare": {*_WHOLE_RUN, "label", "group", "task", "shots", "draws", "folds"},
    "plan": {*_TRAINING, *_MEMORY, *_SPEED, "time", "workers", "keep_checkpoints", "keep_encoders"},
    "preview": _EXAMPLES,
    "check-method": {*_TRAINING, "activation_checkpointing"},
    "doctor": {*_MACHINES, *_CLUSTER, "data", "out", "method.name", "zero"},
    "embed": {*_ENCODING, *_CLUSTER, "data", "out"},
    "fit": {*FITTING_A_HEAD, *LAYOUT, *_VIEWS, "method", "epochs", "max_steps", "batch_size", "optimizer"},
    # A head suits one size.
    "predict": {*_ENCODING, *_CLUSTER, "data", "out", "map"} - {"encoder", "image_size"},
    "search": {*_ENCODING, *_CLUSTER, "data", "like", "top", "out"},
    "curate": {*_ENCODING, *_CLUSTER, "data", "out", "against", "keep", "duplicates", "blanks", "outliers"},
    "report": {*_ENCODING, "data", "out"},
}
USES |= {verb: {*used, *CUTTING} for verb, used in USES.items() if verb != "check-method"}


def refuse_unused(verb: str, given: Mapping[str, Any], uses: Mapping[str, set[str]]) -> None:
    """Raises for a setting that `verb` does not use. `given` is what the options and `--set` hold."""
    if verb not in uses:  # a mistyped protocol, which has its own message
        return
    unused = unused_settings(given, uses[verb])
    if unused:
        raise UserError(_why_unused(verb, unused[0], uses))


def unused_settings(given: Mapping[str, Any], used: set[str]) -> list[str]:
    """The keys in `given` that have a value, and are not among the `used` ones."""
    return [key for key in _dotted_keys(given) if not _uses(used, key)]


def _why_unused(verb: str, key: str, uses: Mapping[str, set[str]]) -> str:
    verbs_that_use_it = [other for other in uses if _uses(uses[other], key)]
    if verbs_that_use_it:
        return f"{verb} has no use for {key}, which is for {', '.join(verbs_that_use_it)}."
    if key in ("lr", "learning_rate") and _uses(uses[verb], "optimizer"):
        return f"Unknown setting {key}. Give the learning rate with --lr."
    known = sorted(uses[verb])
    return f"Unknown setting {key}.{did_you_mean(key, known)} Known here: {', '.join(known)}."


def refuse_idle(asked: Mapping[str, Any], config: RunConfig) -> None:
    """Raises for a setting that the run's other settings leave without effect."""
    if "format_version" in asked:  # a run's config.yaml lists every setting
        return
    needs = _unmet_needs(config)
    for key in _dotted_keys(asked):
        if key in needs:
            raise UserError(f"This run has no use for {key}, which needs {needs[key]}.")


def _unmet_needs(config: RunConfig) -> dict[str, str]:
    """For each setting that has no effect in this run, what would give it one."""
    optimizer = config.optimizer
    needs = {}
    for key, names in OPTIMIZERS_THAT_USE.items():
        if optimizer.name not in names:
            needs[f"optimizer.{key}"] = f"optimizer.name={' or '.join(names)}"
    if optimizer.schedule != "steps":
        needs["optimizer.drops"] = "optimizer.schedule=steps"
        needs["optimizer.drop_factor"] = "optimizer.schedule=steps"
    if optimizer.schedule != "linear":
        needs["optimizer.hold"] = "optimizer.schedule=linear"
    if optimizer.schedule not in ("cosine", "linear"):
        needs["optimizer.final_lr"] = "optimizer.schedule=cosine or linear"
    if not optimizer.clip_norm:
        needs["optimizer.clip_each_tensor"] = "optimizer.clip_norm"
    if config.squash:
        needs["centre"] = "squash=false"
    if not config.val:
        needs["val_every"] = "--val"
    method = load_method(config.method.name)
    if not method.any_count:
        needs["fast.draws"] = "a method that takes any number of views, such as simclr"
    if method.frozen is Method.frozen:
        needs["frozen_cache"] = "a method with frozen work, such as adapt or distill"
    return needs


def _dotted_keys(given: Mapping[str, Any]) -> Iterator[str]:
    """The keys that have a value, one level deep, as in `method.name`."""
    for key, value in given.items():
        if isinstance(value, Mapping) and value:
            yield from (f"{key}.{inner}" for inner in value)
        elif value is not None:
            yield key


def _uses(used: set[str], key: str) -> bool:
    group = key.partition(".")[0]
    return key in used or group in used

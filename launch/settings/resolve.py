"""From what the user asked for to a whole config, which has been checked against the data and the model.

The user's settings always win. The three kinds of run differ in the defaults beneath them:

- A new run has the method's recipe, adapted to the data (`defaults.py`).
- A resumed run has its own saved settings, and most of them may not change (`saved_run.py`).
- A run that starts `--from` another has that run's settings (`from_run.py`).
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from rich.console import Console

from untaught.core.assembly.config import RunConfig
from untaught.core.backbones.architectures import is_plugin
from untaught.core.backbones.timm_additions import VECTOR_NETWORK
from untaught.core.base.trust import code_named_in, require_named, running_only
from untaught.core.formats.checkpoint import saved_steps
from untaught.core.formats.run_folder import RunFolder
from untaught.core.planning.auto_layout import worker_counts
from untaught.core.planning.dry_run import DryRunResult, perform_dry_run
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.executors.interface import default_executor
from untaught.data_pipeline.index.index import Index
from untaught.launch.settings.canonical import canonical_settings
from untaught.launch.settings.defaults import Layer, fitting_batch_size, fixed_workers, new_run_defaults
from untaught.launch.settings.freezing import as_defaults, freeze, with_views
from untaught.launch.settings.from_run import check_origin, inherited_defaults, open_origin
from untaught.launch.settings.provenance import show_provenance
from untaught.launch.settings.saved_run import (
    changed_settings,
    cut_as_before,
    keep_earlier_choices,
    read_saved_config,
    refuse_changes,
    requested_changes,
)
from untaught.launch.settings.training_data import FindData, find_training_data, learns_from_labels
from untaught.launch.settings.view_layers import default_layers


class Resolved(NamedTuple):
    """A run that is ready to be fitted to the hardware."""

    config: RunConfig
    data: Index
    dry_run: DryRunResult  # What a dry run of the model has measured.


def resolve(
    folder: RunFolder,
    asked: Mapping[str, Any],
    index: Index | None = None,
    console: Console | None = None,
    load_init: bool = True,
) -> Resolved:
    """The run that this command would train in `folder`. Nothing is written.

    It raises for every mistake that can be found without the hardware. If `index` is given, a new run takes it for
    its data, and `asked["data"]` is not searched. Without `load_init`, a new run's `--init` is not tried on the model.
    """
    asked = canonical_settings(asked)
    find_data = partial(find_training_data, whole=index, console=console)
    with running_only(code_named_in(asked)):
        saved = _run_to_resume(folder, asked)
        if saved:
            resolved = _resolve_resumed(folder, saved, asked, find_data)
        elif asked.get("origin"):
            resolved = _resolve_from_run(asked, find_data)
        else:
            resolved = _resolve_new(asked, find_data, load_init)
            if console:
                show_provenance(resolved.config, console)
        for monitor in resolved.config.monitors or ():
            require_named(monitor, "monitor")
    return resolved


def _run_to_resume(folder: RunFolder, asked: Mapping[str, Any]) -> RunConfig | None:
    """The config of the run in `folder` if this command continues it, or None if the command starts a new run."""
    saved = read_saved_config(folder)
    if saved is None:
        return None

    has_checkpoint = bool(saved_steps(folder))
    has_encoder = folder.encoder.exists()
    # An encoder is written just before its checkpoint is committed, so a kill may leave it with an unfinished one.
    if has_encoder and not has_checkpoint and not any(folder.checkpoints.glob("step-*")):
        raise UserError(f"{folder.path} has an encoder but no checkpoint, so it cannot resume. Choose another --out.")

    if not (has_checkpoint or saved.origin or asked.get("norm_batch")):
        saved = saved.but(norm_batch=None)  # It was only planned, for a layout that may now be another.
    changes = requested_changes(saved, asked)
    if changes and not (has_checkpoint or has_encoder):
        return None  # A run that has saved nothing yet has nothing to lose, so it starts again with the new settings.
    refuse_changes(folder, changes)
    return saved


def _resolve_new(asked: Mapping[str, Any], find_data: FindData, load_init: bool) -> Resolved:
    defaults, index = new_run_defaults(asked, find_data)
    config, dry_run = _freeze_and_try(defaults, asked, index, load_init)
    if dry_run.items > 1 and "batch_size" not in asked:
        # A recipe's batch counts items, and only the built method knows how many of them make one example.
        examples = max(config.batch_size // dry_run.items, 2)
        config = config.but(batch_size=fitting_batch_size(examples, dry_run.epoch_size, fixed_workers(config)))
    _check_batch(config, dry_run)
    return Resolved(config, index, dry_run)


def _resolve_resumed(folder: RunFolder, saved: RunConfig, asked: Mapping[str, Any], find_data: FindData) -> Resolved:
    asked = keep_earlier_choices(saved, asked)
    has_checkpoint = bool(saved_steps(folder))
    index = folder.read_index() if has_checkpoint else find_data(saved)
    config, dry_run = _freeze_and_try(as_defaults(saved), asked, index, load_init=not has_checkpoint, earlier=saved)
    _check_batch(config, dry_run)
    # The command changes nothing, but the built method may have other views than it had when the run started.
    refuse_changes(folder, changed_settings(saved, config))
    return Resolved(config, index, dry_run)


def _resolve_from_run(asked: Mapping[str, Any], find_data: FindData) -> Resolved:
    origin = open_origin(asked["origin"])
    asked = {**asked, "origin": origin.name, "data": cut_as_before(asked["data"], origin.config.data)}

    def find_data_with_old_class_numbers(draft: RunConfig) -> Index:
        index = find_data(draft)
        if learns_from_labels(draft):  # Each of a classifier's outputs must go on meaning the same class.
            return index.numbered_like(origin.folder.read_index().classes)
        return index

    defaults, index = inherited_defaults(origin, asked, find_data_with_old_class_numbers)
    config, dry_run = _freeze_and_try(defaults, asked, index, load_init=False, earlier=origin.config)
    _check_batch(config, dry_run)
    check_origin(origin, config, dry_run)
    return Resolved(config, index, dry_run)


def _freeze_and_try(
    defaults: Layer, asked: Mapping[str, Any], index: Index, load_init: bool, earlier: RunConfig | None = None
) -> tuple[RunConfig, DryRunResult]:
    """Makes the config, and checks it with a dry run of the model.

    A run that has a checkpoint passes `load_init=False`, since the weights of its `--init` need not exist any more.
    `earlier` is the run that the defaults come from.
    """
    config = freeze(defaults, asked)
    _check_against_data(config, index)
    if config.loader == "dali" and default_executor() != "dali":
        raise UserError("DALI is not installed here. Use --set loader=torch.")
    worker_counts(config)  # It raises if the workers cannot share the batch.

    # The layers stay apart here: the user's `views.blur` must win over a default's `views.view1.blur`.
    layers = default_layers(config, defaults, asked, index, earlier)
    dry_run = perform_dry_run(config, index, *layers, asked.get("views", {}), init=load_init)
    return with_views(config, dry_run.views), dry_run


def _check_against_data(config: RunConfig, index: Index) -> None:
    if len(index) < 2:
        raise UserError(f"Pretraining needs at least 2 images, and there is {len(index)} in {config.data}.")
    if config.batch_size > len(index) and not index.relations:
        raise UserError(
            f"A batch of {config.batch_size} is more than the {len(index)} images there are. "
            "Lower --batch-size or --workers."
        )
    takes_vectors = config.backbone.name == VECTOR_NETWORK
    if index.holds_vectors != takes_vectors and not is_plugin(config.backbone.name):
        raise UserError(f"Feature vectors need --backbone {VECTOR_NETWORK}, and images need any other.")
    if index.holds_vectors and config.domain != "photo":
        raise UserError(f"--domain {config.domain} changes the views of images, and these are feature vectors.")
    if config.channels != config.normalisation.channels:
        raise UserError(f"The run has {config.channels} channels, so normalisation.mean needs as many values.")


def _check_batch(config: RunConfig, dry_run: DryRunResult) -> None:
    """Checks the final batch size against the examples, which only the built method can count."""
    if config.batch_size > dry_run.epoch_size:
        raise UserError(
            f"A batch of {config.batch_size} is more than the {dry_run.epoch_size} examples there are. "
            "Lower --batch-size."
        )
    worker_counts(config)

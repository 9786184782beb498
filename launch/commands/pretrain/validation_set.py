"""Opens `--val`, and refuses one whose scores would mean nothing, before any training.

Reading labels needs scikit-learn, which takes a second to import. So only a run with `--val` imports this module.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from rich.console import Console

from untaught.core.assembly.config import RunConfig
from untaught.core.backbones.architectures import passed_instance
from untaught.core.formats.run_folder import RunFolder
from untaught.core.training.validation import ValLabels
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.index.files import load_index
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.labels.labelled_set import LabelledSet
from untaught.data_pipeline.survey.fingerprints import content_hashes
from untaught.launch.base.display import new_console
from untaught.launch.guards.data_changes import positions_in
from untaught.launch.guards.labelled_data import Labelling, open_labelled, plan_splits, require_variety, subset
from untaught.launch.guards.scored_sets import unlearnt_positions, unseen_positions
from untaught.launch.settings.training_data import learns_from_labels

_MOST_IMAGES = 10_000


def open_validation_set(config: RunConfig, train: Index, console: Console) -> tuple[Index, ValLabels]:
    """A sample of the labelled items of `config.val`, without copies and without those whose labels are learnt."""
    val = _open(config, console)
    if val.index.holds_vectors != train.holds_vectors:
        raise UserError("--val must hold what DATA does: images, or feature vectors.")
    if learns_from_labels(config):
        held_out = unseen_positions(val.index, train, console, "--val", "DATA, whose labels this method learns")
        val = subset(val, held_out.numpy())
    # A start that has learnt these labels would seem better than any later step.
    sources = [config.init, config.method.model_dump().get("teacher")]
    unlearnt = unlearnt_positions(
        [source for source in sources if isinstance(source, str)], val.index, console, "--val"
    )
    val = subset(val, unlearnt.numpy())
    labels = _checked_labels(val, np.arange(len(val)), config)
    hashes = content_hashes(val.index, torch.arange(len(val))).tolist()
    return val.index, replace(labels, chooses=True, trained_start=_starts_trained(config), hashes=hashes)


def _starts_trained(config: RunConfig) -> bool:
    """Whether the run starts from weights that it did not draw at random."""
    return bool(config.init or config.origin) or passed_instance(config.backbone.name) is not None


def changed_labels(folder: RunFolder, config: RunConfig, console: Console) -> ValLabels | None:
    """New labels for the run's own list of items, if the config asks for others than the run has."""
    old = ValLabels.load(folder)
    if old.asked == _asked(config):
        return None
    val = _open(config, console)
    found = positions_in(val.index, load_index(folder.val_index.open("rb")))
    positions = np.flatnonzero(found >= 0)
    if not len(positions):
        raise UserError(
            "None of the images that this run scores has such a label, and it keeps its own list of them. "
            "To score its encoder on others, use `untaught evaluate`."
        )
    if len(positions) < len(val):
        new_console().print(
            f"This run keeps its own list of --val, which has {len(positions):,} of these {len(val):,} labelled images."
        )
    new = _checked_labels(val.select(found[positions]), positions, config)
    return replace(old, asked=new.asked, positions=new.positions, targets=new.targets, groups=new.groups)


def _asked(config: RunConfig) -> dict[str, Any]:
    return {"label": config.val_label, "group": config.val_group, "task": config.val_task}


def _open(config: RunConfig, console: Console) -> LabelledSet:
    labelling = Labelling.parse(_asked(config))
    return open_labelled(config.val or "", labelling, console, option="--val", split="validation", limit=_MOST_IMAGES)


def _checked_labels(val: LabelledSet, positions: np.ndarray, config: RunConfig) -> ValLabels:
    require_variety(val, "--val")
    # Each group is predicted from the others. That means something wherever a cross-validation would.
    plan_splits(val, new_console(quiet=True), folds=2)
    groups = None if val.groups is None else np.unique(val.groups, return_inverse=True)[1].tolist()
    return ValLabels(_asked(config), positions.tolist(), val.targets.tolist(), groups)

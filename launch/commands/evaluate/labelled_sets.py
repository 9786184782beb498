"""Reads the data of an evaluation that has one target for each image, and checks that a score on it means something."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from rich.console import Console

from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.labels.labelled_set import LabelledSet, read_labelled_set, with_piece_groups
from untaught.data_pipeline.labels.piece_columns import piece_groups
from untaught.data_pipeline.labels.targets import Task
from untaught.data_pipeline.sources.discovery import Sources
from untaught.launch.base.display import find_images
from untaught.launch.commands.evaluate.encoders import Encoders
from untaught.launch.commands.evaluate.settings import Evaluation
from untaught.launch.guards.labelled_data import read_labelled, require_variety, subset, without_empty_classes
from untaught.launch.guards.scored_sets import (
    first_copies,
    match_class_names,
    require_classes,
    unlearnt_positions,
    unseen_positions,
)

Role = Literal["train", "test"]


@dataclass(frozen=True)
class HeldOut:
    """A training set, and a test set that is held out from it. Both have the classes of `train`."""

    train: LabelledSet
    test: LabelledSet
    shared_images: int  # These were given as test images, and were left out since they are not held out.


def read_data(settings: Evaluation, encoders: Encoders) -> tuple[LabelledSet, int]:
    """`--data`, and how many of its images were left out as copies, or because an encoder learnt their labels."""
    assert settings.data is not None
    console = encoders.console
    given = read_labelled(settings.data, settings.labelling, console, limit=settings.limit, seed=settings.seed)
    labelled = subset(given, first_copies(given.index, "--data", console).numpy())
    labelled = subset(labelled, unlearnt_positions(encoders.names, labelled.index, console, "--data").numpy())
    require_variety(labelled, "--data")
    encoders.note_test_set(labelled.index)
    return without_empty_classes(labelled), len(given) - len(labelled)


def read_held_out(settings: Evaluation, encoders: Encoders) -> HeldOut:
    """`--train` and `--test`, with the targets and groups that `--label`, `--task` and `--group` name."""

    def read(role: Role, task: Task | None) -> LabelledSet:
        sources = sources_of(settings, role)
        labelling = settings.labelling.model_copy(update={"task": task})
        return read_labelled(sources, labelling, encoders.console, split=role, limit=settings.limit, seed=settings.seed)

    train = read("train", settings.task)
    train = subset(train, _stratified_positions(train.index, settings))
    require_variety(train, "--train")
    test = read("test", "classification" if train.classes else "regression")
    encoders.note_test_set(test.index)
    return hold_out(train, test, encoders.names, encoders.console)


def read_held_out_as_runs_do(settings: Evaluation, encoders: Encoders) -> HeldOut:
    """Like `read_held_out`, with exactly the images and classes that a training run takes from the same sources."""

    def with_groups(index: Index, role: Role) -> LabelledSet:
        if not settings.group:
            return with_piece_groups(LabelledSet(index, index.labels.numpy(), None))
        labelled = read_labelled_set(sources_of(settings, role), index, None, settings.group, "classification")
        if labelled.unlabelled:
            raise UserError(f"{labelled.unlabelled:,} images of --{role} have no label. Remove them, or label them.")
        return LabelledSet(index, index.labels.numpy(), labelled.groups)

    train = read_set(settings, "train", encoders.console)
    test = read_set(settings, "test", encoders.console)
    require_classes(train, "--train")
    encoders.note_test_set(test)
    return hold_out(with_groups(train, "train"), with_groups(test, "test"), encoders.names, encoders.console)


def read_set(settings: Evaluation, role: Role, console: Console) -> Index:
    """The images of `--train` or `--test`, cut down by `--limit`, and for training by `--label-fraction`."""
    index = find_images(sources_of(settings, role), console, split=role).sample(settings.limit, settings.seed)
    if role == "train":
        return index.stratified(settings.label_fraction, settings.seed)
    return index


def sources_of(settings: Evaluation, role: Role) -> Sources:
    """What was given as `--train` or `--test`."""
    sources = settings.train if role == "train" else settings.test
    if sources is None:
        raise UserError(f"evaluate {settings.protocol} needs --{role}.")
    return sources


def _stratified_positions(index: Index, settings: Evaluation) -> np.ndarray:
    """The positions of the items that `Index.stratified` keeps. It carries them along in the place of the places."""
    numbered = replace(index, places=torch.arange(len(index))[:, None])
    kept = numbered.stratified(settings.label_fraction, settings.seed)
    return kept.places_of(torch.arange(len(kept)))[:, 0].numpy()


def hold_out(train: LabelledSet, given: LabelledSet, encoders: Sequence[str], console: Console) -> HeldOut:
    """Keeps those of the `given` test images that neither `train` holds nor one of the encoders has learnt."""
    test = given
    if train.classes:
        labels = match_class_names(train.index, given.index, console)
        test = replace(given, index=replace(given.index, labels=labels, classes=train.classes), targets=labels.numpy())
    test = subset(test, unseen_positions(test.index, train.index, console).numpy())
    test = subset(test, unlearnt_positions(encoders, test.index, console).numpy())
    _refuse_shared_groups(train, test)
    return HeldOut(train, test, shared_images=len(given) - len(test))


def _refuse_shared_groups(train: LabelledSet, test: LabelledSet) -> None:
    # A set of pieces from one source has no groups to be split by, and may still share that source with the other.
    learnt, tested = (piece_groups(each.index) if each.groups is None else each.groups for each in (train, test))
    if learnt is None or tested is None:
        return
    shared = np.intersect1d(learnt, tested)
    if len(shared):
        raise UserError(
            f"{len(shared):,} of the groups of --test are also in --train, such as {str(shared[0])!r}, so a score "
            "would not hold for new groups. Move each group to one side, or let --data split the whole set for "
            "`evaluate knn` or `linear`."
        )

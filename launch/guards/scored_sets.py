"""What makes a score evidence: several classes to choose among, and images whose labels the model has not learnt."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

from untaught.core.assembly.encoder import Encoder
from untaught.core.base.trust import running_only
from untaught.core.evaluation.features import labels_by_name, require_labels
from untaught.core.formats.encoder_file import canonical_source, find_encoder, read_description, run_of
from untaught.core.training.validation import ValLabels
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.index.class_names import class_key, describe_spellings
from untaught.data_pipeline.index.index import NO_LABEL, Index
from untaught.data_pipeline.survey.fingerprints import is_read_cheaply, repeated_items, shared_items
from untaught.launch.base.display import counting, new_console
from untaught.launch.base.loaded_encoders import SOURCE_RUN
from untaught.launch.guards.learnt_images import count_choosers, describe_choosers, refuse_learnt
from untaught.launch.settings.saved_run import read_saved_config
from untaught.launch.settings.training_data import learns_from_labels

_MOST_SHARED = 0.1  # A larger share of training images in a test set means the wrong set, and not a few strays.


def require_classes(index: Index, option: str) -> None:
    """Raises unless every image has a label, and not all have the same. `option` names the set in messages."""
    try:
        require_labels(index)
    except UserError as error:  # The notes may say why the labels were not read.
        raise UserError(" ".join([str(error), *index.notes])) from None
    refuse_one_class(index, option)


def refuse_one_class(index: Index, option: str) -> None:
    """Raises if all images have the same label. A set without any labels passes."""
    labels = index.labels.unique().tolist()
    if len(labels) > 1 or labels == [NO_LABEL]:
        return
    name = index.classes[labels[0]]
    class_folder = os.path.join(index.containers[0].location, name)
    if len(index.classes) > 1:
        advice = "Raise --limit."
    elif os.path.isdir(class_folder) and index.name(0).count("/") > 1:
        advice = f"The classes are the folders directly inside it, so you may mean {class_folder}."
    else:
        advice = "Give one folder for each class, or a label column."
    raise UserError(f"All of {option} has one class, {name!r}, so any encoder would score 100%. {advice}")


def match_class_names(train: Index, test: Index, console: Console) -> Tensor:
    """The labels of `test` as positions among the classes of `train`. It raises for a class that `train` lacks."""
    labels = labels_by_name(test, train.classes)
    train_spellings = {class_key(name): name for name in train.classes}
    for note in describe_spellings({name: train_spellings[class_key(name)] for name in test.classes}):
        console.print(note)
    return labels


def unseen(test: Index, seen: Index, console: Console, option: str = "--test", of: str = "--train") -> Index:
    """`test` without the images that `seen` also holds. See `unseen_positions`."""
    return _subset(test, unseen_positions(test, seen, console, option, of))


def unseen_positions(test: Index, seen: Index, console: Console, option: str = "--test", of: str = "--train") -> Tensor:
    """The positions in `test` of the images that `seen` does not hold.

    A few shared images are reported, and many are refused. `option` and `of` name the two sets in those messages.
    """
    with counting(console, "Looking for shared images") as advance:
        shared = shared_items(test, seen, advance)
    count = int(shared.sum())
    if count:
        example = _first_location(test, shared)
        fact = f"{count:,} of the {len(test):,} images of {option} are also in {of}, such as {example}."
        if count > _MOST_SHARED * len(test):
            raise UserError(f"{fact} A score on them would mean nothing. Give {option} images that are held out.")
        new_console().print(f"{fact} They are left out.")
    return (~shared).nonzero()[:, 0]


def unseen_by_encoder(encoder: str, test: Index, console: Console) -> Index:
    """`test` without the images whose labels the encoder's own run learnt. See `unlearnt_positions`."""
    return _subset(test, unlearnt_positions([encoder], test, console))


def unlearnt_positions(encoders: Sequence[str], test: Index, console: Console, option: str = "--test") -> Tensor:
    """The positions of the images whose labels no encoder's own run learnt, as far as its data is on a local disk.

    It also warns of images that only helped to choose an encoder. Those stay, since they may be all that are labelled.
    """
    positions = torch.arange(len(test))
    for encoder in encoders:
        refuse_learnt(_description_of(encoder), test, encoder)
        _warn_of_choosers(encoder, test, option)
        learnt = _labelled_training_data(original_of(encoder))
        if learnt:
            whose = "the encoder" if len(encoders) == 1 else encoder
            of = f"the labelled data that {whose} was trained on"
            positions = positions[unseen_positions(_subset(test, positions), learnt, console, option, of)]
    return positions


def original_of(encoder: str) -> str:
    """The encoder in a run's folder that this one was copied from, or else this one."""
    return _description_of(encoder).get(SOURCE_RUN, encoder)


def _description_of(encoder: str) -> dict[str, Any]:
    file = find_encoder(encoder)
    return (read_description(file) if file else None) or {}


def choosers_among(encoder: str, test: Index) -> int:
    """How many of these images were in the `--val` by which a run chose this encoder."""
    run = run_of(encoder)
    if run and find_encoder(encoder) == run.best_encoder and run.val_labels.exists():
        # The workers write this file without the hashes.
        return count_choosers(describe_choosers(ValLabels.load(run).hashes), test)
    return count_choosers(_description_of(encoder), test)


def _warn_of_choosers(encoder: str, test: Index, option: str) -> None:
    count = choosers_among(encoder, test)
    if count:
        new_console().print(
            f"warning: {encoder} was chosen by its score on --val, which held {count:,} of the {len(test):,} images of "
            f"{option}. So its score here is optimistic, and so is any lead over another encoder. For a fair score, "
            "use other images."
        )


def remember_source_run(encoder: Encoder, source: str) -> None:
    """Lets a copy of the encoder, as in a fitted model, be checked against the labels that its run has learnt."""
    if _labelled_training_data(source):
        encoder.about[SOURCE_RUN] = canonical_source(source)


def _labelled_training_data(encoder: str) -> Index | None:
    try:
        folder = run_of(encoder)
        config = read_saved_config(folder) if folder else None
        if not (folder and config):
            return None
        with running_only([]):  # A run folder never chooses a file to execute.
            if not learns_from_labels(config):
                return None
        index = folder.read_index()
    except (UserError, OSError):  # An encoder can still be scored when its run has lost its method or its index.
        return None
    on_local_disk = is_read_cheaply(index) and all(os.path.exists(source.location) for source in index.containers)
    return index if on_local_disk else None


def without_copies(index: Index, option: str, console: Console) -> Index:
    """Keeps the first of identical images. In a set that is searched within itself, each would find its own copy."""
    return _subset(index, first_copies(index, option, console))


def first_copies(index: Index, option: str, console: Console) -> Tensor:
    """The positions of the images that `without_copies` keeps."""
    with counting(console, "Looking for copies", len(index)) as advance:
        repeated = repeated_items(index, advance)
    count = int(repeated.sum())
    if count:
        example = _first_location(index, repeated)
        new_console().print(f"{count:,} images of {option} are copies of others, such as {example}. They are left out.")
    return (~repeated).nonzero()[:, 0]


def _first_location(index: Index, mask: Tensor) -> str:
    return index.locations(mask.nonzero()[0])[0]


def _subset(index: Index, positions: Tensor) -> Index:
    return index if len(positions) == len(index) else index.select(positions)

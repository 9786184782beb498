"""A resumed run keeps the list of images that it started with.

This module compares that list with the data as it is now. It reports a small change, and refuses one with which the
rest of the run would learn from other data than its first part.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from rich.console import Console

from untaught.core.assembly.config import RunConfig
from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.cutting.names import are_pieces
from untaught.data_pipeline.index.class_names import class_key
from untaught.data_pipeline.index.files import load_index
from untaught.data_pipeline.index.index import NO_LABEL, Index, spread_positions
from untaught.data_pipeline.survey.fingerprints import UNREADABLE, content_hashes, is_read_cheaply
from untaught.launch.base.display import find_images, new_console
from untaught.launch.guards.saved_inputs import changed_inputs, files_named_in, record_inputs, recorded_inputs
from untaught.launch.settings.training_data import learns_from_labels

_SAMPLE_SIZE = 256  # A run records the hashes of this many images.
_SAMPLE_KEY = "sample of images"
_MOST_CHANGED = 0.1  # A larger share of edited or missing images is other data, and not a few mended files.


def note_inputs(folder: RunFolder, config: RunConfig, index: Index) -> None:
    """Records fingerprints of the files that a new run reads, and of a sample of its images."""
    record_inputs(folder, {**files_named_in(config.model_dump()), _SAMPLE_KEY: _hash_sample(index).tolist()})


def check_inputs(
    folder: RunFolder, config: RunConfig, index: Index, asked: Mapping[str, Any], finished: bool, console: Console
) -> None:
    """Compares the inputs of a run that has a checkpoint with what `note_inputs` recorded. `index` is the run's own."""
    advice = f"To go on with the new data, use --from {folder.path} and another --out."
    _check_named_files(folder, asked, finished, advice)

    sample = recorded_inputs(folder).get(_SAMPLE_KEY)
    # Earlier releases recorded no sample. They also indexed every split, and may have read the labels differently,
    # so a difference from such a run's list does not show that the data has changed.
    comparable = sample is not None
    try:
        # A run without pieces must not need the libraries for any videos or DICOM files that it passed over.
        cut = bool(are_pieces(index.paths).any())
        now = find_images(config.data, console, bool(index.classes), "train" if comparable else "all", cut)
    except UserError:
        if finished:  # It needs no data any more.
            return
        raise

    missing, relabelled = _compare_items(index, now)
    # Each check raises, or returns a note for the user, or returns None if nothing has changed.
    notes = [
        _check_shards(index, now, advice),
        _check_val(folder, config),
        _check_labels(index, relabelled, advice, refuse=comparable and learns_from_labels(config)),
        _check_contents(index, sample, advice),
        _check_list(index, now, missing, advice, finished=finished, refuse=finished and comparable),
    ]
    for note in notes:
        if note:
            new_console().print(note)


def positions_in(now: Index, saved: Index) -> np.ndarray:
    """For each saved item, its position in `now`, or -1 if it is not there."""
    return pc.index_in(_item_ids(saved), _item_ids(now)).fill_null(-1).to_numpy()


def _check_named_files(folder: RunFolder, asked: Mapping[str, Any], finished: bool, advice: str) -> None:
    for option in changed_inputs(folder, files_named_in(asked)):
        change = f"{option} has changed since this run started."
        if finished or option not in ("--pairs", "--rankings"):
            raise UserError(f"{change} Leave that option out to keep the run as it began, or choose another --out.")
        new_console().print(f"{change} It resumes with the relations that it saved. {advice}")


def _check_shards(saved: Index, now: Index, advice: str) -> str | None:
    versions = {container.location: container.version for container in now.containers}
    touched = [shard for shard in saved.containers if versions.get(shard.location, shard.version) != shard.version]
    if not touched:
        return None
    for shard in touched:
        # A copy has another modification time, but the same size and the same items.
        same_size = _size_in(shard.version) == _size_in(versions[shard.location])
        if not (same_size and _same_list(saved, now)):
            raise UserError(
                f"{shard.location} has been rewritten since this run started, so its items are no longer where the "
                f"run has them. Restore it to resume. {advice}"
            )
    return f"{touched[0].location} was copied or rewritten since this run started, at the same size."


def _check_val(folder: RunFolder, config: RunConfig) -> str | None:
    if not (config.val and folder.val_index.exists()):
        return None
    note = "--val has changed. This run keeps its own list and labels, so that its scores compare."
    saved = load_index(folder.val_index.open("rb"))
    try:
        now = find_images(config.val, new_console(quiet=True), split="validation")
    except UserError:  # It is gone, which is a change too.
        return note
    return None if _same_list(saved, now) else note


def _check_labels(saved: Index, relabelled: np.ndarray, advice: str, refuse: bool) -> str | None:
    positions = torch.from_numpy(np.flatnonzero(relabelled))
    if not len(positions):
        return None
    example = saved.locations(positions[:1])[0]
    change = f"{len(positions):,} images have other labels than when this run started, such as {example}."
    if refuse:
        raise UserError(f"{change} {advice}")
    return f"{change} It keeps its own."


def _check_contents(saved: Index, sample: list[int] | None, advice: str) -> str | None:
    if not sample:
        return None
    before = np.array(sample)
    after = _hash_sample(saved)
    readable = (before != UNREADABLE) & (after != UNREADABLE)
    edited = int((readable & (before != after)).sum())
    if not edited:
        return None
    change = f"{edited} of {len(before)} sampled images have been edited since this run started."
    if edited > _MOST_CHANGED * len(before):
        raise UserError(f"{change} {advice}")
    return f"{change} Any further steps read them as they are now."


def _check_list(saved: Index, now: Index, missing: np.ndarray, advice: str, finished: bool, refuse: bool) -> str | None:
    removed = int(missing.sum())
    size = saved.whole[0] if saved.whole else len(saved)
    if not removed and len(now) == size:
        return None
    if saved.whole:
        change = f"There were {size:,} images and now are {len(now):,}; {removed:,} of this run's subset are gone"
    else:
        added = len(now) - size + removed
        change = f"{added:,} images have been added and {removed:,} removed since this run started"

    if refuse and missing.mean() > _MOST_CHANGED:
        raise UserError(f"{change}, and it finished on the old ones. {advice}")
    if finished:
        return f"{change}. It finished without these changes. {advice}"
    return f"{change}. It keeps its own list, in which the missing ones count as bad files. {advice}"


def _hash_sample(index: Index) -> np.ndarray:
    """Empty for remote files and all blocks, which cost too much, and for Python's data sets, which may be random."""
    from_python = any(container.kind == "dataset" for container in index.containers)
    if from_python or index.decoded_bytes or not is_read_cheaply(index):
        return np.zeros(0, np.int64)
    return content_hashes(index, spread_positions(len(index), _SAMPLE_SIZE))


def _size_in(version: str) -> str:
    """A shard's version is its size, a colon, and its modification time or the like."""
    return version.partition(":")[0]


def _same_list(saved: Index, now: Index) -> bool:
    """A saved subset is compared by the whole list that it was drawn from."""
    digest = saved.whole[1] if saved.whole else saved.digest
    return digest == now.digest


def _compare_items(saved: Index, now: Index) -> tuple[np.ndarray, np.ndarray]:
    """Two masks over the saved items: those that are gone, and those that are there under another label."""
    if _same_list(saved, now) and saved.classes == now.classes:
        return np.zeros(len(saved), bool), np.zeros(len(saved), bool)
    saved_ids = _item_ids(saved)
    current_ids = _item_ids(now)
    present = _is_in(saved_ids, current_ids)
    same_label = _is_in(_join(saved_ids, _class_names(saved)), _join(current_ids, _class_names(now)))
    return ~present, present & ~same_label


def _item_ids(index: Index) -> pa.Array:
    """What identifies each item in any list: its path, with its container and, in a shard, its offset."""
    if len(index.containers) == 1 and index.containers[0].kind == "files":
        return index.paths
    container_numbers, offsets, _ = index.places_of(torch.arange(len(index))).numpy().T
    locations = pa.array([ascii(container.location) for container in index.containers])
    is_shard = pa.array([container.kind != "files" for container in index.containers])
    offsets_in_shards = pc.if_else(is_shard.take(container_numbers), pa.array(offsets), 0)
    return _join(locations.take(container_numbers), offsets_in_shards.cast(pa.string()), index.paths)


def _class_names(index: Index) -> pa.Array:
    """Each item's class in one spelling, and an empty name for an item without a label."""
    names = pa.array(["", *(ascii(class_key(name)) for name in index.classes)])
    return names.take(index.labels.numpy() - NO_LABEL)


def _join(*columns: pa.Array) -> pa.Array:
    """One key for each item. The work stays in Arrow, since there may be millions of them."""
    parts = [column.cast(pa.large_binary()) for column in columns]
    return pc.binary_join_element_wise(*parts, pa.scalar(b"/", pa.large_binary()))


def _is_in(keys: pa.Array, others: pa.Array) -> np.ndarray:
    return pc.is_in(keys, others).to_numpy(zero_copy_only=False)

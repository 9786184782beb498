"""The labelled items of a data set, with the target and the group of each, as `--label` and `--group` name them."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch

from untaught.data_pipeline.base.errors import UserError, did_you_mean
from untaught.data_pipeline.index.class_names import class_key
from untaught.data_pipeline.index.index import NO_LABEL, Index
from untaught.data_pipeline.labels.columns import read_columns
from untaught.data_pipeline.labels.piece_columns import piece_groups
from untaught.data_pipeline.labels.targets import Targets, Task, classes_of_folders, parse_targets
from untaught.data_pipeline.sources.discovery import Sources, listed
from untaught.data_pipeline.sources.manifests import LABEL_COLUMNS, label_column
from untaught.data_pipeline.sources.tables.columns import find_column, plain

_HOW_TO_LABEL = "Give a folder for each class, or a table with the columns path and label."
_PATTERN_EXAMPLE = r"--group 'slide(\d+)'"


@dataclass(frozen=True)
class LabelledSet:
    """n items that each have a target."""

    index: Index  # Its labels are the targets. For regression it has none.
    targets: np.ndarray  # [n]: int64 numbers into `classes`, or float64 values
    groups: np.ndarray | None  # [n]: each item's group as text, or None where the items are independent
    label: str | None = None  # the column that the targets came from
    unlabelled: int = 0  # how many items of the data have no target
    notes: tuple[str, ...] = ()  # for the user

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes. For regression there are none."""
        return self.index.classes

    def select(self, positions: np.ndarray) -> "LabelledSet":
        """The subset at these positions. It keeps all classes."""
        return replace(
            self,
            index=self.index.select(torch.from_numpy(positions)),
            targets=self.targets[positions],
            groups=None if self.groups is None else self.groups[positions],
        )


def read_labelled_set(
    data: Sources, index: Index, label: str | None = None, group: str | None = None, task: Task | None = None
) -> LabelledSet:
    """The items of `index`, which lists `data`, that have a target.

    `label` names a column. Without it, the targets are the data's usual labels. `group` names a column, or is a
    regular expression whose first parentheses, or else whose whole match, pick the group out of each item's path.
    """
    columns = read_columns(data, index)
    group_column = find_column(list(columns), [plain(group)]) if group and _could_be_a_name(group) else None
    label = _choose_label_column(label, columns, group_column)
    targets = _read_targets(index, columns, label, task)

    has_target = targets.given
    if not has_target.any():
        advice = f"Name its column with --label: {_list(columns)}." if columns and not label else _HOW_TO_LABEL
        raise UserError(f"No image of {' '.join(listed(data))} has a label. {advice}")
    labels = targets.values if targets.classes else np.full(len(index), NO_LABEL)
    index = replace(index, labels=torch.from_numpy(labels), classes=targets.classes)

    unlabelled = int((~has_target).sum())
    notes = list(targets.notes)
    if unlabelled:
        notes.append(f"{unlabelled:,} of the {len(index):,} images have no label, and are left out.")
    positions = np.flatnonzero(has_target)
    labelled = LabelledSet(index, targets.values, None, label, unlabelled, tuple(notes)).select(positions)
    if group is None:
        return with_piece_groups(labelled)
    if group_column:
        names = columns[group_column].take(positions).to_pylist()
    else:
        names = _match_in_paths(group, labelled.index, columns)
    return replace(labelled, groups=_as_groups(names, group, labelled.index))


def with_piece_groups(labelled: LabelledSet) -> LabelledSet:
    """Neighbouring tiles, frames or slices are much alike, so without `--group` each stays with its source."""
    groups = piece_groups(labelled.index)
    if groups is None:
        return labelled
    count = len(np.unique(groups))
    if count == 1:
        note = f"All the labelled images come from {groups[0]}, so a score says nothing about other sources."
        return replace(labelled, notes=(*labelled.notes, note))
    if count == len(groups):
        return labelled
    note = f"Each of the {count:,} source files or series stays on one side of a split. --group chooses other groups."
    return replace(labelled, groups=groups, notes=(*labelled.notes, note))


def _list(columns: dict[str, pa.Array]) -> str:
    return ", ".join(map(repr, columns))


def _could_be_a_name(text: str) -> bool:
    return not re.search(r"[\\^$*+?\[\]{}|]", text)


def _choose_label_column(asked: str | None, columns: dict[str, pa.Array], group_column: str | None) -> str | None:
    if asked is None:
        return label_column([name for name in columns if name != group_column])[0]
    found = find_column(list(columns), [plain(asked)])
    if found is None:
        present = f"It has {_list(columns)}." if columns else "Only a manifest, metadata.csv or features have columns."
        raise UserError(f"--label {asked} is not a column of the data.{did_you_mean(asked, list(columns))} {present}")
    if found == group_column:
        raise UserError(f"--label and --group both name {found!r}, so no test label would ever be learnt. Change one.")
    return found


def _read_targets(index: Index, columns: dict[str, pa.Array], label: str | None, task: Task | None) -> Targets:
    usual_names = np.array([*index.classes, ""], dtype=object)[index.labels.numpy()]  # NO_LABEL takes the last.
    if label is None:
        if any(plain(name) in LABEL_COLUMNS for name in columns):  # The index took the groups for labels.
            usual_names[:] = ""
        if task == "regression":
            return parse_targets(usual_names.tolist(), "The label", task, named_as_classes=True)
        return classes_of_folders(usual_names.tolist())
    named_as_classes = plain(label) in LABEL_COLUMNS and plain(label) != "target"
    cells = columns[label].to_pylist()
    if label == label_column(list(columns))[0]:  # A folder beside this table has its labels without a column.
        cells = [cell or usual for cell, usual in zip(cells, usual_names, strict=True)]
    return parse_targets(cells, f"The column {label!r}", task, named_as_classes)


def _match_in_paths(pattern: str, index: Index, columns: dict[str, pa.Array]) -> list[str]:
    if re.fullmatch(r"[\w -]+", pattern):
        present = f" The data has the columns {_list(columns)}." if columns else ""
        raise UserError(
            f"--group {pattern} is not a column of the data.{present} "
            f"To take groups from the file names, give a regular expression, as in {_PATTERN_EXAMPLE}."
        )
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--group {pattern} is not a regular expression: {error}. One is {_PATTERN_EXAMPLE}.") from None
    names = []
    for path in index.names():
        # The file's own name comes first, so that `^` means its start and not that of its class's folder.
        match = None if "/" in pattern.replace("[^/", "") else expression.search(path.rpartition("/")[2])
        match = match or expression.search(path)
        names.append((match[min(expression.groups, 1)] or "") if match else "")
    return names


def _as_groups(names: list[str], asked: str, index: Index) -> np.ndarray:
    """Groups that differ only as the spellings of one class may are one group."""
    if "" in names:
        raise UserError(
            f"--group {asked} gives no group for {names.count(''):,} labelled images, such as "
            f"{index.name(names.index(''))}. Each needs one, or it could be on both sides of a split."
        )
    keys = {name: class_key(name) for name in set(names)}
    return np.array([keys[name] for name in names])

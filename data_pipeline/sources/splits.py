"""The splits that a data set names, in its folders, its shards' names or a column, and which of them to read."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.cutting.settings import Cutting

Split = Literal["train", "validation", "test", "all"]
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training", "trainval", "unlabeled", "unlabelled", "extra"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
_OTHER_HELD_OUT_SPLIT = {"test": "validation", "validation": "test"}
_SUFFIXES = re.compile(rf"(.+?)((?:@(?:train|validation|test|all|(?:{'|'.join(Cutting.model_fields)})=[^@/]*))+)")
_LEVELS_SEARCHED = 3  # Splits are looked for in folders down to this depth.


def split_suffix(source: str) -> tuple[str, str]:
    """Parts `data@test` or `data@tile=224` at the `@`, unless a file has that very name. The suffix may be empty."""
    match = _SUFFIXES.fullmatch(source)
    if match and not os.path.exists(source):
        return match[1], match[2]
    return source, ""


def settled_suffix(suffix: str, cutting: Mapping[str, object] | None = None) -> str:
    """The suffix in one order and spelling, with those of the `cutting` settings that it lacks."""
    split, own = _parse_suffix(suffix)
    return (f"@{split}" if split else "") + Cutting.parse({**(cutting or {}), **own}).suffix


def _parse_suffix(suffix: str) -> tuple[str | None, dict[str, str]]:
    parts = [part.partition("=") for part in suffix.split("@")[1:]]
    splits = [name for name, equals, _ in parts if not equals]
    if len(splits) > 1:
        raise UserError(f"{suffix} names two splits. Give the source once for each.")
    return splits[0] if splits else None, {name: value for name, equals, value in parts if equals}


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


def _split_in(name: str) -> str | None:
    """The one split that a name such as `val`, `train2017` or `test-00000-of-00004.parquet` mentions."""
    splits = {_SPLIT_OF_WORD[word] for word in _words(name) if word in _SPLIT_OF_WORD}
    return splits.pop() if len(splits) == 1 else None


def named_splits(names: Collection[str]) -> dict[str, str]:
    """The split of each name that has one. Empty unless one is for training and another is held out."""
    splits = {}
    for name in names:
        split = _split_in(name)
        if split:
            splits[name] = split
    distinct = set(splits.values())
    return splits if "train" in distinct and len(distinct) > 1 else {}


def _are_split_folders(names: Collection[str]) -> bool:
    """Stricter than `named_splits`, since `bullet_train` and `test_tube` are classes.

    At least half of the names must be splits that differ from a training split only in the split's own word.
    """

    def other_words(name: str) -> tuple[str, ...]:
        return tuple(word for word in _words(name) if word not in _SPLIT_OF_WORD)

    splits = named_splits(names)
    of_training = {other_words(name) for name, split in splits.items() if split == "train"}
    alike = named_splits([name for name in splits if other_words(name) in of_training])
    return bool(alike) and 2 * len(alike) >= len(names)


def _names_at(depth: int, paths: Collection[list[str]]) -> set[str]:
    return {parts[depth] for parts in paths if len(parts) > depth and parts[depth]}


def _depth_of_splits(paths: Collection[list[str]]) -> int | None:
    for depth in range(_LEVELS_SEARCHED):
        most_are_that_deep = 2 * sum(len(parts) > depth for parts in paths) > len(paths)
        if most_are_that_deep and _are_split_folders(_names_at(depth, paths)):
            return depth
    return None


def folder_splits(folders: Collection[str]) -> dict[str, tuple[str, str]]:
    """Each folder's split and class, as in `train/cat`, `images/train/cat` or `cat/train`. Empty without splits."""
    paths = {folder: folder.split("/") for folder in folders}
    depth = _depth_of_splits(paths.values())
    if depth is None:
        return {}
    # This is the lenient test: beside `train` and `val`, `test_images` is a split too.
    splits = named_splits(_names_at(depth, paths.values()))
    # Leading folders that all share, such as `images`, are not classes.
    shared_levels = 0
    while shared_levels < depth and len(_names_at(shared_levels, paths.values())) == 1:
        shared_levels += 1

    found = {}
    for folder, parts in paths.items():
        split = splits.get(parts[depth]) if len(parts) > depth else None
        if split:
            parts = parts[:depth] + parts[depth + 1 :]
        class_name = parts[shared_levels] if len(parts) > shared_levels else ""
        found[folder] = (split or "train", class_name)
    return found


def shard_splits(shards: Sequence[str]) -> dict[str, str]:
    """Each shard's split, by its folder or else by its name. Empty without splits."""
    folders = {shard: shard.rpartition("/")[0] for shard in shards}
    by_folder = folder_splits(set(folders.values()))
    if by_folder:
        return {shard: by_folder[folder][0] for shard, folder in folders.items()}
    names = {shard: shard.rpartition("/")[2] for shard in shards}
    by_name = named_splits(names.values())
    if by_name:
        return {shard: by_name.get(name, "train") for shard, name in names.items()}
    return {}


@dataclass(frozen=True)
class SplitRequest:
    """A source, the split of it that a command reads, and how its files are cut."""

    source: str
    split: str
    by_user: bool = False  # True for `DATA@test`, and false for the command's own default.
    cutting: Cutting = field(default_factory=Cutting)

    @staticmethod
    def parse(source: str, default: Split) -> "SplitRequest":
        """A suffix such as `@test` overrides the command's `default`."""
        source, suffix = split_suffix(source)
        split, cutting = _parse_suffix(suffix)
        return SplitRequest(source, split or default, by_user=bool(split), cutting=Cutting.parse(cutting))

    def choose(self, present: Collection[str]) -> tuple[set[str], list[str]]:
        """Of the splits that the source names, those to read; and a note for the user about the others."""
        if self.split == "all":
            return set(present), []
        if self.by_user:
            if self.split not in present:
                has = f"only {' and '.join(sorted(present))}" if present else "no splits"
                raise UserError(f"{self.source} names {has}, so it has no @{self.split}. Give it without that.")
            return {self.split}, []
        if not present:
            return set(), []
        split = self.split if self.split in present else _OTHER_HELD_OUT_SPLIT[self.split]
        others = sorted(set(present) - {split})
        note = (
            f"{self.source} names its splits: {split} is read, and {' and '.join(others)} left out. "
            f"To choose, add @{others[0]} or @all to its path."
        )
        return {split}, [note]

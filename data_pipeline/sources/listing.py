"""Which files a folder or a pattern holds, on a disk or in a store, and whether they have changed."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.decoding import formats
from untaught.data_pipeline.storage.remote import is_remote, is_web_address, read_with_retries, store_of, version_of

_NOT_IMAGES = (
    ".txt", ".json", ".jsonl", ".xml", ".csv", ".tsv", ".md", ".yaml", ".cls", ".npy", ".tar", ".parquet", ".html",
)  # fmt: skip
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}
_NUMBER_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_SETTLED_NS = 2 * 10**9  # A folder that changed this recently may change again within its clock's resolution.

Advance = Callable[[int], None]  # Moves a progress display on by so many.


def no_progress(count: int) -> None:
    """The `Advance` of a caller that shows nothing."""


@dataclass
class Listing:
    """The files under one folder, with what the listing showed of their state."""

    root: str
    files: list[str] = field(default_factory=list)  # Relative to the root, and sorted.
    versions: dict[str, str] = field(default_factory=dict)  # Of remote files, whose listing gives them for free.
    marks: dict[str, str] = field(default_factory=dict)  # Each local folder's `settled_mark`.

    def location(self, file: str) -> str:
        """The whole path or URL of one of the files."""
        return f"{self.root}/{file}"

    def kind_of(self, file: str) -> Literal["image", "video", "DICOM"] | None:
        """Goes by the extension, or on a disk by the first bytes where the extension says nothing."""
        name = file.lower()
        if name.endswith(formats.EXTENSIONS):
            return "image"
        if name.endswith(formats.VIDEO_SUFFIXES):
            return "video"
        if name.endswith(formats.DICOM_SUFFIXES):
            return "DICOM"
        if name.endswith(_NOT_IMAGES):
            return None
        path = self.location(file)
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return None
        with open(path, "rb") as stream:
            first_bytes = stream.read(formats.SIGNATURE_LENGTH)
        if formats.has_dicom_signature(first_bytes):
            return "DICOM"
        return "image" if formats.has_image_signature(first_bytes) else None

    def version(self, file: str) -> str:
        """As the function `version`, without another request where the listing has it."""
        return self.versions.get(file) or version(self.location(file)) or ""


def is_clutter(path: str) -> bool:
    """Whether any part of the path is hidden, or is something that an operating system leaves in folders."""
    return any(_is_clutter_name(part) for part in path.split("/") if part not in (".", ".."))


def _is_clutter_name(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def version(location: str) -> str | None:
    """Text that changes when the file is rewritten, or None for a folder."""
    store, key = store_of(location)
    info = read_with_retries(partial(store.info, key), location)
    return None if info["type"] == "directory" else version_of(info)


def change_mark(path: str) -> str:
    """Changes when a local file is written, or when a folder gains, loses or renames an entry. Empty for no such path.

    It ends with the time of the last change of status, since tar, rsync and cp can set the time of modification back.
    """
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}:{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def settled_mark(path: str) -> str:
    """A `change_mark` to compare with later. For a path that has only just changed, it is one that never matches."""
    mark = change_mark(path)
    if mark:
        changed_ns = int(mark.rpartition(":")[2])
        if time.time_ns() - changed_ns > _SETTLED_NS:
            return mark
    return "too fresh"


def unchanged(marks: dict[str, str]) -> bool:
    """Whether every path still has the mark that it had."""
    return all(change_mark(path) == mark for path, mark in marks.items())


def list_folder(root: str, advance: Advance) -> Listing:
    """Every file at any depth, without clutter."""
    listing = Listing(root)
    if not is_remote(root):
        listing.files = sorted(_walk(root, "", frozenset(), listing.marks, advance))
        return listing
    store, root_key = store_of(root)
    found = read_with_retries(partial(store.find, root_key, detail=True), root)
    for key, info in found.items():
        file = key.removeprefix(f"{root_key}/")
        is_folder_marker = key.endswith("/")
        if not (is_folder_marker or is_clutter(file)):
            listing.versions[file] = version_of(info)
    listing.files = sorted(listing.versions)
    advance(len(listing.files))
    return listing


def _walk(
    folder: str, prefix: str, ancestors: frozenset[str], marks: dict[str, str], advance: Advance
) -> Iterator[str]:
    """Yields the files' names after `prefix`, and enters each folder's mark in `marks`."""
    real_path = os.path.realpath(folder)
    if real_path in ancestors:  # Symbolic links form a loop.
        return
    marks[folder] = settled_mark(folder)
    subfolders = []
    for entry in os.scandir(folder):
        if _is_clutter_name(entry.name):
            continue
        # `entry.is_dir` needs no system call, but it raises for a link to itself.
        is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
        if is_folder:
            subfolders.append(entry.name)
        else:
            advance(1)
            yield prefix + entry.name
    for name in subfolders:
        yield from _walk(f"{folder}/{name}", f"{prefix}{name}/", ancestors | {real_path}, marks, advance)


def is_pattern(location: str) -> bool:
    """Whether it has a `*` or a range of numbers, and is not simply a file with such a name."""
    has_wildcard = "*" in location or bool(_NUMBER_RANGE.search(location))
    return has_wildcard and not os.path.exists(location)


def list_pattern(pattern: str, advance: Advance) -> Listing:
    """Expands `*` within a name, `**` for any folders, or WebDataset's `{000..123}`, all of which must exist."""
    before_wildcard = re.split(r"[*{]", pattern)[0]
    root = before_wildcard.rpartition("/")[0]
    relative_pattern = pattern[len(root) + 1 :]
    number_range = _NUMBER_RANGE.search(relative_pattern)
    if number_range:
        return _list_numbered(pattern, root, _expand(number_range), advance)
    expression = _glob_expression(relative_pattern)
    listing = list_folder(root, advance)
    listing.files = [file for file in listing.files if expression.match(file)]
    return listing


def _glob_expression(pattern: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    # Brackets and question marks are common in folders' names, so they stand for themselves.
    only_stars = re.sub(r"[\[?]", r"[\g<0>]", pattern)
    try:
        return re.compile(glob_translate(only_stars))
    except ValueError:
        raise UserError(f"In {pattern}, ** must stand alone between slashes, as in 'photos/**/*.jpg'.") from None


def _expand(number_range: re.Match[str]) -> Iterator[str]:
    """The pattern with each number in the place of the range, padded with zeros as the first is."""
    before = number_range.string[: number_range.start()]
    after = number_range.string[number_range.end() :]
    first, last = number_range.groups()
    for number in range(int(first), int(last) + 1):
        yield f"{before}{number:0{len(first)}}{after}"


def _list_numbered(pattern: str, root: str, files: Iterator[str], advance: Advance) -> Listing:
    # A web server need not list its files, so it is asked for each by name.
    ask_by_name = is_web_address(root)
    listing = Listing(root) if ask_by_name else list_folder(root, advance)
    present = set(listing.files)
    listing.files = []
    for file in files:
        if ask_by_name:
            with suppress(FileNotFoundError):
                listing.versions[file] = listing.version(file)
                present.add(file)
        if file not in present:
            raise UserError(f"{pattern} includes {file}, which does not exist.")
        listing.files.append(file)
    return listing

"""One `curate` command: from data to a manifest of what is worth keeping, a table of the rest, and a page."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from untaught.core.formats.output_files import claim_file, writing_result
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.index.index import Index, valid_text
from untaught.data_pipeline.labels.item_table import ItemTable
from untaught.data_pipeline.sources.tables.spreadsheets import write_csv
from untaught.data_pipeline.storage.files import as_path
from untaught.data_pipeline.survey.statistics import survey
from untaught.launch.base.display import find_images, new_console
from untaught.launch.commands.curate.page import draw_page
from untaught.launch.commands.curate.pool import Pool, Rows, pool_of_images, pool_of_vectors
from untaught.launch.commands.curate.settings import Curation
from untaught.launch.commands.curate.verdicts import Verdict, Verdicts, judge
from untaught.launch.guards.large_images import mention_large_images
from untaught.launch.guards.output_location import keep_out_of_data
from untaught.launch.inference.runner import Runner
from untaught.launch.launchers.interface import Launcher

_RECORDS_AT_ONCE = 2**15
_PATCH = 14  # of the stock encoder
_STOCK_SIZES = (112, 224)


class _Files(NamedTuple):
    kept: Path
    left_out: Path
    page: Path


def run_curation(launcher: Launcher, asked: dict[str, Any], quiet: bool) -> dict[str, Any]:
    """Nothing of the data is changed or removed."""
    settings = Curation.parse(asked)
    files = _files_for(settings)
    console = new_console(quiet)
    index = find_images(settings.data, console, split="train").sample(settings.limit, settings.seed)
    sets = [find_images(settings.against, console, False, "test"), index] if settings.against else [index]
    _check_kinds(sets, settings)
    for file in files:
        for sources in filter(None, (settings.data, settings.against)):
            keep_out_of_data(file, sources, index)
        claim_file(file)
    items = ItemTable(settings.data, index)

    with ExitStack() as lifetime:
        unreadable: dict[str, str] = {}
        normalisation = None
        if index.holds_vectors:
            pool = pool_of_vectors(sets, settings.seed)
            index = sets[-1] = _named_by_paths(index, items)
        else:
            sample = survey(index)
            runner = Runner(_with_image_size(settings, sample.side), launcher, console)
            mention_large_images(index, runner.encoder.image_size)
            pool = pool_of_images(sets, runner, sample.is_deep, lifetime)
            unreadable, normalisation = runner.unreadable, runner.encoder.normalisation
        rows = Rows(sets, pool.positions)
        verdicts = judge(pool, rows.of_test, settings, console)

    of_items = _verdict_of_each_item(index, pool, verdicts)
    counts = {verdict: int((of_items == verdict).sum()) for verdict in Verdict}
    if settings.keep and counts[Verdict.KEPT] < settings.keep:
        new_console().print(f"Only {counts[Verdict.KEPT]:,} images remain to be kept, and not {settings.keep:,}.")
    is_ascii = all(each.has_ascii_names for each in sets) and items.is_ascii
    with writing_result(files.kept) as partial:
        write_csv(partial, _kept(items, rows, verdicts), is_ascii)
    with writing_result(files.left_out) as partial:
        write_csv(partial, _left_out(index, of_items, rows, verdicts, unreadable), is_ascii)
    with writing_result(files.page) as partial:
        partial.write_text(draw_page(rows, verdicts, counts, settings, normalisation), "utf-8")
    if not counts[Verdict.KEPT]:
        reason = max(counts, key=counts.__getitem__).reason
        raise UserError(f"No image is kept, and the most frequent reason is '{reason}'. See {files.page}.")
    return {
        "out": str(files.kept),
        "left_out": str(files.left_out),
        "page": str(files.page),
        "images": counts[Verdict.KEPT],
        "reasons": {verdict.reason: count for verdict, count in counts.items() if verdict != Verdict.KEPT},
        "outliers": int((verdicts.is_outlier & (verdicts.verdicts == Verdict.KEPT)).sum()),
    }


def _files_for(settings: Curation) -> _Files:
    kept = as_path(settings.out)
    if kept.suffix.lower() != ".csv":
        raise UserError(f"--out {settings.out} must end in .csv.")
    return _Files(kept, kept.with_suffix(".left-out.csv"), kept.with_suffix(".html"))


def _check_kinds(sets: list[Index], settings: Curation) -> None:
    if len({index.holds_vectors for index in sets}) > 1:
        raise UserError("Give the data and --against both as images, or both as features from one encoder.")
    if sets[0].holds_vectors and {"encoder", "image_size"} & settings.model_fields_set:
        raise UserError("The data is feature vectors already, so --encoder and --image-size have no use.")


def _with_image_size(settings: Curation, side: int) -> Curation:
    """The stock encoder's own 518 px would take many times as long, and find no more."""
    if settings.image_size or "encoder" in settings.model_fields_set:
        return settings
    smallest, largest = _STOCK_SIZES
    size = min(max(side // _PATCH * _PATCH, smallest), largest)
    return settings.model_copy(update={"image_size": size})


def _named_by_paths(features: Index, items: ItemTable) -> Index:
    """Features go by an `id` column if they have one, and a manifest needs their images' paths."""
    paths = items.columns.pop("original_path", None)
    if paths is None:
        return features
    items.columns["id"] = pa.array(map(valid_text, features.names()))
    items.index = replace(features, paths=paths.cast(pa.string()).cast(pa.large_binary()))
    return items.index


def _verdict_of_each_item(index: Index, pool: Pool, verdicts: Verdicts) -> np.ndarray:
    positions = pool.positions[-1]
    of_items = np.full(len(index), Verdict.UNREADABLE, np.int8)
    of_items[positions] = verdicts.verdicts[-len(positions) :]
    return of_items


def _in_parts(values: np.ndarray) -> list[np.ndarray]:
    """There is always one part, so that even an empty table gets its header."""
    return np.split(values, range(_RECORDS_AT_ONCE, len(values), _RECORDS_AT_ONCE))


def _kept(items: ItemTable, rows: Rows, verdicts: Verdicts) -> Iterator[pa.Table]:
    kept = np.flatnonzero(verdicts.verdicts == Verdict.KEPT)
    for part in _in_parts(kept[kept >= rows.of_test]):
        table = items.take(torch.from_numpy(rows.positions[part]))
        own = {"outlier": pa.array(verdicts.is_outlier[part])}
        if verdicts.clusters is not None:
            own["cluster"] = pa.array(verdicts.clusters[part], mask=verdicts.clusters[part] < 0)
        for name, column in own.items():
            if name in table.column_names:  # It is the user's, or an earlier curation's.
                table = table.rename_columns({name: _free_name(f"original_{name}", table.column_names)})
            table = table.append_column(name, column)
        yield table


def _free_name(name: str, taken: list[str]) -> str:
    return _free_name(f"original_{name}", taken) if name in taken else name


def _left_out(
    index: Index, of_items: np.ndarray, rows: Rows, verdicts: Verdicts, unreadable: dict[str, str]
) -> Iterator[pa.Table]:
    originals = np.full(len(index), -1)
    originals[rows.positions[rows.of_test :]] = verdicts.copies.originals[rows.of_test :]
    for part in _in_parts(np.flatnonzero(of_items != Verdict.KEPT)):
        paths = index.locations(torch.from_numpy(part))
        details = [
            rows.location(original) if original >= 0 else unreadable.get(path, "")
            for path, original in zip(paths, originals[part].tolist(), strict=True)
        ]
        columns = {
            "path": paths,
            "reason": [Verdict(each).reason for each in of_items[part].tolist()],
            "detail": details,
        }
        yield pa.table({name: pa.array(map(valid_text, cells), pa.string()) for name, cells in columns.items()})

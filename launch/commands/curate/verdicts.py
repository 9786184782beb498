"""What becomes of each row of a pool, and why. Shapes: N rows."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from rich.console import Console

from untaught.core.curation.balancing import balanced_order
from untaught.core.curation.duplicates import NEIGHBOURS, NOT_A_COPY, Copies, CopyFinder, spacing
from untaught.core.curation.neighbours import nearest, points_at
from untaught.launch.base.display import counting
from untaught.launch.commands.curate.pool import Pool
from untaught.launch.commands.curate.settings import Curation

_MOSTLY_UNCHANGED = 0.98  # If so many rows stay, their neighbours are not searched again.
_DEVIATIONS_PER_MAD = 1.4826  # in a normal distribution


class Verdict(IntEnum):
    """Its `reason` is what the table of left-out images says."""

    KEPT = 0
    UNREADABLE = 1
    BLANK = 2
    DUPLICATE = 3
    TOO_LIKE_TEST = 4
    NOT_CHOSEN = 5

    @property
    def reason(self) -> str:
        """In words."""
        return self.name.lower().replace("_", " ")


class Verdicts(NamedTuple):
    """Each array is [N]. The rows of `--against` count as kept."""

    verdicts: np.ndarray
    copies: Copies
    remoteness: np.ndarray  # how far the row is from its neighbours, in deviations above what is usual
    is_outlier: np.ndarray
    clusters: np.ndarray | None  # with `--keep`


def judge(pool: Pool, test_rows: int, settings: Curation, console: Console) -> Verdicts:
    """The first `test_rows` are those of `--against`."""
    count = len(pool.points)
    is_data = np.arange(count) >= test_rows
    verdicts = np.full(count, Verdict.KEPT, np.int8)
    if settings.blanks == "drop":
        verdicts[pool.is_blank & is_data] = Verdict.BLANK
    rows = np.flatnonzero(verdicts == Verdict.KEPT)

    copies = Copies.none(count)
    remoteness = np.zeros(count, np.float32)
    with counting(console, "Comparing") as advance:
        neighbours = nearest(points_at(pool.points, rows), NEIGHBOURS, settings.seed) if len(rows) > 1 else None
        if neighbours and (settings.duplicates or test_rows):
            finder = CopyFinder(pool.points, pool.sketches, settings.seed, advance)
            copies = finder.find(rows, neighbours, test_rows, settings.duplicates)
        is_copy = copies.originals != NOT_A_COPY
        verdicts[is_copy] = np.where(copies.originals[is_copy] < test_rows, Verdict.TOO_LIKE_TEST, Verdict.DUPLICATE)

        stays = (is_data & (verdicts == Verdict.KEPT))[rows]
        if neighbours and stays.sum() > 1:
            spacings = spacing(neighbours)[stays]
            if stays.mean() < _MOSTLY_UNCHANGED:  # An image's own copies would make it look ordinary.
                spacings = spacing(nearest(pool.points[rows[stays]], NEIGHBOURS, settings.seed))
            remoteness[rows[stays]] = _in_deviations(spacings)

    is_outlier = (remoteness > settings.outliers) & is_data
    clusters = None
    if settings.keep:
        clusters = _choose(pool.points, verdicts, is_data & (verdicts == Verdict.KEPT), is_outlier, settings)
    return Verdicts(verdicts, copies, remoteness, is_outlier, clusters)


def _in_deviations(values: np.ndarray) -> np.ndarray:
    """From the median. The deviation is measured on the upper half, which neither outliers nor copies distort."""
    median, upper_quartile = np.quantile(values, [0.5, 0.75])
    deviation = _DEVIATIONS_PER_MAD * (upper_quartile - median)
    return (values - median) / deviation if deviation else np.zeros_like(values)


def _choose(
    points: np.ndarray, verdicts: np.ndarray, is_eligible: np.ndarray, is_outlier: np.ndarray, settings: Curation
) -> np.ndarray:
    """Marks the rows that the sample leaves out, and returns each row's cluster, or -1. Outliers are taken last."""
    assert settings.keep
    clusters = np.full(len(points), -1)
    rows = np.flatnonzero(is_eligible & ~is_outlier)
    if len(rows):
        order, clusters[rows] = balanced_order(points[rows], settings.keep, settings.seed)
        rows = rows[order]
    ranked = np.concatenate([rows, np.flatnonzero(is_eligible & is_outlier)])
    verdicts[ranked[settings.keep :]] = Verdict.NOT_CHOSEN
    return clusters

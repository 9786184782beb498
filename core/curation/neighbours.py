"""Nearest neighbours among millions of items, through FAISS, at a cost that grows about in proportion to them.

Shapes: N items, D numbers in a feature, K neighbours.
"""

from collections.abc import Callable
from typing import NamedTuple

import faiss
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.data_pipeline.base.randomness import generator
from untaught.data_pipeline.index.index import sample_positions

_PRINCIPAL_AXES = 48
_RANDOM_AXES = 16
_ROWS_TO_FIT = 20_000
_ROWS_AT_ONCE = 2**14
_MOST_FOR_EXACT_SEARCH = 50_000
_ROWS_PER_CELL = 128
_CELLS_SEARCHED = 6
_GRAPH_DEGREE = 16


class Neighbours(NamedTuple):
    """Each item's nearest other items, the nearest first."""

    distances: np.ndarray  # [N, K] Euclidean; infinite where there are too few
    rows: np.ndarray  # [N, K]; -1 where there are too few


def project(read: Callable[[Tensor], Tensor], count: int, seed: int) -> np.ndarray:
    """[N, at most 64] Points whose distances are about those of the unit-length features that `read(rows)` gives.

    The main directions are kept exactly. The rest goes through a random projection, which keeps distances on average,
    so that two items which differ only there do not look like copies.
    """
    sample = F.normalize(read(sample_positions(count, _ROWS_TO_FIT, seed)).double())
    mean = sample.mean(0)
    _, axes = torch.linalg.eigh((sample - mean).T @ (sample - mean))  # The weakest comes first.
    if len(axes) > _PRINCIPAL_AXES + _RANDOM_AXES:
        weak, strong = axes[:, :-_PRINCIPAL_AXES], axes[:, -_PRINCIPAL_AXES:]
        mixing = torch.randn(weak.shape[1], _RANDOM_AXES, generator=generator(seed, "projection"), dtype=weak.dtype)
        axes = torch.cat([strong, weak @ mixing / _RANDOM_AXES**0.5], 1)
    points = torch.empty(count, axes.shape[1])
    for rows in torch.arange(count).split(_ROWS_AT_ONCE):
        points[rows] = (F.normalize(read(rows)) - mean.float()) @ axes.float()
    return points.numpy()


def nearest(points: np.ndarray, count: int, seed: int) -> Neighbours:
    """The `count` nearest of each of these points [N, D]. Beyond 50,000 points the search is approximate.

    Of equal points, the first stands for all. It is the nearest neighbour of each of the others.
    """
    # Equal points would all share one cell, and each be compared with every other. So only the first is searched.
    multipliers = np.random.default_rng(0).integers(0, 2**63, points.shape[1], np.uint64) * 2 + 1
    parts = np.split(points.view(np.uint32), range(_ROWS_AT_ONCE, len(points), _ROWS_AT_ONCE))
    hashes = np.concatenate([part @ multipliers for part in parts])
    _, firsts, first_of_each = np.unique(hashes, return_index=True, return_inverse=True)
    if len(firsts) == len(points):
        return _search(points, count, seed)
    found = _search(points[firsts], count, seed)
    distances = found.distances[first_of_each]
    rows = np.where(found.rows < 0, -1, firsts[found.rows]).astype(np.int32)[first_of_each]
    is_repeat = firsts[first_of_each] != np.arange(len(points))
    distances[is_repeat, 0] = 0
    rows[is_repeat, 0] = firsts[first_of_each[is_repeat]]
    return Neighbours(distances, rows)


def _search(points: np.ndarray, count: int, seed: int) -> Neighbours:
    index = faiss.IndexFlatL2(points.shape[1]) if len(points) <= _MOST_FOR_EXACT_SEARCH else _in_cells(points, seed)
    index.add(points)
    distances = np.empty((len(points), count), np.float32)
    rows = np.empty((len(points), count), np.int32)
    for start in range(0, len(points), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        _, found = index.search(points[part], count + 1)
        # With rounding, an item need not be its own first neighbour.
        is_itself = found == np.arange(start, start + len(found))[:, None]
        rows[part] = np.take_along_axis(found, is_itself.argsort(1, kind="stable")[:, :count], 1)
        # FAISS expands the square, which loses the small distances that matter most here.
        exact = np.linalg.norm(points[rows[part]] - points[part, None], axis=2)
        distances[part] = np.where(rows[part] < 0, np.inf, exact)
    return Neighbours(distances, rows)


def _in_cells(points: np.ndarray, seed: int) -> faiss.Index:
    """An inverted file whose cells keep one size, however many there are. A graph finds the nearest cells."""
    centres = points[sample_positions(len(points), len(points) // _ROWS_PER_CELL, seed).numpy()]
    graph = faiss.IndexHNSWFlat(points.shape[1], _GRAPH_DEGREE)
    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)  # Threads would link the graph in another order each time.
    try:
        graph.add(centres)
    finally:
        faiss.omp_set_num_threads(threads)
    index = faiss.IndexIVFFlat(graph, points.shape[1], len(centres))
    index.nprobe = _CELLS_SEARCHED
    return index


def points_at(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Those at these rising rows. All of them are not copied, since they may take gigabytes."""
    return points if len(rows) == len(points) else points[rows]

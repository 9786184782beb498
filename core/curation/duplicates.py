"""Finds the items that repeat an earlier one, with limits that follow the data.

Neighbours are candidates. Each pair gets a score, in which 1 is the limit below which it counts as a copy.
Shapes: N items, K neighbours, P pairs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from untaught.core.curation.alignment import mismatch, outlines
from untaught.core.curation.neighbours import Neighbours, nearest

NOT_A_COPY = -1
NEIGHBOURS = 10

# By their pixels, two images are copies if their mismatch is below a share of what is usual between neighbours.
_CANDIDATES = 5  # by the features, and as many again by the outlines
_SHARE_OF_USUAL_MISMATCH = 0.3
_LEAST_MISMATCH_LIMIT = 0.01  # Where nearly all images are repeats, what is usual says nothing.
# By their features alone, if they are much nearer to each other than to their other neighbours.
_SHARE_OF_OWN_SPACING = 0.3
_SHARE_OF_USUAL_SPACING = 0.05  # An item with many copies has no other neighbours.
_LEAST_DISTANCE_LIMIT = 1e-4
_USUAL_QUANTILE = 0.75  # among neighbours
_RANDOM_QUANTILE = 0.05
_RANDOM_PAIRS = 2048

_WORTH_SHOWING = 3  # times the limit, which is also the most that a user may ask for
_MOST_ROUNDS = 8
_PAIRS_AT_ONCE = 2**10
_ROWS_AT_ONCE = 2**14


class Pairs(NamedTuple):
    """Candidates for being copies."""

    earlier: np.ndarray  # [P]
    later: np.ndarray  # [P]
    scores: np.ndarray  # [P]

    def where(self, mask: np.ndarray) -> "Pairs":
        """Some of them."""
        return Pairs(*(column[mask] for column in self))


class Copies(NamedTuple):
    """For each item [N], the most alike of the earlier items that stay, as far as that is nearly a copy."""

    originals: np.ndarray  # NOT_A_COPY for an item that stays
    closest: np.ndarray  # also for an item that stays, or else NOT_A_COPY
    scores: np.ndarray  # of the item with its `closest`

    @staticmethod
    def none(count: int) -> "Copies":
        """For so many items, none of which is like another."""
        return Copies(np.full(count, NOT_A_COPY), np.full(count, NOT_A_COPY), np.full(count, np.inf, np.float32))


@dataclass
class CopyFinder:
    """Attributes are the points [N, 64] of `project`, and the sketches [N, side, side] where there are images."""

    points: np.ndarray
    sketches: np.ndarray | None
    seed: int
    advance: Callable[[int], None]  # moves a progress display on by so many pairs
    _limit: float = 0.0  # of the mismatch, or the least one of the distance; the first round settles it

    def find(self, rows: np.ndarray, neighbours: Neighbours, protected: int, strictness: float) -> Copies:
        """Copies among these rising `rows`, whose `neighbours` are given. Rows below `protected` always stay.

        An item goes only for one that stays, so a slow drift, as in a video, is thinned and not dropped whole.
        """
        copies = Copies.none(len(self.points))
        spacings = np.zeros(len(self.points), np.float32)
        spacings[rows] = spacing(neighbours)
        for round_number in range(_MOST_ROUNDS):
            if self.sketches is None:
                pairs = self._pairs_by_features(rows, neighbours, spacings, protected)
            else:
                pairs = self._pairs_by_pixels(rows, neighbours, protected)
            # An item that goes in a later round takes its own copies along, so it has to be closer.
            own_limit = strictness / 2 if round_number else strictness
            is_copy = pairs.scores < np.where(pairs.earlier < protected, max(strictness, 1), own_limit)
            _drop_copies(pairs, is_copy, copies)

            # Copies may have filled these items' lists of neighbours, and hidden further ones.
            involved = np.unique([pairs.earlier[is_copy], pairs.later[is_copy]])
            survivors = involved[(copies.originals[involved] == NOT_A_COPY) & (involved >= protected)]
            rows = np.concatenate([np.arange(protected), survivors])
            if not len(survivors) or len(rows) < 2:
                break
            neighbours = nearest(self.points[rows], NEIGHBOURS, self.seed)
        return copies

    def _pairs_by_features(
        self, rows: np.ndarray, neighbours: Neighbours, spacings: np.ndarray, protected: int
    ) -> Pairs:
        own = spacings[rows]
        if not self._limit:
            first, second = self._random_pairs(rows)
            usual = _usual(own, np.linalg.norm(self.points[first] - self.points[second], axis=1))
            self._limit = max(_SHARE_OF_USUAL_SPACING * usual, _LEAST_DISTANCE_LIMIT)
        limits = _SHARE_OF_OWN_SPACING * np.minimum(own[:, None], own[neighbours.rows])
        scores = neighbours.distances / np.maximum(limits, self._limit)
        items, ranks = np.nonzero(scores < _WORTH_SHOWING)
        earlier, later = np.sort([rows[items], rows[neighbours.rows[items, ranks]]], axis=0)
        return Pairs(earlier, later, scores[items, ranks]).where(later >= protected)

    def _pairs_by_pixels(self, rows: np.ndarray, neighbours: Neighbours, protected: int) -> Pairs:
        by_outline = nearest(self._outlines(rows), _CANDIDATES, self.seed)
        earlier, later = _distinct_pairs(rows, np.concatenate([neighbours.rows[:, :_CANDIDATES], by_outline.rows], 1))
        earlier, later = earlier[later >= protected], later[later >= protected]
        mismatches = self._mismatches(earlier, later)
        if not self._limit:
            usual = _usual(mismatches, self._mismatches(*self._random_pairs(rows)))
            self._limit = max(_SHARE_OF_USUAL_MISMATCH * min(usual, 1), _LEAST_MISMATCH_LIMIT)
        scores = mismatches / self._limit
        return Pairs(earlier, later, scores).where(scores < _WORTH_SHOWING)

    def _random_pairs(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        generator = np.random.default_rng(self.seed)
        first = generator.integers(0, len(rows), _RANDOM_PAIRS)
        return rows[first], rows[(first + generator.integers(1, len(rows), _RANDOM_PAIRS)) % len(rows)]

    def _outlines(self, rows: np.ndarray) -> np.ndarray:
        assert self.sketches is not None
        parts = np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
        return torch.cat([outlines(torch.from_numpy(self.sketches[part])) for part in parts]).numpy()

    def _mismatches(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        assert self.sketches is not None
        mismatches = np.empty(len(earlier), np.float32)
        for start in range(0, len(earlier), _PAIRS_AT_ONCE):
            part = slice(start, start + _PAIRS_AT_ONCE)
            first, second = (torch.from_numpy(self.sketches[rows[part]]) for rows in (earlier, later))
            mismatches[part] = mismatch(first, second).clamp(min=0)
            self.advance(len(first))
        return mismatches


def spacing(neighbours: Neighbours) -> np.ndarray:
    """[N] The distance to the farthest of each item's neighbours."""
    return np.where(neighbours.rows < 0, 0, neighbours.distances).max(1)


def _usual(of_neighbours: np.ndarray, of_random_pairs: np.ndarray) -> float:
    """How far apart distinct images are at the least.

    Where each image has many copies, the neighbours are those, and only random pairs show it.
    """
    of_random = float(np.quantile(of_random_pairs, _RANDOM_QUANTILE))
    return max(float(np.quantile(of_neighbours, _USUAL_QUANTILE)), of_random) if len(of_neighbours) else of_random


def _distinct_pairs(rows: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    items, ranks = np.nonzero(candidates >= 0)
    others = candidates[items, ranks]
    codes = np.unique(np.maximum(items, others) * len(rows) + np.minimum(items, others))
    later, earlier = np.divmod(codes, len(rows))
    return rows[earlier], rows[later]


def _drop_copies(pairs: Pairs, is_copy: np.ndarray, copies: Copies) -> None:
    """Goes through the items in order, so that it is known by then whether each earlier one stays."""
    order = np.lexsort([pairs.scores, pairs.later])
    originals = copies.originals
    for number in order[is_copy[order]].tolist():
        earlier, later = pairs.earlier[number], pairs.later[number]
        if originals[earlier] == NOT_A_COPY and originals[later] == NOT_A_COPY:
            originals[later] = copies.closest[later] = earlier
            copies.scores[later] = pairs.scores[number]

    dropped = np.flatnonzero(originals != NOT_A_COPY)
    orphans = dropped[originals[originals[dropped]] != NOT_A_COPY]
    originals[orphans] = originals[originals[orphans]]

    both_stay = (originals[pairs.earlier] == NOT_A_COPY) & (originals[pairs.later] == NOT_A_COPY)
    order = order[(both_stay & (pairs.scores < copies.scores[pairs.later]))[order]]
    _, firsts = np.unique(pairs.later[order], return_index=True)
    best = order[firsts]
    copies.closest[pairs.later[best]] = pairs.earlier[best]
    copies.scores[pairs.later[best]] = pairs.scores[best]

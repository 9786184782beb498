"""A sample that is spread evenly over what the data shows, however often it shows each thing.

This follows Vo et al. (2024), "Automatic data curation for self-supervised learning". k-means gives a frequent kind of
image more clusters than a rare one, but fewer than its share. Clustering the centres again, level by level, evens
that out further. The sample then takes equally from each cluster at the top, and so on downwards.
Shapes: N items, D dimensions.
"""

from typing import NamedTuple

import faiss
import numpy as np
from sklearn.cluster import kmeans_plusplus

from untaught.core.curation.covering import covering_order
from untaught.data_pipeline.index.index import sample_positions

_MOST_TO_LABEL = 100
_ITEMS_PER_LEAF = 2
_LEAVES_PER_CHOSEN = 2
_MOST_LEAVES = 4096
_BRANCHING = 2
_TOP_CLUSTERS = 12
_POINTS_PER_SEED = 4
_FEWEST_TO_SEED_FROM = 4096
_ITERATIONS = 15
_MOST_POINTS_PER_CENTRE = 64  # that k-means is fitted to


class _Level(NamedTuple):
    """How the points of one level, which are items or the centres below, fall into clusters."""

    clusters: np.ndarray  # of each point
    distances: np.ndarray  # of each point from its cluster's centre
    centres: np.ndarray


def balanced_order(points: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of these points [N, D] in an order of which the first `count` are the sample, and each row's cluster.

    A small sample is for labelling. Balancing would spend so few labels on oddities, so it covers the data instead.
    """
    if count <= _MOST_TO_LABEL:
        return covering_order(points, count, seed)
    levels = []
    below = points
    for size in _level_sizes(len(points), count):
        levels.append(_cluster(below, size, seed))
        below = levels[-1].centres

    # An item's turn is its place in its cluster's own order, in which the clusters below take turns.
    nodes = np.arange(len(points))
    turns = np.zeros(len(points), np.int64)
    for level in levels:
        clusters = level.clusters[nodes]
        order = np.lexsort([level.distances[nodes], turns, clusters])
        turns[order] = np.arange(len(points)) - np.searchsorted(clusters[order], clusters[order])
        nodes = clusters
    sizes = np.bincount(nodes)
    return np.lexsort([nodes, -sizes[nodes], turns]), nodes


def _level_sizes(items: int, count: int) -> list[int]:
    """From the leaves to the top."""
    leaves = min(items // _ITEMS_PER_LEAF, _LEAVES_PER_CHOSEN * count, _MOST_LEAVES)
    sizes = [min(_TOP_CLUSTERS, items)]
    while sizes[0] * _BRANCHING <= leaves:
        sizes.insert(0, sizes[0] * _BRANCHING)
    return sizes


def _cluster(points: np.ndarray, count: int, seed: int) -> _Level:
    kmeans = faiss.Kmeans(
        points.shape[1],
        count,
        niter=_ITERATIONS,
        seed=seed % 2**31,
        min_points_per_centroid=1,
        max_points_per_centroid=_MOST_POINTS_PER_CENTRE,
    )
    # From random centres, a rare kind of image would often get none.
    sample = points[sample_positions(len(points), max(_POINTS_PER_SEED * count, _FEWEST_TO_SEED_FROM), seed).numpy()]
    centres, _ = kmeans_plusplus(sample, count, random_state=seed % 2**31, n_local_trials=2)
    kmeans.train(points, init_centroids=centres)
    distances, clusters = kmeans.assign(points)
    assert kmeans.centroids is not None
    return _Level(clusters, distances, kmeans.centroids)

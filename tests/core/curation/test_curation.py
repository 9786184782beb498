import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import cdist, pdist

from untaught.core.curation import neighbours
from untaught.core.curation.balancing import balanced_order
from untaught.core.curation.duplicates import NEIGHBOURS, NOT_A_COPY, CopyFinder
from untaught.core.curation.sketches import SIDE, with_sketches, without_sketches


def clustered(count, width, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(count, 6)) @ rng.normal(size=(6, width))).astype(np.float32)


@pytest.mark.parametrize(("most_exact", "recall"), [(10**6, 0.999), (100, 0.9)])
def test_neighbours_are_those_of_a_float64_search(most_exact, recall, monkeypatch):
    monkeypatch.setattr(neighbours, "_MOST_FOR_EXACT_SEARCH", most_exact)
    points = clustered(3000, 32)
    distances = cdist(points, points) + np.diag(np.full(3000, np.inf))
    found = neighbours.nearest(points, 5, seed=0)
    assert (found.rows == distances.argsort(1)[:, :5]).mean() > recall
    np.testing.assert_allclose(found.distances, np.take_along_axis(distances, found.rows, 1), rtol=1e-5)


def test_the_projection_keeps_distances_in_every_direction():
    features = torch.randn(300, 384) * torch.linspace(1, 0.1, 384)
    ratios = pdist(neighbours.project(features.__getitem__, 300, seed=0)) / pdist(F.normalize(features))
    assert 0.6 < ratios.min() < ratios.max() < 1.5


def test_a_sketch_survives_as_columns_of_the_features():
    features, images = torch.randn(4, 7), torch.rand(4, 3, SIDE, SIDE)
    same_features, sketches = without_sketches(with_sketches(features, images))
    grey = images.mean(1).numpy()
    stretched = 255 * (grey - grey.min((1, 2), keepdims=True)) / np.ptp(grey, (1, 2), keepdims=True)
    assert same_features.equal(features)
    np.testing.assert_allclose(sketches.pixels, stretched, atol=0.51)


def test_every_copy_has_a_close_original_that_stays_and_a_drift_is_only_thinned():
    others = clustered(1000, 16)
    drift = 9 + 0.01 * np.arange(300)[:, None] * np.ones(16)
    points = np.concatenate([others, drift, others[[3] * 200]]).astype(np.float32)
    finder = CopyFinder(points, None, 0, lambda count: None)
    originals = finder.find(np.arange(1500), neighbours.nearest(points, NEIGHBOURS, 0), 0, 1).originals
    copies = np.flatnonzero(originals != NOT_A_COPY)
    assert (originals[1300:] == 3).all() and (originals[originals[copies]] == NOT_A_COPY).all()
    assert 20 < (originals[1000:1300] == NOT_A_COPY).sum() < 150


def test_a_small_sample_is_that_of_a_float64_greedy_search_and_has_each_kind():
    rng = np.random.default_rng(0)
    kinds = np.repeat(np.arange(8), 25)
    points = (5 * rng.normal(size=(8, 16))[kinds] + rng.normal(size=(200, 16))).astype(np.float32)
    scaled = (points - points.mean(0, np.float64)) / points.std(0, np.float64) ** 0.5
    squared = 2 * cdist(scaled, scaled, "cosine")
    similarities = np.exp(-squared / np.median(squared))
    expected = []
    for _ in range(8):
        expected.append(max(range(200), key=lambda row: similarities[[*expected, row]].max(0).sum()))

    order, clusters = balanced_order(points, 8, seed=0)
    assert list(order[:8]) == expected and sorted(order) == list(range(200))
    assert (kinds[order[clusters]] == kinds).all()


@pytest.mark.parametrize("items", [1, 2, 30])
def test_a_small_sample_of_equal_items_has_each_once(items):
    assert sorted(balanced_order(np.ones((items, 4), np.float32), 5, seed=0)[0]) == list(range(items))

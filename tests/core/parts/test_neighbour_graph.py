"""The closed-form steps of `adapt`, against scikit-learn, SciPy and dense float64 formulas."""

import numpy as np
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from untaught.core import align, diffusion_map, explained_share, stable_directions


@pytest.fixture(autouse=True, params=range(2))
def seed(request):
    torch.manual_seed(request.param)


def test_the_explained_share_is_that_of_refitting_without_each_point():
    x = torch.randn(30, 8)
    y = x @ torch.randn(8, 3) + 2 * torch.randn(30, 3)
    centred = (x - x.mean(0)).double()
    inputs = F.pad(centred / centred.square().sum(1).mean().sqrt(), (0, 1), value=1).numpy()
    targets = (y - y.mean(0)).numpy()
    predicted = cross_val_predict(Ridge(0.3, fit_intercept=False), inputs, targets, cv=LeaveOneOut())
    expected = r2_score(targets, predicted, multioutput="variance_weighted")
    assert explained_share(x, y) == pytest.approx(expected, abs=1e-5) and expected > 0.2
    assert explained_share(x, torch.randn(30, 3)) < 0.1


def test_the_stable_directions_solve_the_generalised_eigenproblem():
    views = (torch.randn(50, 10) * torch.arange(10) + torch.randn(3, 50, 10) @ torch.randn(10, 10)).double()
    means = (views.mean(0) - views.mean((0, 1))).numpy()
    differences = (views - views.mean(0)).flatten(0, 1).numpy()
    within = differences.T @ differences
    _, directions = scipy.linalg.eigh(means.T @ means, within + 0.3 * np.trace(within) / 10 * np.eye(10))
    expected = means @ directions[:, ::-1][:, :4]
    np.testing.assert_allclose(stable_directions(views, 4).abs(), np.abs(expected), atol=1e-8)


def test_the_diffusion_map_is_a_power_of_the_lazy_walk():
    points, noise = torch.randn(40, 6), torch.randn(40, 5)
    cosines = (F.normalize(points) @ F.normalize(points).T).double().numpy()
    weights = np.clip(cosines - np.sort(cosines)[:, [-7]], 0, None)  # a point itself, and five neighbours
    weights /= weights.sum(1, keepdims=True)
    weights += weights.T
    roots = np.sqrt(weights.sum(1))
    values, vectors = np.linalg.eigh((np.eye(40) + weights / np.outer(roots, roots)) / 2)
    expected = vectors[:, :-1] * values[:-1] ** 6 @ vectors[:, :-1].T @ noise.numpy()
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(diffusion_map(points, 5, 6, noise), expected, atol=1e-4)


def test_the_diffusion_map_draws_clusters_together():
    clusters = torch.arange(200) % 4
    points = 4 * torch.eye(16)[clusters] + 0.7 * torch.randn(200, 16)
    mapped = diffusion_map(points, 8, 24, torch.randn(200, 128))
    same = clusters[:, None] == clusters
    assert (mapped @ mapped.T)[same].mean() > 0.9 > 0 > (mapped @ mapped.T)[~same].mean()


def test_aligning_is_the_procrustes_rotation():
    x, reference = torch.randn(2, 30, 6).double()
    rotation, _ = scipy.linalg.orthogonal_procrustes(x - x.mean(0), reference - reference.mean(0))
    np.testing.assert_allclose(align(x, reference), (x - x.mean(0)).numpy() @ rotation, atol=1e-10)

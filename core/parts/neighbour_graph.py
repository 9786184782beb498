"""Closed-form steps from the features of a set of images to an embedding in which its clusters lie apart.

n is the number of images, and d the width of their features. Every worker holds all of them. Each result changes
smoothly with its input, so rounding in the features stays rounding.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.core.kernels.tiled_similarity import tiles

_TINY = 1e-12
_RIDGE = 0.3  # as a share of a point's mean squared length
_SHRINKAGE = 0.3  # as a share of the mean variance between views
_SPARE_DIRECTIONS = 32  # With more directions than are wanted, a randomised SVD finds the wanted ones well.


def explained_share(x: Tensor, y: Tensor) -> float:
    """The share of the variance of y [n, d] that ridge regression on x [n, d'] predicts, leaving one out at a time."""
    x = (x - x.mean(0)).double()
    y = (y - y.mean(0)).double()
    kernel = x @ x.T
    kernel = kernel / (kernel.diagonal().mean() + _TINY) + 1  # The constant fits an intercept.
    kernel.diagonal().add_(_RIDGE)
    inverse = kernel.inverse()
    residuals = inverse @ y / inverse.diagonal()[:, None]
    return 1 - float((residuals.square().sum() + _TINY) / (y.square().sum() + _TINY))


def stable_directions(views: Tensor, width: int) -> Tensor:
    """Coordinates [n, up to width] in which the images differ most, against how the views [draws, n, d] of one do.

    This is linear discriminant analysis with each image as a class. The most telling direction comes first.
    """
    means = views.mean(0)
    scatter = sum((draw - means).T @ (draw - means) for draw in views).double()  # type: ignore[union-attr]
    scatter.diagonal().add_(_SHRINKAGE * scatter.diagonal().mean() + _TINY)
    root = torch.linalg.cholesky(scatter).to(views.dtype)
    whitened = torch.linalg.solve_triangular(root.T, means - means.mean(0), upper=True, left=False)
    left, lengths, _ = torch.svd_lowrank(whitened, min(width + _SPARE_DIRECTIONS, *whitened.shape), niter=4)
    return (left * lengths)[:, :width]


def diffusion_map(points: Tensor, neighbours: int, steps: int, noise: Tensor) -> Tensor:
    """Unit vectors [n, width] that are alike where random walks from two of the points [n, d] end in the same places.

    The walks take `steps` along the graph of nearest neighbours by cosine, and stay put half of the time. Their
    distributions are projected onto `noise` [n, width], which needs no eigenvectors (Coifman and Lafon, 2006).
    """
    graph = _neighbour_graph(F.normalize(points), neighbours)
    roots = (graph @ torch.ones(len(points), 1, dtype=torch.float64)).sqrt()  # of the degrees, [n, 1]
    # Every walk tends to this one distribution, which says nothing about where it began.
    stationary = roots / roots.norm()
    walked = noise.cpu().double()
    walked = walked - stationary * (stationary.T @ walked)
    for _ in range(steps):
        walked = (walked + graph @ (walked / roots) / roots) / 2
    return F.normalize(walked, eps=_TINY).to(points)


def _neighbour_graph(unit: Tensor, neighbours: int) -> Tensor:
    """A symmetric sparse matrix [n, n], on the host, where its products are the same at every call.

    A weight falls with the cosine, to 0 for the first point that is left out, so that a tie changes nothing.
    """
    count = min(neighbours + 2, len(unit))
    nearest = [cosines.topk(count) for _, cosines in tiles(unit, unit)]
    cosines = torch.cat([best.values for best in nearest]).cpu().double()  # [n, count]
    columns = torch.cat([best.indices for best in nearest]).cpu()
    margins = cosines - cosines[:, -1:]
    weights = (margins + _TINY) / (margins.sum(1, keepdim=True) + count * _TINY)
    rows = torch.arange(len(unit)).repeat_interleave(count)
    edges = torch.stack([rows, columns.flatten()])
    both_ways = torch.cat([edges, edges.flip(0)], 1)
    shape = (len(unit), len(unit))
    return torch.sparse_coo_tensor(both_ways, weights.flatten().repeat(2), shape, check_invariants=False).coalesce()


def align(x: Tensor, reference: Tensor) -> Tensor:
    """x [n, d'], centred and turned so that it agrees best with the centred `reference` [n, d] (Procrustes).

    Where d is at least d', the angles between its rows stay as they are.
    """
    x = x - x.mean(0)
    left, _, right = torch.linalg.svd((x.T @ (reference - reference.mean(0))).double(), full_matrices=False)
    return x @ (left @ right).to(x.dtype)

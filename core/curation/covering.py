"""A few items that together resemble as much of the data as they can, and so are the ones to label.

This is MaxHerding (Bae, Noh and Sutherland, 2024). An item is covered by its similarity to the nearest chosen one,
and each choice is the one that adds most to the total. Shapes: N items, S of them in a sample, D dimensions.
"""

import faiss
import numpy as np
import torch
import torch.nn.functional as F

from untaught.data_pipeline.index.index import sample_positions

_MOST_CANDIDATES = 4096


def covering_order(points: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of these points [N, D] with the `count` chosen ones first, and which of those each row is nearest to."""
    directions = _half_whitened(torch.from_numpy(points))
    candidates = sample_positions(len(points), _MOST_CANDIDATES, seed)  # [S]
    squared = torch.cdist(directions[candidates], directions[candidates]).square()  # [S, S]
    similarities = (-squared / squared.median().clamp(min=1e-12)).exp()

    coverage = torch.zeros(len(candidates))
    picks: list[int] = []
    for _ in range(min(count, len(candidates))):
        gains = (similarities - coverage).clamp_(min=0).sum(1)  # [S]
        gains[picks] = -1
        picks.append(int(gains.argmax()))
        coverage = coverage.maximum(similarities[picks[-1]])

    chosen = candidates[picks].numpy()
    _, nearest = faiss.knn(directions.numpy(), directions[chosen].numpy(), 1)
    return np.concatenate([chosen, np.delete(np.arange(len(points)), chosen)]), nearest[:, 0]


def _half_whitened(points: torch.Tensor) -> torch.Tensor:
    """Unit vectors in which the strongest axes count for less, since weaker ones tell classes apart too."""
    deviations, mean = torch.std_mean(points, 0, correction=0)
    scaled = (points - mean).div_(deviations.sqrt().clamp(min=1e-6))
    return F.normalize(scaled, out=scaled)

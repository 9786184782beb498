"""kNN scores within one labelled set, as `--val` uses them.

Each image is predicted from the images of the other groups, or without groups from all the other images.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.core.contract.monitor import Observation
from untaught.core.evaluation.intervals import Estimate
from untaught.core.evaluation.knn import neighbour_weights, rank_by_votes
from untaught.core.evaluation.scores import score_folds
from untaught.core.kernels.matmul import inner_products

# The vote is that of `evaluate knn`.
_NEIGHBOURS = 20
_TEMPERATURE = 0.07
_QUERIES_AT_ONCE = 512
_SCORES = ("top1", "mae", "r2", "spearman")


@dataclass(frozen=True)
class ValScores:
    """One encoder's scores on `--val`."""

    estimates: dict[str, Estimate]
    vote_share: float | None  # For classes: the mean share of the votes that go to the true class, in per cent.

    @property
    def name(self) -> str:
        """Of the score by which encoders are compared."""
        return "top1" if "top1" in self.estimates else "mae"

    @property
    def main(self) -> Estimate:
        """That score."""
        return self.estimates[self.name]

    @property
    def merit(self) -> tuple[float, float]:
        """Larger for a better encoder. See `merit_of`."""
        return merit_of(self.name, self.main.value, self.vote_share)


def merit_of(name: str, score: float, vote_share: float | None) -> tuple[float, float]:
    """A key that sorts encoders from worst to best. A few labels give many equal accuracies, which the votes decide."""
    return -score if name == "mae" else score, vote_share or 0.0


def score_val(seen: Observation, among: Tensor | slice = slice(None)) -> ValScores | None:
    """The scores of `seen.val`, or of its images in the mask `among`. None where they would mean nothing."""
    if seen.val is None:
        return None
    features, targets = (x[among] for x in seen.val)
    groups = torch.arange(len(targets)) if seen.val_groups is None else seen.val_groups[among]
    if len(groups.unique()) < 2 or len(targets.unique()) < 2 or not features.isfinite().all():
        return None
    weights, neighbours = _neighbours_in_other_groups(features, groups)
    if targets.is_floating_point():
        classes = 0
        predicted = _weighted_mean(targets[neighbours], weights)
        vote_share = None
    else:
        classes = int(targets.max()) + 1
        predicted = rank_by_votes(weights, targets[neighbours], classes)
        vote_share = 100 * float(_weighted_mean(targets[neighbours] == targets[:, None], weights).mean())
    estimates = score_folds(predicted.numpy(), targets.numpy(), groups.numpy(), classes).estimates
    return ValScores({name: estimate for name, estimate in estimates.items() if name in _SCORES}, vote_share)


def _weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (weights * values).sum(1) / weights.sum(1)


def _neighbours_in_other_groups(features: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and positions [n, k] of each image's nearest neighbours. One of its own group has no weight."""
    unit = F.normalize(features)
    nearest = []
    for queries, own_groups in zip(unit.split(_QUERIES_AT_ONCE), groups.split(_QUERIES_AT_ONCE), strict=True):
        cosines = inner_products(queries, unit).masked_fill_(own_groups[:, None] == groups, -math.inf)
        nearest.append(cosines.topk(min(_NEIGHBOURS, len(unit))))
    weights = neighbour_weights(torch.cat([best.values for best in nearest]), _TEMPERATURE)
    return weights, torch.cat([best.indices for best in nearest])

"""Quick predictors on frozen features, for scoring many splits: nearest neighbours, and linear heads.

n is the number of examples, and d the width of their features.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.core.evaluation.knn import neighbour_weights, rank_by_votes
from untaught.core.evaluation.neighbours import top_similar
from untaught.core.evaluation.splits import Split, holds_classes

RIDGE_PENALTIES = np.logspace(-2, 6, 17)
_MOST_VALUES_TO_REFIT = 2**21  # of training features; beyond this, a linear head for each block would take minutes
_NEVER_PREDICTED = -1e4  # the logit of a class that had no training example


class Predictor(Protocol):
    """Learns from one side of a split, and predicts the other."""

    def predict(self, features: Tensor, targets: np.ndarray, split: Split, blocks: np.ndarray) -> Iterator[np.ndarray]:
        """The predictions for `split.test`, and then those when each block in turn is left out of training.

        `features` is [n, d], and `targets` and `blocks` are [n]. For integer targets, a prediction is the five
        likeliest classes [test, 5], with -1 for none. For float targets it is a value [test].
        A predictor for which the refits cost too much stops after the first predictions.
        """


@dataclass(frozen=True)
class NearestNeighbours:
    """The weighted vote of `knn_accuracy`. For values, it is their mean under the same weights."""

    k: int = 20
    temperature: float = 0.07
    device: torch.device | None = None

    def predict(self, features: Tensor, targets: np.ndarray, split: Split, blocks: np.ndarray) -> Iterator[np.ndarray]:
        """See `Predictor`. One search serves all the refits."""
        cosines, neighbours = self._candidates(features, split, blocks)
        weights = neighbour_weights(cosines, self.temperature)
        their_targets = torch.from_numpy(targets[neighbours])
        their_blocks = torch.from_numpy(blocks[neighbours])
        for left_out in range(-1, blocks.max() + 1):
            remains = their_blocks != left_out
            votes = weights * (remains & (remains.cumsum(1) <= self.k))
            if holds_classes(targets):
                yield rank_by_votes(votes, their_targets, int(targets.max()) + 1).numpy()
            else:
                yield ((votes * their_targets).sum(1) / votes.sum(1)).numpy()

    def _candidates(self, features: Tensor, split: Split, blocks: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """The cosines and positions [test, 2k] of neighbours that include the nearest k without any one block."""
        queries = F.normalize(features[split.test])
        cosines, positions = [], []
        for block in np.unique(blocks[split.train]):
            members = torch.from_numpy(split.train[blocks[split.train] == block])
            best, nearest = top_similar(queries, F.normalize(features[members]), self.k, device=self.device)
            cosines.append(best.cpu())
            positions.append(members[nearest.cpu()])
        joined = torch.cat(cosines, 1)
        best, order = joined.topk(min(2 * self.k, joined.shape[1]))
        return best, torch.cat(positions, 1).gather(1, order).numpy()


def feature_scale(features: np.ndarray) -> np.ndarray:
    """What each feature [n, d] is divided by: the root of the mean of its own variance and the average one.

    After a ReLU, some features are almost always 0 in a few labelled images. Their own deviation would magnify them,
    and a new image in which one is active would get a wrong answer with great confidence.
    """
    variance = features.var(0, dtype=np.float64)
    return np.sqrt((variance + variance.mean()) / 2) if variance.any() else np.ones(len(variance))


class LinearHead:
    """Logistic regression for classes, or ridge regression for values, on standardised features.

    Ridge chooses its penalty by leave-one-out error. `weight` [outputs, d] and `bias` [outputs] apply to the features
    as they are. They give a logit for each of `classes`, or one value if `classes` is 0.
    """

    def __init__(self, features: np.ndarray, targets: np.ndarray, classes: int, like: "LinearHead | None" = None):
        """`like` is a head for nearly the same examples, whose solution or penalty this one starts from."""
        mean = features.mean(0, dtype=np.float64)
        scale = feature_scale(features)
        standardised = (features - mean) / scale
        if classes:
            weight, bias = self._fit_classes(standardised, targets, classes, like)
        else:
            from sklearn.linear_model import Ridge, RidgeCV  # The import takes a second, which kNN is spared.

            self._model = Ridge(like._penalty) if like else RidgeCV(RIDGE_PENALTIES)
            self._model.fit(standardised, targets)
            self._penalty: float = like._penalty if like else self._model.alpha_
            weight, bias = self._model.coef_[None], np.array([self._model.intercept_])
        self.weight: np.ndarray = weight / scale
        self.bias: np.ndarray = bias - self.weight @ mean

    def _fit_classes(
        self, features: np.ndarray, labels: np.ndarray, classes: int, like: "LinearHead | None"
    ) -> tuple[np.ndarray, np.ndarray]:
        self._seen: np.ndarray = np.unique(labels)
        weight = np.zeros((classes, features.shape[1]))
        bias = np.full(classes, _NEVER_PREDICTED)
        bias[self._seen] = 0
        from sklearn.linear_model import LogisticRegression

        self._model = LogisticRegression(max_iter=1000, warm_start=True)
        if len(self._seen) == 1:
            return weight, bias
        if like and np.array_equal(like._seen, self._seen):
            self._model = copy.deepcopy(like._model)
        self._model.fit(features, labels)
        # For two classes, scikit-learn has only the second one's logit.
        learned = self._seen[-len(self._model.coef_) :]
        weight[learned] = self._model.coef_
        bias[learned] = self._model.intercept_
        return weight, bias

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """[n, d] to [n, outputs]."""
        return features @ self.weight.T + self.bias


class Linear:
    """A `LinearHead` for each split."""

    def predict(self, features: Tensor, targets: np.ndarray, split: Split, blocks: np.ndarray) -> Iterator[np.ndarray]:
        """See `Predictor`."""
        values = features.numpy()
        queries = values[split.test].astype(np.float64)
        classes = int(targets.max()) + 1 if holds_classes(targets) else 0

        def predictions(head: LinearHead) -> np.ndarray:
            return top_classes(head(queries)) if classes else head(queries)[:, 0]

        whole = LinearHead(values[split.train], targets[split.train], classes)
        yield predictions(whole)
        if len(split.train) * values.shape[1] > _MOST_VALUES_TO_REFIT:
            return
        for left_out in range(blocks.max() + 1):
            kept = split.train[blocks[split.train] != left_out]
            changes = 0 < len(kept) < len(split.train)
            yield predictions(LinearHead(values[kept], targets[kept], classes, like=whole) if changes else whole)


def top_classes(logits: np.ndarray) -> np.ndarray:
    """The five likeliest classes [n, 5] of logits [n, classes], best first."""
    return torch.from_numpy(logits).topk(min(5, logits.shape[1])).indices.numpy()

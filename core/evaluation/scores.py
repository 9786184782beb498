"""Scores of predicted classes or values, each with its interval, on a test set or over many splits.

n is the number of examples, and m the number of predictions: an example is predicted once in each split that tests it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from untaught.core.evaluation.intervals import MOST_BLOCKS, Estimate, Kind, assign_blocks
from untaught.core.evaluation.predictors import Predictor
from untaught.core.evaluation.splits import Split, holds_classes

KINDS: dict[str, Kind] = {
    "top1": "percentage",
    "top5": "percentage",
    "balanced_accuracy": "percentage",
    "mae": "error",
    "r2": "r2",
    "spearman": "correlation",
}
_BLOCKS_TO_REFIT = 20
_MOST_CLASSES_IN_A_MATRIX = 200


@dataclass(frozen=True)
class Scores:
    """One encoder's scores. Scores of the same examples and splits can be subtracted, name by name."""

    estimates: dict[str, Estimate]
    recalls: dict[int, Estimate] = field(default_factory=dict)  # of each class that has test examples
    precisions: dict[int, float] = field(default_factory=dict)  # of each class that was predicted
    confusion: np.ndarray | None = None  # [true class, predicted class], in numbers of predictions

    def as_json(self, classes: Sequence[str] = ()) -> dict[str, Any]:
        """Each score as `NAME` and `NAME_interval`, and for classes `per_class` and `confusion`."""
        result = estimates_as_json(self.estimates)
        if self.recalls:
            result["per_class"] = [
                {"class": classes[number], "images": recall.examples}
                | estimates_as_json({"recall": recall})
                | {"precision": self.precisions.get(number)}
                for number, recall in self.recalls.items()
            ]
        if self.confusion is not None:
            result["confusion"] = {"classes": list(classes), "counts": self.confusion.tolist()}
        return result


def estimates_as_json(estimates: dict[str, Estimate]) -> dict[str, Any]:
    """Each estimate as `NAME` and `NAME_interval`. What is not defined is None."""
    result: dict[str, Any] = {}
    for name, estimate in estimates.items():
        interval = estimate.interval
        result[name] = estimate.value if np.isfinite(estimate.value) else None
        result[f"{name}_interval"] = interval and list(interval)
    return result


def score_test_set(predicted: np.ndarray, targets: np.ndarray, groups: np.ndarray | None, classes: int = 0) -> Scores:
    """Scores one trained predictor. `predicted` is ranked classes [n, up to 5], or values [n] if `classes` is 0."""
    return _score(np.arange(len(targets)), predicted, None, targets, groups, classes, MOST_BLOCKS, False)


def score_folds(predicted: np.ndarray, targets: np.ndarray, groups: np.ndarray | None, classes: int = 0) -> Scores:
    """Like `score_test_set`, for predictions that each came from the fold which held that example out."""
    return _score(np.arange(len(targets)), predicted, None, targets, groups, classes, MOST_BLOCKS, True)


def cross_validate(
    predictor: Predictor, features: Tensor, targets: np.ndarray, groups: np.ndarray | None, splits: Sequence[Split]
) -> Scores:
    """Scores a predictor over all the splits together. `features` is [n, d], and `targets` and `groups` are [n]."""
    blocks = assign_blocks(_or_independent(groups, targets), _BLOCKS_TO_REFIT)
    predicted, refitted = [], []
    for split in splits:
        predictions = predictor.predict(features, targets, split, blocks)
        predicted.append(next(predictions))
        refitted.append([_outcomes(refit, targets[split.test]) for refit in predictions])
    tested = np.concatenate([split.test for split in splits])
    outcomes = np.concatenate(refitted, axis=1) if all(refitted) else None  # [blocks, m]
    classes = int(targets.max()) + 1 if holds_classes(targets) else 0
    return _score(tested, np.concatenate(predicted), outcomes, targets, groups, classes, _BLOCKS_TO_REFIT, True)


def _or_independent(groups: np.ndarray | None, targets: np.ndarray) -> np.ndarray:
    return np.arange(len(targets)) if groups is None else groups


def _outcomes(predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """What scores need of each prediction: a value as it is, or the true class's place from 0 to 4, and else 5."""
    if not holds_classes(truth):
        return predicted
    hits = predicted == truth[:, None]
    return np.where(hits.any(1), hits.argmax(1), 5).astype(np.int8)


def _score(
    tested: np.ndarray,
    predicted: np.ndarray,
    refitted: np.ndarray | None,
    targets: np.ndarray,
    groups: np.ndarray | None,
    classes: int,
    most_blocks: int,
    cross_validated: bool,
) -> Scores:
    """`tested` [m] is each prediction's example, and `refitted` [blocks, m] has the outcomes without each block."""
    groups = _or_independent(groups, targets)
    all_blocks = assign_blocks(groups, most_blocks)
    blocks = all_blocks[tested]
    truth = targets[tested]
    outcomes = _outcomes(predicted, truth)

    def measure(outcomes: np.ndarray, left_out: int) -> dict[Any, float]:
        kept = blocks != left_out
        if classes:
            return _class_scores(outcomes[kept], truth[kept], classes)
        return _value_scores(outcomes[kept], truth[kept])

    values = measure(outcomes, -1)
    without_testing = [measure(outcomes, block) for block in range(all_blocks.max() + 1)]
    without_training = None if refitted is None else [measure(own, block) for block, own in enumerate(refitted)]

    def estimate(name: Any, examples: np.ndarray) -> Estimate:
        return Estimate(
            values[name],
            KINDS.get(name, "percentage"),
            replicates=np.array([scores[name] for scores in without_testing]),
            examples=len(examples),
            groups=len(np.unique(groups[examples])),
            cross_validated=cross_validated,
            refitted=None if without_training is None else np.array([scores[name] for scores in without_training]),
        )

    examples = np.unique(tested)
    estimates = {name: estimate(name, examples) for name in values if name in KINDS}
    if not classes:
        return Scores(estimates)
    recalls = {int(label): estimate(label, examples[targets[examples] == label]) for label in np.unique(truth)}
    return Scores(estimates, recalls, *_precisions_and_confusion(predicted[:, 0], truth, classes))


def _class_scores(places: np.ndarray, truth: np.ndarray, classes: int) -> dict[Any, float]:
    """The overall scores by name, and each class's recall by its number. All are percentages."""
    counts = np.bincount(truth, minlength=classes)
    correct = np.bincount(truth[places == 0], minlength=classes)
    recalls = _percentage(correct, counts)
    scores: dict[Any, float] = dict(enumerate(recalls.tolist()))
    scores["top1"] = float(_percentage(correct.sum(), len(truth)))
    scores["top5"] = float(_percentage((places < 5).sum(), len(truth)))
    scores["balanced_accuracy"] = float(recalls[counts > 0].mean()) if len(truth) else np.nan
    return scores


def _percentage(part: Any, whole: Any) -> np.ndarray:
    """NaN where the whole is 0."""
    return 100 * part / np.where(whole > 0, whole, np.nan)


def _value_scores(predicted: np.ndarray, truth: np.ndarray) -> dict[Any, float]:
    from scipy.stats import rankdata  # The import takes half a second, which classification is spared.

    if len(truth) == 0:
        return dict.fromkeys(("mae", "r2", "spearman"), np.nan)
    errors = predicted - truth
    truth_varies = np.ptp(truth) > 0
    both_vary = truth_varies and np.ptp(predicted) > 0
    return {
        "mae": float(np.abs(errors).mean()),
        "r2": float(1 - np.square(errors).mean() / truth.var()) if truth_varies else np.nan,
        "spearman": float(np.corrcoef(rankdata(predicted), rankdata(truth))[0, 1]) if both_vary else np.nan,
    }


def _precisions_and_confusion(
    predicted: np.ndarray, truth: np.ndarray, classes: int
) -> tuple[dict[int, float], np.ndarray | None]:
    claimed = np.bincount(predicted, minlength=classes)
    correct = np.bincount(truth[predicted == truth], minlength=classes)
    precisions = {int(label): float(100 * correct[label] / claimed[label]) for label in np.flatnonzero(claimed)}
    if classes > _MOST_CLASSES_IN_A_MATRIX:
        return precisions, None
    return precisions, np.bincount(truth * classes + predicted, minlength=classes**2).reshape(classes, classes)

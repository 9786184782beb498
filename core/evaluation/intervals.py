"""95% confidence intervals by the delete-a-group jackknife.

Images of one patient, slide or scene are alike, so they count for less than as many independent images. The
jackknife measures that: it computes a score again without each group in turn, and sees how far the score moves.
Many groups are merged into a few blocks first, which keeps the cost bounded.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import stdtrit

# What a score is, which decides its range and the scale on which its interval is symmetric.
Kind = Literal["percentage", "error", "r2", "correlation", "difference"]
Verdict = Literal["better", "worse", "can't tell"]
MOST_BLOCKS = 200


def assign_blocks(groups: np.ndarray, most: int = MOST_BLOCKS) -> np.ndarray:
    """Each example's block, from 0 up. A block is a group, or several random groups if there are more than `most`."""
    names, numbers = np.unique(groups, return_inverse=True)
    return np.random.default_rng(0).permutation(len(names))[numbers] % most


def jackknife_variance(replicates: np.ndarray) -> float:
    """The variance of a score, from its values without each block. Those that are not defined are left out."""
    defined = replicates[np.isfinite(replicates)]
    return float((len(defined) - 1) * defined.var()) if len(defined) > 1 else math.inf


@dataclass(frozen=True)
class Estimate:
    """A score, with what is needed for its interval and for a paired comparison with another encoder's score."""

    value: float
    kind: Kind
    replicates: np.ndarray  # [blocks]: the score without each block's test examples
    examples: int  # that the score rests on
    groups: int  # among those examples
    cross_validated: bool = False  # whether the same examples also trained the predictors
    refitted: np.ndarray | None = None  # [blocks]: the score when the block is left out of training too
    best_of: int = 1  # Among so many encoders, this one was chosen by this very score.

    @property
    def variance(self) -> float:
        """Of the score, over data sets like this one."""
        of_testing = jackknife_variance(self.replicates)
        if not self.cross_validated:
            return of_testing
        # In cross-validation two groups each help to predict the other, so their errors are correlated. That can
        # double the variance which testing alone shows (Bates, Hastie and Tibshirani, 2023).
        if self.refitted is None:
            return 2 * of_testing
        # Testing alone counts half of that effect, and refitting counts it twice (Efron and Stein, 1981). Both count
        # once how hard each group is. So a third of the refitted variance makes both right, and a little more
        # allows for groups that are better or worse to learn from.
        return 0.6 * of_testing + 0.4 * jackknife_variance(self.refitted)

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval, or None if the score rests on a single group or is not defined."""
        variance = self.variance
        if self.groups < 2 or not math.isfinite(variance + self.value):
            return None
        # By Bonferroni's bound the interval holds for all the encoders at once, and so for whichever was chosen.
        # Student's t, without the half second that importing scipy.stats takes.
        quantile = float(stdtrit(min(self.groups, len(self.replicates)) - 1, 1 - 0.025 / self.best_of))
        if self.kind == "percentage":
            return self._wilson_interval(variance, quantile)
        return _INTERVALS[self.kind](self.value, quantile * math.sqrt(variance))

    def _wilson_interval(self, variance: float, quantile: float) -> tuple[float, float]:
        """Wilson's interval, for the number of independent examples that would give this variance."""
        share = self.value / 100
        if 0 < share < 1:
            count = min(self.examples, self.value * (100 - self.value) / variance) if variance else self.examples
        else:
            # No variation is seen, so assume the worst: that each group is one example.
            count = self.groups
        pull = quantile**2 / count
        centre = (share + pull / 2) / (1 + pull)
        half_width = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
        return 100 * max(centre - half_width, 0), 100 * min(centre + half_width, 1)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The paired difference of two scores on the same examples, splits and blocks."""
        refitted = None if self.refitted is None or other.refitted is None else self.refitted - other.refitted
        replicates = self.replicates - other.replicates
        return replace(
            self, value=self.value - other.value, kind="difference", replicates=replicates, refitted=refitted
        )

    def verdict(self, other: "Estimate") -> Verdict:
        """How this score compares with another. It can tell only if the interval of their difference excludes 0."""
        interval = (self - other).interval
        if interval is None or interval[0] <= 0 <= interval[1]:
            return "can't tell"
        is_higher = interval[0] > 0
        higher_is_better = self.kind != "error"
        return "better" if is_higher == higher_is_better else "worse"


def _on_log_scale(value: float, half_width: float) -> tuple[float, float]:
    if value <= 0:
        return 0.0, half_width
    factor = math.exp(min(half_width / value, 20))
    return value / factor, value * factor


def _of_r2(value: float, half_width: float) -> tuple[float, float]:
    least_unexplained, most_unexplained = _on_log_scale(1 - value, half_width)
    return 1 - most_unexplained, 1 - least_unexplained


def _on_fisher_scale(value: float, half_width: float) -> tuple[float, float]:
    if abs(value) >= 1:
        return value, value
    reach = half_width / (1 - value**2)
    return math.tanh(math.atanh(value) - reach), math.tanh(math.atanh(value) + reach)


_INTERVALS: dict[Kind, Callable[[float, float], tuple[float, float]]] = {
    "error": _on_log_scale,
    "r2": _of_r2,
    "correlation": _on_fisher_scale,
    "difference": lambda value, half_width: (value - half_width, value + half_width),
}


def jackknife(
    score: Callable[[np.ndarray], Mapping[str, float]], groups: np.ndarray, most_blocks: int = MOST_BLOCKS
) -> dict[str, Estimate]:
    """Estimates of any percentages on a test set. `score` is given a mask [examples] of the examples to count.

    `groups` is each example's group. Give `np.arange(examples)` if the examples are independent.
    """
    blocks = assign_blocks(groups, most_blocks)
    values = score(np.ones(len(groups), dtype=bool))
    left_out = [score(blocks != block) for block in range(blocks.max() + 1)] if blocks.max() else []
    group_count = len(np.unique(groups))
    return {
        name: Estimate(value, "percentage", np.array([scores[name] for scores in left_out]), len(groups), group_count)
        for name, value in values.items()
    }


def format_score(value: float, interval: tuple[float, float] | list[float] | None, signed: bool = False) -> str:
    """A score and its interval, such as `71 (64 to 78)`, with only the digits that are known."""
    sign = "+" if signed else ""
    if interval is None:
        return f"{value:{sign}.3g}"
    low, high = interval
    half_width = (high - low) / 2
    # The last digit is worth between a twentieth and a half of the half-width.
    digits = -math.floor(math.log10(half_width / 2)) if half_width > 0 else 1
    if max(abs(low), abs(high)) <= 100:
        digits = max(digits, 0)  # A percentage that is rounded to tens would only look wrong.
    if value and not signed:
        digits = max(digits, -math.floor(math.log10(abs(value))))  # An error that is rounded to 0 would look perfect.
    while signed and any(end != 0 and round(end, digits) == 0 for end in interval):
        digits += 1  # The verdict depends on which side of 0 an end lies.
    value_text, low_text, high_text = (f"{round(x, digits) + 0.0:{sign}.{max(digits, 0)}f}" for x in (value, low, high))
    return f"{value_text} ({low_text} to {high_text})"

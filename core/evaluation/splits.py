"""Ways to split one labelled set into training and test examples, many times over."""

from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    """The positions of the training examples and of the test examples."""

    train: np.ndarray
    test: np.ndarray


def holds_classes(targets: np.ndarray) -> bool:
    """Whether these are class numbers, and not values to regress."""
    return bool(np.issubdtype(targets.dtype, np.integer))


def folds(targets: np.ndarray, groups: np.ndarray | None, count: int, seed: int) -> list[Split]:
    """Cross-validation: each example is tested once, and no group is on both sides of a split.

    Integer targets are classes, and each fold gets its share of each class. Float targets are values.
    """
    # The import takes a second, which a given test set is spared.
    from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

    if holds_classes(targets):
        kind = StratifiedKFold if groups is None else StratifiedGroupKFold
    else:
        kind = KFold if groups is None else GroupKFold
    splitter = kind(count, shuffle=True, random_state=seed)
    splits = [Split(train, test) for train, test in splitter.split(targets, targets, groups)]
    # Balancing the classes over a few uneven groups can leave a fold empty.
    return [split for split in splits if len(split.train) and len(split.test)]


def few_shot_draws(
    labels: np.ndarray, groups: np.ndarray | None, shots: int, draws: int, fold_count: int, seed: int
) -> list[Split]:
    """Splits that each train on `shots` random examples of every class, or on all of a class that has fewer.

    Without groups, all other examples are the test set. With groups, the shots of a draw usually touch every group.
    So each draw tests on one fold of the groups, and takes its shots from the others. The folds take turns.
    """
    generator = np.random.default_rng(seed)
    if groups is None:
        everything = np.arange(len(labels))
        chosen = [_draw_shots(everything, labels, shots, generator) for _ in range(draws)]
        return [Split(train, np.delete(everything, train)) for train in chosen]

    splits: list[Split] = []
    while len(splits) < draws:
        # Whole rounds of folds, so that every example is tested equally often.
        for candidates, test in folds(labels, groups, fold_count, seed + len(splits)):
            splits.append(Split(_draw_shots(candidates, labels, shots, generator), test))
    return splits


def _draw_shots(candidates: np.ndarray, labels: np.ndarray, shots: int, generator: np.random.Generator) -> np.ndarray:
    shuffled = generator.permutation(candidates)
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sorted_labels = labels[by_class]
    place_in_class = np.arange(len(by_class)) - np.searchsorted(sorted_labels, sorted_labels)
    return np.sort(by_class[place_in_class < shots])

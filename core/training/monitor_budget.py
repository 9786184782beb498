"""How much the monitors may embed, so that watching costs a small share of the run.

Costs are counted in images that pass forward through the encoder. They never depend on a clock or on the layout,
since what is scored decides which encoder the run keeps.
"""

import math

from untaught.core.base.clock import Clock
from untaught.core.engine.loop import Loop
from untaught.core.training.candidates import BLEND_SHARES
from untaught.core.training.time_estimate import looks
from untaught.core.training.validation import ValLabels

LOOK_EVERY = 50  # steps

_PASSES_PER_TRAINED_IMAGE = 3  # A backward pass costs about two forward passes.
# These are shares of what training costs.
_COST_OF_SCORES_BETWEEN = 0.01
_COST_OF_CHOOSING = 0.05

# However short the run is, so many images of --val are scored.
_FEWEST_SCORED = 500
_FEWEST_SCORED_PER_CLASS = 10

_SMALLEST_SAMPLE = 32
_LARGEST_SAMPLE = 256


def scored_images(loop: Loop, labels: ValLabels, available: int, total_steps: int) -> int:
    """How many of the `available` images of --val a run of this length scores.

    Only a run that tries blends, which multiply the cost, takes fewer than all.
    """
    if not labels.trained_start:
        return available
    training = total_steps * _step_cost(loop)
    affordable = round(_COST_OF_CHOOSING * training / _passes_at_the_ends(labels))
    classes = 0 if isinstance(labels.targets[0], float) else len(set(labels.targets))
    return min(available, max(affordable, _FEWEST_SCORED, _FEWEST_SCORED_PER_CLASS * classes))


def val_images_embedded(loop: Loop, labels: ValLabels, available: int, val_every: int | None, start: Clock) -> int:
    """How many images a run embeds for --val in all, from `start` to that clock's total. `--time` plans by it."""
    scored = scored_images(loop, labels, available, start.total)
    interval = val_every or val_interval(loop, scored)
    passes_between = looks(start, interval) - 1
    return scored * (_passes_at_the_ends(labels) + passes_between)


def look_interval(loop: Loop) -> int:
    """The steps between two looks for a collapse. The cheaper a method's steps, the more of them."""
    return LOOK_EVERY * max(round(1 / loop.method.relative_cost), 1)


def val_interval(loop: Loop, val_images: int) -> int:
    """The steps between two scores of --val, as a multiple of `look_interval`."""
    steps = val_images / (_COST_OF_SCORES_BETWEEN * _step_cost(loop))
    return look_interval(loop) * max(round(steps / look_interval(loop)), 1)


def sample_size(loop: Loop) -> int:
    """How many training images are embedded in each look for a collapse."""
    return min(max(round(_whole_images_per_step(loop)), _SMALLEST_SAMPLE), _LARGEST_SAMPLE)


def _passes_at_the_ends(labels: ValLabels) -> int:
    """Over --val: for the start, the last step and each blend."""
    return 2 + (len(BLEND_SHARES) if labels.trained_start else 0)


def _step_cost(loop: Loop) -> float:
    return _PASSES_PER_TRAINED_IMAGE * _whole_images_per_step(loop)


def _whole_images_per_step(loop: Loop) -> float:
    """A step's images, counted by the share of the encoder that trains. The frozen rest may come from a cache."""
    shape = loop.engine.sharding.shape
    trained = sum(math.prod(shape(parameter)) for parameter in loop.engine.optimizer.table.parameters)
    encoder = sum(math.prod(shape(parameter)) for parameter in loop.method.encoder().parameters())
    images = loop.clock.batch_size * loop.items_per_example
    return loop.method.relative_cost * images * trained / max(trained, encoder)

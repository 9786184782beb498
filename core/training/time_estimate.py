"""The arithmetic of `--time`: how long a run of any length takes, and the longest that fits. It measures nothing.

A run is described by its `start`: the clock at the step that it begins with, whose `total` is the length in question.
"""

import bisect
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from untaught.core.base.clock import Clock

# `Method.prepare` needs the whole cache, so its seconds for each image are assumed. They are what adapt takes.
PREPARING_SECONDS = 4e-4

_RESOLUTION = 1000  # A long run is sampled at this many steps, and its length is chosen among as many.


class Pass(NamedTuple):
    """A kind of work between steps, such as a pass over `--val` or a save."""

    seconds: float  # for one
    times: Callable[[Clock], float]  # from a run's start to how often it happens; never less in a longer run


@dataclass(frozen=True)
class Costs:
    """What each kind of step and each kind of pass takes.

    Attributes:
        kind_of_step: From a step's clock to its kind. Steps of one kind cost the same.
        step_seconds: The seconds of one step, by kind.
        passes: The other work, by name.
    """

    kind_of_step: Callable[[Clock], Hashable]
    step_seconds: Mapping[Hashable, float]
    passes: Mapping[str, Pass]

    def seconds(self, start: Clock) -> float:
        """The time from `start` to the end of its run, which needs at least one step. It grows with the length."""
        mean_step = fmean(self.step_seconds[self.kind_of_step(clock)] for clock in sample_steps(start))
        in_passes = sum(work.seconds * work.times(start) for work in self.passes.values())
        return (start.total - start.index) * mean_step + in_passes

    def steps_within(self, seconds: float, start: Clock) -> int:
        """The most steps that a run can take after `start`, whatever total that has now. It is 0 if none fits."""
        most = int(seconds / min(self.step_seconds.values()))
        stride = max(most // _RESOLUTION, 1)
        candidates = range(1, most + 1, stride)
        fitting = bisect.bisect_right(candidates, seconds, key=lambda steps: self.seconds(lasting(start, steps)))
        return candidates[fitting - 1] if fitting else 0


def lasting(start: Clock, steps: int) -> Clock:
    """`start` in a run that ends after this many more steps."""
    return replace(start, total=start.index + steps)


def sample_steps(start: Clock) -> Iterator[Clock]:
    """The clock of every step from `start` on, or in a long run of evenly spaced ones."""
    steps = start.total - start.index
    samples = min(steps, _RESOLUTION)
    return (replace(start, index=start.index + sample * steps // samples) for sample in range(samples))


def looks(start: Clock, interval: int) -> int:
    """How often something happens that follows every `interval`-th step of the run, and its last."""
    return (start.total - 1) // interval - start.index // interval + 1

"""The measurements of `--time`: a few real steps and passes, on the run's own model and loader, which are then undone.

All workers take part, and all take the same branches.
"""

import math
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from untaught.core.assembly.config import RunConfig, seconds
from untaught.core.assembly.fast_schedule import Effort
from untaught.core.base.clock import Clock
from untaught.core.contract.method import Method
from untaught.core.contract.scan import Embed, Scan
from untaught.core.engine.checkpoint_state import own_pieces
from untaught.core.engine.fixed_steps import FixedSteps
from untaught.core.engine.frozen_cache import frozen_outputs
from untaught.core.engine.loop import Loop
from untaught.core.formats.run_folder import RunFolder
from untaught.core.training.monitor_budget import look_interval, val_images_embedded
from untaught.core.training.monitor_inputs import MonitorInputs
from untaught.core.training.rollback import rolled_back
from untaught.core.training.time_estimate import Costs, Pass, lasting, looks, sample_steps
from untaught.core.training.validation import ValLabels
from untaught.data_pipeline.base.randomness import derive
from untaught.data_pipeline.index.files import load_index
from untaught.data_pipeline.loading.job import Request
from untaught.data_pipeline.storage.remote import is_remote
from untaught.data_pipeline.views.view import View

_TIMED_SHARE = 0.015  # of the run's time goes into timing steps, unless a single step of each kind takes longer
_MOST_TIMED_SECONDS = 60
_MOST_TIMED_STEPS = 1000  # of one kind
_SETTLING_SHARE = 0.25  # of the timing is not counted, since it uses up the batches that were loaded during the warm-up
_LONG_RUN = 1_000_000  # steps. A run of this length has every kind of step, and many of each.
_SMALLEST_SAMPLE = 64  # items. A pass is first timed on as many as one step has, or else on this many.
_SAMPLE_GROWTH = 3
_ENOUGH_FOR_A_PASS = 0.5  # seconds

# A small write would only reach a cache, so the speed of saving is assumed: in bytes a second, for each worker.
_DISK_SPEED = 200e6
_REMOTE_SPEED = 40e6
_PREPARING_SECONDS = (
    4e-4  # for each image. `prepare` needs the whole cache, so this is assumed too: it is what adapt takes.
)


class StepKind(NamedTuple):
    """All that a step's cost depends on."""

    of_method: Hashable
    effort: Effort
    from_memory: bool  # whether its images have been decoded by an earlier step
    is_fixed: bool  # whether it reads cached outputs of fixed views


def measure_costs(loop: Loop, config: RunConfig, folder: RunFolder) -> Costs:
    """Times each kind of step and pass that the run has, and leaves `loop` as it was. It is a collective."""
    trial = _Trial(loop, config, folder)
    with _undone(loop):
        step_seconds = trial.time_steps()
        # The workers' timings differ, and all must agree on whether the run has a refresh.
        most_steps = loop.world.collect(math.ceil(trial.whole_seconds / min(step_seconds.values())))[0]
        passes = {**trial.time_monitors(), **trial.time_refresh(most_steps), **trial.estimate_save()}
        passes |= trial.time_frozen_work()
    return Costs(trial.kind_of_step, step_seconds, passes)


@contextmanager
def _undone(loop: Loop) -> Iterator[None]:
    """Within it the loop trains without refreshes, which are timed apart."""
    before = loop.clock, loop.seconds_waited
    loop.refreshes = False
    with rolled_back(loop.engine):
        yield
    loop.refreshes = True
    loop.clock, loop.seconds_waited = before


class _Trial:
    """Takes the measurements, and changes the loop's state as it does so."""

    def __init__(self, loop: Loop, config: RunConfig, folder: RunFolder) -> None:
        assert config.time
        self._loop = loop
        self._config = config
        self._folder = folder
        self._start = loop.clock
        self._now = loop.engine.passes.stopwatch.now  # It waits for the GPU.
        self.whole_seconds = seconds(config.time)
        self._timed_seconds = min(_TIMED_SHARE * self.whole_seconds, _MOST_TIMED_SECONDS)
        self._items_per_step = config.batch_size * loop.items_per_example
        self._sample_size = max(self._items_per_step, _SMALLEST_SAMPLE)
        self._pass_seconds = min(self._timed_seconds / 4, _ENOUGH_FOR_A_PASS)
        self._writing_speed = _REMOTE_SPEED if is_remote(folder.path) else _DISK_SPEED
        self._keeps_images = loop.loader.resident is not None

    def kind_of_step(self, clock: Clock) -> StepKind:
        """The kind of the step that `clock` stands before."""
        loop = self._loop
        # Each worker keeps its own images, so together they decode every image once for each worker.
        has_seen_all = clock.epoch - self._start.epoch >= loop.world.size
        from_memory = self._keeps_images and has_seen_all
        plan = loop.fixed_views(clock)
        is_fixed = plan is not None and clock.index < plan.steps
        return StepKind(loop.method.step_kind(clock), loop.engine.passes.effort(clock), from_memory, is_fixed)

    def time_steps(self) -> dict[Hashable, float]:
        """The seconds of one step of each kind."""
        first_of_kind: dict[StepKind, Clock] = {}
        fixes_at_any_length = self._loop.fixed_views(replace(self._start, index=0, total=1)) is not None
        for clock in sample_steps(replace(self._start, index=0, total=_LONG_RUN)):
            kind = self.kind_of_step(clock)._replace(from_memory=False)
            first_of_kind.setdefault(kind, clock)
            if kind.is_fixed and not fixes_at_any_length:
                first_of_kind.setdefault(kind._replace(is_fixed=False), clock)

        # Few runs get past their fixed views, so the later steps take no share of the timing from those.
        kinds = len({kind._replace(is_fixed=False) if fixes_at_any_length else kind for kind in first_of_kind})
        seconds_each = self._timed_seconds / kinds / (2 if self._keeps_images else 1)
        step_seconds: dict[Hashable, float] = {}
        for kind, clock in first_of_kind.items():
            if step_seconds and self._is_out_of_reach(clock, min(step_seconds.values())):
                step_seconds |= dict.fromkeys([kind, kind._replace(from_memory=True)], self.whole_seconds)
                continue
            with self._loop.trying(self._few_fixed_views(clock) if kind.is_fixed else None):
                step_seconds[kind] = self._time_steps_from(clock, seconds_each, clock.index + _MOST_TIMED_STEPS)
                if self._keeps_images:  # The same steps again find their images in memory.
                    again = self._time_steps_from(clock, seconds_each, last_step=self._loop.clock.index)
                    step_seconds[kind._replace(from_memory=True)] = again
        return step_seconds

    def _is_out_of_reach(self, clock: Clock, fixed_step_seconds: float) -> bool:
        """Whether this step follows those with fixed views, and they alone would use up the time on every worker."""
        plan = self._loop.fixed_views(clock)
        if plan is None or clock.index < plan.steps:
            return False
        fixed_phase = (plan.steps - self._start.index) * fixed_step_seconds
        (within_reach,) = self._loop.world.any(fixed_phase < self.whole_seconds)
        return not within_reach

    def _few_fixed_views(self, clock: Clock) -> FixedSteps:
        """One micro-batch's, with their outputs in memory."""
        loop = self._loop
        plan = loop.fixed_views(clock)
        assert plan is not None
        few = replace(plan, images=min(plan.images, self._config.examples_per_worker), draws=1, steps=clock.total)
        fixed = FixedSteps(loop.engine, few, folder=None)
        fixed.cache.fill(loop.loader)
        return fixed

    def time_frozen_work(self) -> dict[str, Pass]:
        """Computing and storing the outputs for one fixed view, which the workers share among them."""
        loop = self._loop
        if not loop.draw_bytes:
            return {}

        def compute(count: int) -> None:
            batches = loop.first_items[:count].split(self._config.examples_per_worker)
            for _ in frozen_outputs(loop.engine, loop.loader, (Request(items, derive(0, items)) for items in batches)):
                pass

        computing = self.time_per_item(compute, len(loop.first_items))
        writing = loop.draw_bytes / self._writing_speed

        def fixed_views(start: Clock) -> int:
            plan = loop.fixed_views(start)
            return plan.images * plan.draws if plan else 0

        def fixed_images(start: Clock) -> int:
            plan = loop.fixed_views(start)
            return plan.images if plan else 0

        passes = {"a fixed view": Pass((computing + writing) / loop.world.size, fixed_views)}
        if type(loop.method).prepare is not Method.prepare:
            passes["preparing an image"] = Pass(_PREPARING_SECONDS, fixed_images)
        return passes

    def _time_steps_from(self, clock: Clock, duration: float, last_step: int) -> float:
        """Trains for `duration` after a first step, but not past `last_step`. Returns the mean time of a step."""
        loop = self._loop
        loop.clock = clock
        with closing(loop.steps()) as steps:

            def train_for(share: float, until_step: float) -> int:
                """The number of steps that it took. The host runs ahead of a GPU here, as it does in the run."""
                first_step = loop.clock.index
                ends_at = time.perf_counter() + share * duration
                while True:
                    next(steps)
                    if any(loop.world.any(time.perf_counter() >= ends_at or loop.clock.index >= until_step)):
                        return loop.clock.index - first_step

            next(steps)  # It starts the loader, compiles, and allocates memory.
            began_at = self._now()
            taken = train_for(_SETTLING_SHARE, (clock.index + last_step) / 2)
            elapsed = self._now() - began_at
            (is_spent,) = loop.world.any(elapsed >= duration or loop.clock.index >= last_step)
            if not is_spent:
                began_at = self._now()
                taken = train_for(1 - elapsed / duration, last_step)
                elapsed = self._now() - began_at
        return elapsed / taken

    def time_monitors(self) -> dict[str, Pass]:
        """The monitors' looks at the model, and the passes over `--val`."""
        config = self._config
        inputs = MonitorInputs(self._loop, config)
        passes = {}
        if config.monitors != [] or config.val:
            passes["look"] = Pass(
                self._time(inputs.sample_features), partial(looks, interval=look_interval(self._loop))
            )
        if config.val:
            index = load_index(self._folder.val_index.open("rb"))
            per_image = self.time_per_item(lambda count: inputs.val_features(index, torch.arange(count)), len(index))
            labels = ValLabels.load(self._folder)
            images = partial(val_images_embedded, self._loop, labels, len(index), config.val_every)
            passes["an image of val"] = Pass(per_image, images)
        return passes

    def time_refresh(self, most_steps: int) -> dict[str, Pass]:
        """The method's `refresh`, if so many steps have one. It runs whole, but its scans read only a sample."""
        loop = self._loop
        method = loop.method
        if type(method).refresh_due is Method.refresh_due:
            return {}

        def refreshes(start: Clock) -> Iterator[Clock]:
            return filter(method.refresh_due, (replace(start, index=step) for step in range(start.index, start.total)))

        first_due = next(refreshes(lasting(self._start, most_steps)), None)
        if first_due is None:
            return {}
        skipped: list[float] = []
        new_scan = partial(_SampledScan, _trial=self, _skipped_seconds=skipped)
        spent = self._time(partial(loop.engine.refresh, first_due, loop.loader, new_scan))
        return {"refresh": Pass(spent + sum(skipped), lambda start: sum(1 for _ in refreshes(start)))}

    def estimate_save(self) -> dict[str, Pass]:
        """The last checkpoint and the encoder. Earlier ones are written while training goes on."""
        loop = self._loop
        checkpoint = sum(piece.values.nbytes for piece in own_pieces(loop.engine))
        shapes = [loop.engine.sharding.shape(parameter) for parameter in loop.method.encoder().parameters()]
        encoder = sum(math.prod(shape) for shape in shapes) * torch.float32.itemsize
        speed = self._writing_speed
        return {"save": Pass((checkpoint + 2 * encoder) / speed, _once)}  # The encoder is read back, and then written.

    def time_per_item(self, run_on: Callable[[int], object], items: int, keeps_images: bool = False) -> float:
        """Of a pass over `items`, from `run_on(count)`. The sample grows until starting the loader counts for little.

        With `keeps_images`, most such passes will find their images in memory.
        """
        count = min(self._sample_size, items)
        while True:
            spent = self._time(partial(run_on, count))
            if any(self._loop.world.any(spent >= self._pass_seconds or count == items)):
                break
            count = min(_SAMPLE_GROWTH * count, items)
        if keeps_images:
            spent = self._time(partial(run_on, count))
        return spent / count

    def _time(self, work: Callable[[], object]) -> float:
        began_at = self._now()
        work()
        return self._now() - began_at


def _once(start: Clock) -> int:
    return 1


@dataclass(frozen=True)
class _SampledScan(Scan):
    """Embeds a sample, repeats the result to the full size, and notes how much longer the whole scan would take."""

    _trial: _Trial
    _skipped_seconds: list[float]

    def __call__(
        self,
        embed: Embed,
        view: View | None = None,
        limit: int | None = None,
        then: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> tuple[Tensor, Tensor]:
        world = self._world
        items = self._sample(limit)
        samples = []

        def scan_sample(count: int) -> None:
            samples.append(Scan.__call__(self, embed, view, count, then)[1])

        began_at = time.perf_counter()
        per_item = self._trial.time_per_item(scan_sample, len(items), self._loader.resident is not None)
        self._skipped_seconds.append(per_item * len(items) - (time.perf_counter() - began_at))

        sampled = samples[-1]
        positions = items[world.rank :: world.size].to(world.device)
        embeddings = sampled[torch.arange(len(positions)) % len(sampled)]
        if embeddings.is_floating_point():  # Clustering needs points that differ.
            embeddings *= 1 + torch.rand_like(embeddings) / 10
        return positions, embeddings

"""The measurements of `--time`: a few real steps and passes, on the run's own model and loader, which are then undone.

All workers take part, and all take the same branches.
"""

import itertools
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
from untaught.core.training.time_estimate import PREPARING_SECONDS, Costs, Pass, lasting, looks, sample_steps
from untaught.core.training.validation import ValLabels
from untaught.data_pipeline.base.randomness import derive
from untaught.data_pipeline.index.files import load_index
from untaught.data_pipeline.loading.job import Request
from untaught.data_pipeline.storage.remote import is_remote
from untaught.data_pipeline.views.view import View

# The seconds for timing steps are a share of the run's, unless a single step of each kind takes longer.
_TIMED_SHARE = 0.015
_MOST_TIMED_SECONDS = 60
_FEWEST_TIMED_SECONDS = 4  # A shorter sample is mostly noise, so a short run gives up a larger share,
_LARGEST_TIMED_SHARE = 0.05  # up to this one.
_MOST_TIMED_STEPS = 1000  # of one kind
_SETTLING_SHARE = 0.25  # of the timing is not counted, since it uses up the batches that were loaded during the warm-up
_LONG_RUN = 1_000_000  # steps. A run of this length has every kind of step, and many of each.
_SMALLEST_SAMPLE = 64  # items. A pass is first timed on as many as one step has, or else on this many.
_SAMPLE_GROWTH = 3
_ENOUGH_FOR_A_PASS = 1  # seconds
_DECOMPOSITIONS_IN_A_LOOK = 2  # for the ranks that the monitors take, of the features and of the embeddings

# A small write would only reach a cache, so the speed of saving is assumed: in bytes a second, for each worker.
_DISK_SPEED = 200e6
_REMOTE_SPEED = 40e6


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
        fewest_seconds = min(_FEWEST_TIMED_SECONDS, _LARGEST_TIMED_SHARE * self.whole_seconds)
        self._timed_seconds = min(max(_TIMED_SHARE * self.whole_seconds, fewest_seconds), _MOST_TIMED_SECONDS)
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

        computing = self._time_fixed_view()
        writing = loop.draw_bytes / self._writing_speed

        def fixed_views(start: Clock) -> int:
            plan = loop.fixed_views(start)
            return plan.views if plan else 0

        def fixed_images(start: Clock) -> int:
            plan = loop.fixed_views(start)
            return plan.images if plan else 0

        passes = {"a fixed view": Pass((computing + writing) / loop.world.size, fixed_views)}
        if type(loop.method).prepare is not Method.prepare:
            passes["preparing an image"] = Pass(PREPARING_SECONDS, fixed_images)
        return passes

    def _time_fixed_view(self) -> float:
        """The cache is filled in one long stream, which may be half of the run. So a stream is timed, once it flows."""
        loop = self._loop
        size = self._config.examples_per_worker
        cycle = (torch.arange(start, start + size) for start in itertools.count(0, size))
        requests = (Request(loop.first_items[places % len(loop.first_items)], derive(0, places)) for places in cycle)
        # The stream's images repeat, and kept ones would hide the decoding.
        with closing(frozen_outputs(loop.engine, replace(loop.loader, resident=None), requests)) as outputs:
            next(outputs)  # It starts the loader, and allocates memory.
            self._seconds_each(outputs, _SETTLING_SHARE * self._timed_seconds / 2)
            return self._seconds_each(outputs, self._timed_seconds / 2) / size

    def _seconds_each(self, stream: Iterator[object], duration: float) -> float:
        """The mean time of the stream's next items: as many as `duration` allows, and at least one."""
        began_at = self._now()
        taken = 0
        while True:
            next(stream)
            taken += 1
            elapsed = self._now() - began_at
            if any(self._loop.world.any(elapsed >= duration)):
                return elapsed / taken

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

            def look() -> None:
                for vectors in (inputs.sample_features(), inputs.embeddings()):
                    if vectors is not None:
                        for _ in range(_DECOMPOSITIONS_IN_A_LOOK):
                            torch.linalg.svdvals(vectors.float().nan_to_num(0, 0, 0))

            # Only the first look loads its images, and on a GPU chooses kernels. It may take many times as long.
            passes["first look"] = Pass(self._time(inputs.sample_features), _once)
            passes["look"] = Pass(self._time(look), partial(looks, interval=look_interval(self._loop)))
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
        run_on(count)  # The first call allocates memory and chooses kernels, which the others need not do.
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

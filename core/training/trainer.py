"""A run as one worker sees it: the training loop, with its metrics, checkpoints and reasons to stop."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import torch
from torch import Tensor

from untaught.core.assembly.builders import build_loader, build_method, describe_data
from untaught.core.assembly.config import RunConfig, seconds
from untaught.core.assembly.fast_schedule import Effort
from untaught.core.base.clock import Clock
from untaught.core.base.world import World
from untaught.core.engine.checkpoint_state import restore_optimizer, restore_weights
from untaught.core.engine.frozen_cache import Stopped
from untaught.core.engine.loop import Loop
from untaught.core.formats.checkpoint import Checkpoint, saved_steps
from untaught.core.formats.run_folder import MetricsTail, RunFolder
from untaught.core.records.bad_files import BadFiles
from untaught.core.records.layout_in_use import InUseReport
from untaught.core.records.metrics import MetricsLog
from untaught.core.training.divergence import divergence, recovery_advice
from untaught.core.training.monitor_runner import MonitorRunner
from untaught.core.training.profiling import Profile
from untaught.core.training.saver import Saver
from untaught.core.training.time_estimate import lasting
from untaught.core.training.time_trial import measure_costs
from untaught.core.training.validation import StartingEncoder
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.loading.batch import Batch
from untaught.data_pipeline.loading.loader import Loader
from untaught.data_pipeline.storage.files import growing

_PLANNED_SHARE = 0.95  # of the time that is left. A machine's speed varies, and it is better to end early than late.


class Trainer:
    """Builds a run's method, loader and loop from its config, and restores them from a checkpoint if given one.

    `run` trains and keeps the run folder. `steps` and `batches` write nothing, and serve checks and benchmarks.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: RunConfig,
        index: Index,
        world: World,
        resume: Checkpoint | None = None,
        step_flops: float | None = None,
    ) -> None:
        """`step_flops` is this worker's work in one step, where a trial step has counted it."""
        self.folder = folder
        self.config = config
        self.world = world
        self.resumed = resume is not None
        self.step_flops = step_flops
        self.method = build_method(config, describe_data(config, index), init=resume is None)
        if resume:
            restore_weights(self.method, resume, world.rank)
        self.start = StartingEncoder(self.method, config) if self._must_keep_start() else None
        loader = build_loader(config, index, self.method, world.device)
        self.loop = Loop(self.method, config, world, loader, first_step=resume.step if resume else 0)
        self.engine = self.loop.engine
        if resume:
            restore_optimizer(self.engine, resume)

    def _must_keep_start(self) -> bool:
        """Whether this worker is to save the present encoder as the one that --val compares the end with."""
        if not self.config.val or self.world.rank != 0:
            return False
        if not self.resumed:
            return True
        # A run that `--from` starts has a checkpoint before it has taken a step of its own.
        return bool(self.config.origin) and not self.folder.val_start.exists() and not MetricsTail(self.folder).read()

    @property
    def clock(self) -> Clock:
        """Where the run stands now."""
        return self.loop.clock

    @property
    def loader(self) -> Loader:
        """The loader of the training data, with the views at their full size."""
        return self.loop.loader

    def steps(self) -> Generator[dict[str, Tensor], None, None]:
        """Trains without logging or saving, and yields each step's metrics. Close it when done."""
        return self.loop.steps()

    def batches(self) -> Generator[Sequence[Batch], None, None]:
        """Yields this worker's micro-batches for each step, without training on them. Close it when done."""
        return self.loop.batches()

    def fit_length(self, deadline: float | None) -> None:
        """Chooses and saves the `max_steps` with which `run` ends in time. Every worker must call it.

        `deadline` is a `time.time()`. Without one, `run` has the whole of the config's `time`.
        """
        assert self.config.time
        start = self.clock
        whole = seconds(self.config.time)
        costs = measure_costs(self.loop, self.config, self.folder)
        left = whole if deadline is None else deadline - time.time()
        own_choice = costs.steps_within(left * _PLANNED_SHARE, start), left, costs.seconds(lasting(start, 1))
        steps, left, shortest_run = self.world.collect(own_choice)[0]  # All workers follow the first.
        if not steps:
            raise UserError(
                f"--time {self.config.time} is too short: starting took {whole - left:.1f} s, and a run of one step "
                f"takes {shortest_run:.1f} s more. Give more time, or a smaller backbone, image size or batch."
            )
        self.loop.clock = lasting(start, steps)
        self.config = self.engine.config = self.config.but(max_steps=self.clock.total)
        if self.world.rank == 0:
            self.folder.write_config(self.config.as_saved())

    def run(self, stop_requested: Callable[[], bool] = lambda: False) -> None:
        """Trains to the end, or until any worker is asked to stop, and saves. Every worker must call it."""
        with ExitStack() as stack:
            keeper = _RunKeeper(self, stack, stop_requested)
            steps = stack.enter_context(closing(self.steps()))
            while not keeper.finished:
                keeper.after_step(next(steps))
            keeper.save_and_wait()  # Even a run of no steps saves its untrained encoder.
        self.loop.fixed = None  # Some file systems cannot remove the cache while its files are mapped.


class _RunKeeper:
    """Everything that happens between two steps: metrics, monitors, checkpoints and the decision to stop.

    Most of it calls collectives. So every worker must take the same branches here, or they deadlock.
    """

    def __init__(self, trainer: Trainer, stack: ExitStack, stop_requested: Callable[[], bool]) -> None:
        """`stack` closes the files and threads that this opens."""
        folder = trainer.folder
        config = trainer.config
        world = trainer.world
        loop = trainer.loop
        self._folder = folder
        self._config = config
        self._world = world
        self._loop = loop
        self._step_flops = trainer.step_flops
        self._stop_requested = stop_requested
        self.finished = loop.clock.index == loop.clock.total

        # Only the first worker writes these files. Those of a remote run grow locally, and are uploaded at intervals.
        metrics_file = None
        bad_files_file = None
        publish_metrics = _do_nothing
        if world.rank == 0:
            growing_metrics = stack.enter_context(growing(folder.metrics))
            metrics_file = growing_metrics.local
            publish_metrics = growing_metrics.publish
            bad_files_file = stack.enter_context(growing(folder.bad_files)).local

        self._bad_files = BadFiles(loop.loader.index, world, bad_files_file)
        loop.loader = replace(loop.loader, report=self._bad_files.report)

        self._monitors = stack.enter_context(closing(MonitorRunner(loop, config, folder, trainer.start)))
        saved_step = loop.clock.index if trainer.resumed else None
        try:
            if why_not_train := loop.prepare(folder, stop_requested):
                self._monitors.warn(why_not_train)
        except Stopped:  # The checkpoint that follows lets the next start keep what has been cached.
            self.finished = True
        self._first_step = loop.clock.index
        self._log = MetricsLog(
            metrics_file,
            world,
            first_step=self._first_step,
            items_per_example=loop.items_per_example,
            observe=self._monitors.observe,
            precision=config.precision,
        )
        saver = Saver(folder, loop.engine, loop.clock.total, saved_step, before_commit=publish_metrics)
        self._saver = stack.enter_context(closing(saver))
        self._profile = stack.enter_context(closing(Profile(loop, folder))) if config.profile else None
        self._in_use = InUseReport(folder, config, world)
        self._saved_at = time.monotonic()
        # The counts of skipped steps stay on the device, so that keeping them waits for no GPU.
        self._skipped = torch.zeros((), device=world.device)
        self._skipped_in_a_row = torch.zeros((), device=world.device)

    def after_step(self, metrics: dict[str, Tensor]) -> None:
        """Takes the metrics of the step that has just been queued. Raises if the run has failed."""
        clock = self._loop.clock
        self._count_skipped()
        monitored = self._monitors.look_due()
        if monitored:
            self._monitors.look()

        # One collective on the host settles every question on which the workers might differ.
        stop, save_due, still_writing, new_bad_files, paths_changed = self._world.any(
            self._stop_requested(),
            self._save_due(),
            self._saver.busy,
            self._bad_files.has_news,
            self._in_use.has_news,
        )
        if new_bad_files:
            self._bad_files.share()
        if paths_changed:
            self._in_use.share()
        self.finished = stop or clock.index == clock.total

        # A record is usually written one record late, to avoid a GPU sync. These cases need it now.
        needs_record_now = save_due or self.finished or monitored
        is_first_step = clock.index == self._first_step + 1
        if needs_record_now or is_first_step or clock.index % self._config.log_every == 0:
            self._record(metrics)
        if needs_record_now:
            self._log.flush()

        stop_reason, is_best = self._monitors.verdict() if monitored else (None, False)
        self._raise_if_diverged()
        if self._monitors.candidates_due():
            self._saver.wait()
            self._monitors.measure_candidates(last_is_best=is_best)
        self._raise_if_too_many_bad_files()
        if stop_reason:
            self._save_and_raise(stop_reason)

        # Checkpoints from a streak of skipped steps would push the good ones out.
        is_skipping = self._log.last.get("skipped_streak", 0) > 0
        if is_best or (save_due and not self.finished and not is_skipping):
            self._saver.start(clock.index, is_best)
            self._saved_at = time.monotonic()
        elif not still_writing:
            self._saver.finish()
        if self._profile:
            self._profile.advance()

    def save_and_wait(self) -> None:
        """Saves the present step, unless that has been done, and waits for it."""
        self._saver.start(self._loop.clock.index)
        self._saver.wait()

    def _count_skipped(self) -> None:
        was_skipped = ~self._loop.engine.finite
        self._skipped = self._skipped + was_skipped
        self._skipped_in_a_row = (self._skipped_in_a_row + 1) * was_skipped

    def _save_due(self) -> bool:
        interval = self._config.checkpoint_every
        if isinstance(interval, int):
            return self._loop.clock.index % interval == 0
        return time.monotonic() - self._saved_at >= seconds(interval)

    def _record(self, metrics: dict[str, Tensor]) -> None:
        loop = self._loop
        counts = {
            "skipped": self._skipped,
            "skipped_streak": self._skipped_in_a_row,
            "bad_files": self._skipped.new_full((), len(self._bad_files.reasons)),
        }
        during_step = loop.clock_at(loop.clock.index - 1)
        lr = self._config.optimizer.lr_at(during_step)
        # The trial step counted the operations of fresh, full-size views, which not every step has.
        at_full_effort = loop.engine.passes.effort(during_step) == Effort() and not loop.is_fixed(during_step.index)
        step_flops = self._step_flops if at_full_effort else None
        self._log.record(loop.clock, lr, loop.seconds_waited, metrics | counts, step_flops)

    def _raise_if_diverged(self) -> None:
        record = self._log.last
        symptom = divergence(record, self._first_step, self._loop.clock.total, self._monitors.features_are_finite)
        if symptom:
            self._saver.wait()
            self._world.barrier()  # The advice needs the newest checkpoint, which the first worker commits.
            advice = recovery_advice(record, str(self._folder.path), saved_steps(self._folder))
            raise UserError(f"{symptom}, so the run has failed at step {record['step']}. {advice}")

    def _raise_if_too_many_bad_files(self) -> None:
        clock = self._loop.clock
        images_read = (clock.index - self._first_step) * clock.batch_size
        if self._loop.fixed:  # All of these have been read before the first step.
            images_read += self._loop.fixed.plan.images
        fault = self._bad_files.too_many(self._config.max_bad_share, images_read)
        if fault:
            self._save_and_raise(f"{fault} {self._folder.bad_files} lists them. Mend them, or raise the share.")

    def _save_and_raise(self, reason: str) -> None:
        self.save_and_wait()
        self._world.barrier()  # The first worker to fail ends them all, so none may fail before the commit.
        raise UserError(f"{reason} The run has saved and stopped at step {self._loop.clock.index}.")


def _do_nothing() -> None:
    pass

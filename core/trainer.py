"""A run as one worker sees it: the loop, with its metrics, checkpoints and reasons to stop."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

import torch
from torch import Tensor

from untaught.core.assembly import build_loader, build_method, describe_data
from untaught.core.bad_files import BadFiles
from untaught.core.checkpoint import Checkpoint
from untaught.core.config import RunConfig, seconds
from untaught.core.loop import Loop
from untaught.core.metrics import MetricsLog
from untaught.core.run_folder import RunFolder
from untaught.core.saver import Saver
from untaught.core.state import restore_optimizer, restore_weights
from untaught.core.storage import growing
from untaught.core.world import World
from untaught.data_pipeline.errors import UserError
from untaught.data_pipeline.index import Index

LONGEST_SKIPPED_STREAK = 20


class Trainer(Loop):
    def __init__(
        self,
        folder: RunFolder,
        config: RunConfig,
        index: Index,
        world: World,
        resume: Checkpoint | None = None,
    ) -> None:
        self.folder = folder
        method = build_method(config, describe_data(config, index), init=resume is None)
        if resume:
            restore_weights(method, resume)
        loader = build_loader(config, index, method, world.device)
        super().__init__(method, config, world, loader, resume.step if resume else 0)
        if resume:
            restore_optimizer(self.engine, resume)
        self._resumed = resume is not None

    def run(self, stop_requested: Callable[[], bool] = lambda: False) -> None:
        """Trains to the end, or until any worker is asked to stop, and saves."""
        first = self.clock.index
        with ExitStack() as stack:
            file = stack.enter_context(growing(self.folder.metrics)) if self.world.rank == 0 else None
            log = MetricsLog(file.local if file else None, self.world, first)
            publish = file.publish if file else lambda: None
            saver = Saver(self.folder, self.engine, self.clock.total, first if self._resumed else None, publish)
            stack.callback(saver.close)
            listing = stack.enter_context(growing(self.folder.bad_files)) if self.world.rank == 0 else None
            bad = BadFiles(self.loader.index, self.world, listing.local if listing else None)
            self.loader = replace(self.loader, report=bad.report)
            self._loop(stack.enter_context(closing(self.steps())), log, saver, bad, stop_requested)
            saver.start(self.clock.index)  # a run of no steps saves its untrained encoder
            saver.wait()

    def _loop(
        self,
        steps: Iterator[dict[str, Tensor]],
        log: MetricsLog,
        saver: Saver,
        bad: BadFiles,
        stop_requested: Callable[[], bool],
    ) -> None:
        first, saved_at = self.clock.index, time.monotonic()
        skipped, streak = torch.zeros(2, device=self.world.device)
        for metrics in steps:
            clock, lr = self.clock, self.config.optimizer.lr_at(replace(self.clock, index=self.clock.index - 1))
            skipped, streak = skipped + ~self.engine.finite, (streak + 1) * ~self.engine.finite
            stop, save, writing, news = self.world.any(
                stop_requested(), self._save_due(saved_at), saver.busy, bad.has_news
            )
            if news:
                bad.share()
            if fault := bad.too_many(self.config.max_bad_share, (clock.index - first) * clock.batch_size):
                self._save_and_stop(
                    saver, f"{fault} {self.folder.bad_files} lists them. Mend them, or raise the share."
                )
            last = stop or clock.index == clock.total
            if save or last or clock.index == first + 1 or clock.index % self.config.log_every == 0:
                counts = {"skipped": skipped, "skipped_streak": streak, "bad_files": skipped.new_full((), len(bad.met))}
                log.record(clock, lr, metrics | counts)
            if save or last:
                log.flush()
            in_a_row = log.last.get("skipped_streak", 0)
            if in_a_row >= min(LONGEST_SKIPPED_STREAK, clock.total - first):
                saver.wait()
                raise UserError(
                    f"The gradient was not finite for {in_a_row:.0f} steps in a row, so the run has stopped. Its "
                    f"checkpoints are intact: go on from one with --from {self.folder.path} and a lower optimizer.lr."
                )
            if last:
                return
            if save and not in_a_row:  # or a streak would push the good checkpoints out
                saver.start(clock.index)
                saved_at = time.monotonic()
            elif not writing:
                saver.finish()

    def _save_and_stop(self, saver: Saver, reason: str) -> None:
        saver.start(self.clock.index)
        saver.wait()
        self.world.any(False)  # the first worker to fail ends them all
        raise UserError(f"{reason} The run has saved and stopped at step {self.clock.index}.")

    def _save_due(self, saved_at: float) -> bool:
        every = self.config.checkpoint_every
        if isinstance(every, int):
            return self.clock.index % every == 0
        return time.monotonic() - saved_at >= seconds(every)

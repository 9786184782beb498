"""One `pretrain` command, from the user's settings to a saved encoder.

This module holds the run folder's lock, and shows and returns what happens. `preparation.py` gets the run ready for
each start of its workers, and `restarts.py` decides whether there is another.
"""

import os
import threading
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

from untaught.core.assembly.config import seconds
from untaught.core.formats.checkpoint import saved_steps
from untaught.core.formats.run_folder import MetricsTail, RunFolder
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.storage.json_lines import read_json_lines
from untaught.data_pipeline.storage.lock import exclusively
from untaught.launch.base.display import (
    describe_chosen_length,
    describe_fast,
    describe_run,
    new_console,
    showing_progress,
)
from untaught.launch.commands.pretrain.layout_lines import LayoutLines, describe_idle_gpus
from untaught.launch.commands.pretrain.preparation import Preparation, Start
from untaught.launch.commands.pretrain.profile_advice import format_profile, read_profile
from untaught.launch.commands.pretrain.restarts import train_to_the_end
from untaught.launch.commands.pretrain.val_choice import settle_val
from untaught.launch.commands.pretrain.val_outcome import report_outcome
from untaught.launch.guards.data_changes import check_inputs
from untaught.launch.launchers.dispatch import require
from untaught.launch.launchers.interface import Launcher
from untaught.launch.launchers.ray_submission import DETACHED
from untaught.launch.tracking.address import how_to_open
from untaught.launch.tracking.client import tracking
from untaught.launch.workers.stopping import catching_signals, relaying_stop


class Pretraining:
    """Trains or resumes the run in a folder. Making one resolves the settings, and `run` does the rest."""

    def __init__(
        self, folder: RunFolder, asked: dict[str, Any], launcher: Launcher, quiet: bool, time_from: float | None = None
    ) -> None:
        """`time_from` is the `time.time()` that the run's `time` counts from. With None, it is for training alone."""
        self._started_at = time.monotonic()
        self._folder = folder
        self._asked = asked
        self._launcher = launcher
        self._console = new_console(quiet)
        self._profile: dict[str, Any] | None = None
        self._run = Preparation(folder, asked, launcher, self._console, time_from)
        if self._run.config.tracking == "mlflow":
            require("mlflow", "Use --set tracking=none.")

    def run(self, kept: bool = True) -> dict[str, Any]:
        """Returns the run's last metrics and where its encoder is. `kept` is false for a temporary folder."""
        folder = self._folder
        run = self._run
        with exclusively(folder.path), catching_signals() as stop, ExitStack() as stack:
            if folder.read_config() != run.saved:
                raise UserError(f"Another command has just started a run in {folder.path}. Choose another --out.")
            stack.enter_context(relaying_stop(stop, folder, self._seconds_left()))
            finished = run.accept_if_finished()
            if saved_steps(folder):
                check_inputs(folder, run.config, run.index, self._asked, finished, self._console)
            start = None if finished else run.next_start(stop)
            run.save_changed_val_labels(start.assignment.first_step if start else run.total_steps)

            self._describe_run()
            if self._is_tracked():
                self._console.print(f"MLflow    {how_to_open()}")
                stack.enter_context(tracking(folder, stop))
            if start:
                self._mention_idle_gpus(start)
                train_to_the_end(run, start, partial(self._run_workers, stop=stop), stop)
            else:
                self._console.print("This run has finished already.")
            if run.config.val:
                settle_val(folder)
            folder.forget_frozen_outputs()
        return self._summarise(kept)

    def _seconds_left(self) -> float | None:
        """Of the time limit, which counts from the start of the command."""
        limit = self._run.config.time_limit
        if not limit:
            return None
        return seconds(limit) - (time.monotonic() - self._started_at)

    def _is_tracked(self) -> bool:
        # A detached job's own store would stay on a node. The run folder has everything for a later upload.
        store_would_be_lost = DETACHED in os.environ and not os.environ.get("MLFLOW_TRACKING_URI")
        return self._run.config.tracking == "mlflow" and not store_would_be_lost

    def _describe_run(self) -> None:
        run = self._run
        dry_run = run.dry_run
        self._console.print(describe_run(run.config, run.index, dry_run.epoch_size, dry_run.items))
        if run.config.fast:
            self._console.print(describe_fast(run.config, dry_run.shortcuts))

    def _mention_idle_gpus(self, start: Start) -> None:
        idle = start.offer.hardware.idle_gpus(start.config.workers)
        if start.config.device == "cuda" and idle:
            self._console.print(describe_idle_gpus(idle, start.config))

    def _run_workers(self, start: Start, stop: threading.Event) -> None:
        """Shows their progress until they end."""
        run = self._run
        folder = self._folder
        if self._awaits_profile():
            folder.profile.unlink(missing_ok=True)  # It would be an earlier command's.
        layout_lines = LayoutLines(self._console, folder, run.config, start.config)
        layout_lines.announce()
        first_step = start.assignment.first_step
        if first_step:
            self._console.print(f"Resuming from step {first_step}.")
        items_per_step = run.config.batch_size * run.dry_run.items
        try:
            with showing_progress(
                self._console,
                folder,
                first_step,
                None if run.config.length_is_open else run.total_steps,
                self._learn_length,
                items_per_step,
                layout_lines.poll,
                self._show_profile,
            ):
                self._launcher.run(start.assignment, run.worker_counts, stop)
        finally:
            run.keep_what_workers_settled()

    def _learn_length(self) -> int:
        """Shows and returns the length that the workers have chosen."""
        run = self._run
        run.keep_chosen_length()
        self._console.print(describe_chosen_length(run.config, run.dry_run.epoch_size))
        return run.total_steps

    def _awaits_profile(self) -> bool:
        return self._run.config.profile and not self._profile

    def _show_profile(self) -> None:
        """Shows it once, as soon as the workers have written it."""
        if self._awaits_profile():
            self._profile = read_profile(self._folder, self._run.dry_run)
            if self._profile:
                self._console.print(format_profile(self._profile))

    def _summarise(self, kept: bool) -> dict[str, Any]:
        folder = self._folder
        bad_files = len(read_json_lines(folder.bad_files))
        if bad_files:
            new_console().print(
                f"{bad_files:,} images could not be read, and others stood in for them: see {folder.bad_files}"
            )
        if kept:
            self._console.print(f"The encoder is in {folder.encoder}")
        if self._awaits_profile():
            new_console().print("--profile had no steps to time. Give it a run that has some left.")

        records = MetricsTail(folder).read()
        last_record = records[-1] if records else {"step": self._run.total_steps}
        result = {"run": str(folder.path), "encoder": str(folder.encoder), **last_record, "bad_files": bad_files}
        if self._run.config.time:
            result["max_steps"] = self._run.total_steps
        if self._run.config.val:
            result["val"] = report_outcome(folder, self._console)
        if self._run.config.profile:
            result["profile"] = self._profile
        return result

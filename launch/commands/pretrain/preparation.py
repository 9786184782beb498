"""Gets a run ready for a start of its workers: fits it to the machines, and writes or rewinds its folder."""

import threading
import time
from dataclasses import dataclass, replace
from typing import Any

from rich.console import Console

from untaught.core.assembly.config import LAYOUT, OPERATIONAL, RunConfig, seconds
from untaught.core.formats.checkpoint import clear_after, first_intact, saved_steps
from untaught.core.formats.run_folder import RunFolder
from untaught.core.planning.auto_layout import Fitted, fit_to_hardware, why_nothing_fits, worker_counts
from untaught.core.planning.memory_estimate import needed_memory
from untaught.core.records.out_of_memory import smallest_failed_estimate
from untaught.core.training.validation import ValLabels, make_start_the_best
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.index.files import save_index
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.sources.discovery import listed
from untaught.data_pipeline.sources.python_datasets import datasets_to_ship
from untaught.data_pipeline.storage.files import atomically
from untaught.data_pipeline.survey.statistics import survey
from untaught.data_pipeline.survey.units import UnitsCheck
from untaught.launch.base.display import new_console
from untaught.launch.guards.data_changes import note_inputs
from untaught.launch.guards.large_images import mention_large_images
from untaught.launch.guards.output_location import keep_out_of_data
from untaught.launch.launchers.dispatch import require
from untaught.launch.launchers.interface import Launcher, Offer
from untaught.launch.launchers.ray_request import LOCAL
from untaught.launch.launchers.requeues import refuse_endless_requeues
from untaught.launch.settings.from_run import copy_origin
from untaught.launch.settings.resolve import resolve
from untaught.launch.settings.settings_by_verb import refuse_idle
from untaught.launch.workers.assignment import Assignment, TrainingJob
from untaught.launch.workers.failures import forget_failures
from untaught.launch.workers.node_checks import Needs, sample_locations
from untaught.launch.workers.user_code import user_code_in

# What a command takes after its last save: to end its process, and for MLflow to take the last records and the encoder.
_EXIT_SECONDS = 1
_MLFLOW_SECONDS = 3


@dataclass(frozen=True)
class Start:
    """One start of the workers."""

    offer: Offer
    config: RunConfig  # With the layout that was chosen for `offer`.
    assignment: Assignment


class Preparation:
    """A run as one command sees it. Making one finds the user's mistakes, and writes nothing.

    Attributes:
        config: The run's settings. What the user left open of the layout stays open, and is chosen for each `Start`.
        saved: What `config.yaml` held when this command last read or wrote it.
        worker_counts: The numbers of workers that the settings allow.
    """

    def __init__(
        self, folder: RunFolder, asked: dict[str, Any], launcher: Launcher, console: Console, started_at: float | None
    ) -> None:
        """`started_at` is the `time.time()` that the run's `time` counts from. With None, it is for training alone."""
        self._started_at = started_at
        self.folder = folder
        self.launcher = launcher
        self.saved = folder.read_config()
        self.config, self.index, self.dry_run = resolve(folder, asked, console=console)
        refuse_idle(asked, self.config)
        _refuse_labels_without_val(self.config)
        if not self.saved:
            keep_out_of_data(folder.index, self.config.data, self.index)
            if not self.config.method.name.startswith("evaluate:"):  # Boxes and label maps cannot be tiled.
                mention_large_images(self.index, self.config.image_size)

        self._val_index: Index | None = None
        self._val_labels: ValLabels | None = None  # for a new run, or where this command changes them
        units = UnitsCheck(asked.get("normalisation", {}))
        if not saved_steps(folder):
            meets_other_data = self.config.init or self.config.origin or self.config.val
            if meets_other_data and self.config.normalisation.black:
                self._require_levels_fit(self.index, units)
        if self.config.val:
            self._open_val(units, console)

        self.worker_counts = worker_counts(self.config)

    @property
    def total_steps(self) -> int:
        """The run's length. It is only a stand-in for as long as `config.length_is_open`."""
        return self.config.clock(self.dry_run.epoch_size).total

    def _require_levels_fit(self, index: Index, units: UnitsCheck) -> None:
        """Raises if these images' values do not lie between the black and the white that the run uses."""
        units.require_fit(survey(index, self.config.cache_size, self.config.channels), self.config.normalisation)

    def _open_val(self, units: UnitsCheck, console: Console) -> None:
        from untaught.launch.commands.pretrain.validation_set import changed_labels, open_validation_set

        if saved_steps(self.folder):
            self._val_labels = changed_labels(self.folder, self.config, console)
            return
        self._val_index, self._val_labels = open_validation_set(self.config, self.index, console)
        if not self._val_index.holds_vectors:  # Otherwise unreadable images would end the run at its first validation.
            self._require_levels_fit(self._val_index, units)

    def save_changed_val_labels(self, step: int) -> None:
        """Has a run that stands at `step` go on with the labels or groups of --val that this command has changed."""
        if self._val_labels is None or self._val_index is not None:
            return
        folder = self.folder
        folder.val_outcome.unlink(missing_ok=True)
        if step < self.total_steps and folder.start_encoder.exists() and folder.best_encoder.exists():
            make_start_the_best(folder)
        replace(self._val_labels, since=step).save(folder)
        self._val_labels = None
        new_console().print(f"--val now has other labels or groups. The metrics up to step {step} keep the old ones.")

    def accept_if_finished(self) -> bool:
        """Whether the last step's checkpoint is there and intact. The run then needs no workers.

        It may still have something to send to MLflow, so the settings that are free to change are saved.
        """
        if not self.saved or self.config.length_is_open or self.total_steps not in saved_steps(self.folder):
            return False
        self.folder.write_config(self.saved | self.config.model_dump(include=set(OPERATIONAL)))
        try:
            return bool(first_intact(self.folder, [self.total_steps], warn=lambda _: None))
        except UserError:  # It is damaged, which `next_start` reports.
            return False

    def next_start(self, stop: threading.Event) -> Start:
        """Fits the run to the machines that there are now, and rewinds its folder to its newest checkpoint."""
        self.folder.stop_request.unlink(missing_ok=True)
        offer = self._survey(stop)
        offer.require_every_node()
        fitted = self.fit_to(offer)
        config = fitted.config
        if config.zero and not config.address:
            require("deepspeed", "Use --zero 0.")

        self._save_config(config)
        if not saved_steps(self.folder):
            self._save_inputs()
        # These two hold through every restart, whatever machines are left by then.
        self.config = self.config.but(device=config.device, precision=config.precision)

        job = TrainingJob(
            step=self._rewind(),
            parameters=self.dry_run.trainable + self.dry_run.frozen,
            needed_bytes=needed_memory(config, self.dry_run),
            fits=fitted.to_try,
            deadline=self._deadline(),
        )
        return Start(offer, config, self._assignment(job, config))

    def _survey(self, stop: threading.Event) -> Offer:
        """The wait for room on a cluster does not count towards the run's `time`."""
        asked_at = time.time()
        offer = self.launcher.survey(self.config, self.worker_counts, self._needs(), stop)
        if self._started_at is not None and self.config.address not in (None, LOCAL):
            self._started_at += time.time() - asked_at
        return offer

    def _deadline(self) -> float | None:
        """When the workers must be done, for the command to end within its `time`."""
        if self._started_at is None or not self.config.time:
            return None
        afterwards = _EXIT_SECONDS + (_MLFLOW_SECONDS if self.config.tracking == "mlflow" else 0)
        return self._started_at + seconds(self.config.time) - afterwards

    def fit_to(self, offer: Offer) -> Fitted:
        """Chooses a layout that needs less than any that has run out of memory, even before a requeue."""
        gpu_memory = 0 if self.config.device == "cpu" else offer.hardware.gpu_memory
        too_much = smallest_failed_estimate(self.folder, offer.workers, gpu_memory)
        fitted = fit_to_hardware(offer.place(self.config), self.dry_run, offer.hardware, too_much)
        if not fitted.to_try:
            self.folder.memory_limit.unlink(missing_ok=True)  # The next command may find a freer GPU.
            has_checkpoint = bool(saved_steps(self.folder))
            raise UserError(why_nothing_fits(fitted.config, self.dry_run, offer.hardware, has_checkpoint))
        return fitted

    def keep_what_workers_settled(self) -> None:
        """A GPU's trial step may have settled `norm_batch`. From the first step on, it holds through every restart."""
        self.saved = self.folder.read_config()
        if self.saved and self.folder.in_use.exists():
            self.config = self.config.but(norm_batch=self.saved["norm_batch"])
            self.worker_counts = worker_counts(self.config)
        self.keep_chosen_length()

    def keep_chosen_length(self) -> None:
        """Takes over the `max_steps` that the workers have chosen for the run's `time`, if they have yet."""
        if self.config.length_is_open:
            self.config = self.config.but(max_steps=(self.folder.read_config() or {}).get("max_steps"))

    def _needs(self) -> Needs:
        config = self.config
        libraries = []
        if config.address and config.distributed and config.zero != 0:
            libraries.append("deepspeed")
        if config.loader == "dali":
            libraries.append("nvidia.dali")
        return Needs(
            run=str(self.folder.path),
            method=config.method.name,
            method_source=config.method_source,
            files=user_code_in(config.model_dump()) if _has_other_processes(config) else {},
            data=sample_locations(self.index),
            libraries=libraries,
        )

    def _save_config(self, fitted: RunConfig) -> None:
        settings = fitted.as_saved()
        if not saved_steps(self.folder):
            before = self.saved or {}
            has_changed = any(before.get(key) != value for key, value in settings.items() if key not in LAYOUT)
            # On a GPU, the trial step may still choose another `norm_batch`.
            may_change = fitted.device == "cuda" and fitted.norm_batch and not self.config.norm_batch
            if has_changed or may_change:
                self.folder.tracking.unlink(missing_ok=True)  # MLflow refuses changed parameters, so it gets a new run.
        if fitted.length_is_open:  # An earlier start may have failed, and sent its settings without a length.
            self.folder.tracking.unlink(missing_ok=True)
        self.folder.write_config(settings)
        self.saved = settings

    def _save_inputs(self) -> None:
        """Writes what a run keeps from its first start, so that it resumes on the same data."""
        folder = self.folder
        with atomically(folder.index) as partial:
            save_index(self.index, partial)
        note_inputs(folder, self.config, self.index)
        folder.forget_frozen_outputs()  # A start that saved no checkpoint may have had other data or settings.
        if self.index.relations:
            with atomically(folder.relations) as partial:
                self.index.relations.save(partial)
        if folder.val_labels.exists():  # An earlier start saved no checkpoint, and may have had other settings.
            for file in (folder.val_start, folder.start_encoder, folder.best_encoder, folder.val_labels):
                file.unlink(missing_ok=True)
        if self._val_index and self._val_labels:
            with atomically(folder.val_index) as partial:
                save_index(self._val_index, partial)
            self._val_labels.save(folder)
        if self.config.origin:
            copy_origin(self.config, folder)

    def _rewind(self) -> int | None:
        """Removes all that came after the newest intact checkpoint, and returns its step."""
        folder = self.folder
        checkpoint = first_intact(folder, saved_steps(folder), warn=new_console().print)
        step = checkpoint.step if checkpoint else None
        refuse_endless_requeues(folder, step or 0, self.config.restarts)
        clear_after(folder, step)
        folder.forget_metrics_after(step or 0)
        forget_failures(folder)
        folder.in_use.unlink(missing_ok=True)
        for file in (folder.val_outcome, folder.val_end):
            file.unlink(missing_ok=True)
        return step

    def _assignment(self, job: TrainingJob, fitted: RunConfig) -> Assignment:
        files = {}
        datasets = {}
        if _has_other_processes(fitted):  # In this process, the user's objects need not be picklable.
            files = user_code_in(fitted.model_dump())
            datasets = datasets_to_ship(listed(fitted.data) + listed(fitted.val or []))
        return Assignment(job=job, run=str(self.folder.path), layout=fitted.layout(), files=files, datasets=datasets)


def _refuse_labels_without_val(config: RunConfig) -> None:
    given = {"label": config.val_label, "group": config.val_group, "task": config.val_task}
    for name, value in given.items():
        if value is not None and not config.val:
            raise UserError(f"This run has no use for val_{name}, which needs --val: --{name} describes those images.")


def _has_other_processes(config: RunConfig) -> bool:
    return bool(config.address) or config.distributed

"""Keeps a run going: starts its workers again when they are lost, run out of memory, or stop to make room for more."""

import threading
from collections.abc import Callable

import torch

from untaught.core.formats.checkpoint import saved_steps
from untaught.core.formats.run_folder import RunFolder
from untaught.core.planning.trial_step import release_device_memory
from untaught.core.records.out_of_memory import OutOfMemory
from untaught.launch.base.display import new_console
from untaught.launch.base.errors import RunStopped, WorkerError, WorkersLost
from untaught.launch.commands.pretrain.preparation import Preparation, Start


def train_to_the_end(
    run: Preparation, start: Start, run_workers: Callable[[Start], None], stop: threading.Event
) -> None:
    """Calls `run_workers` for `start` and for each later one, until the last step's checkpoint is saved.

    Raises:
        RunStopped: The run has saved and stopped early, since `stop` is set or the launcher cannot restart.
        WorkersLost: Workers were lost too often, or the launcher cannot restart them.
        WorkerError: A worker crashed, which a restart would only repeat.
    """
    losses_in_a_row = 0  # Since the last new checkpoint.
    while True:
        try:
            run_workers(start)
        except WorkerError as error:
            shortage = OutOfMemory.noted_in(run.folder)
            if shortage:
                _accept_shortage(run, start, shortage)
            elif isinstance(error, WorkersLost):
                if _newest_step(run.folder) > start.assignment.first_step:
                    losses_in_a_row = 0
                losses_in_a_row += 1
                _accept_loss(run, error, losses_in_a_row, stop)
            else:
                raise
        if start.config.device == "cuda" and torch.cuda.is_initialized():  # The worker may have been this process.
            release_device_memory()

        has_length = not run.config.length_is_open
        if has_length and saved_steps(run.folder)[:1] == [run.total_steps]:
            return
        if stop.is_set() or not run.launcher.restarts:
            of_total = f" of {run.total_steps}" if has_length else ""
            raise RunStopped(
                f"Saved and stopped at step {_newest_step(run.folder)}{of_total}. Repeat the command to resume."
            )
        start = run.next_start(stop)


def _accept_shortage(run: Preparation, start: Start, shortage: OutOfMemory) -> None:
    """Says that the run goes on in less memory, or raises if this command cannot do that."""
    if not run.launcher.restarts:
        run.fit_to(start.offer)  # This raises if no smaller layout is left, so that the job is not requeued in vain.
        raise WorkersLost(f"{shortage} Repeat the command to go on in less memory.") from None
    new_console().print(f"{shortage} Going on from the newest checkpoint, in less memory.")


def _accept_loss(run: Preparation, error: WorkersLost, losses_in_a_row: int, stop: threading.Event) -> None:
    """Says that the run goes back to its checkpoint, or raises if it may not start again."""
    may_restart = run.launcher.restarts and losses_in_a_row <= run.config.restarts
    if not may_restart and not stop.is_set():
        raise WorkersLost(f"{error} See {run.folder.logs}. Repeat the command to resume.") from None
    new_console().print(f"{error} Going back to the newest checkpoint.")


def _newest_step(folder: RunFolder) -> int:
    return max(saved_steps(folder), default=0)

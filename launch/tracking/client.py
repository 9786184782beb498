"""How commands use MLflow: through a child process that runs `mlflow_process.py`."""

import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from untaught.core.assembly.config import LAYOUT, OPERATIONAL
from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.storage.files import growing
from untaught.launch.base.display import new_console
from untaught.launch.base.errors import RunStopped, WorkerError
from untaught.launch.base.processes import ChildProcess
from untaught.launch.tracking.head_start import take_process
from untaught.launch.tracking.mlflow_process import Reply, call_store, follow_run

_GRACE_SECONDS = 120  # How long a stopped run waits for MLflow, since a scheduler's time limit may be near.
_SILENCE_SECONDS = 1800  # How long a finished run waits without progress, since the encoder's upload is a single call.
_ANNOUNCE_AFTER_SECONDS = 30
_POLL_SECONDS = 0.05


def ask_store(verb: str, **arguments: Any) -> Any:
    """Returns what the method of `Store` with that name returns. Any fault becomes a `UserError`."""
    with take_process() as child:
        _request(child, call_store, verb, arguments)
        _close_input(child, "")
        reply = _take_reply(child)
    if reply.fault:
        raise UserError(f"MLflow answered: {reply.fault}")
    return reply.result


@contextmanager
def tracking(folder: RunFolder, stop: threading.Event) -> Iterator[None]:
    """Copies the run to MLflow while the block runs. A fault of MLflow's is shown at the end, and never raised."""
    log_file = folder.logs / "mlflow.log"
    with growing(log_file) as log, take_process() as child:
        log.local.touch()
        _request(child, follow_run, str(folder.path), [*LAYOUT, *OPERATIONAL], str(log.local))
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        except (RunStopped, KeyboardInterrupt):
            status = "KILLED"
            raise
        finally:
            _let_finish(child, status, log.local, stop)
            child.kill()
            fault = _take_reply(child).fault
            if fault:
                new_console().print(
                    f"MLflow did not get the whole run (see {log_file}).\n{fault}\n"
                    "Nothing is lost: repeat the command to send it. That goes on from what has arrived."
                )


def _request(child: ChildProcess, function: Callable[..., Reply], *arguments: Any) -> None:
    assert child.process.stdin
    with suppress(BrokenPipeError):  # Its reply will say why it has ended.
        pickle.dump((function, arguments), child.process.stdin)
        child.process.stdin.flush()


def _close_input(child: ChildProcess, last_words: str) -> None:
    assert child.process.stdin
    with suppress(BrokenPipeError), child.process.stdin as pipe:
        pipe.write(last_words.encode())


def _take_reply(child: ChildProcess) -> Reply:
    """Shows the reply's notes. A process that crashed or was killed gives a reply with that as its fault."""
    try:
        reply: Reply = child.result()
    except (UserError, WorkerError) as error:
        return Reply(fault=str(error))
    for note in dict.fromkeys(reply.notes):
        new_console().print(note)
    return reply


def _let_finish(child: ChildProcess, status: str, log: Path, stop: threading.Event) -> None:
    """Sends the run's last status. A finished run then waits for a backlog of any length, as long as the log grows."""
    _close_input(child, status)

    started = time.monotonic()
    last_progress = started
    log_size = log.stat().st_size
    announced = False
    while not child.has_ended(within_seconds=_POLL_SECONDS):
        now = time.monotonic()
        if log.stat().st_size != log_size:
            log_size = log.stat().st_size
            last_progress = now
        if now > last_progress + _SILENCE_SECONDS:
            return
        in_a_hurry = status != "FINISHED" or stop.is_set()
        if in_a_hurry and now > started + _GRACE_SECONDS:
            return
        if not announced and now > started + _ANNOUNCE_AFTER_SECONDS:
            new_console().print("Waiting for MLflow to take the rest of the run. It is safe to interrupt this.")
            announced = True

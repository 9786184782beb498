"""What runs in MLflow's child process, so that its speed, failures and noise never touch a worker or the user.

`client.py` asks `serve` for `follow_run` beside a run, or for a single `call_store`. This is the only module that
imports MLflow, so `export` also finds here the two functions that it calls in its own process.
"""

import io
import os
import pickle
import select
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.base.credentials import without_credentials
from untaught.launch.base.processes import quick_imports
from untaught.launch.tracking.address import take_login_out_of_uri, tracking_uri
from untaught.launch.tracking.run_sender import RunSender
from untaught.launch.tracking.store import Store, explain
from untaught.launch.tracking.versions import installed_versions

_POLL_SECONDS = 2
_PROGRESS_SECONDS = 10


@dataclass
class Reply:
    """How a call ended. Its notes are for the user, even if it failed."""

    result: Any = None
    fault: str | None = None
    notes: list[str] = field(default_factory=list)


def serve() -> Reply:
    """Imports MLflow, and then makes the one call that the parent pickles to standard input."""
    _hide_credentials_in_output()
    for number in (signal.SIGTERM, signal.SIGUSR1):  # A scheduler signals every process, and this one leaves last.
        signal.signal(number, signal.SIG_IGN)
    _import_ahead()
    try:
        function, arguments = pickle.load(sys.stdin.buffer)
    except EOFError:  # The parent was killed before it had a request.
        return Reply()
    return function(*arguments)


def call_store(verb: str, arguments: dict[str, Any]) -> Reply:
    """Calls the method of `Store` with that name."""
    reply = Reply()
    try:
        store = open_store(reply.notes.append)
        reply.result = getattr(store, verb)(**arguments)
    except Exception as error:  # MLflow passes on the errors of every database and HTTP library.
        reply.fault = explain(error)
    return reply


def follow_run(run: str, changeable: list[str], log_file: str) -> Reply:
    """`follow`, with the run's last status on standard input, and all output added to the log."""
    with open(log_file, "ab") as log:
        for output in (1, 2):
            os.dup2(log.fileno(), output)
    return follow(RunFolder.at(run), changeable, sys.stdin)


def follow(folder: RunFolder, changeable: list[str], launcher: TextIO) -> Reply:
    """Sends a run to MLflow as it goes on, and outlasts any fault until it has ended.

    When the run ends, the launcher writes one of MLflow's statuses to the stream `launcher`, and closes it. A stream
    that closes without one means that the launcher was killed.
    """
    status = _wait_for_first_step(folder, launcher)
    reply = Reply()
    sender = None
    backlog = 0
    progress_shown_at = time.monotonic()
    while True:
        try:
            if sender is None:
                sender = RunSender(open_store(reply.notes.append), folder, changeable)
            backlog = sender.send_some_metrics()
            if status and not backlog:  # That emptied what was read earlier, and the run may have written more since.
                backlog = sender.send_some_metrics()
            # Without a launcher the run's lock is free, so a backlog is the next command's to send.
            if status == "" or (status and not backlog):
                sender.finish(status or "KILLED")
                return Reply(notes=reply.notes)
        except Exception as error:  # Whatever it was, a new sender goes on from the last step that arrived.
            sender = None
            backlog = 0
            if explain(error) != reply.fault:
                reply.fault = explain(error)
                print(reply.fault)
            if status is not None:
                return reply

        if backlog and time.monotonic() > progress_shown_at + _PROGRESS_SECONDS:
            print(f"{backlog:,} records of metrics are still to be sent.")  # The launcher waits while the log grows.
            progress_shown_at = time.monotonic()
        if status is None:
            status = _read_status(launcher, wait_seconds=0 if backlog else _POLL_SECONDS)


def open_store(notify: Callable[[str], None] = print) -> Store:
    """Connects to the store. This changes MLflow's environment variables, so it is not for the user's own process."""
    _set_variables()
    return Store(_import_mlflow(), notify)


def _import_ahead() -> None:
    """Imports what `open_store` will need, without touching the store. That will meet any fault again."""
    with suppress(Exception), quick_imports():
        _set_variables()
        _import_mlflow()
        if tracking_uri().startswith("sqlite:"):
            import_module("mlflow.store.tracking.sqlalchemy_store")


def _set_variables() -> None:
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # The next poll is the retry.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
    take_login_out_of_uri()


def save_model(module: Any, folder: Path, example: Any, metadata: dict[str, Any]) -> None:
    """Saves an MLflow model as an exported graph, which needs PyTorch and nothing of ours, and is no pickle."""
    torch_version = installed_versions()["torch"].partition("+")[0]
    _import_mlflow().pytorch.save_model(
        module,
        folder,
        input_example=example,
        pip_requirements=[f"torch=={torch_version}", "numpy"],
        metadata=metadata,
        serialization_format="pt2",
    )


def load_model(folder: Path) -> Any:
    """Loads what `save_model` wrote as a user would, with MLflow's `pyfunc`."""
    return _import_mlflow().pyfunc.load_model(str(folder))


def _import_mlflow() -> Any:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # It is read at import.
    import mlflow

    return mlflow


def _wait_for_first_step(folder: RunFolder, launcher: TextIO) -> str | None:
    """Only then are the run's settings final. Returns the status if the run ends first."""
    while True:
        status = _read_status(launcher, _POLL_SECONDS)
        if status is not None or _has_metrics(folder):
            return status


def _has_metrics(folder: RunFolder) -> bool:
    try:
        return folder.metrics.stat().st_size > 0
    except Exception:  # The file is not there yet, or its store is away, and each store has errors of its own.
        return False


def _read_status(launcher: TextIO, wait_seconds: float) -> str | None:
    """None while the run goes on."""
    readable, _, _ = select.select([launcher], [], [], wait_seconds)
    return launcher.read().strip() if readable else None


def _hide_credentials_in_output() -> None:
    sys.stdout = sys.stderr = _WithoutCredentials(sys.stderr)


class _WithoutCredentials(io.TextIOBase):
    """A stream that removes secrets from what it passes on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(without_credentials(text))
        self._stream.flush()
        return len(text)

"""Runs `core/tracking.py` beside a run."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from untaught.core.config import LAYOUT, OPERATIONAL
from untaught.core.run_folder import RunFolder
from untaught.core.storage import growing
from untaught.data_pipeline.errors import UserError
from untaught.launch.display import new_console
from untaught.launch.errors import RunStopped
from untaught.launch.processes import child_environment, module_command

_GRACE_SECONDS = 120


def ask_store(verb: str, **arguments: Any) -> str:
    """In a process of its own, as for a run, so that MLflow's settings and noise stay out of the caller's."""
    call = {"input": json.dumps({"verb": verb, **arguments}), "capture_output": True, "text": True}
    result = subprocess.run(module_command("untaught.core.tracking"), env=child_environment(), **call)  # type: ignore[call-overload]
    if result.returncode:
        raise UserError(f"MLflow answered: {result.stderr.strip().rpartition(chr(10))[2]}")
    return result.stdout.strip()


@contextmanager
def tracking(folder: RunFolder) -> Iterator[None]:
    command = module_command("untaught.core.tracking", folder.path, *LAYOUT, *OPERATIONAL)
    file = folder.logs / "mlflow.log"
    with growing(file) as log, log.local.open("ab") as output:
        tracker = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=child_environment(),
            start_new_session=True,
        )
        status = b"FAILED"
        try:
            yield
            status = b"FINISHED"
        except (RunStopped, KeyboardInterrupt):
            status = b"KILLED"
            raise
        finally:
            try:
                tracker.communicate(status, timeout=_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                tracker.kill()
            if tracker.wait():
                new_console().print(
                    f"MLflow did not get the whole run (see {file}). Nothing is lost: repeat the command to send it."
                )

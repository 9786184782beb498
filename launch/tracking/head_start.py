"""Starts MLflow's process, if possible long before it is known what that will have to do.

MLflow takes two seconds of a core to import. A command has a core to spare while it imports PyTorch, and none once it
works. So this module must not import PyTorch.
"""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from untaught.launch.base.processes import ChildProcess

_waiting: list[ChildProcess] = []


@contextmanager
def starting_mlflow_early() -> Iterator[None]:
    """Starts the process for a `take_process` in the block. If none takes it, it is killed and leaves nothing."""
    with _start_process() as process:
        _waiting.append(process)
        try:
            yield
        finally:
            _waiting.clear()


def take_process() -> ChildProcess:
    """A process that runs `mlflow_process.serve`, and waits for its request."""
    return _waiting.pop() if _waiting else _start_process()


def _start_process() -> ChildProcess:
    return ChildProcess(
        "untaught.launch.tracking.mlflow_process:serve",
        name="MLflow's process",
        stdin=subprocess.PIPE,
        own_session=True,
        orphan_signal=None,  # It sees its input close, and marks a run as killed before it ends.
    )

"""When the present command began, which is what `--time` counts from."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_started_at: ContextVar[float] = ContextVar("started_at")


@contextmanager
def starting_command() -> Iterator[None]:
    """Marks the start of a command. The command line marks it before its imports, and its verb then changes nothing."""
    token = _started_at.set(command_start())
    try:
        yield
    finally:
        _started_at.reset(token)


def command_start() -> float:
    """The `time.time()` at which the present command began. Outside of any command, that is now."""
    return _started_at.get(time.time())

"""One command at a time in a run folder. Neither kind of lock outlives a killed process."""

import os
import signal
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from untaught.core.storage import naming_write_errors, repeating
from untaught.data_pipeline.errors import UserError
from untaught.data_pipeline.stores import is_remote

LOCK = ".lock"
_HEARTBEAT_SECONDS = 2
_DEAD_AFTER_SECONDS = 15


def exclusively(folder: Path) -> AbstractContextManager[None]:
    return _lease(folder) if is_remote(folder) else _file_lock(folder)


def _taken(folder: Path) -> UserError:
    return UserError(f"Another command is training {folder}. Wait for it, or choose another --out.")


@contextmanager
def _file_lock(folder: Path) -> Iterator[None]:
    lock, existed = FileLock(folder / LOCK, blocking=False), folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise _taken(folder) from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    try:
        yield
    finally:
        if not existed and [entry.name for entry in folder.iterdir()] == [LOCK]:  # refused before it began
            with suppress(OSError):
                (folder / LOCK).unlink()
                folder.rmdir()
        lock.release()


@contextmanager
def _lease(folder: Path) -> Iterator[None]:
    """The holder keeps changing the lock's contents. Contents that stand still belong to a dead one."""
    file, owner = folder / LOCK, uuid.uuid4().hex.encode()

    def read() -> bytes | None:
        with suppress(FileNotFoundError):
            return file.read_bytes()
        return None

    def beat() -> None:
        file.write_bytes(owner + uuid.uuid4().hex.encode())

    def is_ours() -> bool:
        return (read() or b"").startswith(owner)

    def hold() -> None:
        if is_ours():
            beat()
        else:  # this process stalled for so long that another took over
            os.kill(os.getpid(), signal.SIGTERM)

    with naming_write_errors(file):
        seen, deadline = read(), time.monotonic() + _DEAD_AFTER_SECONDS
        while seen is not None and time.monotonic() < deadline:
            time.sleep(0.5)
            if (now := read()) not in (seen, None):
                raise _taken(folder)
            seen = now
        beat()
        time.sleep(1)  # of two commands that start together, the later writer wins
        if not is_ours():
            raise _taken(folder)
    try:
        with repeating(hold, _HEARTBEAT_SECONDS):
            yield
    finally:
        if is_ours():
            file.unlink()

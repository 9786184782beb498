"""Tells a fault of the storage from a bug, and turns it into a message for the user."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

from untaught.data_pipeline.base.errors import UserError

# These say that the machine or its network file system is in trouble, so they end the command.
NOT_THE_FILES_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN)


class StoreUnavailable(OSError):
    """An object store kept failing. It wraps whichever type the store's client raised, and is not retried again."""


def is_storage_fault(error: BaseException | None) -> bool:
    """Whether a disk or a store caused this error, also where it has already been worded for the user."""
    if isinstance(error, UserError):
        return is_storage_fault(error.__cause__)
    return isinstance(error, OSError | SafetensorError) or type(error).__module__.startswith("botocore")


def reason_of(error: BaseException) -> str:
    """What went wrong, without an error number or a closing full stop."""
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return str(reason).rstrip(".")


@contextmanager
def naming_errors(message: Callable[[Exception], str]) -> Iterator[None]:
    """Raises a `UserError` with `message(error)` in the place of a storage fault. Other errors pass."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if is_storage_fault(error):
            raise UserError(message(error)) from error
        raise

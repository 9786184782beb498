"""Local paths and fsspec URLs behind the few calls that reading data needs."""

import os
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar
from urllib.parse import urlsplit

from untaught.data_pipeline.errors import UserError

Result = TypeVar("Result")
_PAUSES = (0.2, 1.0, 3.0, 10.0, 30.0)  # seconds between tries, on top of the store's own retries
_FINAL = (FileNotFoundError, PermissionError, IsADirectoryError, UserError)


def is_remote(location: str | os.PathLike[str]) -> bool:
    return "://" in str(location)


def canonical(location: str | os.PathLike[str]) -> str:
    """Means the same in any working directory."""
    if not is_remote(location):
        return os.path.realpath(os.path.expanduser(location))
    parts = urlsplit(str(location))
    if parts.password or (parts.query and parts.scheme.startswith("http")):
        raise UserError(
            f"The address at {parts.hostname} has a password or a query, which would be saved with the run. "
            "Give credentials through the store's own configuration or environment variables."
        )
    return str(location).rstrip("/")


def store_of(location: str) -> tuple[Any, str]:
    """The file system, and the location's name in it."""
    import fsspec

    try:
        return fsspec.core.url_to_fs(location, use_listings_cache=False)
    except (ValueError, ImportError) as error:
        raise UserError(f"Cannot open {location}: {error}") from None


def patiently(work: Callable[[], Result], location: str) -> Result:
    """A store that does not answer says nothing about the file, so that ends in an error and never in a bad file."""
    for pause in (*_PAUSES, None):
        try:
            return work()
        except _FINAL:
            raise
        except Exception as error:  # stores raise types of their own
            if pause is None or not is_remote(location) or "Credential" in type(error).__name__:
                raise UserError(f"Cannot read {location}: {error}") from error
            time.sleep(pause)
    raise AssertionError


def download(location: str, start: int | None = None, end: int | None = None) -> bytes:
    store, name = store_of(location)
    return patiently(lambda: store.cat_file(name, start=start, end=end), location)


def open_file(location: str, **remote_options: Any) -> IO[bytes]:
    if not is_remote(location):
        return open(location, "rb")
    store, name = store_of(location)
    return store.open(name, "rb", **remote_options)


def version_of(about: dict[str, Any]) -> str:
    """From a store's description of a file: its size, and whatever changes when it is rewritten."""
    mark = next((about[key] for key in ("ETag", "etag", "mtime", "LastModified", "created") if key in about), "")
    return f"{about['size']}:{mark}"

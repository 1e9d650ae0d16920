"""Local and cloud storage paths."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fsspec.config
from etils import epath
from etils.epath.gpath import PosixGPath

from biat_tsc.utils.errors import TransientError, UserError, call_with_retries, is_transient

# gcsfs would cache directory listings indefinitely, and miss other hosts' writes and deletions.
fsspec.config.conf.setdefault("gs", {})["use_listings_cache"] = False


def _add_retries(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def wrapper(path: PosixGPath, *args: Any, **kwargs: Any) -> Any:
        return call_with_retries(lambda: method(path, *args, **kwargs), path)

    return wrapper


class RemotePath(PosixGPath):
    """A cloud storage path whose idempotent operations are retried, as are its children's."""

    exists = _add_retries(PosixGPath.exists)
    stat = _add_retries(PosixGPath.stat)
    mkdir = _add_retries(PosixGPath.mkdir)
    unlink = _add_retries(PosixGPath.unlink)
    read_bytes = _add_retries(PosixGPath.read_bytes)
    read_text = _add_retries(PosixGPath.read_text)
    write_bytes = _add_retries(PosixGPath.write_bytes)
    write_text = _add_retries(PosixGPath.write_text)


def is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in str(path)


def resolve_path(path: str | os.PathLike[str]) -> epath.Path:
    """Returns a `RemotePath` for a URL, and otherwise an absolute path with `~` expanded."""
    if is_remote(path):
        return RemotePath(epath.Path(path))
    return epath.Path(Path(path).expanduser().absolute())


@contextlib.contextmanager
def annotate_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Adds `path` to an OSError that has no file name, and wraps one that is transient."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = os.fspath(path)
        if is_transient(error):
            raise TransientError(f"{error}. Run the command again.") from error
        raise


def check_free_space(directory: Path, required_bytes: int, purpose: str, setting: str) -> None:
    """Raises UserError if the file system of `directory` has less than `required_bytes` free.

    The message names the data as `purpose`, and `setting` as the option that relocates it.
    """
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise UserError(
            f"{directory} has {free_bytes / 1e6:,.0f} MB free, and needs "
            f"{required_bytes / 1e6:,.0f} MB for {purpose}. Free some space, or set {setting} to a "
            "directory on a larger disk."
        )

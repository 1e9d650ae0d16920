"""Atomic writes of files and directories: a failure leaves the destination as it was."""

import contextlib
import json
import os
import shutil
import signal
import stat
import sys
import threading
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import filelock
import xxhash

from biat_tsc.utils.errors import UserError
from biat_tsc.utils.paths import annotate_write_errors

# Entries of a transaction directory.
STAGED, BACKUP, JOURNAL, LOCK = "staged", "backup", "journal.json", "lock"


@contextlib.contextmanager
def stage_file(destination: Path, fsync: bool = False) -> Iterator[Path]:
    """Yields a temporary path, which replaces `destination` when the block succeeds.

    Args:
        destination: A local file. Other processes may write it concurrently.
        fsync: Whether to flush the contents to the disk before the rename.
    """
    temporary_path = destination.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with annotate_write_errors(destination):
            yield temporary_path
            if fsync:
                _fsync_file(temporary_path)
            temporary_path.replace(destination)
    except OSError as error:
        if error.filename == str(temporary_path):
            raise OSError(error.errno, error.strerror, str(destination)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(destination: Path, contents: bytes, fsync: bool = False) -> None:
    """Writes `contents` through `stage_file`."""
    with stage_file(destination, fsync) as temporary_path:
        temporary_path.write_bytes(contents)


@contextlib.contextmanager
def stage_directory(
    destination: Path,
    select_replaced: Callable[[set[str]], Collection[str]],
    manifest_name: str | None = None,
) -> Iterator[Path]:
    """Yields an empty directory, whose entries move to `destination` when the block succeeds.

    A new `destination` appears in one rename. An existing one keeps its inode, since it may be a
    mount point or a working directory: the replaced entries are renamed out before any staged
    entry is renamed in, so the two never mix. An exception or SIGTERM rolls the renames back, and
    after SIGKILL the next call does, unless that would delete a file added or modified since.

    Args:
        destination: A local directory, which need not exist.
        select_replaced: Takes the names in `destination` and returns those to remove, or raises
            to refuse the destination. It is called before the block, with the lock held.
        manifest_name: The entry that marks a complete directory: removed first, and added last.

    Raises:
        UserError: If `destination` is a file, another process is writing it, a staged entry would
            overwrite one that `select_replaced` did not return, or a rollback is refused.
    """
    destination = destination.resolve()
    if destination.exists() and not destination.is_dir():
        raise UserError(f"{destination} is a file, but the output must be a directory.")
    name = f".biat-tsc-{xxhash.xxh32_hexdigest(os.fsencode(destination.name))}.part"
    is_new = not destination.exists()
    transaction = (destination.parent if is_new else destination) / name
    with _exit_on_sigterm(), _open_transaction(transaction, destination):
        existing_names = set() if is_new else {x.name for x in destination.iterdir()} - {name}
        replaced_names = existing_names & set(select_replaced(existing_names))
        yield transaction / STAGED
        if is_new:
            (transaction / STAGED).rename(destination)
        else:
            _commit_entries(transaction, destination, replaced_names, manifest_name)


@contextlib.contextmanager
def _open_transaction(transaction: Path, destination: Path) -> Iterator[None]:
    """Locks `transaction`, and rolls back what a killed process or the block leaves in it."""
    transaction.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(transaction / LOCK).acquire(blocking=False)
    except filelock.Timeout as error:
        raise UserError(f"Another process is writing {destination}.") from error
    try:
        with lock:
            _roll_back(transaction, destination)
            try:
                (transaction / STAGED).mkdir()
                (transaction / BACKUP).mkdir()
                yield
            finally:
                _roll_back(transaction, destination)
                (transaction / LOCK).unlink(missing_ok=True)
    finally:
        with contextlib.suppress(OSError):  # Not empty if another process has locked it since.
            transaction.rmdir()


def _commit_entries(
    transaction: Path, destination: Path, replaced_names: set[str], manifest_name: str | None
) -> None:
    staged_names = {x.name for x in (transaction / STAGED).iterdir()}
    for name in sorted(staged_names - replaced_names):
        if os.path.lexists(destination / name):
            raise UserError(f"{destination} already holds {name}: choose another directory.")
    removed = sorted(replaced_names, key=lambda name: name != manifest_name)
    added = sorted(staged_names, key=lambda name: name == manifest_name)
    for path in (transaction / STAGED).iterdir():
        if removed and path.is_file():  # The backup is deleted, so a power loss must not hit both.
            _fsync_file(path)
    files = _stat_files(transaction / STAGED, added)
    journal = json.dumps({"removed": removed, "added": added, "files": files})
    write_atomically(transaction / JOURNAL, journal.encode(), fsync=True)
    for name in removed:
        (destination / name).rename(transaction / BACKUP / name)
    for name in added:
        (transaction / STAGED / name).rename(destination / name)
    (transaction / JOURNAL).unlink()  # The commit point.


def _roll_back(transaction: Path, destination: Path) -> None:
    """Undoes the renames of an unfinished commit, and empties `transaction`. Idempotent."""
    if (transaction / JOURNAL).exists():
        journal = json.loads((transaction / JOURNAL).read_bytes())
        added = [x for x in journal["added"] if not os.path.lexists(transaction / STAGED / x)]
        removed = [x for x in journal["removed"] if os.path.lexists(transaction / BACKUP / x)]
        for name, status in _stat_files(destination, {*added, *removed}).items():
            if journal["files"].get(name) != status:
                raise UserError(
                    f"{destination / name} was added or modified after an interrupted write to "
                    f"{destination}. Move it elsewhere and repeat the command, or choose another "
                    "directory."
                )
        for name in reversed(added):
            if os.path.lexists(destination / name):
                (destination / name).rename(transaction / STAGED / name)
        for name in reversed(removed):
            (transaction / BACKUP / name).rename(destination / name)
        (transaction / JOURNAL).unlink()
    for path in transaction.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != LOCK:
            path.unlink()


def _stat_files(directory: Path, names: Collection[str]) -> dict[str, list[int]]:
    """Returns [size, mtime] by relative path, for each file or link at or below `names`."""
    entries = [directory / name for name in sorted(names) if os.path.lexists(directory / name)]
    paths = (path for entry in entries for path in (entry, *entry.rglob("*")))
    return {
        str(path.relative_to(directory)): [status.st_size, status.st_mtime_ns]
        for path in paths
        if not stat.S_ISDIR((status := path.lstat()).st_mode)
    }


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Raises SystemExit on SIGTERM, whose default action would skip `finally` blocks."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        if is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield


def _fsync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())

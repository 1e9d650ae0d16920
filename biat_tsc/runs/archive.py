"""Preserves what a run would overwrite, in earlier/: its previous versions, and users' edits."""

import io
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from etils import epath

from biat_tsc.runs.directory import (
    ARCHIVE_DIRECTORY,
    CONFIG_FILE,
    EVENTS_PREFIX,
    OUTPUT_FILES,
    PREDICTIONS_BACKUP_FILE,
    PREDICTIONS_FILE,
    RESULTS_FILE,
    WORKING_DIRECTORY_FILE,
    RunDirectory,
    encode_text,
)
from biat_tsc.runs.predictions import Prediction, write_csv

log = logging.getLogger(__name__)


def archive_run(directory: RunDirectory, copies: Mapping[str, bytes]) -> None:
    """Moves the run to earlier/N, which is a run directory too. An interrupted move can resume.

    Args:
        directory: The run's directory.
        copies: Contents by file name, for the files that also stay in `directory`.
    """
    number = max(_list_version_numbers(directory), default=1)
    if (archived := _open_version(directory, number)).has_file(CONFIG_FILE):
        archived = _open_version(directory, number + 1)
    archived.path.mkdir(parents=True, exist_ok=True)
    for name, contents in copies.items():
        if not archived.has_file(name):  # An interrupted move wrote it while the run was complete.
            archived.write(name, contents, fsync=True)
    if has_edited_predictions(directory):
        _warn_about_edits(archived.path / PREDICTIONS_FILE)
    events = [file.name for file in directory.path.glob(f"{EVENTS_PREFIX}.out.*")]
    hidden = PREDICTIONS_BACKUP_FILE, WORKING_DIRECTORY_FILE
    # Moving results.json marks the run as unfinished, and moving config.json completes the archive.
    for name in (RESULTS_FILE, *OUTPUT_FILES, *hidden, *events, CONFIG_FILE):
        if directory.has_file(name):
            # The name is in use if a move was interrupted and the same run then finished again.
            (directory.path / name).rename(_find_unused_path(archived.path / name))
    log.info("Updating the run. Its previous version is in %s", archived.path)


def list_archived_runs(directory: RunDirectory) -> Iterator[RunDirectory]:
    """Returns the run's previous versions, oldest first."""
    return (_open_version(directory, number) for number in _list_version_numbers(directory))


def find_replaced_tables(directory: RunDirectory) -> list[epath.Path]:
    """Returns the unedited predictions that a continued run has replaced without an update."""
    prefix = Path(PREDICTIONS_BACKUP_FILE).stem
    names = sorted(x for x in directory.list_names(ARCHIVE_DIRECTORY) if x.startswith(prefix))
    return [directory.path / ARCHIVE_DIRECTORY / name for name in names]


def write_predictions(directory: RunDirectory, predictions: Iterable[Prediction]) -> None:
    """Writes predictions.csv and its backup.

    A file that a user has edited stays if the predictions are unchanged. Otherwise it is archived.
    """
    write_csv(predictions, text := io.StringIO())
    table = encode_text(text.getvalue())
    directory.write(WORKING_DIRECTORY_FILE, os.fsencode(Path.cwd()))
    backup = directory.read_optional(PREDICTIONS_BACKUP_FILE)
    if directory.read_optional(PREDICTIONS_FILE) not in (None, table, backup):
        if table == backup:
            file = directory.path / PREDICTIONS_FILE
            log.warning("%s has been edited; not overwriting it.", file)
            return
        if backup is not None:  # Edits can be recovered only against the table that they changed.
            archive_file(directory, PREDICTIONS_BACKUP_FILE)
        _warn_about_edits(archive_file(directory, PREDICTIONS_FILE))
    directory.write(PREDICTIONS_FILE, table)
    directory.write(PREDICTIONS_BACKUP_FILE, table)


def load_working_directory(directory: RunDirectory) -> Path:
    """Returns the base of the paths in predictions.csv, or the current directory if it is gone."""
    stored = directory.read_optional(WORKING_DIRECTORY_FILE)
    return path if stored and (path := Path(os.fsdecode(stored))).is_dir() else Path.cwd()


def get_unedited_file_name(directory: RunDirectory) -> str:
    """Returns the name of the file that holds the predictions as the run wrote them."""
    has_backup = directory.has_file(PREDICTIONS_BACKUP_FILE)
    return PREDICTIONS_BACKUP_FILE if has_backup else PREDICTIONS_FILE


def has_edited_predictions(directory: RunDirectory) -> bool:
    table = directory.read_optional(PREDICTIONS_FILE)
    return table is not None and table != directory.read(get_unedited_file_name(directory))


def archive_file(directory: RunDirectory, name: str, contents: bytes | None = None) -> epath.Path:
    """Saves `contents`, by default those of the file `name`, in earlier/. Returns the new path."""
    archive = RunDirectory(directory.path / ARCHIVE_DIRECTORY)
    archive.path.mkdir(exist_ok=True)
    path = _find_unused_path(archive.path / name)
    archive.write(path.name, directory.read(name) if contents is None else contents, fsync=True)
    return path


def _open_version(directory: RunDirectory, number: int) -> RunDirectory:
    return RunDirectory(directory.path / ARCHIVE_DIRECTORY / str(number))


def _list_version_numbers(directory: RunDirectory) -> list[int]:
    """They need not be consecutive, since a user may delete any version."""
    return sorted(int(x) for x in directory.list_names(ARCHIVE_DIRECTORY) if x.isdecimal())


def _find_unused_path(path: epath.Path) -> epath.Path:
    numbered = (path.with_name(f"{path.stem}-{n}{path.suffix}") for n in itertools.count(2))
    return next(x for x in itertools.chain([path], numbered) if not x.exists())


def _warn_about_edits(archived_path: epath.Path) -> None:
    log.warning(
        "%s differs from what this run writes, and is archived as %s. To use its corrections as "
        "annotations, pass that file to --labeled.",
        PREDICTIONS_FILE,
        archived_path,
    )

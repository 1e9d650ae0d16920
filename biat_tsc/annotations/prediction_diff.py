"""Finds a user's corrections by comparing an edited table of predictions with the original."""

import csv
import io
import logging
import os
import unicodedata
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from biat_tsc.annotations.annotation import Annotation, format_fingerprint
from biat_tsc.annotations.store import AnnotationStore, Row
from biat_tsc.data.classes import UNAMBIGUOUS_OOD_LABEL, Classes, is_same_label, warn_of_respellings
from biat_tsc.data.names import format_names
from biat_tsc.data.readers.directories import resolve_real_paths
from biat_tsc.data.readers.lists import read_rows, unescape_cell
from biat_tsc.runs import archive
from biat_tsc.runs.directory import (
    CONFIG_FILE,
    PREDICTIONS_BACKUP_FILE,
    PREDICTIONS_FILE,
    RunDirectory,
)
from biat_tsc.runs.predictions import ACCEPT, UNKNOWN
from biat_tsc.runs.target_snapshot import load_manifest
from biat_tsc.utils.errors import UserError

PLAIN_LIST_HINT = (
    "Give only the rows that you have checked, with only the columns `path` and `label`."
)

log = logging.getLogger(__name__)


class OriginalPredictions:
    """A run's predictions as it wrote them: the current ones, or those in `replaced_file`."""

    def __init__(self, directory: RunDirectory, replaced_file: Any = None):
        self.directory, self.classes = directory, Classes(directory.load_metadata().classes)
        file: Any = replaced_file or directory.path / archive.get_unedited_file_name(directory)
        is_unedited = replaced_file or directory.has_file(PREDICTIONS_BACKUP_FILE)
        self.rows = _read_exact_rows(file) if is_unedited else read_rows(file)
        self.base_directory = archive.load_working_directory(directory)
        self._by_path = dict(zip(self._resolve_paths(self.rows), self.rows, strict=True))
        # The reader of edited tables strips white space from each cell.
        for path, row in list(self._by_path.items()):
            self._by_path.setdefault(path.strip(), row)

    def measure_similarity(self, rows: list[Row]) -> tuple[float, int]:
        """Returns the fraction of rows with this table's confidence, and the unedited row count.

        The first identifies a copy's version. The second breaks the tie between versions that
        differ only in `--precision`, whose statuses would otherwise pass for edits.
        """
        pairs = [(row, original) for row, original in self._pair_rows(rows) if original]
        same_count = sum(_extract_digits(old) == _extract_digits(row) for row, old in pairs)
        unedited_count = sum(not self._find_correction(row, original) for row, original in pairs)
        return same_count / max(len(rows), 1), unedited_count

    def find_corrected_labels(self, rows: list[Row]) -> dict[str, str]:
        """Returns the corrected labels, by this table's paths.

        Raises:
            UserError: If `rows` is truncated, or corrects an image in two ways.
        """
        labels: dict[str, str] = {}
        pairs = self._pair_rows(rows)
        _check_last_row(pairs)
        for row, original in pairs:
            if original and (label := self._find_correction(row, original)):
                first = labels.setdefault(original["path"], label)
                if not is_same_label(first, label, self.classes):
                    raise UserError(
                        f"{original['path']} has two corrections: {first!r}, and {label!r}. "
                        "Keep one."
                    )
        warn_of_respellings((row["label"] for row in rows), self.classes)
        if unmatched := [row["path"] for row, original in pairs if row["label"] and not original]:
            message = "Skipping rows that are not among the run's images: %s."
            log.warning(message, format_names(unmatched))
        return labels

    def find_annotations(self, rows: list[Row]) -> list[Annotation]:
        """Returns the corrections, with fingerprints if known: the images may have moved."""
        labels = self.find_corrected_labels(rows)
        manifest = load_manifest(self.directory) if labels else {}
        keys = {x: format_fingerprint(manifest[x].digest.encode()) for x in labels if x in manifest}
        return [
            Annotation(str(self.base_directory / x), label, keys.get(x, ""))
            for x, label in labels.items()
        ]

    def _pair_rows(self, rows: list[Row]) -> list[tuple[Row, Row | None]]:
        """Pairs each of `rows` with this table's row for the same image."""
        return [*zip(rows, map(self._by_path.get, self._resolve_paths(rows)), strict=True)]

    def _find_correction(self, row: Row, original: Row) -> str:
        """Returns "" for none. A changed status confirms a label or marks an OOD image."""
        if row["label"] and not is_same_label(row["label"], original["label"], self.classes):
            return row["label"]
        if (status := row.get("status", "").lower()) == original.get("status"):
            return ""
        return {ACCEPT: row["label"], UNKNOWN: UNAMBIGUOUS_OOD_LABEL}.get(status, "")

    def _resolve_paths(self, rows: Iterable[Row]) -> list[str]:
        paths = resolve_real_paths(str(self.base_directory / row["path"]) for row in rows)
        return [unicodedata.normalize("NFC", path) for path in paths]


def find_corrections(file: Path, directory: RunDirectory) -> list[Annotation] | None:
    """Returns the edits in a table of predictions or in its copy, or None for a plain list.

    Args:
        file: The table that `data.labeled` names.
        directory: The run, against whose current and archived predictions a copy is compared.

    Raises:
        UserError: If `file` holds predictions whose original cannot be found.
    """
    parent = RunDirectory(file.parent)
    is_in_place = file.name == PREDICTIONS_FILE and _has_predictions(parent)
    try:
        rows = read_rows(file)
    except UserError:
        if is_in_place:
            raise
        return None
    columns = set(rows[0]) if rows else set()
    has_own_format = is_in_place or {"status", "runner_up"} <= columns
    if not (has_own_format or "confidence" in columns):
        return None
    versions = [parent] if is_in_place else [directory, *archive.list_archived_runs(directory)]
    tables: Iterable[OriginalPredictions]
    tables = (OriginalPredictions(x) for x in versions if _has_predictions(x))
    if not is_in_place and directory.has_file(CONFIG_FILE):
        files = archive.find_replaced_tables(directory)
        tables = chain(tables, (OriginalPredictions(directory, x) for x in files))
    table = max(tables, key=lambda x: x.measure_similarity(rows), default=None)
    if table and (is_in_place or table.measure_similarity(rows)[0] > 0.5):
        return _drop_superseded(table.find_annotations(rows), table.directory, directory)
    if has_own_format:
        raise UserError(
            f"{file} holds predictions, but not those of {directory.path}, so your corrections "
            f"cannot be distinguished from the predicted labels. {PLAIN_LIST_HINT}"
        )
    return None


def _has_predictions(directory: RunDirectory) -> bool:
    return directory.has_file(PREDICTIONS_BACKUP_FILE) and directory.has_file(CONFIG_FILE)


def _drop_superseded(
    corrections: list[Annotation], origin: RunDirectory, directory: RunDirectory
) -> list[Annotation]:
    """Drops the corrections of `origin` that a later version applied and the user then changed."""
    candidates = *archive.list_archived_runs(directory), directory
    versions = [x for x in candidates if x.has_file(CONFIG_FILE)]
    paths = [os.path.realpath(x.path) for x in versions]
    if (path := os.path.realpath(origin.path)) not in paths:
        return corrections
    later_versions = versions[paths.index(path) + 1 :]
    applied = {pair for x in later_versions for pair in x.load_metadata().annotations.items()}
    stored = {(x.fingerprint, x.label) for x in AnnotationStore(directory).load_annotations()}
    outdated = applied - stored
    if superseded := [x.path for x in corrections if (x.fingerprint, x.label) in outdated]:
        message = "Skipping corrections that were changed or withdrawn: %s."
        log.warning(message, format_names(superseded))
    return [x for x in corrections if (x.fingerprint, x.label) not in outdated]


def _read_exact_rows(file: Any) -> list[Row]:
    """Reads a table that nobody has edited, keeping all white space in its cells."""
    lines = io.StringIO(file.read_bytes().decode(), newline="")
    return [{k: unescape_cell(x) for k, x in row.items()} for row in csv.DictReader(lines)]


def _check_last_row(pairs: list[tuple[Row, Row | None]]) -> None:
    """Refuses a table that ends within a label, whose first letters would create a class."""
    row, original = pairs[-1] if pairs else ({}, None)
    if not original or row["label"] in ("", original["label"]):
        return
    if row.get("confidence") == "" and original["label"].startswith(row["label"]):
        raise UserError(
            f"The predictions look truncated: their last row, {row['path']}, has the label "
            f"{row['label']!r} and no confidence. Complete or delete that row."
        )


def _extract_digits(row: Row) -> str:
    """Returns the confidence's digits, whatever a spreadsheet did to the point and the zeros."""
    return "".join(filter(str.isdigit, row.get("confidence", ""))).strip("0")

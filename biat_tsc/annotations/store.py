"""The files that store a run's annotations and its audit sample: answers.csv and audit.json."""

import contextlib
import io
import json
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from filelock import FileLock

from biat_tsc.annotations.annotation import (
    Annotation,
    TargetAnnotations,
    format_fingerprint,
    hash_target,
)
from biat_tsc.data.names import format_names, is_fingerprint
from biat_tsc.data.readers.directories import resolve_real_paths
from biat_tsc.data.readers.lists import read_headings_and_rows
from biat_tsc.runs import archive
from biat_tsc.runs.directory import (
    ANNOTATIONS_BACKUP_FILE,
    ANNOTATIONS_FILE,
    ANNOTATIONS_LOCK_FILE,
    ARCHIVE_DIRECTORY,
    AUDIT_FILE,
    AuditSample,
    RunDirectory,
    encode_text,
)
from biat_tsc.runs.migration import migrate_audit_sample
from biat_tsc.runs.predictions import write_table
from biat_tsc.runs.target_snapshot import load_digests
from biat_tsc.utils.paths import is_remote

COLUMNS = ("path", "label", "fingerprint", "listed_path", "listed")  # Of `Annotation`'s fields.
OWN_COLUMNS = {"fingerprint", "listed"}  # No list has both, not even the output of `suggest`.

Row = dict[str, str]

log = logging.getLogger(__name__)


class AnnotationStore:
    """Each change is a read-modify-write under a file lock, so concurrent writers lose nothing."""

    def __init__(self, directory: RunDirectory):
        self.directory = directory
        self.file: Any = directory.path / ANNOTATIONS_FILE
        # The labeling page reads the file at every request, and it rarely changes.
        self._cache: tuple[bytes, list[str], list[Row]] = b"", [], []

    def load_annotations(self) -> list[Annotation]:
        return [_parse_row(row) for row in self._load_rows()[0] if row["label"]]

    def add_annotations(self, annotations: Collection[Annotation]) -> None:
        """Overwrites an image's existing line, except where the annotation's cells are empty."""
        with self._edit_rows() as rows:
            _update_rows(rows, annotations)

    def merge_annotations(
        self, annotations: Collection[Annotation], snapshot: Collection[Annotation]
    ) -> None:
        """Adds the annotations that are new since `snapshot` was read.

        Lines that the labeling page or the user has changed meanwhile are not overwritten. With
        nothing to add, it still brings the backup up to date with the user's edits.
        """
        previous = set(snapshot)
        added = [x for x in annotations if x not in previous]
        if not (added or self.file.exists() or self._has_backup()):
            return
        with self._edit_rows() as rows:
            changed = {_parse_row(row) for row in rows if row["label"]} ^ previous
            keys = {annotation.fingerprint or annotation.path for annotation in changed}
            _update_rows(rows, [x for x in added if keys.isdisjoint((x.fingerprint, x.path))])

    def remove_annotation(self, annotation: Annotation) -> None:
        keys = annotation.fingerprint, annotation.path
        with self._edit_rows() as rows:
            rows[:] = [row for row in rows if _get_key(row) not in keys]

    def build_archive_files(self) -> dict[str, bytes]:
        """Returns answers.csv as config.json records it, and audit.json, for earlier/N."""
        audit = self.directory.read_optional(AUDIT_FILE)
        files = {} if audit is None else {AUDIT_FILE: audit}
        rows = self._load_recorded_rows()
        return files | ({ANNOTATIONS_FILE: _format_rows(rows)} if rows else {})

    def load_audit_sample(self, target_hash: str) -> AuditSample:
        """Returns the stored sample, or an empty one if it was drawn from another target."""
        stored = self.directory.read_json(AUDIT_FILE) if self.directory.has_file(AUDIT_FILE) else {}
        is_valid = stored.get("target") == target_hash
        return dict(migrate_audit_sample(stored["rows"])) if is_valid else {}

    def save_audit_sample(self, target_hash: str, sample: AuditSample) -> None:
        contents = json.dumps({"target": target_hash, "rows": [*sample.items()]})
        with self._create_lock():
            self.directory.write(AUDIT_FILE, contents)

    def sync_audit_sample(self, annotations: TargetAnnotations) -> None:
        """Saves an inherited audit sample, or deletes one that belongs to another target."""
        target_hash, file = hash_target(annotations.digests), self.directory.path / AUDIT_FILE
        if annotations.audit_sample and not self.directory.has_file(AUDIT_FILE):
            self.save_audit_sample(target_hash, annotations.audit_sample)
        elif self.directory.has_file(AUDIT_FILE) and not self.load_audit_sample(target_hash):
            log.warning(
                "The target images differ from those in %s. Discarding the audit sample; its "
                "annotations are now training labels.",
                file,
            )
            file.unlink()

    def _has_backup(self) -> bool:
        return self.directory.has_file(ANNOTATIONS_BACKUP_FILE)

    def _load_rows(self) -> tuple[list[Row], str]:
        """Returns the rows, and why they were completed from the backup, if they were.

        A deleted line withdraws its annotation. Another table written over the file does not,
        and neither does a write that stopped within a line.
        """
        if not self.file.exists():  # Without a backup, the run never had the file.
            return [] if self._has_backup() else self._load_recorded_rows(), ""
        contents = self.file.read_bytes()
        if self._has_backup() and not contents.endswith(b"\n"):
            backup = self.directory.read(ANNOTATIONS_BACKUP_FILE)
            if backup.startswith(contents) and not backup.startswith(contents + b"\n"):
                return self._load_baseline_rows(), "is truncated"
        if contents != self._cache[0]:
            self._cache = contents, *self._parse_file(self.file)
        columns, rows = self._cache[1], [*map(dict, self._cache[2])]
        if OWN_COLUMNS.issubset(columns):
            return rows, ""
        overwritten = {x.get(key) for x in rows if x["label"] for key in ("path", "fingerprint")}
        overwritten -= {"", None}
        baseline = self._load_baseline_rows()
        retained = [x for x in baseline if overwritten.isdisjoint((x["path"], _get_key(x)))]
        return [*retained, *rows], "lacks the column `fingerprint` or `listed`"

    def _load_baseline_rows(self) -> list[Row]:
        """Returns the rows as they were before the user's latest edits."""
        if self._has_backup():
            return self._parse_file(self.directory.path / ANNOTATIONS_BACKUP_FILE)[1]
        return self._load_recorded_rows()

    def _load_recorded_labels(self) -> Mapping[str, str]:
        metadata = self.directory.find_metadata()
        return metadata.annotations if metadata else {}

    def _load_recorded_rows(self) -> list[Row]:
        """Returns the annotations that the run was trained with."""
        labels = self._load_recorded_labels()
        digests = load_digests(self.directory) if labels else {}
        paths = {format_fingerprint(digest.encode()): path for path, digest in digests.items()}
        if labels and not paths and self._has_backup():
            paths = {_get_key(row): row["path"] for row in self._load_baseline_rows()}
        rows = [{"path": paths.get(k, k), "label": x, "fingerprint": k} for k, x in labels.items()]
        return self._resolve_paths(rows)

    def _parse_file(self, file: Any) -> tuple[list[str], list[Row]]:
        columns, rows = read_headings_and_rows(file)
        return columns, self._resolve_paths(rows)

    def _resolve_paths(self, rows: list[Row]) -> list[Row]:
        base = archive.load_working_directory(self.directory)
        paths = resolve_real_paths(os.path.join(base, row["path"]) for row in rows)  # noqa: PTH118
        return [row | {"path": path} for row, path in zip(rows, paths, strict=True)]

    @contextlib.contextmanager
    def _edit_rows(self) -> Iterator[list[Row]]:
        with self._create_lock():
            rows, defect = self._load_rows()
            backup = self.directory.read_optional(ANNOTATIONS_BACKUP_FILE)
            if defect:  # The file may hold more than rows.
                copy = archive.archive_file(self.directory, ANNOTATIONS_FILE)
                message = "%s %s. Keeping it as %s, and retaining all %d annotations."
                log.warning(message, self.file, defect, copy, sum(bool(x["label"]) for x in rows))
            if (before := _format_rows(rows)) != backup:
                self._report_edits(rows)
            yield rows
            contents = _format_rows(rows)
            if defect or contents != before or not self.file.exists():
                self.directory.write(ANNOTATIONS_FILE, contents, fsync=True)
                self._cache = contents, [*COLUMNS], rows
            if contents != backup:
                self.directory.write(ANNOTATIONS_BACKUP_FILE, contents, fsync=True)

    def _report_edits(self, rows: Sequence[Row]) -> None:
        """Logs the annotations that the user's edits remove, and ensures that a copy exists."""
        labels = {_get_key(row): row["label"] for row in rows if row["label"]}
        baseline = [row for row in self._load_baseline_rows() if row["label"]]
        pairs = [(x, labels.get(_get_key(x)) or labels.get(x["path"])) for x in baseline]
        if not (lost := [row for row, label in pairs if label != row["label"]]):
            return
        recorded = self._load_recorded_labels()
        if all(recorded.get(_get_key(row)) == row["label"] for row in lost):
            copy = f"The update copies them to {ARCHIVE_DIRECTORY}/N/{ANNOTATIONS_FILE}"
        else:
            file = archive.archive_file(self.directory, ANNOTATIONS_FILE, _format_rows(baseline))
            copy = f"They are in {file}"
        withdrawn_count = sum(label is None for _, label in pairs)
        counts = withdrawn_count, len(lost) - withdrawn_count, len(baseline)
        message = "%s withdraws %d and changes %d of %d annotations: %s. %s."
        log.warning(message, self.file, *counts, format_names([x["path"] for x in lost], 4), copy)

    def _create_lock(self) -> contextlib.AbstractContextManager[Any]:
        """On cloud storage the only writer is a run, which has locked the whole directory."""
        file = self.directory.path / ANNOTATIONS_LOCK_FILE
        return contextlib.nullcontext() if is_remote(file) else FileLock(file)


def _parse_row(row: Row) -> Annotation:
    path, listed_label = row["path"], row.get("listed", "")
    fingerprint = cell if is_fingerprint(cell := row.get("fingerprint", "")) else ""
    listed_path = listed_label and (row.get("listed_path") or path)  # The column is optional.
    return Annotation(path, row["label"], fingerprint, listed_path, listed_label)


def _update_rows(rows: list[Row], annotations: Collection[Annotation]) -> None:
    """Updates every line for each annotation's image, or appends one."""
    by_key: dict[str, list[Row]] = {}
    for row in rows:
        by_key.setdefault(_get_key(row), []).append(row)
    copied = _find_copied_rows(by_key, annotations)
    for annotation in annotations:
        lines = [*by_key.get(annotation.fingerprint, ()), *by_key.get(annotation.path, ())]
        lines = [row for row in lines if copied.get(row["path"]) is not row]
        lines += [copied[annotation.path]] if annotation.path in copied else []
        if not lines:
            rows.extend(lines := [{"path": annotation.path}])
        for row in lines:
            row.update((name, cell) for name, cell in zip(COLUMNS, annotation, strict=True) if cell)


def _find_copied_rows(
    by_key: dict[str, list[Row]], annotations: Collection[Annotation]
) -> dict[str, Row]:
    """Returns, by path, the lines that were copied for another image and kept their fingerprint."""
    images = {annotation.path: annotation.fingerprint for annotation in annotations}
    repeated = ((key, row) for key, rows in by_key.items() if len(rows) > 1 for row in rows)
    return {row["path"]: row for key, row in repeated if images.get(row["path"], key) != key}


def _format_rows(rows: Sequence[Row]) -> bytes:
    columns = list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)]))
    write_table(columns, (map(row.get, columns) for row in rows), text := io.StringIO())
    return encode_text(text.getvalue())


def _get_key(row: Row) -> str:
    """Returns the fingerprint, or else the path, which another image may have taken since."""
    return cell if is_fingerprint(cell := row.get("fingerprint", "")) else row["path"]

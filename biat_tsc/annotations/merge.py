"""Merges a run's stored annotations with those in `data.labeled`."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from biat_tsc.annotations import prediction_diff
from biat_tsc.annotations.annotation import Annotation, TargetIndex, format_fingerprint
from biat_tsc.annotations.store import AnnotationStore
from biat_tsc.config.fields import Config, apply_overrides
from biat_tsc.data.classes import Classes, get_label_name, is_same_label, parse_label
from biat_tsc.data.dataset import UNLABELED
from biat_tsc.data.names import format_names
from biat_tsc.data.readers import resolve_data_path
from biat_tsc.data.readers.directories import resolve_real_paths
from biat_tsc.data.readers.lists import get_parent_and_name
from biat_tsc.features.extraction import FeatureSplits
from biat_tsc.features.table import FeatureDataset
from biat_tsc.runs import directory as run_files
from biat_tsc.runs.directory import AuditSample, RunDirectory, RunMetadata
from biat_tsc.runs.target_snapshot import find_previous_digests
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.paths import resolve_path

log = logging.getLogger(__name__)


class AnnotationHistory(NamedTuple):
    """A run's annotations other than those in `data.labeled`."""

    stored: Sequence[Annotation] = ()
    corrections: Sequence[Annotation] = ()  # They override both `stored` and `data.labeled`.
    load_audit_sample: Callable[[str], AuditSample] = lambda target_hash: {}
    snapshot: Sequence[Annotation] = ()  # answers.csv as it was read.
    existing_run: RunDirectory | None = None  # The run that is being updated or resumed.

    @classmethod
    def from_metadata(cls, metadata: RunMetadata) -> Self:
        corrections = [Annotation("", label, key) for key, label in metadata.annotations.items()]
        return cls((), corrections, lambda target_hash: metadata.audit_sample)

    @property
    def labels(self) -> list[str]:
        return [x.label for x in (*self.stored, *self.corrections)]


def load_history(
    config: Config, directory: RunDirectory, is_labeler: bool
) -> tuple[Config, AnnotationHistory]:
    """Reads the annotations of the run in `directory`, or of the run that `config` repeats.

    Returns:
        `config`, without `data.labeled` if that is one of the run's own tables, and the history.

    Raises:
        UserError: If `data.labeled` holds predictions and the method is not a labeler.
    """
    store = AnnotationStore(directory)
    file = resolve_data_path(config.data.labeled, config.data.root)
    existing_run = directory if directory.has_file(run_files.CONFIG_FILE) else None
    corrections = prediction_diff.find_corrections(file, directory) if file.is_file() else None
    if not is_labeler:
        if corrections is not None:
            raise UserError(
                f"{file} holds predictions, which {config.method} would learn as true labels. "
                + prediction_diff.PLAIN_LIST_HINT
            )
        return config, AnnotationHistory(existing_run=existing_run)
    snapshot = store.load_annotations()
    history = AnnotationHistory(snapshot, (), store.load_audit_sample, snapshot, existing_run)
    if config.origin.file and not existing_run:  # A repeated run inherits the annotations.
        original = resolve_path(config.origin.file)
        metadata = RunMetadata.from_json(run_files.read_config_file(original))
        inherited = AnnotationHistory.from_metadata(metadata).corrections
        load_sample = AnnotationStore(RunDirectory(original.parent)).load_audit_sample
        if corrections is None and config.data.labeled == metadata.config.data.labeled:
            history = AnnotationHistory((), inherited, load_sample, snapshot)
        else:  # Another list is newer than the inherited annotations, and overrides them.
            history = AnnotationHistory(inherited, (), load_sample, snapshot)
    if corrections is not None:
        log.info("In %s, the %d edited rows count as annotations.", file, len(corrections))
        return clear_labeled(config), history._replace(corrections=corrections)
    # An interrupted update has already imported the edited predictions, and archived them.
    names = run_files.ANNOTATIONS_FILE, run_files.PREDICTIONS_FILE
    own_files = [os.path.realpath(directory.path / name) for name in names]
    is_own_file = store.file.exists() and os.path.realpath(file) in own_files
    return clear_labeled(config) if is_own_file else config, history


def clear_labeled(config: Config) -> Config:
    return apply_overrides(config, {"data.labeled": ""})


def merge_annotations(
    config: Config, splits: FeatureSplits, history: AnnotationHistory, is_labeler: bool
) -> dict[str, Annotation]:
    """Returns the target's annotations by fingerprint. A newer one replaces an older one.

    Raises:
        UserError: If annotations conflict, or if it is unclear which image one refers to.
    """
    digests, classes = splits.target.digests, Classes(splits.classes)
    all_lines = [
        Annotation(path, get_label_name(label, splits.classes), format_fingerprint(digest))
        for dataset in (splits.shots, splits.ood)
        for path, label, digest in compress(
            zip(resolve_real_paths(dataset.names), dataset.labels, dataset.digests, strict=True),
            np.isin(dataset.digests, digests),
        )
    ]
    target, lines = TargetIndex(splits.target.names, digests, classes), all_lines
    file = resolve_data_path(config.data.labeled, config.data.root)
    if splits.listed_fingerprints:
        lines = _resolve_lines(all_lines, file, splits, target, history)
    if not is_labeler:  # All of an image's labels are trained on, and the last is displayed.
        if changed := sorted(line.path for line in set(all_lines) - set(lines)):
            raise UserError(
                f"The contents of {format_names(changed, 4)} do not match their fingerprints in "
                f"{file}. Correct the paths, or delete the `fingerprint` column."
            )
        return {line.fingerprint: line for line in all_lines}
    previous = target.match_annotations(history.stored)
    merged = dict(previous)
    lines = [line._replace(listed_label=line.label, listed_path=line.path) for line in lines]
    for fingerprint, line in target.match_annotations(lines).items():
        old = merged.get(fingerprint)
        if not old or not is_same_label(line.listed_label, old.listed_label, classes):
            merged[fingerprint] = line
            continue
        merged[fingerprint] = old._replace(listed_path=line.listed_path)
        if not is_same_label(line.label, old.label, classes):
            log.warning("%s keeps %r, its later annotation.", old.path, old.label)
    merged |= target.match_annotations(history.corrections)
    if changed := [
        x.path for k, x in previous.items() if not is_same_label(x.label, merged[k].label, classes)
    ]:
        log.warning("%s changes %d annotations: %s.", file, len(changed), format_names(changed, 4))
    return merged


def _resolve_lines(
    lines: Sequence[Annotation],
    file: Path,
    splits: FeatureSplits,
    target: TargetIndex,
    history: AnnotationHistory,
) -> list[Annotation]:
    """Returns the lines of `file` with the fingerprints that they refer to, except stale ones.

    Each of `lines` has a real path, and the fingerprint of that path's current contents.
    """
    previous: dict[str, str] = {}
    labels: Mapping[str, str] = {}
    if run := history.existing_run:
        pairs = zip(target.paths, find_previous_digests(run, splits.target.names), strict=True)
        previous = {path: format_fingerprint(digest.encode()) for path, digest in pairs if digest}
        labels = run.load_metadata().annotations
    # A fingerprint depends on data.resize, so one from another run may match nothing here.
    current, classes = set(target.fingerprints), Classes(splits.classes)
    valid = {*current, *previous.values(), *(x.fingerprint for x in history.stored)} - {""}
    cells = splits.listed_fingerprints
    identified = dict(zip(resolve_real_paths(cells), cells.values(), strict=True))
    identified = {path: x for path, x in identified.items() if x in valid}
    unidentified = [line for line in lines if line.path not in identified]
    stale = _find_stale_lines(unidentified, history.stored, set(target.paths))

    def may_predate_change(path: str) -> bool:
        if Path(path).is_file():  # A user labels a file by its contents at that time.
            return file.stat().st_mtime_ns < Path(path).stat().st_ctime_ns
        return previous[path] in current  # An embedding's row is named as in the run.

    if ambiguous := [
        line.path
        for line in unidentified
        if line not in stale
        and previous.get(line.path, line.fingerprint) != line.fingerprint
        and not is_same_label(labels.get(line.fingerprint, ""), line.label, classes)
        and may_predate_change(line.path)
    ]:
        raise UserError(
            f"The contents of {format_names(ambiguous, 4)} have changed since the run, so the "
            f"labels in {file} could be for the old contents or the new. If for the new, run "
            "`adapt` once without --labeled. Otherwise restore the target first."
        )
    if stale:
        message = (
            "Skipping lines of %s that were applied before their paths changed contents (%d in "
            "all): %s. To apply them to the new contents, clear their `listed` cells in "
            "answers.csv."
        )
        log.warning(message, file, len(stale), format_names(sorted(line.path for line in stale)))
    return [
        line._replace(fingerprint=identified.get(line.path, line.fingerprint))
        for line in lines
        if line not in stale
    ]


def _find_stale_lines(
    lines: Sequence[Annotation], stored: Sequence[Annotation], target_paths: set[str]
) -> set[Annotation]:
    """Returns the lines of a reused list that annotated another image when last applied."""
    from_lists = [x for x in stored if x.listed_label]
    applied: dict[tuple[object, str], set[str]] = {}
    for annotation in from_lists:
        path = annotation.listed_path
        # A path outside the target means that its directory has moved.
        key = path if path in target_paths else get_parent_and_name(path)
        applied.setdefault((key, annotation.listed_label), set()).add(annotation.fingerprint)
    repeated = {}
    for line in lines:
        moved_key = get_parent_and_name(line.path), line.label
        if fingerprints := applied.get((line.path, line.label)) or applied.get(moved_key):
            repeated[line] = fingerprints
    # A new list repeats a few old lines by chance, since rows and classes are few.
    if 2 * len(repeated) < min(len(lines), len(from_lists)):
        return set()
    return {line for line, fingerprints in repeated.items() if line.fingerprint not in fingerprints}


def remove_annotated(splits: FeatureSplits, annotations: Mapping[str, Annotation]) -> FeatureSplits:
    """Removes annotated target images from the other splits, and drops classes without samples.

    A labeler's run applies annotations as corrections, so they are neither shots nor scored.
    """

    def remove_digests(dataset: FeatureDataset, digests: Any) -> FeatureDataset:
        return dataset.select(~np.isin(dataset.digests, digests))

    def renumber_classes(dataset: FeatureDataset) -> FeatureDataset:
        labels = new_indices[dataset.labels].astype(np.int32)
        return replace(dataset, labels=labels).select(labels != UNLABELED)

    target_digests = splits.target.digests
    annotated = [digest for digest in target_digests if format_fingerprint(digest) in annotations]
    # A stale line names a target image that gets no annotation, and must not make it a shot.
    shots, ood = (remove_digests(x, target_digests) for x in (splits.shots, splits.ood))
    classes = Classes(splits.classes)
    named = [parse_label(label, classes) for label in {x.label for x in annotations.values()}]
    used = np.r_[: len(splits.source_classes), shots.labels, named]
    is_used = np.isin(range(len(classes.names)), used)
    new_indices = np.where(is_used, is_used.cumsum() - 1, UNLABELED)
    return replace(
        splits,
        classes=tuple(compress(splits.classes, is_used)),
        shots=renumber_classes(shots),
        ood=ood,
        validation=renumber_classes(splits.validation),
        test=renumber_classes(remove_digests(splits.test, annotated)),
        unfiltered_test=renumber_classes(remove_digests(splits.unfiltered_test, annotated)),
    )

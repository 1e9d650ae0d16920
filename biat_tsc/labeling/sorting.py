"""Copies or links images into a directory per class. No original is modified."""

import itertools
import logging
import os
import re
import shutil
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from biat_tsc.annotations.prediction_diff import OriginalPredictions
from biat_tsc.config.data_paths import split_paths
from biat_tsc.config.fields import parse_embedding_dim
from biat_tsc.data.classes import Classes, find_new_classes, parse_label, warn_of_new_classes
from biat_tsc.data.dataset import OUT_OF_DISTRIBUTION, UNLABELED
from biat_tsc.data.readers.lists import read_rows
from biat_tsc.labeling.active_learner import ActiveLearner, check_finished, check_images
from biat_tsc.labeling.verification import TargetVerifier
from biat_tsc.runs.directory import PREDICTIONS_FILE, TARGET_SNAPSHOT_FILE, RunDirectory
from biat_tsc.runs.predictions import REVIEW, UNKNOWN, Prediction
from biat_tsc.utils.atomic import stage_directory
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.paths import annotate_write_errors, check_free_space, is_remote

NEEDS_REVIEW = -3  # Distinct from the class indices, `UNLABELED` and `OUT_OF_DISTRIBUTION`.
LABELS_BY_STATUS = {UNKNOWN: OUT_OF_DISTRIBUTION, REVIEW: NEEDS_REVIEW}
MAX_STEM_BYTES = 200  # A number and a suffix must also fit into a file name.
MAX_SUFFIX_BYTES = 40
# Characters that some file system refuses, or that would make a path or a hidden file.
UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$')

log = logging.getLogger(__name__)


def sort_target(directory: RunDirectory, output: str | os.PathLike[str], link: bool) -> Path:
    """Sorts the run's own images. The output appears atomically."""
    check_finished(directory)
    output = _check_output(output, _list_domains(directory))
    original = OriginalPredictions(directory)
    groups = _group_target(directory, original)
    check_images(directory, files := [file for files in groups.values() for file in files])
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(f"{missing[0]} is missing ({len(missing):,} in all). Run `adapt` first.")
    verifier = TargetVerifier(directory)
    verifier.warn_if_unverifiable()
    paths = [row["path"] for row in original.rows]
    return _write_groups(groups, output, link, lambda: verifier.check_files(paths))


def sort_batch(
    directory: RunDirectory,
    images: Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    link: bool,
    predict_images: Callable[[], Iterable[Prediction]],
) -> Path:
    """Sorts new `images`. `predict_images` is slow, so it runs only once `output` is checked."""
    metadata = directory.load_metadata()
    if parse_embedding_dim(metadata.config.model.backbone):
        raise UserError(f"{directory.path} classifies embeddings, so there are no files to sort.")
    if not all(isinstance(x, str | os.PathLike) for x in images):
        raise UserError("`images` must be paths: an image in memory has no file to sort.")
    output = _check_output(output, [*_list_domains(directory), *map(Path, images)])
    classes, labeled = Classes(metadata.classes), {}
    for row in predict_images():  # A file that is listed twice is sorted once.
        label = classes.find_index(row.label) if row.label else UNLABELED
        labeled[Path(row.path).absolute()] = LABELS_BY_STATUS.get(row.status or "", label)
    return _write_groups(_group_files(labeled.items(), classes), output, link, lambda: None)


def _write_groups(
    groups: Mapping[str, list[Path]], output: Path, link: bool, verify_files: Callable[[], None]
) -> Path:
    def refuse_nonempty(names: set[str]) -> tuple[()]:
        if names:
            raise _create_nonempty_error(output)
        return ()

    with stage_directory(output, refuse_nonempty) as staging_directory:
        if not link:  # Only now has a killed sort's space been freed.
            disk = next(x for x in (output.absolute(), *output.absolute().parents) if x.exists())
            size = sum(file.stat().st_size for files in groups.values() for file in files)
            check_free_space(disk, size, "copies, without --link", "--output")
        verify_files()
        for name, files in groups.items():
            (group_directory := staging_directory / name).mkdir()
            for file, new_name in zip(files, _assign_file_names(files), strict=True):
                (Path.symlink_to if link else _copy_file)(group_directory / new_name, file)
    log.info("%s", ", ".join(f"{name} ({len(files):,})" for name, files in groups.items()))
    return output


def _group_target(directory: RunDirectory, original: OriginalPredictions) -> dict[str, list[Path]]:
    """Returns files by directory name. It also applies annotations that are newer than the run."""
    table: Any = directory.path / PREDICTIONS_FILE
    annotations = _load_labels(directory) | original.find_corrected_labels(read_rows(table))
    used_names = [*annotations.values(), *(row["label"] for row in original.rows)]
    classes = original.classes.with_new_classes(find_new_classes(used_names, original.classes))
    warn_of_new_classes(classes.names, len(original.classes.names))
    labeled = []
    for row in original.rows:
        annotation = annotations.get(row["path"])
        label = parse_label(annotation or row["label"], classes)
        if not annotation:
            label = LABELS_BY_STATUS.get(row.get("status", ""), label)
        labeled.append((original.base_directory / row["path"], label))
    return _group_files(labeled, classes)


def _group_files(labeled: Iterable[tuple[Path, int]], classes: Classes) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for file, label in labeled:
        groups[NEEDS_REVIEW if label == UNLABELED else label].append(file)
    labels = [*range(len(classes.names)), NEEDS_REVIEW, OUT_OF_DISTRIBUTION]
    names = _deduplicate_names((_sanitize_name(x), "") for x in (*classes.names, REVIEW, UNKNOWN))
    return {name: groups[i] for i, name in zip(labels, names, strict=True) if groups[i]}


def _load_labels(directory: RunDirectory) -> dict[str, str]:
    """Returns the stored annotations' labels, by the paths in predictions.csv."""
    if not directory.has_file(TARGET_SNAPSHOT_FILE):
        return {}
    learner = ActiveLearner(directory)
    labels = learner.load_labels()
    if labels.items() - learner.metadata.annotations.items():
        log.warning(
            "Some annotations are newer than the run, and affect only their own images. Run "
            "`adapt` to update the other predictions."
        )
    pairs = zip(learner.snapshot.names, learner.target.fingerprints, strict=True)
    return {name: labels[fingerprint] for name, fingerprint in pairs if fingerprint in labels}


def _list_domains(directory: RunDirectory) -> list[Path]:
    data = directory.load_metadata().config.data
    names = *split_paths(data.source), data.target
    return [Path(data.root, name).expanduser() for name in names if name]


def _check_output(name: str | os.PathLike[str], image_directories: Iterable[Path]) -> Path:
    if is_remote(name):
        raise UserError("Images are sorted on this machine: name a directory with --output.")
    output = Path(name).expanduser()
    # `stage_directory` rolls back what a killed sort has left, and then checks again.
    is_occupied = output.is_dir() and any(output.iterdir()) and not any(output.glob(".*.part"))
    if is_occupied or (output.exists() and not output.is_dir()):
        raise _create_nonempty_error(output)
    for images in image_directories:
        if output.resolve().is_relative_to(images.resolve()):
            raise UserError(
                f"{output} lies in {images}, where `adapt` would find each image twice."
            )
    return output


def _create_nonempty_error(output: Path) -> UserError:
    return UserError(f"{output} is not an empty directory: choose another --output.")


def _copy_file(copy: Path, original: Path) -> None:
    with annotate_write_errors(copy), original.open("rb") as reading, copy.open("xb") as writing:
        shutil.copyfileobj(reading, writing)
    status = original.stat()
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def _assign_file_names(files: Sequence[Path]) -> Iterator[str]:
    """Disambiguates equal names by their parent directories' names, and then by numbers."""
    counts = Counter(_fold_case(file.name) for file in files)
    return _deduplicate_names(
        (f"{x.parent.name}_{x.stem}" if counts[_fold_case(x.name)] > 1 else x.stem, x.suffix)
        for x in files
    )


def _deduplicate_names(names: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Joins (stem, suffix) pairs into names that are unique even on a case-insensitive disk."""
    taken: set[str] = set()
    numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))
    for stem, suffix in names:
        stem = _truncate_name(stem, MAX_STEM_BYTES)
        suffix = _truncate_name(suffix, MAX_SUFFIX_BYTES)
        name = first = stem + suffix
        while _fold_case(name) in taken:
            name = f"{stem} ({next(numbers[_fold_case(first)])}){suffix}"
        taken.add(_fold_case(name))
        yield name


def _truncate_name(name: str, max_bytes: int) -> str:
    """Returns the longest prefix of whole characters that fits `max_bytes` on the disk."""
    if len(os.fsencode(name)) <= max_bytes:
        return name
    sizes = itertools.accumulate(len(os.fsencode(character)) for character in name)
    return name[: sum(size <= max_bytes for size in sizes)]


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _sanitize_name(name: str) -> str:
    return UNSAFE_CHARACTERS.sub("_", _truncate_name(name, MAX_STEM_BYTES))

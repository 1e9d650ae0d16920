"""Builds a run's datasets from `config.data`."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
from ml_collections import ConfigDict

from biat_tsc.config.data_paths import split_paths
from biat_tsc.data import readers
from biat_tsc.data.benchmark_splits import load_benchmark
from biat_tsc.data.benchmarks.catalog import BENCHMARKS
from biat_tsc.data.class_descriptions import check_class_names, describe_classes
from biat_tsc.data.classes import (
    Classes,
    check_class_directories,
    find_new_classes,
    find_new_classes_in_index,
)
from biat_tsc.data.dataset import (
    OUT_OF_DISTRIBUTION,
    UNLABELED,
    Dataset,
    Splits,
    Storage,
    concatenate_datasets,
)
from biat_tsc.data.names import format_names, is_placeholder
from biat_tsc.data.readers.directories import FileStorage, flag_duplicates, resolve_real_paths
from biat_tsc.data.readers.embeddings import EmbeddingStorage
from biat_tsc.data.readers.image_index import HostBarrier, ImageIndex, align_class_numbers
from biat_tsc.data.stored_source import StoredSource
from biat_tsc.utils.errors import UserError, check_choice
from biat_tsc.utils.paths import is_remote

logger = logging.getLogger(__name__)

MAX_LOGGED_CLASSES = 40

type RawDataset = Dataset[Storage]


class SourceError(UserError):
    """`data.source` cannot be listed."""


def load_splits(
    data: ConfigDict,
    seed: int,
    stored_classes: Sequence[str] = (),
    annotation_labels: Sequence[str] = (),
    keep_annotated_in_test: bool = False,
    barrier: HostBarrier = nullcontext,
    stored_source: StoredSource | None = None,
) -> Splits[Storage]:
    """Indexes and validates a run's data, without decoding any image.

    Args:
        data: `config.data`.
        seed: Seeds the sampling of shots and validation images.
        stored_classes: An existing run's classes, which retain their names.
        annotation_labels: The labels of the run's annotations, which may define new classes.
        keep_annotated_in_test: Whether the target images that `data.labeled` names stay in the test
            set, for the caller to remove once it has resolved their paths.
        barrier: Required on several hosts. It is entered while records are prepared in a bucket,
            which all hosts share, so that only the leader writes them.
        stored_source: It replaces `data.source`.

    Returns:
        The classes, and the source, shots, target, validation, test and OOD datasets.

    Raises:
        UserError: A field of `data` is invalid, or the data is missing or inconsistently labeled.
    """
    _check_config(data)
    warnings: list[str] = []
    root = data.root
    if data.dataset == "digits":
        from biat_tsc.data.benchmarks.digits import prepare_digits

        root = str(prepare_digits())
    barrier = barrier if is_remote(root) else nullcontext
    published_splits: Sequence[ImageIndex] = ()
    sources: Sequence[ImageIndex] = ()
    if not data.source:
        stored_source = StoredSource.from_classes(data.classes)
    if data.dataset in BENCHMARKS:
        source_classes, indexes = load_benchmark(data, warnings, barrier)
        sources, (target, *published_splits) = indexes[:1], indexes[1:]
    else:
        if stored_source:
            source_classes = Classes(stored_source.classes, stored_source.class_numbers)
        else:
            try:
                sources = _open_sources(data, root, barrier)
            except UserError as error:
                raise (SourceError(error) if type(error) is UserError else error) from None
            source_classes = Classes.from_sources(sources, stored_classes)
        target = readers.open_index(data.target, root, source_classes.names, barrier=barrier)
        for source in sources:
            check_class_directories(source, target)
    describe_classes(data, source_classes.names)  # A wrong name must fail before any extraction.

    def open_target_labels(name: str, classes: Classes) -> ImageIndex:
        return readers.open_labeled_index(name, root, classes.names, (), barrier, target.storage)

    annotated = open_target_labels(data.labeled, source_classes) if data.labeled else None
    new_names = find_new_classes_in_index(annotated, source_classes) if annotated else []
    new_names = find_new_classes([*annotation_labels, *new_names], source_classes)
    classes = source_classes.with_new_classes(new_names)

    def build_target_dataset(images: ImageIndex, allow_ood: bool = False) -> RawDataset:
        return _build_dataset(_rebase_index(images, target.storage), classes, warnings, allow_ood)

    indices = np.array(list(dict.fromkeys(target.indices.tolist())))  # A list may repeat an image.
    unlabeled = Dataset(target.storage, indices, np.full(len(indices), UNLABELED, np.int32))
    test = _select_labeled_target(target, classes, [] if data.test else warnings)
    shots = validation = ood = test.select([])
    rng = np.random.default_rng(seed)
    if published_splits:
        shots, validation = map(build_target_dataset, published_splits)
    elif annotated:
        labeled = build_target_dataset(annotated, allow_ood=True)
        ood = labeled.select(labeled.labels == OUT_OF_DISTRIBUTION)
        shots, validation = _split_validation(labeled.select(labeled.labels >= 0), data, rng)
    elif data.shots:
        shots, validation = _sample_shots(test, classes, data, rng)
        unlabeled, test = (_subtract_datasets(x, shots, validation) for x in (unlabeled, test))
    if data.test:
        test = build_target_dataset(open_target_labels(data.test, classes))
    if data.labeled or data.test:
        is_deferred = keep_annotated_in_test and annotated and shots.table is target.storage
        test = _remove_leakage(test, validation, *(() if is_deferred else (shots, ood)))

    source_datasets = [_build_dataset(source, source_classes, warnings) for source in sources]
    if stored_source:
        labels = stored_source.labels
        source_datasets = [Dataset(stored_source, np.arange(len(labels)), labels)]
    if len(combined_source := concatenate_datasets(source_datasets)):
        _log_class_counts(source_classes, combined_source)
    if len(sources) > 1:
        warnings += _compare_sources(sources, source_datasets, source_classes)
    notes = tuple(dict.fromkeys(warnings))
    for warning in notes:
        logger.warning("%s", warning)
    return Splits(
        classes=classes.names,
        source=combined_source,
        shots=shots,
        target=unlabeled,
        validation=validation,
        test=test,
        ood=ood,
        notes=notes,
        is_published=data.dataset in BENCHMARKS,
        listed_fingerprints=annotated.fingerprints if annotated else {},
        class_numbers=source_classes.class_numbers,
    )


def _check_config(data: ConfigDict) -> None:
    if data.dataset:
        check_choice("data.dataset", data.dataset, ["digits", *BENCHMARKS])
    if is_zero_shot := bool(data.classes) and not (data.source or data.dataset):
        check_class_names(data.classes)
        if len(data.classes) < 2:
            raise UserError(
                f"--classes needs at least two names, such as cat,dog, but has {data.classes[0]!r}."
            )
    elif data.classes and not any(data.descriptions):
        raise UserError(
            "With a source, --classes describes its classes: pass a CSV of `name,description`."
        )
    for name in ("target",) if is_zero_shot else ("source", "target"):
        if not all(split_paths(data[name])):
            raise UserError(f"data.{name} is empty. Pass a directory, a list or a domain's name.")
    if len(split_paths(data.source)) > 1 and data.dataset in BENCHMARKS:
        raise UserError(
            f"{data.dataset} takes one source. For several, pass their directories to `adapt`."
        )
    if data.shots < 0 or data.validation < 0:
        raise UserError("data.shots and data.validation cannot be negative.")
    if data.splits and data.dataset not in BENCHMARKS:
        raise UserError(
            f"data.splits holds the lists of a data.dataset: {', '.join(BENCHMARKS)}. "
            "Pass your own lists as data.source, data.target, data.labeled and data.test."
        )


def _open_sources(data: ConfigDict, root: str, barrier: HostBarrier) -> list[ImageIndex]:
    """Indexes each source, excluding any of the run's other inputs that are nested in it."""
    names = split_paths(data.source)
    paths = [readers.resolve_data_path(name, root).resolve() for name in names]
    for name, path in zip(names, paths, strict=True):
        if paths.count(path) > 1:
            raise UserError(f"The source {name!r} is given twice.")
    other_inputs = filter(None, (data.target, data.labeled, data.test))
    paths += [readers.resolve_data_path(name, root) for name in other_inputs]
    sources = [readers.open_labeled_index(name, root, (), paths, barrier) for name in names]
    return align_class_numbers(sources) if len(sources) > 1 else sources


def _compare_sources(
    sources: Sequence[ImageIndex], datasets: Sequence[RawDataset], classes: Classes
) -> list[str]:
    """Logs each source's missing classes, and returns a warning for each that shares none."""
    masks = np.array([np.isin(range(len(classes.names)), dataset.labels) for dataset in datasets])
    warnings = []
    for source, dataset, has_class in zip(sources, datasets, masks, strict=True):
        missing = [classes.names[index] for index in np.flatnonzero(~has_class)]
        coverage = f"lacks {format_names(missing)}" if missing else "every class"
        logger.info("%s has %s images, and %s.", source.origin, f"{len(dataset):,}", coverage)
        if masks[:, has_class].sum() == has_class.sum():
            warnings.append(
                f"The source {source.origin!r} shares no class with another. If it has other names "
                "for the same classes, rename them."
            )
    return warnings


def _log_class_counts(classes: Classes, source: RawDataset) -> None:
    counts = np.bincount(source.labels, minlength=len(classes.names))
    items = [f"{name} ({count:,})" for name, count in zip(classes.names, counts, strict=True)]
    summary = ", ".join(items[:MAX_LOGGED_CLASSES])
    if len(omitted := counts[MAX_LOGGED_CLASSES:]):
        summary += f" and {len(omitted):,} more ({omitted.min():,} to {omitted.max():,})"
    logger.info("The source's %s classes: %s.", f"{len(items):,}", summary)


def _rebase_index(images: ImageIndex, storage: Storage) -> ImageIndex:
    """Points `images` into `storage` if that has all its files, so that they are decoded once."""
    if images.storage is storage:
        return images
    if not (isinstance(images.storage, FileStorage) and isinstance(storage, FileStorage)):
        is_equal = images.storage.compute_cache_keys() == storage.compute_cache_keys()
        return replace(images, storage=storage) if is_equal else images
    path_indices = {path: index for index, path in enumerate(resolve_real_paths(storage.names))}
    indices = np.array([path_indices.get(x, -1) for x in resolve_real_paths(images.storage.names)])
    if (indices < 0).any():
        return images
    return replace(images, storage=storage, indices=indices[images.indices])


def _build_dataset(
    images: ImageIndex, classes: Classes, warnings: list[str], allow_ood: bool = False
) -> RawDataset:
    """Returns the labeled entries. A label that matches no class is an error."""
    if images.label_error:
        raise UserError(images.label_error)
    labels = classes.encode_annotations(images) if allow_ood else classes.encode_labels(images)
    warnings += classes.describe_renumbering(images)
    if mismatch := classes.describe_mismatch(images, labels):
        raise UserError(f"{mismatch} Use the source's class names, or remove those images.")
    unlabeled = np.flatnonzero(labels == UNLABELED)
    if len(unlabeled) == len(labels):
        raise UserError(
            f"No image in {images.origin!r} has a label. Put them in directories named for their "
            f"classes ({format_names(classes.names)}), or pass a list of paths and labels."
        )
    if len(unlabeled):
        location = images.format_location(int(unlabeled[0]))
        warnings.append(f"{location}: skipped because it has no label ({len(unlabeled)} in all).")
    return Dataset(images.storage, images.indices, labels).select(labels != UNLABELED)


def _select_labeled_target(target: ImageIndex, classes: Classes, warnings: list[str]) -> RawDataset:
    """Uses the target's labels only if most match a class: its directories need not be classes."""
    labels = classes.encode_labels(target)
    is_labeled = labels != UNLABELED
    warnings += classes.describe_renumbering(target)
    if problem := target.label_error or classes.describe_mismatch(target, labels):
        raw_count = sum(bool(name) and not is_placeholder(name) for name, *_ in target.labels)
        if (count := is_labeled.sum()) and 2 * count >= raw_count:
            warnings.append(f"{problem} Only {count} of {len(labels)} target images are scored.")
        else:
            is_labeled[:] = False
            # Directories often have another meaning, but a list file's labels are intentional.
            report = warnings.append if target.line_numbers else logger.info
            report(f"The target's labels are not used. {problem}")
    return Dataset(target.storage, target.indices, labels).select(is_labeled)


def _shuffle_by_class(dataset: RawDataset, rng: np.random.Generator) -> list[np.ndarray]:
    """Returns each class's positions in `dataset`, shuffled and without duplicate images."""
    order = rng.permutation(np.unique(dataset.indices, return_index=True)[1])
    return [order[dataset.labels[order] == label] for label in np.unique(dataset.labels[order])]


def _sample_shots(
    labeled: RawDataset, classes: Classes, data: ConfigDict, rng: np.random.Generator
) -> tuple[RawDataset, RawDataset]:
    """Returns shots and validation images. Raising `data.shots` only adds shots."""
    if not len(labeled):
        raise UserError(
            f"data.shots={data.shots} draws from the target's labels, but {data.target!r} has none "
            "that name the source's classes. Set data.labeled, or data.shots=0."
        )
    groups = _shuffle_by_class(labeled, rng)
    smallest = min(groups, key=len)
    if len(smallest) <= data.shots + data.validation:
        name = classes.names[labeled.labels[smallest[0]]]
        raise UserError(
            f"The target has {len(smallest)} images of {name!r}, and none would be left after "
            f"data.shots={data.shots} and data.validation={data.validation}."
        )
    shots = np.concatenate([group[: data.shots] for group in groups])
    validation = np.concatenate([group[::-1][: data.validation] for group in groups])
    return labeled.select(shots), labeled.select(validation)


def _split_validation(
    labeled: RawDataset, data: ConfigDict, rng: np.random.Generator
) -> tuple[RawDataset, RawDataset]:
    """Returns shots, at least one per class, and up to `data.validation` other images per class."""
    groups = _shuffle_by_class(labeled, rng)
    validation = labeled.select([n for group in groups for n in group[1 : data.validation + 1]])
    return _subtract_datasets(labeled, validation), validation


def _subtract_datasets(dataset: RawDataset, *others: RawDataset) -> RawDataset:
    indices = [index for other in others if other.table is dataset.table for index in other.indices]
    return dataset.select(~np.isin(dataset.indices, indices))


def _remove_leakage(test: RawDataset, *labeled: RawDataset) -> RawDataset:
    """Removes the `labeled` images and their duplicates: shots are often copies of test files."""
    remaining = _subtract_datasets(test, *labeled)
    if isinstance(test.table, FileStorage):
        files = [name for x in labeled if isinstance(x.table, FileStorage) for name in x.names]
        remaining = remaining.select(~np.array(flag_duplicates(remaining.names, files), bool))
    elif isinstance(test.table, EmbeddingStorage):
        keys = [key for x in labeled for key in np.array(x.table.compute_cache_keys())[x.indices]]
        test_keys = np.array(test.table.compute_cache_keys())[remaining.indices]
        remaining = remaining.select(~np.isin(test_keys, keys))
    if removed_count := len(test) - len(remaining):
        logger.info("%d test images have their labels given, and are not scored.", removed_count)
    return remaining

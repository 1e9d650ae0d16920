"""Selects what a run stores of its source, and loads that where the images are unavailable."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from biat_tsc.annotations.annotation import TargetAnnotations
from biat_tsc.config.fields import Config, apply_overrides
from biat_tsc.data.dataset import Splits, Storage
from biat_tsc.data.splits import SourceError
from biat_tsc.data.stored_source import StoredEmbeddings, StoredSource
from biat_tsc.features.encoder import ImageEncoder
from biat_tsc.features.table import FeatureDataset
from biat_tsc.features.vlm import embed_images
from biat_tsc.labelers.base import VLMFeatures
from biat_tsc.labelers.committee import MAX_SAMPLES
from biat_tsc.ops.assignment import interleave_by_class
from biat_tsc.runs import source_file
from biat_tsc.runs.directory import STORED_SOURCE_FILE, RunDirectory
from biat_tsc.training.build import Experiment
from biat_tsc.utils import devices

MIN_SAMPLES_PER_CLASS = 8  # With very many classes, the run stores more than `MAX_SAMPLES`.
MAX_NEW_VLM_IMAGES = 16  # Of each class that only annotations name.

log = logging.getLogger(__name__)


def resolve_own_source(config: Config, directory: RunDirectory) -> Config:
    """Returns `config` with the stored source's paths, if it names the run or a missing source."""
    paths = source_file.resolve_source_paths(config.data)
    # A relative path that no longer exists could not be made absolute when the config is saved.
    if paths != [Path(directory.path).resolve()] and all(map(Path.exists, paths)):
        return config
    own = source_file.find_own_config(directory, config.data)
    return apply_overrides(config, {"data.source": own.data.source}) if own else config


def load_splits_with_fallback(
    config: Config,
    directory: RunDirectory | None,
    is_source_optional: bool,
    load_splits: Callable[[StoredSource | None], Splits[Storage]],
) -> Splits[Storage]:
    """Loads from the source's images, an earlier run, or the run's own copy of its source.

    Args:
        config: The command's.
        directory: The run's.
        is_source_optional: Whether the class names suffice, as they do for evaluation.
        load_splits: Lists the data, given what replaces the source.
    """
    is_own = bool(directory and source_file.find_own_config(directory, config.data))
    own = directory if is_own else None
    if earlier_run := source_file.find_earlier_run(config.data):
        # The run's own copy is preferred, since the earlier run may have changed.
        has_copy = own and own.find_arrays(STORED_SOURCE_FILE)
        run = own if own and has_copy else earlier_run
        return load_splits(source_file.load_source(run, with_annotations=not has_copy))
    try:
        return load_splits(None)
    except SourceError as error:
        if not (own and (own.has_file(STORED_SOURCE_FILE) or is_source_optional)):
            raise
        log.warning("Continuing without the source's images: %s", error)
    if own.has_file(STORED_SOURCE_FILE):
        return load_splits(source_file.load_source(own, with_annotations=False))
    return load_splits(StoredSource.from_classes(own.load_metadata().classes))


def store_source(
    directory: RunDirectory,
    experiment: Experiment,
    positions: np.ndarray,
    annotations: TargetAnnotations,
    vlm: tuple[ImageEncoder, VLMFeatures] | None,
) -> None:
    """Stores a bounded sample of the source's embeddings, and those of the annotated images.

    Args:
        directory: The run's.
        experiment: The run's, on the pretrained backbone.
        positions: Those in `whole_source` of the samples that the labeler has received.
        annotations: The target's. Only a run that starts from this one learns from them.
        vlm: The VLM's image tower, and the features that the labeler has received.
    """
    splits, whole = experiment.splits, experiment.splits.whole_source
    if not (len(whole) and devices.is_leader()):
        return
    usable_source = whole.select(positions)
    annotated = replace(splits.target, labels=annotations.labels)
    labeled_sets = [annotated, splits.shots] if experiment.evaluator.tables_hold_embeddings else []
    embeddings = {}
    if vlm:
        encoder, features = vlm
        subsets = features.subset.target, features.subset.shots
        class_count = len(splits.source_classes)
        labeled_sets = [
            x.select(_select_for_vlm(x, rows, class_count))
            for x, rows in zip(labeled_sets, subsets, strict=False)
        ]
        rows = [features.source, *(embed_images(x, encoder) for x in labeled_sets)]
        embeddings[encoder.embedding_key] = _index_rows(
            positions[features.subset.source], rows, len(whole)
        )
    labeled_sets = [x.select(x.labels >= 0) for x in labeled_sets]
    if labeled_sets:
        ids = usable_source.table.get_part_indices(usable_source.indices)
        size = max(MAX_SAMPLES, MIN_SAMPLES_PER_CLASS * len(splits.source_classes))
        sample = np.asarray(jax.jit(interleave_by_class)(usable_source.labels, ids))[:size]
        rows = [usable_source.take(sample), *(x.take() for x in labeled_sets)]
        embeddings[experiment.encoder.embedding_key] = _index_rows(
            positions[sample], rows, len(whole)
        )
    labels = np.concatenate([x.labels for x in (whole, *labeled_sets)]).astype(np.int32)
    ids = whole.table.get_part_indices(whole.indices)
    source = StoredSource(
        splits.classes,
        labels,
        np.concatenate([x.digests for x in (whole, *labeled_sets)]),
        None if ids is None else np.pad(ids, (0, len(labels) - len(ids))),
        embeddings,
        splits.class_numbers,
        splits.scales["source"],
    )
    source_file.save_source(directory, source, len(whole))


def _select_for_vlm(dataset: FeatureDataset, subset: np.ndarray, class_count: int) -> np.ndarray:
    """Returns the labeled samples that the VLM has embedded, and a few of each new class."""
    is_selected = np.isin(np.arange(len(dataset)), subset) & (dataset.labels >= 0)
    for label in np.unique(dataset.labels[dataset.labels >= class_count]):
        is_selected[np.flatnonzero(dataset.labels == label)[:MAX_NEW_VLM_IMAGES]] = True
    return is_selected


def _index_rows(positions: np.ndarray, rows: list[np.ndarray], count: int) -> StoredEmbeddings:
    """`rows[0]` is at `positions` in a source of `count` samples. The other rows follow those."""
    values = np.concatenate(rows, dtype=np.float32)
    indices = np.r_[positions, count + np.arange(len(values) - len(positions))]
    order = np.argsort(indices)
    return StoredEmbeddings(indices[order], values[order])

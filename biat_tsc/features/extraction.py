"""Extracts the features of a run's splits, and warns about unusable or duplicate images."""

import functools
import hashlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from biat_tsc.config.fields import format_embedding_input
from biat_tsc.data.dataset import ConcatenatedStorage, Dataset, Splits, Storage, list_parts
from biat_tsc.data.decoding.bit_depth import Scale
from biat_tsc.data.names import format_names
from biat_tsc.data.readers import embeddings
from biat_tsc.data.readers.embeddings import describe_input_kind, get_embedding_dim
from biat_tsc.data.stored_source import StoredSource
from biat_tsc.features import table
from biat_tsc.features.encoder import Encoder, ImageEncoder
from biat_tsc.features.loader import BLANK_WARNING, UNREADABLE_WARNING, Loader, format_warning
from biat_tsc.features.table import FeatureDataset, FeatureTable
from biat_tsc.utils.cache import make_cache_directory
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.paths import check_free_space

SPLIT_NAMES = ("source", "shots", "target", "validation", "test", "ood")

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class FeatureSplits(Splits[FeatureTable]):
    """Each dataset holds its readable samples, sorted by digest.

    A path often reveals its label, so it must not determine when a sample is drawn. Any prefix of
    a dataset is also a random sample.
    """

    unfiltered_test: FeatureDataset  # `test`, with the samples that duplicate a source image.
    listed_target_indices: np.ndarray  # In listing order, with unreadable images.
    unreadable: dict[str, str]  # The reason, by image name.

    @property
    def stored_source(self) -> StoredSource | None:
        """Set if the run has no source images. `source` then has the samples with an embedding."""
        storage = self.source.table.storage
        return storage if isinstance(storage, StoredSource) else None

    @property
    def whole_source(self) -> FeatureDataset:
        """All of the source's digests and labels. Not all its rows may be readable."""
        if stored := self.stored_source:
            return Dataset(self.source.table, np.arange(len(stored.labels)), stored.labels)
        return self.source

    @property
    def source_classes(self) -> tuple[str, ...]:
        if stored := self.stored_source:
            return stored.classes
        return self.classes[: self.source.labels.max() + 1]

    @property
    def source_ids(self) -> np.ndarray | None:
        """The index of each source sample's source, if there are several."""
        return self.source.table.get_part_indices(self.source.indices)

    @property
    def scales(self) -> dict[str, Scale]:
        """Each domain's `FeatureTable.scale`. All splits but the source use the target's."""
        parts = self.source.table.parts or [self.source.table]
        scales = {_get_scale_key(n): part.scale for n, part in enumerate(parts)}
        return scales | {"target": self.target.table.scale}

    def describe_sources(self) -> list[dict[str, Any]]:
        """Returns each source's image count, and the classes that it lacks."""
        if not len(source := self.whole_source):
            return []
        ids = source.table.get_part_indices(source.indices)
        source_count = len(source.table.parts) or (1 if ids is None else ids.max() + 1)
        counts = np.zeros((source_count, len(self.source_classes)), int)
        np.add.at(counts, (0 if ids is None else ids, source.labels), 1)
        return [
            {"images": int(row.sum()), "lacks": [self.classes[n] for n in np.flatnonzero(row == 0)]}
            for row in counts
        ]

    def hash_splits(self) -> str:
        """Hashes the given pixels, labels and splits, wherever the files are."""
        # Stored hashes cover these literal keys.
        datasets = {"source": self.whole_source, "shots": self.shots, "target": self.target}
        datasets |= {"validation": self.validation, "test": self.unfiltered_test}
        datasets |= {"strangers": self.ood} if len(self.ood) else {}
        return _hash_datasets(self.classes, datasets)

    def hash_source(self) -> str:
        return _hash_datasets(self.source_classes, {"source": self.whole_source})


def extract_splits(
    splits: Splits[Storage], encoder: Encoder, scales: Mapping[str, Scale] = {}
) -> FeatureSplits:
    """Extracts each storage once, through the cache.

    Args:
        splits: The run's samples.
        encoder: Its frozen stages. If they are not cached, the tables hold pixels.
        scales: A stored run's `FeatureSplits.scales`, which it keeps.

    Raises:
        UserError: If the source, a source class or the target has no readable image.
    """
    loader = Loader(encoder.get_cached_stages()) if isinstance(encoder, ImageEncoder) else None
    if loader:
        _check_free_space(splits, loader)
    embedding_key = (loader.encoder if loader else encoder).embedding_key
    tables: dict[int, FeatureTable] = {}
    listed: dict[str, FeatureDataset] = {}

    def build_table(storage: Storage, title: str) -> FeatureTable:
        if isinstance(storage, ConcatenatedStorage):
            parts = [build_table(x, _get_scale_key(n)) for n, x in enumerate(storage.parts)]
            return table.concatenate_tables(storage, parts)
        if isinstance(storage, StoredSource):
            row = loader.encoder.row if loader else encoder.input
            return table.wrap_stored_source(storage, embedding_key, row)
        if isinstance(storage, embeddings.EmbeddingStorage):
            # The other splits may have too few rows to measure a range on.
            domains = [listed[x].table for x in ("source", "target")] if "target" in listed else []
            ranges = [part.scale for domain in domains for part in domain.parts or [domain]]
            return table.wrap_embeddings(storage, ranges)
        assert loader
        scale = listed["target"].table.scale if "target" in listed else scales.get(title, {})
        return table.extract_table(storage, loader, title, scale)

    for name in dict.fromkeys(["source", "target", *SPLIT_NAMES]):
        dataset = getattr(splits, name)
        storage = dataset.table if len(dataset) else splits.source.table
        if id(storage) not in tables:
            tables[id(storage)] = build_table(storage, name)
        indices, labels = np.asarray(dataset.indices, int), dataset.labels.astype(np.int32)
        listed[name] = Dataset(tables[id(storage)], indices, labels)

    unreadable = {
        x.table.names[index]: x.table.errors[index]
        for x in listed.values()
        for index in _intersect_indices(x, x.table.errors)
    }
    if unreadable:
        reasons = (f"{name} ({reason})" for name, reason in unreadable.items())
        log.warning("%s", format_warning(UNREADABLE_WARNING, reasons, len(unreadable)))
    datasets = {name: _sort_readable(dataset) for name, dataset in listed.items()}
    whole_source = datasets["source"]
    if isinstance(stored := splits.source.table, StoredSource):  # Its order is deliberate.
        datasets["source"] = listed["source"].select(stored.get_indices(embedding_key))
    else:
        _check_source_readable(splits, whole_source)
    if not len(datasets["target"]):
        raise UserError("The target has no readable image.")
    notes = _describe_blank_images(listed.values())
    notes += _describe_label_conflicts(splits.classes, datasets)
    unfiltered_test = datasets["test"]
    if not splits.is_published:
        datasets["test"] = _remove_source_images(unfiltered_test, whole_source, notes)
    for note in notes:
        log.warning("%s", note)
    fields: dict[str, Any] = {**vars(splits), **datasets, "notes": (*splits.notes, *notes)}
    return FeatureSplits(
        **fields,
        unfiltered_test=unfiltered_test,
        listed_target_indices=listed["target"].indices,
        unreadable=unreadable,
    )


def encode_splits(splits: FeatureSplits, encoder: ImageEncoder) -> FeatureSplits:
    """Returns `splits` with the rows of another encoder. All else about their tables is kept."""
    datasets = {name: getattr(splits, name) for name in (*SPLIT_NAMES, "unfiltered_test")}
    if splits.stored_source:  # It has no pixels to encode.
        datasets["source"] = splits.source.take_first(0)

    @functools.cache
    def encode_table(old: FeatureTable) -> FeatureTable:
        indices = np.unique(
            np.concatenate([x.indices for x in datasets.values() if x.table is old])
        )
        subset = table.encode_subset(Dataset(old, indices, indices), encoder, "new embeddings")
        return replace(
            old, row=encoder.row, read_rows=lambda x: subset.take(np.searchsorted(indices, x))
        )

    return replace(
        splits, **{k: replace(x, table=encode_table(x.table)) for k, x in datasets.items()}
    )


def check_input_kinds(splits: Splits[Storage], embedding_dim: int) -> None:
    """Requires embeddings of `embedding_dim` in all splits, or images if that is 0."""
    first, *others = (part for storage in _list_storages(splits) for part in list_parts(storage))
    actual_dim = get_embedding_dim(first)
    for other in others:
        if get_embedding_dim(other) != actual_dim:
            raise UserError(
                f"A run takes one kind of data, but {first.names[0]} is among "
                f"{describe_input_kind(actual_dim)}, and {other.names[0]} among "
                f"{describe_input_kind(get_embedding_dim(other))}."
            )
    if actual_dim != embedding_dim:
        value = format_embedding_input(actual_dim) if actual_dim else "one that takes images"
        role = "target" if isinstance(splits.source.table, StoredSource) else "source"
        raise UserError(
            f"The {role} holds {describe_input_kind(actual_dim)}, and the backbone takes "
            f"{describe_input_kind(embedding_dim)}: set model.backbone to {value}."
        )


def _list_storages(splits: Splits[Storage]) -> list[Storage]:
    storages = (dataset.table for name in SPLIT_NAMES if len(dataset := getattr(splits, name)))
    return [storage for storage in storages if not isinstance(storage, StoredSource)]


def _hash_datasets(classes: Sequence[str], datasets: Mapping[str, FeatureDataset]) -> str:
    hasher = hashlib.sha256(repr(classes).encode())
    for key, dataset in datasets.items():
        hasher.update(key.encode() + dataset.digests.tobytes() + dataset.labels.tobytes())
        if (source_ids := dataset.table.get_part_indices(dataset.indices)) is not None:
            hasher.update(source_ids.tobytes())
    return hasher.hexdigest()


def _get_scale_key(source_index: int) -> str:
    return f"source {source_index + 1}" if source_index else "source"


def _sort_readable(dataset: FeatureDataset) -> FeatureDataset:
    readable = dataset.select(~np.isin(dataset.indices, list(dataset.table.errors)))
    return readable.select(np.lexsort((readable.labels, readable.digests)))


def _intersect_indices(dataset: FeatureDataset, indices: Iterable[int]) -> list[int]:
    return dataset.indices[np.isin(dataset.indices, list(indices))].tolist()


def _check_free_space(splits: Splits[Storage], loader: Loader) -> None:
    """The store may hold nothing but these images, so this is a lower bound on their need."""
    count = sum({id(storage): len(storage.names) for storage in _list_storages(splits)}.values())
    row, file = loader.encoder.row, loader.store.file
    size = count * row.size * row.dtype.itemsize - (file.stat().st_size if file.exists() else 0)
    check_free_space(make_cache_directory("arrays"), size, "the prepared images", "BIAT_TSC_CACHE")


def _check_source_readable(splits: Splits[Storage], readable: FeatureDataset) -> None:
    if not len(readable):
        raise UserError("The source has no readable image.")
    if len(missing := np.setdiff1d(splits.source.labels, readable.labels)):
        names = [splits.classes[label] for label in missing]
        raise UserError(f"The source has no readable image of {format_names(names)}.")


def _describe_blank_images(datasets: Iterable[FeatureDataset]) -> list[str]:
    names = dict.fromkeys(
        x.table.names[n] for x in datasets for n in _intersect_indices(x, x.table.blank_indices)
    )
    return [format_warning(BLANK_WARNING, names, len(names))] if names else []


def _describe_label_conflicts(
    classes: Sequence[str], datasets: Mapping[str, FeatureDataset]
) -> Iterator[str]:
    for name in ("source", "shots", "test"):
        digests, labels = datasets[name].digests, datasets[name].labels
        conflicts = np.flatnonzero((digests[1:] == digests[:-1]) & (labels[1:] != labels[:-1]))
        if len(conflicts) and not isinstance(datasets[name].table.storage, StoredSource):
            pair = datasets[name].select([conflicts[0], conflicts[0] + 1])
            samples = zip(pair.names, pair.labels, strict=True)
            first, second = (f"{path} as {classes[label]!r}" for path, label in samples)
            yield (
                "The same image has several labels, and each counts "
                f"({len(set(digests[conflicts])):,} in all, in the {name}): {first} and {second}."
            )


def _remove_source_images(
    test: FeatureDataset, source: FeatureDataset, notes: list[str]
) -> FeatureDataset:
    is_duplicate = np.isin(test.digests, source.digests)
    if is_duplicate.any():
        notes.append(
            f"Test images that are also in the source go unscored ({is_duplicate.sum():,} of "
            f"{len(test):,}), such as {test.select(is_duplicate).names[0]}."
        )
    return test.select(~is_duplicate)

"""The one dataset type, the storage behind it, and a run's splits."""

import bisect
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np

UNLABELED = -1
OUT_OF_DISTRIBUTION = -2  # The label of an image that is annotated as belonging to no class.


class Table(Protocol):
    @property
    def names(self) -> Sequence[str]:
        """Each sample's path, as predictions.csv shows it."""


class Storage(Table, Protocol):
    """Encoded samples in a fixed order. Datasets on the same storage share its extraction."""

    def read(self, index: int) -> bytes:
        """Returns one sample's file contents. It is thread-safe."""

    def compute_cache_keys(self) -> list[bytes]:
        """Returns a key for each sample that is cheap to compute, and changes when it does."""


class ExtractedTable(Table, Protocol):
    """The part of `features.table.FeatureTable` that a dataset forwards."""

    @property
    def digests(self) -> np.ndarray: ...

    def take(self, indices: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Dataset[T: Table]:
    """Labeled or unlabeled rows of a table: of a `Storage`, or after extraction a `FeatureTable`.

    Attributes:
        table: The samples.
        indices: Shape (N,). This dataset's rows of `table`.
        labels: Shape (N,). Class indices, `UNLABELED` or `OUT_OF_DISTRIBUTION`.
    """

    table: T
    indices: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def names(self) -> list[str]:
        names = self.table.names
        return [names[index] for index in self.indices]

    @property
    def digests(self: "Dataset[ExtractedTable]") -> np.ndarray:
        """A hash of each sample's pixels or embedding."""
        return self.table.digests[self.indices]

    def take(self: "Dataset[ExtractedTable]", positions: Any = slice(None)) -> np.ndarray:
        """Returns the features at `positions` in this dataset, by default all."""
        return self.table.take(self.indices[positions])

    def select(self, positions: Any) -> Self:
        """Returns the subset at `positions`: integers, a boolean mask or a slice."""
        return replace(self, indices=self.indices[positions], labels=self.labels[positions])

    def take_first(self, count: int) -> Self:
        return self.select(slice(count))


@dataclass(frozen=True, kw_only=True)
class Splits[T: Table]:
    """The datasets of one run. All but `target` may be empty."""

    classes: tuple[str, ...]  # The source's, then any that only annotations name.
    source: Dataset[T]
    shots: Dataset[T]  # Labeled target images to train on.
    target: Dataset[T]  # All `UNLABELED`. Where their labels are known, `test` holds them.
    validation: Dataset[T]  # Labeled target images that select the step.
    test: Dataset[T]  # Only ever scored.
    ood: Dataset[T]  # Given with the shots, as belonging to no class.
    notes: tuple[str, ...] = ()  # What a reader of the results should know about this data.
    is_published: bool = False  # A paper's test set is scored whole, duplicates included.
    # The `fingerprint` column of `data.labeled`, by path. Empty unless that is a list of paths.
    listed_fingerprints: Mapping[str, str] = field(default_factory=dict)
    class_numbers: Mapping[str, str] = field(default_factory=dict)  # See `Classes`.


@dataclass(frozen=True, eq=False)
class ConcatenatedStorage:
    """The `Storage` of several sources, end to end."""

    parts: Sequence[Storage]

    @functools.cached_property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(len(part.names) for part in self.parts[:-1])]

    @functools.cached_property
    def names(self) -> list[str]:
        return [name for part in self.parts for name in part.names]

    def read(self, index: int) -> bytes:
        part_index = bisect.bisect(self.offsets, index) - 1
        return self.parts[part_index].read(index - self.offsets[part_index])

    def compute_cache_keys(self) -> list[bytes]:
        return [key for part in self.parts for key in part.compute_cache_keys()]

    def get_part_indices(self, indices: np.ndarray) -> np.ndarray:
        """Returns the index of the part that holds each of `indices`."""
        return np.searchsorted(self.offsets, indices, "right").astype(np.int32) - 1


def concatenate_datasets(datasets: Sequence[Dataset[Storage]]) -> Dataset[Storage]:
    if len(datasets) == 1:
        return datasets[0]
    storage = ConcatenatedStorage([dataset.table for dataset in datasets])
    indices = [x.indices + offset for x, offset in zip(datasets, storage.offsets, strict=True)]
    return Dataset(storage, np.concatenate(indices), np.concatenate([x.labels for x in datasets]))


def list_parts(storage: Storage) -> Sequence[Storage]:
    return storage.parts if isinstance(storage, ConcatenatedStorage) else [storage]

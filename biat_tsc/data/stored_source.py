"""The source of a run that reads no source image: labels and embeddings, or only class names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from biat_tsc.data.decoding.bit_depth import Scale


class StoredEmbeddings(NamedTuple):
    """One encoder's embeddings of M of the source's samples."""

    indices: np.ndarray  # (M,). Ascending.
    values: np.ndarray  # (M, D).


@dataclass(frozen=True, eq=False)
class StoredSource:
    """A `Storage` of N labeled samples without pixels or paths. N may be 0.

    Attributes:
        classes: The class names.
        labels: Shape (N,).
        digests: Shape (N,). With `labels`, they identify the source.
        source_ids: Shape (N,). Each sample's source, if there are several.
        embeddings: By the encoder's `embedding_key`.
        class_numbers: See `Classes`.
        scale: The source's `FeatureTable.scale`.
    """

    classes: tuple[str, ...]
    labels: np.ndarray
    digests: np.ndarray
    source_ids: np.ndarray | None = None
    embeddings: Mapping[str, StoredEmbeddings] = field(default_factory=dict)
    class_numbers: Mapping[str, str] = field(default_factory=dict)
    scale: Scale = field(default_factory=dict)

    @classmethod
    def from_classes(cls, classes: Sequence[str]) -> Self:
        return cls(tuple(classes), np.zeros(0, np.int32), np.zeros(0, "S1"))

    @property
    def names(self) -> list[str]:
        return [""] * len(self.labels)

    def read(self, index: int) -> bytes:
        raise TypeError("A stored source has no images.")

    def compute_cache_keys(self) -> list[bytes]:
        return self.digests.tolist()

    def get_indices(self, embedding_key: str) -> np.ndarray:
        """Returns the samples that have an embedding by that encoder."""
        stored = self.embeddings.get(embedding_key)
        return stored.indices if stored else np.zeros(0, int)

    def get_embeddings(self, embedding_key: str, indices: np.ndarray) -> np.ndarray:
        """Returns the embeddings of `indices`, which must be among those of `get_indices`."""
        stored = self.embeddings[embedding_key]
        return stored.values[np.searchsorted(stored.indices, indices)]

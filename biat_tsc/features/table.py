"""The feature table: one row for each sample of a storage, in memory or in the cache."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import batched

import jax
import numpy as np
from filelock import FileLock

from biat_tsc.data.dataset import ConcatenatedStorage, Dataset, Storage
from biat_tsc.data.decoding.bit_depth import NO_SCALE, Levels, Scale, compute_scale
from biat_tsc.data.readers.embeddings import (
    EmbeddingStorage,
    find_invalid_rows,
    measure_valid_range,
)
from biat_tsc.data.stored_source import StoredSource
from biat_tsc.features.encoder import ImageEncoder
from biat_tsc.features.loader import BLANK_MARKER, DIGEST_SIZE, LoadedImage, Loader
from biat_tsc.utils import cache
from biat_tsc.utils.cache import compute_cache_key
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.logs import track_progress

COMMIT_SECONDS = 0.25  # The most work that a kill can lose.
# Small rows, such as embeddings, stay in memory: a query for each would take longer than a step.
MAX_IN_MEMORY_ROW_BYTES, MAX_IN_MEMORY_BYTES = 1 << 14, 1 << 30
LEVELS_PREFIX = b"levels of a deep image "  # Longer than a content key, so the two never collide.

type FeatureDataset = Dataset[FeatureTable]
type RowReader = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureTable:
    """Rows are resized pixels, the output of cached frozen stages, or the user's embeddings."""

    storage: Storage
    row: jax.ShapeDtypeStruct
    read_rows: RowReader
    digests: np.ndarray  # Of each sample's pixels or embedding.
    cache_keys: Sequence[bytes]  # The storage's. Computing them again would stat every file.
    errors: Mapping[int, str] = field(default_factory=dict)  # Why a sample is unreadable.
    blank_indices: Set[int] = frozenset()
    # How its high-bit-depth images were rendered, or the valid range of its embeddings.
    scale: Scale = field(default_factory=dict)
    content_keys: Sequence[bytes] = ()  # Of each image file's bytes, and its scale if it has one.
    parts: Sequence["FeatureTable"] = ()  # One for each part of a concatenated storage.

    @property
    def names(self) -> Sequence[str]:
        return self.storage.names

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self.read_rows(indices)

    def get_part_indices(self, indices: np.ndarray) -> np.ndarray | None:
        """Returns the source that each of `indices` belongs to, or None if there is only one."""
        if isinstance(self.storage, ConcatenatedStorage):
            return self.storage.get_part_indices(indices)
        if isinstance(self.storage, StoredSource) and self.storage.source_ids is not None:
            return self.storage.source_ids[indices]
        return None

    def map_parts(
        self, indices: np.ndarray, function: Callable[["FeatureTable", np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Calls `function` with each part and its own indices. Returns rows in the given order."""
        if not isinstance(self.storage, ConcatenatedStorage):
            return function(self, indices)
        part_indices = self.storage.get_part_indices(indices)
        pairs = enumerate(zip(self.parts, self.storage.offsets, strict=True))
        results = [function(x, indices[part_indices == n] - offset) for n, (x, offset) in pairs]
        return np.concatenate(results)[np.argsort(np.argsort(part_indices, kind="stable"))]


def wrap_embeddings(storage: EmbeddingStorage, scales: Sequence[Scale] = ()) -> FeatureTable:
    """Rows outside all `scales` are unreadable. By default the range is measured on `storage`."""
    keys, scale = storage.compute_cache_keys(), measure_valid_range(storage)
    return FeatureTable(
        storage=storage,
        row=jax.ShapeDtypeStruct(storage.values.shape[1:], np.float32),
        read_rows=storage.values.__getitem__,
        digests=np.array(keys, f"S{DIGEST_SIZE}"),
        cache_keys=keys,
        errors=find_invalid_rows(storage.values, scales or [scale]),
        scale=scale,
    )


def wrap_stored_source(
    storage: StoredSource, embedding_key: str, row: jax.ShapeDtypeStruct
) -> FeatureTable:
    """Only the rows of `storage.get_indices(embedding_key)` can be read."""

    def read_rows(indices: np.ndarray) -> np.ndarray:
        if not len(indices):
            return np.zeros((0, *row.shape), row.dtype)
        return storage.get_embeddings(embedding_key, indices)

    return FeatureTable(
        storage=storage,
        row=row,
        read_rows=read_rows,
        digests=storage.digests,
        cache_keys=(),
        scale=storage.scale,
    )


def concatenate_tables(storage: ConcatenatedStorage, parts: Sequence[FeatureTable]) -> FeatureTable:
    """Each part keeps its own scale and its own cache entries."""
    pairs = list(zip(storage.offsets, parts, strict=True))
    table: FeatureTable = FeatureTable(
        storage=storage,
        row=parts[0].row,
        read_rows=lambda indices: table.map_parts(indices, FeatureTable.take),
        digests=np.concatenate([part.digests for part in parts]),
        cache_keys=[key for part in parts for key in part.cache_keys],
        errors={offset + n: error for offset, x in pairs for n, error in x.errors.items()},
        blank_indices={offset + n for offset, x in pairs for n in x.blank_indices},
        parts=parts,
    )
    return table


def extract_table(
    storage: Storage, loader: Loader, title: str, scale: Scale = NO_SCALE
) -> FeatureTable:
    """Decodes and encodes the images that the cache lacks.

    Args:
        storage: The images.
        loader: Holds the encoder and its cache store.
        title: Names the progress bar.
        scale: For high-bit-depth images. It overrides the scale measured on `storage`.
    """
    keys = storage.compute_cache_keys()
    rows = _CachedRows(storage, loader, keys)
    # Hosts that share a cache wait for the first, rather than all doing the same work.
    lock_name = compute_cache_key(loader.store.file.name, b"".join(keys)).hex()
    with FileLock(cache.make_cache_directory("arrays") / f"{lock_name}.lock"):
        rows.extract_missing(title, scale)
    loader.store.close()  # This releases its mapped pages. It reopens on demand.
    return FeatureTable(
        storage=storage,
        row=loader.encoder.row,
        read_rows=rows.read_rows,
        digests=rows.digests,
        cache_keys=keys,
        errors=rows.errors,
        blank_indices=rows.blank_indices,
        scale=rows.scale,
        content_keys=rows.content_keys,
    )


class _CachedRows:
    """A storage's rows in the cache store.

    A file's cache key maps to its content key, so a known file is not even read. Unreadable images
    are retried in every run, since a network disk's fault may be transient.

    A high-bit-depth image's cache key maps to its levels instead. When all levels have determined
    the storage's scale, a second key, which includes the scale, maps to its content key.
    """

    def __init__(self, storage: Storage, loader: Loader, cache_keys: Sequence[bytes]):
        self._storage, self._loader, self._cache_keys = storage, loader, list(cache_keys)
        self._row, count = loader.encoder.row, len(cache_keys)
        self._levels: dict[int, Levels] = {}
        self.errors: dict[int, str] = {}
        self.blank_indices: set[int] = set()
        self.digests = np.zeros(count, f"S{DIGEST_SIZE}")
        self.content_keys = [b""] * count
        self.scale = NO_SCALE
        row_bytes = self._row.size * self._row.dtype.itemsize
        is_small = row_bytes <= MAX_IN_MEMORY_ROW_BYTES and count * row_bytes <= MAX_IN_MEMORY_BYTES
        self._in_memory = self._allocate_rows(count) if is_small else None

    def extract_missing(self, title: str, scale: Scale) -> None:
        self._extract(self._load_cached(range(len(self._cache_keys))), title, None)
        self.scale = {**compute_scale(self._levels.values()), **scale}
        for index, levels in self._levels.items():
            key = self._cache_keys[index]
            self._cache_keys[index] = compute_cache_key(key, self.scale[levels.kind])
        self._extract(self._load_cached(sorted(self._levels)), title, self.scale)

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        """Rows that the store has lost since the extraction are extracted again."""
        if self._in_memory is not None:
            return self._in_memory[indices]
        rows = self._allocate_rows(len(indices))
        if missing := self._fill_rows(rows, range(len(indices)), indices.tolist()):
            images = self._load_and_store(indices[missing].tolist(), self.scale)
            for output_index, image in zip(missing, images, strict=True):
                if image.key != self.content_keys[image.item] or image.error:
                    raise UserError(f"{self._storage.names[image.item]} changed during the run.")
                rows[output_index] = image.row
        return rows

    def _load_cached(self, indices: Sequence[int]) -> list[int]:
        """Reads what the store holds about `indices`. Returns those that need extraction."""
        entries = self._loader.store.get("stamps", (self._cache_keys[n] for n in indices))
        cached, missing = [], []
        for index in indices:
            if not (entry := entries.get(self._cache_keys[index])):
                missing.append(index)
            elif entry.startswith(LEVELS_PREFIX):
                self._levels[index] = Levels(*json.loads(entry.removeprefix(LEVELS_PREFIX)))
            else:
                cached.append(index)
                self.content_keys[index] = entry[:DIGEST_SIZE]
                self.digests[index] = entry[DIGEST_SIZE : 2 * DIGEST_SIZE]
                if len(entry) > 2 * DIGEST_SIZE:
                    self.blank_indices.add(index)
        if self._in_memory is not None:
            missing += self._fill_rows(self._in_memory, cached, cached)
        return sorted(missing)

    def _extract(self, indices: list[int], title: str, scale: Scale | None) -> None:
        if not indices:
            return
        images = self._load_and_store(indices, scale)
        for image in track_progress(images, f"Preparing {title}", len(indices), " images"):
            if image.error:
                self.errors[image.item] = image.error
            elif image.levels:
                self._levels[image.item] = image.levels
            else:
                self.content_keys[image.item], self.digests[image.item] = image.key, image.digest
                if image.is_blank:
                    self.blank_indices.add(image.item)
                if self._in_memory is not None:
                    self._in_memory[image.item] = image.row

    def _load_and_store(self, indices: list[int], scale: Scale | None) -> Iterator[LoadedImage]:
        pending: list[LoadedImage] = []
        commit_time = time.monotonic()
        for group in self._loader.load(indices, self._storage.read, scale):
            pending += (image for image in group if not image.error)
            if time.monotonic() - commit_time > COMMIT_SECONDS:
                self._commit(pending)
                pending, commit_time = [], time.monotonic()
            yield from group
        self._commit(pending)

    def _commit(self, images: list[LoadedImage]) -> None:
        self._loader.store.put(
            rows={image.key: image.entry for image in images if image.is_new},
            stamps={self._cache_keys[image.item]: _encode_key_entry(image) for image in images},
        )

    def _fill_rows(
        self, rows: np.ndarray, output_indices: Iterable[int], indices: Iterable[int]
    ) -> list[int]:
        """Reads `indices` from the store into `rows[positions]`. Returns the unfilled positions."""
        missing, query_size = [], max(1, (1 << 20) // self._row.size)
        for pairs in batched(zip(output_indices, indices, strict=True), query_size):
            entries = self._loader.store.get("rows", (self.content_keys[n] for _, n in pairs))
            for output_index, index in pairs:
                if entry := entries.get(self.content_keys[index]):
                    rows[output_index] = self._loader.decode_row(entry)
                else:
                    missing.append(output_index)
        return missing

    def _allocate_rows(self, count: int) -> np.ndarray:
        return np.zeros((count, *self._row.shape), self._row.dtype)


def _encode_key_entry(image: LoadedImage) -> bytes:
    """Returns the value that is stored under the image's cache key."""
    if image.levels:
        return LEVELS_PREFIX + json.dumps(image.levels).encode()
    return image.key + image.digest + BLANK_MARKER * image.is_blank


def encode_subset(dataset: FeatureDataset, encoder: ImageEncoder, title: str) -> FeatureDataset:
    """Returns `dataset` with the rows of another encoder, which runs only on its samples.

    Of a stored source, it returns the longest prefix that has that encoder's embeddings.
    """
    if isinstance(storage := dataset.table.storage, StoredSource):
        is_stored = np.isin(dataset.indices, storage.get_indices(key := encoder.embedding_key))
        prefix = dataset.select(np.logical_and.accumulate(is_stored))
        return replace(prefix, table=wrap_stored_source(storage, key, encoder.row))
    loader, (indices, positions) = Loader(encoder), np.unique(dataset.indices, return_inverse=True)
    table, parts = dataset.table, dataset.table.parts or [dataset.table]
    offsets = table.storage.offsets if isinstance(table.storage, ConcatenatedStorage) else [0]
    encoded = []
    for part, offset in zip(parts, offsets, strict=True):
        own = indices[(offset <= indices) & (indices < offset + len(part.digests))] - offset
        encoded.append(extract_table(_StorageSubset(part, own), loader, title, part.scale))
        for index, reason in encoded[-1].errors.items():
            raise UserError(f"{part.names[own[index]]} is no longer readable: {reason}")
    if table.parts:
        encoded = [concatenate_tables(ConcatenatedStorage([x.storage for x in encoded]), encoded)]
    return Dataset(encoded[0], positions, dataset.labels)


@dataclass(frozen=True)
class _StorageSubset:
    """A `Storage` view of the samples of `table` at `indices`."""

    table: FeatureTable
    indices: np.ndarray

    @property
    def names(self) -> list[str]:
        return [self.table.names[index] for index in self.indices]

    def read(self, index: int) -> bytes:
        return self.table.storage.read(self.indices[index])

    def compute_cache_keys(self) -> list[bytes]:
        return [self.table.cache_keys[index] for index in self.indices]

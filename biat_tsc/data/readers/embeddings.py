"""Reads precomputed embeddings from arrays and from NumPy files."""

import functools
import hashlib
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from biat_tsc.data.dataset import Storage
from biat_tsc.data.decoding.bit_depth import Scale
from biat_tsc.data.names import format_names, has_image_suffix, is_placeholder, normalize_name
from biat_tsc.data.readers.directories import resolve_real_paths
from biat_tsc.data.readers.image_index import ImageIndex
from biat_tsc.data.readers.lists import clean_label, read_rows
from biat_tsc.data.readers.tables import LABEL_HEADINGS
from biat_tsc.utils.errors import UserError

# Normalized array names, most likely first.
EMBEDDING_KEYS = ["embeddings", "embedding", "features", "x", "arr0"]
LABEL_KEYS = [*LABEL_HEADINGS, "y", "arr1"]
PATH_KEYS = ["paths", "path"]
NOT_FINITE_REASON = "its embedding is not finite"
# A row's magnitude is its largest absolute value. One that exceeds every valid row's by this factor
# holds a sentinel, such as -9999. A long tail of magnitudes has no such gap.
MAGNITUDE_GAP = 20
RANGE_KEY = "embedding"  # Of the range of valid values, in a `Scale`.


@dataclass(frozen=True, eq=False)
class EmbeddingStorage:
    """A `Storage` with one embedding per image, and no pixels."""

    names: Sequence[str]
    values: np.ndarray  # Shape (N, D).

    def read(self, index: int) -> bytes:
        return self.values[index].tobytes()

    def compute_cache_keys(self) -> list[bytes]:
        return self._digests

    @functools.cached_property
    def _digests(self) -> list[bytes]:
        return list(map(hash_embedding, self.values))


def hash_embedding(embedding: np.ndarray) -> bytes:
    return hashlib.sha256(embedding.tobytes()).hexdigest()[:16].encode()


def measure_valid_range(storage: EmbeddingStorage) -> Scale:
    """Returns the range that excludes the sentinels. It is empty if no row is finite and nonzero.

    Up to a third of the distinct rows may hold sentinels.
    """
    _, distinct = np.unique(storage.compute_cache_keys(), return_index=True)
    magnitudes = np.sort(_compute_magnitudes(storage.values)[distinct])
    magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    if not len(magnitudes):
        return {}
    largest = magnitudes[-1 - len(magnitudes) // 3 :]
    limits = MAGNITUDE_GAP * largest
    limit = float(limits[np.argmax(np.r_[largest[1:], np.inf] > limits)])
    return {RANGE_KEY: (-limit, limit)}


def find_invalid_rows(values: np.ndarray, scales: Iterable[Scale]) -> dict[int, str]:
    """Returns the reason, by index, for each row that is not finite or is outside all `scales`."""
    limit = max((scale[RANGE_KEY][1] for scale in scales if RANGE_KEY in scale), default=np.inf)
    magnitudes = _compute_magnitudes(values)

    def describe_row(row: np.ndarray) -> str:
        if not np.isfinite(row).all():
            return NOT_FINITE_REASON
        value = row[np.abs(row).argmax()]
        return f"its embedding holds {value:g}, over {MAGNITUDE_GAP} times any valid value"

    indices = np.flatnonzero(~np.isfinite(magnitudes) | (magnitudes > limit))
    return {index: describe_row(values[index]) for index in indices.tolist()}


def get_embedding_dim(storage: Storage) -> int:
    """Returns the dimension of the stored embeddings, or 0 if `storage` contains images."""
    return storage.values.shape[1] if isinstance(storage, EmbeddingStorage) else 0


def describe_input_kind(embedding_dim: int) -> str:
    return f"embeddings of width {embedding_dim:,}" if embedding_dim else "images"


def convert_embeddings(values: np.ndarray, origin: str) -> np.ndarray:
    """Validates an array of shape (N, D), and returns it as contiguous float32."""
    if values.ndim != 2 or values.dtype.kind in "OSUcMm" or not values.shape[1]:
        raise UserError(
            f"Embeddings are numbers, with a row for each image, but {origin} has {values.dtype} "
            f"of shape {values.shape}."
        )
    with np.errstate(over="ignore"):  # An embedding that overflows is skipped and reported later.
        return np.ascontiguousarray(values, np.float32)


def convert_labels(values: np.ndarray, sample_count: int, origin: str) -> list[str]:
    """Returns one label per sample as text. None, NaN and -1 become empty strings."""
    if values.shape not in ((sample_count,), (sample_count, 1)):
        raise UserError(
            f"Expected a label for each of the {sample_count:,} rows of {origin}, not an array of "
            f"shape {values.shape}."
        )

    def format_label(label: Any) -> str:
        label = label.item() if getattr(label, "ndim", None) == 0 else label
        if isinstance(label, list | tuple | set | dict | np.ndarray):
            raise UserError(f"An image takes one label, but one in {origin} has {label!r}.")
        is_integral = isinstance(label, float) and label.is_integer()
        text = clean_label(_convert_to_text(int(label) if is_integral else label))
        return "" if label is None or is_placeholder(text) else text

    return list(map(format_label, values.ravel().tolist()))


def find_key(expected: Iterable[str], keys: Iterable[Any]) -> Any:
    """Returns the key whose normalized name comes first in `expected`, or None."""
    normalized = {normalize_name(str(key)): key for key in keys}
    return next((normalized[name] for name in expected if name in normalized), None)


def index_embeddings(file: Path, needs_labels: bool = False) -> ImageIndex:
    """Indexes an .npz or .npy file.

    Args:
        file: Embeddings of shape (N, D), and optionally N labels and N paths.
        needs_labels: Whether a file without labels is an error.

    Returns:
        The index. A sample is named by its path if the file has paths, or else FILE/INDEX.

    Raises:
        UserError: The file is corrupt, or an array is missing or has the wrong shape.
    """
    arrays, origin = _load_arrays(file), str(file)
    embedding_key, label_key = find_key(EMBEDDING_KEYS, arrays), find_key(LABEL_KEYS, arrays)
    if embedding_key is None or (needs_labels and label_key is None):
        missing = "embeddings" if embedding_key is None else "labels"
        raise UserError(
            f"{file} has no `{missing}` among its arrays ({format_names(list(arrays))}). Write it "
            "with np.savez(FILE, embeddings=X, labels=y)."
        )
    values = convert_embeddings(arrays[embedding_key], origin)
    if not (count := len(values)):
        raise UserError(f"There are no embeddings in {origin!r}.")
    labels = convert_labels(arrays[label_key], count, origin) if label_key else [""] * count
    path_key = find_key(PATH_KEYS, arrays)
    paths = arrays[path_key].ravel().tolist() if path_key else range(count)
    names = list(map(_convert_to_text, paths))
    if not len(names) == len(set(names)) == count:
        raise UserError(f"{file} needs a different path for each of its {count:,} embeddings.")
    names = [name if "/" in name or has_image_suffix(name) else f"{file}/{name}" for name in names]
    storage = EmbeddingStorage(names, values)
    return ImageIndex(origin, storage, np.arange(count), [(label,) for label in labels])


def index_embedding_labels(file: Path, target: EmbeddingStorage) -> ImageIndex:
    """Indexes a CSV file that labels samples of `target`, named as in predictions.csv."""
    path_indices = {path: index for index, path in enumerate(resolve_real_paths(target.names))}
    rows = read_rows(file)
    paths = [row["path"] for row in rows]
    indices = [path_indices.get(path, -1) for path in resolve_real_paths(paths)]
    if -1 in indices:
        raise UserError(
            f"{file} names {paths[indices.index(-1)]!r}, which is not in the target. Its samples "
            f"are named {format_names(target.names, 2)}."
        )
    labels = [(row["label"],) for row in rows]
    fingerprints = {row["path"]: row.get("fingerprint", "") for row in rows}
    return ImageIndex(str(file), target, np.array(indices, int), labels, fingerprints=fingerprints)


def _compute_magnitudes(values: np.ndarray) -> np.ndarray:
    """In float64, so that a multiple of the largest float32 does not overflow."""
    return np.maximum(values.max(1), -values.min(1)).astype(float)


def _convert_to_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _load_arrays(file: Path) -> Mapping[str, np.ndarray]:
    try:
        with file.open("rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            return {"embeddings": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{file} is corrupt, or contains Python objects, which are never loaded. Save arrays "
            "of numbers or of text, such as labels.astype(str)."
        ) from error

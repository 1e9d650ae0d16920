"""A run's record of its target: a snapshot for query selection, and a manifest of its files."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from PIL import Image

from biat_tsc.data.decoding import hash_contents, hash_pixels, render_raster
from biat_tsc.data.decoding.bit_depth import Scale
from biat_tsc.data.decoding.formats import load_raster
from biat_tsc.data.readers.directories import FileStorage, get_file_version, resolve_real_paths
from biat_tsc.data.readers.embeddings import EmbeddingStorage
from biat_tsc.runs.archive import load_working_directory
from biat_tsc.runs.directory import (
    MANIFEST_FILE,
    TARGET_SNAPSHOT_FILE,
    DamagedFileError,
    RunDirectory,
)
from biat_tsc.utils.cache import Store, compute_cache_key
from biat_tsc.utils.errors import UserError

if TYPE_CHECKING:
    from biat_tsc.features.table import FeatureDataset

SAMPLE_BYTES = 4096
# All are tried, the common ones first: the backbone chooses the filter, and it may need a plugin.
FILTERS = sorted((x.name.lower() for x in Image.Resampling), key=lambda x: x[:2] != "bi")
_SNAPSHOT_KEYS = ("names", "digests", "chances", "threshold")


class TargetSnapshot(NamedTuple):
    """The target's predictions, for use without the network or the images, in the target's order.

    Attributes:
        names: The paths, as in predictions.csv.
        digests: The hash of each sample, shape (N,).
        posterior: The classifier's output, shape (N, C + 1). The last column is for OOD samples.
        threshold: The confidence from which a prediction is accepted without an audit.
    """

    names: list[str]
    digests: np.ndarray
    posterior: np.ndarray
    threshold: float

    def save(self, directory: RunDirectory) -> None:
        values = json.dumps(self.names).encode(), *self[1:]
        directory.write_arrays(TARGET_SNAPSHOT_FILE, dict(zip(_SNAPSHOT_KEYS, values, strict=True)))

    @classmethod
    def load(cls, directory: RunDirectory) -> Self:
        try:
            arrays = directory.read_arrays(TARGET_SNAPSHOT_FILE)
            names, digests, posterior, threshold = (arrays[k] for k in _SNAPSHOT_KEYS)
        except (DamagedFileError, KeyError) as error:
            file = directory.path / TARGET_SNAPSHOT_FILE
            raise UserError(f"{file} is damaged: run `adapt` again.") from error
        return cls(json.loads(names.item()), digests, posterior, float(threshold))


class ManifestEntry(NamedTuple):
    """What a target path held when the run read it."""

    digest: str  # Of the rendered pixels, or of the embedding.
    file_hash: str  # `hash_contents`; for an embedding's image, `hash_samples`. Empty if unknown.


Manifest = Mapping[str, ManifestEntry]  # By the paths of predictions.csv; readable images only.


def build_manifest(target: "FeatureDataset") -> Manifest:
    """Returns an entry for each sample. TFDS records have none, since users do not edit them."""
    table, names = target.table, target.names
    if isinstance(table.storage, EmbeddingStorage):
        hashes = _hash_samples_cached(names)
    elif isinstance(table.storage, FileStorage):
        hashes = [table.content_keys[index].hex() for index in target.indices.tolist()]
    else:
        return {}
    entries = map(ManifestEntry, map(bytes.decode, target.digests.tolist()), hashes)
    return dict(zip(names, entries, strict=True))


def save_manifest(directory: RunDirectory, manifest: Manifest) -> None:
    if manifest:
        directory.write(MANIFEST_FILE, json.dumps(manifest))


def load_manifest(directory: RunDirectory) -> Manifest:
    """Returns the stored manifest, or else one that is reconstructed from the snapshot.

    Raises:
        UserError: If the file that it reads is damaged.
    """
    if not directory.has_file(MANIFEST_FILE):
        return _load_snapshot_manifest(directory)
    try:
        entries = json.loads(directory.read(MANIFEST_FILE))
    except ValueError as error:
        file = directory.path / MANIFEST_FILE
        raise UserError(f"{file} is damaged: run `adapt` again.") from error
    return {name: ManifestEntry(*entry) for name, entry in entries.items()}


def load_digests(directory: RunDirectory) -> dict[str, str]:
    """Returns the digests by path. It skips a damaged file, which the caller's run will rewrite."""
    for load_entries in (load_manifest, _load_snapshot_manifest):
        with contextlib.suppress(UserError):
            return {name: entry.digest for name, entry in load_entries(directory).items()}
    return {}


def _load_snapshot_manifest(directory: RunDirectory) -> Manifest:
    """Replaces a missing or damaged manifest. It has no file hashes."""
    if not directory.has_file(TARGET_SNAPSHOT_FILE):
        return {}
    snapshot = TargetSnapshot.load(directory)
    pairs = zip(snapshot.names, snapshot.digests.tolist(), strict=True)
    return {name: ManifestEntry(digest.decode(), "") for name, digest in pairs}


def find_previous_digests(directory: RunDirectory, names: list[str]) -> list[str]:
    """Returns the digest that each of `names` had in the run, or "" for a name that it lacks."""
    stored, base = load_digests(directory), load_working_directory(directory)
    stored_paths = resolve_real_paths(os.path.join(base, name) for name in stored)  # noqa: PTH118
    by_path = dict(zip(stored_paths, stored.values(), strict=True))
    pairs = zip(names, resolve_real_paths(names), strict=True)
    return [by_path.get(path) or stored.get(name, "") for name, path in pairs]


def has_reassigned_paths(directory: RunDirectory, target: "FeatureDataset") -> bool:
    """Whether a path of the run now holds another image, as after a swap of two names."""
    previous_digests = find_previous_digests(directory, target.names)
    pairs = zip(previous_digests, target.digests.tolist(), strict=True)
    return any(previous not in ("", digest.decode()) for previous, digest in pairs)


def is_same_image(contents: bytes, entry: ManifestEntry, size: int, scale: Scale) -> bool:
    """Whether a file has the recorded bytes or, rendered at `size`, the recorded pixels.

    Raises:
        UnreadableImage: If the bytes differ and cannot be decoded.
    """
    if hash_contents(contents).hex() == entry.file_hash:
        return True
    raster = load_raster(contents, size)
    renderings = (render_raster(raster, size, resample, scale) for resample in FILTERS)
    return any(hash_pixels(pixels).decode() == entry.digest for pixels in renderings)


def _hash_samples_cached(paths: list[str]) -> list[str]:
    """`hash_samples` of each path. A file that is unchanged since the last call is not opened."""
    statuses = zip(paths, map(get_file_version, paths), strict=True)
    keys = {path: compute_cache_key("samples", path, status) for path, status in statuses if status}
    cached = Store("hashes", read_only=True).get("stamps", keys.values())
    if new := {key: hash_samples(path).encode() for path, key in keys.items() if key not in cached}:
        with contextlib.suppress(UserError):  # A full cache must not fail a finished run.
            Store("hashes").put(stamps=new)
    hashes = {**cached, **new}
    return [hashes[keys[path]].decode() if path in keys else "" for path in paths]


def hash_samples(path: str) -> str:
    """Hashes a file's size, start, middle and end; returns "" if it is not a readable file.

    A run on embeddings has no other reason to read its images, which may fill terabytes.
    """
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # noqa: PTH113 - it never raises.
        return ""
    with Path(path).open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        offsets = 0, size // 2, max(size - SAMPLE_BYTES, 0)
        samples = b"".join(os.pread(file.fileno(), SAMPLE_BYTES, offset) for offset in offsets)
    return hash_contents(size.to_bytes(8) + samples).hex()

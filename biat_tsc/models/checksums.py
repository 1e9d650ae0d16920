"""Checksums of the weight files that this package writes. safetensors has none of its own."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from biat_tsc.utils.errors import UserError

CHECKSUM_KEY = "biat_tsc_checksum"  # In the metadata of a run's safetensors files.
EXPORT_MANIFEST = "classifier.json"  # Its `sha256` has an entry for each other file of an export.


def serialize_tensors(tensors: dict[str, np.ndarray]) -> bytes:
    """Returns a safetensors file whose metadata holds the checksum of the contiguous `tensors`."""
    return safetensors.numpy.save(tensors, {CHECKSUM_KEY: compute_checksum(tensors)})


def deserialize_tensors(contents: bytes) -> tuple[dict[str, np.ndarray], bool]:
    """Returns the tensors of a safetensors file, and whether a checksum has verified them.

    Raises:
        ValueError: If `contents` cannot be parsed, or does not match its checksum.
    """
    try:
        tensors = safetensors.numpy.load(contents)
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from error
    header = json.loads(contents[8 : 8 + int.from_bytes(contents[:8], "little")])
    expected = (header.get("__metadata__") or {}).get(CHECKSUM_KEY)
    if expected is not None and compute_checksum(tensors) != expected:
        raise ValueError("its tensors do not match their checksum")
    return tensors, expected is not None


def has_valid_checksum(path: Path) -> bool:
    """Whether a local file has a checksum and matches it. It holds one tensor at a time."""
    with suppress(safetensors.SafetensorError), safetensors.safe_open(path, "np") as file:
        expected = (file.metadata() or {}).get(CHECKSUM_KEY)
        return expected == _hash_tensors(file.keys(), file.get_tensor)
    return False


def compute_checksum(tensors: Mapping[str, np.ndarray]) -> str:
    return _hash_tensors(tensors, tensors.__getitem__)


def _hash_tensors(names: Iterable[str], get_tensor: Callable[[str], np.ndarray]) -> str:
    hasher = xxhash.xxh3_128()
    for name in sorted(names):
        tensor = get_tensor(name)
        hasher.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        hasher.update(np.ravel(tensor).view(np.uint8).data)
    return hasher.hexdigest()


def verify_pretrained_file(path: Path) -> None:
    """Checks a safetensors file if it is a run's or an export's. Others have no checksum."""
    with safetensors.safe_open(path, "np") as file:
        if CHECKSUM_KEY in (file.metadata() or {}):
            deserialize_tensors(path.read_bytes())
    if expected := _read_export_hashes(path.parent).get(path.name):
        with path.open("rb") as contents:
            if hashlib.file_digest(contents, "sha256").hexdigest() != expected:
                raise UserError(
                    f"{path} is damaged: its SHA-256 is not the one in {EXPORT_MANIFEST}. Export "
                    "the run again."
                )


def _read_export_hashes(directory: Path) -> dict[str, str]:
    try:
        return dict(json.loads((directory / EXPORT_MANIFEST).read_bytes())["sha256"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # No export, or an older one.
        return {}

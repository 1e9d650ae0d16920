"""The run directory, local or on cloud storage: its file names, its metadata and its lock.

No file in it records the directory's own path, so a run can be moved.
"""

import contextlib
import io
import json
import logging
import mmap
import os
import threading
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from etils import epath
from filelock import FileLock, Timeout
from ml_collections import ConfigDict

from biat_tsc.config.data_paths import join_paths, split_paths
from biat_tsc.config.fields import Config, Origin, apply_overrides
from biat_tsc.data.decoding.bit_depth import Scale
from biat_tsc.runs.migration import FORMAT_VERSION, migrate_config
from biat_tsc.utils import __version__
from biat_tsc.utils.atomic import write_atomically
from biat_tsc.utils.cache import make_cache_directory
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.paths import is_remote, resolve_path

CONFIG_FILE = "config.json"
RESULTS_FILE = "results.json"  # A run that has it is finished.
METRICS_FILE = "metrics.jsonl"
EVENTS_PREFIX = "events"  # Of TensorBoard's files.
CHECKPOINT_DIRECTORY = "checkpoints"
PSEUDO_LABEL_DIRECTORY = "pseudo_labels"  # One STEP.npz for each time that they were inferred.
FINE_TUNING_DIRECTORY = "fine_tuning"  # Updates reuse it, so it is not archived.
FINE_TUNING_RESULT_FILE = "result.npz"  # In each of its subdirectories.
MODEL_FILE = "model.safetensors"
FROZEN_WEIGHTS_FILE = "frozen.safetensors"
VLM_WEIGHTS_FILE = "vlm.safetensors"  # Its image tower, if `predict` uses that by default.
PREDICTIONS_FILE = "predictions.csv"
PREDICTIONS_BACKUP_FILE = ".predictions.csv"  # As the run wrote it, so that edits can be detected.
SOURCE_ISSUES_FILE = "source_issues.csv"
STORED_SOURCE_FILE = "stored_source.npz"  # Updates may need it, so it is not archived.
WORKING_DIRECTORY_FILE = ".directory"  # The base of the relative paths in the predictions.
ANNOTATIONS_FILE = "answers.csv"
ANNOTATIONS_BACKUP_FILE = ".answers.csv"  # As this package last wrote it.
ANNOTATIONS_LOCK_FILE = ".answers.lock"
AUDIT_FILE = "audit.json"
TARGET_SNAPSHOT_FILE = "target.npz"
ANNOTATION_MODEL_FILE = "annotation_model.npz"
MANIFEST_FILE = "target_manifest.json"
REPORT_FILE = "report.html"
REPORT_DATA_FILE = "report.json"
ARCHIVE_DIRECTORY = "earlier"
LOCK_FILE = ".lock"

# What training writes beside config.json. An update archives them, and a new run must find none.
OUTPUT_FILES = (
    *(METRICS_FILE, CHECKPOINT_DIRECTORY, PREDICTIONS_FILE, RESULTS_FILE, REPORT_FILE),
    *(REPORT_DATA_FILE, MODEL_FILE, FROZEN_WEIGHTS_FILE, TARGET_SNAPSHOT_FILE, MANIFEST_FILE),
    *(PSEUDO_LABEL_DIRECTORY, ANNOTATION_MODEL_FILE, SOURCE_ISSUES_FILE, VLM_WEIGHTS_FILE),
)

# The config fields that hold paths. Their files may move, since content hashes identify them.
_ROOT_RELATIVE_FIELDS = {"data.source", "data.target", "data.labeled", "data.test"}
PATH_FIELDS = _ROOT_RELATIVE_FIELDS | {"data.root", "data.splits"}
PATH_FIELDS |= {"model.weights", "model.large_teacher_weights", "model.fine_tune_weights"}

# The keys of config.json that are not config fields.
METADATA_KEYS = {"format_version", "preset", "departures", "classes", "split_hash", "weights_hash"}
METADATA_KEYS |= {"scales", "source_hash", "answers", "audit", "migrated_fields", "is_labeler"}
METADATA_KEYS |= {"fine_tuned"}

HEARTBEAT_SECONDS = 15.0

# The target indices that an audit has drawn, in order. Each maps to the number of non-random
# annotations that existed when it was drawn.
AuditSample = Mapping[int, int]

log = logging.getLogger(__name__)


class DamagedFileError(UserError):
    """A file in a run directory fails its checksum, or cannot be parsed."""


class FineTunedBackbone(NamedTuple):
    """The network that has replaced a run's pretrained backbone. The field names are stored."""

    fields: Mapping[str, Any]  # The config fields that differ for it, by dotted name.
    weights_hash: str


@dataclass(frozen=True)
class RunMetadata:
    """The contents of config.json: the config, and what identifies the run's data and weights.

    Attributes:
        config: With every default filled in.
        classes: The class names, by index.
        split_hash: The hash of the samples and labels of all splits.
        weights_hash: The hash of the pretrained weights.
        scales: The intensity scale of high-bit-depth images, or the valid range of embeddings, for
            "source" and "target".
        source_hash: The hash of the source alone. It is empty in format 1.
        annotations: The labels that the run was given, by image fingerprint.
        audit_sample: The annotated part of the audit sample.
        migrated_fields: The config fields that were added after the run began.
        is_labeler: Whether `config.method` is a labeler. The run then stores annotations and a
            calibrator.
        fine_tuned: Set if `model.fine_tune` has replaced the backbone.
    """

    config: Config
    classes: tuple[str, ...]
    split_hash: str
    weights_hash: str
    scales: Mapping[str, Scale] = field(default_factory=dict)
    source_hash: str = ""
    annotations: Mapping[str, str] = field(default_factory=dict)
    audit_sample: AuditSample = field(default_factory=dict)
    migrated_fields: tuple[str, ...] = ()
    is_labeler: bool = False
    fine_tuned: FineTunedBackbone | None = None

    @property
    def classifier_config(self) -> Config:
        """The config that describes the run's classifier."""
        tuned = self.fine_tuned
        return apply_overrides(self.config, tuned.fields) if tuned else self.config

    @property
    def encoder_hash(self) -> str:
        """The hash of the weights that the classifier's backbone has or started from."""
        return (self.fine_tuned or self).weights_hash

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Parses the result of `migrate_config`."""
        scales = values["scales"].items()
        return cls(
            extract_config(values),
            tuple(values["classes"]),
            values["split_hash"],
            values["weights_hash"],
            {domain: {k: tuple(v) for k, v in scale.items()} for domain, scale in scales},
            values["source_hash"],
            annotations=values["answers"],
            audit_sample=dict(values["audit"]),
            migrated_fields=tuple(values["migrated_fields"]),
            is_labeler=values["is_labeler"],
            fine_tuned=values["fine_tuned"] and FineTunedBackbone(**values["fine_tuned"]),
        )

    def to_json(self) -> dict[str, Any]:
        return resolve_config_paths(self.config) | {
            "preset": self.config.origin.preset,
            "departures": self.config.origin.departures,
            "format_version": FORMAT_VERSION,
            "classes": self.classes,
            "split_hash": self.split_hash,
            "weights_hash": self.weights_hash,
            "scales": self.scales,
            "source_hash": self.source_hash,
            "answers": self.annotations,
            "audit": [*self.audit_sample.items()],
            "migrated_fields": self.migrated_fields,
            "is_labeler": self.is_labeler,
            "fine_tuned": self.fine_tuned and self.fine_tuned._asdict(),
        }


class RunDirectory:
    """Reads and writes a run's files, by their names. `path` may be a cloud storage URL."""

    def __init__(self, path: str | os.PathLike[str]):
        self.path = resolve_path(path)

    def has_file(self, name: str) -> bool:
        """Whether a file or a subdirectory has that name."""
        return (self.path / name).exists()

    def write(self, name: str, contents: str | bytes, fsync: bool = False) -> None:
        """Writes a file atomically. With `fsync`, it also survives a power failure."""
        data = encode_text(contents) if isinstance(contents, str) else contents
        if is_remote(self.path):  # An object appears only once its upload is complete.
            (self.path / name).write_bytes(data)
        else:
            write_atomically(Path(self.path, name), data, fsync=fsync)

    def write_shared(self, name: str, cache_key: object, serialize: Callable[[], bytes]) -> None:
        """Writes a large file that many runs hold, as a hard link into the cache if possible.

        Args:
            name: The file's name.
            cache_key: A value whose `repr` determines the contents.
            serialize: Returns the contents. A cache hit skips it.
        """
        if not is_remote(self.path):
            with contextlib.suppress(OSError, UserError):
                Path(self.path, name).hardlink_to(_ensure_cached_file(cache_key, serialize))
                return
        self.write(name, serialize())

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=2) + "\n")

    def write_arrays(self, name: str, arrays: Mapping[str, Any], fsync: bool = False) -> None:
        np.savez(buffer := io.BytesIO(), **arrays)
        self.write(name, buffer.getvalue(), fsync)

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        """Reads an .npz file. Raises `DamagedFileError` if a member fails its CRC."""
        try:
            # np.load of the whole archive would return a member with a damaged header as bytes.
            with zipfile.ZipFile(io.BytesIO(self.read(name))) as archive:
                members = {x.removesuffix(".npy"): archive.read(x) for x in archive.namelist()}
            return {key: np.load(io.BytesIO(contents)) for key, contents in members.items()}
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise DamagedFileError(f"{self.path / name} is damaged") from error

    def find_arrays(self, name: str) -> dict[str, np.ndarray] | None:
        """Like `read_arrays`, but returns None if the file is missing or damaged."""
        with contextlib.suppress(DamagedFileError):
            return self.read_arrays(name) if self.has_file(name) else None
        return None

    def read(self, name: str) -> bytes:
        """Returns a file's contents. Raises `UserError` if it does not exist."""
        return self._require_file(name).read_bytes()

    def read_optional(self, name: str) -> bytes | None:
        return self.read(name) if self.has_file(name) else None

    def list_names(self, subdirectory: str = "") -> list[str]:
        """Returns the names in `subdirectory`, or none if it does not exist."""
        path = self.path / subdirectory
        return [child.name for child in path.iterdir()] if path.is_dir() else []

    def read_json(self, name: str) -> Any:
        return _read_json_file(self._require_file(name))

    def load_metadata(self) -> RunMetadata:
        return RunMetadata.from_json(read_config_file(self._require_file(CONFIG_FILE)))

    def find_metadata(self) -> RunMetadata | None:
        """Like `load_metadata`, but returns None if the directory holds no run."""
        return self.load_metadata() if self.has_file(CONFIG_FILE) else None

    def load_metrics(self) -> list[dict[str, Any]]:
        """Returns the records of metrics.jsonl. Damaged lines are skipped: only plots need them."""
        lines = (self.read_optional(METRICS_FILE) or b"").splitlines()
        records = []
        for line in lines:
            with contextlib.suppress(ValueError):
                records.append(json.loads(line))
        if count := len(lines) - len(records):
            file = self.path / METRICS_FILE
            log.warning("Skipping damaged lines of %s (%d of %d).", file, count, len(lines))
        return records

    def _require_file(self, name: str) -> epath.Path:
        if not self.has_file(name):
            state = "has not finished" if self.has_file(CONFIG_FILE) else "is not a run directory"
            raise UserError(f"{self.path} {state}: it holds no {name}.")
        return self.path / name


def encode_text(text: str) -> bytes:
    """Encodes as UTF-8, escaping the surrogates of undecodable file names."""
    return text.encode(errors="backslashreplace")


def read_config_file(file: epath.Path) -> dict[str, Any]:
    """Returns the contents of a config.json, migrated to the current format.

    Raises:
        UserError: If the file is damaged, is another program's, or has a newer format.
    """
    stored = _read_json_file(file)
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if version is None:
        raise UserError(f"{file.parent} holds a foreign {file.name}: choose another directory.")
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{file.parent} has format version {version}, and this biat_tsc reads up to "
            f"{FORMAT_VERSION}: upgrade it."
        )
    return migrate_config(stored)


def extract_config(stored: Mapping[str, Any]) -> Config:
    """Returns the config fields of a migrated config.json."""
    origin = Origin(stored["preset"], tuple(stored["departures"]))
    return Config.from_fields({k: v for k, v in stored.items() if k not in METADATA_KEYS}, origin)


def resolve_config_paths(config: ConfigDict) -> dict[str, Any]:
    """Returns `config` as a dict whose paths do not depend on the working directory."""
    fields, has_root = config.to_dict(), config.data.root or config.data.dataset
    for path_field in PATH_FIELDS - _ROOT_RELATIVE_FIELDS if has_root else PATH_FIELDS:
        section, name = path_field.split(".")
        paths = split_paths(fields[section][name])
        fields[section][name] = join_paths([*map(_make_absolute, paths)])
    return fields


def _make_absolute(name: str) -> str:
    return str(Path(name).absolute()) if name and Path(name).exists() else name


def _read_json_file(file: epath.Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is damaged: {error}") from error


def _ensure_cached_file(cache_key: object, serialize: Callable[[], bytes]) -> Path:
    """Verifies the file on every call, since a write through any run's hard link changes it."""
    cache = make_cache_directory("weights")
    pointer = cache / f"{xxhash.xxh3_128_hexdigest(ascii((__version__, cache_key)).encode())}.name"
    with contextlib.suppress(OSError, ValueError):
        if _is_intact(file := cache / pointer.read_text()):
            return file
    if not _is_intact(file := cache / xxhash.xxh3_128_hexdigest(data := serialize())):
        write_atomically(file, data)
    write_atomically(pointer, file.name.encode())
    return file


def _is_intact(file: Path) -> bool:
    """Whether the hash of its contents equals its name."""
    with (
        contextlib.suppress(OSError, ValueError),
        file.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as contents,
    ):
        return xxhash.xxh3_128_hexdigest(contents) == file.name
    return False


@contextlib.contextmanager
def lock_directory(directory: RunDirectory) -> Iterator[None]:
    """Creates `directory` and locks it. Raises `UserError` if another run holds the lock."""
    directory.path.mkdir(parents=True, exist_ok=True)
    file = directory.path / LOCK_FILE
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_hold_lease(file) if is_remote(file) else FileLock(file, timeout=0))
        except Timeout:
            raise UserError(f"Another run is using {directory.path}.") from None
        yield


@contextlib.contextmanager
def _hold_lease(file: epath.Path) -> Iterator[None]:
    """Cloud storage has no locks, so the holder rewrites `file`, and others poll it for changes."""
    if file.exists():
        token = file.read_text()
        time.sleep(2.5 * HEARTBEAT_SECONDS)
        if file.exists() and file.read_text() != token:
            raise Timeout(str(file))
    is_released = threading.Event()

    def renew_lease() -> None:
        file.write_text(uuid.uuid4().hex)

    def try_update(update: Callable[[], None]) -> None:
        try:
            update()
        except Exception as error:  # The next renewal may succeed, and a leftover lease expires.
            log.warning("Could not update %s: %s", file, error)

    def send_heartbeats() -> None:
        while not is_released.wait(HEARTBEAT_SECONDS):
            try_update(renew_lease)

    renew_lease()
    thread = threading.Thread(target=send_heartbeats, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_released.set()
        thread.join()
        try_update(lambda: file.unlink(missing_ok=True))

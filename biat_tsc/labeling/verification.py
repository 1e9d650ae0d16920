"""Checks that a run's target files are unchanged since it classified them."""

import logging
import os
from collections.abc import Sequence

from biat_tsc.config.data_paths import relocate_data_paths
from biat_tsc.data.decoding.formats import UnreadableImageError
from biat_tsc.data.names import format_names, has_embedding_suffix
from biat_tsc.data.readers import resolve_data_path
from biat_tsc.data.readers.directories import read_image
from biat_tsc.data.readers.embeddings import index_embeddings
from biat_tsc.runs import archive
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.runs.target_snapshot import hash_samples, is_same_image, load_manifest
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.parallel import get_cpu_count, prefetch_map

log = logging.getLogger(__name__)


class TargetVerifier:
    """Compares contents, so a file that was touched, copied or moved with its directory passes.

    Files are named as in predictions.csv. A missing file is for the caller to report.
    """

    def __init__(self, directory: RunDirectory):
        self._directory, self._metadata = directory, directory.load_metadata()
        self._manifest = load_manifest(directory)
        self._base_directory = archive.load_working_directory(directory)
        self._has_embeddings = has_embedding_suffix(self._metadata.config.data.target)

    def check_files(self, names: Sequence[str]) -> None:
        """Raises `UserError` if any of these files has changed."""
        results = prefetch_map(self._is_changed, names, min(get_cpu_count(), 16))
        self._raise_if_changed([x for x, changed in zip(names, results, strict=True) if changed])

    def warn_if_unverifiable(self) -> None:
        entries = self._manifest.values()
        if not any(entry.file_hash or not self._has_embeddings for entry in entries):
            log.warning(
                "%s has no hashes of its target files, so changes to them go undetected. Run "
                "`adapt` again to record them.",
                self._directory.path,
            )

    def check_embeddings(self) -> None:
        """Raises `UserError` if a row that is named FILE/INDEX now holds another embedding."""
        data = self._metadata.config.data
        target = relocate_data_paths(data, self._directory.path)["data.target"]
        file = resolve_data_path(str(target), data.root)
        if not self._has_embeddings or not file.is_file():
            return
        storage = index_embeddings(file).storage
        pairs = zip(storage.names, storage.compute_cache_keys(), strict=True)
        # The run may have spelled the file's path in another way.
        digests = {name.replace(str(file), file.name, 1): x.decode() for name, x in pairs}
        changed = []
        for name, entry in self._manifest.items():
            key = name if name in digests else "/".join(name.split("/")[-2:])
            if digests.get(key, entry.digest) != entry.digest:
                changed.append(name)
        self._raise_if_changed(changed)

    def _is_changed(self, name: str) -> bool:
        path, entry = str(self._base_directory / name), self._manifest.get(name)
        if not entry or not os.path.isfile(path):  # noqa: PTH113 - it never raises.
            return False
        if self._has_embeddings:
            return bool(entry.file_hash) and hash_samples(path) != entry.file_hash
        size, scale = self._metadata.config.data.resize, self._metadata.scales["target"]
        try:
            return not is_same_image(read_image(path), entry, size, scale)
        except UnreadableImageError:
            return True

    def _raise_if_changed(self, names: Sequence[str]) -> None:
        if names:
            advice = "Check that the embeddings match their images, then run"
            raise UserError(
                f"The contents of {format_names(names, 4)} have changed since the run in "
                f"{self._directory.path}. {advice if self._has_embeddings else 'Run'} `adapt` "
                "again."
            )

"""Stores the source's labels and embeddings in the run, and finds them in place of its images."""

import json
import os
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from biat_tsc.config.data_paths import split_paths
from biat_tsc.data.stored_source import StoredEmbeddings, StoredSource
from biat_tsc.runs import directory as run_files
from biat_tsc.runs.archive import list_archived_runs
from biat_tsc.runs.directory import STORED_SOURCE_FILE, RunDirectory
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.paths import is_remote

INHERITED_FIELDS = (
    *("model.backbone", "model.weights", "model.large_teacher_weights"),
    *("data.resize", "data.crop", "data.resample", "data.classes", "data.descriptions"),
)
_INDICES_PREFIX, _EMBEDDINGS_PREFIX = "indices/", "embeddings/"


def save_source(directory: RunDirectory, source: StoredSource, sample_count: int) -> None:
    """The first `sample_count` samples are the run's source. The rest are its annotated images."""
    fields = {
        "classes": source.classes,
        "class_numbers": source.class_numbers,
        "scale": source.scale,
        "sample_count": sample_count,
    }
    arrays = {"fields": json.dumps(fields), "labels": source.labels, "digests": source.digests}
    if source.source_ids is not None:
        arrays["source_ids"] = source.source_ids
    for key, (indices, values) in source.embeddings.items():
        arrays |= {_INDICES_PREFIX + key: indices, _EMBEDDINGS_PREFIX + key: values}
    directory.write_arrays(STORED_SOURCE_FILE, arrays, fsync=True)


def load_source(directory: RunDirectory, with_annotations: bool) -> StoredSource:
    """Returns what `save_source` stored, with or without the annotated images and their classes.

    Raises:
        UserError: If the file is missing or damaged.
    """
    if not directory.has_file(STORED_SOURCE_FILE):
        raise UserError(
            f"{directory.path} has no {STORED_SOURCE_FILE}, so it cannot replace its source. Only "
            "`adapt` with a labeler writes one, from release 0.7.0 on. Pass the source's images."
        )
    arrays = directory.read_arrays(STORED_SOURCE_FILE)
    fields = json.loads(arrays["fields"].item())
    count = len(arrays["labels"]) if with_annotations else fields["sample_count"]
    embeddings = {}
    for name, indices in arrays.items():
        if (key := name.removeprefix(_INDICES_PREFIX)) != name:
            values = arrays[_EMBEDDINGS_PREFIX + key]
            embeddings[key] = StoredEmbeddings(indices[indices < count], values[indices < count])
    labels, source_ids = arrays["labels"][:count], arrays.get("source_ids")
    return StoredSource(
        tuple(fields["classes"][: labels.max() + 1]),
        labels,
        arrays["digests"][:count],
        None if source_ids is None else source_ids[:count],
        embeddings,
        fields["class_numbers"],
        {kind: tuple(levels) for kind, levels in fields["scale"].items()},
    )


def find_earlier_run(data: ConfigDict) -> RunDirectory | None:
    """Returns the run that `data.source` names, if it names one.

    Raises:
        UserError: If it names a run beside other sources.
    """
    names = () if data.dataset else split_paths(data.source)
    paths = (
        name if is_remote(name) else Path(data.root, name).expanduser() for name in names if name
    )
    runs = [directory for path in paths if _is_run(directory := RunDirectory(path))]
    if runs and len(names) > 1:
        raise UserError(f"{runs[0].path} is a run, which cannot be combined with other sources.")
    return runs[0] if runs else None


def _is_run(directory: RunDirectory) -> bool:
    """A directory of images may hold a config.json too."""
    outputs = run_files.CHECKPOINT_DIRECTORY, run_files.MODEL_FILE, STORED_SOURCE_FILE
    return directory.has_file(run_files.CONFIG_FILE) and any(map(directory.has_file, outputs))


def find_inherited_fields(
    data: ConfigDict, workdir: str | os.PathLike[str] | None
) -> dict[str, Any]:
    """Returns the overrides under which a run can use the stored source that `data` names.

    An existing run keeps its own, since the earlier run may have changed or been deleted. If the
    earlier run had only class names, the new one has no source either.
    """
    earlier_run, own = (
        find_earlier_run(data),
        workdir and find_own_config(RunDirectory(workdir), data),
    )
    if own and (earlier_run or not any(map(Path.exists, resolve_source_paths(data)))):
        config = own
    elif earlier_run:
        config = earlier_run.load_metadata().config
    else:
        return {}
    fields = {name: config[name] for name in INHERITED_FIELDS}
    if not config.model.large_teacher:
        fields["model.large_teacher"] = False
    return fields if config.data.source else fields | {"data.source": ""}


def find_own_config(directory: RunDirectory, data: ConfigDict) -> ConfigDict | None:
    """Returns the config of the run in `directory`, if `data` names that run's source or the run.

    A missing source needs only the same last component, since the run's data may have moved.
    """
    # An update that was interrupted has already archived config.json.
    versions = directory, *reversed([*list_archived_runs(directory)])
    if not (stored := next(filter(None, (x.find_metadata() for x in versions)), None)):
        return None
    paths, stored_paths = resolve_source_paths(data), resolve_source_paths(stored.config.data)
    has_moved = [x.name for x in paths] == [x.name for x in stored_paths] and not any(
        map(Path.exists, paths)
    )
    is_own = has_moved or paths in (stored_paths, [Path(directory.path).resolve()])
    return stored.config if paths and is_own else None


def resolve_source_paths(data: ConfigDict) -> list[Path]:
    root, names = Path(data.root).expanduser(), split_paths(data.source)
    return [(root / Path(name).expanduser()).resolve() for name in names if name]

"""The config's data paths: multiple sources, and inputs that are stored in the run directory."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

INPUTS_DIRECTORY = "inputs"  # Where a run stores the inputs that it received in memory.

type DataPaths = str | tuple[str, ...]  # Only `data.source` may be a tuple.


def split_paths(paths: str | Sequence[str]) -> tuple[str, ...]:
    """Returns the value of a data field as a tuple of paths."""
    return (paths,) if isinstance(paths, str) else tuple(paths)


def join_paths(names: Sequence[Any]) -> DataPaths:
    """The inverse of `split_paths`. One path becomes a string, so both forms give one config."""
    return tuple(map(str, names)) if len(names) > 1 else "".join(map(str, names))


def relocate_data_paths(
    data: ConfigDict, directory: str | os.PathLike[str]
) -> dict[str, DataPaths]:
    """Returns overrides that point a run's stored inputs to its current `directory`."""

    def relocate_path(name: str) -> str:
        local_path = Path(directory, INPUTS_DIRECTORY, Path(name).name)
        is_stored = Path(name).parent.name == INPUTS_DIRECTORY and local_path.is_file()
        return str(local_path) if is_stored else name

    paths = {field: split_paths(data[field]) for field in ("source", "target", "labeled", "test")}
    return {f"data.{field}": join_paths([*map(relocate_path, x)]) for field, x in paths.items()}

"""Dynamic imports: plugin registries, plugin files, and blocking of optional dependencies."""

import contextlib
import functools
import runpy
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from biat_tsc.utils.errors import UserError, check_choice

plugin_files: list[Path] = []  # Already executed, so they may have patched any module.


class Registry[Entry](Mapping[str, Entry]):
    """Entries by name. An entry point is listed at once, but imported only on first access.

    Args:
        kind: The singular noun for messages. The entry point group is `biat_tsc.{kind}s`.
        built_in: The initial entries.
        hint: A sentence to append to the error for an unknown name.
    """

    def __init__(self, kind: str, built_in: Mapping[str, Entry], hint: str = ""):
        self.kind, self._entries, self._hint = kind, dict(built_in), hint

    def add(self, name: str, entry: Entry) -> None:
        self._entries[name] = entry

    def is_loaded(self, name: str) -> bool:
        """Like `in`, but without the slow search for entry points."""
        return name in self._entries

    def __getitem__(self, name: str) -> Entry:
        if name not in self._entries:
            if name not in self._entry_points:
                check_registered(self.kind, name, list(self), self._hint)
            (entry_point := self._entry_points[name]).load()
            if name not in self._entries:
                raise UserError(f"{entry_point.value} should register the {self.kind} {name!r}.")
        return self._entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries or name in self._entry_points

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries | self._entry_points)

    def __len__(self) -> int:
        return len(self._entries | self._entry_points)

    @functools.cached_property
    def _entry_points(self) -> dict[str, Any]:
        from importlib.metadata import entry_points  # Slow, and rarely needed.

        return {entry.name: entry for entry in entry_points(group=f"biat_tsc.{self.kind}s")}


def check_registered(kind: str, name: str, choices: list[str], hint: str = "") -> None:
    """Like `check_choice`, but the message also explains how to load a plugin."""
    try:
        check_choice(kind, name, choices)
    except UserError as error:
        plugin_hint = "If it is your own, name its file with --plugin=FILE."
        raise UserError(" ".join(filter(None, [str(error), hint, plugin_hint]))) from None


def run_plugin(file: str) -> None:
    """Executes `file`. It must come from the user, never from a run directory."""
    if not (path := Path(file).expanduser()).is_file():
        raise UserError(f"There is no file {file}.")
    plugin_files.append(path)
    runpy.run_path(str(path))


@contextlib.contextmanager
def block_import(module: str) -> Iterator[None]:
    """Makes importing `module` fail within the block, unless it is already imported."""
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[module] is None:
            del sys.modules[module]

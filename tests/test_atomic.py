"""Atomic file and directory writes, interrupted at every rename."""

import errno
import itertools
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from biat_tsc.utils.atomic import stage_directory, stage_file, write_atomically
from biat_tsc.utils.errors import UserError

OLD = {"manifest": "old", "a": "old", "obsolete": "old", "notes": "user"}
NEW = {"manifest": "new", "a": "new", "b": "new", "notes": "user"}
RENAME_COUNT = 6
WRITER = """
import itertools, os, pathlib, sys
from biat_tsc.utils.atomic import stage_directory
destination, signal_number, rename_index = sys.argv[1], *map(int, sys.argv[2:])
counter, rename = itertools.count(), os.rename
def interrupt_rename(*paths):
    if next(counter) == rename_index:
        os.kill(os.getpid(), signal_number)
    rename(*paths)
os.rename = interrupt_rename
with stage_directory(pathlib.Path(destination), lambda x: x - {"notes"}, "manifest") as staged:
    for name in ("manifest", "a", "b"):
        (staged / name).write_text("new")
"""


def run_writer(destination, signal_number=0, rename_index=-1):
    arguments = [str(x) for x in (destination, int(signal_number), rename_index)]
    return subprocess.run([sys.executable, "-c", WRITER, *arguments]).returncode


def read_files(directory):
    return {path.name: path.is_file() and path.read_text() for path in directory.iterdir()}


@pytest.fixture
def destination(tmp_path):
    for name, text in OLD.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_failed_file_write_keeps_the_file_and_names_it(destination):
    with pytest.raises(OSError, match="manifest"), stage_file(destination / "manifest") as staged:
        staged.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert read_files(destination) == OLD
    with pytest.raises(FileNotFoundError, match="missing/table"):
        write_atomically(destination / "missing/table", b"")


def test_directory_commit_keeps_the_inode_and_other_files(destination):
    inode = destination.stat().st_ino
    assert run_writer(destination) == 0
    assert read_files(destination) == NEW
    assert destination.stat().st_ino == inode


@pytest.mark.parametrize("rename_index", [0, RENAME_COUNT - 1])
def test_sigterm_rolls_back(destination, rename_index):
    assert run_writer(destination, signal.SIGTERM, rename_index) == 128 + signal.SIGTERM
    assert read_files(destination) == OLD


@pytest.mark.parametrize("rename_index", range(RENAME_COUNT))
def test_sigkill_never_mixes_files_and_the_next_call_rolls_back(destination, rename_index):
    assert run_writer(destination, signal.SIGKILL, rename_index) == -signal.SIGKILL
    files = {name: text for name, text in read_files(destination).items() if text}
    assert not {"old", "new"} <= set(files.values())
    assert files == OLD or "manifest" not in files
    with stage_directory(destination, lambda names: ()):
        pass
    assert read_files(destination) == OLD


def test_new_directory_appears_complete_or_not_at_all(tmp_path):
    assert run_writer(tmp_path / "output", signal.SIGKILL, 0) == -signal.SIGKILL
    assert not (tmp_path / "output").exists()
    assert run_writer(tmp_path / "output") == 0
    assert [path.name for path in tmp_path.iterdir()] == ["output"]
    assert read_files(tmp_path / "output") == dict.fromkeys(["manifest", "a", "b"], "new")


def test_failed_rename_rolls_back(destination, monkeypatch):
    counter, rename = itertools.count(), Path.rename

    def fail_second_rename(path, target):
        if next(counter) == 1:
            raise OSError(errno.EIO, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", fail_second_rename)
    with pytest.raises(OSError), stage_directory(destination, lambda names: ["a"]) as staged:
        (staged / "a").write_text("new")
    assert read_files(destination) == OLD


def test_unselected_entry_is_not_overwritten(destination):
    with (
        pytest.raises(UserError, match="already holds notes"),
        stage_directory(destination, lambda names: ["a"]) as staged,
    ):
        (staged / "notes").write_text("new")
    assert read_files(destination) == OLD


def test_concurrent_writer_is_refused(tmp_path):
    with stage_directory(tmp_path, lambda names: ()) as staged:
        (staged / "a").write_text("first")
        with (
            pytest.raises(UserError, match="Another process"),
            stage_directory(tmp_path, lambda names: ()),
        ):
            pass
    assert read_files(tmp_path) == {"a": "first"}


# The rollback would delete "b", which is new, and overwrite "obsolete" with its backup.
@pytest.mark.parametrize("name", ["b", "obsolete"])
def test_rollback_keeps_a_file_written_after_the_kill(name, tmp_path):
    for old_name, text in OLD.items():
        (tmp_path / old_name).write_text(text)
    assert run_writer(tmp_path, signal.SIGKILL, RENAME_COUNT - 1) == -signal.SIGKILL
    (tmp_path / name).write_text("user")

    with (
        pytest.raises(UserError, match=f"{name} was added or modified"),
        stage_directory(tmp_path, lambda names: ()),
    ):
        pass
    assert (tmp_path / name).read_text() == "user"

    (tmp_path / name).unlink()
    with stage_directory(tmp_path, lambda names: ()):
        pass
    assert read_files(tmp_path) == OLD

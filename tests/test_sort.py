"""`sort` copies the images into class directories, and changes none of the user's files."""

import glob
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import biat_tsc
from biat_tsc.annotations.annotation import Annotation
from biat_tsc.annotations.store import AnnotationStore
from biat_tsc.main import run
from biat_tsc.runs.directory import RunDirectory
from tests.helpers import CLASSES, read_csv_by_stem, read_directory, run_adapt
from tests.projects import write_annotations

pytestmark = pytest.mark.usefixtures("project")


def map_stems_to_directories(output="out"):
    return {file.stem: file.parent.name for file in Path(output).glob("*/*")}


@pytest.mark.parametrize("flags", [[], ["--link"]])
def test_images_are_sorted_by_status_from_any_working_directory(flags, project, monkeypatch):
    run_adapt(write_annotations({f"{name}{n}": name for name in CLASSES for n in range(4)}))
    before, rows = read_directory(project / "night"), read_csv_by_stem("run/predictions.csv")
    monkeypatch.chdir("day")
    assert run(["sort", "--workdir=../run", "--output=../out", *flags]) == 0

    expected = {k: x["label"] if x["status"] == "accept" else x["status"] for k, x in rows.items()}
    assert map_stems_to_directories("../out") == expected and len(set(expected.values())) > 3
    assert sorted(read_directory("../out").values()) == sorted(before.values())
    assert {file.is_symlink() for file in Path("../out").glob("*/*")} == {bool(flags)}
    assert read_directory(project / "night") == before


def test_duplicate_and_unusual_file_names_are_all_kept():
    names = ["a/x.png", "b/X.png", "c/a/x.png", "=sum.png", os.fsdecode(b"\xff.png"), "bare"]
    for name in names:
        Path("night", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("night/red/red0.png", Path("night", name))
    Path("night/corrupt.png").write_bytes(b"\x89PNG")
    Image.open("night/red/red0.png").rotate(90).save("night/red0.png")
    run_adapt()
    biat_tsc.sort("run", "out")

    output_names = [file.name.casefold() for file in Path("out").glob("*/*")]
    assert len(set(output_names)) == len(output_names) == len(read_directory("night"))
    assert {"a_x.png", "b_x.png", "a_x (2).png", "=sum.png", "bare"} <= set(output_names)
    assert map_stems_to_directories()["corrupt"] == "review"


def test_corrections_and_pending_annotations_apply_and_no_label_escapes_the_output(project):
    predictions = Path("run/predictions.csv")
    predictions.write_text(re.sub(r"(red0\.png),red", r"\1,../../up", predictions.read_text()))
    annotations = {"red1": "unknown", "red2": "Review", "red3": "blue"}
    AnnotationStore(RunDirectory("run")).add_annotations(
        [Annotation(f"night/red/{k}.png", x) for k, x in annotations.items()]
    )
    existing_files = set(read_directory(project.parent))

    biat_tsc.sort("run", "out")

    assert [map_stems_to_directories()[f"red{n}"] for n in range(4)] == [
        "_._.._up",
        "unknown",
        "Review",
        "blue",
    ]
    assert "review" not in map_stems_to_directories().values()
    assert all(
        file.is_relative_to(project / "out")
        for file in set(read_directory(project.parent)) - existing_files
    )


def test_long_names_are_truncated_between_characters_and_control_characters_survive():
    stem, label = "x" + "画" * 80, "y" + "类" * 80
    names = [f"{stem}.png", "a\rb.png", "c\r\nd.png", "e.png\r", "f.png "]
    for index, name in enumerate(names):
        Path(f"night/red/red{index}.png").rename(Path("night", name))
    AnnotationStore(RunDirectory("run")).add_annotations(
        [Annotation("night/blue/blue0.png", label)]
    )
    run_adapt()

    biat_tsc.sort("run", "out")

    assert sorted(read_directory("out").values()) == sorted(read_directory("night").values())
    assert {f"{stem[:67]}.png", *names[1:]} <= {file.name for file in read_directory("out")}
    assert map_stems_to_directories()["blue0"] == label[:67]


SIGNAL_WHILE_COPYING = """
import itertools, os, sys, biat_tsc
utime, calls = os.utime, itertools.count()
os.utime = lambda *a, **k: os.kill(os.getpid(), {}) if next(calls) == 40 else utime(*a, **k)
biat_tsc.sort("run", "out")
"""


@pytest.mark.parametrize(
    ("signal_number", "exists"), [(signal.SIGKILL, True), (signal.SIGTERM, False)]
)
def test_killed_sort_leaves_no_partial_output_and_can_be_repeated(signal_number, exists, project):
    if exists:
        Path("out").mkdir()
    script = SIGNAL_WHILE_COPYING.format(int(signal_number))
    assert subprocess.run([sys.executable, "-c", script]).returncode in (
        -signal_number,
        128 + signal_number,
    )
    assert not glob.glob("out/*")  # noqa: PTH207 - it skips hidden names.

    if exists:
        Path("out/notes.txt").write_text("mine")
        with pytest.raises(biat_tsc.UserError, match="not an empty"):
            biat_tsc.sort("run", "out")
        Path("out/notes.txt").unlink()
    biat_tsc.sort("run", "out")

    assert sorted(read_directory("out").values()) == sorted(read_directory("night").values())
    assert not list(project.rglob(".*.part"))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("day", "not an empty"),
        ("run/config.json", "not an empty"),
        ("night/new", "twice"),
        ("out", "is missing"),
    ],
)
def test_invalid_input_is_refused_before_any_write(output, message, project):
    Path("night/red/red0.png").unlink()
    before = set(project.rglob("*"))
    with pytest.raises(biat_tsc.UserError, match=message):
        biat_tsc.sort("run", output)
    assert set(project.rglob("*")) == before


KILL_AT_SECOND_RENAME = """
import itertools, os, biat_tsc
rename, calls = os.rename, itertools.count()
os.rename = lambda *paths: os.kill(os.getpid(), 9) if next(calls) else rename(*paths)
biat_tsc.sort("run", "out")
"""


def test_retry_of_sort_keeps_a_file_added_to_a_class_directory():
    Path("out").mkdir()
    assert subprocess.run([sys.executable, "-c", KILL_AT_SECOND_RENAME]).returncode == -9
    [class_directory] = Path("out").glob("[!.]*")
    user_file = class_directory / "notes.txt"
    user_file.write_text("user")

    with pytest.raises(biat_tsc.UserError, match=r"notes\.txt was added or modified"):
        biat_tsc.sort("run", "out")
    assert user_file.read_text() == "user"

    user_file.rename("notes.txt")
    biat_tsc.sort("run", "out")
    assert sorted(read_directory("out").values()) == sorted(read_directory("night").values())

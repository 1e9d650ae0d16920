"""A run's stored source: updates, evaluation and new sites without the images."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import biat_tsc
from biat_tsc.pipelines import source_free
from biat_tsc.runs.archive import archive_run
from biat_tsc.runs.directory import RunDirectory
from tests.deployment import FIELDS, add_vlm, list_manual_commands, run_command
from tests.helpers import (
    capture_user_error,
    format_flags,
    read_csv_by_stem,
    run_adapt,
    write_domains,
    zero_bytes,
)
from tests.projects import SOURCE, TARGET, assert_eval_agrees, read_labels, write_annotations
from tests.vectors import SHORT_RUN


def test_manual_example_equals_a_run_with_the_source(vlm_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(write_domains(tmp_path, 12))
    Path("day").rename("studio")
    Path("night").rename("field")
    shutil.copytree("field", "new_site")
    first, second = list_manual_commands("Source-free")
    run_command(first, add_vlm(vlm_directory))
    shutil.rmtree("studio")
    shutil.rmtree("field")

    run_command(second, {"num_steps": 150, "batch_size": 16})  # It inherits the encoders.

    expected, actual = (read_csv_by_stem(f"{x}/predictions.csv") for x in ("first", "second"))
    assert [[*x.values()][1:] for x in actual.values()] == [
        [*x.values()][1:] for x in expected.values()
    ]
    assert "first → new_site" in Path("second/report.html").read_text()
    shutil.rmtree("first")
    assert biat_tsc.evaluate("second")["verdict"]


@pytest.mark.parametrize("deleted", ["day", "day/*/*.png"])
def test_update_and_evaluation_need_no_source(deleted, project, caplog):
    labeled = write_annotations({"yellow0": "unknown", "red0": "red"})
    run_adapt(labeled, workdir="expected")
    for path in list(Path().glob(deleted)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    assert biat_tsc.evaluate("run")["verdict"]
    run_adapt(labeled)

    assert "Continuing without the source's images" in caplog.text
    assert Path("run/predictions.csv").read_text() == Path("expected/predictions.csv").read_text()
    results = biat_tsc.load("run").results
    assert biat_tsc.evaluate("run") | {"target": "night"} == results | {
        "source": str(project / "day")
    }


def test_run_may_name_itself_but_a_mistyped_source_is_an_error(project, capsys):
    shutil.rmtree("day")
    flags = "--workdir=run", *format_flags(FIELDS)
    assert "no directory or list 'dya'" in capture_user_error(
        capsys, "adapt", "dya", "night", *flags
    )
    run_command(
        ["adapt", "run", "night", "--workdir=run", write_annotations({"red0": "red"})], FIELDS
    )
    assert biat_tsc.load("run").results["answers"] == 1


def test_class_that_annotations_added_reaches_the_new_site(project):
    run_adapt(write_annotations({f"striped{n}": "stripes" for n in range(5)}))
    assert_eval_agrees()
    shutil.rmtree("day")

    biat_tsc.adapt("run", "night", workdir="site", config=FIELDS)

    labels = read_labels("site")
    assert {labels[f"striped{n}"] for n in range(5, 12)} == {"stripes"}
    assert labels["red0"] == "red"


def test_large_source_is_sampled_and_still_identifies_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(source_free, "MAX_SAMPLES", 30)
    np.savez("studio.npz", embeddings=SOURCE[0], labels=SOURCE[1])
    np.savez("field.npz", embeddings=TARGET)
    expected = biat_tsc.adapt("studio.npz", "field.npz", workdir="run", config=SHORT_RUN).results
    Path("studio.npz").unlink()

    actual = biat_tsc.adapt("studio.npz", "field.npz", workdir="run", config=SHORT_RUN).results

    assert actual | {"source": "studio.npz"} == expected and not Path("run/earlier").exists()
    with np.load("run/stored_source.npz") as arrays:
        assert np.bincount(arrays["labels"][arrays["indices/input12"]]).tolist() == [10, 10, 10]


def test_earlier_run_that_cannot_serve_is_refused_with_the_cause(project, capsys):
    def adapt_site(*arguments):
        flags = "--workdir=site", *format_flags(FIELDS), *arguments
        return capture_user_error(capsys, "adapt", "run", "night", *flags)

    assert "needs the frozen, cached backbone" in adapt_site("--config.data.resize=10")
    assert "cannot be combined" in capture_user_error(capsys, "adapt", "run", "day", "night")
    zero_bytes(Path("run/stored_source.npz"))
    assert "stored_source.npz is damaged" in adapt_site()
    Path("run/stored_source.npz").unlink()
    assert "has no stored_source.npz" in adapt_site()
    assert not Path("site").exists()

    shutil.rmtree("day")
    assert biat_tsc.evaluate("run")["accuracy"] == biat_tsc.load("run").results["accuracy"]


def test_new_run_keeps_its_inherited_fields_and_repairs_its_copy(project):
    shutil.copytree("night", "new_site")
    arguments = ["adapt", "run", "--workdir=site", "new_site"]
    run_command(arguments, fields := {"num_steps": 150, "batch_size": 16, "report": False})
    expected = Path("site/stored_source.npz").read_bytes()
    zero_bytes(Path("site/stored_source.npz"))

    run_command(arguments, fields)
    shutil.rmtree("run")
    run_command(arguments, fields)

    assert len(Path("site/stored_source.npz").read_bytes()) == len(expected)
    assert not Path("site/earlier").exists()


def test_moved_project_and_interrupted_update_need_no_source(project, monkeypatch):
    shutil.rmtree("day")
    archive_run(RunDirectory("run"), {})  # The first step of an update.
    monkeypatch.chdir(project.rename(project.with_name("moved")))

    run_adapt()

    assert biat_tsc.evaluate("run")["accuracy"] == 100

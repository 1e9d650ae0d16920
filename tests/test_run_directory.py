"""A run directory after a full disk or damage. Repeating the run's command repairs it."""

import errno
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import biat_tsc
from biat_tsc.annotations.annotation import Annotation
from biat_tsc.annotations.store import AnnotationStore
from biat_tsc.main import run
from biat_tsc.runs.directory import RunDirectory
from tests.helpers import ROOT, read_csv_by_stem, run_adapt
from tests.released import extract_archive, read_command


def test_run_older_than_target_npz_gets_it_from_its_own_command(tmp_path, monkeypatch):
    monkeypatch.chdir(extract_archive("450dad5", tmp_path))
    with pytest.raises(biat_tsc.UserError, match=r"no target\.npz.*repeat the run's command"):
        biat_tsc.suggest("committee")
    assert run(read_command(tmp_path, "committee")) == 0
    assert len(biat_tsc.suggest("committee", 2)) == 2


@pytest.mark.usefixtures("project")
def test_command_in_the_error_rewrites_a_deleted_target_npz():
    Path("run").rename("my run")
    Path("my run/target.npz").unlink()
    with pytest.raises(biat_tsc.UserError, match=r"no target\.npz") as error:
        biat_tsc.suggest("my run")
    assert run(shlex.split(str(error.value).partition("run: biat-tsc")[2])) == 0
    assert len(biat_tsc.suggest("my run", 2)) == 2


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("name", ["target.npz", "target_manifest.json"])
def test_adapt_rewrites_a_damaged_record_of_the_target(name):
    Path("run/target_manifest.json").unlink()  # As in format 2.
    Path("run", name).write_bytes(b"")
    with pytest.raises(biat_tsc.UserError, match=f"{name} is damaged: run `adapt` again"):
        biat_tsc.suggest("run")
    run_adapt()
    assert len(biat_tsc.suggest("run", 2)) == 2


@pytest.mark.usefixtures("project")
def test_update_with_a_damaged_target_npz_archives_the_annotations():
    store = AnnotationStore(RunDirectory("run"))
    store.add_annotations([Annotation("night/blue/blue0.png", "green")])
    run_adapt()
    store.add_annotations([Annotation("night/red/red0.png", "green")])
    Path("run/target.npz").write_bytes(b"")
    run_adapt()
    assert read_csv_by_stem("run/earlier/2/answers.csv").keys() == {"blue0"}
    assert read_csv_by_stem("run/answers.csv").keys() == {"blue0", "red0"}


def test_full_disk_error_names_the_file_and_keeps_the_old_one(tmp_path, monkeypatch):
    def write_until_full(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    RunDirectory(tmp_path).write("results.json", "old")
    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    with pytest.raises(OSError, match=r"No space left.*results\.json"):
        RunDirectory(tmp_path).write("results.json", "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_truncated_metrics_line_is_skipped(tmp_path, caplog):
    (tmp_path / "metrics.jsonl").write_text('{"step": 2}\n{"step": 4, "cross_en')
    assert RunDirectory(tmp_path).load_metrics() == [{"step": 2}]
    assert "metrics.jsonl (1 of 2)" in caplog.text


def test_demo_hides_orbax_warnings_but_not_its_errors(tmp_path):
    code = f"""
import logging, runpy, sys, biat_tsc.api
def train(config, workdir):
    logging.getLogger("absl").warning("routine")
    logging.getLogger("absl").error("severe")
    return {{"accuracy": 0}}
biat_tsc.api.train, sys.argv = train, ["demo", {str(tmp_path)!r}]
runpy.run_module("biat_tsc.demo", run_name="__main__")
"""
    demo = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert set(demo.stderr.split()) == {"severe"}

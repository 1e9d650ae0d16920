"""`eval` on other data than the run's, and an audit's threshold in the run and on the page."""

import json
import shutil
from pathlib import Path

import pytest

import biat_tsc
from biat_tsc.labeling.active_learner import ActiveLearner
from biat_tsc.labeling.server import Session
from biat_tsc.main import run
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.runs.target_snapshot import TargetSnapshot
from tests.helpers import CLASSES, run_adapt

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize("config_field", ["data.test", "data.target"])
def test_eval_on_other_images_reports_nothing_about_the_runs_target(config_field):
    for name in CLASSES:
        Path("other", name).mkdir(parents=True)
        for index in range(2):
            shutil.copy(f"night/{name}/{name}{index}.png", f"other/{name}")

    results = biat_tsc.evaluate("run", {config_field: "other"})

    assert results["verdict"] is None and results["estimated_accuracy"] is None
    assert not {"reasons", "audit"} & results.keys()
    assert sum(results["statuses"].values()) == results["images"]["test"] == 6


def test_eval_on_moved_images_keeps_the_verdict():
    expected = json.loads(Path("run/results.json").read_text())
    results = biat_tsc.evaluate("run", {"data.target": Path("night").rename("moved")})
    assert (results["verdict"], results["statuses"]) == (expected["verdict"], expected["statuses"])


def test_eval_on_a_smaller_target_after_an_audit():
    rows = (f"{item.path},{item.likeliest}\n" for item in biat_tsc.suggest("run", 30, audit=True))
    Path("audited.csv").write_text("".join(rows))
    run_adapt("--labeled=audited.csv")
    assert json.loads(Path("run/results.json").read_text())["audit"]["images"] == 30
    shutil.copytree("night/red", "smaller/red")

    results = biat_tsc.evaluate("run", {"data.target": "smaller"})

    assert results["images"]["target"] == 24 and results["accuracy"] == 100
    assert "audit" not in results


def test_audit_threshold_of_zero_accepts_every_known_image(monkeypatch):
    monkeypatch.setattr("biat_tsc.annotations.audit.select_threshold", lambda *_: 0.0)
    rows = (f"{item.path},{item.likeliest}\n" for item in biat_tsc.suggest("run", 30, audit=True))
    Path("audited.csv").write_text("".join(rows))

    run_adapt("--labeled=audited.csv")

    statuses = json.loads(Path("run/results.json").read_text())["statuses"]
    assert statuses["review"] == 0 and statuses["accept"] > 30
    assert Session(ActiveLearner(RunDirectory("run"))).get_state(False)["accepted"] > 30


def test_failed_audit_is_reported_and_the_page_keeps_the_models_threshold():
    directory = RunDirectory("run")
    model_threshold = TargetSnapshot.load(directory).threshold
    rows = (f"{item.path},{item.runner_up}\n" for item in biat_tsc.suggest("run", 30, audit=True))
    Path("audited.csv").write_text("".join(rows))

    run_adapt("--labeled=audited.csv")

    results = json.loads(Path("run/results.json").read_text())
    assert "the model was right on 0 of the 30" in " ".join(results["reasons"])
    assert run(["report", "--workdir=run"]) == 0
    assert "sample: 0 of 30" in Path("run/report.html").read_text()
    state = Session(ActiveLearner(directory)).get_state(False)
    assert state["accepted"] == results["statuses"]["accept"] == results["answers"]
    assert TargetSnapshot.load(directory).threshold == pytest.approx(model_threshold)

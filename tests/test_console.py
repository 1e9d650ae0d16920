"""The console output after a run: the summary on standard error, and the JSON for programs."""

import json
import shlex
import sys

import pytest

from biat_tsc import cli
from biat_tsc.utils import devices

FILES = ["report.html", "predictions.csv"]
RESULTS = {
    "target": "night",
    "accuracy": None,
    "verdict": "check",
    "reasons": ["First reason.", "Second reason."],
    "statuses": {"accept": 1200, "review": 34, "unknown": 5},
    "answers": 10,
    "images": {"test": 0},
    "unreadable": {},
}


def test_summary_shows_verdict_counts_paths_and_next_command():
    assert cli.format_summary(RESULTS, "run/", FILES).splitlines() == [
        "Verdict: check",
        "- First reason.",
        "- Second reason.",
        "Images: 1,200 accepted, 34 to review, 5 unknown; 10 annotated",
        "Open: run/report.html",
        "Open: run/predictions.csv",
        "Next: biat-tsc label --workdir=run/",
    ]


def test_summary_shows_unreadable_count_and_test_accuracy():
    changes = {"accuracy": 0.0, "images": {"test": 96}, "unreadable": {"a.png": "truncated"}}
    summary = cli.format_summary(RESULTS | changes, "run", FILES)
    assert "10 annotated; 1 unreadable" in summary
    assert "Measured accuracy: 0.0% on 96 labeled test images" in summary


def test_next_command_is_quoted_for_a_shell():
    workdir = "Ann's runs/$first"
    command = cli.format_summary(RESULTS, workdir, FILES).rpartition("Next: ")[2]
    assert shlex.split(command) == ["biat-tsc", "label", f"--workdir={workdir}"]


@pytest.mark.parametrize(("target", "workdir"), [("night.npz", "run"), ("night", "gs://b/run")])
def test_next_command_is_suggest_where_the_page_may_not_work(target, workdir):
    summary = cli.format_summary(RESULTS | {"target": target}, workdir, FILES)
    assert summary.endswith(f"Next: biat-tsc suggest --workdir={workdir}")


@pytest.mark.parametrize(
    "changes", [{"statuses": {"accept": 9, "review": 0, "unknown": 1}}, {"target": "tfds:mnist"}]
)
def test_no_next_command_without_image_files_to_review(changes):
    assert cli.format_summary(RESULTS | changes, "run", FILES).endswith("run/predictions.csv")


@pytest.mark.parametrize("is_leader", [True, False])
@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.parametrize("verdict", ["check", None])
def test_output_streams(verdict, is_terminal, is_leader, monkeypatch, capsys, caplog):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    monkeypatch.setattr(devices, "is_leader", lambda: is_leader)
    with caplog.at_level("INFO", "biat_tsc"):
        cli.print_results(RESULTS | {"verdict": verdict}, "run", FILES)

    output = capsys.readouterr().out
    if is_leader and not (is_terminal and verdict):
        expected = {"target": "night", "accuracy": None, "verdict": verdict, "answers": 10}
        assert json.loads(output) == expected
    else:
        assert not output
    message = cli.format_summary(RESULTS, "run", FILES) if verdict else "The run is in run"
    assert caplog.messages == [message] * is_leader

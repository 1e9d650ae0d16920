"""Named tables: their grids, the `sweep` command, and the output of `table`."""

import csv
import io
import json
import shutil
import statistics
from pathlib import Path

import pytest

from biat_tsc import UserError, api, main
from biat_tsc.config.fields import fill_defaults
from biat_tsc.runs.directory import RunDirectory, RunMetadata
from biat_tsc.sweeps.grid import Run
from biat_tsc.sweeps.scores import collect_scores
from biat_tsc.sweeps.sweep import plan_runs
from biat_tsc.sweeps.tables import TABLES
from tests import helpers

TASK_PATH = "demo/printed-handwritten-0shot"


def run_cli(capsys, *arguments, status=0):
    actual = main.run([str(word) for word in arguments])
    output, errors = capsys.readouterr()
    assert actual == status, errors
    return errors if status else output


def write_fake_runs(workdir, name, get_accuracy, methods=(), tasks=(), seeds=2, overrides=None):
    """Writes the files that `table` reads. A run is unfinished if `get_accuracy` returns None."""
    for run, config in plan_runs(TABLES[name].select_cells(methods, tasks), seeds, overrides or {}):
        if (score := get_accuracy(run)) is not None:
            run_directory = run.get_directory(RunDirectory(workdir))
            run_directory.path.mkdir(parents=True)
            run_directory.write_json(
                "config.json", RunMetadata(fill_defaults(config), (), "", "").to_json()
            )
            results = {"accuracy": score, "teacher_accuracy": score - 5}
            results |= {"selection": config.selection, "departures": config.origin.departures}
            run_directory.write_json("results.json", results)


@pytest.fixture(scope="module")
def tiny_options(tmp_path_factory, domains_root):
    """Options that reduce the demo's tables to runs of a few steps on colored squares."""
    root = tmp_path_factory.mktemp("domains")
    shutil.copytree(domains_root / "day", root / "printed")
    shutil.copytree(domains_root / "night", root / "handwritten")
    fields = helpers.make_tiny_overrides(root, data__root=root)
    field_names = fields.keys() - {"data.source", "data.target", "data.shots"}
    return [f"--config.{name}={fields[name]}" for name in field_names]


@pytest.fixture(autouse=True)
def disable_workers(monkeypatch):
    monkeypatch.setenv("BIAT_TSC_JOBS", "1")


@pytest.fixture
def started_runs(monkeypatch):
    """Mocks `api.train`, and records the runs that were started."""
    names = []
    monkeypatch.setattr(api, "train", lambda config, path: names.append("/".join(path.parts[-2:])))
    return names


def test_sweep_trains_each_run_once_and_skips_only_matching_runs(
    tiny_options, tmp_path, capsys, request
):
    sweep = ["sweep", "demo-0shot", f"--workdir={tmp_path}", "--methods", "tsc_supervised"]
    sweep += ["supervised", "--seeds=2", *tiny_options]
    run_cli(capsys, *sweep)
    files = sorted(tmp_path.glob("*/*/*/*/results.json"))
    assert [file.parent for file in files] == [
        tmp_path / TASK_PATH / "tsc_supervised" / f"seed{seed}" for seed in (0, 1)
    ]
    assert not [*tmp_path.rglob("report.html"), *tmp_path.rglob("frozen.safetensors")]

    output = run_cli(capsys, "table", "demo-0shot", f"--workdir={tmp_path}", "--format=csv")
    means = {record["method"]: record["mean"] for record in csv.DictReader(io.StringIO(output))}
    for method, key in (("tsc_supervised", "accuracy"), ("supervised", "teacher_accuracy")):
        expected = statistics.mean(json.loads(file.read_text())[key] for file in files)
        assert float(means[method]) == pytest.approx(expected, abs=0.01)
    assert means["dann"] == ""

    started_runs = request.getfixturevalue("started_runs")
    run_cli(capsys, *sweep)
    for change, message in (("batch_size=4", "batch_size is 8"), ("num_steps=9", "of 6 steps")):
        assert message in run_cli(capsys, *sweep, f"--config.{change}", status=2)
    assert started_runs == []
    run_cli(capsys, *sweep, "--config.data.root=elsewhere")  # Only a run can check other files.
    assert len(started_runs) == 2


def test_shards_partition_the_runs(tmp_path, capsys, started_runs):
    sweep = ["sweep", "demo-ablation", f"--workdir={tmp_path}"]
    run_cli(capsys, *sweep)
    all_runs = started_runs.copy()
    started_runs.clear()
    for shard in range(4):
        run_cli(capsys, *sweep, f"--shard={shard}/4")
    assert len(all_runs) == 30
    assert sorted(started_runs) == sorted(all_runs)


def test_failed_run_is_reported_and_the_sweep_continues(tmp_path, capsys, monkeypatch):
    trained_methods = []

    def fake_train(config, path):
        trained_methods.append(config.method)
        if config.method == "dan":
            raise RuntimeError("out of memory")

    monkeypatch.setattr(api, "train", fake_train)
    arguments = [
        "sweep",
        "demo-0shot",
        f"--workdir={tmp_path}",
        "--seeds=1",
        "--methods",
        "dan",
        "jan",
    ]
    errors = run_cli(capsys, *arguments, status=2)
    assert trained_methods == ["dan", "jan"]
    assert f"1 of 2 runs failed:\n  {TASK_PATH}/dan/seed0: out of memory" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tsc-3"], "tsc-2"),
        (["tsc-2", "--methods", "cdna"], "Did you mean 'cdan'"),
        (["tsc-2", "--tasks", "A-X"], "A-W"),
        (["tsc-2", "--shard=2/2"], "0 to N - 1"),
        (["tsc-2", "--seeds=0"], "a count"),
        (["tsc-2", "--config.seed=1"], "--seeds"),
        (["tsc-2", "--config.biat.share=0"], "None of these methods"),
        (["tsc-2", "--config.num_step=1"], "Did you mean 'num_steps'"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_run(
    arguments, message, tmp_path, capsys, started_runs
):
    assert message in run_cli(capsys, "sweep", *arguments, f"--workdir={tmp_path}", status=2)
    assert started_runs == []


def test_override_applies_to_methods_with_that_field_and_rows_take_precedence():
    configs = {
        r.row.name: c for r, c in plan_runs(TABLES["demo-ablation"], 1, {"biat.at_weight": "3"})
    }
    assert "biat" not in configs["supervised"]
    assert configs["biat"].biat.at_weight == configs["only_at"].biat.at_weight == 3
    assert configs["without_at"].biat.at_weight == configs["only_at"].biat.mme_weight == 0


def test_teacher_runs_separately_when_validation_selects_the_step():
    table = TABLES["demo-1shot"].select_cells(["biat", "tsc_biat"])
    assert [run.row.name for run, _ in plan_runs(table, 1, {})] == ["tsc_biat"]
    assert len(plan_runs(table, 1, {"selection": "validation"})) == 2
    with pytest.raises(UserError, match="task"):
        table.select_cells(tasks=["P-H:3"])


@pytest.mark.parametrize(
    ("freeze", "runs_separately"), [("none", True), ("layer3", True), ("all", False)]
)
def test_teacher_result_comes_from_tsc_only_if_both_train_identically(
    freeze, runs_separately, tmp_path, capsys
):
    fields, table = (
        {"model.freeze": freeze},
        TABLES["tsc-2"].select_cells(["dann", "tsc_dann"], ["A-W"]),
    )
    assert [run.row.name for run, _ in plan_runs(table, 1, fields)] == [
        "dann"
    ] * runs_separately + ["tsc_dann"]
    write_fake_runs(tmp_path, "tsc-2", lambda run: 80, ["tsc_dann"], ["A-W"], 1, fields)
    output = run_cli(capsys, "table", "tsc-2", f"--workdir={tmp_path}")
    assert f"| dann | ours | {'–' if runs_separately else '75.0'} |" in output


@pytest.mark.parametrize("name", TABLES)
def test_every_table_has_valid_configs_and_consistent_published_means(name, tmp_path):
    table = TABLES[name]
    for scenario in {scenario for column in table.columns for scenario in column.scenarios}:
        config = Run(table, table.rows[0], scenario, 0).build_config(
            {"model.weights": "weights.pth"}
        )
        assert (config.data.source, config.data.target, config.data.shots) == scenario[1:]
    scores = collect_scores(table, RunDirectory(tmp_path))
    # In those tables, TSC's teacher has other settings than the same method alone.
    runs_separately = name.startswith("tsc-") or table.rows[0].fields
    assert Run(table, table.rows[0], scenario, 0).is_tsc_teacher("none") == (not runs_separately)
    published_lines = [line for line in scores.lines if line.origin == "paper"]
    published_rows = {row.name for row in table.rows} - {"unmoved_aat"}
    assert not published_lines or published_rows <= {line.name for line in published_lines}
    for line in published_lines:
        means_by_column = {
            c: score.mean for c, score in zip(scores.columns, line.scores, strict=True)
        }
        for mean in table.list_mean_columns():
            column_means = [
                means_by_column[column] for column in table.columns if column.shots == mean.shots
            ]
            assert statistics.mean(column_means) == pytest.approx(means_by_column[mean], abs=0.2), (
                line.name
            )


def test_table_marks_published_results_departures_and_missing_runs(tmp_path, capsys):
    def get_accuracy(run):
        is_unfinished = run.row.name == "mcc" and run.scenario.source == "dslr" and run.seed
        return None if is_unfinished else 80 + 2 * run.seed + (run.scenario.source == "amazon") * 6

    write_fake_runs(
        tmp_path, "tsc-2", get_accuracy, ["tsc_cdan", "mcc"], overrides={"model.freeze": "all"}
    )
    output = run_cli(capsys, "table", "tsc-2", f"--workdir={tmp_path}")
    for expected in (
        "| Method | From | A→W | D→W | W→D | A→D | D→A | W→A | Mean |",
        "| tsc_cdan | ours | 87.0 ± 1.4 | 81.0 ± 1.4 | 81.0 ± 1.4 | 87.0 ± 1.4 |",
        "| 81.0 ± 1.4 | 83.0 ± 1.4 |\n| *tsc_cdan* | *paper* | *94.6 ± 0.3* |",
        "| cdan | ours | 82.0 ± 1.4 | 76.0 ± 1.4 |",
        "| mcc | ours | 87.0 ± 1.4 | 80.0 (n=1) |",
        "| 82.0 (n=1) |\n",
        "| dan | ours | – |",
        "over 2 seeds; backbone resnet50, frozen",
        "Overrides of the preset: model.freeze=all.",
        "MADA row is a misprint",
    ):
        assert expected in output

    arguments = [
        "table",
        "tsc-2",
        f"--workdir={tmp_path}",
        "--methods",
        "tsc_cdan",
        "--tasks",
        "A-W",
    ]
    latex = run_cli(capsys, *arguments, "--format=latex")
    assert r"tsc\_cdan & ours & 87.0 $\pm$ 1.4 \\" in latex
    assert r"\textit{paper} & \textit{94.6 $\pm$ 0.3} \\" in latex
    assert latex.isascii()
    assert "MADA" not in latex


def test_office_home_averages_twelve_tasks_and_departures_name_their_rows(tmp_path, capsys):
    def get_accuracy(run):
        return 60 if run.scenario.source == "Art" else 40

    write_fake_runs(
        tmp_path, "biat-2", get_accuracy, ["mme"], ["Home:3"], 1, {"model.backbone": "resnet34"}
    )
    write_fake_runs(
        tmp_path, "biat-2", get_accuracy, ["ent"], ["W-A:1"], 1, {"model.weights": "alexnet.pth"}
    )
    output = run_cli(capsys, "table", "biat-2", f"--workdir={tmp_path}")
    assert "| mme | ours | – | – | – | – | – | 45.0 |" in output
    assert "model.backbone=resnet34 (mme)" in output
    assert "backbone alexnet (weights: alexnet.pth)" in output


def test_figure_4_is_plotted(tmp_path, capsys):
    write_fake_runs(
        tmp_path, "demo-fig4", lambda run: 70 + 10 * run.row.fields["biat.share"] + run.seed
    )
    output = run_cli(capsys, "table", "demo-fig4", f"--workdir={tmp_path}")
    assert "| share_0.4 | 74.5 ± 0.7 |" in output
    assert "Overrides of the preset: none" in output
    assert Path(tmp_path, "demo-fig4.svg").read_text().count("<circle") == 6

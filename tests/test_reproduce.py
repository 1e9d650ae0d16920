"""The reproduction of the papers' figures: its trials, its plan and its summary."""

import json

import pytest

from benchmarks.reproduce import command, plan, trial
from benchmarks.reproduce.summary import format_summary
from biat_tsc import api
from biat_tsc.config.fields import apply_overrides
from tests.helpers import make_tiny_config


@pytest.fixture
def options(tmp_path):
    return command.parse_arguments(
        [f"--{name}={tmp_path}" for name in ("office31", "pacs", "output")]
    )


def list_all_trials():
    settings = plan.list_control_settings()
    controls = [x for k, names in settings.items() for n in names for x in plan.list_controls(k, n)]
    best = {method: controls["base"] for method, controls in settings.items()}
    return controls, list(plan.iterate_confirmations(best, [0]))


def test_student_of_a_recorded_teacher_equals_a_complete_run(domains_root, tmp_path, monkeypatch):
    config = make_tiny_config(
        domains_root, "tsc_cdan", data__shots=0, log_every=6, eval_every=6, checkpoint_every=6
    )
    results = api.train(config, tmp_path / "run")
    logged = json.loads((tmp_path / "run/metrics.jsonl").read_text())

    scores = trial.run_trial(config, tmp_path / "trials")

    for name in ("accuracy", "teacher_accuracy"):
        assert scores[name] == results[name]
    for name in ("student", "student_gradient_norm", "teacher_wins"):
        assert scores["curve"][-1][name] == pytest.approx(logged[name], rel=1e-3)

    monkeypatch.setattr(trial, "_train_teacher", None)
    other = trial.run_trial(apply_overrides(config, {"tsc.student_weight": 2}), tmp_path / "trials")
    assert other["curve"][-1]["student"] != scores["curve"][-1]["student"]
    monkeypatch.setattr(trial, "load_experiment", None)
    assert trial.run_trial(config, tmp_path / "trials") == scores


def test_every_trial_is_a_distinct_fine_tuning_and_no_control_is_reported(options):
    controls, confirmations = (
        [command.load_trial_config(x, options) for x in trials] for trials in list_all_trials()
    )
    configs = controls + confirmations
    assert len(set(map(trial.get_trial_id, configs))) == len(configs)
    assert {config.model.freeze for config in configs} == {"none"}
    assert {(x.seed, x.data.crop, x.data.resize) for x in controls} == {(10, 128, 146)}
    assert {(x.seed, x.data.crop, x.data.resize) for x in confirmations} == {(0, 224, 256)}
    teachers = {trial.get_trial_id(x) for x in confirmations if x.method == "cdan"}
    students = [x for x in confirmations if x.method == "tsc_cdan"]
    assert {trial.get_trial_id(trial.get_teacher_config(x)) for x in students} == teachers


def test_trials_are_grouped_by_compiled_step(options):
    trials = [plan.list_controls("mme", name)[0] for name in plan.MME_CONTROLS]
    groups = command.group_by_compiled_step(trials, options)
    assert [{"cosine" in x.row for x in group} for group in groups] == [{False}, {True}]


def test_best_control_has_the_highest_mean_over_both_tasks(options):
    for name, accuracies in {
        "base": (70, 80),
        "weight 1": (75, 70),
        "weight 0.3": (69, 83),
    }.items():
        for control, accuracy in zip(plan.list_controls("mme", name), accuracies, strict=True):
            trial_id = trial.get_trial_id(command.load_trial_config(control, options))
            (options.output / f"{trial_id}.json").write_text(json.dumps({"accuracy": accuracy}))
    assert command.select_best_control("mme", options) == "weight 0.3"


def test_summary_has_no_mean_until_every_task_has_finished():
    trials = [x for x in list_all_trials()[1] if x.row == "tsc_cdan"]
    results = [(x, {"accuracy": 80 + index}) for index, x in enumerate(trials)]
    row = "| tsc_cdan | 80.0 | 81.0 | 82.0 | 83.0 | 84.0 |"
    assert f"{row} 85.0 | 82.5 |" in format_summary(results)
    assert f"{row}  |  |" in format_summary([*results[:-1], (trials[-1], None)])


def test_diverged_trial_is_not_stored(domains_root, tmp_path):
    config = make_tiny_config(domains_root, "cdan", data__shots=0, optimizer__learning_rate=1e30)
    with pytest.raises(FloatingPointError, match="diverged"):
        trial.run_trial(config, tmp_path)
    assert {file.suffix for file in tmp_path.iterdir()} <= {".lock"}

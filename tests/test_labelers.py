"""The labeler interface: a plugin labeler, the validation of its result, and its student."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import biat_tsc
from biat_tsc import UserError, labelers, methods
from biat_tsc.labelers import calibration
from biat_tsc.labelers.base import (
    Diagnostics,
    LabeledFeatures,
    LabelerInputs,
    PseudoLabels,
    complete_labels,
)
from biat_tsc.labeling.active_learner import ActiveLearner
from biat_tsc.labeling.server import Session
from biat_tsc.main import run
from biat_tsc.methods.batch import Batch, BatchPseudoLabels
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.training.build import build_method
from tests.helpers import (
    CLASSES,
    capture_user_error,
    parse_csv,
    read_csv_by_stem,
    reset_plugins,
    run_adapt,
)
from tests.projects import assert_eval_agrees, read_labels, read_results, write_annotations

# `rotation` renames the classes, which shows that the student learns this labeler's output.
PLUGIN = """
from dataclasses import dataclass

import numpy as np

from biat_tsc.labelers import register
from biat_tsc.labelers.base import Labeler, PseudoLabels


@register("centroids")
@dataclass(frozen=True, kw_only=True)
class Centroids(Labeler):
    rotation: int = 0

    def infer_labels(self, inputs):
        x, labels = inputs.source.embeddings, inputs.source.labels
        assert type(x) is type(inputs.target) is np.ndarray
        count = len(inputs.classes)
        means = np.stack([x[labels == n].mean(0) for n in range(count)]) - x.mean(0)
        nearest = np.argmax((inputs.target - inputs.target.mean(0)) @ means.T, 1)
        return PseudoLabels(0.03 / count + 0.97 * np.eye(count)[(nearest + self.rotation) % count])
"""
PLUGIN_FLAGS = "--plugin=centroids.py", "--config.method=centroids"
PROBABILITIES = np.array([[0.9, 0.1], [0.3, 0.7], [0.5, 0.5]])
INPUTS = LabelerInputs(("a", "b"), np.zeros((3, 4)), None, LabeledFeatures(np.zeros((0, 4)), []))


@pytest.fixture
def plugin_project(project):
    """`project` with centroids.py, and without its run."""
    shutil.rmtree("run")
    Path("centroids.py").write_text(PLUGIN)
    yield project
    reset_plugins()


@pytest.mark.usefixtures("plugin_project")
def test_student_learns_the_plugins_labels():
    run_adapt(*PLUGIN_FLAGS, "--config.centroids.rotation=1", "--config.centroids.source_weight=0")
    labels = read_labels()
    assert [labels[f"{name}0"] for name in CLASSES] == [*CLASSES[1:], CLASSES[0]]


@pytest.mark.usefixtures("plugin_project")
def test_plugin_run_is_calibrated_but_unverified_and_opens_without_the_plugin(capsys):
    run_adapt(*PLUGIN_FLAGS, "--precision=0.9", "--config.report=true")
    results, stored = read_results(), read_csv_by_stem("run/predictions.csv")
    assert results["accuracy"] == results["accuracy_interval"][1] == 100
    assert results["verdict"] != "good" and not results["statuses"]["accept"]
    assert "Label ten images to verify this" in Path("run/report.html").read_text()
    assert json.loads(Path("run/config.json").read_text())["is_labeler"] is True

    reset_plugins()
    Path("centroids.py").unlink()
    assert_eval_agrees()
    capsys.readouterr()
    assert run(["predict", "night", "--workdir=run"]) == 0
    predicted = {Path(row["path"]).stem: row for row in parse_csv(capsys.readouterr().out)}
    for column in ("label", "status"):
        assert {k: x[column] for k, x in predicted.items()} == {
            k: x[column] for k, x in stored.items()
        }
    assert run(["suggest", "--workdir=run", "--count=3"]) == 0
    assert len(parse_csv(capsys.readouterr().out)) == 3
    error = capture_user_error(capsys, "--config=run/config.json", "--workdir=again")
    assert "--plugin=FILE" in error


@pytest.mark.usefixtures("plugin_project")
def test_plugin_run_takes_annotations_from_a_session_and_a_list_and_another_precision():
    flag = write_annotations({f"{name}{n}": name for name in CLASSES for n in range(1, 8)})
    run_adapt(*PLUGIN_FLAGS, flag, "--precision=0.9")
    accepted_count = read_results()["statuses"]["accept"]
    session = Session(ActiveLearner(RunDirectory("run")))
    state = session.get_state(False)
    assert (state["precision"], state["accepted"]) == (0.9, accepted_count)
    session.annotate_image(
        session.learner.snapshot.names.index("night/blue/blue0.png"), "red", False
    )

    flag = write_annotations({f"yellow{n}": "yellow" for n in range(3)})
    run_adapt(*PLUGIN_FLAGS, flag, "--precision=0.9")

    labels = read_labels()
    assert (labels["blue0"], labels["yellow9"], labels["green0"]) == ("red", "yellow", "green")
    assert read_results()["answers"] == 25
    run_adapt(*PLUGIN_FLAGS, "--precision=0.9999")
    assert read_results()["statuses"]["accept"] < accepted_count


def test_complete_labels_fills_in_the_defaults():
    labels = complete_labels(PseudoLabels(PROBABILITIES.tolist()), INPUTS, np.float32)
    assert {array.dtype for array in labels[:4]} == {np.dtype(np.float32)}
    np.testing.assert_allclose(labels.correctness_probability, [0.9, 0.7, 0.5])
    assert (labels.ood_probability.tolist(), labels.log_prior_ratio.tolist()) == ([0] * 3, [0] * 2)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (PROBABILITIES, "must return PseudoLabels, not ndarray"),
        (PseudoLabels(None), "probabilities has values that are not finite"),
        (PseudoLabels(PROBABILITIES.T), r"probabilities must have shape \(3, 2\), not \(2, 3\)"),
        (PseudoLabels(np.log(PROBABILITIES)), "probabilities must lie between 0 and 1"),
        (PseudoLabels(PROBABILITIES / 2), "must sum to 1"),
        (PseudoLabels(PROBABILITIES, 0.5), r"ood_probability must have shape \(3,\)"),
        (PseudoLabels(PROBABILITIES, None, [1, 1, 2]), "correctness_probability must lie between"),
        (
            PseudoLabels(PROBABILITIES, log_prior_ratio=[-3, np.inf]),
            "log_prior_ratio .* not finite",
        ),
        (PseudoLabels(PROBABILITIES, diagnostics=Diagnostics(list("aab"))), "3 class indices"),
        (PseudoLabels(PROBABILITIES, diagnostics=Diagnostics([0, 1, 2])), "3 class indices"),
        (PseudoLabels(PROBABILITIES, diagnostics=Diagnostics(None, 95)), "from 0 to 1"),
        (PseudoLabels(PROBABILITIES, diagnostics=Diagnostics(None, 1, {"B/32": 1})), "contain '/'"),
    ],
)
def test_complete_labels_names_the_invalid_field(labels, message):
    with pytest.raises(UserError, match=message):
        complete_labels(labels, INPUTS, np.float32)


def test_labeler_cannot_take_the_name_of_a_method(monkeypatch):
    monkeypatch.setitem(labelers.LABELERS._entries, "dann", labelers.BUILT_IN["committee"])
    with pytest.raises(UserError, match="'dann' names both a method and a labeler"):
        biat_tsc.load_config("demo:dann")


@pytest.mark.parametrize("trait", ["doubts", "consults"])
def test_removed_trait_is_refused_with_its_replacement(trait):
    with pytest.raises(UserError, match=rf"unknown trait '{trait}'.*biat_tsc\.labelers\.register"):
        methods.register("custom", **{trait: True})
    assert "custom" not in methods.list_methods()


@pytest.mark.parametrize(
    ("confidence", "expected"),
    [
        ([1, 1, 0.9, 0.85, 0.5], 0.9),
        ([1] * 99 + [0.3], 0.8),
        ([0.995, 0.995], 0.8),
        ([0.9, 0.9], 0.95),
        ([0.5, 0.5], 0.95),
        ([1, 0.85], 0.95),
        ([1, 0.91, 0.91, 0.91, 0.91], 0.95),
    ],
)
def test_accepted_samples_reach_the_precision_on_average(confidence, expected):
    threshold = jax.jit(calibration.select_threshold, static_argnums=1)(
        np.float32(confidence), 0.95
    )
    assert threshold == pytest.approx(expected)


def test_calibrator_is_fitted_without_source_samples():
    labels = np.arange(60) % 3
    embeddings = np.float32(np.eye(8)[labels] + np.random.default_rng(0).normal(0, 0.05, (60, 8)))
    logits, correctness = np.float32(20 * np.eye(3)[labels]), np.float32([0.99, 0.99, 0.6])[labels]
    pseudo_labels = PseudoLabels(np.eye(3)[labels], np.zeros(60), correctness, np.zeros(3))

    calibrator = calibration.fit_calibrator(embeddings, logits, None, pseudo_labels, 0.95)

    assert len(calibrator.exemplars) == 60
    queries = np.float32(np.eye(8)[:3]), logits[:3]
    probabilities, ood_probability = jax.device_get(jax.jit(calibrator.calibrate)(*queries))
    np.testing.assert_allclose(probabilities.max(1), [0.99, 0.99, 0.6], atol=0.02)
    assert ood_probability.max() < 0.1 and 0.6 < calibrator.threshold < 1


def test_calibrator_keeps_exemplars_of_a_rare_class(monkeypatch):
    monkeypatch.setattr(calibration, "MAX_KERNEL_KEYS", 40)
    # No other test has this shape, so no trace with another MAX_KERNEL_KEYS is shared.
    labels = np.r_[np.arange(56) % 4, 4, 4, 4]
    embeddings = np.float32(np.eye(8)[labels] + np.random.default_rng(0).normal(0, 0.05, (59, 8)))
    embeddings[:56, 5:7] = np.eye(2)[labels[:56] % 2]  # Pairs of similar classes.
    logits = np.float32(20 * np.eye(5)[labels])
    pseudo_labels = PseudoLabels(np.eye(5)[labels], np.zeros(59), np.ones(59), np.zeros(5))

    calibrator = calibration.fit_calibrator(embeddings, logits, None, pseudo_labels, 0.95)

    _, ood_probability = jax.jit(calibrator.calibrate)(embeddings, logits)
    assert len(calibrator.exemplars) == 40 and np.max(ood_probability) < 0.5


def test_self_training_learns_without_source_samples():
    fields = {"model.backbone": "embeddings_8", "model.large_teacher": False, "model.bottleneck": 0}
    config = biat_tsc.load_config("adapt", fields | {"optimizer.learning_rate": 0.1})
    student, labels = build_method(config, 3), np.arange(12) % 3
    x = np.float32(np.eye(8)[labels])
    pseudo_labels = BatchPseudoLabels(np.eye(3)[labels], np.zeros(12), np.zeros((0, 3)))
    batch = Batch(x[:0], labels[:0], x[:0], labels[:0], x, np.arange(12), None, pseudo_labels)
    key, update = jax.random.key(0), jax.jit(student.update)

    state = jax.jit(lambda: student.init(key, batch, None, 12))()
    for _ in range(50):
        state, logs = update(state, batch, key)

    assert "cross_entropy" not in logs and logs["teachers"] < 0.1
    np.testing.assert_array_equal(np.argmax(jax.jit(student.predict)(state, x), 1), labels)
    with pytest.raises(ValueError, match=r"needs batch\.pseudo_labels"):
        update(state, batch._replace(pseudo_labels=None), key)

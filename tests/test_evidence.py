"""`adapt` claims nothing without independent evidence, and annotations overrule a wrong model."""

from pathlib import Path

import numpy as np
import pytest

import biat_tsc
from biat_tsc.labelers.base import (
    Diagnostics,
    Evidence,
    LabeledFeatures,
    LabelerInputs,
    PseudoLabels,
)
from biat_tsc.labelers.evidence import estimate_interval, find_evidence
from biat_tsc.labeling.active_learner import ActiveLearner
from biat_tsc.runs.directory import RunDirectory
from tests.vectors import SHORT_RUN, make_embeddings

SOURCE, LABELS = make_embeddings(0)
ROTATED_LABELS = (LABELS + 1) % 3
UNSHIFTED = np.float32(SOURCE + np.random.default_rng(1).normal(0, 0.1, SOURCE.shape))
SHIFTED = UNSHIFTED + np.float32(2 * (np.arange(12) >= 3))


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_adapt(target, labels=None, labeled=None):
    """Returns the results, and the accuracy of the predictions against `labels`."""
    np.savez("field.npz", embeddings=target)
    model = biat_tsc.adapt(
        (SOURCE, LABELS), "field.npz", labeled=labeled, workdir="run", config=SHORT_RUN
    )
    return model.results, 100 * np.mean(model.predict_proba(target).argmax(1) == labels)


def annotate_suggestions(labels):
    paths = [x.path for x in biat_tsc.suggest("run")]
    rows = (f"{x},{labels[int(Path(x).name)]}\n" for x in paths)
    Path("round.csv").write_text("path,label\n" + "".join(rows))
    return "round.csv"


@pytest.mark.parametrize("labels", [LABELS, ROTATED_LABELS], ids=["right model", "wrong model"])
def test_shifted_target_is_unverified_until_ten_images_are_annotated(labels):
    results, accuracy = run_adapt(SHIFTED, labels)
    low, high = results["accuracy_interval"]
    assert accuracy == (100 if labels is LABELS else 0)
    assert results["verdict"] != "good" and not results["statuses"]["accept"]
    assert low < 15 and high == 100 and "Label ten images to verify this" in results["reasons"][0]
    assert {x.status for x in biat_tsc.load("run").predict(SHIFTED + 0.01)} == {"review"}

    results, accuracy = run_adapt(SHIFTED, labels, annotate_suggestions(labels))

    low, high = results["accuracy_interval"]
    assert accuracy == high == 100 and low > 60 and results["statuses"]["accept"] > 40
    assert f"had {10 * (labels is LABELS)} of the 10 annotated" in " ".join(results["reasons"])


def test_unshifted_target_is_good_until_annotations_contradict_it():
    results, accuracy = run_adapt(UNSHIFTED, LABELS)
    assert (results["verdict"], accuracy) == ("good", 100) and results["statuses"]["accept"] == 60
    assert "closely resemble" in " ".join(results["reasons"])

    results, accuracy = run_adapt(UNSHIFTED, ROTATED_LABELS, annotate_suggestions(ROTATED_LABELS))

    assert accuracy == 100 and "closely resemble" not in " ".join(results["reasons"])


def test_page_accepts_what_the_update_will():
    run_adapt(SHIFTED)
    learner = ActiveLearner(RunDirectory("run"))
    for path in biat_tsc.suggest("run"):
        index = learner.snapshot.names.index(path.path)
        label = str(ROTATED_LABELS[int(Path(path).name)])
        learner.store.add_annotations([learner.target.create_annotation(index, label)])

    predictions = learner.correct_model(learner.load_annotations()).predictions

    expected = ROTATED_LABELS[[int(Path(name).name) for name in learner.snapshot.names]]
    np.testing.assert_array_equal(predictions.labels, expected)
    assert np.sum(predictions.status == "accept") > 40


def test_shots_are_compared_with_labels_that_have_not_seen_them():
    shots = SHIFTED[:12] + np.float32(0.05), ROTATED_LABELS[:12]
    results, accuracy = run_adapt(SHIFTED, ROTATED_LABELS, shots)
    assert accuracy == 100 and "had 0 of the 12 annotated" in " ".join(results["reasons"])


def test_all_zero_target_is_not_accepted():
    results, _ = run_adapt(np.zeros_like(SOURCE))
    assert results["verdict"] != "good" and not results["statuses"]["accept"]


@pytest.mark.parametrize(
    ("labels", "name_skill", "name_agreement", "expected"),
    [
        (LABELS, 0.9, 0.9, True),
        (LABELS, 0.4, 0.9, False),  # The names do not describe the source.
        (LABELS, 0.9, 0.6, False),  # They contradict a class of the target.
        (LABELS * 0, 0.9, 1.0, False),  # All images have one label.
    ],
)
def test_class_names_are_evidence_only_if_they_describe_both_domains(
    labels, name_skill, name_agreement, expected
):
    inputs = LabelerInputs(("a", "b", "c"), SHIFTED, LabeledFeatures(SOURCE, LABELS), None)
    diagnostics = Diagnostics(teacher_agreement={"names": name_agreement}, name_skill=name_skill)
    pseudo_labels = PseudoLabels(np.eye(3)[labels], np.zeros(60), diagnostics=diagnostics)
    assert find_evidence(inputs, pseudo_labels) == Evidence(has_names=expected)


def test_shifted_part_of_the_target_is_a_domain_shift():
    pseudo_labels = PseudoLabels(np.eye(3)[LABELS], np.zeros(60))
    partly_shifted = np.where(np.arange(60)[:, None] < 18, SHIFTED, UNSHIFTED)
    for target, expected in ((UNSHIFTED, True), (partly_shifted, False)):
        inputs = LabelerInputs(("a", "b", "c"), target, LabeledFeatures(SOURCE, LABELS), None)
        assert find_evidence(inputs, pseudo_labels).has_no_shift == expected


def test_interval_narrows_with_evidence_and_with_annotations():
    cases = [(0, Evidence()), (0, Evidence(tested_count=30)), (0, Evidence(has_names=True))]
    cases.append((0.8, Evidence(has_names=True, tested_count=480)))
    intervals = np.array([estimate_interval(90, *case) for case in cases])
    assert (np.diff(np.ptp(intervals, 1)) < 0).all()
    assert ((intervals[:, 0] < 90) & (intervals[:, 1] > 90)).all()
    assert estimate_interval(100, 1, Evidence()) == [100, 100]

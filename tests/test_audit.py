"""An audit's interval and threshold, on simulated targets whose true labels are known."""

import numpy as np
import pytest

from biat_tsc.annotations.annotation import TargetAnnotations
from biat_tsc.annotations.audit import estimate_accuracy, select_threshold
from biat_tsc.data.classes import Classes
from biat_tsc.data.dataset import OUT_OF_DISTRIBUTION, UNLABELED
from biat_tsc.inference.predictions import build_predictions
from biat_tsc.models.calibrator import REJECT_ALL_THRESHOLD

SAMPLE_COUNT = 800


def simulate_target(get_correctness=lambda confidence: confidence, ood_count=0):
    """Returns predictions, which are all of class 0, and the true labels."""
    rng = np.random.default_rng(0)
    confidence = 1 - rng.random(SAMPLE_COUNT) ** 3 / 2
    true_labels = np.where(rng.random(SAMPLE_COUNT) < get_correctness(confidence), 0, 1)
    true_labels[:ood_count] = OUT_OF_DISTRIBUTION
    return build_predictions(np.c_[confidence, 1 - confidence]), true_labels


def make_annotations(true_labels, audited, queried=(), skipped=(), queried_later=()):
    labels, annotated = (
        np.full(SAMPLE_COUNT, UNLABELED),
        [*queried, *queried_later, *np.setdiff1d(audited, skipped)],
    )
    labels[annotated] = true_labels[annotated]
    return TargetAnnotations(
        np.arange(SAMPLE_COUNT), labels, dict.fromkeys(audited.tolist(), len(queried)), Classes(())
    )


def draw_audit_samples(count, excluded=()):
    rng, candidates = np.random.default_rng(1), np.setdiff1d(range(SAMPLE_COUNT), excluded)
    return (rng.choice(candidates, 60, replace=False) for _ in range(count))


def compute_accuracy(predictions, true_labels, annotations):
    return 100 * np.mean(
        (predictions.apply_annotations(annotations.labels).labels == true_labels)[true_labels >= 0]
    )


@pytest.mark.parametrize(
    "case", ["plain", "queried first", "queried later", "OOD", "errors skipped"]
)
def test_interval_covers_the_true_accuracy(case):
    predictions, true_labels = simulate_target(ood_count=200 * (case == "OOD"))
    queried = np.argsort(predictions.confidence)[: 200 * (case == "queried first")]
    is_covered, widths = [], []
    for audited in draw_audit_samples(100, queried):
        skipped = audited[true_labels[audited] == 1] if case == "errors skipped" else ()
        queried_later = np.argsort(predictions.confidence)[: 200 * (case == "queried later")]
        annotations = make_annotations(
            true_labels, audited, queried, skipped, np.setdiff1d(queried_later, audited)
        )
        low, high = estimate_accuracy(predictions.labels, annotations).interval
        is_covered.append(low <= compute_accuracy(predictions, true_labels, annotations) <= high)
        widths.append(high - low)
    assert np.mean(is_covered) >= 0.88 and np.mean(widths) < 25


def test_audit_of_every_sample_has_an_exact_interval():
    predictions, true_labels = simulate_target()
    assert estimate_accuracy(
        predictions.labels, make_annotations(true_labels, np.arange(SAMPLE_COUNT))
    ).interval == (100, 100)


def test_annotations_selected_from_a_sample_are_not_an_audit():
    _, true_labels = simulate_target()
    audited = np.arange(200)
    assert not len(
        make_annotations(true_labels, audited, skipped=audited[audited % 3 > 0]).audit_indices
    )
    assert len(make_annotations(true_labels, audited, skipped=audited[50:]).audit_indices) == 50


@pytest.mark.parametrize(
    ("get_correctness", "min_count", "max_count"),
    [(lambda c: c**0.5, 50, 100), (lambda c: c, 20, 100), (lambda c: 0.85, 0, 3)],
    ids=["underconfident", "calibrated", "uninformative"],
)
def test_accepted_samples_meet_the_precision(get_correctness, min_count, max_count):
    predictions, true_labels = simulate_target(get_correctness)
    is_precise = []
    for audited in draw_audit_samples(100):
        annotations = make_annotations(true_labels, audited)
        threshold = select_threshold(
            predictions.labels, predictions.confidence, annotations, 0.95, REJECT_ALL_THRESHOLD
        )
        is_accepted = (predictions.confidence >= threshold) & ~annotations.is_annotated
        if is_accepted.any():
            is_precise.append(np.mean(true_labels[is_accepted] == 0) >= 0.95)
    assert min_count <= len(is_precise) <= max_count
    assert is_precise.count(False) <= max(0.1 * len(is_precise), 3)


def test_sample_accuracy_is_reported_apart_from_the_targets():
    predicted, true_labels = np.zeros(SAMPLE_COUNT, int), np.zeros(SAMPLE_COUNT, int)
    true_labels[:19], true_labels[60] = 1, OUT_OF_DISTRIBUTION
    annotations = make_annotations(true_labels, np.arange(61), queried=range(400, SAMPLE_COUNT))
    result = estimate_accuracy(predicted, annotations).to_json()
    assert (result["images"], result["labeled"], result["correct"]) == (61, 60, 41)
    assert result["sample_accuracy"] == pytest.approx(100 * 41 / 60) and result["accuracy"] > 84


@pytest.mark.parametrize(
    ("get_correctness", "audit_size", "min_count", "max_count"),
    [(lambda c: c, 20, 0, 15), (lambda c: c, 60, 0, 15), (lambda c: c - 0.12, 60, 85, 100)],
    ids=["calibrated, 20", "calibrated, 60", "overconfident"],
)
def test_only_a_contradicted_threshold_is_withdrawn(
    get_correctness, audit_size, min_count, max_count
):
    predictions, true_labels = simulate_target(get_correctness)
    labels, confidences, withdrawn_count = predictions.labels, predictions.confidence, 0
    for audited in draw_audit_samples(100):
        annotations = make_annotations(true_labels, audited[:audit_size])
        withdrawn_count += select_threshold(labels, confidences, annotations, 0.95, 0.85) > 0.85
    assert min_count <= withdrawn_count <= max_count


@pytest.mark.parametrize(
    ("confidence_range", "audit_size", "skipped_count", "model_threshold", "expected"),
    [
        ((0.8, 1), 20, 0, 0.85, 0.85),
        ((0.8, 1), 28, 6, 0.85, 0.85),
        ((0.99, 1), SAMPLE_COUNT, 0, 0.8, 0.8),
        ((0.99, 1), 60, 0, REJECT_ALL_THRESHOLD, 0.8),
        ((0.5, 0.7), 60, 0, REJECT_ALL_THRESHOLD, 0.5),
        ((0.5, 0.7), 20, 0, REJECT_ALL_THRESHOLD, REJECT_ALL_THRESHOLD),
    ],
)
def test_threshold_after_an_audit_without_errors(
    confidence_range, audit_size, skipped_count, model_threshold, expected
):
    labels = np.zeros(SAMPLE_COUNT, int)
    confidences = np.random.default_rng(0).uniform(*confidence_range, SAMPLE_COUNT)
    annotations = make_annotations(labels, np.arange(audit_size), skipped=range(skipped_count))
    threshold = select_threshold(labels, confidences, annotations, 0.95, model_threshold)
    assert threshold == pytest.approx(expected, abs=0.005)

"""The annotation model and its queries, on clusters whose classes are known."""

import numpy as np
import pytest

from biat_tsc.annotations.correction import AnnotationModel
from biat_tsc.annotations.kernel import compute_kernel_features
from biat_tsc.annotations.posteriors import build_posterior
from biat_tsc.annotations.queries import select_queries
from biat_tsc.annotations.regression import Regression
from biat_tsc.data.dataset import OUT_OF_DISTRIBUTION
from biat_tsc.labelers.base import Evidence
from biat_tsc.ops.statistics import select_threshold, softmax

SAMPLE_COUNT, FEATURE_DIM, CLASS_COUNT = 300, 24, 3
LABELS = np.arange(SAMPLE_COUNT) % CLASS_COUNT


def make_model(seed, noise=0.3, evidence=None, rotation=0, embeddings=None):
    """Returns a model whose labeler is calibrated, but for a `rotation` of the classes."""
    rng = np.random.default_rng(seed)
    x = np.eye(FEATURE_DIM)[LABELS] + rng.normal(0, noise, (SAMPLE_COUNT, FEATURE_DIM))
    p = np.float32(np.roll(softmax(x[:, :CLASS_COUNT] / noise**2), rotation, 1))
    x = np.float32(x if embeddings is None else embeddings)
    features = np.asarray(compute_kernel_features(x, x[:0], None, p))
    posterior = build_posterior(p, np.zeros(SAMPLE_COUNT, np.float32))
    return AnnotationModel(features, posterior, np.zeros(0, int), evidence or Evidence())


def apply_labels(model, indices, labels=LABELS):
    """Returns the correction, its labels, and the mask of accepted samples."""
    correction = model.apply_annotations(indices, labels[indices], CLASS_COUNT)
    p = correction.build_posterior()[:, :-1]
    is_accepted = (p.max(1) >= select_threshold(p.max(1), 0.95)) & correction.evidence.is_sufficient
    return correction, p.argmax(1), is_accepted


def run_session(model, count, labels=LABELS):
    """Yields the result of `apply_labels` after each round of ten queries."""
    is_annotated, posterior = np.zeros(SAMPLE_COUNT, bool), model.posterior
    for _ in range(count // 10):
        is_annotated[select_queries(model.features, posterior, is_annotated, ~is_annotated, 10)] = (
            True
        )
        yield (result := apply_labels(model, np.flatnonzero(is_annotated), labels))
        posterior = result[0].build_posterior()


@pytest.mark.parametrize("evidence", [Evidence(), Evidence(has_names=True)])
def test_annotations_overrule_a_confident_wrong_labeler_and_its_evidence(evidence):
    for seed in range(3):
        *_, (correction, predicted, is_accepted) = run_session(
            make_model(seed, 0.2, evidence, 1), 30
        )
        assert np.mean(predicted == LABELS) > 0.97 and not correction.evidence.is_independent
        assert np.mean((predicted == LABELS)[is_accepted]) > 0.98


def test_overlapping_classes_are_estimated_and_not_accepted_wrongly():
    errors, accepted = [], []
    for seed in range(8):
        *_, (correction, predicted, is_accepted) = run_session(make_model(seed, 0.8), 30)
        errors.append(correction.build_posterior().max(1).mean() - np.mean(predicted == LABELS))
        accepted += (predicted == LABELS)[is_accepted].tolist()
    assert np.abs(errors).mean() < 0.1 and np.mean(accepted) > 0.9


def test_confirming_annotations_never_send_more_samples_to_review():
    for seed in range(3):
        model = make_model(seed, 0.45, Evidence(has_names=True))
        own_labels = model.posterior.argmax(1)
        confidence = model.posterior.max(1)
        counts = [np.sum(confidence >= select_threshold(confidence, 0.95))]
        counts += [is_accepted.sum() for *_, is_accepted in run_session(model, 50, own_labels)]
        assert (np.diff(counts) >= 0).all() and counts[-1] > counts[0], counts


def test_a_tenth_of_wrong_annotations_does_not_overrule_a_right_labeler():
    model = make_model(0, 0.25, Evidence(has_names=True))
    labels = np.where(np.arange(SAMPLE_COUNT) % 10, LABELS, (LABELS + 1) % CLASS_COUNT)
    _, predicted, _ = apply_labels(model, np.arange(30), labels)
    assert np.mean((predicted == LABELS)[30:]) > 0.97


def test_one_wrong_annotation_renames_no_cluster_of_a_supported_labeler():
    model = make_model(0, 0.05, Evidence(has_names=True))
    _, predicted, _ = apply_labels(model, np.array([0]), LABELS + 1)
    np.testing.assert_array_equal(predicted, np.r_[1, LABELS[1:]])


@pytest.mark.parametrize(
    ("indices", "expected"), [(range(10), True), (range(9), False), (range(0, 60, 3), False)]
)
def test_annotations_verify_a_run_only_if_they_cover_its_classes(indices, expected):
    correction, *_ = apply_labels(make_model(0, 0.1), np.array(indices))
    assert correction.evidence.has_annotations == expected


def test_near_duplicates_and_ood_annotations_verify_nothing():
    rng, clips = np.random.default_rng(0), np.arange(SAMPLE_COUNT) % 30
    embeddings = rng.normal(size=(30, FEATURE_DIM))[clips] + rng.normal(
        0, 0.01, (SAMPLE_COUNT, FEATURE_DIM)
    )
    frames, *_ = apply_labels(make_model(0, 0.1, embeddings=embeddings), np.flatnonzero(clips < 3))
    ood, *_ = apply_labels(make_model(0), np.arange(30), np.full(SAMPLE_COUNT, OUT_OF_DISTRIBUTION))
    assert (frames.evidence.tested_count, ood.evidence.tested_count) == (3, 0)
    assert not frames.evidence.is_sufficient and not ood.evidence.is_sufficient


def test_correcting_uncertain_labels_withdraws_no_acceptance():
    model = make_model(0, 0.45, Evidence(has_names=True))
    *_, was_accepted = apply_labels(model, np.zeros(0, int))
    is_wrong = model.posterior.argmax(1) != LABELS
    uncertain = np.flatnonzero(is_wrong & (model.posterior.max(1) < 0.8))
    for count in (1, 5):
        assert apply_labels(model, uncertain[:count])[2].sum() >= was_accepted.sum() > 200


def test_each_clip_gets_one_query_before_any_gets_a_second():
    rng, clips = np.random.default_rng(0), np.arange(SAMPLE_COUNT) % 30
    stills = np.eye(FEATURE_DIM)[clips[:30] % CLASS_COUNT] + rng.normal(0, 0.5, (30, FEATURE_DIM))
    model = make_model(
        0, 0.1, embeddings=stills[clips] + rng.normal(0, 0.03, (SAMPLE_COUNT, FEATURE_DIM))
    )
    posterior = model.posterior.copy()
    posterior[clips < 3] = [1 / 3, 1 / 3, 1 / 3, 0]  # By uncertainty, these would get every query.
    is_annotated = np.zeros(SAMPLE_COUNT, bool)
    for _ in range(3):
        is_annotated[select_queries(model.features, posterior, is_annotated, ~is_annotated, 10)] = (
            True
        )
    assert sorted(clips[is_annotated]) == list(range(30))


def test_leave_one_out_posterior_matches_a_fit_without_the_sample():
    model, trust = make_model(0), 0.0  # Without trust, the mean and the scale are constant.
    x, prior, labels = model.features[:12], model.posterior[:12], LABELS[:12]
    held_out = Regression(x, prior, labels).predict_held_out(trust, 0.3)
    kernel, residuals = x[1:] @ x[1:].T + 0.3 * np.eye(11), np.eye(3)[labels[1:]] - 1 / 3
    expected = np.maximum(1 / 3 + x[0] @ x[1:].T @ np.linalg.solve(kernel, residuals), 0)
    np.testing.assert_allclose(held_out[0, :3], expected / expected.sum(), atol=1e-4)

"""Fits the calibrator for new images, from leave-one-out predictions on the run's own.

The student has memorized its pseudo-labels, so its training outputs say little about new images.
A ridge probe has similar errors, and its held-out predictions have a closed form.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

from biat_tsc.labelers.base import LabeledFeatures, PseudoLabels, VLMFeatures
from biat_tsc.labelers.committee.probes import FeatureView, RidgeProbe, fit_ridge_probe
from biat_tsc.labelers.evidence import compute_class_means
from biat_tsc.labelers.subspace import fit_subspace
from biat_tsc.models.calibrator import Calibrator
from biat_tsc.models.inductive import (
    VLM_MARGIN,
    Generalization,
    InductiveCalibrator,
    Probe,
    Subspace,
    compute_margins,
)
from biat_tsc.ops.assignment import interleave_by_class, select_covering_sample
from biat_tsc.ops.linalg import EPSILON
from biat_tsc.ops.statistics import (
    MAX_KERNEL_KEYS,
    compute_cosine_similarities,
    convert_to_correctness,
    normalize_rows,
    sigmoid,
)
from biat_tsc.utils.parallel import limit_blas_threads, run_with_one_lapack_thread

SOURCE_SAMPLES = 256  # Or 2 for each class. They represent the classes that the target lacks.
BACKBONE_SCALE = 0.7  # The spread of its features in the VLM's probe, where the VLM's have 1.
CURVE_PSEUDO_COUNT = 4  # Of margins of 0, at which a label is right at most half the time.
MIN_IMAGE_COUNT = 8  # Statistics of fewer would reveal an image, so none is stored.
MIN_OOD_PROBABILITY, MIN_OOD_EXEMPLARS = 0.25, 3  # Of those that the OOD probe learns.


class HeldOutFit(NamedTuple):
    probe: Probe
    agrees: np.ndarray  # For each target row: whether its held-out label is the run's.
    margins: np.ndarray


def fit_inductive_calibrator(
    calibrator: Calibrator,
    embeddings: np.ndarray,
    labels: PseudoLabels,
    source: LabeledFeatures | None,
    vlm: VLMFeatures | None,
) -> tuple[InductiveCalibrator, Generalization]:
    """Returns the calibrator, and how well its models reproduce the run's labels.

    Args:
        calibrator: The run's, whose exemplars define what is in distribution.
        embeddings: Shape (N, D). The backbone's, of the target.
        labels: The target's, with annotations applied.
        source: The backbone's embeddings of the source, without its wrong labels.
        vlm: If given, the calibrator gets a probe on both encoders.
    """
    class_count = labels.probabilities.shape[1]
    source = source or LabeledFeatures(embeddings[:0], np.zeros(0, int))
    rows = np.asarray(jax.jit(select_covering_sample, static_argnums=1)(labels[0], MAX_KERNEL_KEYS))
    rows = np.union1d(rows, vlm.subset.target) if vlm else rows
    source_rows = np.asarray(jax.jit(interleave_by_class)(source.labels, source.source_ids))
    source_rows = source_rows[: max(SOURCE_SAMPLES, 2 * class_count)]

    def stack_rows(rows: np.ndarray, source_rows: np.ndarray) -> np.ndarray:
        return np.vstack([embeddings[rows], source.embeddings[source_rows]])

    with limit_blas_threads():
        samples = stack_rows(rows, source_rows)
        fast = _fit_class_probe(normalize_rows(samples), labels, rows, source.labels[source_rows])
        row_labels = np.r_[labels.probabilities[rows].argmax(1), source.labels[source_rows]]
        class_means = compute_class_means(
            samples - np.asarray(calibrator.center), row_labels, class_count
        )
        result = _fit_ood_detector(calibrator, class_means, fast.probe)
        weights = np.maximum(1 - labels.ood_probability[rows], EPSILON)
        average = functools.partial(np.average, weights=weights)
        if not (vlm and result.center.any()):  # It is zero under `MIN_IMAGE_COUNT` images.
            return result, Generalization(float(average(fast.agrees)))

        subset = vlm.subset
        x = normalize_rows(stack_rows(subset.target, subset.source))
        v = normalize_rows(np.vstack([vlm.target, vlm.source]))
        scale = BACKBONE_SCALE * float(np.sqrt(v.var(0).sum() / (x.var(0).sum() + EPSILON)))
        x = np.hstack([scale * x, v])
        accurate = _fit_class_probe(x, labels, subset.target, source.labels[subset.source])
    kernel = accurate.probe.kernel.copy()
    kernel[: embeddings.shape[1]] *= scale
    positions, needs_vlm = np.searchsorted(rows, subset.target), fast.margins < VLM_MARGIN
    agrees = fast.agrees.copy()
    agrees[positions] = np.where(needs_vlm[positions], accurate.agrees, agrees[positions])
    return (
        result._replace(vlm_probe=accurate.probe._replace(kernel=kernel)),
        Generalization(*(float(average(x)) for x in (fast.agrees, agrees, needs_vlm))),
    )


def approximate_calibrator(calibrator: Calibrator, class_count: int) -> InductiveCalibrator:
    """For the export of a run that has only exemplars. Correctness is then at most their mean."""
    correctness = convert_to_correctness(np.mean(calibrator.reliability), class_count)
    probe = _create_constant_probe(len(calibrator.center), class_count, correctness)
    with limit_blas_threads():
        return _fit_ood_detector(jax.device_get(calibrator), probe.kernel.T, probe)


def _fit_class_probe(
    x: np.ndarray, labels: PseudoLabels, rows: np.ndarray, source_labels: np.ndarray
) -> HeldOutFit:
    """`x` holds the features of the target's `rows`, and then those of the source."""
    predicted, ood_probability = labels.probabilities[rows].argmax(1), labels.ood_probability[rows]
    one_hot = np.r_[predicted, source_labels][:, None] == np.arange(labels.probabilities.shape[1])
    one_hot[: len(rows)] &= (ood_probability <= max(0.5, ood_probability.min()))[:, None]
    kernel, bias, scores = _fit_ridge(x, one_hot)
    scores = scores[: len(rows)]
    agrees, margins = scores.argmax(1) == predicted, compute_margins(scores, scores).clip(max=1)
    correctness = labels.correctness_probability[rows] * agrees
    slope, intercept = _fit_logistic_curve(
        np.r_[margins, 0],
        np.r_[correctness, min(0.5, correctness.mean())],
        np.r_[1 - ood_probability, CURVE_PSEUDO_COUNT],
    )
    return HeldOutFit(Probe(kernel, bias, slope, intercept), agrees, margins)


def _fit_ood_detector(
    calibrator: Calibrator, class_means: np.ndarray, class_probe: Probe
) -> InductiveCalibrator:
    """The (C, D) `class_means` label the exemplars. If all are zero, there is one class."""
    exemplars, probability = map(np.asarray, (calibrator.exemplars, calibrator.ood_probability))
    center, feature_dim = np.asarray(calibrator.center), len(calibrator.center)
    is_ood = probability > MIN_OOD_PROBABILITY
    ood_probe = _create_constant_probe(feature_dim, 1, float(probability.mean()))
    if len(np.unique(exemplars, axis=0)) < MIN_IMAGE_COUNT:
        values = 0 * center[:, None], -1, -1, 0.01  # No energy is under these limits.
        subspace = Subspace._make(np.asarray(x, np.float32) for x in values)
        class_probe = _create_constant_probe(feature_dim, len(class_means), 0.5)
        return InductiveCalibrator(0 * center, subspace, ood_probe, class_probe)
    if min(is_ood.sum(), (~is_ood).sum()) >= MIN_OOD_EXEMPLARS:
        kernel, bias, scores = _fit_ridge(exemplars, np.c_[is_ood, ~is_ood])
        curve = _fit_logistic_curve(scores[:, 0], probability, np.ones(len(scores)))
        ood_probe = Probe(kernel[:, :1].copy(), bias[:1], *curve)
    inliers = exemplars[probability <= max(0.5, probability.min())]
    labels = compute_cosine_similarities(inliers, class_means).argmax(1)
    subspace = fit_subspace(inliers, labels, len(class_means))
    return InductiveCalibrator(center, subspace, ood_probe, class_probe)


def _fit_logistic_curve(
    x: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the slope, which is not negative, and the intercept, by Newton's method."""
    features, parameters, penalty = np.c_[x, np.ones(len(x))], np.zeros(2), 1e-3
    for _ in range(30):
        p = sigmoid(features @ parameters)
        hessian = (features.T * (weights * p * (1 - p))) @ features + penalty * np.eye(2)
        gradient = features.T @ (weights * (targets - p)) - penalty * parameters
        parameters += np.linalg.solve(hessian, gradient).clip(-4, 4)
    if parameters[0] < 0:
        parameters[:] = 0, _compute_log_odds(np.average(targets, weights=weights))
    return np.asarray(parameters[0], np.float32), np.asarray(parameters[1], np.float32)


def _create_constant_probe(feature_dim: int, score_count: int, probability: float) -> Probe:
    shapes = (feature_dim, score_count), score_count, ()
    kernel, bias, slope = (np.zeros(shape, np.float32) for shape in shapes)
    return Probe(kernel, bias, slope, np.asarray(_compute_log_odds(probability), np.float32))


def _compute_log_odds(probability: float) -> float:
    return float(np.log((probability + 1e-6) / (1 - probability + 1e-6)))


def _fit_ridge(x: np.ndarray, one_hot: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the kernel, the bias and the leave-one-out scores."""
    arguments = x.astype(np.float32), one_hot.astype(np.float32)
    center, kernel, scores = jax.device_get(run_with_one_lapack_thread(_run_ridge, *arguments))
    return kernel, -center @ kernel, scores


@jax.jit
@jax.default_matmul_precision("highest")
def _run_ridge(x: jax.Array, one_hot: jax.Array) -> RidgeProbe:
    return fit_ridge_probe(FeatureView(x, one_hot, x))

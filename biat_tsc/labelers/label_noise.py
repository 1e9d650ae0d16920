"""Finds wrong source labels, so that no labeler learns from them.

A label is modeled as drawn from softmax(β s + log π), where s is a ridge probe's leave-one-out
scores and π the class prior, or with probability η from π alone. The inverse temperature β accounts
for class overlap, and the noise rate η for the labels that overlap cannot explain.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from biat_tsc.labelers.base import LabeledFeatures
from biat_tsc.labelers.committee import MAX_SAMPLES
from biat_tsc.labelers.committee.probes import FeatureView, RidgeProbe, fit_ridge_probe
from biat_tsc.ops.assignment import interleave_by_class
from biat_tsc.ops.linalg import EPSILON, l2_normalize
from biat_tsc.ops.neighbors import EDGE_TEMPERATURE
from biat_tsc.ops.statistics import compute_cosine_similarities, softmax
from biat_tsc.utils.parallel import limit_blas_threads, run_with_one_lapack_thread

SCORE_THRESHOLD = 0.5  # Above it, a label is flagged.
MAX_FLAGGED_FRACTION = 0.3  # From here on, the probe is as suspect as the labels.
RIDGE_PENALTY = 0.01  # Stronger than a teacher's, which would fit a small source's wrong labels.
# The grid of the maximum-likelihood fit. The noise rate is never 0, so that scores always rank.
INVERSE_TEMPERATURES = np.geomspace(1, 128, 22).tolist()
NOISE_RATES = np.r_[0.001, 0.003, np.arange(0.01, 0.6, 0.01)]
CLEAN_PSEUDO_COUNT = 10  # The prior on the noise rate weighs as many correct labels.
# Classes are separated if fewer samples have under half the median margin. Overlap gives 0.26.
MAX_BOUNDARY_FRACTION = 0.16
BOUNDARY_ERROR_RATE = 0.25  # Of those samples.
NEIGHBOR_COUNT = 10
BLOCK_SIZE = 1024  # The rows whose class scores or similarities are in memory at once.
STORED_NAME = "source_issues"


class SourceIssues(NamedTuple):
    """The assessment of M source labels. The field names are a file format."""

    scores: np.ndarray  # (M,). The probability that the label is wrong.
    suggested_labels: np.ndarray  # (M,). The likeliest class, judged by the other samples.
    is_excluded: np.ndarray  # (M,). Whether the sample is withheld from the labeler.

    def to_arrays(self) -> dict[str, Any]:
        return {STORED_NAME: self._asdict()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self | None:
        """Returns None for a run that has not assessed its source."""
        return cls(**arrays[STORED_NAME]) if STORED_NAME in arrays else None


class NoiseModel(NamedTuple):
    prior: np.ndarray  # (C,).
    inverse_temperature: float
    noise_rate: Any = 0.0  # A scalar, or shape (K, 1) to evaluate K rates at once.

    def predict_classes(self, class_scores: np.ndarray) -> np.ndarray:
        """Returns the (N, C) probabilities of the true classes."""
        return softmax(self.inverse_temperature * class_scores + np.log(self.prior))

    def compute_likelihood(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns the probability of each label, given the result of `predict_classes`."""
        label_probability = probabilities[np.arange(len(labels)), labels]
        return (1 - self.noise_rate) * label_probability + self.noise_rate * self.prior[labels]

    def assess_labels(self, class_scores: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        """Returns the posterior probability that each label is wrong, and the likeliest classes."""
        probabilities = self.predict_classes(class_scores)
        other_probability = 1 - probabilities[np.arange(len(labels)), labels]
        joint = self.noise_rate * self.prior[labels] * other_probability
        return [joint / self.compute_likelihood(probabilities, labels), probabilities.argmax(1)]


def find_source_issues(source: LabeledFeatures) -> SourceIssues:
    """Scores each label, and selects the samples to exclude.

    Args:
        source: NumPy arrays. Duplicates must be adjacent, as they are in a run's datasets.
    """
    x, labels = source.embeddings, source.labels
    # A duplicate would confirm its original's label, so each is assessed only once.
    is_first = np.r_[True, (x[1:] != x[:-1]).any(1) | (np.diff(labels) != 0)]
    distinct = LabeledFeatures._make(v if v is None else v[is_first] for v in source)
    reference = np.arange(len(distinct.labels))
    if len(reference) > MAX_SAMPLES:
        order = interleave_by_class(distinct.labels, distinct.source_ids)
        reference = np.asarray(order)[:MAX_SAMPLES]
    with limit_blas_threads():
        issues = _assess_samples(distinct, reference, np.zeros(len(distinct.labels), bool))
        if issues.is_excluded.any():  # Without them, the probe separates the remaining errors.
            issues = _assess_samples(distinct, reference, issues.is_excluded)
    return SourceIssues._make(values[np.cumsum(is_first) - 1] for values in issues)


def fit_noise_model(class_scores: np.ndarray, labels: np.ndarray, prior: np.ndarray) -> NoiseModel:
    """Returns the most probable model of (N,) `labels`, given their (N, C) leave-one-out scores.

    If the classes are separated, a low inverse temperature explains wrong labels as well as noise
    does. But overlap causes errors only near a decision boundary, which bounds their rate.
    """
    margins = np.diff(np.partition(class_scores, -2, axis=1)[:, -2:])
    boundary_fraction = (np.sum(margins <= np.median(margins) / 2) + 1) / len(margins)
    is_separated = boundary_fraction < MAX_BOUNDARY_FRACTION
    max_error_rate = BOUNDARY_ERROR_RATE * boundary_fraction if is_separated else 1
    candidates: list[tuple[float, float, float]] = []
    for inverse_temperature in reversed(INVERSE_TEMPERATURES):
        model = NoiseModel(prior, inverse_temperature, NOISE_RATES[:, None])
        probabilities = model.predict_classes(class_scores)
        if candidates and 1 - probabilities.max(1).mean() > max_error_rate:
            break
        objective = np.log(model.compute_likelihood(probabilities, labels)).sum(1)
        objective += CLEAN_PSEUDO_COUNT * np.log1p(-NOISE_RATES)
        candidates.append((objective.max(), inverse_temperature, NOISE_RATES[objective.argmax()]))
    return NoiseModel(prior, *max(candidates)[1:])


def _assess_samples(
    source: LabeledFeatures, reference: np.ndarray, is_excluded: np.ndarray
) -> SourceIssues:
    """Assesses all samples by a probe on those in `reference` that are not excluded."""
    labels, class_sizes = source.labels, np.bincount(source.labels)
    # Leave-one-out cannot test a class's only sample.
    is_testable = np.bincount(labels[reference], minlength=len(class_sizes))[labels] > 1
    scores, suggested = np.zeros(len(labels), np.float32), labels.astype(np.int32)
    if len(class_sizes) < 2 or not is_testable.any():
        return SourceIssues(scores, suggested, is_excluded)

    one_hot = labels[reference, None] == np.arange(len(class_sizes))
    prior = np.maximum(one_hot.mean(0, np.float32), EPSILON)
    arguments = source.embeddings, reference, np.float32(one_hot & ~is_excluded[reference, None])
    x, probe = jax.device_get(run_with_one_lapack_thread(_fit_probe, *arguments))
    tested = reference[is_testable[reference]]
    class_scores = probe.leave_one_out_scores[is_testable[reference]]
    model = fit_noise_model(class_scores, labels[tested], prior)
    scores[tested], suggested[tested] = model.assess_labels(class_scores, labels[tested])
    for block in _split_blocks(np.setdiff1d(np.flatnonzero(is_testable), reference)):
        scores[block], suggested[block] = model.assess_labels(probe(x[block]), labels[block])

    is_flagged = scores > SCORE_THRESHOLD
    if np.maximum(is_flagged.mean(), scores.mean()) >= MAX_FLAGGED_FRACTION:
        return SourceIssues(scores, suggested, np.zeros_like(is_flagged))
    # A linear probe may misjudge a whole cluster, such as a class in one of several sources.
    for block in _split_blocks(np.flatnonzero(is_flagged)):
        is_flagged[block] = _compute_neighbor_support(x, labels, reference, block) < 0.5
    # A class that would lose half of its samples is more likely diffuse than mislabeled.
    is_flagged &= (2 * np.bincount(labels, is_flagged) < class_sizes)[labels]
    return SourceIssues(scores, suggested, is_flagged)


@jax.jit
@jax.default_matmul_precision("highest")
def _fit_probe(embeddings: Array, reference: Array, labels: Array) -> tuple[Array, RidgeProbe]:
    """Returns the L2-normalized `embeddings`, and a probe on the rows in `reference`."""
    x = l2_normalize(embeddings)
    return x, fit_ridge_probe(FeatureView(x[reference], labels, x[:0]), RIDGE_PENALTY)


def _compute_neighbor_support(
    x: np.ndarray, labels: np.ndarray, reference: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """Returns, for each of `indices`, the weighted fraction of its neighbors with its label."""
    center = x[reference].mean(0)
    similarities = compute_cosine_similarities(x[indices] - center, x[reference] - center)
    similarities[indices[:, None] == reference] = -np.inf
    rank = -min(NEIGHBOR_COUNT, len(reference))
    is_neighbor = similarities >= np.partition(similarities, rank, axis=1)[:, rank, None]
    weights = softmax(np.where(is_neighbor, similarities / EDGE_TEMPERATURE, -np.inf))
    return np.sum(weights * (labels[indices, None] == labels[reference]), 1)


def _split_blocks(indices: np.ndarray) -> list[np.ndarray]:
    return [indices[start : start + BLOCK_SIZE] for start in range(0, len(indices), BLOCK_SIZE)]

"""Estimates the accuracy and the acceptance threshold from annotations of a random sample.

Both take the classifier's own predictions, before annotations have replaced any label.
"""

import bisect
import math
from typing import Any, NamedTuple

import numpy as np

from biat_tsc.annotations.annotation import TargetAnnotations
from biat_tsc.annotations.calibration_curves import CurvePrior, evaluate_curves, weigh_curves
from biat_tsc.ops.statistics import MIN_ACCEPTED_CONFIDENCE, extend_threshold

TAIL_PROBABILITY = 0.035  # Below 0.05, since OOD images and duplicates make the counts inexact.
ASSURANCE = 0.95  # The required posterior probability that the accepted images meet the precision.
# The posterior probability below which the model's threshold is withdrawn. A calibrated model's
# only just meets the precision, so a value of 0.5 would withdraw a third of those.
CONTRADICTION_PROBABILITY = 0.2
MIN_SUPPORT = 20  # The number of audited images that must lie above a threshold.
THRESHOLD_COUNT = 40
CURVE_PRIOR = CurvePrior(1.5, 1.5, 1.0)  # A weak one: the audit is to test the confidences.


class Audit(NamedTuple):
    """The result of an audit. Accuracies are in percent.

    Attributes:
        image_count: The annotated images of the sample.
        skipped_count: Its other images.
        accuracy: Of predictions.csv, over all in-distribution images. Annotated ones are correct.
        interval: Of `accuracy`.
        labeled_count: The annotated images of the sample that have a class.
        correct_count: Those of them that the classifier labeled correctly.
    """

    image_count: int
    skipped_count: int
    accuracy: float
    interval: tuple[float, float]
    labeled_count: int
    correct_count: int

    @property
    def sample_accuracy(self) -> float:
        """The classifier's own accuracy on the sample."""
        return 100 * self.correct_count / self.labeled_count

    def to_json(self) -> dict[str, Any]:
        return {
            "images": self.image_count,
            "skipped": self.skipped_count,
            "accuracy": self.accuracy,
            "interval": list(self.interval),
            "labeled": self.labeled_count,
            "correct": self.correct_count,
            "sample_accuracy": self.sample_accuracy,
        }


def estimate_accuracy(predicted: np.ndarray, annotations: TargetAnnotations) -> Audit | None:
    """Returns the accuracy with its exact hypergeometric interval, or None without an audit.

    A skipped image counts as wrong for the lower bound, and as correct for the upper one.

    Args:
        predicted: Shape (N,). The classifier's labels.
        annotations: The target's, with the audit sample.
    """
    indices, is_training = annotations.audit_indices, annotations.is_training_label
    has_class, is_unannotated = annotations.labels >= 0, ~annotations.is_annotated
    is_wrong = has_class & (predicted != annotations.labels)
    labeled_count, error_count = int(has_class[indices].sum()), int(is_wrong[indices].sum())
    if not labeled_count:
        return None
    skipped_count = int(is_unannotated[indices].sum())
    image_count = len(indices) - skipped_count
    unannotated_count = round(is_unannotated.sum() * labeled_count / image_count)
    population = unannotated_count + int(np.sum(has_class & ~is_training))
    sample_size = min(labeled_count + skipped_count, population)
    # The sample also represented the images annotated since, which may have held its errors.
    added_counts = is_training.sum() - np.array(
        [annotations.audit_sample[i] for i in indices.tolist()]
    )
    added_count = round(max(np.mean(added_counts), 0))
    correct_count = sample_size - error_count - skipped_count
    min_errors = _find_lower_bound(population + added_count, sample_size, error_count) - added_count
    max_errors = population - _find_lower_bound(population, sample_size, correct_count)

    def convert_to_accuracy(errors: float) -> float:
        remaining = np.clip(errors - np.sum(is_wrong & ~is_training), 0, unannotated_count)
        return float(100 - 100 * remaining / (unannotated_count + has_class.sum()))

    accuracy = convert_to_accuracy(population * error_count / labeled_count)
    interval = convert_to_accuracy(max_errors), convert_to_accuracy(min_errors)
    sample_counts = labeled_count, labeled_count - error_count
    return Audit(image_count, skipped_count, accuracy, interval, *sample_counts)


def _find_lower_bound(population: int, sample_size: int, success_count: int) -> int:
    """Returns the fewest successes in the population that are consistent with the sample."""
    from scipy.stats import hypergeom  # It takes half a second to import.

    def compute_p_value(count: int) -> float:
        return hypergeom.sf(success_count - 1, population, count, sample_size)

    return bisect.bisect(range(population + 1), TAIL_PROBABILITY, key=compute_p_value)


def select_threshold(
    predicted: np.ndarray,
    confidences: np.ndarray,
    annotations: TargetAnnotations,
    precision: float,
    model_threshold: float,
) -> float:
    """Returns the confidence from which labels are accepted, or infinity if none is.

    It is the lower of `model_threshold`, unless the audit contradicts that, and the lowest
    threshold that the audit assures. An OOD image counts as wrong.

    Args:
        predicted: Shape (N,). The classifier's labels.
        confidences: Shape (N,). Their confidences.
        annotations: The target's, with the audit sample, if there is one.
        precision: The required fraction of correct labels among the accepted ones.
        model_threshold: The threshold without an audit. Above 1, it accepts nothing.
    """
    indices, is_annotated = annotations.audit_indices, annotations.is_annotated
    if not len(indices):
        return model_threshold
    audited, is_correct = confidences[indices], predicted == annotations.labels
    # If every image is annotated, the threshold applies only to new images, which resemble them.
    population = confidences if is_annotated.all() else confidences[~is_annotated]

    # A skipped image counts as wrong here, but is no evidence against `model_threshold`.
    threshold = _find_assured_threshold(audited, is_correct[indices], population, precision)
    if math.isfinite(threshold):
        floor = min(MIN_ACCEPTED_CONFIDENCE, precision)
        threshold = float(extend_threshold(threshold, confidences[~is_correct], floor))

    indices, accepted = indices[is_annotated[indices]], population[population >= model_threshold]
    if not is_correct[indices].all():
        posterior = weigh_curves(confidences[indices], is_correct[indices], CURVE_PRIOR)
        accepted = accepted if len(accepted) else np.array([model_threshold])
        _, _, expected = _compute_expected_precision(accepted)
        if posterior @ (expected[:, -1] >= precision) < CONTRADICTION_PROBABILITY:
            return threshold
    return min(threshold, model_threshold)


def _find_assured_threshold(
    audited: np.ndarray, is_correct: np.ndarray, population: np.ndarray, precision: float
) -> float:
    """Returns the lowest confidence above which `population` very likely meets `precision`.

    A binomial test needs 59 correct labels and no error to show 95%. A calibration curve needs
    fewer, since it also learns from the errors below the threshold, but only if the confidences
    are roughly calibrated. Either suffices.
    """
    from scipy.special import bdtr, ndtr

    thresholds, counts, expected = _compute_expected_precision(population)
    std = np.sqrt(expected * (1 - expected) / counts + 1e-12)
    posterior = weigh_curves(audited, is_correct, CURVE_PRIOR)
    is_likely = posterior @ ndtr((expected - precision) / std) >= ASSURANCE
    is_above = audited >= thresholds[:, None]
    support, correct_counts = is_above.sum(1), (is_above & is_correct).sum(1)
    is_likely |= bdtr(support - correct_counts, support, 1 - precision) <= 1 - ASSURANCE
    is_supported = (support >= MIN_SUPPORT) & (correct_counts >= precision * support)
    return min(thresholds[is_likely & is_supported].tolist(), default=math.inf)


def _compute_expected_precision(confidences: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns T descending thresholds, the counts they accept, and each curve's T precisions."""
    bins = np.array_split(np.sort(confidences)[::-1], min(THRESHOLD_COUNT, len(confidences)))
    sizes, thresholds = np.array([*map(len, bins)]), np.array([x[-1] for x in bins])
    correct_counts = np.cumsum(sizes * evaluate_curves(np.array([*map(np.median, bins)])), 1)
    return thresholds, sizes.cumsum(), correct_counts / sizes.cumsum()

"""Independent evidence that a target's classes look as the source's do.

Agreement between teachers that all learned from the source cannot show that. Only class names that
have proved useful, the absence of a domain shift, or annotations of the target can.
"""

import math
from statistics import NormalDist

import numpy as np

from biat_tsc.labelers.base import Evidence, LabelerInputs, PseudoLabels
from biat_tsc.ops.statistics import MIN_ACCEPTED_CONFIDENCE, normalize_rows

# Chance-corrected: the zero-shot classifier's accuracy on the source, and its agreement with the
# labels on the target.
MIN_NAME_SKILL, MIN_NAME_AGREEMENT = 0.6, 0.6
# A class that moves under half the distance to another one is still nearest to its own mean.
MAX_SHIFT = 0.5
# Of the target, beyond that quantile of the source's distances to their class means.
MAX_OUTLIER_FRACTION, OUTLIER_QUANTILE = 0.15, 0.95
MAX_CLASS_FRACTION = 0.9  # Teachers that have collapsed to one class also agree.
CONFIDENCE_LEVEL = 0.9  # Of an accuracy's interval.
# An estimate is as precise as a random sample of this many images. It is more often too low than
# too high, so the sizes are for the lower bound and the upper one: first without independent
# evidence, then with it. Annotations are not random, so each adds less than 1.
SAMPLE_SIZES = {False: (1.5, 0.5), True: (45, 7)}
ANNOTATION_WEIGHT = 0.5


def find_evidence(inputs: LabelerInputs, labels: PseudoLabels) -> Evidence:
    """Tests `labels` against the class names and against the source, without any annotation."""
    predicted, class_count = labels.probabilities.argmax(1), labels.probabilities.shape[1]
    sizes = np.bincount(predicted, labels.ood_probability < 0.5, class_count)
    if not sizes.max() <= MAX_CLASS_FRACTION * sizes.sum() > 0:
        return Evidence()
    diagnostics, chance = labels.diagnostics, np.sum((sizes / sizes.sum()) ** 2)
    agreement = (diagnostics.teacher_agreement.get("names", 0) - chance) / (1 - chance)
    has_names = (diagnostics.name_skill or 0) >= MIN_NAME_SKILL and agreement >= MIN_NAME_AGREEMENT
    has_no_shift = estimate_domain_shift(inputs, labels) < MAX_SHIFT
    return Evidence(
        bool(has_names),
        has_no_shift and _estimate_outlier_fraction(inputs, labels) < MAX_OUTLIER_FRACTION,
    )


def estimate_domain_shift(inputs: LabelerInputs, labels: PseudoLabels) -> float:
    """Returns how far a class's mean moves, relative to its distance from the nearest other class.

    It is the root mean square over the target's inliers. Sampling noise can only raise it.
    """
    class_count, is_inlier = labels.probabilities.shape[1], labels.ood_probability < 0.5
    if inputs.source is None or not is_inlier.any():
        return np.inf
    predicted = labels.probabilities.argmax(1)[is_inlier]
    source_means = compute_class_means(*inputs.source[:2], class_count)
    target_means = compute_class_means(inputs.target[is_inlier], predicted, class_count)
    products = source_means @ source_means.T
    gaps = products.diagonal()[:, None] + products.diagonal() - 2 * products
    np.fill_diagonal(gaps, np.inf)
    ratios = np.sum((target_means - source_means) ** 2, 1) / np.maximum(gaps.min(1), 1e-12)
    return float(np.sqrt(ratios[predicted].mean()))


def estimate_interval(accuracy: float, annotated_fraction: float, evidence: Evidence) -> list[int]:
    """Returns the bounds of the true accuracy, given an estimated `accuracy`. All are in percent.

    It is the arcsine interval of a binomial proportion, over the images that have no annotation.
    """
    if (fraction := 1 - annotated_fraction) <= 0:
        return [100, 100]
    angle = math.asin(np.clip((100 - accuracy) / (100 * fraction), 0, 1) ** 0.5)
    sizes = np.add(SAMPLE_SIZES[evidence.is_independent], ANNOTATION_WEIGHT * evidence.tested_count)
    margins = NormalDist().inv_cdf((1 + CONFIDENCE_LEVEL) / 2) / (2 * np.sqrt(sizes)) * [1, -1]
    low, high = 100 - 100 * fraction * np.sin(np.clip(angle + margins, 0, np.pi / 2)) ** 2
    # The teacher with the smaller weight may be the right one.
    weight = min(evidence.fine_tuned_weight, 1 - evidence.fine_tuned_weight)
    # Annotations correct either one, so this margin shrinks as the others do.
    shrinkage = (SAMPLE_SIZES[evidence.is_independent][0] / sizes[0]) ** 0.5
    margin = 100 * fraction * weight * evidence.disagreement * shrinkage
    return [max(math.floor(low - margin), 0), min(math.ceil(high + margin), 100)]


def _estimate_outlier_fraction(inputs: LabelerInputs, labels: PseudoLabels) -> float:
    """Detects a shift of a part of the target, which the class means would dilute."""
    assert inputs.source is not None
    source, source_labels, _ = inputs.source
    means = compute_class_means(source, source_labels, labels.probabilities.shape[1])
    sizes = np.bincount(source_labels)[source_labels]
    # The factor gives the distance to a mean that omits the sample.
    distances = (
        np.linalg.norm(normalize_rows(source) - means[source_labels], axis=1)
        * sizes
        / np.maximum(sizes - 1, 1)
    )
    residuals = normalize_rows(inputs.target) - means[labels.probabilities.argmax(1)]
    is_outlier = np.linalg.norm(residuals, axis=1) > np.quantile(distances, OUTLIER_QUANTILE)
    # A sample that may be OOD is not accepted anyway.
    return float(np.mean(is_outlier & (labels.ood_probability < 1 - MIN_ACCEPTED_CONFIDENCE)))


def compute_class_means(x: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Returns the (C, D) means of the rows of `x` as unit vectors. An empty class gets zero."""
    np.add.at(sums := np.zeros((class_count, x.shape[1])), labels, normalize_rows(x))
    return sums / np.maximum(np.bincount(labels, minlength=class_count), 1)[:, None]

"""Finds the target samples that do not resemble their class, by cosines that nothing has aligned.

`ood_detection` centers and aligns the domains. With few classes, that moves OOD samples into the
most diffuse class, where they look typical. This test is weaker, so it only prevents acceptance.
"""

import numpy as np

from biat_tsc.labelers.base import LabelerInputs, PseudoLabels
from biat_tsc.labelers.evidence import estimate_domain_shift
from biat_tsc.ops.statistics import compute_cosine_similarities, sigmoid

MAX_OOD_PROBABILITY = 0.45  # Under the 0.5 of the status `unknown`.
THRESHOLD, TEMPERATURE = 0.5, 0.05  # Of the resemblance.
FULL_THRESHOLD_SHIFT = (
    0.6  # Under a larger domain shift, inliers vary more and the threshold falls.
)
MAX_KEYS, MIN_KEYS_PER_CLASS, BLOCK_SIZE = 2048, 4, 1024


def estimate_ood_probability(
    inputs: LabelerInputs, labels: PseudoLabels, vlm_weight: float
) -> np.ndarray:
    """Returns (N,) probabilities from the weighted mean resemblance under each encoder."""
    assert inputs.source is not None
    predicted, class_count = labels.probabilities.argmax(1), len(inputs.classes)
    source, source_labels, _ = inputs.source
    scores = _compare_with_source(source, source_labels, inputs.target, predicted, class_count)
    if vlm := inputs.vlm:
        rows, source_labels = vlm.subset.target, source_labels[vlm.subset.source]
        by_image = _compare_with_source(
            vlm.source, source_labels, vlm.target, predicted[rows], class_count
        )
        source_scores, target_scores = (
            compute_cosine_similarities(x, vlm.text) for x in (vlm.source, vlm.target)
        )
        by_name = compute_resemblance(source_scores, source_labels, target_scores, predicted[rows])
        weights = 1, vlm_weight, float(labels.diagnostics.name_skill or 0) ** 2
        scores[:, rows] = np.average([scores[:, rows], by_image, by_name], 0, weights)
    shift = max(estimate_domain_shift(inputs, labels) / FULL_THRESHOLD_SHIFT, 1)
    logits = (THRESHOLD / shift**0.5 - scores.max(0)) / TEMPERATURE
    return MAX_OOD_PROBABILITY * sigmoid(logits)


def compute_resemblance(
    source_scores: np.ndarray, source_labels: np.ndarray, scores: np.ndarray, predicted: np.ndarray
) -> np.ndarray:
    """Returns two measures, shape (2, N): about 1 for a typical sample and 0 for an unrelated one.

    They are the predicted class's score less the mean of all classes', and less that of its source
    samples. The unit is the first measure's mean over those samples.

    Args:
        source_scores: Shape (M, C). Leave-one-out, and NaN where a class has no other sample.
        source_labels: Shape (M,).
        scores: Shape (N, C). The target's.
        predicted: Shape (N,).
    """
    class_count = scores.shape[1]
    own = source_scores[np.arange(len(source_labels)), source_labels]
    sizes = np.maximum(np.bincount(source_labels, minlength=class_count), 1)
    level, contrast = (
        (np.bincount(source_labels, x, class_count) / sizes)[predicted]
        for x in (own, own - source_scores.mean(1))
    )
    result, is_measured = np.ones((2, len(predicted))), contrast > 0
    if is_measured.any():
        own = scores[np.arange(len(predicted)), predicted]
        relative = (own - scores.mean(1))[is_measured] / contrast[is_measured]
        absolute = (own - level)[is_measured] / contrast[is_measured] * (1 - 1 / class_count)
        # A domain shift lowers both. The upper quartile is an inlier's value.
        result[0, is_measured] = relative / max(np.quantile(relative, 0.75), 1e-4)
        result[1, is_measured] = 1 + absolute - np.quantile(absolute, 0.75)
    return result


def _compare_with_source(
    source: np.ndarray,
    labels: np.ndarray,
    target: np.ndarray,
    predicted: np.ndarray,
    class_count: int,
) -> np.ndarray:
    """`compute_resemblance` for the cosine to the nearest source sample of each class."""
    is_distinct = np.r_[True, (source[1:] != source[:-1]).any(1)]  # Duplicates are adjacent.
    size = max(MAX_KEYS // class_count, MIN_KEYS_PER_CLASS)
    groups = [np.flatnonzero(is_distinct & (labels == n))[:size] for n in range(class_count)]
    if not all(map(len, groups)):
        return np.ones((2, len(target)))
    rows, starts = np.concatenate(groups), np.cumsum([0, *map(len, groups[:-1])])
    keys = source[rows]

    def find_maxima(x: np.ndarray, exclude_self: bool) -> np.ndarray:
        blocks = []
        for start in range(0, len(x), BLOCK_SIZE):
            similarities = compute_cosine_similarities(x[start : start + BLOCK_SIZE], keys)
            if exclude_self:
                np.fill_diagonal(similarities[:, start:], np.nan)
            blocks.append(np.fmax.reduceat(similarities, starts, 1))
        return np.concatenate(blocks)

    return compute_resemblance(
        find_maxima(keys, True), labels[rows], find_maxima(target, False), predicted
    )

"""Decides which annotations are a fair test of a labeler, and whether they suffice as evidence."""

import numpy as np

from biat_tsc.labelers.evidence import MAX_CLASS_FRACTION
from biat_tsc.ops.statistics import compute_cosine_similarities

MIN_VERIFYING_COUNT = 10
# The annotated samples' predicted classes must hold this fraction of the target, or be this many.
MIN_CLASS_COVERAGE, MIN_CLASS_COUNT = 0.75, 7
DUPLICATE_SIMILARITY = 0.75  # The cosine of kernel features above which two are near-duplicates.
MAX_TESTED = 1000


def find_near_duplicates(x: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns an (N, M) mask, given (N, K) and (M, K) kernel features."""
    return compute_cosine_similarities(x, others) > DUPLICATE_SIMILARITY


def select_tested(features: np.ndarray, labels: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Returns the indices of up to `MAX_TESTED` annotations, with one of each near-duplicate group.

    Near-duplicates predict each other by leave-one-out. That is a fair test only if most of the
    target has an annotated near-duplicate too, and then all are returned.

    Args:
        features: Shape (A, K). The annotated samples' kernel features.
        labels: Shape (A,).
        target: Shape (N, K). The target's, in random order.
    """
    features, labels = features[:MAX_TESTED], labels[:MAX_TESTED]
    if find_near_duplicates(target[:MAX_TESTED], features).any(1).mean() >= 0.5:
        return np.arange(len(labels))
    is_duplicate = find_near_duplicates(features, features) & (labels[:, None] == labels)
    return np.flatnonzero(~np.tril(is_duplicate, -1).any(1))


def is_representative(tested: np.ndarray, predicted: np.ndarray) -> bool:
    """Whether annotations of samples with the predicted classes `tested` verify `predicted`."""
    if len(tested) < min(MIN_VERIFYING_COUNT, len(predicted)):
        return False
    coverage = np.isin(predicted, tested).mean()
    return bool(coverage >= MIN_CLASS_COVERAGE or len(np.unique(tested)) >= MIN_CLASS_COUNT)


def is_collapsed(predicted: np.ndarray, tested_count: int) -> bool:
    """Whether nearly all samples have one class, while few annotations may have missed others."""
    is_one_class = np.bincount(predicted).max() > MAX_CLASS_FRACTION * len(predicted)
    return bool(is_one_class and tested_count < min(3 * MIN_VERIFYING_COUNT, len(predicted)))

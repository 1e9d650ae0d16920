"""Scores the detection of wrong source labels, by flipping some at random."""

import numpy as np

from biat_tsc.labelers.base import LabeledFeatures
from biat_tsc.labelers.label_noise import find_source_issues

FLIPPED_FRACTION, TOP_FRACTION = 0.1, 0.15
SEED_COUNT = 3


def flip_labels(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Moves `fraction` of `labels` to uniformly drawn other classes."""
    rng, class_count = np.random.default_rng(seed), labels.max() + 1
    is_flipped = rng.permutation(len(labels)) < round(fraction * len(labels))
    return (labels + is_flipped * rng.integers(1, class_count, len(labels))) % class_count


def score_detection(source: LabeledFeatures) -> dict[str, float]:
    """Returns percentages: on the given labels, and then their means over flipped copies."""
    rows = []
    for seed in range(SEED_COUNT):
        labels = flip_labels(source.labels, FLIPPED_FRACTION, seed)
        issues = find_source_issues(source._replace(labels=labels))
        is_flipped = labels != source.labels
        top = np.argsort(-issues.scores, kind="stable")[: int(TOP_FRACTION * len(labels))]
        excluded = (issues.is_excluded[mask].mean() for mask in (is_flipped, ~is_flipped))
        rows.append([is_flipped[top].sum() / is_flipped.sum(), *excluded])
    values = find_source_issues(source).is_excluded.mean(), *np.mean(rows, 0)
    names = "clean: excluded", f"flipped: in the top {TOP_FRACTION:.0%}", "flipped: excluded"
    return {k: 100 * x for k, x in zip((*names, "others: excluded"), values, strict=True)}

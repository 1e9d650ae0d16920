"""Posteriors of shape (N, C + 1): a column for each class, and the OOD probability last."""

import numpy as np

NEW_CLASS_FRACTION = 0.25  # Of the OOD probability, which the new classes share.


def build_posterior(
    probabilities: np.ndarray, ood_probability: np.ndarray, new_class_count: int = 0
) -> np.ndarray:
    """Returns a column for each class, one for each new class, and the OOD column."""
    ood_probability, fractions = ood_probability[:, None], [1.0]
    if new_class_count:
        fractions = [NEW_CLASS_FRACTION / new_class_count] * new_class_count
        fractions.append(1 - NEW_CLASS_FRACTION)
    remainder = ood_probability * np.array(fractions, np.float32)
    return np.hstack([probabilities * (1 - ood_probability), remainder])


def split_posterior(posterior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the class probabilities given that a class applies, and the OOD probability."""
    return normalize_scores(posterior[:, :-1]), posterior[:, -1]


def normalize_scores(scores: np.ndarray, exponent: float = 1) -> np.ndarray:
    """Returns each row's positive part to the power `exponent`, scaled to a sum of 1."""
    weights = np.maximum(scores, 1e-9)
    weights = (weights / weights.max(1, keepdims=True)) ** exponent
    return weights / weights.sum(1, keepdims=True)

"""Bayesian calibration: a posterior over curves from a label's confidence to its correctness.

P(correct) = (1 − lapse) · sigmoid(shift + slope · logit(confidence)). The lapse rate allows for
errors that are independent of the confidence. The posterior is exact on a grid of the parameters.
"""

from typing import NamedTuple

import numpy as np

from biat_tsc.ops.statistics import softmax

_GRID = np.meshgrid(np.linspace(-5, 5, 41), np.linspace(0, 3, 13), (0, 0.02))
SHIFTS, SLOPES, LAPSES = (x.ravel() for x in _GRID)
MIN_CONFIDENCE, MAX_CONFIDENCE = 0.02, 0.995


class CurvePrior(NamedTuple):
    """Standard deviations around the identity curve, of shift 0 and slope 1."""

    negative_shift_std: float  # For overconfidence.
    positive_shift_std: float
    slope_std: float


def evaluate_curves(confidences: np.ndarray) -> np.ndarray:
    """Returns each of the G curves at each of N confidences, shape (G, N)."""
    p = np.clip(confidences, MIN_CONFIDENCE, MAX_CONFIDENCE)
    logits = SHIFTS[:, None] + SLOPES[:, None] * np.log(p / (1 - p))
    return (1 - LAPSES[:, None]) / (1 + np.exp(-logits))


def weigh_curves(confidences: np.ndarray, is_correct: np.ndarray, prior: CurvePrior) -> np.ndarray:
    """Returns the (G,) posterior of the curves, given N labels whose correctness is known."""
    p = evaluate_curves(confidences)
    log_likelihood = np.log(np.where(is_correct, p, 1 - p) + 1e-12).sum(1)
    shift_std = np.where(SHIFTS < 0, prior.negative_shift_std, prior.positive_shift_std)
    log_prior = -((SHIFTS / shift_std) ** 2 + ((SLOPES - 1) / prior.slope_std) ** 2) / 2
    return softmax(log_likelihood + log_prior)

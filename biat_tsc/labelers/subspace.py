"""Fits the subspace whose projections tell new OOD and atypical images from a run's inliers."""

import jax
import numpy as np

from biat_tsc.models.inductive import Subspace, compute_energy
from biat_tsc.ops.duplicates import group_near_duplicates
from biat_tsc.ops.linalg import approximate_principal_axes
from biat_tsc.utils.parallel import run_with_one_lapack_thread

MIN_AXES, AXES_PER_CLASS, SAMPLES_PER_AXIS = 48, 2, 8
FOLD_COUNT = 4
INLIER_QUANTILE, INLIER_FACTOR, TYPICAL_QUANTILE = 0.01, 0.95, 0.1  # Of the held-out energies.

_approximate_axes = jax.jit(approximate_principal_axes, static_argnums=1)


def fit_subspace(x: np.ndarray, labels: np.ndarray, class_count: int) -> Subspace:
    """Returns the leading principal subspace, with limits from cross-validation.

    Args:
        x: Shape (N, D). Centered unit vectors.
        labels: Shape (N,). A small class is weighted up, so that it gets an axis too.
        class_count: C.
    """
    axis_count = max(MIN_AXES, AXES_PER_CLASS * class_count)
    axis_count = max(min(axis_count, len(x) // SAMPLES_PER_AXIS, x.shape[1] // 2), 1)
    sizes = np.bincount(labels)[labels]
    # A class of one image would put that image's embedding into the span.
    weights = np.where(sizes > 1, np.maximum(len(x) / class_count / sizes / 4, 1), 1)

    def compute_basis(is_included: np.ndarray | bool) -> np.ndarray:
        weighted = (x * np.sqrt(weights * is_included)[:, None]).astype(np.float32)
        return np.asarray(run_with_one_lapack_thread(_approximate_axes, weighted, axis_count))

    folds, energies = group_near_duplicates(x, class_count) % FOLD_COUNT, np.zeros(len(x))
    for fold in range(FOLD_COUNT):
        energies[folds == fold] = compute_energy(x[folds == fold], compute_basis(folds != fold))
    lowest, typical, median = np.quantile(energies, [INLIER_QUANTILE, TYPICAL_QUANTILE, 0.5])
    temperature = max((median - typical) / 5, 1e-3)  # So that the median is not discounted.
    # A principal axis may be close to one image's embedding. A rotation keeps only the span.
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(axis_count, axis_count)))[0]
    values = compute_basis(True) @ rotation, INLIER_FACTOR * lowest, typical, temperature
    return Subspace._make(np.asarray(value, np.float32) for value in values)

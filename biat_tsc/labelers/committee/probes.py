"""The teachers that learn only from the source: ridge probes and the zero-shot classifier."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve

from biat_tsc.ops.linalg import EPSILON

RIDGE_PENALTY = 3e-3  # Relative to the total variance of the features.


class FeatureView(NamedTuple):
    """One encoder's L2-normalized embeddings of both domains."""

    source: Array  # (M, D).
    labels: Array  # (M, C). One-hot, or zero for a source sample that is excluded.
    target: Array  # (N, D).


class RidgeProbe(NamedTuple):
    center: Array  # (D,).
    weights: Array  # (D, C).
    leave_one_out_scores: Array  # (M, C). Each source sample's, from a fit without it.

    def __call__(self, x: Array) -> Array:
        """Returns the (N, C) class scores of (N, D) embeddings."""
        return (x - self.center) @ self.weights


def compute_balanced_weights(labels: Array) -> Array:
    """Returns (M,) sample weights that sum to 1 and give all classes equal mass."""
    weights = labels @ (1 / jnp.maximum(labels.sum(0), 1))
    return weights / weights.sum()


def fit_ridge_probe(view: FeatureView, penalty: float = RIDGE_PENALTY) -> RidgeProbe:
    """Fits class-balanced ridge regression from the source's embeddings to its one-hot labels.

    The leave-one-out scores come in closed form, from each sample's leverage.
    """
    weights = compute_balanced_weights(view.labels)[:, None]
    center = jnp.sum(weights * view.source, 0)
    x, y = view.source - center, view.labels - jnp.sum(weights * view.labels, 0)
    covariance = (weights * x).T @ x
    ridge = (penalty * jnp.trace(covariance) + EPSILON) * jnp.eye(len(covariance))
    solution = solve(covariance + ridge, x.T, assume_a="pos")
    coefficients = solution @ (weights * y)
    leverage = weights * (1 + jnp.sum(solution.T * x, 1, keepdims=True))
    leave_one_out_scores = (x @ coefficients - leverage * y) / jnp.maximum(1 - leverage, 1e-4)
    return RidgeProbe(center, coefficients, leave_one_out_scores)


def score_zero_shot(view: FeatureView, text_embeddings: Array) -> tuple[Array, Array]:
    """Classifies by similarity to the class names.

    Args:
        view: The VLM's image embeddings.
        text_embeddings: Shape (C, D). Its L2-normalized embeddings of the class names.

    Returns:
        The target's (N, C) scores, and this teacher's weight: the square of its chance-corrected
        balanced accuracy on the source. Names that do not describe the images get weight 0.
    """
    weights, chance_accuracy = compute_balanced_weights(view.labels), 1 / len(text_embeddings)
    center = weights @ view.source
    is_correct = ((view.source - center) @ text_embeddings.T).argmax(1) == view.labels.argmax(1)
    skill = jnp.maximum(weights @ is_correct - chance_accuracy, 0) / (1 - chance_accuracy)
    return (view.target - center) @ text_embeddings.T, skill**2

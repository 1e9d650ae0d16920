"""Fuses the teachers' scores into a posterior, under both domain shift and label shift.

A teacher's scores for a sample of class y are modeled as  b + a · onehot(y) + Gaussian noise,
where the offset b is the domain shift. EM estimates b, the gain a, the noise variance and the
target's class prior. A teacher whose scores form clear clusters therefore has more influence, and
a class that the target lacks is not mistaken for a domain shift.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import logsumexp, softmax

from biat_tsc.ops.linalg import EPSILON

EM_ITERATIONS = 10
SOURCE_PRIOR_WEIGHT = 0.2  # In the class prior. The rest is the target's mean posterior.
# EM runs under two hypotheses, each an L2 penalty on the offset: that it is small, and that it is
# free. The higher likelihood wins, less `OFFSET_COST` times the squared offset.
STRONG_PENALTY, WEAK_PENALTY, OFFSET_COST = 3.0, 0.02, 0.1


class TeacherScores(NamedTuple):
    scores: Array  # (N, C).
    weight: Array | float


class ScoreModel(NamedTuple):
    """The model of one teacher's scores. `logits + baseline[:, None]` is the log-likelihood."""

    scores: Array  # (N, C). With the offset removed.
    logits: Array  # (N, C). The part of the log-likelihood that depends on the class.
    baseline: Array  # (N,). The part that does not.
    squared_offset: Array  # ‖b‖² over the noise variance.


def fuse_scores(
    teachers: Sequence[TeacherScores], source_prior: Array, shot_labels: Array
) -> tuple[Array, Array]:
    """Runs EM under both offset penalties, and selects the better result.

    Args:
        teachers: The scores of the same N target samples.
        source_prior: Shape (C,).
        shot_labels: Shape (N, C). One-hot for a labeled sample, and zero otherwise.

    Returns:
        The (N, C) posterior, and the selected offset penalty.
    """
    total_weight = sum(weight for _, weight in teachers)

    def run_em(penalty: Array, centering: Array) -> tuple[Array, Array]:
        def update_posterior(_: Array, posterior: Array) -> Array:
            pooled = sum(w * fit_score_model(s, posterior, penalty).logits for s, w in teachers)
            # The teachers' errors are correlated, so their sum is modeled again as one teacher.
            logits = fit_score_model(jnp.asarray(pooled), posterior, penalty).logits
            log_prior = jnp.log(estimate_class_prior(posterior, source_prior))
            return clamp_labels(softmax(logits + log_prior), shot_labels)

        initial = sum(w * standardize_scores(s - centering * s.mean(0)) for s, w in teachers)
        # The factor is an empirical inverse temperature for the first posterior.
        posterior = softmax(2 * (initial / total_weight) + centering * jnp.log(source_prior))
        posterior = clamp_labels(posterior, shot_labels)
        posterior = jax.lax.fori_loop(0, EM_ITERATIONS, update_posterior, posterior)

        log_prior = jnp.log(estimate_class_prior(posterior, source_prior))
        objective = jnp.zeros(())
        for scores, weight in teachers:
            # Clear clusters show under the weak penalty, and outweigh the cost of any offset.
            models = [fit_score_model(scores, posterior, x) for x in (penalty, WEAK_PENALTY)]
            likelihood = sum(x.baseline + logsumexp(x.logits + log_prior, 1) for x in models)
            objective += weight * (jnp.mean(likelihood) - OFFSET_COST * models[0].squared_offset)
        # The last term breaks ties in favor of a class prior like the source's.
        return posterior, objective / total_weight + source_prior @ log_prior / 2

    # A free offset starts from centered scores, and a small one from the raw scores.
    penalties, centerings = jnp.array([STRONG_PENALTY, WEAK_PENALTY]), jnp.array([0.0, 1.0])
    posteriors, objectives = jax.vmap(run_em)(penalties, centerings)
    return posteriors[objectives.argmax()], penalties[objectives.argmax()]


def fit_score_model(scores: Array, posterior: Array, penalty: Array | float) -> ScoreModel:
    """The M-step: weighted least squares for the gain a and the offset b, plus `penalty` · ‖b‖².

    Args:
        scores: Shape (N, C).
        posterior: Shape (N, C). A row of zeros excludes its sample from the fit.
        penalty: The L2 penalty on the offset.
    """
    weights, class_count = posterior.sum(1), scores.shape[1]
    count = weights.sum()
    scores -= scores.mean(1, keepdims=True)
    mean, marginal = weights @ scores / count, posterior.sum(0) / count
    imbalance, penalty = marginal - 1 / class_count, penalty + 1 / count
    shrinkage = penalty / (1 + penalty)
    covariance = jnp.sum(posterior * (scores - mean)) / count + shrinkage * mean @ imbalance
    label_variance = 1 - marginal @ marginal + shrinkage * imbalance @ imbalance
    gain = jnp.maximum(covariance / (label_variance + EPSILON), 1e-4)
    offset = (mean - gain * imbalance) / (1 + penalty)

    scores -= offset
    squares = jnp.sum(scores**2, 1) + gain**2 * (1 - 1 / class_count)
    error = jnp.maximum((weights @ squares - 2 * gain * jnp.sum(posterior * scores)) / count, 0)
    # The second term is a floor, which bounds any teacher's confidence.
    variance = error / (class_count - 1) + 0.01 * gain**2 / class_count
    baseline = -squares / (2 * variance) - (class_count - 1) / 2 * jnp.log(variance)
    return ScoreModel(scores, scores * gain / variance, baseline, offset @ offset / variance)


def estimate_class_prior(
    posterior: Array, source_prior: Array, sample_weights: Array | None = None
) -> Array:
    """Returns the target's (C,) class prior: its mean posterior, shrunk towards the source's."""
    marginal = jnp.average(posterior, 0, sample_weights)
    return (1 - SOURCE_PRIOR_WEIGHT) * marginal + SOURCE_PRIOR_WEIGHT * source_prior


def clamp_labels(posterior: Array, shot_labels: Array) -> Array:
    """Replaces the rows of `posterior` that have a one-hot row in `shot_labels`."""
    return jnp.where(shot_labels.any(1, keepdims=True), shot_labels, posterior)


def standardize_scores(scores: Array) -> Array:
    """Returns `scores` with row means of 0 and a mean squared row norm of 1."""
    scores -= scores.mean(1, keepdims=True)
    return scores * jax.lax.rsqrt(jnp.mean(jnp.sum(scores**2, 1)) + EPSILON)

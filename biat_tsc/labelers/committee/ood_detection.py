"""Open-set detection: finds the target samples that fit their label far worse than is typical."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid
from jax.scipy.linalg import solve
from jax.scipy.special import logit

from biat_tsc.labelers.committee.prototypes import ProjectedView, PrototypeFit
from biat_tsc.labelers.committee.score_fusion import WEAK_PENALTY, TeacherScores, fit_score_model
from biat_tsc.ops.linalg import EPSILON, center_and_normalize, l2_normalize, map_rows

OOD_TEMPERATURE = 0.08  # The odds of OOD rise by e for each such drop in the inlier score.
EM_ITERATIONS = 30
GP_KERNEL_SCALE, GP_NOISE_VARIANCE = 3, 0.3  # The kernel is exp(scale · (cosine − 1)).


def compute_inlier_scores(
    projection: ProjectedView,
    fit: PrototypeFit,
    teachers: Sequence[TeacherScores],
    posterior: Array,
) -> Array:
    """Returns (N,) scores: about 1 for a typical sample of its class, and 0 for an unrelated one.

    A score is the weighted mean of the sample's similarity to the nearest source sample of its
    predicted class, and of each teacher's score for that class.
    """
    view, labels = projection.view, posterior.argmax(1)
    source = l2_normalize(view.source)
    source_labels = jnp.where(view.labels.any(1), view.labels.argmax(1), -1)

    def find_max_similarity(x: Array, label: Array) -> Array:
        return jnp.max(jnp.where(source_labels == label, source @ x, -1))

    similarities = map_rows(find_max_similarity, l2_normalize(fit.aligned), labels)
    total = divide_by_upper_quartile(similarities)
    for scores, weight in teachers:
        scores = fit_score_model(scores, posterior, WEAK_PENALTY).scores
        total += weight * divide_by_upper_quartile(scores[jnp.arange(len(labels)), labels])
    return total / (1 + sum(weight for _, weight in teachers))


def divide_by_upper_quartile(values: Array) -> Array:
    """The upper quartile is an inlier's value, unless over 75% of the samples are OOD."""
    return values / jnp.maximum(jnp.quantile(values, 0.75), 1e-4)


def interpolate_values(indices: Array, values: Array, embeddings: Array) -> Array:
    """Returns the Gaussian-process mean at all `embeddings`, given `values` at `indices`."""
    x = center_and_normalize(embeddings)
    kernel = jnp.exp(GP_KERNEL_SCALE * (x @ x[indices].T - 1))
    covariance = kernel[indices] + GP_NOISE_VARIANCE * jnp.eye(len(indices))
    return values.mean() + kernel @ solve(covariance, values - values.mean(), assume_a="pos")


def estimate_ood_probability(inlier_scores: Array, threshold: Array) -> Array:
    """Returns each sample's probability of belonging to no class.

    EM estimates the OOD fraction, so that a target without OOD samples keeps its unusual ones.

    Args:
        inlier_scores: Shape (N,).
        threshold: The score at which both kinds are equally likely, if they are equally common.
    """
    log_likelihood_ratio = (threshold - divide_by_upper_quartile(inlier_scores)) / OOD_TEMPERATURE

    def update_probability(_: Array, probability: Array) -> Array:
        return sigmoid(log_likelihood_ratio + logit(0.005 + 0.99 * probability.mean()))

    initial = jnp.full_like(inlier_scores, 0.3)
    return jax.lax.fori_loop(0, EM_ITERATIONS, update_probability, initial)


def compute_inlier_weights(ood_probability: Array) -> Array:
    """Returns positive weights. XLA would fold an added `EPSILON` into the 1, and lose it."""
    return jnp.maximum(1 - ood_probability, EPSILON)

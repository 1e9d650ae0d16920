"""Estimates the probes' individual and shared error rates, by leave-one-out on the source.

Disagreement on the target cannot reveal errors that all teachers share. Only labels can.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.nn import one_hot

from biat_tsc.labelers.committee.probes import RidgeProbe
from biat_tsc.labelers.committee.score_fusion import STRONG_PENALTY, fit_score_model
from biat_tsc.ops.linalg import EPSILON

PRIOR_ERROR_RATE = 0.25
PRIOR_PSEUDO_COUNT = 4  # A prior error rate weighs as many samples.
MIN_SKILL = 0.01
# Relative to the backbone's probe, which has more samples: the VLM's skill that earns weight 1.
FULL_WEIGHT_SKILL = 0.7


class SourceErrors(NamedTuple):
    accuracy: Array  # Of the better probe.
    shared_error_rate: Array  # (C,). The probability that all probes err, by predicted class.
    vlm_weight: Array  # From 0 to 1. What the VLM's probe has earned.


def estimate_source_errors(
    probes: Sequence[RidgeProbe], labels: Array, source_prior: Array
) -> SourceErrors:
    """Scores the probes' leave-one-out predictions.

    Args:
        probes: The backbone's probe, fitted on all M samples; then maybe the VLM's, on a prefix.
        labels: Shape (M, C). One-hot, or zero for an excluded sample.
        source_prior: Shape (C,).
    """
    predictions = []
    for *_, scores in probes:
        model = fit_score_model(scores, labels[: len(scores)], STRONG_PENALTY)
        predictions.append((model.logits + jnp.log(source_prior)).argmax(1))
    errors = [x != labels[: len(x)].argmax(1) for x in predictions]
    backbone_rate = estimate_error_rate(errors[0], labels, source_prior, PRIOR_ERROR_RATE)
    # If the VLM has too few samples to be tested, its rate falls back to the backbone's.
    shared_errors = errors[0][: len(errors[-1])] & errors[-1]
    vlm_rate = estimate_error_rate(errors[-1], labels, source_prior, backbone_rate)
    shared_rate = estimate_error_rate(shared_errors, labels, source_prior, backbone_rate)

    # The backbone's probe has the most samples, so it shows best which classes the errors fall on.
    is_testable = labels @ (labels.sum(0) > 1)
    predicted = one_hot(predictions[0], len(source_prior)) * is_testable[:, None]
    error_counts = errors[0] @ predicted + PRIOR_PSEUDO_COUNT * backbone_rate
    rate_by_class = error_counts / (predicted.sum(0) + PRIOR_PSEUDO_COUNT)
    accuracy = 1 - jnp.minimum(backbone_rate, vlm_rate)
    shared_error_rate = rate_by_class * jnp.minimum(shared_rate / backbone_rate, 1)

    # A skill is an accuracy above that of always predicting the largest class.
    skills = jnp.maximum(
        1 - jnp.array([backbone_rate, vlm_rate]) / (1 - source_prior.max()), MIN_SKILL
    )
    vlm_weight = jnp.minimum(skills[1] / skills[0] / FULL_WEIGHT_SKILL, 1) ** 2
    return SourceErrors(accuracy, shared_error_rate, vlm_weight)


def estimate_error_rate(
    is_error: Array, labels: Array, source_prior: Array, prior_rate: Array | float
) -> Array:
    """Returns the error rate with classes weighted by `source_prior`, shrunk towards `prior_rate`.

    A class with a single sample cannot be tested by leave-one-out, and counts at `prior_rate`.
    """
    labels = labels[: len(is_error)]
    sizes = labels.sum(0)
    tested_prior, count = source_prior * (sizes > 1), sizes @ (sizes > 1)
    class_rates = is_error @ labels / jnp.maximum(sizes, 1)
    measured_rate = tested_prior @ class_rates / (tested_prior.sum() + EPSILON)
    weight = tested_prior.sum() * count / (count + PRIOR_PSEUDO_COUNT)
    return weight * measured_rate + (1 - weight) * prior_rate

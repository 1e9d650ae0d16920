"""The committee's labels when no independent evidence supports them.

Its refinement gives all of a cluster one name, which may be the wrong one. Two simple classifiers
then limit the adaptation: the source's probe, and the same probe centered on the target.
"""

import jax.numpy as jnp
from jax import Array
from jax.nn import softmax

from biat_tsc.labelers.committee.score_fusion import standardize_scores

DISPUTED_WEIGHT = 0.05  # Of a label that the uncentered probe disputes.


def limit_adaptation(probabilities: Array, scores: Array, source_prior: Array) -> Array:
    """Keeps the labels that the probe gives too, and lets the centered probe decide the others.

    Centering alone would split a large class to fill the others.

    Args:
        probabilities: Shape (N, C). The committee's posterior.
        scores: Shape (N, C). The source's probe's scores of the target.
        source_prior: Shape (C,).
    """
    logits = standardize_scores(scores - scores.mean(0)) * len(source_prior) ** 0.5  # Variance 1.
    centered = softmax(logits + jnp.log(source_prior))
    is_disputed = probabilities.argmax(1) != scores.argmax(1)
    mixture = DISPUTED_WEIGHT * probabilities + (1 - DISPUTED_WEIGHT) * centered
    return jnp.where(is_disputed[:, None], mixture, probabilities)

"""Selects the target images that the VLM embeds, when its budget does not cover all."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import softmax

from biat_tsc.labelers.committee import prototypes
from biat_tsc.labelers.committee.probes import FeatureView, fit_ridge_probe
from biat_tsc.labelers.committee.score_fusion import standardize_scores
from biat_tsc.ops.linalg import center_and_normalize, map_rows


def select_target_subset(
    view: FeatureView, count: int, temperature: float, clamping_weight: float
) -> Array:
    """Returns `count` indices: half by diversity, and half by the backbone's smallest margins."""
    is_diverse = jnp.argsort(jnp.argsort(compute_redundancy(view.target))) < count // 2
    margins = compute_margins(view, temperature, clamping_weight)
    return jnp.argsort(jnp.where(is_diverse, -1, margins))[:count]


def compute_redundancy(embeddings: Array) -> Array:
    """Returns each sample's highest similarity to an earlier sample.

    Adding images to the target therefore changes few selections, and most stay cached.
    """
    x, indices = center_and_normalize(embeddings), jnp.arange(len(embeddings))
    return map_rows(lambda row, i: jnp.max(jnp.where(indices < i, x @ row, -2)), x, indices)


def compute_margins(view: FeatureView, temperature: float, clamping_weight: float) -> Array:
    """Returns the gap between the two likeliest classes, by prototypes and label propagation."""
    scores, ones = fit_ridge_probe(view)(view.target), jnp.ones(len(view.target))
    # A rough first posterior suffices to initialize the prototypes. The factor sharpens it.
    posterior = softmax(5 * standardize_scores(scores - scores.mean(0)))
    fit = prototypes.fit_prototypes(prototypes.project_view(view), posterior, ones)
    posterior, graph = (
        softmax(fit.similarity / temperature),
        prototypes.build_target_graph(fit.whitened),
    )
    propagated = prototypes.smooth_over_graph(posterior, graph, clamping_weight * ones)
    top_two, _ = jax.lax.top_k(posterior + propagated, 2)
    return top_two[:, 0] - top_two[:, 1]

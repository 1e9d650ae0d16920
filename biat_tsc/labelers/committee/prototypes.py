"""The classifiers that use the target's own structure: class prototypes and label propagation."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.nn import relu, softmax
from jax.scipy.special import entr

from biat_tsc.labelers.committee.probes import FeatureView
from biat_tsc.ops import linalg
from biat_tsc.ops.assignment import apply_sinkhorn_scaling
from biat_tsc.ops.linalg import EPSILON, compute_leave_one_out_similarity, l2_normalize
from biat_tsc.ops.neighbors import Graph, build_knn_graph, propagate_labels, weaken_one_way_edges
from biat_tsc.ops.statistics import compute_principal_axes

PCA_DIM = 128  # Or twice the number of classes, if that is more.
NEIGHBOR_COUNT = 8
PROPAGATION_ITERATIONS = 20
SOURCE_PSEUDO_COUNT = 3  # In a prototype, the source's class mean weighs as many target samples.
SOURCE_SIMILARITY_WEIGHT = 0.2  # Of that mean in a class's similarity. It limits prototype drift.


class ProjectedView(NamedTuple):
    """A view on its principal axes. The source's origin is the mean of its class means."""

    view: FeatureView
    source_statistics: linalg.ClassStatistics


class PrototypeFit(NamedTuple):
    similarity: Array  # (N, C). Of each target sample to each class.
    aligned: Array  # (N, D). The target samples, less the domain shift.
    whitened: Array  # (N, D). Those as unit vectors, after within-class whitening.


def project_view(view: FeatureView) -> ProjectedView:
    """Applies PCA to both domains together, and normalizes the result."""
    is_used = view.labels.sum(1)
    center = (jnp.average(view.source, 0, is_used) + view.target.mean(0)) / 2
    samples = jnp.concatenate([(view.source - center) * is_used[:, None], view.target - center])
    axes = compute_principal_axes(samples, max(PCA_DIM, 2 * view.labels.shape[1]))
    source, target = jnp.split(l2_normalize(samples @ axes), [len(view.source)])
    means, scatter = linalg.compute_class_statistics(source, view.labels)
    origin = means.mean(0)
    view = FeatureView(source - origin, view.labels, target)
    return ProjectedView(view, linalg.ClassStatistics(means - origin, scatter))


def fit_prototypes(
    projection: ProjectedView, posterior: Array, sample_weights: Array
) -> PrototypeFit:
    """Estimates the domain shift and the target's class prototypes, and compares samples to them.

    Args:
        projection: The embeddings.
        posterior: Shape (N, C). It is squared, so that confident samples dominate a prototype.
        sample_weights: Shape (N,). Each target sample's weight in the prototypes.
    """
    target, (source_means, source_scatter) = projection.view.target, projection.source_statistics
    memberships = sample_weights[:, None] * posterior**2
    sizes = memberships.sum(0)[:, None]
    totals = sizes + SOURCE_PSEUDO_COUNT
    # The shift is averaged over classes, so that label shift does not bias it.
    offsets = (memberships.T @ target - sizes * source_means) / totals
    aligned = target - offsets.sum(0) / (jnp.sum(sizes / totals) + EPSILON)
    prototypes = (memberships.T @ aligned + SOURCE_PSEUDO_COUNT * source_means) / totals

    residuals = aligned - posterior @ prototypes
    # The residuals come from uncertain labels, so the scatter is strongly regularized.
    scatter = source_scatter + residuals.T @ residuals
    whitening = linalg.compute_whitening_matrix(scatter, shrinkage=2)
    z = aligned @ whitening
    to_target = compute_leave_one_out_similarity(z, prototypes @ whitening, memberships / totals.T)
    whitened, source_prototypes = l2_normalize(z), l2_normalize(source_means @ whitening)
    similarity = (1 - SOURCE_SIMILARITY_WEIGHT) * to_target
    similarity += SOURCE_SIMILARITY_WEIGHT * whitened @ source_prototypes.T
    return PrototypeFit(similarity, aligned, whitened)


def build_target_graph(whitened: Array) -> Graph:
    return weaken_one_way_edges(build_knn_graph(whitened, NEIGHBOR_COUNT))


def smooth_over_graph(values: Array, graph: Graph, clamping_weights: Array) -> Array:
    """Propagates (N, V) `values`. Each row is clamped to its own by its (N,) clamping weight."""
    weights = clamping_weights[:, None]
    return propagate_labels(graph, values, weights * values, weights, PROPAGATION_ITERATIONS)


def balance_class_marginals(
    logits: Array, sample_weights: Array, balance_threshold: Array | float
) -> Array:
    """Returns softmax(logits) after one-sided Sinkhorn scaling of under-represented classes.

    A large class easily absorbs a small, similar one. So each class is scaled up to a minimum
    size, which rises from 0 at `balance_threshold` to an equal share on a balanced target.

    Args:
        logits: Shape (N, C).
        sample_weights: Shape (N,). Inlier weights in (0, 1].
        balance_threshold: The normalized perplexity of the class marginal below which nothing is
            scaled.
    """
    class_count, total = logits.shape[1], sample_weights.sum()
    balance = jnp.exp(entr(sample_weights @ softmax(logits) / total).sum()) / class_count
    min_size = relu(1 - ((1 - balance) / (1 - balance_threshold)) ** 2) * total / class_count
    return apply_sinkhorn_scaling(logits, min_size, lambda x: jnp.maximum(x, 1), sample_weights)

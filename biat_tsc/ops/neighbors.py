"""k-nearest-neighbor graphs on unit vectors, and label propagation over them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from biat_tsc.ops.linalg import center_and_normalize, map_rows
from biat_tsc.ops.statistics import regress_on_similarities

EDGE_TEMPERATURE = 0.1  # An edge's weight falls by e for each such drop below the top similarity.
ONE_WAY_EDGE_WEIGHT = 0.1  # The fraction of its weight that an edge keeps if it is not mutual.


class Graph(NamedTuple):
    """The k outgoing edges of each of N nodes."""

    indices: Array  # (N, k).
    weights: Array  # (N, k). The edge to the nearest neighbor has weight 1.


def select_top_k(x: Array, k: int) -> tuple[Array, Array]:
    """Like `jax.lax.top_k`, but `k` may exceed the length of the last axis."""
    return jax.lax.top_k(x, min(k, x.shape[-1]))


def find_nearest_neighbors(
    queries: Array, keys: Array, k: int, exclude_self: bool = False
) -> tuple[Array, Array]:
    """Returns the (N, k) cosine similarities and indices of each query's nearest keys.

    Args:
        queries: Shape (N, D). Unit vectors.
        keys: Shape (M, D). Unit vectors.
        k: The number of neighbors, reduced to M if it is larger.
        exclude_self: Whether query i is key i, and therefore not its own neighbor.
    """

    def search_keys(query: Array, index: Array) -> tuple[Array, Array]:
        similarities = keys @ query
        if exclude_self:
            similarities = jnp.where(jnp.arange(len(keys)) == index, -2, similarities)
        return select_top_k(similarities[None], k)

    similarities, indices = map_rows(search_keys, queries, jnp.arange(len(queries)))
    return similarities[:, 0], indices[:, 0]


def build_knn_graph(x: Array, k: int) -> Graph:
    """Returns the edges from each row of `x` to its `k` nearest other rows."""
    similarities, indices = find_nearest_neighbors(x, x, k, exclude_self=True)
    return Graph(indices, _compute_edge_weights(similarities, similarities))


def build_cross_domain_graphs(target: Array, source: Array, k: int) -> tuple[Graph, Graph]:
    """Returns each target sample's edges to target samples, and those to source samples.

    An edge to a source sample has weight 0 unless that is among the `k` nearest of both domains.
    """
    to_target, target_indices = find_nearest_neighbors(target, target, k, exclude_self=True)
    to_source, source_indices = find_nearest_neighbors(target, source, k)
    nearest, _ = select_top_k(jnp.concatenate([to_target, to_source], axis=1), k)
    is_near = to_source >= nearest.min(1, keepdims=True)
    return (
        Graph(target_indices, _compute_edge_weights(to_target, nearest)),
        Graph(source_indices, _compute_edge_weights(to_source, nearest) * is_near),
    )


def weaken_one_way_edges(graph: Graph) -> Graph:
    """Returns a soft mutual-kNN graph, in which a hub cannot absorb its surroundings."""
    is_reverse = graph.indices[graph.indices] == jnp.arange(len(graph.indices))[:, None, None]
    mutual = jnp.minimum(graph.weights, jnp.sum(graph.weights[graph.indices] * is_reverse, -1))
    weights = ONE_WAY_EDGE_WEIGHT * graph.weights + (1 - ONE_WAY_EDGE_WEIGHT) * mutual
    return graph._replace(weights=weights)


def sum_neighbors(graph: Graph, values: Array) -> Array:
    """Returns the weighted sum of each node's neighbors' rows of `values`."""
    return jnp.sum(graph.weights[..., None] * values[graph.indices], 1)


def propagate_labels(
    graph: Graph, initial: Array, anchors: Array, anchor_weights: Array, iteration_count: int
) -> Array:
    """Label propagation with soft clamping: yᵢ ← (anchorsᵢ + Σⱼ wᵢⱼ yⱼ) / (aᵢ + Σⱼ wᵢⱼ).

    Args:
        graph: The edges w.
        initial: Shape (N, V). The first y.
        anchors: Shape (N, V). The value that each node is clamped towards, times its weight a.
        anchor_weights: Shape (N, 1). The weights a.
        iteration_count: The number of updates.
    """
    totals = anchor_weights + graph.weights.sum(1, keepdims=True)
    return jax.lax.fori_loop(
        0, iteration_count, lambda _, y: (anchors + sum_neighbors(graph, y)) / totals, initial
    )


def _compute_edge_weights(similarities: Array, nearest: Array) -> Array:
    return jnp.exp((similarities - nearest.max(1, keepdims=True)) / EDGE_TEMPERATURE)


def extend_to_all_samples(values: list[Array], embeddings: Array, sample: Array) -> list[Array]:
    """Extends arrays about the rows `sample` of `embeddings` to all rows, by kernel regression."""
    if len(sample) == len(embeddings):
        return values
    queries = center_and_normalize(embeddings)
    keys = queries[sample]
    others = map_rows(lambda x: [regress_on_similarities(keys @ x, v) for v in values], queries)
    return [x.at[sample].set(v) for x, v in zip(others, values, strict=True)]

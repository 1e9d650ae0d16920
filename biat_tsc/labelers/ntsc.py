"""NTSC's labeler: a transductive teacher, and its competition with the student's predictions.

The teacher has no weights. Like EM, it alternates between the posterior and a model of the target:
the domain shift, the class prototypes and a kNN graph. Each term that helps a class-balanced target
and harms any other is scaled by `estimate_class_balance`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import one_hot, relu, softmax

from biat_tsc.ops import linalg, neighbors
from biat_tsc.ops.assignment import apply_sinkhorn_scaling, interleave_by_class
from biat_tsc.ops.linalg import EPSILON, compute_class_statistics, l2_normalize

MAX_GROUP_SIZE = 8192  # A larger target is labeled in groups, so that the cost stays linear.
PCA_DIM = 128  # Or twice the number of classes, if that is more.
NEIGHBOR_COUNT = 10
GRAPH_COUNT, STEPS_PER_GRAPH = 3, 3  # The whitening and the graph are rebuilt every 3 steps.
PROPAGATION_ITERATIONS = 24
TEMPERATURE = 0.08  # Of cosine similarities.
STUDENT_WEIGHT = 0.1  # Of the student's logits, added to the teacher's.
SHOT_WEIGHT = 3.0  # In a prototype. An unlabeled sample has weight 1.
# Weights in label propagation. The edge to a sample's nearest neighbor has weight 1.
CLAMPING_WEIGHT, SHOT_CLAMPING_WEIGHT, SOURCE_EDGE_WEIGHT = 0.15, 100.0, 0.7


class Source(NamedTuple):
    means: Array  # (C, D).
    scatter: Array  # (D, D). Within classes.
    exemplars: Array  # (M, D). The samples that may be neighbors.
    labels: Array  # (M, C). One-hot.


class Target(NamedTuple):
    embeddings: Array  # (N, D).
    labels: Array  # (N, C). One-hot for a shot, and zero otherwise.
    student_logits: Array  # (N, C).


class TargetModel(NamedTuple):
    balance: Array
    shift: Array  # (D,).
    prototypes: Array  # (C, D). Less the shift.
    memberships: Array  # (N, C). Each sample's weight in each prototype.


class CompetitionResult(NamedTuple):
    """One entry for each target sample. Checkpoints store these field names."""

    labels: Array
    confidence: Array  # The winner's.
    teacher_won: Array


@jax.default_matmul_precision("highest")  # Near neighbors differ in the third digit.
def infer_labels(
    source: tuple[Array, Array],
    shots: tuple[Array, Array, Array],
    target: tuple[Array, Array],
    balance_strength: float,
) -> CompetitionResult:
    """Labels each target sample by the teacher or by the student, whichever is more confident.

    Args:
        source: Its (M, D) embeddings and (M,) labels.
        shots: Their embeddings, labels and student logits.
        target: Its (N, D) embeddings and (N, C) student logits.
        balance_strength: The strength of the Sinkhorn scaling on a class-balanced target.
    """
    projected_source, projected_shots, projected_target = project_inputs(source, shots, target)

    def label_group(indices: Array) -> CompetitionResult:
        pairs = zip(projected_target, projected_shots, strict=True)
        group = Target._make(jnp.concatenate([x[indices], y]) for x, y in pairs)
        teacher = infer_posterior(projected_source, group, NEIGHBOR_COUNT, balance_strength)
        proximity = compute_source_proximity(group.embeddings, projected_source.exemplars)
        result = select_winners(teacher, softmax(group.student_logits), proximity)
        return jax.tree.map(lambda x: x[: len(indices)], result)

    count = len(projected_target.embeddings)
    group_count = -(-count // MAX_GROUP_SIZE)
    groups = jnp.resize(jnp.arange(count), (-(-count // group_count), group_count)).T
    return jax.tree.map(lambda x: x.T.ravel()[:count], jax.lax.map(label_group, groups))


def project_inputs(
    source: tuple[Array, Array], shots: tuple[Array, Array, Array], target: tuple[Array, Array]
) -> tuple[Source, Target, Target]:
    """Returns the arguments of `infer_labels` as unit vectors on their principal axes."""
    source_labels, (_, shot_labels, shot_logits), target_logits = source[1], shots, target[1]
    class_count = target_logits.shape[1]
    samples = [l2_normalize(x[:: -(-len(x) // MAX_GROUP_SIZE)]) for x, _ in (source, target)]
    center = (samples[0].mean(0) + samples[1].mean(0)) / 2
    axis_count = max(PCA_DIM, 2 * class_count)
    axes = linalg.approximate_principal_axes(jnp.concatenate(samples) - center, axis_count)
    source_x, shot_x, target_x = (
        l2_normalize(l2_normalize(x) @ axes - center @ axes) for x, *_ in (source, shots, target)
    )
    labels = one_hot(source_labels, class_count)
    # Every class needs exemplars, or it gets no edges from the source.
    indices = interleave_by_class(source_labels)[:MAX_GROUP_SIZE]
    return (
        Source(*compute_class_statistics(source_x, labels), source_x[indices], labels[indices]),
        Target(shot_x, one_hot(shot_labels, class_count), shot_logits),
        Target(target_x, jnp.zeros_like(target_logits), target_logits),
    )


def select_winners(teacher: Array, student: Array, source_proximity: Array) -> CompetitionResult:
    """Compares two (N, C) posteriors. The student's counts more near its training samples."""
    teacher_won = (1 - source_proximity) * teacher.max(1) > source_proximity * student.max(1)
    winner = jnp.where(teacher_won[:, None], teacher, student)
    return CompetitionResult(winner.argmax(1), winner.max(1), teacher_won)


def compute_source_proximity(target: Array, source: Array, k: int = NEIGHBOR_COUNT) -> Array:
    """Returns the source's fraction of the edge weight to each sample's `k` nearest neighbors."""
    to_target, to_source = neighbors.build_cross_domain_graphs(target, source, k)
    weights = jnp.concatenate([to_target.weights, to_source.weights], axis=1)
    return jnp.minimum(to_source.weights.sum(1) / neighbors.select_top_k(weights, k)[0].sum(1), 1)


def infer_posterior(source: Source, target: Target, k: int, balance_strength: float) -> Array:
    """Returns the teacher's (N, C) posterior, from a graph of `k` neighbors."""
    origin = source.means.mean(0)
    source = source._replace(means=source.means - origin, exemplars=source.exemplars - origin)
    x, shots = target.embeddings - origin, target.labels
    shift_fraction = estimate_shift_fraction(source, x.mean(0))

    def fit_target_model(posterior: Array, progress: Array) -> TargetModel:
        balance = estimate_class_balance(posterior, x, source.means)
        weights = jnp.where(shots.any(1, keepdims=True), SHOT_WEIGHT * shots, posterior**2)
        sizes = weights.sum(0)[:, None]
        offsets = weights.T @ x - sizes * source.means
        # The shift is averaged over classes, so that label shift does not bias it.
        shift = jnp.sum(offsets / (sizes + 5), 0) / (jnp.sum(sizes / (sizes + 5)) + 1)
        shift += shift_fraction * jnp.sqrt(relu(1 - progress)) * (x.mean(0) - shift)
        # The source's class mean has a pseudo-count, which is larger if classes may be absent.
        totals = sizes + 3 + 40 * (1 - compute_target_weight(balance))
        prototypes = source.means + (offsets - sizes * shift) / totals
        return TargetModel(balance, shift, prototypes, weights / totals.T)

    def refine_on_new_graph(graph_index: Array, posterior: Array) -> Array:
        steps = graph_index * STEPS_PER_GRAPH + jnp.arange(STEPS_PER_GRAPH)
        progress = steps / (GRAPH_COUNT * STEPS_PER_GRAPH - 1)
        balance, shift, prototypes, _ = fit_target_model(posterior, progress[0])
        # Two classes under one label look like one wide class, and whitening would merge them.
        residuals = compute_target_weight(balance) ** 2 * (x - shift - posterior @ prototypes)
        whitening = linalg.compute_whitening_matrix(source.scatter + residuals.T @ residuals)
        whitened, means = x @ whitening, l2_normalize(source.means @ whitening)
        queries = l2_normalize(whitened - shift @ whitening)
        exemplars = l2_normalize(source.exemplars @ whitening)
        graph, to_source = neighbors.build_cross_domain_graphs(queries, exemplars, k)
        graph = neighbors.weaken_one_way_edges(graph)
        label_anchors = SOURCE_EDGE_WEIGHT * neighbors.sum_neighbors(to_source, source.labels)
        label_anchors += SHOT_CLAMPING_WEIGHT * shots

        def update_posterior(posterior: Array, progress: Array) -> tuple[Array, None]:
            balance, shift, prototypes, memberships = fit_target_model(posterior, progress)
            z, prototypes = whitened - shift @ whitening, prototypes @ whitening
            source_weight = 0.5 * (1 - progress) + (1 - compute_target_weight(balance)) * progress
            similarity = source_weight * l2_normalize(z) @ means.T
            to_target = linalg.compute_leave_one_out_similarity(z, prototypes, memberships)
            similarity += (1 - source_weight) * to_target
            penalty = compute_overlap_penalty(l2_normalize(prototypes), means, posterior.sum(0))
            similarity -= jnp.minimum(5 * (1 - balance), 1) * penalty
            logits = similarity / TEMPERATURE + STUDENT_WEIGHT * target.student_logits
            strength = balance_strength * relu((balance - 0.4) / 0.6) ** 4
            posterior = balance_class_sizes(logits, strength)
            anchors = CLAMPING_WEIGHT * posterior + label_anchors
            arguments = anchors, anchors.sum(1, keepdims=True), PROPAGATION_ITERATIONS
            return neighbors.propagate_labels(graph, posterior, *arguments), None

        return jax.lax.scan(update_posterior, posterior, progress)[0]

    initial = softmax(target.student_logits)
    posterior = jax.lax.fori_loop(0, GRAPH_COUNT, refine_on_new_graph, initial)
    balance = estimate_class_balance(posterior, x, source.means)
    # If a class has fewer than k samples, most of their neighbors belong to other classes.
    class_size = len(x) / (1 + balance * (len(source.means) - 1))
    weight = compute_target_weight(balance) * jnp.minimum(class_size / k, 1)
    return softmax(weight * jnp.log(posterior + 1e-6) + (1 - weight) * target.student_logits)


def estimate_class_balance(posterior: Array, x: Array, source_means: Array) -> Array:
    """Returns the effective class count, scaled to 0 for one class and 1 for C of equal size.

    Classes that are less than half as far apart as in the source are parts of one cluster, and
    count partly as one. This is Leinster and Cobbold's similarity-sensitive diversity.
    """
    marginal, weights = posterior.mean(0), posterior**2
    means = weights.T @ x / (weights.sum(0)[:, None] + EPSILON)
    source_distances = linalg.compute_squared_distances(source_means) + EPSILON
    overlap = relu(1 - 4 * linalg.compute_squared_distances(means) / source_distances)
    cluster_mass = jnp.maximum(overlap, jnp.eye(len(marginal))) @ marginal
    effective_count = jnp.exp(-marginal @ jnp.log(cluster_mass + EPSILON))
    return jnp.clip((effective_count - 1) / max(len(marginal) - 1, 1), 0, 1)


def compute_target_weight(balance: Array) -> Array:
    """Weighs the target's structure. With few classes, it is hard to tell from a domain shift."""
    return jnp.minimum(balance / 0.9, 1)


def estimate_shift_fraction(source: Source, target_mean: Array) -> Array:
    """Returns the fraction of the gap between the domains' means that is domain shift.

    Label shift moves the mean only within the span of the class means, and domain shift moves it
    in any direction. So the gap outside that span predicts the domain shift inside it. The
    prediction is doubled, since samples vary most along those axes.
    """
    whitening = linalg.compute_whitening_matrix(source.scatter)
    span = jnp.linalg.qr((source.means[1:] @ whitening).T)[0]
    gap = target_mean @ whitening
    inside = jnp.sum((gap @ span) ** 2)
    outside_per_axis = (gap @ gap - inside) / max(span.shape[0] - span.shape[1], 1)
    return jnp.clip(2 * outside_per_axis * span.shape[1] / (inside + EPSILON), 0, 1)


def compute_overlap_penalty(prototypes: Array, source_means: Array, sizes: Array) -> Array:
    """Returns how much closer each class is to a larger one in the target than in the source.

    This reveals a class that the target lacks, whose prototype settles on part of another class.
    """
    excess = relu(prototypes @ prototypes.T - relu(source_means @ source_means.T) - 0.15)
    return 1.5 * jnp.max(excess * (sizes > sizes[:, None]), 1)


def balance_class_sizes(logits: Array, strength: Array) -> Array:
    """Returns softmax(logits) after unbalanced Sinkhorn scaling towards equal class sizes."""
    class_size, exponent = len(logits) / logits.shape[1], strength / (1 + strength)
    return apply_sinkhorn_scaling(logits, class_size, lambda scales: scales**exponent)

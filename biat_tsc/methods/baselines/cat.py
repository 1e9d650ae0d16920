"""rDANN+CAT: cluster alignment with a teacher, on robust DANN."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.nn import one_hot, relu, softmax

from biat_tsc.methods.base import Logs, Model, State
from biat_tsc.methods.baselines.dann import DANN
from biat_tsc.methods.batch import Batch
from biat_tsc.methods.losses import cross_entropy
from biat_tsc.models.network import Variables
from biat_tsc.ops.linalg import compute_squared_distances


def compute_clustering_loss(logits: Array, membership: Array, margin: float) -> Array:
    """Returns a contrastive loss: attraction within a class, and repulsion up to `margin`.

    Args:
        logits: Shape (N, C).
        membership: One-hot labels, shape (N, C). A row of zeros excludes its sample.
        margin: On the mean squared difference of two samples' logits.
    """
    distances = compute_squared_distances(logits) / logits.shape[-1]
    same_class, has_label = membership @ membership.T, membership.sum(-1)
    attraction = same_class * distances
    repulsion = (jnp.outer(has_label, has_label) - same_class) * relu(margin - distances)
    return jnp.mean(attraction + repulsion)


def compute_alignment_loss(
    source: Array, source_membership: Array, target: Array, target_membership: Array
) -> Array:
    """Returns the mean squared difference of the domains' centroids, over their common classes."""

    def compute_centroids(logits: Array, membership: Array) -> Array:
        return membership.T @ logits / jnp.maximum(membership.sum(0), 1)[:, None]

    source_centroids = compute_centroids(source, source_membership)
    squared_errors = (source_centroids - compute_centroids(target, target_membership)) ** 2
    is_common = source_membership.any(0) & target_membership.any(0)
    return jnp.sum(is_common * squared_errors.mean(-1)) / jnp.maximum(is_common.sum(), 1)


@dataclass(frozen=True, kw_only=True)
class CAT(DANN):
    """Cluster alignment with a teacher (Deng et al., ICCV 2019), on robust DANN.

    The teacher is a temporal ensemble: `state.memory` holds a moving average of each target
    sample's probabilities, shape (target size, C).

    Attributes:
        cluster_weight: The weight of the clustering and alignment losses, after their ramp-up.
        margin: See `compute_clustering_loss`.
        threshold: The teacher's confidence above which a target sample enters the domain loss.
        decay: The decay rate of the moving average.
    """

    cluster_weight: float = 0.1
    margin: float = 3.0
    threshold: float = 0.9
    decay: float = 0.6

    traced_fields: ClassVar = (*DANN.traced_fields, "cluster_weight", "margin", "threshold")

    def init(self, key: Array, batch: Batch, backbone: Variables | None, targets: int) -> State:
        state = super().init(key, batch, backbone, targets)
        return state._replace(memory=jnp.zeros((targets, self.network.classes)))

    def stages(self, state: State, batch: Batch, key: Array) -> tuple[State, Logs]:
        ensemble = state.memory[batch.target_rows]
        teacher = ensemble / jnp.maximum(ensemble.sum(-1, keepdims=True), 1e-12)
        loss = functools.partial(self.compute_loss, batch=batch, teacher=teacher)
        state, logs = self.descend(state, self.parts, loss, key)
        # A scatter-add, unlike a scatter-set, is well defined for duplicate indices.
        counts = jnp.zeros(len(state.memory)).at[batch.target_rows].add(1)[batch.target_rows]
        assert state.target_logits is not None
        change = (1 - self.decay) * (softmax(state.target_logits) - ensemble) / counts[:, None]
        return state._replace(memory=state.memory.at[batch.target_rows].add(change)), logs

    def compute_loss(self, model: Model, batch: Batch, teacher: Array) -> Logs:
        """`teacher` holds probabilities of shape (N, C), or zeros before a sample's first pass."""
        labeled, target = model.both_domains(batch)
        source = batch.source_of(labeled)
        source_losses, target_losses = self.compute_discriminator_losses(model, source, target)
        is_confident = teacher.max(-1) > self.threshold
        domain = source_losses.mean()
        domain += jnp.sum(is_confident * target_losses) / jnp.maximum(is_confident.sum(), 1)

        class_count = self.network.classes
        source_membership = one_hot(batch.source_labels, class_count)
        target_membership = one_hot(teacher.argmax(-1), class_count) * teacher.any(-1)[:, None]
        sources, targets = (source.logits, source_membership), (target.logits, target_membership)
        clustering = compute_clustering_loss(*sources, self.margin)
        clustering += compute_clustering_loss(*targets, self.margin)
        alignment = compute_alignment_loss(*sources, *targets)
        ramp = self.cluster_weight * jnp.tanh(model.step / self.ramp_steps)
        return {
            "cross_entropy": cross_entropy(labeled.logits, batch.labels).mean(),
            "domain": self.weight * is_confident.any() * domain / 2,
            "clustering": ramp * clustering,
            "alignment": ramp * alignment,
        }

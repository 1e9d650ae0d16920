"""Transductive zero-shot classification: class names, refined on the target's own structure.

1. The vision-language model (VLM) scores a random subset of the images against the class names.
2. Class prototypes under both encoders, and label propagation, alternately refine those labels
   and extend them to the other images.

docs/methods.md gives the equations.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import softmax

from biat_tsc.labelers.base import Diagnostics, Labeler, LabelerInputs, PseudoLabels, VLMSubset
from biat_tsc.labelers.committee import MAX_SAMPLES, prototypes
from biat_tsc.labelers.committee.refinement import ITERATIONS, VLM_CLAMPING_WEIGHT
from biat_tsc.labelers.committee.score_fusion import estimate_class_prior
from biat_tsc.ops import linalg
from biat_tsc.ops.linalg import EPSILON, l2_normalize
from biat_tsc.ops.neighbors import extend_to_all_samples
from biat_tsc.ops.statistics import compute_principal_axes
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.parallel import run_with_one_lapack_thread

TEXT_TEMPERATURE = 0.01  # Close to that of SigLIP's training.
PROTOTYPE_TEMPERATURE = 0.07
BACKBONE_WEIGHT = 0.5  # Of its prototype similarities, where the VLM's and the names' have 1.
MIN_CLASS_SIZE = 4  # Classes this small form no clusters, and the names then count double.
CLAMPING_WEIGHT = 0.15  # In label propagation, of an image that the VLM has not embedded.


@dataclass(frozen=True, kw_only=True)
class ZeroShot(Labeler):
    """The labeler of `adapt --classes` without a source.

    Attributes:
        centering: The fraction of each name's mean score that is removed as that name's bias. The
            rest is taken to show how common its class is.
        balance_threshold: The normalized perplexity of the class marginal above which small
            classes are scaled up.
    """

    centering: float = 0.5
    balance_threshold: float = 0.6

    def select_vlm_subset(self, inputs: LabelerInputs, budget: int) -> VLMSubset:
        count, empty = min(budget, MAX_SAMPLES, len(inputs.target)), np.zeros(0, int)
        return VLMSubset(empty, empty, np.arange(count))  # Any prefix is a random sample.

    def infer_labels(self, inputs: LabelerInputs) -> PseudoLabels:
        if inputs.vlm is None:
            raise UserError(
                "zero_shot reads the class names, so it needs model.large_teacher=true."
            )
        arguments = self, inputs.target, inputs.vlm.target, inputs.vlm.text
        return jax.device_get(run_with_one_lapack_thread(_infer_labels, *arguments))


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _infer_labels(labeler: ZeroShot, target: Array, vlm_target: Array, text: Array) -> PseudoLabels:
    """The VLM's rows are the first of `target`."""
    class_count, subset = len(text), slice(len(vlm_target))
    x, v = (_project(rows, class_count) for rows in (target[:MAX_SAMPLES], vlm_target))
    in_subset, ones = jnp.arange(len(x)) < len(v), jnp.ones(len(x))
    uniform = jnp.full(class_count, 1 / class_count)

    # 1. The names alone.
    raw_scores = l2_normalize(vlm_target) @ l2_normalize(text).T
    scores = raw_scores - labeler.centering * raw_scores.mean(0)
    scores -= scores.mean(1, keepdims=True)
    by_names = softmax(scores / TEXT_TEMPERATURE)
    name_weight = 1 + MIN_CLASS_SIZE * class_count / len(v)

    # 2. The target's structure.
    def refine_posterior(iteration: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        posterior, weights = state[0], 1.0 * (in_subset | (iteration > 0))
        similarity, whitened = _compare_with_prototypes(x, posterior, weights)
        vlm_similarity, _ = _compare_with_prototypes(v, posterior[subset], weights[subset])
        rescaled = scores * vlm_similarity.std(1).mean() / (scores.std(1).mean() + EPSILON)
        combined = BACKBONE_WEIGHT * similarity[subset] + vlm_similarity + name_weight * rescaled
        logits = similarity.at[subset].set(combined) / PROTOTYPE_TEMPERATURE
        logits += jnp.log(estimate_class_prior(posterior, uniform))
        posterior = prototypes.balance_class_marginals(logits, ones, labeler.balance_threshold)
        graph = prototypes.build_target_graph(whitened)
        clamping_weights = jnp.where(in_subset, name_weight * VLM_CLAMPING_WEIGHT, CLAMPING_WEIGHT)
        posterior = prototypes.smooth_over_graph(posterior, graph, clamping_weights)
        return posterior, softmax(similarity / PROTOTYPE_TEMPERATURE)

    initial = jnp.tile(by_names.mean(0), (len(x), 1)).at[subset].set(by_names)
    posterior, by_backbone = jax.lax.fori_loop(0, ITERATIONS, refine_posterior, (initial, initial))

    # 3. A label is as likely as the two independent classifiers find it, on average.
    labels, rows = posterior.argmax(1), jnp.arange(len(x))
    is_named = raw_scores.argmax(1) == labels[subset]
    name_support = by_names[rows[subset], labels[subset]]
    sizes = jnp.bincount(labels[subset], length=class_count)
    class_support = jnp.bincount(labels[subset], name_support, length=class_count) / (
        sizes + EPSILON
    )
    correctness = (
        by_backbone[rows, labels] + class_support[labels].at[subset].set(name_support)
    ) / 2
    posterior, correctness = extend_to_all_samples([posterior, correctness], target, rows)
    diagnostics = Diagnostics(teacher_agreement={"names": is_named.mean()})
    return PseudoLabels(posterior, None, correctness, None, diagnostics)


def _project(embeddings: Array, class_count: int) -> Array:
    x = l2_normalize(embeddings)
    x -= x.mean(0)
    return l2_normalize(x @ compute_principal_axes(x, max(prototypes.PCA_DIM, 2 * class_count)))


def _compare_with_prototypes(x: Array, posterior: Array, weights: Array) -> tuple[Array, Array]:
    """Returns the (N, C) leave-one-out similarities, and `x` as whitened unit vectors."""
    memberships = weights[:, None] * posterior**2
    memberships /= memberships.sum(0) + 1  # The 1 shrinks a nearly empty class to the origin.
    means = memberships.T @ x
    residuals = weights[:, None] * (x - posterior @ means)
    whitening = linalg.compute_whitening_matrix(residuals.T @ residuals, shrinkage=2)
    z = x @ whitening
    similarity = linalg.compute_leave_one_out_similarity(z, means @ whitening, memberships)
    return similarity, l2_normalize(z)

"""The committee: transductive pseudo-labeling by several dissimilar teachers.

The teachers are a ridge probe on the backbone's embeddings and, on a subset of the images
(`subset_selection`), a ridge probe and a zero-shot classifier on a vision-language model's (VLM's).

1. `probes` fits the teachers on the source and scores the target.
2. `error_estimation` measures their leave-one-out errors on the source.
3. `score_fusion` combines their scores into a first posterior, by EM over the domain shift and the
   label shift.
4. `refinement` alternates four times between class `prototypes` on the target, label propagation
   over a kNN graph, and `ood_detection`.
5. It then estimates each label's correctness from the teachers' disagreement and shared errors.
6. `resemblance` keeps samples that are unlike their class from being accepted.
7. Without independent evidence, `caution` reverts most of the adaptation.

docs/methods.md gives the equations.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import one_hot

from biat_tsc.labelers import base
from biat_tsc.labelers.base import LabeledFeatures, Labeler, LabelerInputs, PseudoLabels, VLMSubset
from biat_tsc.labelers.committee import caution, resemblance
from biat_tsc.labelers.committee.ood_detection import compute_inlier_weights
from biat_tsc.labelers.committee.probes import FeatureView, fit_ridge_probe
from biat_tsc.labelers.committee.refinement import Hyperparameters, Problem, Refinement, VLMView
from biat_tsc.labelers.committee.score_fusion import estimate_class_prior
from biat_tsc.labelers.committee.subset_selection import select_target_subset
from biat_tsc.ops.assignment import interleave_by_class, select_covering_sample
from biat_tsc.ops.linalg import EPSILON, l2_normalize
from biat_tsc.ops.neighbors import extend_to_all_samples
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.parallel import limit_blas_threads, run_with_one_lapack_thread

MAX_SAMPLES = 8192  # Of each domain. The other target samples are labeled by kernel regression.
VLM_SOURCE_DIVISOR = 5  # A fifth of the VLM's budget goes to the source.
PRIOR_PSEUDO_COUNT = 5  # Added to each class's size for the source's class prior.
MIN_REPORTED_WEIGHT = 0.1  # A teacher with less is left out of the diagnostics.


@dataclass(frozen=True, kw_only=True)
class Committee(Labeler):
    """The default labeler of `adapt`.

    Attributes:
        temperature: Of the softmax over the similarities to the class prototypes.
        small_say: The weight of the backbone's prototype similarities, where the VLM's have 1. In
            score fusion the backbone's probe has its square, as the class names have their skill's.
        own_vote: A sample's clamping weight in label propagation. Its nearest neighbor has 1.
        evenness: The normalized perplexity of the target's class marginal above which small
            classes are scaled up.
        boundary: The inlier score below which a sample may be out of distribution.
    """

    temperature: float = 0.07
    small_say: float = 0.5
    own_vote: float = 0.15
    evenness: float = 0.8
    boundary: float = 0.68

    def select_vlm_subset(self, inputs: LabelerInputs, budget: int) -> VLMSubset:
        arguments = *self._get_arguments(inputs), budget
        return jax.device_get(run_with_one_lapack_thread(_select_vlm_subset, *arguments))

    def infer_labels(self, inputs: LabelerInputs) -> PseudoLabels:
        arguments = *self._get_arguments(inputs), inputs.vlm
        labels, weights = jax.device_get(run_with_one_lapack_thread(_infer_labels, *arguments))
        agreement = {
            name: value
            for name, value in labels.diagnostics.teacher_agreement.items()
            if name == "source" or weights[name] >= MIN_REPORTED_WEIGHT
        }
        skill = weights["names"] ** 0.5 if "names" in weights else None
        diagnostics = labels.diagnostics._replace(teacher_agreement=agreement, name_skill=skill)
        labels = labels._replace(diagnostics=diagnostics)
        with limit_blas_threads():
            minimum = resemblance.estimate_ood_probability(
                inputs, labels, float(weights.get("large", 0))
            )
        own = labels.ood_probability
        return labels._replace(ood_probability=np.maximum(own, minimum.astype(own.dtype)))

    def limit_adaptation(self, inputs: LabelerInputs, labels: PseudoLabels) -> np.ndarray:
        arguments = *self._get_arguments(inputs)[1:], labels.probabilities
        return np.asarray(run_with_one_lapack_thread(_limit_adaptation, *arguments))

    def _get_arguments(self, inputs: LabelerInputs) -> tuple[object, ...]:
        if inputs.source is None:
            raise UserError("The committee needs labeled source samples, but there are none.")
        values = self.temperature, self.small_say, self.own_vote, self.evenness, self.boundary
        hyperparameters = Hyperparameters(*values)
        return hyperparameters, len(inputs.classes), inputs.source, inputs.shots, inputs.target


@functools.partial(jax.jit, static_argnums=(0, 1))
@jax.default_matmul_precision("highest")  # Near neighbors differ in the third digit.
def _infer_labels(
    hyperparameters: Hyperparameters,
    class_count: int,
    source: LabeledFeatures,
    shots: LabeledFeatures,
    target: Array,
    vlm: base.VLMFeatures | None,
) -> tuple[PseudoLabels, dict[str, Array | float]]:
    """Returns the pseudo-labels, and each teacher's weight."""
    # Rounding may differ from `_select_vlm_subset`'s, so its rows are required explicitly.
    sample = select_sample(class_count, source, shots, target, vlm.subset.target if vlm else None)
    problem, count = build_problem(class_count, source, shots, target[sample]), len(sample)
    vlm_view = build_vlm_view(vlm, problem, sample) if vlm else None
    refinement = Refinement(problem, vlm_view, hyperparameters)
    *arrays, agreement = refinement.run()

    # The rows after `count` are the shots.
    values = [x[:count] for x in arrays]
    inlier_weights = compute_inlier_weights(values[1])
    target_prior = estimate_class_prior(values[0], problem.source_prior, inlier_weights)
    class_sizes = jnp.bincount(source.labels, length=class_count) + EPSILON
    log_prior_ratio = jnp.log(class_sizes / class_sizes.sum() / target_prior)

    target = l2_normalize(target)
    source_only_labels = fit_ridge_probe(problem.view)(target).argmax(1)
    diagnostics = base.Diagnostics(source_only_labels, refinement.source_errors.accuracy, agreement)
    posterior, ood_probability, correctness = extend_to_all_samples(values, target, sample)
    labels = PseudoLabels(posterior, ood_probability, correctness, log_prior_ratio, diagnostics)
    return labels, {name: teacher.weight for name, teacher in refinement.teachers.items()}


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _limit_adaptation(
    class_count: int,
    source: LabeledFeatures,
    shots: LabeledFeatures,
    target: Array,
    probabilities: Array,
) -> Array:
    problem = build_problem(class_count, source, shots, target[:0])
    scores = fit_ridge_probe(problem.view)(l2_normalize(target))
    return caution.limit_adaptation(probabilities, scores, problem.source_prior)


@functools.partial(jax.jit, static_argnums=(0, 1, 5))
@jax.default_matmul_precision("highest")
def _select_vlm_subset(
    hyperparameters: Hyperparameters,
    class_count: int,
    source: LabeledFeatures,
    shots: LabeledFeatures,
    target: Array,
    budget: int,
) -> VLMSubset:
    """Divides `budget` among the three sets. The source gets what the others cannot use."""
    sample = select_sample(class_count, source, shots, target)
    available = len(sample)
    shot_indices = interleave_by_class(shots.labels)
    shot_indices = shot_indices[: min(budget // VLM_SOURCE_DIVISOR, MAX_SAMPLES)]
    source_count = max(budget // VLM_SOURCE_DIVISOR, budget - len(shot_indices) - available)
    source_count = max(min(source_count, MAX_SAMPLES), class_count)  # It must see every class.
    source_indices = interleave_by_class(source.labels, source.source_ids)[:source_count]
    remaining = budget - len(source_indices) - len(shot_indices)
    target_count = min(max(remaining, budget // 2, 1), available)
    if target_count == available:
        return VLMSubset(source_indices, shot_indices, sample)
    view = build_problem(class_count, source, shots, target[sample]).view
    view = view._replace(target=view.target[:available])
    options = hyperparameters.temperature, hyperparameters.clamping_weight
    target_indices = select_target_subset(view, target_count, *options)
    return VLMSubset(source_indices, shot_indices, sample[target_indices])


def select_sample(
    class_count: int,
    source: LabeledFeatures,
    shots: LabeledFeatures,
    target: Array,
    required: Array | None = None,
) -> Array:
    """Returns the ascending indices of up to `MAX_SAMPLES` target rows, including `required`."""
    if len(target) <= MAX_SAMPLES:
        return jnp.arange(len(target))
    probe = fit_ridge_probe(build_problem(class_count, source, shots, target[:0]).view)
    return select_covering_sample(probe(l2_normalize(target)), MAX_SAMPLES, required)


def build_problem(
    class_count: int, source: LabeledFeatures, shots: LabeledFeatures, target: Array
) -> Problem:
    """Samples the source, normalizes the embeddings, and appends the shots to `target`."""
    x = source.embeddings
    indices = interleave_by_class(source.labels, source.source_ids)[:MAX_SAMPLES]
    # A duplicate follows its original, and would hide that sample's leave-one-out error.
    is_duplicate = jnp.pad((x[1:] == x[:-1]).all(1) & (jnp.diff(source.labels) == 0), (1, 0))
    labels = one_hot(source.labels[indices], class_count) * ~is_duplicate[indices, None]
    # If most classes are tiny, a large one would determine the metric and the prior.
    sizes = jnp.bincount(source.labels, length=class_count)
    max_size = jnp.maximum(jnp.quantile(sizes, 0.5, method="lower"), 1) ** 2
    labels, sizes = labels * (labels.cumsum(0) <= max_size), jnp.minimum(sizes, max_size)

    samples = l2_normalize(jnp.concatenate([target, shots.embeddings]))
    shot_labels = jnp.pad(one_hot(shots.labels, class_count), ((len(target), 0), (0, 0)))
    return Problem(
        FeatureView(l2_normalize(x[indices]), labels, samples),
        # Without shots it is a constant, which XLA would take seconds to fold for many classes.
        jax.lax.optimization_barrier(shot_labels),
        (sizes + PRIOR_PSEUDO_COUNT) / jnp.sum(sizes + PRIOR_PSEUDO_COUNT),
    )


def build_vlm_view(vlm: base.VLMFeatures, problem: Problem, sample: Array) -> VLMView:
    """Relates the VLM's embeddings to the rows of `problem`, which holds the target's `sample`."""
    # Both sample the source in the same order, so the VLM's samples are a prefix of the problem's.
    labels = problem.view.labels[: len(vlm.source)]
    target = jnp.concatenate([vlm.target, vlm.shots])
    view = FeatureView(l2_normalize(vlm.source), labels, l2_normalize(target))
    target_indices = jnp.searchsorted(sample, vlm.subset.target)
    indices = jnp.concatenate([target_indices, len(sample) + vlm.subset.shots])
    return VLMView(view, indices, l2_normalize(vlm.text))

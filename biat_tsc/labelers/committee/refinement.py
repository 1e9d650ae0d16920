"""Refines the fused posterior on the target's structure, and estimates each label's correctness."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import softmax

from biat_tsc.labelers.committee import ood_detection, prototypes, score_fusion
from biat_tsc.labelers.committee.error_estimation import estimate_source_errors
from biat_tsc.labelers.committee.probes import FeatureView, fit_ridge_probe, score_zero_shot
from biat_tsc.labelers.committee.prototypes import PrototypeFit
from biat_tsc.labelers.committee.score_fusion import TeacherScores, clamp_labels, fit_score_model
from biat_tsc.ops.linalg import EPSILON

ITERATIONS = 4
# Clamping weights in label propagation. A sample's nearest neighbor has weight 1.
VLM_CLAMPING_WEIGHT, SHOT_CLAMPING_WEIGHT = 3.0, 100.0
SHOT_WEIGHT = 3.0  # In a prototype. An unlabeled sample has weight 1.
PROBE_CENTERING = 0.75  # Without a VLM: the fraction of the probe's mean score that is shift.
DISAGREEMENT_ERROR_RATE = 1 / 3  # Of a label that no teacher supports on its own.


class Hyperparameters(NamedTuple):
    """The fields of `Committee`, which describes them under their config names."""

    temperature: float
    backbone_weight: float  # `small_say`.
    clamping_weight: float  # `own_vote`.
    balance_threshold: float  # `evenness`.
    ood_threshold: float  # `boundary`.


class Problem(NamedTuple):
    """The backbone's inputs. The N target rows are the unlabeled samples, then the shots."""

    view: FeatureView
    shot_labels: Array  # (N, C). One-hot for a shot, and zero otherwise.
    source_prior: Array  # (C,).


class VLMView(NamedTuple):
    """The VLM's embeddings of a prefix of the problem's source and a subset of its target."""

    view: FeatureView
    target_indices: Array  # That subset's rows in the problem.
    text_embeddings: Array  # (C, D).


class Iterate(NamedTuple):
    posterior: Array  # (N, C).
    ood_probability: Array  # (N,).
    prototype_posterior: Array  # (N, C). From the backbone's prototypes alone.


class Result(NamedTuple):
    posterior: Array  # (N, C).
    ood_probability: Array  # (N,).
    correctness: Array  # (N,). The probability that the label is correct, if any class applies.
    teacher_agreement: dict[str, Array]


class Refinement:
    """The quantities that all iterations share. An instance lasts for one trace.

    Attributes:
        subset: The target rows that every teacher scores: the VLM's, or all if there is no VLM.
        teachers: Their scores of `subset`. "source" is the backbone's probe, "large" the VLM's
            probe and "names" the zero-shot classifier. Checkpoints store these keys.
        source_errors: The probes' leave-one-out errors.
        vlm_weight: From 0 to 1. It scales all that the VLM's embeddings of the source contribute.
        probe_scores: The backbone's probe's scores of all rows.
        fused_posterior: The posterior of `subset` from `fuse_scores`.
        score_models: Each teacher's score model under that posterior.
    """

    def __init__(self, problem: Problem, vlm: VLMView | None, hyperparameters: Hyperparameters):
        self.problem, self.vlm, self.hyperparameters = problem, vlm, hyperparameters
        self.count = len(problem.shot_labels)
        self.subset = vlm.target_indices if vlm else jnp.arange(self.count)
        views = [problem.view, vlm.view] if vlm else [problem.view]
        self.projections = [prototypes.project_view(view) for view in views]
        probes = [fit_ridge_probe(view) for view in views]
        source_prior = problem.source_prior
        self.source_errors = estimate_source_errors(probes, problem.view.labels, source_prior)

        self.vlm_weight = self.source_errors.vlm_weight if vlm else 0.0

        self.probe_scores = probes[0](problem.view.target)
        weight = hyperparameters.backbone_weight**2
        self.teachers = {"source": TeacherScores(self.probe_scores[self.subset], weight)}
        if vlm:
            self.teachers["large"] = TeacherScores(probes[1](vlm.view.target), self.vlm_weight)
            self.teachers["names"] = TeacherScores(*score_zero_shot(vlm.view, vlm.text_embeddings))
        teachers, shots = [*self.teachers.values()], problem.shot_labels[self.subset]
        self.fused_posterior, penalty = score_fusion.fuse_scores(teachers, source_prior, shots)
        self.score_models = {
            name: fit_score_model(teacher.scores, self.fused_posterior, penalty)
            for name, teacher in self.teachers.items()
        }

    def run(self) -> Result:
        """Starts from the fused posterior, with its mean for the rows outside `subset`."""
        posterior = jnp.tile(self.fused_posterior.mean(0), (self.count, 1))
        posterior = posterior.at[self.subset].set(self.fused_posterior)
        clamped = clamp_labels(posterior, self.problem.shot_labels)
        initial = Iterate(clamped, jnp.zeros(self.count), posterior)
        final = jax.lax.fori_loop(0, ITERATIONS, self._run_step, initial)
        correctness, agreement = self._estimate_correctness(final)
        # Without the VLM's strong clamping, propagation over-smooths. Squaring restores contrast.
        posterior = softmax((2 - self.vlm_weight) * jnp.log(final.posterior + EPSILON))
        return Result(posterior, final.ood_probability, correctness, agreement)

    def _run_step(self, iteration: Array, previous: Iterate) -> Iterate:
        """Fits prototypes to the posterior, then updates the posterior and the OOD probability."""
        hyperparameters, shot_labels = self.hyperparameters, self.problem.shot_labels
        is_shot = shot_labels.any(1)
        in_subset = jnp.zeros(self.count, bool).at[self.subset].set(True)

        # 1. Prototypes. OOD samples must not move them, and at first only `subset` has labels.
        inlier_weights = ood_detection.compute_inlier_weights(previous.ood_probability)
        weights = inlier_weights * jnp.where(is_shot, SHOT_WEIGHT, in_subset | (iteration > 0))
        fits = [prototypes.fit_prototypes(self.projections[0], previous.posterior, weights)]
        clamping_weights = jnp.full(self.count, hyperparameters.clamping_weight)
        prior = self.problem.source_prior
        if self.vlm:
            posterior, vlm_weights = previous.posterior[self.subset], weights[self.subset]
            fits.append(prototypes.fit_prototypes(self.projections[1], posterior, vlm_weights))
            similarity = self._combine_with_vlm(fits[0].similarity, fits[1].similarity)
            increase = self.vlm_weight * (VLM_CLAMPING_WEIGHT - hyperparameters.clamping_weight)
            clamping_weights = clamping_weights.at[self.subset].add(increase)
            prior = score_fusion.estimate_class_prior(previous.posterior, prior, weights)
        else:
            similarity = self._combine_with_probe(fits[0].similarity)

        # 2. Posterior. Classes that overlap in the source form no clusters, so the temperature
        # rises and the prior has more influence. The exponent is empirical.
        temperature = hyperparameters.temperature / self.source_errors.accuracy**3
        log_prior = jnp.log(prior)
        logits, balance = similarity / temperature + log_prior, hyperparameters.balance_threshold
        posterior = prototypes.balance_class_marginals(logits, inlier_weights, balance)

        # 3. Label propagation.
        graph = prototypes.build_target_graph(fits[0].whitened)
        clamping_weights = jnp.where(is_shot, SHOT_CLAMPING_WEIGHT, clamping_weights)
        posterior = clamp_labels(posterior, shot_labels)
        posterior = prototypes.smooth_over_graph(posterior, graph, clamping_weights)
        posterior = clamp_labels(posterior, shot_labels)

        # 4. OOD detection, on inlier scores that are smoothed over the same graph.
        scores = self._compute_inlier_scores(fits, posterior)[:, None]
        clamping_weights = jnp.full(self.count, hyperparameters.clamping_weight)
        scores = prototypes.smooth_over_graph(scores, graph, clamping_weights)[:, 0]
        # Where classes overlap, inliers also fit their labels worse, so the threshold falls.
        threshold = hyperparameters.ood_threshold * self.source_errors.accuracy
        ood_probability = ood_detection.estimate_ood_probability(scores, threshold) * ~is_shot
        prototype_posterior = softmax(fits[0].similarity / temperature + log_prior)
        return Iterate(posterior, ood_probability, prototype_posterior)

    def _combine_with_vlm(self, similarity: Array, vlm_similarity: Array) -> Array:
        """On `subset`, adds the VLM's prototype similarity and the rescaled zero-shot scores."""
        zero_shot, weight = self.score_models["names"].scores, self.teachers["names"].weight
        zero_shot *= weight * _compute_scale(vlm_similarity) / (_compute_scale(zero_shot) + EPSILON)
        backbone_weight = 1 - self.vlm_weight * (1 - self.hyperparameters.backbone_weight)
        similarity = similarity.at[self.subset].multiply(backbone_weight)
        return similarity.at[self.subset].add(self.vlm_weight * vlm_similarity + zero_shot)

    def _combine_with_probe(self, similarity: Array) -> Array:
        """Averages in the rescaled probe, so that no prototype absorbs a similar class."""
        scores = self.score_models["source"].scores
        scores -= PROBE_CENTERING * scores.mean(0)
        rescaled = scores * _compute_scale(similarity) / (_compute_scale(scores) + EPSILON)
        return (similarity + rescaled) / 2

    def _compute_inlier_scores(self, fits: list[PrototypeFit], posterior: Array) -> Array:
        """Returns the backbone's scores, corrected towards the VLM's near the rows of `subset`."""
        compute_scores = ood_detection.compute_inlier_scores
        teachers = [TeacherScores(self.probe_scores, 1.0)]
        scores = compute_scores(self.projections[0], fits[0], teachers, posterior)
        if not self.vlm:
            return scores
        teachers = [self.teachers["large"], self.teachers["names"]]
        vlm_scores = compute_scores(self.projections[1], fits[1], teachers, posterior[self.subset])
        residuals = self.vlm_weight * (vlm_scores - scores[self.subset])
        embeddings = self.problem.view.target
        return scores + ood_detection.interpolate_values(self.subset, residuals, embeddings)

    def _estimate_correctness(self, final: Iterate) -> tuple[Array, dict[str, Array]]:
        """Returns each label's probability of being correct, and each teacher's agreement."""
        subset, labels = self.subset, final.posterior.argmax(1)
        inlier_weights = ood_detection.compute_inlier_weights(final.ood_probability)
        source_prior = self.problem.source_prior
        prior = score_fusion.estimate_class_prior(final.posterior, source_prior, inlier_weights)
        log_prior = jnp.log(prior)
        posteriors = {name: softmax(x.logits + log_prior) for name, x in self.score_models.items()}

        # The support of a label is the mean probability that the teachers give it on their own.
        probe = fit_score_model(self.probe_scores, final.posterior, score_fusion.WEAK_PENALTY)
        support = (softmax(probe.logits + log_prior) + final.prototype_posterior) / 2
        if self.vlm:
            stacked = jnp.stack([support[subset], posteriors["large"], posteriors["names"]])
            weights = jnp.array([teacher.weight for teacher in self.teachers.values()])
            support = support.at[subset].set(jnp.average(stacked, 0, weights))
        disagreement = DISAGREEMENT_ERROR_RATE * (1 - support[jnp.arange(self.count), labels])
        # Both kinds of error fall largely on the same samples, so they add in quadrature.
        error = jnp.hypot(disagreement, self.source_errors.shared_error_rate[labels])

        agreement = {
            name: jnp.average(x.argmax(1) == labels[subset], weights=inlier_weights[subset])
            for name, x in posteriors.items()
        }
        return 1 - jnp.minimum(error, 1), agreement


def _compute_scale(scores: Array) -> Array:
    """Returns the mean, over samples, of the standard deviation over classes."""
    return scores.std(1).mean()

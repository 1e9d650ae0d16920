"""BiAT: bidirectional adversarial training for semi-supervised domain adaptation."""

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_softmax, logsumexp

from biat_tsc.methods import losses
from biat_tsc.methods.base import CLASSIFIER, Logs, Loss, Method, Model, State
from biat_tsc.methods.baselines.mme import compute_minimax_entropy
from biat_tsc.methods.batch import Batch, apply_jointly, deinterleave_rows, interleave_rows
from biat_tsc.methods.hyperparameters import is_nonzero
from biat_tsc.methods.losses import cross_entropy, entropy, sample_noise
from biat_tsc.methods.optimizer import Params
from biat_tsc.models.layers import Subnetwork, get_global_indices
from biat_tsc.models.network import Weights


class AdversarialExamples(NamedTuple):
    """Perturbed images, with their training labels and sample weights."""

    images: Array
    labels: Array
    weights: Array | float = 1.0


# The coefficient and the examples of each loss term, by the term's name.
Terms = dict[str, tuple[Array | float, AdversarialExamples]]


class CleanPass(NamedTuple):
    """All that a step needs of `batch.labeled`, from one forward and two backward passes."""

    loss: Array  # HNet's cross-entropy.
    gradients: dict[str, Params]  # Of `loss`, with respect to the parameters.
    weights: Weights  # With updated BatchNorm statistics.
    hnet_input_gradient: Array  # Of `loss`, with respect to the images.
    tnet_input_gradient: Array  # The same, of TNet's cross-entropy on the source.
    shot_features: Array


def compute_consensus(logits: Array) -> tuple[Array, Array]:
    """§4.3: returns pseudo-labels and their weights, from K probes' logits, shape (N, K, C)."""
    log_p = log_softmax(logits)
    log_row_weights = -entropy(logits)  # Higher for a confident probe.
    log_column_weights = entropy(log_p, axis=1)  # Higher for a class on which the probes agree.
    log_h = log_column_weights + logsumexp(log_row_weights[:, :, None] + log_p, axis=1)
    return log_h.argmax(-1), jnp.exp(-entropy(log_h))


@dataclass(frozen=True, kw_only=True)
class BiAT(Method):
    """Bidirectional adversarial training (Jiang et al., IJCAI 2020).

    It trains on three kinds of adversarial examples: AT's, from labeled images; AAT's (adaptive
    AT), from the source toward the target; and E-VAT's (entropy-penalized virtual AT), from
    unlabeled images. HNet is the feature extractor F with `head`; TNet is F with `target_head`.

    Attributes:
        at_weight: λ1 in Eq. 11.
        aat_weight: λ2.
        evat_weight: λ3.
        mme_weight: λ4, of the minimax entropy.
        warmup: The fraction of `num_steps` over which λ3 rises.
        longest_warmup: The limit of that in steps, since a run may stop early. 0 sets none.
        epsilon: ε, the root mean square of a perturbation.
        xi: ξ, the root mean square of a probe in E-VAT's power iteration.
        relative: Whether ε and ξ are fractions of each image's root mean square. On features
            they always are.
        noise_scale: The size of the first probe, which is noise, as a multiple of ξ.
        aat_reach: AAT's ε as a multiple of AT's. At 0, AAT only increases the source's weight.
        evat_epsilon_scale: E-VAT's ε as a multiple of AT's.
        unit_cotangents: Whether all images have equal weight in the backward passes that find
            the directions. See `losses.scale_cotangent`.
        joint_pass: Whether the examples of AT and AAT share BatchNorm's batch statistics.
        strong_weight: The weight of E-VAT's loss on strong views, which is not in the paper.
        power_steps: K, the number of power iterations.
        evat_on_shots: Whether E-VAT also perturbs the shots, as in Algorithm 1 but not in §5.3.
        share: The fraction of the adversarial examples that is used (Fig. 4).
    """

    at_weight: float = 1.0
    aat_weight: float = 2.0
    evat_weight: float = 1.0
    mme_weight: float = 0.1
    warmup: float = 0.2
    longest_warmup: int = 2000
    epsilon: float = 0.06
    xi: float = 0.02
    relative: bool = False
    noise_scale: float = 1.0
    aat_reach: float = 1.0
    evat_epsilon_scale: float = 1.0
    unit_cotangents: bool = False
    joint_pass: bool = False
    strong_weight: float = 0.0
    power_steps: int = 2
    evat_on_shots: bool = False
    share: float = 1.0

    traced_fields: ClassVar = (
        *Method.traced_fields,
        *("at_weight", "aat_weight", "evat_weight", "mme_weight", "strong_weight"),
        *("warmup", "longest_warmup", "epsilon", "xi", "noise_scale"),
        *("aat_reach", "evat_epsilon_scale"),
    )

    @property
    def needs_strong_target(self) -> bool:
        return is_nonzero(self.strong_weight)

    @property
    def is_relative(self) -> bool:
        return self.relative or not self.network.backbone.takes_images

    def extra_parts(self) -> dict[str, tuple[Subnetwork, int]]:
        return {"target_head": (self.network.head, self.network.width)}

    def stages(self, state: State, batch: Batch, key: Array) -> tuple[State, Logs]:
        """Algorithm 1: updates HNet, then TNet's head, then HNet by minimax entropy."""
        key, entropy_key = jax.random.split(key)
        # The barrier frees the activations of this pass before the next one begins.
        clean = jax.lax.optimization_barrier(self.run_clean_pass(state, batch, key))
        state = state._replace(weights=clean.weights)
        model = self.bind_model(state, key)

        hnet_losses: list[Loss] = [lambda _: {"cross_entropy": clean.loss}]  # Eq. 10 and 11
        for terms in self.group_terms(model, clean, batch) if self.share else ():
            hnet_losses.append(functools.partial(self.compute_adversarial_losses, terms))

        def compute_tnet_loss(tnet: Model) -> Logs:  # Eq. 12
            logits = tnet.apply("target_head", clean.shot_features)
            return {"tnet": cross_entropy(logits, batch.shot_labels).mean()}

        def compute_entropy_loss(hnet: Model) -> Logs:  # Eq. 9
            return {"minimax_entropy": self.mme_weight * compute_minimax_entropy(hnet, batch)}

        state, logs = self.descend(state, CLASSIFIER, hnet_losses, key, plus=clean.gradients)
        state, tnet_logs = self.descend(
            state, ["target_head"], compute_tnet_loss, key, log_prefix="tnet_"
        )
        if is_nonzero(self.mme_weight):
            state, entropy_logs = self.descend(
                state, CLASSIFIER, compute_entropy_loss, entropy_key, log_prefix="entropy_"
            )
            logs |= entropy_logs
        return state, logs | tnet_logs | model.notes

    def group_terms(self, model: Model, clean: CleanPass, batch: Batch) -> list[Terms]:
        """Returns the nonzero adversarial terms of Eq. 11, grouped by their pass through F."""
        labeled = Terms()
        if is_nonzero(self.at_weight):
            labeled["at"] = self.at_weight, self.generate_at_examples(clean, batch)
        if is_nonzero(self.aat_weight):
            labeled["aat"] = self.aat_weight, self.generate_aat_examples(clean, batch)
        passes = [labeled] if self.joint_pass else [{k: term} for k, term in labeled.items()]
        if is_nonzero(self.evat_weight) or self.needs_strong_target:
            evat = self.generate_evat_examples(model, batch)
            ramp = self.compute_warmup_factor(model.step)
            if is_nonzero(self.evat_weight):
                passes.append({"evat": (ramp * self.evat_weight, evat)})
            if self.needs_strong_target:
                views = self.get_evat_inputs(batch.get_strong_target(), batch.shots)
                passes.append({"strong": (ramp * self.strong_weight, evat._replace(images=views))})
        return [terms for terms in passes if terms]

    def compute_warmup_factor(self, step: Array) -> Array:
        """§5.1: the cosine warm-up of λ3, from 0 to 1."""
        limit = self.longest_warmup if is_nonzero(self.longest_warmup) else math.inf
        length = jnp.clip(self.warmup * self.num_steps, 1, limit)
        return (1 - jnp.cos(jnp.pi * jnp.minimum((step + 1) / length, 1))) / 2

    def run_clean_pass(self, state: State, batch: Batch, key: Array) -> CleanPass:
        """Eq. 8, with the input gradients of Eq. 3 and 6, which reuse its forward pass."""

        def classify(params: dict[str, Params], x: Array) -> Any:
            model = self.bind_model(state.replace_params(params), key)
            output = model(x)
            tnet_logits = model.apply("target_head", batch.source_of(output).features)
            return (output.logits, tnet_logits), (model.weights, batch.shots_of(output).features)

        (hnet_logits, tnet_logits), pullback, (weights, shot_features) = jax.vjp(
            classify, state.get_params(CLASSIFIER), batch.labeled, has_aux=True
        )
        differentiate = jax.value_and_grad(lambda logits, y: cross_entropy(logits, y).mean())
        loss, hnet_cotangent = differentiate(hnet_logits, batch.labels)
        _, tnet_cotangent = differentiate(tnet_logits, batch.source_labels)
        gradients, hnet_gradient = pullback((hnet_cotangent, jnp.zeros_like(tnet_cotangent)))
        if self.unit_cotangents:
            hnet_cotangent = losses.scale_cotangent(hnet_cotangent, True, self.axis_name)
            tnet_cotangent = losses.scale_cotangent(tnet_cotangent, True, self.axis_name)
            _, hnet_gradient = pullback((hnet_cotangent, jnp.zeros_like(tnet_cotangent)))
        _, tnet_gradient = pullback((jnp.zeros_like(hnet_cotangent), tnet_cotangent))
        return CleanPass(loss, gradients, weights, hnet_gradient, tnet_gradient, shot_features)

    def generate_at_examples(self, clean: CleanPass, batch: Batch) -> AdversarialExamples:
        """Eq. 3: gradient ascent on HNet's loss, from the labeled images."""
        images = self.perturb_inputs(batch.labeled, clean.hnet_input_gradient)
        return AdversarialExamples(images, batch.labels)

    def generate_aat_examples(self, clean: CleanPass, batch: Batch) -> AdversarialExamples:
        """Eq. 6: gradient descent on TNet's loss, from the source toward the target domain."""
        gradient, _ = deinterleave_rows(clean.tnet_input_gradient, batch.source, batch.shots)
        images = self.perturb_inputs(batch.source, -gradient, self.aat_reach)
        return AdversarialExamples(images, batch.source_labels)

    def generate_evat_examples(self, model: Model, batch: Batch) -> AdversarialExamples:
        """§4.3: target images, perturbed in the direction that most changes HNet's prediction."""
        x = self.get_evat_inputs(batch.target, batch.shots)
        classify = model.for_direction_search().probe
        clean, noise = classify(x), sample_noise(model.key, x, self.axis_name)
        probe_sizes = [self.noise_scale * self.xi] + [self.xi] * (self.power_steps - 1)
        per_image = self.unit_cotangents or not model.has_batch_norm
        direction, logits = losses.run_power_iteration(
            classify, x, clean, noise, probe_sizes, self.is_relative, per_image, self.axis_name
        )
        labels, weights = compute_consensus(logits)
        # Low agreement means that the probes determine the labels: ξ is too large.
        model.notes["evat_agreement"] = self.compute_batch_mean(labels == clean.argmax(-1))
        images = self.perturb_inputs(x, direction, self.evat_epsilon_scale)
        return AdversarialExamples(images, labels, weights)

    def get_evat_inputs(self, target: Array, shots: Array) -> Array:
        return interleave_rows(target, shots) if self.evat_on_shots else target

    def perturb_inputs(self, x: Array, direction: Array, scale: float = 1.0) -> Array:
        """Returns x + r, where r is parallel to `direction` and has the size `scale` · ε."""
        return x + losses.scale_perturbation(direction, x, scale * self.epsilon, self.is_relative)

    def compute_adversarial_losses(self, terms: Terms, model: Model) -> Logs:
        """Returns each term's weighted loss, from one pass over all their examples."""
        outputs = apply_jointly(model.probe, *(examples.images for _, examples in terms.values()))
        return {
            name: weight * self.compute_example_loss(logits, examples)
            for (name, (weight, examples)), logits in zip(terms.items(), outputs, strict=True)
        }

    def compute_example_loss(self, logits: Array, examples: AdversarialExamples) -> Array:
        """Eq. 1 and 7: the mean cross-entropy over the fraction `share` of the examples."""
        values = examples.weights * cross_entropy(logits, examples.labels)
        count = len(values) * (jax.lax.axis_size(self.axis_name) if self.axis_name else 1)
        used_count = math.ceil(self.share * count)
        is_used = get_global_indices(values, self.axis_name) < used_count
        return jnp.mean(values * is_used) * count / used_count

"""Neighborhood teacher-student competition: TSC without a threshold. See docs/methods.md."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from biat_tsc.labelers.ntsc import CompetitionResult, infer_labels
from biat_tsc.methods.base import Logs, Method, Model, State, Survey
from biat_tsc.methods.batch import Batch
from biat_tsc.methods.losses import cross_entropy, scale_perturbation
from biat_tsc.models.network import Variables


@dataclass(frozen=True, kw_only=True)
class NTSC(Method):
    """The student learns the labeled samples, and then also each competition's pseudo-labels.

    Attributes:
        competitions: How often the target is relabeled. With a frozen backbone it is once, since
            the embeddings never change.
        balance: The strength of the Sinkhorn scaling on a class-balanced target.
        sharpness: Multiplies the logits that learn pseudo-labels.
        epsilon: The relative ε of BiAT's adversarial training on the target's features.
    """

    competitions: int = 4
    balance: float = 14.0
    sharpness: float = 1.0
    epsilon: float = 0.1

    def init(self, key: Array, batch: Batch, backbone: Variables | None, targets: int) -> State:
        # The field names of `CompetitionResult` are checkpoint keys.
        # A confidence of 0 disables the pseudo-label terms until the first competition.
        memory = CompetitionResult(*(jnp.zeros(targets, dtype) for dtype in (int, float, bool)))
        return super().init(key, batch, backbone, targets)._replace(memory=memory)

    def stages(self, state: State, batch: Batch, key: Array) -> tuple[State, Logs]:
        labels, confidence, teacher_won = (x[batch.target_rows] for x in state.memory)

        def compute_pseudo_label_loss(logits: Array) -> Array:
            return jnp.mean(confidence * cross_entropy(self.sharpness * logits, labels))

        def compute_loss(student: Model) -> Logs:
            labeled, target = student.both_domains(batch)
            head, f = functools.partial(student.apply, "head", track=False), target.features
            gradient = jax.grad(lambda f: cross_entropy(head(f), labels).sum())(f)
            student.notes["teacher_wins"] = teacher_won.mean()
            perturbed = f + scale_perturbation(gradient, f, self.epsilon)
            return {
                "cross_entropy": cross_entropy(labeled.logits, batch.labels).mean(),
                "pseudo_labels": compute_pseudo_label_loss(target.logits),
                "adversarial": compute_pseudo_label_loss(head(perturbed)),
            }

        return self.descend(state, self.parts, compute_loss, key)

    def surveys_at(self, step: int) -> bool:
        """The competitions divide the run into equal phases."""
        limit = 1 if self.network.backbone.is_empty else self.num_steps
        phase_count = 1 + min(self.competitions, limit)
        return any(step == self.num_steps * n // phase_count for n in range(1, phase_count))

    def survey(self, state: State, survey: Survey) -> State:
        source = survey.source.embedding, survey.source_labels
        shots = survey.shots.embedding, survey.shot_labels, survey.shots.logits
        target = survey.target.embedding, survey.target.logits
        return state._replace(memory=infer_labels(source, shots, target, self.balance))

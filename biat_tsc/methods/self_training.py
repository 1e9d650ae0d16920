"""The student of every labeler: distillation of its pseudo-labels."""

from dataclasses import dataclass

import optax

from biat_tsc.methods.base import Logs, Method, Model
from biat_tsc.methods.batch import Batch, interleave_rows
from biat_tsc.methods.losses import cross_entropy

# An OOD sample keeps some weight, since its most probable class is still reported.
OOD_DISCOUNT = 0.7


@dataclass(frozen=True, kw_only=True)
class SelfTraining(Method):
    """Cross-entropy on the soft labels in `batch.pseudo_labels`, and on the labeled samples.

    Attributes:
        source_weight: The weight of the cross-entropy on the source and the shots.
    """

    source_weight: float = 0.3

    def loss(self, model: Model, batch: Batch) -> Logs:
        if batch.pseudo_labels is None:
            raise ValueError("SelfTraining needs batch.pseudo_labels, but it is None.")
        probabilities, ood_probability, log_prior_ratio = batch.pseudo_labels
        soft_labels = probabilities * (1 - OOD_DISCOUNT * ood_probability[:, None])
        labeled, target = model.both_domains(batch)
        terms = Logs()
        if len(batch.labels):
            # Logit adjustment: the network is to learn the target's class prior, not the source's.
            source_logits = batch.source_of(labeled).logits + log_prior_ratio
            logits = interleave_rows(source_logits, batch.shots_of(labeled).logits)
            terms["cross_entropy"] = self.source_weight * cross_entropy(logits, batch.labels).mean()
        return terms | {"teachers": optax.softmax_cross_entropy(target.logits, soft_labels).mean()}

"""ENT: entropy minimization."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import jax
from jax import Array

from biat_tsc.methods.base import CLASSIFIER, Logs, Model, State
from biat_tsc.methods.baselines.supervised import Supervised
from biat_tsc.methods.batch import Batch
from biat_tsc.methods.losses import entropy


@dataclass(frozen=True, kw_only=True)
class ENT(Supervised):
    """Entropy minimization (Grandvalet and Bengio, NeurIPS 2004), as in MME's code.

    A step has one stage on the labeled samples, and then one on the unlabeled samples.

    Attributes:
        weight: The weight of the second stage's loss.
    """

    weight: float = 0.1

    traced_fields: ClassVar = (*Supervised.traced_fields, "weight")

    def stages(self, state: State, batch: Batch, key: Array) -> tuple[State, Logs]:
        labeled_key, key = jax.random.split(key)
        state, logs = super().stages(state, batch, labeled_key)
        loss = functools.partial(self.compute_unlabeled_loss, batch=batch)
        state, entropy_logs = self.descend(state, CLASSIFIER, loss, key, log_prefix="entropy_")
        return state, logs | entropy_logs

    def compute_unlabeled_loss(self, model: Model, batch: Batch) -> Logs:
        return {"entropy": self.weight * entropy(model.target(batch).logits).mean()}

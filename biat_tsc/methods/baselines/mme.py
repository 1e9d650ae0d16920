"""MME: minimax entropy."""

from dataclasses import dataclass

from jax import Array

from biat_tsc.methods.base import Logs, Model
from biat_tsc.methods.baselines.ent import ENT
from biat_tsc.methods.batch import Batch
from biat_tsc.methods.losses import entropy, reverse_gradient


def compute_minimax_entropy(model: Model, batch: Batch) -> Array:
    """Returns −H behind a gradient reversal: the head maximizes H, and F minimizes it."""
    features = reverse_gradient(model.target(batch).features)
    return -entropy(model.apply("head", features)).mean()


@dataclass(frozen=True, kw_only=True)
class MME(ENT):
    """Minimax entropy (Saito et al., ICCV 2019). The stages and `weight` are those of `ENT`."""

    def compute_unlabeled_loss(self, model: Model, batch: Batch) -> Logs:
        return {"minimax_entropy": self.weight * compute_minimax_entropy(model, batch)}

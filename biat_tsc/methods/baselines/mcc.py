"""MCC: minimum class confusion."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.nn import softmax

from biat_tsc.methods.base import Logs, Method, Model
from biat_tsc.methods.batch import Batch
from biat_tsc.methods.losses import certainty, cross_entropy


def compute_class_confusion(logits: Array) -> Array:
    """Returns the off-diagonal sum of the row-normalized pᵀ·diag(w)·p, divided by C."""
    p = softmax(logits)
    confusion = p.T @ (certainty(stop_gradient(logits))[:, None] * p)
    confusion /= confusion.sum(1, keepdims=True) + 1e-12
    return (confusion.sum() - jnp.trace(confusion)) / len(confusion)


@dataclass(frozen=True, kw_only=True)
class MCC(Method):
    """Minimum class confusion (Jin et al., ECCV 2020).

    Attributes:
        weight: The weight of the class confusion on the target.
        temperature: Divides the target's logits.
    """

    weight: float = 1.0
    temperature: float = 2.5

    traced_fields: ClassVar = (*Method.traced_fields, "weight", "temperature")

    def loss(self, model: Model, batch: Batch) -> Logs:
        labeled, target = model.both_domains(batch)
        return {
            "cross_entropy": cross_entropy(labeled.logits, batch.labels).mean(),
            "confusion": self.weight * compute_class_confusion(target.logits / self.temperature),
        }

"""ADR: adversarial dropout regularization."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from biat_tsc.methods.base import FEATURE_EXTRACTOR, Logs, Model, State
from biat_tsc.methods.baselines.supervised import Supervised
from biat_tsc.methods.batch import Batch
from biat_tsc.methods.losses import kl_divergence
from biat_tsc.models.layers import dropout


@dataclass(frozen=True, kw_only=True)
class ADR(Supervised):
    """Adversarial dropout regularization (Saito et al., ICLR 2018).

    After a supervised stage, the head (the critic) maximizes its sensitivity to dropout on the
    target, which detects samples near its decision boundaries. F (the generator) then minimizes it.

    Attributes:
        weight: The weight of the sensitivity.
        dropout: The dropout rate. At 0.5 and weight 1, a linear head scores far below source only.
        feature_stages: The number of F's updates in each step.
    """

    weight: float = 0.3
    dropout: float = 0.1
    feature_stages: int = 4

    traced_fields: ClassVar = (*Supervised.traced_fields, "weight")

    def stages(self, state: State, batch: Batch, key: Array) -> tuple[State, Logs]:
        def compute_critic_loss(model: Model) -> Logs:
            return self.loss(model, batch) | {"critic": -self.compute_sensitivity(model, batch)}

        def compute_generator_loss(model: Model) -> Logs:
            return {"sensitivity": self.compute_sensitivity(model, batch)}

        supervised_key, critic_key, *generator_keys = jax.random.split(key, 2 + self.feature_stages)
        state, logs = super().stages(state, batch, supervised_key)
        state, critic_logs = self.descend(
            state, ["head"], compute_critic_loss, critic_key, log_prefix="critic_"
        )
        for stage_key in generator_keys:
            state, generator_logs = self.descend(
                state, FEATURE_EXTRACTOR, compute_generator_loss, stage_key, log_prefix="generator_"
            )
            logs |= generator_logs
        return state, critic_logs | logs

    def compute_sensitivity(self, model: Model, batch: Batch) -> Array:
        """Returns the weighted symmetric KL divergence between two dropout passes of the head."""
        features, keys = model.target(batch).features, jax.random.split(model.key)
        dropped = (dropout(key, features, self.dropout, self.axis_name) for key in keys)
        # Without a lower bound on the probabilities, the divergence would be unbounded.
        p, q = (jnp.log(jax.nn.softmax(model.apply("head", f)) + 1e-6) for f in dropped)
        return self.weight * (kl_divergence(p, q) + kl_divergence(q, p)).mean() / 2

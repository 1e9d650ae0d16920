"""DANN: domain-adversarial neural networks."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.nn import softplus

from biat_tsc.methods.base import Logs, Method, Model
from biat_tsc.methods.batch import Batch, deinterleave_rows, interleave_rows
from biat_tsc.methods.losses import cross_entropy, reverse_gradient
from biat_tsc.models.layers import Subnetwork
from biat_tsc.models.network import Discriminator, Output


@dataclass(frozen=True, kw_only=True)
class DANN(Method):
    """Domain-adversarial training (Ganin and Lempitsky, ICML 2015); Eq. 1 to 3 of the TSC paper.

    Attributes:
        weight: λ, the weight of the domain loss.
        reversal: The final factor of the gradient reversal.
        ramp_steps: The factor rises as tanh(step / ramp_steps).
        hidden: The size of the discriminator's hidden layers.
        dropout: The discriminator's dropout rate.
        batch_norm: Whether the discriminator has BatchNorm.
    """

    weight: float = 1.0
    reversal: float = 1.0
    ramp_steps: int = 2000
    hidden: int = 1024
    dropout: float = 0.5
    batch_norm: bool = False

    traced_fields: ClassVar = (*Method.traced_fields, "weight", "reversal", "ramp_steps")

    def loss(self, model: Model, batch: Batch) -> Logs:
        labeled, target = model.both_domains(batch)
        terms = {"cross_entropy": cross_entropy(labeled.logits, batch.labels).mean()}
        domain_loss = self.compute_domain_loss(model, batch.source_of(labeled), target)
        return terms | {"domain": self.weight * domain_loss}

    def compute_domain_loss(self, model: Model, source: Output, target: Output) -> Array:
        source_losses, target_losses = self.compute_discriminator_losses(model, source, target)
        return (source_losses.mean() + target_losses.mean()) / 2

    def compute_discriminator_losses(
        self, model: Model, source: Output, target: Output
    ) -> tuple[Array, Array]:
        """Returns −log D for each source sample, and −log(1 − D) for each target sample."""
        joined = Output(*map(interleave_rows, source, target))
        joined = joined._replace(features=self.apply_reversal(joined.features, model.step))
        logits = model.apply("discriminator", self.get_discriminator_input(joined))
        source_logits, target_logits = deinterleave_rows(logits, source.logits, target.logits)
        return softplus(-source_logits), softplus(target_logits)

    def apply_reversal(self, x: Array, step: Array) -> Array:
        return reverse_gradient(x, self.reversal * jnp.tanh(step / self.ramp_steps))

    def get_discriminator_input(self, output: Output) -> Array:
        return output.features

    def extra_parts(self) -> dict[str, tuple[Subnetwork, int]]:
        return {"discriminator": (self.discriminator, self.network.width)}

    @property
    def discriminator(self) -> Subnetwork:
        dtype = self.network.backbone.dtype
        return Discriminator(dtype, self.axis_name, self.hidden, self.dropout, self.batch_norm)

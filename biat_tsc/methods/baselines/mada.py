"""MADA: multi-adversarial domain adaptation."""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from biat_tsc.methods.base import Model
from biat_tsc.methods.baselines.cdan import CDAN
from biat_tsc.models.layers import Subnetwork
from biat_tsc.models.network import Discriminator, Output


class Discriminators(Discriminator):
    """One discriminator for each class. The k-th reads the k-th slice of each input row."""

    class_count: int = 1

    @nn.compact
    def __call__(self, x: Array, training: bool) -> Array:
        vectorized = nn.vmap(
            Discriminator,
            variable_axes={"params": 0, "batch_stats": 0},
            split_rngs={"params": True, "dropout": True},
            in_axes=(1, None),  # type: ignore[arg-type]
            out_axes=1,
        )
        options = self.dtype, self.axis_name, self.hidden, self.dropout_rate, self.has_batch_norm
        stacked = vectorized(*options, name="stacked")
        return stacked(jnp.reshape(x, (len(x), self.class_count, -1)), training)


@dataclass(frozen=True, kw_only=True)
class MADA(CDAN):
    """Multi-adversarial domain adaptation (Pei et al., AAAI 2018).

    Discriminator k reads p_k · f, which is slice k of CDAN's multilinear map.

    Attributes:
        weight: λ, the weight of the sum of the discriminators' losses.
        reversal: As in the authors' code. It is small since F receives the sum of their gradients.
        hidden: The size of each discriminator's hidden layers.
    """

    weight: float = 0.3
    reversal: float = 0.06
    hidden: int = 256

    def compute_discriminator_losses(
        self, model: Model, source: Output, target: Output
    ) -> tuple[Array, Array]:
        source_losses, target_losses = super().compute_discriminator_losses(model, source, target)
        return source_losses.sum(-1), target_losses.sum(-1)

    @property
    def discriminator(self) -> Subnetwork:
        dtype, class_count = self.network.backbone.dtype, self.network.classes
        options = self.hidden, self.dropout, self.batch_norm
        return Discriminators(dtype, self.axis_name, *options, class_count)

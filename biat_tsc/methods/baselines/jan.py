"""JAN: joint adaptation networks."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.nn import softmax

from biat_tsc.methods.baselines.dan import DAN
from biat_tsc.models.network import Output
from biat_tsc.ops.linalg import compute_squared_distances


@dataclass(frozen=True, kw_only=True)
class JAN(DAN):
    """Joint adaptation networks (Long et al., ICML 2017): DAN on features and probabilities.

    Attributes:
        sigma: The bandwidth of the Gaussian kernel on the probabilities.
    """

    sigma: float = 0.92

    def compute_kernel(self, source: Output, target: Output) -> Array:
        p = softmax(jnp.concatenate([source.logits, target.logits]))
        feature_kernel = super().compute_kernel(source, target)
        return feature_kernel * jnp.exp(-compute_squared_distances(p) / (2 * self.sigma**2))

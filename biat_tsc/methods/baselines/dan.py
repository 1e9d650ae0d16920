"""DAN: deep adaptation networks."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from biat_tsc.methods.base import Logs, Method, Model
from biat_tsc.methods.batch import Batch
from biat_tsc.methods.losses import cross_entropy
from biat_tsc.models.network import Output
from biat_tsc.ops.linalg import compute_squared_distances

BANDWIDTHS = (1 / 8, 1 / 4, 1 / 2, 1, 2)


def compute_gaussian_kernels(x: Array) -> Array:
    """Returns a sum of kernel matrices. Each σ² is a multiple of the mean squared distance."""
    distances = compute_squared_distances(x)
    scale = stop_gradient(distances.mean()) + 1e-8
    return jnp.stack([jnp.exp(-distances / (2 * b * scale)) for b in BANDWIDTHS]).sum(0)


def compute_squared_mmd(kernel: Array, source_count: int) -> Array:
    """Returns the squared MMD between the first `source_count` rows of `kernel` and the others."""
    target_count = len(kernel) - source_count
    source_weights = jnp.full(source_count, 1 / source_count)
    weights = jnp.concatenate([source_weights, jnp.full(target_count, -1 / target_count)])
    return jnp.sum(weights[:, None] * kernel * weights)


@dataclass(frozen=True, kw_only=True)
class DAN(Method):
    """Deep adaptation networks (Long et al., ICML 2015).

    It minimizes the multi-kernel maximum mean discrepancy (MMD) between the domains' features.

    Attributes:
        weight: The weight of the squared MMD.
    """

    weight: float = 1.0

    traced_fields: ClassVar = (*Method.traced_fields, "weight")

    def loss(self, model: Model, batch: Batch) -> Logs:
        labeled, target = model.both_domains(batch)
        kernel = self.compute_kernel(batch.source_of(labeled), target)
        return {
            "cross_entropy": cross_entropy(labeled.logits, batch.labels).mean(),
            "discrepancy": self.weight * compute_squared_mmd(kernel, len(batch.source)),
        }

    def compute_kernel(self, source: Output, target: Output) -> Array:
        return compute_gaussian_kernels(jnp.concatenate([source.features, target.features]))

"""The calibrator of a run's own images."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.nn import logsumexp, sigmoid, softmax

from biat_tsc.ops.linalg import l2_normalize
from biat_tsc.ops.statistics import (
    KERNEL_TEMPERATURE,
    mix_with_uniform,
    regress_on_similarities,
)

REJECT_ALL_THRESHOLD = 2.0  # Above every confidence, and finite, as checkpoints require.
# The name of the calibrator, and those of its fields, in checkpoints and model.safetensors.
STORED_NAME = "doubt"
_STORED_KEYS = ("centre", "examples", "unknown", "reliability", "floor", "threshold", "temperature")


class Calibrator(NamedTuple):
    """Kernel regression of reliability and OOD probability on M exemplars of the run's images."""

    center: Array  # (D,). The exemplars' mean embedding.
    exemplars: Array  # (M, D). Centered unit vectors.
    ood_probability: Array  # (M,).
    reliability: Array  # (M,). The weight of the network's softmax against the uniform one.
    min_similarity: Array  # A sample with no exemplar this similar is OOD.
    threshold: Array  # The confidence from which a label is accepted.
    temperature: Array | None = None  # Of the regression. None: `KERNEL_TEMPERATURE`.

    def calibrate(self, embeddings: Array, logits: Array) -> tuple[Array, Array]:
        """Returns the (N, C) probabilities given that a class applies, and the (N,) OOD ones."""
        queries = l2_normalize(embeddings - self.center)
        similarities = jnp.matmul(queries, self.exemplars.T, precision="highest")
        log_density = logsumexp(similarities / KERNEL_TEMPERATURE, -1)
        is_far = sigmoid(self.min_similarity / KERNEL_TEMPERATURE - log_density)
        if self.temperature is not None:
            similarities *= KERNEL_TEMPERATURE / self.temperature
        reliability = regress_on_similarities(similarities, self.reliability)
        near_ood = regress_on_similarities(similarities, self.ood_probability)
        ood_probability = jnp.clip(is_far + (1 - is_far) * near_ood, 0, 1)
        return mix_with_uniform(softmax(logits), reliability), ood_probability

    def to_arrays(self) -> dict[str, Any]:
        """Returns the stored form, which `from_arrays` finds among any other entries."""
        items = zip(_STORED_KEYS, self, strict=True)
        return {STORED_NAME: {key: value for key, value in items if value is not None}}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self | None:
        stored = arrays.get(STORED_NAME)
        return cls._make(map(stored.get, _STORED_KEYS)) if stored else None

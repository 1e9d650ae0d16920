"""The classifier that every method trains: backbone, bottleneck, head."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from biat_tsc.models.backbone import Backbone
from biat_tsc.models.layers import INITIALIZERS, Subnetwork
from biat_tsc.ops.linalg import l2_normalize


class Bottleneck(Subnetwork):
    """A linear layer, followed by BatchNorm and ReLU if `norm`. The identity if `width` is 0."""

    width: int = 256
    norm: bool = False
    initializer: str = "pytorch"

    @nn.compact
    def __call__(self, x: Array, training: bool) -> Array:
        if self.width:
            x = self.dense(x, self.width, "linear", self.initializer)
            x = nn.relu(self.batch_norm(x, training, "norm")) if self.norm else x
        return x.astype(jnp.float32)


class Head(Subnetwork):
    """Class logits of features f.

    linear:      fᵀw + b
    normalized:  fᵀw / (‖f‖ T), as in MME
    cosine:      fᵀw / (‖f‖ ‖w‖ T) for each class's w, as in BiAT §4.1
    """

    classes: int = 2
    kind: str = "linear"
    temperature: float = 0.05
    initializer: str = "pytorch"

    @nn.compact
    def __call__(self, f: Array, training: bool) -> Array:
        w = self.param("kernel", INITIALIZERS[self.initializer], (f.shape[-1], self.classes))
        if self.kind == "linear":
            return f @ w + self.param("bias", nn.initializers.zeros, (self.classes,))
        f = l2_normalize(f)
        return f @ (l2_normalize(w, axis=0) if self.kind == "cosine" else w) / self.temperature


class Discriminator(Subnetwork):
    """Outputs the (N,) logits of the source domain. Its layers follow CDAN's reference code."""

    hidden: int = 1024
    dropout_rate: float = 0.5
    has_batch_norm: bool = False  # Before each ReLU, as in Transfer-Learning-Library.

    @nn.compact
    def __call__(self, x: Array, training: bool) -> Array:
        def make_dense(width: int, name: str) -> nn.Dense:
            kernel_init = nn.initializers.xavier_uniform()
            return nn.Dense(width, dtype=self.dtype, kernel_init=kernel_init, name=name)

        for name in ("hidden1", "hidden2"):
            x = make_dense(self.hidden, name)(x)
            if self.has_batch_norm:
                x = self.batch_norm(x, training, f"{name}_norm")
            x = self.dropout(nn.relu(x), training, self.dropout_rate)
        return make_dense(1, "output")(x)[:, 0].astype(jnp.float32)


Variables = dict[str, Any]  # A subnetwork's collections: "params", and optionally "batch_stats".
Weights = dict[str, Variables]  # By subnetwork name.


class Output(NamedTuple):
    embedding: Array  # The backbone's output.
    features: Array  # The head's input.
    logits: Array


@dataclass(frozen=True)
class Network:
    """Backbone, bottleneck and head. Pickled estimators contain this class's field names."""

    backbone: Backbone
    bottleneck: Bottleneck
    head: Head
    norm_by_domain: bool = False  # In training, unlabeled images get a separate forward pass.
    target_statistics: bool = False  # BatchNorm's running statistics then follow only that pass.

    @property
    def parts(self) -> dict[str, Subnetwork]:
        return {"backbone": self.backbone, "bottleneck": self.bottleneck, "head": self.head}

    @property
    def width(self) -> int:
        """The dimension of `Output.features`."""
        return self.bottleneck.width or self.backbone.width

    @property
    def classes(self) -> int:
        return self.head.classes

    @property
    def output_dims(self) -> dict[str, int]:
        """The dimension of each field of `Output`."""
        return {"embedding": self.backbone.width, "features": self.width, "logits": self.classes}

    def init(self, key: Array, x: Array) -> Weights:
        weights = {}
        keys = jax.random.split(key, 3)
        for (name, module), module_key in zip(self.parts.items(), keys, strict=True):
            x, variables = module.init_with_output(module_key, x, False)
            weights[name] = {"params": {}, **variables}
        return weights

    def __call__(self, weights: Mapping[str, Variables], x: Array) -> Output:
        """Runs a forward pass in evaluation mode."""
        outputs: list[Any] = [x]
        for name, module in self.parts.items():
            outputs.append(module.apply(weights.get(name, {}), outputs[-1], False))
        return Output(*outputs[1:])

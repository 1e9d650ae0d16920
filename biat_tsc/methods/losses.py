"""The components that the methods' losses share: per-sample terms and adversarial perturbations.

Logits have shape (N, C), and a term has shape (N,).
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.lax import stop_gradient
from jax.nn import log_softmax, softmax

from biat_tsc.models.layers import make_sample_keys
from biat_tsc.ops.linalg import l2_normalize

__all__ = ["certainty", "cross_entropy", "entropy", "kl_divergence", "reverse_gradient"]


def cross_entropy(logits: Array, labels: Array) -> Array:
    """Returns −log softmax(logits) at `labels`, which are class indices of shape (N,)."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def entropy(logits: Array, axis: int = -1) -> Array:
    """Returns the entropy H of softmax(logits) over `axis`, in nats."""
    log_p = log_softmax(logits, axis)
    return -jnp.sum(jnp.exp(log_p) * log_p, axis)


def kl_divergence(logits: Array, other: Array) -> Array:
    """Returns KL(softmax(logits) ‖ softmax(other))."""
    log_p, log_q = log_softmax(logits), log_softmax(other)
    return jnp.sum(jnp.exp(log_p) * (log_p - log_q), -1)


def certainty(logits: Array) -> Array:
    """Returns the sample weights of CDAN+E and MCC: 1 + exp(−H), divided by its detached mean."""
    weights = 1 + jnp.exp(-entropy(logits))
    return weights / stop_gradient(weights.mean())


def reverse_gradient(x: Array, factor: Array | float = 1.0) -> Array:
    """Returns `x`, with its gradient multiplied by −factor (Ganin and Lempitsky, ICML 2015)."""
    return stop_gradient(x) - factor * (x - stop_gradient(x))


def scale_perturbation(direction: Array, x: Array, epsilon: float, relative: bool = True) -> Array:
    """Returns a detached perturbation r of each sample, parallel to `direction` (BiAT Eq. 3).

    Args:
        direction: The shape of `x`, and any scale.
        x: The samples, shape (N, ...).
        epsilon: ε, the root mean square of r.
        relative: If true, ‖r‖ = ε ‖x‖, which suits features of any scale. Otherwise ‖r‖ = ε √n
            for a sample of n values, which suits images: a white background nearly doubles ‖x‖.
    """
    axes = tuple(range(1, x.ndim))
    # A confident network's gradient is so small that its square would underflow.
    direction /= jnp.maximum(jnp.abs(direction).max(axes, keepdims=True), 1e-36)
    squared_norm = jnp.sum(x * x, axes, keepdims=True) if relative else math.prod(x.shape[1:])
    return stop_gradient(epsilon * jnp.sqrt(squared_norm) * l2_normalize(direction, axes))


def sample_noise(key: Array, x: Array, axis_name: str | None) -> Array:
    """Returns standard normal noise in the shape of `x`, independent of how `x` is sharded."""
    keys = make_sample_keys(key, x, axis_name)
    return jax.vmap(lambda key: jax.random.normal(key, x.shape[1:]))(keys)


def scale_cotangent(cotangent: Array, per_image: bool, axis_name: str | None) -> Array:
    """Scales the gradient of the logits, shape (N, C), to a largest magnitude of 1.

    A direction does not depend on its scale, and a confident network's would underflow in float16.

    Args:
        cotangent: The gradient.
        per_image: Scales each row separately. That changes a direction only if BatchNorm mixes the
            input gradients, where uncertain samples would otherwise dominate the confident ones.
        axis_name: The axis of an enclosing `jax.pmap`.
    """
    scale = jnp.abs(cotangent).max(1 if per_image else None, keepdims=True)
    if axis_name and not per_image:
        scale = jax.lax.pmax(scale, axis_name)
    return cotangent / jnp.maximum(scale, 1e-30)


def run_power_iteration(
    classify: Callable[[Array], Array],
    x: Array,
    clean_logits: Array,
    direction: Array,
    probe_sizes: list[float],
    relative: bool,
    per_image: bool,
    axis_name: str | None,
) -> tuple[Array, Array]:
    """Finds the virtual adversarial direction (Miyato et al., TPAMI 2018; BiAT Eq. 5).

    Args:
        classify: Maps samples to logits.
        x: The samples, shape (N, ...).
        clean_logits: `classify(x)`.
        direction: The initial direction, usually noise.
        probe_sizes: ξ, the root mean square of the probe, for each of K iterations.
        relative: See `scale_perturbation`.
        per_image: See `scale_cotangent`.
        axis_name: The axis of an enclosing `jax.pmap`.

    Returns:
        The direction that most changes the predictions, unnormalized, in the shape of `x`; and
        the logits at each probe, shape (N, K, C).
    """
    history = []
    for xi in probe_sizes:
        logits, pullback = jax.vjp(classify, x + scale_perturbation(direction, x, xi, relative))
        cotangent = softmax(logits) - softmax(clean_logits)  # The gradient of KL(clean ‖ probe).
        (direction,) = pullback(scale_cotangent(cotangent, per_image, axis_name))
        history.append(logits)
    return direction, jnp.stack(history, axis=1)

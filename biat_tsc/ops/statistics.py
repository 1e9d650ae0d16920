"""Functions of NumPy or JAX arrays alike.

This module imports no JAX, so `suggest` and `label` start without it.
"""

from typing import Any

type AnyArray = Any  # A NumPy or a JAX array. Results have the type of the inputs.

# A key's weight in `regress_on_similarities` falls by e for each such drop in cosine similarity.
KERNEL_TEMPERATURE = 0.03
MAX_KERNEL_KEYS = 4096  # The target samples that serve as its keys, to bound time and file size.
MIN_RELIABILITY = 0.05  # Above 0, so that mixing with the uniform distribution keeps the ranking.
MIN_ACCEPTED_CONFIDENCE = 0.8  # Without an audit, however high the other samples' confidence is.


def softmax(logits: AnyArray) -> AnyArray:
    """Returns the softmax along the last axis."""
    weights = logits.__array_namespace__().exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def sigmoid(x: AnyArray) -> AnyArray:
    return (1 + x.__array_namespace__().tanh(x / 2)) / 2


def normalize_rows(x: AnyArray) -> AnyArray:
    """Returns the rows of `x` as unit vectors. Zero stays zero."""
    return x / ((x * x).sum(1, keepdims=True) ** 0.5).clip(1e-12)


def compute_cosine_similarities(queries: AnyArray, keys: AnyArray) -> AnyArray:
    """Returns the (N, M) cosines between (N, D) `queries` and (M, D) `keys`."""
    return normalize_rows(queries) @ normalize_rows(keys).T


def regress_on_similarities(similarities: AnyArray, values: AnyArray) -> AnyArray:
    """Nadaraya-Watson regression with an exponential kernel on cosine similarities.

    Args:
        similarities: Shape (..., K). Of each query to K keys.
        values: Shape (K,) or (K, V). The value at each key.

    Returns:
        Shape (...) or (..., V).
    """
    return softmax(similarities / KERNEL_TEMPERATURE) @ values


def compute_principal_axes(x: AnyArray, axis_count: int) -> AnyArray:
    """Returns the leading eigenvectors of xᵀx, shape (D, min(D, axis_count)), the largest last.

    Args:
        x: Shape (N, D). The caller centers it.
        axis_count: The maximum number of axes.
    """
    return x.__array_namespace__().linalg.eigh(x.T @ x)[1][:, -axis_count:]


def mix_with_uniform(probabilities: AnyArray, reliability: AnyArray) -> AnyArray:
    """Gives (N, C) `probabilities` the (N,) weights `reliability` against uniform ones."""
    weight = reliability[:, None]
    return weight * probabilities + (1 - weight) / probabilities.shape[-1]


def convert_to_reliability(correctness_probability: AnyArray, class_count: int) -> AnyArray:
    """Returns the r at which r · label + (1 − r) · uniform is correct with that probability."""
    reliability = (class_count * correctness_probability - 1) / (class_count - 1)
    return reliability.clip(MIN_RELIABILITY, 1)


def convert_to_correctness(reliability: AnyArray, class_count: int) -> AnyArray:
    """The inverse of `convert_to_reliability`."""
    return (1 + (class_count - 1) * reliability) / class_count


def extend_threshold(threshold: AnyArray, confidences: AnyArray, floor: float) -> AnyArray:
    """Lowers an acceptance `threshold` to `floor`, if that accepts no more of `confidences`.

    A threshold at a run's lowest confidence would reject new samples that are only just below it.
    """
    xp = confidences.__array_namespace__()
    is_binding = ((floor <= confidences) & (confidences < threshold)).any()
    return xp.where(is_binding, threshold, xp.minimum(threshold, floor))


def select_threshold(confidence: AnyArray, precision: float) -> AnyArray:
    """Returns the lowest threshold above which the mean confidence still reaches `precision`.

    It is at most `precision`, which a new sample with that confidence meets on its own.
    """
    xp = confidence.__array_namespace__()
    ranked = -xp.sort(-confidence)
    is_precise = xp.cumsum(ranked) >= precision * xp.arange(1, len(ranked) + 1)
    is_precise &= xp.diff(ranked, append=-1) < 0  # A threshold cannot separate equal values.
    floor = min(MIN_ACCEPTED_CONFIDENCE, precision)
    threshold = xp.where(is_precise, ranked, precision).min().clip(floor, precision)
    return xp.where(is_precise.any(), extend_threshold(threshold, confidence, floor), precision)

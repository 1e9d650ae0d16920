"""Active learning: selects the samples whose annotations would teach the annotation model most."""

import numpy as np

from biat_tsc.annotations.verification import MIN_VERIFYING_COUNT, find_near_duplicates
from biat_tsc.utils.parallel import limit_blas_threads

NOISE_VARIANCE = 0.15  # Of an annotation, where the kernel's is about 1.
MAX_CANDIDATES = 2000
MAX_GREEDY_QUERIES = 200  # Further queries are ranked by their uncertainty alone.


def select_queries(
    features: np.ndarray,
    posterior: np.ndarray,
    is_annotated: np.ndarray,
    is_candidate: np.ndarray,
    count: int,
    has_evidence: bool = False,
) -> np.ndarray:
    """Greedily selects the samples that most reduce the Gaussian process's variance at others.

    Up to `MIN_VERIFYING_COUNT` annotations all samples count alike, so the queries cover the target
    and test the model where it is confident too. After that, uncertain samples count more. Each
    selection conditions on the earlier ones, and their near-duplicates come last.

    Args:
        features: Shape (N, K), from `compute_kernel_features`.
        posterior: Shape (N, C + 1). Its margin measures the uncertainty.
        is_annotated: Shape (N,). The samples that the posterior is already conditioned on.
        is_candidate: Shape (N,). The samples that may be selected.
        count: The maximum number of queries.
        has_evidence: Whether the labeler has independent evidence. Half as many queries then cover.

    Returns:
        Sample indices, the most informative first.
    """
    second, best = np.partition(posterior, -2, 1)[:, -2:].T
    uncertainty = 1 - best + second + 1e-6
    uncertainty += uncertainty.mean()  # Confident labels need testing too.
    selected = np.zeros(0, int)
    covering_count = MIN_VERIFYING_COUNT // 2 if has_evidence else MIN_VERIFYING_COUNT
    covering_count = min(covering_count - int(is_annotated.sum()), count)
    for weights, total in ((np.ones_like(uncertainty), covering_count), (uncertainty, count)):
        if total > len(selected):
            is_selected = np.isin(np.arange(len(features)), selected)
            masks = is_annotated | is_selected, is_candidate & ~is_selected
            selected = np.r_[
                selected, _select_greedily(features, weights, *masks, total - len(selected))
            ]
    return selected


def _select_greedily(
    features: np.ndarray,
    weights: np.ndarray,
    is_annotated: np.ndarray,
    is_candidate: np.ndarray,
    count: int,
) -> np.ndarray:
    weights = np.where(is_annotated, 0, weights)
    ranked = np.flatnonzero(is_candidate)[np.argsort(-weights[is_candidate], kind="stable")]
    candidates = ranked[:MAX_CANDIDATES]
    x, annotated, weights = features[candidates], features[is_annotated], weights[candidates]
    with limit_blas_threads():
        precision = np.eye(x.shape[1], dtype=x.dtype) + annotated.T @ annotated / NOISE_VARIANCE
        covariance = np.linalg.inv(precision)
    projected = x @ covariance  # projected[i] @ x[j] is the covariance of samples i and j.
    reduction = projected @ (x.T * weights**2 @ x)
    duplicate_counts = find_near_duplicates(x, annotated[:MAX_CANDIDATES]).sum(1)

    selected: list[int] = []
    for _ in range(min(count, MAX_GREEDY_QUERIES, len(candidates))):
        variance = np.einsum("nd,nd->n", projected, x) + NOISE_VARIANCE
        scores = weights * np.einsum("nd,nd->n", reduction, projected) / variance
        duplicate_counts[selected] = len(features)
        scores[duplicate_counts > duplicate_counts.min()] = -np.inf
        selected.append(index := int(scores.argmax()))
        duplicate_counts += find_near_duplicates(x, x[index, None])[:, 0]
        gain = (projected @ x[index] / variance[index])[:, None]
        projected = projected - gain * projected[index]
        reduction = reduction - gain * reduction[index]
    return np.concatenate([candidates[selected], np.delete(ranked, selected)])[:count]

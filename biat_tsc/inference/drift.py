"""Detects drift: a batch whose embeddings differ from those that the run saw.

Each image is compared with its neighbors among the calibrator's exemplars, and with how those
neighbors compare with their own. A batch with other class frequencies is therefore not drift.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from biat_tsc.models.calibrator import Calibrator
from biat_tsc.ops.duplicates import group_near_duplicates
from biat_tsc.ops.statistics import normalize_rows, softmax

NEIGHBOR_TEMPERATURE = 0.1
MIN_IMAGE_COUNT = 10
# Each limit is an effect size, plus a margin for the sampling noise of n images.
MAX_SHIFT, SHIFT_NOISE = 0.1, 2.5  # The margin falls as 1 / n.
MAX_NOVELTY, NOVELTY_NOISE = 1.5, 3.0  # It falls as 1 / √n.
BLOCK_SIZE = 512


class DriftReference(NamedTuple):
    """Leave-one-out statistics of M exemplars."""

    center: np.ndarray  # (D,).
    exemplars: np.ndarray  # (M, D).
    residuals: np.ndarray  # (M, D). Each exemplar, less the weighted mean of its neighbors.
    similarities: np.ndarray  # (M,). To its nearest neighbor.
    residual_variance: float
    similarity_deviation: float

    @classmethod
    def from_calibrator(cls, calibrator: Calibrator, class_count: int) -> Self:
        x = np.unique(np.asarray(calibrator.exemplars), axis=0)  # A copy would be its own neighbor.
        groups = group_near_duplicates(x, class_count)

        def regress_held_out(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            means, maxima = [], []
            for start in range(0, len(x), BLOCK_SIZE):
                similarities = x[start : start + BLOCK_SIZE] @ x.T
                similarities[groups[start : start + BLOCK_SIZE, None] == groups] = -2
                means.append(softmax(similarities / NEIGHBOR_TEMPERATURE) @ values)
                maxima.append(similarities.max(1))
            return np.concatenate(means), np.concatenate(maxima)

        neighbor_means, similarities = regress_held_out(x)
        values = np.c_[x - neighbor_means, similarities]
        errors = values - regress_held_out(values)[0]
        spreads = (errors[:, :-1] ** 2).sum(1).mean(), errors[:, -1].std()
        arrays = np.asarray(calibrator.center), x, values[:, :-1], similarities
        return cls(*arrays, *(max(float(spread), 1e-6) for spread in spreads))


@dataclass
class DriftStatistics:
    """Running sums over a stream of embeddings. Its memory is constant."""

    count: int = 0
    residual_sum: np.ndarray | float = 0.0
    squared_residual_sum: float = 0.0
    novelty_sum: float = 0.0

    def add_embeddings(self, reference: DriftReference, embeddings: np.ndarray) -> None:
        x = normalize_rows(embeddings - reference.center)
        similarities = x @ reference.exemplars.T
        weights = softmax(similarities / NEIGHBOR_TEMPERATURE)
        residuals = x - weights @ reference.exemplars - weights @ reference.residuals
        residuals = residuals.astype(float) / reference.residual_variance**0.5
        novelty = weights @ reference.similarities - similarities.max(1)
        self.count += len(x)
        self.residual_sum += residuals.sum(0)
        self.squared_residual_sum += float((residuals**2).sum())
        self.novelty_sum += float(novelty.sum()) / reference.similarity_deviation

    def compute_score(self) -> float | None:
        """Returns the larger statistic over its limit, so above 1 is drift. None for few images.

        The shift is the mean inner product of two images' residuals, which detects a change that
        they share. The novelty is how much less similar they are to their neighbors than expected.
        """
        if (n := self.count) < MIN_IMAGE_COUNT:
            return None
        shift = (np.sum(np.square(self.residual_sum)) - self.squared_residual_sum) / (n * (n - 1))
        limits = MAX_SHIFT + SHIFT_NOISE / n, MAX_NOVELTY + NOVELTY_NOISE / n**0.5
        return float(max(shift / limits[0], self.novelty_sum / n / limits[1], 0))

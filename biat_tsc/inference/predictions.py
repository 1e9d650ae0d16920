"""Converts class probabilities to labels, confidences and statuses."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from biat_tsc.data.dataset import UNLABELED
from biat_tsc.ops.statistics import AnyArray
from biat_tsc.runs.predictions import ACCEPT, REVIEW, STATUSES, UNKNOWN, Prediction


class Predictions(NamedTuple):
    """Arrays over N images. Without a calibrator, `unknown` and `status` are None."""

    probabilities: np.ndarray  # Shape (N, C), conditional on the image being in-distribution.
    labels: np.ndarray
    runner_up_labels: np.ndarray
    confidence: np.ndarray  # The probability that the label is correct.
    unknown: np.ndarray | None = None  # The OOD probability.
    status: np.ndarray | None = None

    def apply_ood_probability(self, unknown: np.ndarray, threshold: float) -> Self:
        """Discounts the confidence by the OOD probability `unknown`, and assigns the statuses."""
        discounted = self._replace(confidence=self.confidence * (1 - unknown), unknown=unknown)
        return discounted.apply_threshold(threshold)

    def apply_threshold(self, threshold: float) -> Self:
        """Assigns the statuses, accepting in-distribution images from `threshold` up."""
        assert self.unknown is not None
        indices = compute_status_indices(self.confidence, self.unknown, threshold)
        return self._replace(status=np.array(STATUSES)[indices])

    def apply_annotations(self, annotations: np.ndarray) -> "Predictions":
        """Overrides predictions by class indices or `OUT_OF_DISTRIBUTION`, unless `UNLABELED`."""
        has_class, is_annotated = annotations >= 0, annotations != UNLABELED
        if not is_annotated.any():
            return self
        labels, p = np.where(has_class, annotations, self.labels), self.probabilities.copy()
        p[has_class] = annotations[has_class, None] == np.arange(p.shape[1])
        runner_up_labels = np.where(labels == self.labels, self.runner_up_labels, self.labels)
        confidence = np.where(is_annotated, has_class, self.confidence)
        if self.unknown is None or self.status is None:
            return Predictions(p, labels, runner_up_labels, confidence)
        unknown = np.where(is_annotated, ~has_class, self.unknown)
        status = np.select([has_class, is_annotated], [ACCEPT, UNKNOWN], self.status)
        return Predictions(p, labels, runner_up_labels, confidence, unknown, status)

    @property
    def estimated_accuracy(self) -> float:
        """The expected accuracy on in-distribution images, in percent."""
        assert self.unknown is not None
        inlier_count = np.sum(1 - self.unknown, dtype=float)
        return 100 * float(self.confidence.sum(dtype=float) / max(inlier_count, 1e-6))

    def iterate_rows(self, paths: Iterable[str], classes: Sequence[str]) -> Iterator[Prediction]:
        columns = ([None] * len(self.labels) if x is None else x.tolist() for x in self[1:])
        for path, label, second, confidence, unknown, status in zip(paths, *columns, strict=True):
            yield Prediction(path, classes[label], confidence, status, classes[second], unknown)


def compute_status_indices(confidence: AnyArray, unknown: AnyArray, threshold: float) -> AnyArray:
    """Returns each image's index in `STATUSES`, for NumPy or JAX arrays."""
    xp, get_index = confidence.__array_namespace__(), STATUSES.index
    indices = xp.where(confidence >= threshold, get_index(ACCEPT), get_index(REVIEW))
    return xp.where(unknown > 0.5, get_index(UNKNOWN), indices)


def build_predictions(probabilities: np.ndarray) -> Predictions:
    """Returns the top two labels and the top probability of each row of (N, C) `probabilities`."""
    labels = probabilities.argmax(1)
    others = np.where(labels[:, None] == np.arange(probabilities.shape[1]), -1, probabilities)
    return Predictions(probabilities, labels, others.argmax(1), probabilities.max(1))

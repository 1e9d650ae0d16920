"""Summarizes a batch of predictions: counts by status and by class, and drift."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from biat_tsc.inference.drift import MIN_IMAGE_COUNT, DriftReference, DriftStatistics
from biat_tsc.runs.predictions import STATUSES, UNKNOWN, Prediction, format_status_counts

DRIFT_WARNING = (
    "Drift: these images differ from those that the run saw, so its accuracy estimate and its "
    "statuses may not hold for them. Check how they were captured, or adapt to them with "
    "`biat-tsc adapt RUN IMAGES`."
)


class BatchSummary:
    """Accumulates a stream of predictions in constant memory.

    Args:
        classes: The class names.
        model: "fast" or "accurate".
        get_reference: None for a classifier without a calibrator. It is slow, so it is called
            only once the batch is large enough to test.
    """

    def __init__(
        self, classes: Sequence[str], model: str, get_reference: Callable[[], DriftReference] | None
    ):
        self._classes, self._model, self._get_reference = classes, model, get_reference
        self._statuses: Counter[str | None] = Counter()
        self._labels: Counter[str | None] = Counter()
        self._drift, self._pending = DriftStatistics(), list[np.ndarray]()

    def add_prediction(self, prediction: Prediction) -> None:
        self._statuses[prediction.status] += 1
        if prediction.status != UNKNOWN:
            self._labels[prediction.label] += 1

    def add_new_embeddings(self, embeddings: np.ndarray) -> None:
        """Adds images that are not the run's own to the drift test."""
        if not self._get_reference:
            return
        self._pending.extend(embeddings)
        if self._pending and self._drift.count + len(self._pending) >= MIN_IMAGE_COUNT:
            self._drift.add_embeddings(self._get_reference(), np.array(self._pending))
            self._pending.clear()

    def to_json(self) -> dict[str, Any]:
        """Returns the contents of `predict --summary`, which docs/deployment.md describes."""
        score, has_calibrator = self._drift.compute_score(), bool(self._get_reference)
        return {
            "images": self._statuses.total() - self._labels[None],
            "unreadable": self._labels[None],
            "statuses": {x: self._statuses[x] for x in STATUSES} if has_calibrator else None,
            "classes": {name: self._labels[name] for name in self._classes},
            "drift": (score or 0) > 1 if has_calibrator else None,
            "drift_score": score,
            "model": self._model,
        }


def format_batch_summary(summary: Mapping[str, Any]) -> str:
    """Returns one line for the result of `BatchSummary.to_json`."""
    parts = [f"Images: {summary['images']:,}, by the {summary['model']} model"]
    if counts := summary["statuses"]:
        parts.append(format_status_counts(counts))
    if summary["unreadable"]:
        parts.append(f"{summary['unreadable']:,} unreadable")
    if summary["drift_score"] is not None:
        parts.append("drift" if summary["drift"] else "no drift")
    else:
        reason = f"it needs {MIN_IMAGE_COUNT} new images" if counts else "the run has no calibrator"
        parts.append(f"drift not tested: {reason}")
    return "; ".join(parts) + "."

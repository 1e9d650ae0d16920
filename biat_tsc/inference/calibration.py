"""Applies a run's calibrators: one to the run's own images, and the other to new ones."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from biat_tsc.features.encoder import pad_rows
from biat_tsc.inference.drift import DriftReference
from biat_tsc.inference.predictions import Predictions, build_predictions
from biat_tsc.models.calibrator import Calibrator
from biat_tsc.models.inductive import InductiveModel

# Rows per call of the calibrator, so that two compiled programs serve any number.
SMALL_BATCH_SIZE, LARGE_BATCH_SIZE = 16, 512

type VLMEmbedder = Callable[[np.ndarray], np.ndarray]  # From row indices to their embeddings.

_calibrate = jax.jit(Calibrator.calibrate)


@dataclass(frozen=True, eq=False)
class Calibration:
    """Without `inductive`, as in a run of format 6 or earlier, `calibrator` serves every image."""

    calibrator: Calibrator
    inductive: InductiveModel | None
    class_count: int

    def predict_rows(
        self,
        embeddings: np.ndarray,
        logits: np.ndarray,
        is_new: np.ndarray,
        embed_with_vlm: VLMEmbedder | None = None,
    ) -> Predictions:
        """Returns the predictions of N images. `embed_with_vlm` selects the accurate model."""
        probabilities, unknown = np.empty_like(logits), np.empty(len(logits), np.float32)
        is_new = is_new & bool(self.inductive)
        if self.inductive and len(rows := np.flatnonzero(is_new)):
            calibrator, arguments = self.inductive.calibrator, (embeddings[rows], logits[rows])
            vlm_embeddings = None
            if embed_with_vlm and (needs_vlm := calibrator.needs_vlm(*arguments)).any():
                values = embed_with_vlm(rows[needs_vlm])
                vlm_embeddings = np.zeros((len(rows), values.shape[1]), values.dtype)
                vlm_embeddings[needs_vlm] = values
            probabilities[rows], unknown[rows] = calibrator.calibrate(*arguments, vlm_embeddings)

        known = np.flatnonzero(~is_new)
        size = SMALL_BATCH_SIZE if len(known) <= SMALL_BATCH_SIZE else LARGE_BATCH_SIZE
        for start in range(0, len(known), size):
            rows = known[start : start + size]
            batch = (pad_rows(x[rows], size) for x in (embeddings, logits))
            outputs = _calibrate(self._local_calibrator, *batch)
            probabilities[rows], unknown[rows] = (np.asarray(x)[: len(rows)] for x in outputs)
        threshold = float(self.calibrator.threshold)
        return build_predictions(probabilities).apply_ood_probability(unknown, threshold)

    def find_new(self, digests: Sequence[bytes]) -> np.ndarray:
        """Returns a mask of the images that are not in the run's target, if it stored those."""
        return np.array([digest not in self._known_digests for digest in digests], bool)

    @functools.cached_property
    def drift_reference(self) -> DriftReference:
        return DriftReference.from_calibrator(self.calibrator, self.class_count)

    @functools.cached_property
    def _known_digests(self) -> frozenset[bytes]:
        return frozenset(self.inductive.known_digests.tolist() if self.inductive else ())

    @functools.cached_property
    def _local_calibrator(self) -> Calibrator:
        """On this host's first device, since a host may predict alone."""
        return jax.device_put(jax.device_get(self.calibrator))

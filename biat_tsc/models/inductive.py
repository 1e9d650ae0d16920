"""The calibrator for images that a run has not seen. It runs on NumPy or JAX arrays alike.

Its parameters are aggregates over the run's images, so an export can hold all that `predict` uses.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from biat_tsc.ops.statistics import (
    MIN_RELIABILITY,
    AnyArray,
    mix_with_uniform,
    normalize_rows,
    sigmoid,
    softmax,
)

STORED_NAME = "inductive"  # In checkpoints and model.safetensors. Field names are stored too.
ATYPICAL_DISCOUNT = 0.25  # Of the confidence. A degraded image may have a wide margin, but wrongly.
VLM_MARGIN = 0.2  # The VLM decides the images whose margin under the backbone's probe is lower.
VLM_INVERSE_TEMPERATURE = 16  # From its probe's scores, which estimate one-hot labels, to logits.
EXCLUDED_SCORE = -1e9


class Probe(NamedTuple):
    """A linear classifier of unit vectors, and a logistic curve over its held-out margins."""

    kernel: AnyArray  # (D, C).
    bias: AnyArray  # (C,).
    slope: AnyArray
    intercept: AnyArray

    def compute_scores(self, unit_vectors: AnyArray) -> AnyArray:
        return unit_vectors @ self.kernel + self.bias

    def evaluate_curve(self, margins: AnyArray) -> AnyArray:
        return sigmoid(self.slope * margins + self.intercept)


class Subspace(NamedTuple):
    """The span of the inliers' leading principal axes, and limits on `compute_energy`."""

    basis: AnyArray  # (D, K).
    min_inlier_energy: AnyArray
    min_typical_energy: AnyArray
    temperature: AnyArray  # It softens both limits.

    def compute_probabilities(self, unit_vectors: AnyArray) -> list[AnyArray]:
        """Returns the (N,) probabilities that the vectors are OOD, and that they are atypical."""
        energy = compute_energy(unit_vectors, self.basis)
        limits = self.min_inlier_energy, self.min_typical_energy
        return [sigmoid((limit - energy) / self.temperature) for limit in limits]


class InductiveCalibrator(NamedTuple):
    """Gives the student's label of a new image its confidence and its OOD probability."""

    center: AnyArray  # (D,).
    subspace: Subspace
    ood_probe: Probe  # Of centered unit vectors. Its curve is the OOD probability.
    class_probe: Probe  # Its curve is the probability that a label is correct.
    vlm_probe: Probe | None = None  # Likewise, on both encoders' embeddings.

    def calibrate(
        self, embeddings: AnyArray, logits: AnyArray, vlm_embeddings: AnyArray = None
    ) -> tuple[AnyArray, AnyArray]:
        """Returns the (N, C) probabilities given that a class applies, and the (N,) OOD ones.

        Args:
            embeddings: Shape (N, D). The backbone's.
            logits: Shape (N, C). The student's.
            vlm_embeddings: Shape (N, V), for the accurate model. Only the rows that `needs_vlm`
                selects have an effect.
        """
        centered = normalize_rows(embeddings - self.center)
        is_far, is_atypical = self.subspace.compute_probabilities(centered)
        near_ood = self.ood_probe.evaluate_curve(self.ood_probe.compute_scores(centered)[:, 0])

        xp, margins = logits.__array_namespace__(), self._compute_margins(embeddings, logits)
        discount = 1 - ATYPICAL_DISCOUNT * is_atypical
        probabilities = _limit_confidence(
            logits, discount * self.class_probe.evaluate_curve(margins)
        )
        if vlm_embeddings is not None:
            assert self.vlm_probe
            x = xp.concat([normalize_rows(embeddings), normalize_rows(vlm_embeddings)], axis=1)
            scores = self.vlm_probe.compute_scores(x)
            correctness = self.vlm_probe.evaluate_curve(compute_margins(scores, scores))
            by_vlm = _limit_confidence(VLM_INVERSE_TEMPERATURE * scores, discount * correctness)
            probabilities = xp.where(margins[:, None] < VLM_MARGIN, by_vlm, probabilities)
        return probabilities, is_far + (1 - is_far) * near_ood

    def needs_vlm(self, embeddings: AnyArray, logits: AnyArray) -> AnyArray:
        """Returns the (N,) mask of the images that the accurate model passes to the VLM."""
        return self._compute_margins(embeddings, logits) < VLM_MARGIN

    def _compute_margins(self, embeddings: AnyArray, logits: AnyArray) -> AnyArray:
        return compute_margins(self.class_probe.compute_scores(normalize_rows(embeddings)), logits)


class Generalization(NamedTuple):
    """Leave-one-out measurements on the run's target, as fractions of its inliers."""

    agreement: float  # Of the fast model's labels with the run's.
    vlm_agreement: float = 0  # Of the accurate model's. 0 if there is none.
    vlm_fraction: float = 0  # The images that it passes to the VLM.


class InductiveModel(NamedTuple):
    """All that a run stores for new images."""

    calibrator: InductiveCalibrator
    generalization: Generalization
    known_digests: np.ndarray  # Of the run's target images, which keep the run's predictions.
    vlm_hash: str = ""  # Of the VLM's image tower, if there is a `vlm_probe`.

    def to_arrays(self) -> dict[str, Any]:
        fields = self.calibrator._asdict().items()
        arrays = {
            k: x._asdict() if isinstance(x, Probe | Subspace) else x
            for k, x in fields
            if x is not None
        }
        arrays["generalization"] = np.array(self.generalization, np.float32)
        arrays["known_digests"] = np.frombuffer(self.known_digests.astype("S16"), np.uint8)
        if self.vlm_hash:
            arrays["vlm_hash"] = np.frombuffer(self.vlm_hash.encode(), np.uint8)
        return {STORED_NAME: arrays}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self | None:
        """Returns None for a run without a calibrator, or of format 6 or earlier."""
        if not (stored := arrays.get(STORED_NAME)):
            return None
        probes = {k: Probe(**x) for k, x in stored.items() if k.endswith("_probe")}
        return cls(
            InductiveCalibrator(stored["center"], Subspace(**stored["subspace"]), **probes),
            Generalization(*stored["generalization"].tolist()),
            np.frombuffer(bytes(stored["known_digests"]), "S16"),
            bytes(stored.get("vlm_hash", b"")).decode(),
        )


def compute_margins(scores: AnyArray, logits: AnyArray) -> AnyArray:
    """Returns the score of each row's top class under `logits`, less the best other class's."""
    xp, is_top = logits.__array_namespace__(), logits == logits.max(1, keepdims=True)
    own, others = xp.where(is_top, scores, EXCLUDED_SCORE), xp.where(is_top, EXCLUDED_SCORE, scores)
    return own.max(1) - others.max(1)


def compute_energy(unit_vectors: AnyArray, basis: AnyArray) -> AnyArray:
    """Returns the length, from 0 to 1, of each vector's projection on an orthonormal `basis`."""
    return ((unit_vectors @ basis) ** 2).sum(1) ** 0.5


def _limit_confidence(logits: AnyArray, correctness: AnyArray) -> AnyArray:
    """Mixes softmax(logits) with the uniform distribution until its maximum is `correctness`."""
    probabilities, chance = softmax(logits), 1 / logits.shape[1]
    reliability = (correctness - chance) / (probabilities.max(1) - chance).clip(1e-6)
    return mix_with_uniform(probabilities, reliability.clip(MIN_RELIABILITY, 1))

"""Step 6 of `adapt`: calibrates the student, for the run's own images and for new ones."""

from typing import Any

import jax
import numpy as np

from biat_tsc.annotations import audit
from biat_tsc.features.encoder import ImageEncoder
from biat_tsc.inference.serialization import TrainedModel
from biat_tsc.labelers.base import PseudoLabels, VLMFeatures
from biat_tsc.labelers.calibration import FINE_TUNED_TEMPERATURE, fit_calibrator
from biat_tsc.labelers.inductive import fit_inductive_calibrator
from biat_tsc.labelers.label_noise import SourceIssues
from biat_tsc.models import siglip
from biat_tsc.models.calibrator import REJECT_ALL_THRESHOLD
from biat_tsc.models.inductive import InductiveModel
from biat_tsc.models.network import Weights
from biat_tsc.pipelines.inputs import RunInputs
from biat_tsc.pipelines.results import MODEL_THRESHOLD_KEY, build_classifier
from biat_tsc.pipelines.target_labels import embed_source


def can_add_vlm(inputs: RunInputs) -> bool:
    """Whether the VLM can join the student. An export has one input, so both take its pixels."""
    encoder, is_frozen = (
        inputs.experiment.encoder,
        inputs.experiment.evaluator.tables_hold_embeddings,
    )
    if inputs.metadata.fine_tuned or not (is_frozen and isinstance(encoder, ImageEncoder)):
        return False
    return encoder.preprocessing.resize == siglip.PREPROCESSING.resize


def calibrate_student(
    weights: Weights,
    labels: PseudoLabels,
    inputs: RunInputs,
    precision: float,
    issues: SourceIssues | None,
    vlm_features: VLMFeatures | None,
    vlm_hash: str,
) -> dict[str, Any]:
    """Returns both calibrators as attachments. An audit, if there is one, tests their threshold."""
    experiment, annotations = inputs.experiment, inputs.target_annotations
    fields = "embedding", "logits"
    target = experiment.evaluator.compute_outputs(weights, experiment.splits.target, fields)
    source = embed_source(experiment, weights, issues)
    arguments = target.embedding, target.logits, source, labels, precision
    temperature = FINE_TUNED_TEMPERATURE if inputs.metadata.fine_tuned else None
    calibrator = fit_calibrator(*arguments, annotations.is_training_label, temperature)
    calibrator = jax.device_get(calibrator)
    fitted = fit_inductive_calibrator(
        calibrator, np.asarray(target.embedding), labels, source, vlm_features
    )
    vlm_hash = vlm_hash if fitted[0].vlm_probe else ""
    attachments = InductiveModel(*fitted, experiment.splits.target.digests, vlm_hash).to_arrays()
    if (evidence := labels.diagnostics.evidence) and not evidence.is_sufficient:
        calibrator = calibrator._replace(threshold=np.asarray(REJECT_ALL_THRESHOLD, np.float32))
    if not len(annotations.audit_indices):
        return attachments | calibrator.to_arrays()
    predictions = build_classifier(
        inputs, TrainedModel(weights, calibrator, None)
    ).predict_from_output(target)
    predicted, confidences = predictions.labels, predictions.confidence
    own = np.asarray(calibrator.threshold, np.float32)
    threshold = audit.select_threshold(predicted, confidences, annotations, precision, float(own))
    audited = np.asarray(min(threshold, REJECT_ALL_THRESHOLD), np.float32)
    attachments[MODEL_THRESHOLD_KEY] = own
    return attachments | calibrator._replace(threshold=audited).to_arrays()

"""Assesses the quality of a run's labels, without using any test label."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from biat_tsc.annotations.audit import Audit
from biat_tsc.data.names import format_names
from biat_tsc.inference.predictions import Predictions
from biat_tsc.labelers.base import Diagnostics, Evidence
from biat_tsc.labelers.evidence import CONFIDENCE_LEVEL, MAX_CLASS_FRACTION, estimate_interval
from biat_tsc.runs.predictions import ACCEPT, STATUSES, UNKNOWN

# Accuracies and fractions are in percent.
MIN_GOOD_ACCURACY, MIN_RELIABLE_ACCURACY = 85, 75
MIN_GOOD_LOWER_BOUND = 75  # Of the accuracy's interval.
MAX_OOD_PERCENT = 25  # Above it, more OOD images are likely to have gone undetected.
MIN_SOURCE_ACCURACY = 80  # Below it, the classes may not be separable.
MIN_IMAGE_COUNT = 20  # On fewer images, teachers may agree by chance.
MIN_STORED_NAME_AGREEMENT = 0.75
NO_ASSESSMENT = dict.fromkeys(("estimated_accuracy", "accuracy_interval", "verdict"))
TEACHER_DESCRIPTIONS = {
    "source": "a linear probe on the backbone's features",
    "large": "a linear probe on SigLIP's features",
    "names": "SigLIP zero-shot from the class names",
}


def assess_quality(
    predictions: Predictions,
    diagnostics: Diagnostics | None,
    classes: Sequence[str],
    audit: Audit | None = None,
    annotated_fraction: float = 0,
    has_source: bool = True,
) -> dict[str, Any]:
    """Returns the entries of results.json for the estimated accuracy, the verdict and its reasons.

    Args:
        predictions: The target's, with the annotations applied.
        diagnostics: The labeler's. Without them, the estimate and the verdict are None.
        classes: The class names.
        audit: If given, its accuracy replaces the estimate from the confidences.
        annotated_fraction: The fraction of the images whose labels are annotations.
        has_source: False if the run has only class names.
    """
    if diagnostics is None or predictions.unknown is None or predictions.status is None:
        return dict(NO_ASSESSMENT)
    # A run of format 4 or earlier has only the agreement of the names, if they had any weight.
    has_names = diagnostics.teacher_agreement.get("names", 0) >= MIN_STORED_NAME_AGREEMENT
    evidence = diagnostics.evidence or Evidence(has_names=bool(has_names))
    warnings = [
        *_generate_warnings(predictions, diagnostics, evidence.has_annotations or bool(audit))
    ]
    if audit:
        estimate, (low, high) = audit.accuracy, audit.interval
        details = [*_describe_audit(audit, predictions)]
    else:
        estimate = predictions.estimated_accuracy
        low, high = estimate_interval(estimate, annotated_fraction, evidence)
        details = [
            f"Between {low}% and {high}% of the labels are right, nine times in ten.",
            *_describe_evidence(evidence),
        ]
        if not evidence.prefers_fine_tuned:
            details += _describe_agreement(diagnostics.teacher_agreement)
        if not evidence.is_sufficient:
            warnings.insert(0, _describe_missing_evidence(diagnostics.evidence, has_source))
    reasons = [*warnings, *details]
    counts = np.bincount(predictions.labels[predictions.status != UNKNOWN], minlength=len(classes))
    if absent := [classes[index] for index in np.flatnonzero(counts == 0).tolist()]:
        reasons.append(f"No image was assigned to the class {format_names(absent)}.")
    is_good = estimate >= MIN_GOOD_ACCURACY and low >= MIN_GOOD_LOWER_BOUND and not warnings
    is_unreliable = estimate < MIN_RELIABLE_ACCURACY
    return {
        "estimated_accuracy": estimate,
        "accuracy_interval": [low, high],
        "verdict": "good" if is_good else "unreliable" if is_unreliable else "check",
        "reasons": reasons,
        "statuses": count_statuses(predictions),
        "audit": audit and audit.to_json(),
    }


def count_statuses(predictions: Predictions) -> dict[str, int]:
    return {status: int(np.sum(predictions.status == status)) for status in STATUSES}


def _generate_warnings(
    predictions: Predictions, diagnostics: Diagnostics, is_measured: bool
) -> Iterator[str]:
    """Yields what rules out the verdict `good`. `is_measured`: annotations tested the labels."""
    image_count = len(predictions.labels)
    if (percent := 100 * count_statuses(predictions)[UNKNOWN] / image_count) > MAX_OOD_PERCENT:
        yield (
            f"{percent:.0f}% of the images look like none of the classes (status `unknown`). "
            "Other out-of-distribution images may have been given a label."
        )
    if is_measured:
        return
    accuracy = diagnostics.source_accuracy
    if accuracy is not None and (accuracy := 100 * accuracy) < MIN_SOURCE_ACCURACY:
        yield (
            "The source has too few images, or its classes are too similar, to show that they are "
            f"separable: the best teacher is expected to get {accuracy:.0f}% of its images right."
        )
    if (fraction := np.bincount(predictions.labels).max() / image_count) > MAX_CLASS_FRACTION:
        yield f"{fraction:.0%} of the images were given one class. Check that this is plausible."
    if image_count < MIN_IMAGE_COUNT:
        yield f"The target has only {image_count} images, which is too few for a reliable estimate."


def _describe_missing_evidence(evidence: Evidence | None, has_source: bool) -> str:
    if evidence is None:
        return (
            "An earlier release made these labels, and did not test whether the classes look the "
            "same in the target. Label ten images to verify this."
        )
    claim = "the classes look the same in the target as in the source"
    return (
        f"Nothing shows that {claim if has_source else 'the class names describe these images'}, "
        "so the labels may all be wrong and none is accepted. "
        f"Label ten {'more ' * bool(evidence.annotation_count)}images to verify this."
    )


def _describe_evidence(evidence: Evidence) -> Iterator[str]:
    if evidence.fine_tuned_weight:
        preferred = "fine-tuned network" if evidence.prefers_fine_tuned else "frozen backbone"
        yield (
            "A fine-tuned network and the frozen backbone's teachers disagree on "
            f"{evidence.disagreement:.0%} of the images. The labels follow the {preferred}."
        )
    if count := evidence.annotation_count:
        yield (
            f"On its own, the model had {evidence.confirmed_count:,} of the {count:,} annotated "
            "images right. The labels and the estimate have learned from them."
        )
    if evidence.has_names:
        yield "The class names describe the source's images, and agree with the target's labels."
    if evidence.has_no_shift:
        yield "The target's images closely resemble those of their class in the source."


def _describe_audit(audit: Audit, predictions: Predictions) -> Iterator[str]:
    low, high = audit.interval
    yield (
        f"In an audit of {audit.image_count:,} random images, the model was right on "
        f"{audit.correct_count:,} of the {audit.labeled_count:,} that have a class "
        f"({audit.sample_accuracy:.1f}%)."
    )
    yield (
        f"With the annotations applied, about {audit.accuracy:.1f}% of the target's labels "
        f"are right: between {low:.1f}% and {high:.1f}%, with "
        f"{100 * CONFIDENCE_LEVEL:.0f}% confidence."
    )
    if count := audit.skipped_count:
        yield f"{count:,} skipped images widen that interval until they are annotated."
    if (predictions.confidence[predictions.status == ACCEPT] == 1).all():
        yield "The audit could not confirm the precision, so only annotated images are accepted."


def _describe_agreement(agreement: Mapping[str, float]) -> Iterator[str]:
    if not agreement:
        return
    rates = (
        f"{TEACHER_DESCRIPTIONS.get(name, name)}, {100 * agreement[name]:.0f}%"
        for name in dict.fromkeys([*TEACHER_DESCRIPTIONS, *agreement])
        if name in agreement
    )
    yield (
        "Agreement of each teacher alone with the labeler's result, on the images that all "
        f"teachers scored: {'; '.join(rates)}."
    )
    if "large" in agreement and "names" not in agreement:
        yield "The class names were not used, since they do not describe the source's images."

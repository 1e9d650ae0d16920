"""Steps 3 and 4 of `adapt`: the target's labels, from the labeler, fine-tuning and annotations."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from biat_tsc.annotations.correction import AnnotationModel
from biat_tsc.data.class_descriptions import describe_classes
from biat_tsc.features.extraction import FeatureSplits
from biat_tsc.features.vlm import VLMEncoder
from biat_tsc.labelers.base import (
    LabeledFeatures,
    Labeler,
    LabelerInputs,
    PseudoLabels,
    VLMFeatures,
    complete_labels,
)
from biat_tsc.labelers.label_noise import SourceIssues, find_source_issues
from biat_tsc.models.network import Weights
from biat_tsc.pipelines import correction, fine_tuning
from biat_tsc.pipelines.fine_tuning.tuner import FineTunedNetwork, FineTuner
from biat_tsc.pipelines.inputs import RunInputs
from biat_tsc.pipelines.source_free import store_source
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.training.build import Experiment
from biat_tsc.utils import devices

log = logging.getLogger(__name__)


class TargetLabels(NamedTuple):
    labels: PseudoLabels
    issues: SourceIssues | None
    vlm_features: VLMFeatures | None = None
    network: FineTunedNetwork | None = None  # Set if it is to replace the run's backbone.


def label_target(
    inputs: RunInputs,
    labeler: Labeler,
    vlm: VLMEncoder | None,
    weights: Weights,
    directory: RunDirectory,
) -> TargetLabels:
    """Labels the target from the backbone's embeddings under `weights`."""
    experiment, annotations = inputs.experiment, inputs.target_annotations

    # 3. Infer the pseudo-labels, without the source's wrong labels.
    features, issues = prepare_labeler_inputs(inputs, labeler, vlm, weights, directory)
    labels = complete_labels(labeler.infer_labels(features), features, get_float_dtype())
    if not inputs.metadata.is_labeler:
        return TargetLabels(labels.pad_classes(experiment.network.classes), issues)

    # 4. Test them against independent evidence, fine-tune if there is none, and apply annotations.
    ood = experiment.evaluator.compute_embeddings(weights, experiment.splits.ood)
    model, network = correction.build_annotation_model(labeler, features, labels, ood), None
    tuner = FineTuner(experiment, _exclude_wrong_labels(experiment, issues).source, directory)
    if fine_tuning.should_fine_tune(tuner, model.evidence):
        model, network = _add_fine_tuned_teacher(model, tuner, issues)
    labels = correction.apply_annotations(labeler, features, labels, model, annotations)
    if devices.is_leader():
        model.save(directory)

    evidence = labels.diagnostics.evidence
    if not (network and evidence and evidence.prefers_fine_tuned):
        return TargetLabels(labels, issues, features.vlm)
    if evidence.has_annotations:
        network = tuner.train_with_annotations(network, labels, annotations.is_training_label)
        labels = correction.apply_predictions(labels, network.probabilities)
    return TargetLabels(labels, issues, network=network)


def prepare_labeler_inputs(
    inputs: RunInputs,
    labeler: Labeler,
    vlm: VLMEncoder | None,
    weights: Weights,
    directory: RunDirectory,
) -> tuple[LabelerInputs, SourceIssues | None]:
    """Finds the source's wrong labels, embeds the rest, and stores that source in the run."""
    experiment, annotations = inputs.experiment, inputs.target_annotations
    source = embed_source(experiment, weights)
    is_stored = experiment.splits.stored_source is not None  # Its wrong labels were left out.
    issues = find_source_issues(source) if source and not is_stored else None
    features = build_labeler_inputs(labeler, vlm, experiment, weights, issues)
    positions = np.flatnonzero(~issues.is_excluded) if issues else experiment.splits.source.indices
    tower = (vlm.build_image_encoder(), features.vlm) if vlm and features.vlm else None
    store_source(directory, experiment, positions, annotations, tower)
    return features, issues


def _add_fine_tuned_teacher(
    model: AnnotationModel, tuner: FineTuner, issues: SourceIssues | None
) -> tuple[AnnotationModel, FineTunedNetwork]:
    network, comparison = tuner.train_teacher()
    is_preferred = comparison.prefers_fine_tuned
    message = "Without annotations, the %s is preferred."
    log.info(message, "fine-tuned network" if is_preferred else "frozen backbone")
    experiment = replace(tuner.experiment, splits=network.splits)
    features = _embed_splits(experiment, {}, issues)
    arguments = features, network.probabilities, network.splits.ood.take(), is_preferred
    return correction.add_fine_tuned_teacher(model, *arguments), network


def build_labeler_inputs(
    labeler: Labeler,
    vlm: VLMEncoder | None,
    experiment: Experiment,
    weights: Weights,
    issues: SourceIssues | None,
) -> LabelerInputs:
    """Returns the backbone's embeddings under `weights`, and the VLM's."""
    inputs = _embed_splits(experiment, weights, issues)
    if not vlm:
        return inputs
    subset = labeler.select_vlm_subset(inputs, vlm.max_images)
    splits = _exclude_wrong_labels(experiment, issues)
    texts = describe_classes(experiment.config.data, splits.source_classes)
    return inputs._replace(vlm=vlm.extract_features(splits, subset, texts))


def embed_source(
    experiment: Experiment, weights: Weights, issues: SourceIssues | None = None
) -> LabeledFeatures | None:
    """Returns the source's embeddings, without the samples that `issues` excludes."""
    splits = _exclude_wrong_labels(experiment, issues)
    if not len(splits.source):
        return None
    embeddings = experiment.evaluator.compute_embeddings(weights, splits.source)
    return LabeledFeatures(embeddings, splits.source.labels, splits.source_ids)


def get_float_dtype() -> Any:
    return jax.dtypes.canonicalize_dtype(float)


def _embed_splits(
    experiment: Experiment, weights: Weights, issues: SourceIssues | None
) -> LabelerInputs:
    splits, embed = experiment.splits, experiment.evaluator.compute_embeddings
    return LabelerInputs(
        classes=splits.source_classes,
        target=embed(weights, splits.target),
        source=embed_source(experiment, weights, issues),
        shots=LabeledFeatures(embed(weights, splits.shots), splits.shots.labels),
    )


def _exclude_wrong_labels(experiment: Experiment, issues: SourceIssues | None) -> FeatureSplits:
    splits = experiment.splits
    return replace(splits, source=splits.source.select(~issues.is_excluded)) if issues else splits

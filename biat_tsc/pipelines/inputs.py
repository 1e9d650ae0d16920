"""Loads a run's inputs in two stages: the data's index, and then its features and annotations."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from biat_tsc import methods
from biat_tsc.annotations import merge
from biat_tsc.annotations.annotation import (
    Annotation,
    TargetAnnotations,
    format_fingerprint,
    hash_target,
    resolve_labels,
)
from biat_tsc.annotations.merge import AnnotationHistory
from biat_tsc.config.fields import Config, copy_config, parse_embedding_dim
from biat_tsc.data.classes import Classes, warn_of_new_classes, warn_of_respellings
from biat_tsc.data.dataset import Splits, Storage
from biat_tsc.data.splits import load_splits
from biat_tsc.features import build
from biat_tsc.features.encoder import Encoder, ImageEncoder
from biat_tsc.features.extraction import check_input_kinds, encode_splits, extract_splits
from biat_tsc.features.vlm import pin_vlm_source
from biat_tsc.models.hub import WEIGHTS_FILES, pin_source
from biat_tsc.pipelines.source_free import load_splits_with_fallback
from biat_tsc.runs.directory import RunDirectory, RunMetadata
from biat_tsc.training.build import Experiment
from biat_tsc.utils import devices
from biat_tsc.utils.cache import compute_cache_key
from biat_tsc.utils.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunData:
    """What is known before any image is decoded."""

    config: Config
    splits: Splits[Storage]
    history: AnnotationHistory
    is_labeler: bool
    stored: RunMetadata | None  # Of the run that is being resumed, updated or reopened.


@dataclass(frozen=True, eq=False)
class RunInputs:
    experiment: Experiment
    metadata: RunMetadata
    annotations: Mapping[str, Annotation]  # Of target images, by fingerprint.
    target_annotations: TargetAnnotations  # The same, as arrays in the target's order.
    history: AnnotationHistory


def load_data(
    config: Config,
    history: AnnotationHistory,
    stored: RunMetadata | None,
    is_labeler: bool,
    directory: RunDirectory | None = None,
    is_source_optional: bool = False,
) -> RunData:
    """Lists and validates the data. `config` has every default written in."""
    build.split_backbone(config)  # Errors in the model's fields are the fastest to detect.
    classes = stored.classes if stored else ()
    arguments = config.data, config.seed, classes, history.labels, is_labeler
    load = functools.partial(load_splits, *arguments, devices.run_on_leader_first)
    splits = load_splits_with_fallback(config, directory, is_source_optional, load)
    check_input_kinds(splits, parse_embedding_dim(config.model.backbone))
    return RunData(config, splits, history, is_labeler, stored)


def load_training_data(
    config: Config, history: AnnotationHistory, directory: RunDirectory | None
) -> RunData:
    """Like `load_data`, but also checks that training can start, and pins the weights' commits."""
    stored = directory.find_metadata() if directory else None
    data = load_data(config, history, stored, methods.is_labeler(config.method), directory)
    if not (config.data.source or methods.is_labeler(config.method)):
        raise UserError(f"{config.method} needs a source, but only class names are given.")
    if methods.get_traits(config.method).needs_shots and not len(data.splits.shots):
        raise UserError(
            f"{config.method} needs some labeled target images: pass --config.data.shots=1 or 3, "
            "or --labeled=DIR to adapt."
        )
    if config.selection == "validation" and not len(data.splits.validation):
        raise UserError(
            "There are no validation images to choose a step with: pass --config.selection=last, "
            "or --config.data.validation=3 beside some shots."
        )
    return replace(data, config=pin_revisions(config, stored.config if stored else config))


def extract_features(data: RunData, encoder: Encoder | None = None) -> RunInputs:
    """Extracts the features, and then matches the annotations to the target by content.

    Args:
        data: The listed data.
        encoder: A stored run's. By default it is built from the pretrained weights.
    """
    config, history, stored = data.config, data.history, data.stored
    encoder = encoder or build.build_encoder(config)
    splits = extract_splits(data.splits, encoder, stored.scales if stored else {})

    annotations: dict[str, Annotation] = {}
    if config.data.labeled or history.labels:
        annotations = merge.merge_annotations(config, splits, history, data.is_labeler)
        if data.is_labeler:
            splits = merge.remove_annotated(splits, annotations)
            if not any(map(len, (splits.shots, splits.ood, splits.validation))):
                config = merge.clear_labeled(config)  # The run stores all that the file held.
    labels = {fingerprint: annotation.label for fingerprint, annotation in annotations.items()}
    digests, classes = splits.target.digests, Classes(splits.classes)
    if labels:
        log.info("%s target images have annotations.", f"{len(labels):,}")
    warn_of_respellings(labels.values(), classes)
    warn_of_new_classes(splits.classes, len(splits.source_classes))
    audit_sample = history.load_audit_sample(hash_target(digests))
    if max(audit_sample, default=-1) >= len(digests):  # `eval` was given another target.
        audit_sample = {}
    class_indices = resolve_labels(labels, map(format_fingerprint, digests), classes)
    target_annotations = TargetAnnotations(digests, class_indices, audit_sample, classes)

    audited = {index: audit_sample[index] for index in target_annotations.held_out_indices.tolist()}
    split_hash = splits.hash_splits()
    if annotations and data.is_labeler:  # They are in no split.
        split_hash = compute_cache_key(split_hash, class_indices.tolist(), [*audited]).hex()
    metadata = RunMetadata(
        config,
        splits.classes,
        split_hash,
        encoder.weights_hash,
        splits.scales,
        splits.hash_source(),
        labels,
        audited,
        migrated_fields=stored.migrated_fields if stored else (),
        is_labeler=data.is_labeler,
    )
    network = build.build_network(config, len(splits.classes))
    retained_fields = ("logits", "embedding") if data.is_labeler else ("logits",)
    experiment = Experiment(config, splits, encoder, network, retained_fields)
    return RunInputs(experiment, metadata, annotations, target_annotations, history)


def check_stored_source(inputs: RunInputs) -> None:
    """Raises `UserError` if a run is to train on a stored source that it cannot read."""
    splits = inputs.experiment.splits
    if len(splits.whole_source) and not len(splits.source):
        raise UserError(
            "Without the source's images, a run needs the frozen, cached backbone that embedded "
            "them: the same model.backbone, model.weights, data.resize and data.crop, with "
            "model.freeze=all. Otherwise, pass the images."
        )


def replace_backbone(inputs: RunInputs, metadata: RunMetadata, encoder: Encoder) -> RunInputs:
    """Returns `inputs` as the embeddings of `encoder`, which `metadata.fine_tuned` describes."""
    assert isinstance(encoder, ImageEncoder)
    config, experiment = metadata.classifier_config, inputs.experiment
    splits = encode_splits(experiment.splits, encoder)
    network = build.build_network(config, len(splits.classes))
    experiment = Experiment(config, splits, encoder, network, experiment.retained_fields)
    return replace(inputs, experiment=experiment, metadata=metadata)


def load_experiment(config: Config) -> Experiment:
    """Loads the data and the networks of `config` without a run directory."""
    return extract_features(load_training_data(config, AnnotationHistory(), None)).experiment


def pin_revisions(config: Config, stored_config: Config) -> Config:
    """Returns `config` with its weights as OWNER/NAME@COMMIT, at the commits of `stored_config`.

    A host with an empty cache can then resume the run.
    """
    pinned, model, stored_model = copy_config(config), config.model, stored_config.model
    if build.split_backbone(config)[0].signature:  # A plugin may not parse @COMMIT.
        source = build.get_weights_source(config)
        pinned_source = pin_source(
            source, stored_model.weights, *WEIGHTS_FILES, field="model.weights"
        )
        if pinned_source != source:
            pinned.model.weights = pinned_source
    if model.large_teacher and methods.uses_vlm(config.method):
        pinned.model.large_teacher_weights = pin_vlm_source(
            model.large_teacher_weights, stored_model.large_teacher_weights
        )
    return pinned

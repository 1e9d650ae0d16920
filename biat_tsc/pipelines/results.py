"""The outcome of a run: its classifier, its predictions and the contents of results.json."""

import functools
import importlib.metadata
import platform
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from biat_tsc.annotations.audit import estimate_accuracy
from biat_tsc.annotations.correction import AnnotationModel
from biat_tsc.annotations.kernel import compute_kernel_features
from biat_tsc.annotations.posteriors import build_posterior
from biat_tsc.features.table import FeatureDataset
from biat_tsc.inference.classifier import Classifier
from biat_tsc.inference.model_choice import AUTO, describe_models
from biat_tsc.inference.predictions import Predictions
from biat_tsc.inference.serialization import TrainedModel
from biat_tsc.labelers.base import Diagnostics, Evidence
from biat_tsc.labelers.label_noise import SourceIssues
from biat_tsc.models.network import Output, Weights
from biat_tsc.pipelines.inputs import RunInputs
from biat_tsc.pipelines.quality import NO_ASSESSMENT, assess_quality, count_statuses
from biat_tsc.pipelines.source_issues import describe_source_issues
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.runs.migration import FORMAT_VERSION
from biat_tsc.runs.predictions import Prediction
from biat_tsc.runs.target_snapshot import TargetSnapshot
from biat_tsc.training.build import Experiment
from biat_tsc.training.checkpoints import Checkpoint
from biat_tsc.training.evaluation import compute_accuracy, get_accuracy_key
from biat_tsc.utils import __version__, devices
from biat_tsc.utils.parallel import run_with_one_lapack_thread

DIAGNOSTICS_KEY = "findings"  # In a checkpoint's attachments.
MODEL_THRESHOLD_KEY = "model_threshold"  # Likewise, after an audit: the threshold without it.
COUNTED_SPLITS = ("shots", "target", "validation", "test")
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


def build_classifier(inputs: RunInputs, trained: TrainedModel) -> Classifier:
    experiment = inputs.experiment
    return Classifier(inputs.metadata, experiment.encoder, experiment.network, *trained)


@dataclass(frozen=True, eq=False)
class Outcome:
    """Each property is computed on first use, and all hosts must use it together."""

    inputs: RunInputs
    checkpoint: Checkpoint

    @property
    def experiment(self) -> Experiment:
        return self.inputs.experiment

    @property
    def weights(self) -> Weights:
        return self.checkpoint.selection.classifiers["output"]

    @functools.cached_property
    def classifier(self) -> Classifier:
        trained = TrainedModel.from_attachments(self.weights, self.checkpoint.attachments)
        return build_classifier(self.inputs, trained)

    @property
    def diagnostics(self) -> Diagnostics | None:
        """The labeler's, once the run is calibrated."""
        arrays = self.checkpoint.attachments.get(DIAGNOSTICS_KEY, {})
        return Diagnostics.from_arrays(arrays) if self.classifier.calibrator else None

    @property
    def source_issues(self) -> SourceIssues | None:
        return SourceIssues.from_arrays(self.checkpoint.attachments)

    @functools.cached_property
    def target_output(self) -> Output:
        return self._compute_outputs(self.experiment.splits.target)

    @functools.cached_property
    def model_predictions(self) -> Predictions:
        """The classifier's own predictions for the target."""
        return self.classifier.predict_from_output(self.target_output)

    @functools.cached_property
    def predictions(self) -> Predictions:
        """The same, with each annotated image given its annotation."""
        return self.model_predictions.apply_annotations(self.inputs.target_annotations.labels)

    @functools.cached_property
    def results(self) -> dict[str, Any]:
        """The contents of results.json."""
        predictions, classes = self.model_predictions, self.inputs.metadata.classes
        annotations = self.inputs.target_annotations
        audit = estimate_accuracy(predictions.labels, annotations)
        fraction = annotations.is_annotated.mean()
        has_source = bool(self.inputs.metadata.config.data.source)
        arguments: Any = self.predictions, self.diagnostics, classes, audit, fraction, has_source
        assessment = assess_quality(*arguments)
        if (inductive := self.classifier.inductive) and self.diagnostics:
            evidence = self.diagnostics.evidence or Evidence()
            evidence = evidence._replace(annotation_count=evidence.annotation_count or bool(audit))
            encoder = self.experiment.encoder
            arguments = assessment["estimated_accuracy"], evidence, (encoder.shapes, self.weights)
            assessment["new_images"] = describe_models(inductive, *arguments)
        return self._build_results(assessment)

    def compute_results_on_other_data(self) -> dict[str, Any]:
        """Returns `results` without the verdict and the audit, which describe the run's own data.

        `statuses` counts the test images, or the target's if none has a label.
        """
        splits, classifier = self.experiment.splits, self.classifier
        assessment: dict[str, Any] = dict(NO_ASSESSMENT)
        if classifier.calibrator:
            dataset = splits.test if len(splits.test) else splits.target
            arguments = self._compute_outputs(dataset), dataset.digests.tolist()
            assessment["statuses"] = count_statuses(classifier.predict_from_output(*arguments))
        return self._build_results(assessment)

    def list_predictions(self) -> list[Prediction]:
        """Returns one for each target image, readable or not, in the listed order."""
        splits = self.experiment.splits
        target, names = splits.target, splits.target.table.names
        rows = self.predictions.iterate_rows(target.names, splits.classes)
        by_index = dict(zip(target.indices.tolist(), rows, strict=True))
        indices = splits.listed_target_indices.tolist()
        return [by_index.get(index) or Prediction(names[index]) for index in indices]

    def build_snapshot(self) -> TargetSnapshot:
        splits, predictions = self.experiment.splits, self.model_predictions
        calibrator = self.classifier.calibrator
        assert calibrator
        return TargetSnapshot(
            splits.target.names,
            splits.target.digests,
            build_posterior(predictions.probabilities, np.asarray(predictions.unknown)),
            float(self.checkpoint.attachments.get(MODEL_THRESHOLD_KEY, calibrator.threshold)),
        )

    def build_annotation_model(self) -> AnnotationModel:
        """Replaces a run's lost one. The student has already learned the run's annotations."""
        embeddings, p = self.target_output.embedding, self.model_predictions.probabilities
        features = run_with_one_lapack_thread(
            compute_kernel_features, embeddings, embeddings[:0], None, p
        )
        posterior, labels = self.build_snapshot().posterior, np.zeros(0, int)
        evidence = (self.diagnostics and self.diagnostics.evidence) or Evidence()
        return AnnotationModel(np.asarray(features), posterior, labels, evidence)

    def build_standalone_classifier(self, directory: RunDirectory) -> Classifier:
        """Returns what `Classifier.load` would."""
        encoder = self.experiment.encoder.load_into_memory()
        classifier = replace(self.classifier, encoder=encoder, results=self.results)
        return classifier.select_model(directory, AUTO)

    def _compute_outputs(self, dataset: FeatureDataset) -> Output:
        fields = ["logits", "embedding"] if self.classifier.calibrator else ["logits"]
        return self.experiment.evaluator.compute_outputs(self.weights, dataset, fields)

    def _build_results(self, assessment: Mapping[str, Any]) -> dict[str, Any]:
        experiment, metadata = self.experiment, self.inputs.metadata
        config, splits, selection = metadata.config, experiment.splits, self.checkpoint.selection
        predicted = predict_test_labels(experiment, selection.classifiers)
        labels, output = splits.test.labels, predicted["output"]
        is_unseen = ~np.isin(splits.test.digests, splits.validation.digests)
        class_accuracy = {
            name: compute_accuracy(output[labels == n], labels[labels == n])
            for n, name in enumerate(splits.classes)
        }
        scores = [score for score in class_accuracy.values() if score is not None]
        confusion = np.zeros((len(splits.classes),) * 2, int)
        np.add.at(confusion, (labels, output), 1)
        return {
            "method": config.method,
            "source": config.data.source,
            "target": config.data.target,
            "crop": config.data.crop,
            **{get_accuracy_key(k): compute_accuracy(x, labels) for k, x in predicted.items()},
            **assessment,
            "answers": int(self.inputs.target_annotations.is_annotated.sum()),
            "mean_class_accuracy": float(np.mean(scores)) if scores else None,
            "accuracy_without_validation": compute_accuracy(output[is_unseen], labels[is_unseen]),
            "step": selection.step,
            "selection": config.selection,
            "validation_accuracy": selection.validation_accuracy,
            "class_accuracy": class_accuracy,
            # Sparse, as [true, predicted, count]: there may be thousands of classes.
            "confusion": np.c_[np.argwhere(confusion), confusion[confusion > 0]].tolist(),
            "images": {"source": len(splits.whole_source)}
            | {name: len(getattr(splits, name)) for name in COUNTED_SPLITS},
            "sources": splits.describe_sources(),
            "unreadable": splits.unreadable,
            "notes": [*splits.notes, *describe_source_issues(self.source_issues)],
            "preset": config.origin.preset,
            "departures": _list_overrides(experiment),
            "batch_size": experiment.batch_size,
            "split_hash": metadata.split_hash,
            "weights": experiment.encoder.origin,
            "weights_hash": metadata.weights_hash,
            "fine_tuned": bool(metadata.fine_tuned),
            "devices": devices.describe_devices(),
            "versions": {"biat_tsc": __version__, "python": platform.python_version()}
            | {name: importlib.metadata.version(name) for name in LIBRARIES},
            "format_version": FORMAT_VERSION,
        }


def predict_test_labels(
    experiment: Experiment, classifiers: Mapping[str, Weights]
) -> dict[str, np.ndarray]:
    """Returns each classifier's labels, and its ten-crop labels if `data.ten_crop` applies."""
    data, test, evaluator = experiment.config.data, experiment.splits.test, experiment.evaluator
    items = sorted(classifiers.items())
    labels = {name: evaluator.compute_logits(weights, test).argmax(-1) for name, weights in items}
    if data.ten_crop and evaluator.tables_hold_images:
        for name, weights in items:
            key = "ten_crop" if name == "output" else f"{name}_ten_crop"
            labels[key] = evaluator.predict_ten_crop(weights, test, data.resize - data.crop)
    return labels


def _list_overrides(experiment: Experiment) -> list[dict[str, Any]]:
    """Returns the config's overrides of its preset, with `batch_size` as it was rounded."""
    config = experiment.config
    overrides = {entry["field"]: entry for entry in config.origin.departures}
    if experiment.batch_size != config.batch_size:
        unrounded = overrides.pop("batch_size", {"preset": config.batch_size})
        overrides["batch_size"] = {
            "field": "batch_size",
            "preset": unrounded["preset"],
            "run": experiment.batch_size,
            "why": "rounded up to the devices",
        }
    return [*overrides.values()]

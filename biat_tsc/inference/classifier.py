"""The classifier: the one path from images to embeddings, probabilities and labels."""

import functools
import logging
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from biat_tsc.annotations.annotation import format_fingerprint, resolve_labels
from biat_tsc.data.classes import Classes
from biat_tsc.features.build import build_encoder, build_network
from biat_tsc.features.encoder import Encoder, ImageEncoder, pad_rows
from biat_tsc.inference import serialization
from biat_tsc.inference.calibration import Calibration
from biat_tsc.inference.inputs import Images, Item, encode_items, get_item_name, load_images
from biat_tsc.inference.model_choice import ACCURATE, AUTO, FAST, MODELS, get_default_model
from biat_tsc.inference.predictions import Predictions, build_predictions
from biat_tsc.inference.serialization import TrainedModel
from biat_tsc.inference.summary import DRIFT_WARNING, BatchSummary
from biat_tsc.models.calibrator import Calibrator
from biat_tsc.models.inductive import InductiveModel
from biat_tsc.models.lora import merge_adapters, remove_adapters
from biat_tsc.models.network import Network, Output, Weights
from biat_tsc.ops.statistics import softmax
from biat_tsc.runs import directory as run_files
from biat_tsc.runs import resume_checks
from biat_tsc.runs.directory import RunDirectory, RunMetadata
from biat_tsc.runs.migration import migrate_config
from biat_tsc.runs.predictions import Prediction
from biat_tsc.utils import devices
from biat_tsc.utils.atomic import stage_directory
from biat_tsc.utils.errors import UserError, check_choice
from biat_tsc.utils.paths import is_remote

log = logging.getLogger(__name__)


class ImageGroup(NamedTuple):
    """A group of inputs. `digests` and `output` cover only the readable ones."""

    items: list[Item]
    is_readable: list[bool]
    digests: list[bytes]
    output: Output


@dataclass(frozen=True, eq=False)
class Classifier:
    """A trained classifier, as `adapt` and `load` return it.

    Its methods take files, directories, Pillow images, uint8 arrays and tables, singly or in an
    iterable. The classifier of a run on embeddings takes embeddings.

    Attributes:
        results: The contents of the run's results.json.
    """

    metadata: RunMetadata
    encoder: Encoder = field(repr=False)
    network: Network = field(repr=False)
    weights: Weights = field(repr=False)
    calibrator: Calibrator | None = field(default=None, repr=False)
    inductive: InductiveModel | None = field(default=None, repr=False)
    results: Mapping[str, Any] = field(default_factory=dict, repr=False)
    vlm: ImageEncoder | None = field(default=None, repr=False)  # Set for the accurate model.

    @classmethod
    def load(cls, workdir: str | os.PathLike[str], model: str = AUTO, lazy: bool = False) -> Self:
        """Loads the classifier of a finished run.

        Args:
            workdir: The run's directory, or one that `save` has written.
            model: For new images: "fast", "accurate", or "auto" for the run's default.
            lazy: Whether the VLM's weights stay in their file until an image needs them.

        Returns:
            The classifier, with its weights in memory.

        Raises:
            UserError: If `workdir` holds no finished run, if its weights are damaged, or if it
                lacks `model`.
        """
        check_choice("model", model, MODELS)
        directory = RunDirectory(workdir)
        metadata = directory.load_metadata()
        devices.enable_compilation_cache()
        trained = serialization.load_weights(directory)
        weights, calibrator = jax.device_put(trained[:2])
        network = build_network(metadata.classifier_config, len(metadata.classes))
        is_finished = directory.has_file(run_files.RESULTS_FILE)
        results = directory.read_json(run_files.RESULTS_FILE) if is_finished else {}
        encoder = serialization.load_encoder(directory, metadata).load_into_memory()
        classifier = cls(
            metadata, encoder, network, weights, calibrator, trained.inductive, results
        )
        return classifier.select_model(directory, model, lazy)

    def select_model(self, directory: RunDirectory, model: str, lazy: bool = False) -> Self:
        """Returns this classifier as `model`, with the VLM's weights from its run's `directory`."""
        if (get_default_model(self.inductive) if model == AUTO else model) == FAST:
            return replace(self, vlm=None)
        if not (self.inductive and (weights_hash := self.inductive.vlm_hash)):
            raise UserError(
                f"{directory.path} has only the fast model. The accurate one needs `adapt` with "
                "the vision-language model, beside a frozen backbone of the same image size."
            )
        try:
            vlm = serialization.load_vlm(directory, self.metadata.config.model, weights_hash)
            vlm = vlm if lazy else vlm.load_into_memory()
        except UserError as error:
            if model != AUTO or directory.has_file(run_files.VLM_WEIGHTS_FILE):
                raise type(error)(f"{error} The fast model does not need that file.") from error
            log.warning("Using the fast model, which is less accurate on new images: %s", error)
            return replace(self, vlm=None)
        assert isinstance(self.encoder, ImageEncoder)  # Both take the same pixels, as in an export.
        tower = vlm.backbone.replace_preprocessing(resample=self.encoder.preprocessing.resample)
        return replace(self, vlm=replace(vlm, backbone=tower))

    def save(self, workdir: str | os.PathLike[str]) -> None:
        """Writes all that `load` needs, atomically.

        Args:
            workdir: The output directory, which is created if necessary.

        Raises:
            UserError: If `workdir` holds another run.
        """
        directory = RunDirectory(workdir)

        def select_replaced(names: set[str]) -> set[str]:
            resume_checks.check_same_run(directory, self.metadata)
            weights = (
                run_files.MODEL_FILE,
                run_files.FROZEN_WEIGHTS_FILE,
                run_files.VLM_WEIGHTS_FILE,
            )
            return {run_files.CONFIG_FILE, *weights}

        if is_remote(directory.path) or directory.has_file(run_files.CHECKPOINT_DIRECTORY):
            # Cloud storage cannot rename, and a training run must never lack its config.json.
            # Each file is replaced atomically by one of the same model.
            resume_checks.check_same_run(directory, self.metadata)
            resume_checks.check_same_length(directory, self.metadata.config)
            directory.path.mkdir(parents=True, exist_ok=True)
            self._write_files(directory)
        else:
            path = Path(directory.path)
            with stage_directory(path, select_replaced, run_files.CONFIG_FILE) as staged:
                self._write_files(RunDirectory(staged))

    def to_stored_form(self) -> dict[str, Any]:
        """Returns plain dicts and NumPy arrays, in the formats of the run's files."""
        return {
            "config": self.metadata.to_json(),
            "model": self.trained_model.to_tensors(),
            "frozen": dict(self.encoder.tensors),
            "results": dict(self.results),
        }

    @classmethod
    def from_stored_form(cls, stored: Mapping[str, Any]) -> Self:
        """Returns the classifier whose `to_stored_form` is `stored`."""
        metadata = RunMetadata.from_json(migrate_config(stored["config"]))
        encoder = build_encoder(metadata.classifier_config, stored["frozen"], metadata.encoder_hash)
        network = build_network(metadata.classifier_config, len(metadata.classes))
        trained = TrainedModel.from_tensors(stored["model"])
        return cls(metadata, encoder, network, *trained, stored["results"])

    @property
    def trained_model(self) -> TrainedModel:
        return TrainedModel(self.weights, self.calibrator, self.inductive)

    @property
    def model(self) -> str:
        """The model that classifies new images: "fast" or "accurate"."""
        return ACCURATE if self.vlm else FAST

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the columns of `predict_proba`."""
        return list(self.metadata.classes)

    def predict(self, images: Images) -> list[Prediction]:
        """Classifies images, and logs a warning if they have drifted from the run's.

        One of the run's own target images keeps its prediction or its annotation.

        Args:
            images: Images or embeddings, in any form that the class docstring lists.

        Returns:
            A `Prediction` for each image. That of an unreadable image has only a path.

        Raises:
            UserError: If a path does not exist, or if the input is of the wrong kind.
        """
        return list(self.stream(images))

    def stream(self, images: Images) -> Iterator[Prediction]:
        """Like `predict`, but lazy, so that memory does not grow with the number of images.

        Args:
            images: Images or embeddings, in any form that the class docstring lists.

        Yields:
            A `Prediction` for each image, in order.

        Raises:
            UserError: If a path does not exist, or if the input is of the wrong kind.
        """
        return self.stream_into(self.create_summary(), images)

    def summarize(self, images: Images) -> dict[str, Any]:
        """Counts the predictions by status and by class, and tests the images for drift.

        Args:
            images: Images or embeddings, in any form that the class docstring lists.

        Returns:
            The contents of `predict --summary`.

        Raises:
            UserError: If a path does not exist, or if the input is of the wrong kind.
        """
        deque(self.stream_into(summary := self.create_summary(), images), maxlen=0)
        return summary.to_json()

    def create_summary(self) -> BatchSummary:
        calibration = self._calibration
        get_reference = (lambda: calibration.drift_reference) if calibration else None
        return BatchSummary(self.metadata.classes, self.model, get_reference)

    def stream_into(self, summary: BatchSummary, images: Images) -> Iterator[Prediction]:
        """Like `stream`, but adds each prediction to `summary`."""
        for group in self._iterate_groups(images):
            paths = [*map(get_item_name, group.items)]
            readable_paths = compress(paths, group.is_readable)
            rows = self._predict_group(group).iterate_rows(readable_paths, self.metadata.classes)
            if self._calibration:
                is_new = self._calibration.find_new(group.digests)
                summary.add_new_embeddings(np.asarray(group.output.embedding)[is_new])
            for path, is_readable in zip(paths, group.is_readable, strict=True):
                summary.add_prediction(row := next(rows) if is_readable else Prediction(path))
                yield row
        if summary.to_json()["drift"]:
            log.warning(DRIFT_WARNING)

    def predict_proba(self, images: Images) -> np.ndarray:
        """Computes class probabilities, conditional on the image belonging to some class.

        Args:
            images: Images or embeddings, in any form that the class docstring lists.

        Returns:
            Shape (N, C), in the order of `classes`. The row of an unreadable image is NaN.

        Raises:
            UserError: If a path does not exist, or if the input is of the wrong kind.
        """
        return self._stack_rows(images, lambda x: self._predict_group(x).probabilities, "logits")

    def embed(self, images: Images) -> np.ndarray:
        """Computes the backbone's embeddings.

        Args:
            images: Images or embeddings, in any form that the class docstring lists.

        Returns:
            Shape (N, D). The row of an unreadable image is NaN.

        Raises:
            UserError: If a path does not exist, or if the input is of the wrong kind.
        """
        return self._stack_rows(images, lambda group: group.output.embedding, "embedding")

    def __call__(self, images: Array) -> Array:
        """Computes class probabilities as a pure function, which JAX can trace.

        It treats every image as new, even one of the run's own.

        Args:
            images: Resized uint8 images of shape (N, H, W, 3), or embeddings of shape (N, D).

        Returns:
            Shape (N, C), in the order of `classes`.
        """
        return self.trace_calibrated(images)[0]

    def trace_calibrated(self, images: Array) -> tuple[Array, Array | None]:
        """Like `__call__`, but also returns the calibrator's (N,) OOD probabilities."""
        embedding, _, logits = self.trace_network(images)
        if self.inductive:
            vlm_embeddings = self.vlm.encode_in_jax(images) if self.vlm else None
            return self.inductive.calibrator.calibrate(embedding, logits, vlm_embeddings)
        if self.calibrator:
            return self.calibrator.calibrate(embedding, logits)
        return jax.nn.softmax(logits), None

    def trace_network(self, images: Array) -> Output:
        """Like `__call__`, but returns the network's output, without the calibrator."""
        return _run_network(*self.merged_network, self.encoder.encode_in_jax(images))

    @functools.cached_property
    def merged_network(self) -> tuple[Network, Weights]:
        """The plain architecture and its weights, into which any LoRA adapters are merged."""
        if not (base_weights := self.encoder.base_weights):
            return self.network, self.weights
        weights = merge_adapters(jax.device_get(self.weights), base_weights)
        with jax.ensure_compile_time_eval():  # The first caller may be tracing.
            return remove_adapters(self.network), jax.device_put(weights)

    def predict_from_output(
        self, output: Output, digests: Sequence[bytes] = (), items: Sequence[Item] = ()
    ) -> Predictions:
        """Returns the predictions for `output`, which needs `embedding` only for a calibrator.

        Args:
            output: The network's, for N images.
            digests: Theirs. Without them, all count as the run's own.
            items: The images themselves, which only the accurate model needs.
        """
        logits = np.asarray(output.logits)
        if not (calibration := self._calibration):
            return build_predictions(softmax(logits))

        def embed_with_vlm(rows: np.ndarray) -> np.ndarray:
            assert self.vlm
            return encode_items([items[n] for n in rows], self.vlm, self.metadata.scales)

        is_new = calibration.find_new(digests) if len(digests) else np.zeros(len(logits), bool)
        embedder = embed_with_vlm if self.vlm else None
        return calibration.predict_rows(np.asarray(output.embedding), logits, is_new, embedder)

    def _write_files(self, directory: RunDirectory) -> None:
        serialization.save_metadata_and_encoder(directory, self.metadata, self.encoder)
        serialization.save_weights(directory, self.trained_model)
        if self.vlm and self.metadata.config.model.bundle_frozen:
            serialization.save_vlm(directory, self.vlm)

    def _predict_group(self, group: ImageGroup) -> Predictions:
        """An image that was annotated in the run keeps its annotation, whatever its path."""
        items = [*compress(group.items, group.is_readable)]
        predictions = self.predict_from_output(group.output, group.digests, items)
        annotations = self.metadata.annotations
        fingerprints = [*map(format_fingerprint, group.digests)]
        if not (labels := {x: annotations[x] for x in fingerprints if x in annotations}):
            return predictions
        classes = Classes(self.metadata.classes)
        return predictions.apply_annotations(resolve_labels(labels, fingerprints, classes))

    @functools.cached_property
    def _calibration(self) -> Calibration | None:
        return self.calibrator and Calibration(self.calibrator, self.inductive, len(self.classes))

    def _iterate_groups(self, images: Images) -> Iterator[ImageGroup]:
        network, weights = self.merged_network
        weights, size = jax.device_put(weights), self.encoder.chunk_size
        empty = [np.zeros((0, width), np.float32) for width in self.network.output_dims.values()]
        for group in load_images(images, self.encoder, self.metadata.scales):
            rows = [image.row for image in group if not image.error]
            batches = (pad_rows(np.array(batch), size) for batch in batched(rows, size))
            outputs = [_run_network(network, weights, batch) for batch in batches]
            columns = zip(empty, *outputs, strict=True)
            yield ImageGroup(
                [image.item for image in group],
                [not image.error for image in group],
                [image.digest for image in group if not image.error],
                Output._make(np.concatenate(column)[: len(rows)] for column in columns),
            )

    def _stack_rows(
        self, images: Images, get_rows: Callable[[ImageGroup], Any], field_name: str
    ) -> np.ndarray:
        width = self.network.output_dims[field_name]
        blocks = [np.zeros((0, width), np.float32)]
        for group in self._iterate_groups(images):
            blocks.append(np.full((len(group.items), width), np.nan, np.float32))
            blocks[-1][group.is_readable] = get_rows(group)
        return np.concatenate(blocks)


@functools.partial(jax.jit, static_argnums=0)
def _run_network(network: Network, weights: Weights, rows: Any) -> Output:
    return network(weights, network.backbone.preprocess_for_evaluation(rows))

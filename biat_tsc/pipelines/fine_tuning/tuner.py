"""Trains the networks of steps 1 to 3, and turns each into an encoder of the run's images."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from biat_tsc.config.fields import Config, apply_overrides
from biat_tsc.config.fine_tuning import build_training_config, get_encoder_fields, get_recipe
from biat_tsc.data.dataset import ConcatenatedStorage, Dataset, concatenate_datasets
from biat_tsc.features import build
from biat_tsc.features.encoder import ImageEncoder
from biat_tsc.features.extraction import FeatureSplits, encode_splits
from biat_tsc.features.table import FeatureDataset, concatenate_tables, encode_subset
from biat_tsc.labelers import fine_tuned
from biat_tsc.labelers.base import LabeledFeatures, PseudoLabels
from biat_tsc.labelers.fine_tuned import Comparison
from biat_tsc.models.network import Output, Weights
from biat_tsc.models.weights import Tensors, hash_tensors, to_torch
from biat_tsc.ops import statistics
from biat_tsc.ops.assignment import interleave_by_class
from biat_tsc.pipelines.fine_tuning import storage
from biat_tsc.pipelines.fine_tuning.rounds import RoundTrainer
from biat_tsc.pipelines.fine_tuning.storage import Arrays
from biat_tsc.runs.directory import FineTunedBackbone, RunDirectory
from biat_tsc.training.build import Experiment
from biat_tsc.utils import __version__, devices
from biat_tsc.utils.cache import compute_cache_key
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.parallel import run_with_one_lapack_thread

MAX_SOURCE_IMAGES, MAX_TARGET_IMAGES = 2048, 1024  # They bound the cost of training.
ROUND_COUNT = 4
CONFIDENT_FRACTIONS = np.linspace(0.6, 0.85, ROUND_COUNT)  # Of each class, in each round.
ANNOTATED_RATIO = 1 / 3  # Annotated images for each pseudo-labeled one, in step 3.
OPT_OUT_HINT = "To skip fine-tuning, pass --config.model.fine_tune=false."

log = logging.getLogger(__name__)


class FineTunedNetwork(NamedTuple):
    backbone: FineTunedBackbone
    encoder: ImageEncoder  # It takes the run's images.
    splits: FeatureSplits  # The run's, as its embeddings.
    probabilities: np.ndarray  # (N, C). Of the target.


@dataclass(frozen=True, eq=False)
class FineTuner:
    """Fine-tunes for one run. A finished result is stored in the run, and updates reuse it.

    Attributes:
        experiment: The run's, on the frozen backbone's embeddings.
        source: The source samples to train on.
        directory: The run's.
    """

    experiment: Experiment
    source: FeatureDataset
    directory: RunDirectory

    def train_teacher(self) -> tuple[FineTunedNetwork, Comparison]:
        """Runs steps 1 and 2, unless the run has no source images and reuses their result."""
        splits = self.experiment.splits
        if not (result := self.stored_teacher if splits.stored_source else None):
            samples = self.source.digests.tobytes(), self.source.labels.tobytes()
            inputs = self.pretrained.weights_hash, *samples, splits.target.digests.tobytes()
            result = self._load_or_train("teacher", inputs, self._train_teacher)
        comparison = Comparison(*result["comparison"].tolist())
        return self._build_network(result, len(splits.source_classes)), comparison

    def train_with_annotations(
        self, teacher: FineTunedNetwork, labels: PseudoLabels, is_annotated: np.ndarray
    ) -> FineTunedNetwork:
        """Runs step 3.

        Args:
            teacher: The network to start from.
            labels: The target's, corrected by the annotations.
            is_annotated: Shape (N,). The samples whose labels are annotations.
        """
        shots, p = self.experiment.splits.shots, labels.probabilities
        arrays = (
            p.argmax(1),
            labels.ood_probability < 0.5,
            is_annotated,
            shots.labels,
            shots.digests,
        )
        inputs = teacher.backbone.weights_hash, p.shape, *(x.tobytes() for x in arrays)
        train = functools.partial(self._train_with_annotations, teacher, labels, is_annotated)
        result = self._load_or_train("annotated", inputs, train)
        return self._build_network(result, p.shape[1])

    @functools.cached_property
    def stored_teacher(self) -> Arrays | None:
        """The run's last result of steps 1 and 2, whatever target it was trained for."""
        return storage.find_result(self.directory, "teacher")

    @functools.cached_property
    def config(self) -> Config:
        config = self.experiment.config
        recipe = get_recipe(config.model.fine_tune_backbone, devices.is_cpu_backend())
        return build_training_config(config, recipe)

    @functools.cached_property
    def pretrained(self) -> ImageEncoder:
        """The frozen stages of the network before training. It may download their weights."""
        try:
            encoder = build.build_encoder(self.config)
        except UserError as error:
            message = str(error).replace("model.weights", "model.fine_tune_weights")
            raise type(error)(f"{message} {OPT_OUT_HINT}") from error
        assert isinstance(encoder, ImageEncoder)
        return encoder

    def _train_teacher(self, directory: RunDirectory) -> Arrays:
        message = "Fine-tuning %s, to compete with the frozen backbone. %s"
        log.info(message, self.config.model.backbone, OPT_OUT_HINT)
        order = np.asarray(interleave_by_class(jnp.asarray(self.source.labels)))[:MAX_SOURCE_IMAGES]
        frozen_source = self.source.select(np.sort(order))
        frozen_target = self.experiment.splits.target.take_first(MAX_TARGET_IMAGES)
        source, target = self._load_images(frozen_source), self._load_images(frozen_target)
        class_count, steps = len(self.experiment.splits.source_classes), self.config.num_steps
        prior = np.bincount(self.source.labels, minlength=class_count) / len(self.source)

        def compare_networks() -> Arrays:
            predicted = trainer.compute_outputs(source).logits.argmax(1)
            output = trainer.compute_outputs(target)
            embeddings = LabeledFeatures(frozen_source.take(), source.labels), frozen_target.take()
            ratio = run_with_one_lapack_thread(
                fine_tuned.compute_consistency_ratio, output.logits, *embeddings
            )
            comparison = np.array([np.mean(predicted == source.labels), ratio])
            probabilities = _refine_predictions(output, frozen_target, prior)
            return {"comparison": comparison, "probabilities": probabilities}

        def select_images(index: int) -> FeatureDataset:
            arrays = first if index == 0 else trainer.memoize_arrays(f"round{index}", label_round)
            p = arrays["probabilities"]
            confident = fine_tuned.select_confident(p, CONFIDENT_FRACTIONS[index])
            return self._repeat_images(replace(target, labels=p.argmax(1)), confident)

        def label_round() -> Arrays:
            output = trainer.compute_outputs(target)
            return {"probabilities": _refine_predictions(output, frozen_target, prior)}

        experiment = self._build_experiment(self.pretrained, source, class_count)
        with RoundTrainer(experiment, directory) as trainer:
            trainer.train_rounds("Fine-tuning", [0, steps // 2], lambda _: source)
            first = trainer.memoize_arrays("round0", compare_networks)
            if Comparison(*first["comparison"]).prefers_fine_tuned:
                boundaries = _split_steps(steps // 2, steps)
                trainer.train_rounds("Self-training", boundaries, select_images)
            trainer.finish()
            return self._to_arrays(experiment, trainer.adapt_weights(target)) | dict(first)

    def _train_with_annotations(
        self,
        teacher: FineTunedNetwork,
        labels: PseudoLabels,
        is_annotated: np.ndarray,
        directory: RunDirectory,
    ) -> Arrays:
        splits, p = self.experiment.splits, labels.probabilities
        target, is_inlier = replace(splits.target, labels=p.argmax(1)), labels.ood_probability < 0.5
        sample = np.flatnonzero(is_inlier | ~is_inlier.any())[:MAX_TARGET_IMAGES]
        annotated = target.select(is_annotated & is_inlier), splits.shots
        datasets = target.select(sample), *(x.take_first(MAX_TARGET_IMAGES) for x in annotated)
        images = _concatenate_images([self._load_images(x) for x in datasets])
        unlabeled = images.take_first(len(sample))
        annotated_indices = np.arange(len(sample), len(images))

        def label_round() -> Arrays:
            output = trainer.compute_outputs(unlabeled)
            own = _refine_predictions(output, datasets[0], p[sample].mean(0))
            return {"probabilities": np.where(is_annotated[sample, None], p[sample], own)}

        def select_images(index: int) -> FeatureDataset:
            round_p = p[sample]
            if index:
                round_p = trainer.memoize_arrays(f"round{index}", label_round)["probabilities"]
            confident = fine_tuned.select_confident(round_p, CONFIDENT_FRACTIONS[index])
            count = round(ANNOTATED_RATIO * len(confident)) if len(annotated_indices) else 0
            count = max(count, len(annotated_indices))
            indices = np.r_[confident, np.resize(annotated_indices, count)]
            round_labels = np.r_[round_p.argmax(1), images.labels[len(sample) :]]
            return self._repeat_images(replace(images, labels=round_labels), indices)

        encoder = replace(self.pretrained, tensors=teacher.encoder.tensors, origin="the teacher")
        experiment = self._build_experiment(encoder, images, p.shape[1])
        with RoundTrainer(experiment, directory) as trainer:
            boundaries = _split_steps(0, self.config.num_steps)
            trainer.train_rounds("Fine-tuning with annotations", boundaries, select_images)
            trainer.finish()
            return self._to_arrays(experiment, trainer.adapt_weights(unlabeled))

    def _load_or_train(
        self, step_name: str, inputs: tuple[object, ...], train: Callable[[RunDirectory], Arrays]
    ) -> Arrays:
        fields = self.config.to_dict()
        del fields["model"]["weights"]  # A path, which may move.
        key = compute_cache_key(__version__, fields, self.experiment.encoder.weights_hash, *inputs)
        return storage.load_or_train(self.directory, step_name, key, train)

    def _load_images(self, dataset: FeatureDataset) -> FeatureDataset:
        return encode_subset(dataset, self.pretrained.get_cached_stages(), "for fine-tuning")

    def _repeat_images(self, images: FeatureDataset, indices: np.ndarray) -> FeatureDataset:
        """Repeats the images at `indices` to a fixed count, so that no round compiles again."""
        count = self.config.num_steps * self.config.batch_size // ROUND_COUNT
        order = np.random.default_rng(self.config.seed).permutation(indices)
        selected = images.select(np.resize(order, max(count, self.config.batch_size)))
        return replace(selected, labels=selected.labels.astype(np.int32))

    def _build_experiment(
        self, encoder: ImageEncoder, images: FeatureDataset, class_count: int
    ) -> Experiment:
        """It trains on `images`, and has no other split, so no test label can reach it."""
        names = "shots", "target", "validation", "test", "ood"
        empty: dict[str, Any] = dict.fromkeys(names, images.take_first(0))
        splits = replace(self.experiment.splits, source=images, **empty)
        network = build.build_network(self.config, class_count)
        return Experiment(self.config, splits, encoder, network)

    def _to_arrays(self, experiment: Experiment, weights: Weights) -> dict[str, Any]:
        weights = jax.device_get(weights)
        tensors = to_torch(experiment.encoder.variables) | to_torch(weights.pop("backbone"))
        return {"backbone": tensors, "classifier": weights}

    def _build_network(self, result: Arrays, class_count: int) -> FineTunedNetwork:
        config, run_encoder = self.experiment.config, self.experiment.encoder
        assert isinstance(run_encoder, ImageEncoder)
        name, resample = self.config.model.backbone, run_encoder.preprocessing.resample
        tensors: Tensors = result["backbone"]
        backbone = FineTunedBackbone(
            get_encoder_fields(config, name, resample), hash_tensors(tensors)
        )
        encoder = build.build_encoder(
            apply_overrides(config, backbone.fields), tensors, backbone.weights_hash
        )
        assert isinstance(encoder, ImageEncoder)
        splits = encode_splits(self.experiment.splits, encoder)
        head_config = apply_overrides(self.config, {"model.freeze": "all"})
        head = Experiment(config, splits, encoder, build.build_network(head_config, class_count))
        logits = head.evaluator.compute_logits(result["classifier"], splits.target)
        return FineTunedNetwork(backbone, encoder, splits, statistics.softmax(logits))


def _refine_predictions(output: Output, frozen: FeatureDataset, prior: np.ndarray) -> np.ndarray:
    arguments = output.logits, output.embedding, frozen.take(), prior
    return np.asarray(run_with_one_lapack_thread(fine_tuned.refine_predictions, *arguments))


def _concatenate_images(datasets: list[FeatureDataset]) -> FeatureDataset:
    joined = concatenate_datasets([Dataset(x.table.storage, x.indices, x.labels) for x in datasets])
    assert isinstance(joined.table, ConcatenatedStorage)
    table = concatenate_tables(joined.table, [x.table for x in datasets])
    return Dataset(table, joined.indices, joined.labels)


def _split_steps(start: int, end: int) -> list[int]:
    return np.linspace(start, end, ROUND_COUNT + 1).round().astype(int).tolist()

"""Stores a run's classifier separately from its checkpoints, so that it loads quickly."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from biat_tsc.features import build
from biat_tsc.features.encoder import Encoder, ImageEncoder
from biat_tsc.features.vlm import build_image_tower, find_vlm_file
from biat_tsc.models import checksums
from biat_tsc.models.calibrator import STORED_NAME, Calibrator
from biat_tsc.models.checksums import deserialize_tensors, serialize_tensors
from biat_tsc.models.inductive import STORED_NAME as INDUCTIVE_NAME
from biat_tsc.models.inductive import InductiveModel
from biat_tsc.models.network import Weights
from biat_tsc.models.weights import Tensors, hash_tensors, to_torch
from biat_tsc.runs import migration
from biat_tsc.runs.directory import (
    CHECKPOINT_DIRECTORY,
    CONFIG_FILE,
    FROZEN_WEIGHTS_FILE,
    MODEL_FILE,
    RESULTS_FILE,
    VLM_WEIGHTS_FILE,
    RunDirectory,
    RunMetadata,
)
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.paths import is_remote


class TrainedModel(NamedTuple):
    """The contents of model.safetensors."""

    weights: Weights
    calibrator: Calibrator | None
    inductive: InductiveModel | None

    @classmethod
    def from_attachments(cls, weights: Weights, attachments: Mapping[str, Any]) -> Self:
        return cls(
            weights, Calibrator.from_arrays(attachments), InductiveModel.from_arrays(attachments)
        )

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        tree = unflatten_dict(dict(tensors), sep="/")
        weights = {k: x for k, x in tree.items() if k not in (STORED_NAME, INDUCTIVE_NAME)}
        return cls.from_attachments(weights, tree)

    def to_tensors(self) -> dict[str, np.ndarray]:
        tree = dict(self.weights)
        for part in (self.calibrator, self.inductive):
            tree |= part.to_arrays() if part else {}
        return {name: np.array(x, order="C") for name, x in flatten_dict(tree, sep="/").items()}


def save_weights(directory: RunDirectory, model: TrainedModel) -> None:
    directory.write(MODEL_FILE, serialize_tensors(model.to_tensors()))


def load_weights(directory: RunDirectory) -> TrainedModel:
    def verify_without_checksum(tensors: Tensors) -> None:
        # One host may load a classifier alone, but all hosts must open checkpoints together.
        if directory.has_file(RESULTS_FILE) and jax.process_count() == 1:
            results = directory.read_json(RESULTS_FILE)
            load_expected = functools.partial(_load_checkpoint_weights, directory, results["step"])
            migration.verify_trained_weights(tensors, results["split_hash"], load_expected)

    return TrainedModel.from_tensors(_read_verified(directory, MODEL_FILE, verify_without_checksum))


def _load_checkpoint_weights(directory: RunDirectory, step: int) -> Tensors | None:
    """Returns None unless the latest checkpoint is readable and has selected `step`."""
    if not directory.has_file(CHECKPOINT_DIRECTORY):
        return None
    from biat_tsc.training.checkpoints import CheckpointStore  # Orbax is slow to import.

    with (
        contextlib.suppress(UserError),
        CheckpointStore(directory.path / CHECKPOINT_DIRECTORY, read_only=True) as checkpoints,
    ):
        if (checkpoint := checkpoints.load_latest()) and checkpoint.selection.step == step:
            weights = checkpoint.selection.classifiers["output"]
            return TrainedModel.from_attachments(weights, checkpoint.attachments).to_tensors()
    return None


def save_metadata_and_encoder(
    directory: RunDirectory, metadata: RunMetadata, encoder: Encoder
) -> None:
    """Writes what is known before training. It replaces frozen weights that fail verification."""
    if (stored := directory.find_metadata()) and stored.fine_tuned != metadata.fine_tuned:
        (directory.path / FROZEN_WEIGHTS_FILE).unlink(missing_ok=True)  # Another backbone's.
    directory.write_json(CONFIG_FILE, metadata.to_json())
    config = metadata.classifier_config
    if not (isinstance(encoder, ImageEncoder) and _has_frozen_weights(config)):
        return
    is_bundled = config.model.bundle_frozen or directory.has_file(FROZEN_WEIGHTS_FILE)
    if is_bundled and not _has_valid_checksum(directory, FROZEN_WEIGHTS_FILE):
        # The digest keeps the unverifiable tensors of a loaded older run apart from the originals.
        key = encoder.fingerprint, hash_tensors(encoder.tensors), checksums.CHECKSUM_KEY
        directory.write_shared(
            FROZEN_WEIGHTS_FILE,
            (*key, *encoder.base_weights.get("params", ())),
            lambda: serialize_tensors(to_torch(encoder.variables) | to_torch(encoder.base_weights)),
        )


def load_encoder(directory: RunDirectory, metadata: RunMetadata) -> Encoder:
    """Takes the frozen tensors from the run's copy, or else from the pretrained weights."""
    config, weights_hash = metadata.classifier_config, metadata.encoder_hash
    if not _has_frozen_weights(config):
        return build.build_encoder(config, {}, weights_hash)
    if metadata.fine_tuned or directory.has_file(FROZEN_WEIGHTS_FILE):
        tensors = _read_verified(
            directory,
            FROZEN_WEIGHTS_FILE,
            lambda x: migration.verify_frozen_weights(x, config, weights_hash),
        )
        return build.build_encoder(config, tensors, weights_hash)
    if (encoder := build.build_encoder(config)).weights_hash != weights_hash:
        raise UserError(
            f"{encoder.origin} no longer holds the weights that {directory.path} was trained on."
        )
    return encoder


def save_vlm(directory: RunDirectory, vlm: ImageEncoder) -> None:
    """Bundles the VLM's image tower in a local run. It replaces a damaged copy."""
    if not (is_remote(directory.path) or _has_valid_checksum(directory, VLM_WEIGHTS_FILE)):
        key = VLM_WEIGHTS_FILE, vlm.weights_hash
        directory.write_shared(VLM_WEIGHTS_FILE, key, lambda: serialize_tensors(dict(vlm.tensors)))


def load_vlm(directory: RunDirectory, model: ConfigDict, weights_hash: str) -> ImageEncoder:
    """Takes the VLM's image tower from the run's copy, or else from the pretrained weights."""
    is_bundled = not is_remote(directory.path) and directory.has_file(VLM_WEIGHTS_FILE)
    file = Path(directory.path, VLM_WEIGHTS_FILE) if is_bundled else find_vlm_file(model)
    if (vlm := build_image_tower(file, model.precision)).weights_hash != weights_hash:
        raise UserError(f"{file} does not hold the weights that {directory.path} was trained on.")
    return vlm


def _has_frozen_weights(config: ConfigDict) -> bool:
    return bool(config.model.lora_rank) or not build.split_backbone(config)[0].is_empty


def _read_verified(
    directory: RunDirectory, name: str, verify_legacy: Callable[[Tensors], None]
) -> Tensors:
    """`verify_legacy` checks a file without a checksum, and raises ValueError if it is damaged."""
    contents = directory.read(name)
    try:
        tensors, is_verified = deserialize_tensors(contents)
        if not is_verified:
            verify_legacy(tensors)
    except ValueError as error:
        raise UserError(
            f"{directory.path / name} is damaged: {error}. Restore it from a copy, or repeat the "
            "command that made the run, which writes it again."
        ) from error
    return tensors


def _has_valid_checksum(directory: RunDirectory, name: str) -> bool:
    if not directory.has_file(name):
        return False
    if not is_remote(directory.path):
        return checksums.has_valid_checksum(Path(directory.path, name))
    with contextlib.suppress(ValueError):
        return deserialize_tensors(directory.read(name))[1]
    return False

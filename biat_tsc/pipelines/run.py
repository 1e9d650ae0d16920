"""The life cycle of a run directory, which both pipelines share."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from ml_collections import ConfigDict

from biat_tsc import methods
from biat_tsc.annotations import merge
from biat_tsc.annotations.correction import AnnotationModel
from biat_tsc.annotations.merge import AnnotationHistory
from biat_tsc.annotations.store import AnnotationStore
from biat_tsc.config.fields import apply_overrides
from biat_tsc.features.vlm import VLMEncoder
from biat_tsc.inference import serialization
from biat_tsc.inference.model_choice import ACCURATE, get_default_model
from biat_tsc.methods.base import Method
from biat_tsc.pipelines.inputs import (
    RunData,
    RunInputs,
    check_stored_source,
    extract_features,
    load_data,
    load_training_data,
    replace_backbone,
)
from biat_tsc.pipelines.results import Outcome
from biat_tsc.pipelines.source_free import resolve_own_source
from biat_tsc.pipelines.source_issues import write_source_issues
from biat_tsc.runs import archive, resume_checks, target_snapshot
from biat_tsc.runs import directory as run_files
from biat_tsc.runs.directory import RunDirectory, lock_directory
from biat_tsc.training.checkpoints import Checkpoint, CheckpointStore
from biat_tsc.training.loop import Trainer
from biat_tsc.utils import devices
from biat_tsc.utils.errors import UserError, check_choice

log = logging.getLogger(__name__)


class StaleInputsError(Exception):
    """Another command created the run while this one was loading its inputs."""


class Run:
    """A context in which one command owns a run directory. All hosts make the same calls.

    An existing run is read only under the lock. A new directory is created only once the inputs
    have loaded, so that invalid input leaves nothing behind. A refused directory is not changed.
    """

    def __init__(self, config: ConfigDict, directory: RunDirectory):
        devices.initialize_devices()
        self.directory, self._exit_stack = directory, contextlib.ExitStack()
        self._config = resume_checks.inherit_migrated_fields(directory, config)
        resume_checks.check_same_config(directory, self._config)  # Before anything slow.
        self._is_new = not directory.has_file(run_files.CONFIG_FILE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exit_stack.__exit__(*exception)

    def load_data(self) -> RunData:
        """Lists the config's data, and reads the annotations that the run already has."""
        if not self._is_new:
            self._acquire_lock()
        is_labeler = methods.is_labeler(self._config.method)
        config, history = merge.load_history(self._config, self.directory, is_labeler)
        return load_training_data(
            resolve_own_source(config, self.directory), history, self.directory
        )

    def claim_directory(self, inputs: RunInputs) -> Checkpoint | None:
        """Creates, resumes or updates the run. Returns its latest checkpoint."""
        directory, experiment, config = self.directory, inputs.experiment, inputs.metadata.config
        check_stored_source(inputs)
        if self._is_new:
            self._acquire_lock()
            if directory.has_file(run_files.CONFIG_FILE):
                raise StaleInputsError
        devices.sync_hosts("directory read")
        if experiment.batch_size != config.batch_size:
            message = "batch_size is rounded up from %d to %d, a multiple of the device count"
            log.warning(message, config.batch_size, experiment.batch_size)
        if devices.is_leader():
            _claim_directory(directory, inputs)
        devices.sync_hosts("directory claimed")

        self._training = self._exit_stack.enter_context(contextlib.ExitStack())
        store = CheckpointStore(directory.path / run_files.CHECKPOINT_DIRECTORY)
        self._checkpoints = self._training.enter_context(store)
        self._checkpoint = checkpoint = store.load_latest()
        if checkpoint and checkpoint.step > config.num_steps:
            raise UserError(
                f"{directory.path} is already at step {checkpoint.step}, past num_steps."
            )
        return checkpoint

    def start_training(self, inputs: RunInputs, method: Method) -> Trainer:
        """Saves the metadata and the encoder. Returns a trainer at the claimed checkpoint."""
        directory, experiment, config = self.directory, inputs.experiment, inputs.metadata.config
        devices.sync_hosts("metadata read")
        if devices.is_leader():
            if config.num_steps != directory.load_metadata().config.num_steps:
                (directory.path / run_files.RESULTS_FILE).unlink(missing_ok=True)
            serialization.save_metadata_and_encoder(directory, inputs.metadata, experiment.encoder)
        trainer = Trainer(experiment, method, directory, self._checkpoints, self._checkpoint)
        return self._training.enter_context(trainer)

    def write_results(
        self, inputs: RunInputs, checkpoint: Checkpoint, vlm: VLMEncoder | None = None
    ) -> Outcome:
        directory, outcome = self.directory, Outcome(inputs, checkpoint)
        results, predictions = outcome.results, outcome.list_predictions()
        self._training.close()  # This waits for the checkpoint, which was being written meanwhile.
        if devices.is_leader():
            archive.write_predictions(directory, predictions)
            if (issues := outcome.source_issues) and not inputs.experiment.splits.stored_source:
                write_source_issues(directory, issues, inputs.experiment.splits)
            manifest = target_snapshot.build_manifest(inputs.experiment.splits.target)
            target_snapshot.save_manifest(directory, manifest)
            if outcome.classifier.calibrator:
                outcome.build_snapshot().save(directory)
                try:
                    AnnotationModel.load(directory)
                except UserError:
                    outcome.build_annotation_model().save(directory)
            serialization.save_weights(directory, outcome.classifier.trained_model)
            uses_vlm = get_default_model(outcome.classifier.inductive) == ACCURATE
            if vlm and uses_vlm and inputs.metadata.config.model.bundle_frozen:
                serialization.save_vlm(directory, vlm.build_image_encoder())
            # Last: it marks the run as finished.
            directory.write_json(run_files.RESULTS_FILE, results)
        devices.sync_hosts("results written")
        return outcome

    def _acquire_lock(self) -> None:
        devices.sync_hosts("inputs checked")
        if devices.is_leader():
            self._exit_stack.enter_context(lock_directory(self.directory))
        devices.sync_hosts("directory locked")


def _claim_directory(directory: RunDirectory, inputs: RunInputs) -> None:
    """Refuses another run, archives an outdated version of this one, and saves the annotations."""
    metadata, store = inputs.metadata, AnnotationStore(directory)
    if not (is_update := resume_checks.is_update(directory, metadata)):
        resume_checks.check_same_run(directory, metadata)
        # The images are the same, but a copy of the old predictions needs its own version.
        if resume_checks.is_updatable(directory, metadata.config):
            target = inputs.experiment.splits.target
            is_update = target_snapshot.has_reassigned_paths(directory, target)
    if metadata.is_labeler:
        store.merge_annotations(inputs.annotations.values(), inputs.history.snapshot)
    if is_update:
        archive.archive_run(directory, store.build_archive_files() if metadata.is_labeler else {})
    if metadata.is_labeler:
        store.sync_audit_sample(inputs.target_annotations)
    if not directory.has_file(run_files.CONFIG_FILE):
        directory.write_json(run_files.CONFIG_FILE, metadata.to_json())


def reopen_run(directory: RunDirectory, path_overrides: Mapping[str, Any]) -> Outcome:
    """Loads a run's data and its latest checkpoint. It needs no plugin but a backbone's.

    Args:
        directory: The run's.
        path_overrides: New values of the config fields that hold paths.
    """
    devices.initialize_devices()
    for field in path_overrides:
        check_choice("field for an existing run", field, run_files.PATH_FIELDS)
    stored = directory.load_metadata()
    stored = replace(stored, config=apply_overrides(stored.config, path_overrides))
    checkpoint_path = directory.path / run_files.CHECKPOINT_DIRECTORY
    with CheckpointStore(checkpoint_path, read_only=True) as checkpoints:
        checkpoint = checkpoints.load_latest()
    if checkpoint is None or not checkpoint.selection.classifiers:
        raise UserError(f"{directory.path} has not yet saved a chosen step.")
    encoder = serialization.load_encoder(directory, stored)
    history = AnnotationHistory.from_metadata(stored)
    arguments = stored.config, history, stored, stored.is_labeler, directory
    inputs = extract_features(load_data(*arguments, is_source_optional=True), encoder)
    if stored.fine_tuned:
        fields: dict[str, Any] = {
            "weights_hash": stored.weights_hash,
            "fine_tuned": stored.fine_tuned,
        }
        inputs = replace_backbone(inputs, replace(inputs.metadata, **fields), encoder)
    if inputs.metadata.classes != stored.classes:
        raise UserError(
            f"These images' classes are not those that {directory.path} was trained on."
        )
    if inputs.metadata.split_hash != stored.split_hash:
        log.warning("These are not the images and labels of the run: its score may differ")
    return Outcome(inputs, checkpoint)

"""The pipeline of `adapt`: a labeler's pseudo-labels, corrected by annotations, train a student."""

from dataclasses import replace

from ml_collections import ConfigDict

from biat_tsc import methods
from biat_tsc.features.build import build_encoder
from biat_tsc.features.encoder import Encoder
from biat_tsc.features.vlm import VLMEncoder
from biat_tsc.labelers.base import (
    Labeler,
    create_empty_labels,
)
from biat_tsc.methods.base import Method
from biat_tsc.models import inductive
from biat_tsc.models.calibrator import Calibrator
from biat_tsc.pipelines import fine_tuning
from biat_tsc.pipelines.calibration import calibrate_student, can_add_vlm
from biat_tsc.pipelines.fine_tuning.storage import restore_backbone
from biat_tsc.pipelines.inputs import RunInputs, extract_features, replace_backbone
from biat_tsc.pipelines.pseudo_label_files import restore_pseudo_labels, save_pseudo_labels
from biat_tsc.pipelines.results import (
    DIAGNOSTICS_KEY,
    Outcome,
)
from biat_tsc.pipelines.run import Run
from biat_tsc.pipelines.target_labels import (
    build_labeler_inputs,
    get_float_dtype,
    label_target,
    prepare_labeler_inputs,
)
from biat_tsc.runs.directory import STORED_SOURCE_FILE, FineTunedBackbone, RunDirectory
from biat_tsc.training.build import build_method
from biat_tsc.training.checkpoints import Checkpoint
from biat_tsc.utils import devices


def adapt(config: ConfigDict, directory: RunDirectory) -> Outcome:
    """Runs, resumes or updates the labeler `config.method`, and writes the results to `directory`.

    With `tsc_NAME`, the labeler's student is TSC's teacher. Such a run has no annotations and no
    calibrator, since its output is TSC's student.
    """
    with Run(config, directory) as run:
        # 1. Load the data. The VLM's files are located now, not after minutes of extraction.
        data = run.load_data()
        config, labeler = data.config, build_labeler(data.config)
        encoder = build_encoder(config)  # First, so that its errors precede the VLM's download.
        vlm = find_vlm(config)
        fine_tuning.check_weights(config.model)

        # 2. Extract the features.
        inputs = extract_features(data, encoder)

        # 3. to 6. Label the target, and train and calibrate the student.
        inputs, checkpoint = train_student(run, inputs, labeler, vlm)

        # 7. Write the results.
        return run.write_results(inputs, checkpoint, vlm)


def build_labeler(config: ConfigDict) -> Labeler:
    name = methods.get_sections(config.method)[0]
    return methods.get_method_class(name)(**config[name])


def find_vlm(config: ConfigDict) -> VLMEncoder | None:
    """Locates the VLM's files, if `config.method` uses it."""
    uses_vlm = config.model.large_teacher and methods.uses_vlm(config.method)
    return VLMEncoder.from_config(config.model) if uses_vlm else None


def train_student(
    run: Run, inputs: RunInputs, labeler: Labeler, vlm: VLMEncoder | None
) -> tuple[RunInputs, Checkpoint]:
    """Runs or resumes steps 3 to 6 of `adapt`.

    Returns:
        The student's inputs, which may have a fine-tuned backbone, and the final checkpoint.
    """
    frozen_inputs, config, directory = inputs, inputs.experiment.config, run.directory
    student = build_method(config, inputs.experiment.network.classes)
    if (checkpoint := run.claim_directory(inputs)) and directory.load_metadata().fine_tuned:
        inputs, student = _replace_backbone(inputs, *restore_backbone(directory))
    trainer = run.start_training(inputs, student)
    if checkpoint and trainer.is_finished and _is_complete(checkpoint, inputs):
        if _has_lost_source(checkpoint, frozen_inputs, directory):
            weights = student.get_survey_weights(trainer.state)
            prepare_labeler_inputs(frozen_inputs, labeler, vlm, weights, directory)
        return inputs, checkpoint

    # A backbone that trains first learns the source, for a quarter of the run.
    labeling_step = 0 if student.network.backbone.is_empty else config.num_steps // 4
    labels, issues = restore_pseudo_labels(directory, checkpoint)
    if inputs.experiment.splits.stored_source:  # The run may have begun with the source's images.
        issues = None
    vlm_features = None
    if labels is None or trainer.step <= labeling_step:
        shape = len(inputs.experiment.splits.target), student.network.classes
        labels = labels or create_empty_labels(*shape, get_float_dtype())
        trainer.batch_iterator.set_pseudo_labels(labels)
        trainer.train_until(labeling_step)
        weights = student.get_survey_weights(trainer.state)

        # 3. and 4. Infer the pseudo-labels, and correct them.
        labels, issues, vlm_features, network = label_target(
            frozen_inputs, labeler, vlm, weights, directory
        )
        save_pseudo_labels(directory, labels, issues, trainer.step)
        if network and not checkpoint:
            inputs, student = _replace_backbone(inputs, network.backbone, network.encoder)
            trainer = run.start_training(inputs, student)

    # 5. Train the student.
    trainer.batch_iterator.set_pseudo_labels(labels)
    trainer.train_until(config.num_steps)

    # 6. Calibrate it.
    attachments = issues.to_arrays() if issues else {}
    if inputs.metadata.is_labeler:
        weights = trainer.selection.classifiers["output"]
        vlm_hash = vlm.build_image_encoder().weights_hash if vlm and can_add_vlm(inputs) else ""
        if vlm_hash and not vlm_features:  # The run was resumed.
            vlm_features = build_labeler_inputs(
                labeler, vlm, inputs.experiment, weights, issues
            ).vlm
        arguments = labeler.precision, issues, vlm_features if vlm_hash else None, vlm_hash
        attachments |= calibrate_student(weights, labels, inputs, *arguments)
        attachments[DIAGNOSTICS_KEY] = labels.diagnostics.to_arrays()
    return inputs, trainer.finish(attachments)


def _replace_backbone(
    inputs: RunInputs, backbone: FineTunedBackbone, encoder: Encoder
) -> tuple[RunInputs, Method]:
    inputs = replace_backbone(inputs, replace(inputs.metadata, fine_tuned=backbone), encoder)
    return inputs, build_method(inputs.experiment.config, inputs.experiment.network.classes)


def _is_complete(checkpoint: Checkpoint, inputs: RunInputs) -> bool:
    """A stopped run whose `num_steps` was reduced to its step is finished, but not calibrated."""
    return not inputs.metadata.is_labeler or bool(Calibrator.from_arrays(checkpoint.attachments))


def _has_lost_source(checkpoint: Checkpoint, inputs: RunInputs, directory: RunDirectory) -> bool:
    """Whether the stored source is damaged or missing. Formats up to 6 never had one."""
    is_expected = (
        inductive.STORED_NAME in checkpoint.attachments and inputs.metadata.config.data.source
    )
    is_lost = bool(is_expected) and directory.find_arrays(STORED_SOURCE_FILE) is None
    devices.sync_hosts("stored source read")
    return is_lost

"""Active learning on a finished run: selects the images to annotate next, without importing JAX."""

import os
import shlex
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from biat_tsc.annotations.annotation import (
    TargetAnnotations,
    TargetIndex,
    hash_target,
    resolve_labels,
)
from biat_tsc.annotations.correction import AnnotationModel
from biat_tsc.annotations.posteriors import split_posterior
from biat_tsc.annotations.queries import select_queries
from biat_tsc.annotations.store import AnnotationStore
from biat_tsc.data.classes import Classes, find_new_classes
from biat_tsc.data.names import has_embedding_suffix
from biat_tsc.data.readers.directories import get_file_version
from biat_tsc.inference.predictions import Predictions, build_predictions
from biat_tsc.labeling.verification import TargetVerifier
from biat_tsc.ops.statistics import select_threshold
from biat_tsc.runs import archive
from biat_tsc.runs.directory import CONFIG_FILE, RESULTS_FILE, TARGET_SNAPSHOT_FILE, RunDirectory
from biat_tsc.runs.predictions import write_table
from biat_tsc.runs.target_snapshot import TargetSnapshot
from biat_tsc.utils.errors import UserError

ROUND_SIZE, DEFAULT_AUDIT_SIZE = 10, 60
SUGGESTION_COLUMNS = ("path", "label", "likeliest", "runner_up", "fingerprint")


class Suggestion(NamedTuple):
    """A target image to annotate. It is path-like, so `open` and Pillow accept it.

    Attributes:
        path: The image's path, or an embedding's name.
        likeliest: The class with the highest probability.
        runner_up: The class with the second highest.
    """

    path: str
    likeliest: str
    runner_up: str

    def __fspath__(self) -> str:
        return self.path


class CorrectedModel(NamedTuple):
    """The run's posterior and predictions, conditioned on `annotations`."""

    annotations: TargetAnnotations
    posterior: np.ndarray  # Shape (N, C + 1). The last column is the OOD probability.
    predictions: Predictions
    threshold: float  # The confidence from which a prediction is accepted without an audit.


class ActiveLearner:
    """Selects queries from a run's target snapshot and the annotations on disk.

    Raises:
        UserError: If the run is unfinished, or has no target snapshot.
    """

    def __init__(self, directory: RunDirectory):
        self.metadata, self.store = directory.load_metadata(), AnnotationStore(directory)
        check_finished(directory)
        if not directory.has_file(TARGET_SNAPSHOT_FILE):
            if self.metadata.is_labeler:
                raise UserError(
                    f"{directory.path} has no {TARGET_SNAPSHOT_FILE}: it was deleted, or the run "
                    "is older than that file. To write it without training again, repeat the "
                    f"run's command, or run: {_format_resume_command(directory)}"
                )
            raise UserError(
                f"{directory.path} holds a run of {self.metadata.config.method}. Active learning "
                "needs a run of `biat-tsc adapt` with a labeler, such as the committee."
            )
        self.snapshot = TargetSnapshot.load(directory)
        self.annotation_model = AnnotationModel.load(directory)
        self.precision = self.metadata.config[self.metadata.config.method].precision
        self.base_directory = archive.load_working_directory(directory)
        paths = [os.path.join(self.base_directory, x) for x in self.snapshot.names]  # noqa: PTH118
        self._classes = classes = Classes(self.metadata.classes)
        self.target = TargetIndex(paths, self.snapshot.digests, classes)
        self.verifier = TargetVerifier(directory)
        self._target_hash = hash_target(self.snapshot.digests)
        labels = self.metadata.annotations
        self._run_labels = resolve_labels(labels, self.target.fingerprints, classes)
        self._snapshot_version = get_file_version(directory.path / TARGET_SNAPSHOT_FILE)

    def check_unchanged(self, indices: Iterable[int]) -> None:
        """Raises `UserError` if the file of any of these images has changed since the run."""
        self.verifier.check_files([self.snapshot.names[index] for index in indices])

    def load_labels(self) -> dict[str, str]:
        """Returns the stored label names by fingerprint, as the run's metadata holds its own."""
        annotations = self.target.match_annotations(self.store.load_annotations())
        return {fingerprint: x.label for fingerprint, x in annotations.items()}

    def load_annotations(self) -> TargetAnnotations:
        names = self.load_labels()
        classes = self._classes.with_new_classes(find_new_classes(names.values(), self._classes))
        labels = resolve_labels(names, self.target.fingerprints, classes)
        audit_sample = self.store.load_audit_sample(self._target_hash)
        return TargetAnnotations(self.snapshot.digests, labels, audit_sample, classes)

    def correct_model(self, annotations: TargetAnnotations) -> CorrectedModel:
        """Returns the run's posterior or, if the training labels differ, an update's."""
        mask, labels = annotations.is_training_label, annotations.labels
        posterior, threshold = self.snapshot.posterior, self.snapshot.threshold
        is_changed = (labels != self._run_labels) & (mask | ~annotations.is_annotated)
        class_count = len(annotations.classes.names)
        if is_changed.any() or class_count + 1 != posterior.shape[1]:
            correction = self.annotation_model.apply_annotations(
                np.flatnonzero(mask), labels[mask], class_count
            )
            posterior, threshold = correction.build_posterior(), np.inf
            if correction.evidence.is_sufficient:
                threshold = float(
                    select_threshold(posterior[:, :-1].max(1) * ~mask, self.precision)
                )
        p, unknown = split_posterior(posterior)
        predictions = build_predictions(p).apply_ood_probability(unknown, threshold)
        return CorrectedModel(annotations, posterior, predictions, threshold)

    def select_queries(
        self,
        model: CorrectedModel,
        annotations: TargetAnnotations,
        count: int,
        excluded: Collection[int] = (),
    ) -> list[int]:
        """Returns the indices of the most informative images outside the audit sample.

        Args:
            model: Provides the uncertainty. It may predate `annotations`.
            annotations: The current ones. Annotated images are not selected.
            count: The maximum number of images.
            excluded: Indices that are not selected, and neither are their duplicates.
        """
        digests = self.snapshot.digests
        reserved = digests[[*annotations.audit_sample, *excluded]]
        is_candidate = ~annotations.is_annotated & ~np.isin(digests, reserved)
        is_candidate[1:] &= digests[1:] != digests[:-1]  # Duplicates share one annotation.
        features = self.annotation_model.features[: len(digests)]
        masks = model.annotations.is_training_label, is_candidate
        evidence = self.annotation_model.evidence
        return select_queries(
            features, model.posterior, *masks, count, evidence.is_independent
        ).tolist()

    def select_audit_queries(
        self, annotations: TargetAnnotations, count: int, excluded: Collection[int] = ()
    ) -> list[int]:
        """Returns the audit sample's next unannotated indices, extending and saving the sample.

        The arguments are those of `select_queries`.
        """
        digests, sample = self.snapshot.digests, list(annotations.audit_sample)
        is_annotated = annotations.is_annotated
        # Duplicates of a sampled image stay eligible, or an image with many would be underweighted.
        is_eligible = ~is_annotated | np.isin(digests, digests[sample])
        training_count = int(np.sum(~is_eligible))
        is_eligible[sample] = False
        order = np.random.default_rng(int(self._target_hash, 16)).permutation(len(digests))
        sequence = [*sample, *order[is_eligible[order]].tolist()]
        excluded_digests = set(digests[list(excluded)])
        positions: dict[bytes, int] = {}
        for position, index in enumerate(sequence):
            if not is_annotated[index] and digests[index] not in excluded_digests:
                positions.setdefault(digests[index], position)
                if len(positions) == count:
                    break
        if (length := max(positions.values(), default=-1) + 1) > len(sample):
            self._check_target()
            extended = dict.fromkeys(sequence[:length], training_count)
            extended.update(annotations.audit_sample)
            self.store.save_audit_sample(self._target_hash, extended)
        return [sequence[position] for position in positions.values()]

    def _check_target(self) -> None:
        """Prevents overwriting the audit sample of a target that `adapt` has changed meanwhile."""
        directory = self.store.directory
        current = get_file_version(directory.path / TARGET_SNAPSHOT_FILE)
        if current in ((), self._snapshot_version):
            return
        if hash_target(TargetSnapshot.load(directory).digests) != self._target_hash:
            raise UserError(
                f"The target of {directory.path} has changed. All annotations are saved: run "
                "`biat-tsc label` again."
            )
        self._snapshot_version = current


def suggest_images(
    directory: RunDirectory, count: int | None, is_audit: bool
) -> list[tuple[Suggestion, str]]:
    """Implements `biat_tsc.suggest`. Returns each suggestion with its image's fingerprint."""
    if count is None:
        count = DEFAULT_AUDIT_SIZE if is_audit else ROUND_SIZE
    if not isinstance(count, int) or count < 1:
        raise UserError(f"count must be a positive integer, not {count!r}.")
    learner = ActiveLearner(directory)
    if has_embedding_suffix(learner.metadata.config.data.target):  # Their names need not be files.
        learner.verifier.check_embeddings()
    else:
        check_images(directory, learner.target.paths)
    annotations = learner.load_annotations()
    model = learner.correct_model(annotations)
    if is_audit:
        indices = learner.select_audit_queries(annotations, count)
    else:
        indices = learner.select_queries(model, annotations, count)
    learner.check_unchanged(indices)
    paths = learner.snapshot.names if learner.base_directory == Path.cwd() else learner.target.paths
    first, second = model.predictions.labels, model.predictions.runner_up_labels
    names, fingerprints = annotations.classes.names, learner.target.fingerprints
    return [
        (Suggestion(paths[i], names[first[i]], names[second[i]]), fingerprints[i]) for i in indices
    ]


def write_suggestions(suggestions: Iterable[tuple[Suggestion, str]], file: IO[str]) -> None:
    """Writes CSV with an empty `label` column, so that no prediction becomes an annotation."""
    rows = ([x.path, None, x.likeliest, x.runner_up, key] for x, key in suggestions)
    write_table(SUGGESTION_COLUMNS, rows, file)


def check_finished(directory: RunDirectory) -> None:
    if directory.has_file(CONFIG_FILE) and not directory.has_file(RESULTS_FILE):
        command = _format_resume_command(directory)
        raise UserError(f"{directory.path} has not finished. To resume it: {command}")


def check_images(directory: RunDirectory, paths: Sequence[str | Path]) -> None:
    """Raises `UserError` if none of the target's `paths` is a file that a user could open."""
    if any(map(os.path.isfile, paths)):
        return
    if (target := directory.load_metadata().config.data.target).startswith("tfds:"):
        raise UserError(f"The target of {directory.path} is {target}, whose images are not files.")
    if has_embedding_suffix(target):
        raise UserError(
            f"{directory.path} was given embeddings, and {paths[0]} is not an image file. Add the "
            "images' `paths` to the target's .npz, or pass the completed output of `suggest` to "
            "--labeled."
        )
    raise UserError(f"{paths[0]} is missing. If the images have moved, run `adapt`.")


def _format_resume_command(directory: RunDirectory) -> str:
    options = f"--config={directory.path / 'config.json'}", f"--workdir={directory.path}"
    return shlex.join(["biat-tsc", *options])

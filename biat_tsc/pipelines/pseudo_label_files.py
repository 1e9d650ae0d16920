"""Stores a run's pseudo-labels and source issues, which a resumed run must not infer again."""

import logging

from flax.traverse_util import flatten_dict, unflatten_dict

from biat_tsc.labelers.base import PseudoLabels
from biat_tsc.labelers.label_noise import SourceIssues
from biat_tsc.runs.directory import PSEUDO_LABEL_DIRECTORY, DamagedFileError, RunDirectory
from biat_tsc.training.checkpoints import Checkpoint
from biat_tsc.utils import devices

log = logging.getLogger(__name__)


def save_pseudo_labels(
    directory: RunDirectory, labels: PseudoLabels, issues: SourceIssues | None, step: int
) -> None:
    """Stores the labels that the steps after `step` train on, so that a resumed run has them."""
    if devices.is_leader():
        (directory.path / PSEUDO_LABEL_DIRECTORY).mkdir(exist_ok=True)
        arrays = flatten_dict(labels.to_arrays() | (issues.to_arrays() if issues else {}), sep="/")
        directory.write_arrays(_get_file_name(step), arrays, fsync=True)


def restore_pseudo_labels(
    directory: RunDirectory, checkpoint: Checkpoint | None
) -> tuple[PseudoLabels | None, SourceIssues | None]:
    """Returns the labels that `checkpoint` was last trained on, and deletes any later ones."""
    stems = (name.removesuffix(".npz") for name in directory.list_names(PSEUDO_LABEL_DIRECTORY))
    steps = sorted(int(stem) for stem in stems if stem.isdecimal())
    # A killed run may have inferred labels that no checkpoint has trained on.
    while steps and steps[-1] >= (checkpoint.step if checkpoint else 0):
        name = _get_file_name(steps.pop())
        if devices.is_leader():
            (directory.path / name).unlink()
    if checkpoint and (arrays := checkpoint.attachments.get(PSEUDO_LABEL_DIRECTORY)):
        labels = PseudoLabels.from_arrays(arrays)  # Migrated.
        save_pseudo_labels(directory, labels, None, 0)
        return labels, None
    if not steps:
        return None, None
    try:
        arrays = unflatten_dict(directory.read_arrays(_get_file_name(steps[-1])), sep="/")
    except DamagedFileError as error:
        log.warning("%s. Inferring the pseudo-labels again.", error)
        return None, None
    return PseudoLabels.from_arrays(arrays), SourceIssues.from_arrays(arrays)


def _get_file_name(step: int) -> str:
    return f"{PSEUDO_LABEL_DIRECTORY}/{step}.npz"

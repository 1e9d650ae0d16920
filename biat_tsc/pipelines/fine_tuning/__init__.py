"""Fine-tunes a second network for `adapt`, where the frozen backbone's labels have no evidence.

1. It learns the source on strong views, and takes its BatchNorm statistics from the target.
2. It is compared with the frozen backbone. If it is preferred, it self-trains on the target.
3. If annotations prefer it too, a copy trains further on them and on the labels that they correct.

The network of steps 1 and 2 never sees an annotation, so the annotations remain a fair test of it.
"""

import logging

from ml_collections import ConfigDict

from biat_tsc.features.encoder import ImageEncoder
from biat_tsc.labelers.base import Evidence
from biat_tsc.models.hub import WEIGHTS_FILES, resolve_file
from biat_tsc.pipelines.fine_tuning.tuner import OPT_OUT_HINT, FineTuner
from biat_tsc.utils import devices
from biat_tsc.utils.errors import TransientError, UserError

MIN_TARGET_IMAGES = 100  # For `auto`. On fewer, the comparison is mostly noise.

log = logging.getLogger(__name__)


def check_weights(model: ConfigDict) -> None:
    """Raises `UserError` for a missing `model.fine_tune_weights`, before anything slow."""
    if model.fine_tune != "false" and model.fine_tune_weights:
        resolve_file(model.fine_tune_weights, *WEIGHTS_FILES, field="model.fine_tune_weights")


def should_fine_tune(tuner: FineTuner, evidence: Evidence) -> bool:
    """Applies `model.fine_tune` to the `evidence` for the labeler's result."""
    experiment, model = tuner.experiment, tuner.experiment.config.model
    if experiment.splits.stored_source and model.fine_tune != "false":
        return _can_reuse_teacher(tuner, evidence)
    if model.fine_tune != "auto":
        return bool(model.fine_tune == "true")
    has_images = isinstance(experiment.encoder, ImageEncoder)
    is_possible = has_images and experiment.evaluator.tables_hold_embeddings
    is_large_enough = len(experiment.splits.target) >= MIN_TARGET_IMAGES
    if evidence.is_independent or not (is_possible and is_large_enough):
        return False
    try:
        has_weights = bool(tuner.pretrained)
    except UserError as error:
        if model.fine_tune_weights:
            raise
        # An offline machine that has only the frozen backbone's files must still finish.
        log.warning("Not fine-tuning, so the labels may be less accurate: %s", error)
        has_weights = False
    if not devices.is_equal_across_hosts(has_weights):
        raise TransientError(f"Only some hosts could fetch the weights. {OPT_OUT_HINT}")
    return has_weights


def _can_reuse_teacher(tuner: FineTuner, evidence: Evidence) -> bool:
    """Without the source's images, only a network that the run already has can compete."""
    setting, reason = tuner.experiment.config.model.fine_tune, "needs the source's images"
    if setting == "auto" and evidence.is_independent:
        return False
    if tuner.stored_teacher:
        return True
    if setting == "true":
        raise UserError(f"model.fine_tune=true {reason}. {OPT_OUT_HINT}")
    if isinstance(tuner.experiment.encoder, ImageEncoder):
        log.warning("Not fine-tuning, which %s, so the labels may be less accurate.", reason)
    return False

"""A run's two models for new images: their estimated accuracies, their costs, and the default.

The fast model is the student. The accurate one passes its uncertain images to the VLM.
"""

from typing import Any

import jax

from biat_tsc.labelers.base import Evidence
from biat_tsc.models import siglip
from biat_tsc.models.inductive import InductiveModel

AUTO, FAST, ACCURATE = MODELS = "auto", "fast", "accurate"
# The accurate model is the default if it agrees with more of the run's labels. That gain is noisy
# and misses shared errors, so where many images are uncertain, a small loss is tolerated.
MIN_VLM_GAIN, MIN_VLM_FRACTION, MAX_VLM_LOSS = 0.01, 0.1, 0.02


def get_default_model(inductive: InductiveModel | None) -> str:
    if not inductive:
        return FAST
    agreement, vlm_agreement, vlm_fraction = inductive.generalization
    min_gain = -MAX_VLM_LOSS if vlm_fraction >= MIN_VLM_FRACTION else MIN_VLM_GAIN
    return ACCURATE if vlm_agreement - agreement >= min_gain else FAST


def describe_models(
    inductive: InductiveModel, run_accuracy: float, evidence: Evidence, fast_weights: Any
) -> dict[str, Any]:
    """Returns the entry `new_images` of results.json.

    Args:
        inductive: The run's.
        run_accuracy: The estimated accuracy of the run's own labels, in percent.
        evidence: What supports those labels.
        fast_weights: A pytree of the fast model's arrays, or of their shapes.
    """

    def describe_model(agreement: float, vlm_fraction: float, byte_count: int) -> dict[str, Any]:
        # Held-out agreement misses the labels' own errors, and so is too high. The run's estimate
        # is too low where independent evidence, but no annotation, supports it.
        estimate = (run_accuracy + 100 * agreement) / 2
        if not evidence.is_independent or evidence.annotation_count:
            estimate = min(estimate, run_accuracy)
        megabytes = round(byte_count / 1e6, 1)
        return {
            "estimated_accuracy": estimate,
            "megabytes": megabytes,
            "vlm_fraction": vlm_fraction,
        }

    agreement, vlm_agreement, vlm_fraction = inductive.generalization
    byte_count = 4 * sum(x.size for x in jax.tree.leaves(fast_weights))
    models = {FAST: describe_model(agreement, 0, byte_count)}
    if inductive.vlm_hash:
        byte_count += 4 * siglip.IMAGE_PARAMETER_COUNT
        models[ACCURATE] = describe_model(vlm_agreement, vlm_fraction, byte_count)
    default = get_default_model(inductive)
    estimate = models[default]["estimated_accuracy"]
    return {"estimated_accuracy": estimate, "default": default, "models": models}

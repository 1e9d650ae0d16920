"""Each preset's first steps at its real learning rates, on features correlated like a ResNet's.

Pooled features are positive and share a large mean. The loss is so steep in that direction that a
rate that suits later steps can make the new layers diverge, or TSC's student predict one class.
"""

import jax
import numpy as np
import pytest

from biat_tsc import load_config, methods
from biat_tsc.config.fields import apply_overrides
from biat_tsc.config.loading import get_preset_directory
from biat_tsc.methods.batch import Batch, BatchPseudoLabels
from biat_tsc.training.build import build_method

STEP_COUNT = 50
CLASS_COUNTS = {"domainnet": 126, "office_home": 65, "office31_ssda": 31, "office31": 31}
CLASS_COUNTS |= {"imageclef": 12, "demo": 10, "mnist_usps": 10, "adapt": 31}


def train_first_steps(preset, fields, spread):
    """Returns each step's cross-entropy, and the final fraction of the most predicted class."""
    config, class_count = load_config(preset, {"model.weights": "random"}), CLASS_COUNTS[preset]
    # After loading, or the preset would switch to its settings for a frozen backbone.
    config = apply_overrides(config, {"model.freeze": "all"} | fields)
    if config.method == "tsc_cdan":
        config = apply_overrides(
            config, {"cdan.hidden": 32}
        )  # Slow, and negligible in early steps.
    method, batch_size, random = (
        build_method(config, class_count),
        config.batch_size,
        np.random.default_rng(0),
    )
    feature_dim = method.network.backbone.width
    shared_mean, shift = random.normal(1, 0.3, feature_dim), random.normal(0, 0.3, feature_dim)
    factors = random.normal(0, 0.15, (16, feature_dim))  # Classes and noise share a few directions.
    centers = random.normal(0, spread, (class_count, 16))

    def sample_features(count, is_target):
        labels = random.integers(class_count, size=count, dtype=np.int32)
        x = (centers[labels] + random.normal(0, 0.6, (count, 16))) @ factors
        x += shared_mean + is_target * shift + random.normal(0, 0.5, x.shape)
        return x.clip(0).astype(np.float32), labels

    def sample_batch():
        target, target_labels = sample_features(batch_size * config.unlabeled_ratio, True)
        shots = sample_features(batch_size if config.data.shots else 0, True)
        batch = Batch(*sample_features(batch_size, False), *shots, target, np.arange(len(target)))
        if not methods.is_labeler(config.method):
            return batch
        # Those of an accurate labeler.
        probabilities = np.eye(class_count, dtype=np.float32)[target_labels]
        zeros = np.zeros(len(target), np.float32), np.zeros((batch_size, class_count), np.float32)
        return batch._replace(pseudo_labels=BatchPseudoLabels(probabilities, *zeros))

    @jax.jit
    def run_steps(batches, x):
        def run_step(state, batch):
            state, logs = method.update(state, batch, jax.random.fold_in(key, state.step))
            return state, logs["cross_entropy"]

        key, first_batch = jax.random.key(0), jax.tree.map(lambda x: x[0], batches)
        state, losses = jax.lax.scan(run_step, method.init(key, first_batch, None, len(x)), batches)
        return losses, method.predict(state, x).argmax(-1)

    batches = jax.tree.map(lambda *x: np.stack(x), *(sample_batch() for _ in range(STEP_COUNT)))
    losses, labels = jax.device_get(run_steps(batches, sample_features(1000, True)[0]))
    return losses, np.bincount(labels).max() / len(labels)


def detect_failures(preset, fields=None, spread=0.8):
    """At the default `spread`, the between-class variance is a fifth of the squared mean."""
    losses, largest_fraction = train_first_steps(preset, fields or {}, spread)
    failures = {
        "spike": not losses.max() < 1.3 * losses[0],
        "no progress": not losses[-5:].mean() < 0.8 * losses[0],
        "collapse": largest_fraction > 0.3,
    }
    return {failure for failure, is_present in failures.items() if is_present}


@pytest.mark.parametrize(
    "preset", sorted(file.stem for file in get_preset_directory().glob("*.py"))
)
def test_preset_starts_without_a_loss_spike_or_collapse(preset):
    assert not detect_failures(preset)


def test_biat_loss_spikes_at_mmes_learning_rate_without_warmup():
    fields = {"optimizer.warmup_steps": 0, "optimizer.learning_rate": 0.01}
    assert "spike" in detect_failures("domainnet", fields)


def test_student_collapses_in_a_short_run_unless_weighted_by_agreement():
    """The shorter the run, the sooner Eq. 8 ends the priority of a teacher with low confidence."""
    fields = {"num_steps": STEP_COUNT, "model.initializer": "pytorch", "optimizer.clip_norm": 0}
    assert not detect_failures("office31", fields, spread=0.5)
    assert "collapse" in detect_failures("office31", fields | {"tsc.earned_say": False}, spread=0.5)

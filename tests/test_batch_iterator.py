"""Sampling, augmentation, and the assembly of batches."""

import jax
import numpy as np
import pytest

from biat_tsc.config.fields import fill_defaults
from biat_tsc.features.batch_iterator import sample_indices
from biat_tsc.models.preprocessing import Preprocessing
from biat_tsc.pipelines.inputs import load_experiment
from tests.helpers import make_tiny_config


@pytest.mark.parametrize(("batch_size", "count"), [(4, 10), (10, 3), (5, 5)])
def test_every_epoch_holds_each_image_once(batch_size, count):
    indices = np.concatenate(
        [sample_indices(0, 0, step, batch_size, count) for step in range(count)]
    )
    epochs = indices.reshape(batch_size, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    assert len(np.unique(epochs, axis=0)) > 1


def test_streamed_batches_equal_resident_ones(domains_root):
    resident, streamed = (
        load_experiment(
            fill_defaults(make_tiny_config(domains_root, data__device_budget_gb=budget))
        ).create_batch_iterator()
        for budget in (1, 0)
    )
    assert resident.resident_rows and not streamed.resident_rows
    expected = list(resident.iterate_batches(range(7)))[2:]
    np.testing.assert_equal(
        *jax.device_get((list(streamed.iterate_batches(range(2, 7))), expected))
    )


def make_gradient_images(count, size):
    """A pixel's red value is its row index, and its green value its column index."""
    rows, columns = np.mgrid[:size, :size]
    return np.tile(np.stack([rows, columns, rows * 0], -1).astype(np.uint8), (count, 1, 1, 1))


def test_crops_reach_every_offset_and_half_are_flipped():
    x = Preprocessing(6, 4).preprocess_for_training(jax.random.key(0), make_gradient_images(400, 6))
    crops = Preprocessing().denormalize_images(np.asarray(x)).astype(int)
    corners = {tuple(corner) for corner in crops.min((1, 2))[:, :2]}
    assert corners == {(top, left) for top in range(3) for left in range(3)}
    assert np.mean(crops[:, 0, 0, 1] > crops[:, 0, 1, 1]) == pytest.approx(0.5, abs=0.1)


def test_resized_crops_stay_inside_and_span_the_areas():
    preprocessing = Preprocessing(100, 25, "resized_crop", flip=False)
    x = preprocessing.preprocess_for_training(jax.random.key(0), make_gradient_images(100, 100))
    crops = Preprocessing().denormalize_images(np.asarray(x)).astype(int)
    heights, widths = ((crops[:, -1, -1] - crops[:, 0, 0])[:, :2] / 96).T
    assert 0.07 < (heights * widths).min() < 0.15 and 0.75 < (heights * widths).max() <= 1
    assert (abs(np.log(heights / widths)) < np.log(4 / 3) + 0.06).all()

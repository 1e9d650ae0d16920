"""The inputs that `predict` accepts, and the `Prediction` tuples that it returns."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import biat_tsc
from biat_tsc.inference.inputs import iterate_items
from biat_tsc.runs.predictions import COLUMNS, Prediction
from biat_tsc.utils.errors import UserError
from tests.standins import write_image


@pytest.fixture(scope="module")
def predictions(shared_project):
    return biat_tsc.load(shared_project / "run").predict(shared_project / "night/red")


def get_fields(prediction):
    return {name: getattr(prediction, name) for name in COLUMNS}


def test_data_frame_and_dict_have_every_field(predictions):
    expected = [*map(get_fields, predictions)]
    assert None not in expected[0].values()
    assert pd.DataFrame(predictions).to_dict("records") == expected
    assert [prediction._asdict() for prediction in predictions] == expected
    assert list(pd.DataFrame([Prediction("unreadable.png"), *predictions])) == list(COLUMNS)


def test_copies_keep_every_field(predictions):
    original = predictions[0]
    copies = [copy.copy(original), copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    copies += [original._replace(), Prediction._make(original)]
    copies += [eval(repr(original), {"Prediction": Prediction})]
    for duplicate in copies:
        assert get_fields(duplicate) == get_fields(original)
        assert duplicate == original and len({duplicate, original}) == 1
    assert get_fields(original._replace(label="x")) == get_fields(original) | {"label": "x"}


@pytest.mark.parametrize("name", COLUMNS)
def test_equality_and_sets_compare_every_field(name, predictions):
    original, changed = predictions[0], predictions[0]._replace(**{name: "other"})
    assert (changed == original, changed != original) == (False, True)
    assert len({changed, original}) == 2


def test_prediction_is_still_a_tuple_of_three(predictions):
    path, label, confidence = prediction = predictions[0]
    assert prediction == (path, label, confidence) == prediction[:]
    assert (prediction.path, prediction.label, prediction.confidence) in {prediction}


RGB = np.random.default_rng(0).integers(256, size=(2, 6, 8, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (RGB[0], RGB[:1]),
        (RGB[0, ..., :1], RGB[:1, ..., 0]),
        (RGB[..., 0], RGB[..., 0]),
        (RGB[..., :1], RGB[..., 0]),
        (RGB.transpose(0, 3, 1, 2), RGB),
    ],
    ids=["HWC", "HW1", "NHW", "NHW1", "NCHW"],
)
def test_array_layout_is_detected(array, expected):
    np.testing.assert_array_equal(np.stack(list(iterate_items(array))), expected)


def test_ambiguous_channels_first_array_is_refused():
    with pytest.raises(UserError, match=r"\(3, 6, 8\) could be one image or 3 gray ones"):
        list(iterate_items(RGB[0].transpose(2, 0, 1)))


def test_list_file_expands_to_its_images(tmp_path):
    images = [write_image(tmp_path / name) for name in ("b.jpg", "a.jpg")]
    (tmp_path / "list.csv").write_text("path,site,by\nb.jpg,x,y\na.jpg,z,w\n")
    assert list(iterate_items(tmp_path / "list.csv")) == images

    (tmp_path / "list.csv").write_text("path\n")
    with pytest.raises(UserError, match="names no images"):
        list(iterate_items(tmp_path / "list.csv"))

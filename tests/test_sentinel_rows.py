"""An embedding that holds a sentinel, such as -9999, is named and skipped."""

import numpy as np
import pytest

import biat_tsc
from biat_tsc.data.readers.embeddings import EmbeddingStorage
from biat_tsc.estimator import AdaptiveClassifier
from biat_tsc.features.table import wrap_embeddings
from tests.vectors import SHORT_RUN, make_embeddings

(SOURCE, LABELS), (TARGET, TARGET_LABELS) = make_embeddings(0), make_embeddings(1)
RNG = np.random.default_rng(0)


def list_invalid_rows(values):
    return [*wrap_embeddings(EmbeddingStorage([""] * len(values), np.float32(values))).errors]


def append_sentinel_row(values, sentinel):
    return np.float32(np.vstack([values, np.r_[sentinel, values[0, 1:]]]))


@pytest.mark.parametrize("sentinel", [-9999, -999, 1e30, np.finfo(np.float32).min])
@pytest.mark.parametrize("columns", [slice(None), 5])
@pytest.mark.parametrize("row_count", [1, 10])
def test_sentinel_rows_are_invalid(sentinel, columns, row_count):
    values = RNG.normal(0, 3, (100, 768))  # One value of -999 multiplies a norm by only 12.
    values[:row_count, columns], values[-1, 0] = sentinel, 1e35
    assert list_invalid_rows(values) == [*range(row_count), 99]


@pytest.mark.parametrize(
    "values",
    [
        RNG.exponential(1, (500, 12)) * (RNG.random((500, 12)) < 0.03),
        RNG.normal(0, 1, (500, 12)) * RNG.lognormal(8, 1.5, (500, 1)),
        np.vstack([np.full((500, 12), 1e-3), SOURCE]),
        np.zeros((5, 12)),
    ],
    ids=["sparse", "long-tailed", "mostly duplicates", "all zero"],
)
def test_unusual_embeddings_are_valid(values):
    assert not list_invalid_rows(values)


def test_sentinel_rows_are_skipped_in_every_split_and_by_predict(tmp_path, caplog):
    source = append_sentinel_row(SOURCE, -999), np.r_[LABELS, 0]
    np.savez(tmp_path / "field.npz", embeddings=(target := append_sentinel_row(TARGET, -9999)))
    labeled = np.full((1, 12), 1e30), [0]  # It has no valid row to compare with.
    run = tmp_path / "run"
    biat_tsc.adapt(source, tmp_path / "field.npz", labeled=labeled, workdir=run, config=SHORT_RUN)

    model = biat_tsc.load(run)
    unreadable = model.results["unreadable"]
    assert [*unreadable] == ["source/60", f"{tmp_path}/field.npz/60", "labeled/0"]
    assert "holds -999," in unreadable["source/60"]
    assert all(f"{name} ({reason})" in caplog.text for name, reason in unreadable.items())
    assert [int(x.label) for x in model.predict(TARGET)] == TARGET_LABELS.tolist()
    assert model.predict(target[-1])[0].label is None


def test_estimator_gives_a_sentinel_row_uniform_probabilities():
    x = append_sentinel_row(np.vstack([SOURCE, TARGET]), -9999)
    model = AdaptiveClassifier(config=SHORT_RUN).fit(x, np.r_[LABELS, np.full(61, -1)])
    assert [*model.results_["unreadable"]] == ["target/60"]
    assert model.score(TARGET, TARGET_LABELS) == 1
    np.testing.assert_allclose(model.predict_proba(x[-1:]), 1 / 3)

"""Wrong source labels are listed in source_issues.csv, and withheld from the labeler."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import biat_tsc
from benchmarks.accuracy.label_noise import flip_labels, score_detection
from biat_tsc.labelers import label_noise
from biat_tsc.labelers.base import LabeledFeatures
from biat_tsc.utils.errors import RunInterrupted
from tests.helpers import parse_csv, request_stop_after
from tests.vectors import SHORT_RUN, make_embeddings

SOURCE, LABELS = make_embeddings(0)
# Without a domain shift, labels are accepted unless the source seems hard to separate.
TARGET, TARGET_LABELS = SOURCE + np.float32(0.05), LABELS
NOISY_LABELS = flip_labels(LABELS, 0.1, 0)
IS_FLIPPED = NOISY_LABELS != LABELS


def find_issues(embeddings, labels):
    return label_noise.find_source_issues(LabeledFeatures(np.float32(embeddings), labels))


def test_run_lists_and_survives_wrong_labels(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    names, path = np.array(["=a", "b", "c"]), Path("run/source_issues.csv")

    def adapt(**inputs):
        domains = (SOURCE, names[NOISY_LABELS]), (TARGET, names[TARGET_LABELS])
        return biat_tsc.adapt(*domains, workdir="run", config=SHORT_RUN, **inputs).results

    with request_stop_after(1), pytest.raises(RunInterrupted):
        adapt()
    results, table = adapt(), path.read_text()

    assert results["accuracy"] == 100 and results["statuses"]["accept"] >= 54
    [note] = results["notes"]
    assert "(6 of 60)" in note and "left out 6" in note and note in caplog.text
    rows, escaped = parse_csv(table), ["'=a", "b", "c"]
    assert table.startswith("path,label,suggested_label,score\n") and len(rows) == 60
    assert {tuple(row.values())[:3] for row in rows[:6]} == {
        (f"source/{n}", escaped[NOISY_LABELS[n]], escaped[LABELS[n]])
        for n in np.flatnonzero(IS_FLIPPED)
    }
    scores = [float(row["score"]) for row in rows]
    assert scores == sorted(scores, reverse=True) and scores[5] > 0.9 > 0.1 > scores[6]

    path.write_text("edited")
    assert adapt()["notes"] == [note] and path.read_text() == table
    assert Path("run/earlier/source_issues.csv").read_text() == "edited"
    adapt(labeled=(TARGET[:1], names[TARGET_LABELS[:1]]))
    assert Path("run/earlier/1/source_issues.csv").read_text() == table == path.read_text()


def test_only_flipped_labels_are_excluded():
    assert [*score_detection(LabeledFeatures(SOURCE, LABELS)).values()] == [0, 100, 100, 0]


@pytest.mark.parametrize("deviation", [1.5, 3, 100])
def test_class_overlap_is_not_mistaken_for_noise(deviation):
    noise = np.random.default_rng(0).normal(0, deviation, (5, *SOURCE.shape))
    assert np.mean([find_issues(SOURCE + x, LABELS).is_excluded for x in noise]) < 0.02


def test_duplicates_do_not_confirm_a_wrong_label():
    indices = np.repeat(np.arange(60), 1 + 9 * IS_FLIPPED)
    issues = find_issues(SOURCE[indices], NOISY_LABELS[indices])
    np.testing.assert_array_equal(issues.is_excluded, IS_FLIPPED[indices])


def test_samples_outside_the_reference_are_assessed():
    with mock.patch.multiple(label_noise, MAX_SAMPLES=45, BLOCK_SIZE=4):
        np.testing.assert_array_equal(find_issues(SOURCE, NOISY_LABELS).is_excluded, IS_FLIPPED)


@pytest.mark.parametrize("class_size", [1, 2, 4])
def test_class_of_mostly_flagged_samples_is_kept(class_size):
    labels = np.where(np.arange(60) < class_size, 3, NOISY_LABELS)
    issues = find_issues(SOURCE, labels)
    assert issues.is_excluded.any() and not issues.is_excluded[:class_size].any()


@pytest.mark.parametrize(
    ("embeddings", "labels"),
    [
        (SOURCE, flip_labels(LABELS, 0.35, 0)),
        (SOURCE[:3], LABELS[:3]),
        (np.zeros_like(SOURCE), LABELS),
    ],
    ids=["too noisy", "one sample of each class", "all zero"],
)
def test_source_that_cannot_be_cleaned_is_kept_whole(embeddings, labels):
    issues = find_issues(embeddings, labels)
    assert np.isfinite(issues.scores).all() and not issues.is_excluded.any()

"""`model.fine_tune`: its policy, its competition with the labeler, and the resulting runs."""

import contextlib
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import biat_tsc
from biat_tsc.annotations.competition import FineTunedTeacher
from biat_tsc.annotations.correction import AnnotationModel
from biat_tsc.annotations.posteriors import build_posterior
from biat_tsc.data.decoding import decode_image
from biat_tsc.inference.export import export_classifier
from biat_tsc.labelers import fine_tuned
from biat_tsc.labelers.base import Evidence, LabeledFeatures, PseudoLabels
from biat_tsc.labelers.evidence import estimate_interval
from biat_tsc.models.convnets import _make_bilinear_matrix
from biat_tsc.ops.statistics import KERNEL_TEMPERATURE
from biat_tsc.pipelines import correction, fine_tuning
from biat_tsc.pipelines.fine_tuning.rounds import RoundTrainer
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.runs.resume_checks import get_default_workdir
from biat_tsc.utils.errors import RunInterrupted
from tests.helpers import (
    assert_same_arrays,
    load_final_arrays,
    read_csv_by_stem,
    request_stop_after,
    write_domains,
    zero_bytes,
)

STEP_COUNT = 20
FIELDS = {"model.backbone": "small", "data.resize": 8, "data.crop": 8, "num_steps": 150}
FIELDS |= {"batch_size": 16, "model.large_teacher": False, "report": False}
TUNED = {"model.fine_tune": True, "model.fine_tune_backbone": "small"}
TUNED |= {"model.fine_tune_steps": STEP_COUNT}
LABELS = np.arange(120) % 3


def run_adapt(workdir="run", fields=TUNED, **options):
    return biat_tsc.adapt("day", "night", workdir=workdir, config=FIELDS | fields, **options)


@pytest.fixture(scope="module")
def finished_project(tmp_path_factory):
    """`day/`, `night/`, and a `run/` whose fine-tuned network has replaced the backbone."""
    with contextlib.chdir(write_domains(tmp_path_factory.mktemp("fine_tuned"), 24)):
        run_adapt(fields=TUNED | {"report": True})
        return Path.cwd()


@pytest.fixture
def project(finished_project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished_project, tmp_path / "project"))


@pytest.fixture
def training_spy():
    with mock.patch.object(RoundTrainer, "finish", autospec=True, wraps=RoundTrainer.finish) as spy:
        yield spy


def test_run_predicts_evaluates_and_exports_with_the_fine_tuned_backbone(project):
    model, expected = biat_tsc.load("run"), read_csv_by_stem("run/predictions.csv")
    assert model.results["fine_tuned"]
    assert model.results["accuracy"] == 100
    assert model.calibrator.temperature < KERNEL_TEMPERATURE
    assert any("follow the fine-tuned network" in x for x in model.results["reasons"])
    assert "fine-tuned backbone" in Path("run/report.json").read_text()
    assert "backbone, fine-tuned" in Path("run/report.html").read_text()
    predictions = model.predict("night")
    for x in predictions:
        row = expected[Path(x.path).stem]
        assert (x.label, x.status) == (row["label"], "review")
        assert x.confidence == pytest.approx(float(row["confidence"]), abs=1e-3)
    assert biat_tsc.evaluate("run") | {"source": "day", "target": "night"} == model.results

    session = onnxruntime.InferenceSession(export_classifier("run", "export") / "classifier.onnx")
    images = np.stack([decode_image(Path(x.path).read_bytes(), 8) for x in predictions])
    labels = session.run(None, {"images": images})[0].argmax(1)
    assert [model.classes[n] for n in labels] == [x.label for x in predictions]

    model.save("saved")
    assert biat_tsc.load("saved").predict("night") == predictions
    assert type(model).from_stored_form(model.to_stored_form()).predict("night") == predictions


# In the source's phase, in a round of self-training, and then in the student's training.
@pytest.mark.parametrize("stop_count", [7, STEP_COUNT + 7, 2 * STEP_COUNT + 7])
def test_resumed_run_equals_an_uninterrupted_one(stop_count, project):
    with request_stop_after(stop_count), pytest.raises(RunInterrupted):
        run_adapt("resumed")
    run_adapt("resumed")
    assert_same_arrays(
        load_final_arrays(Path("resumed").absolute()), load_final_arrays(Path("run").absolute())
    )
    assert read_csv_by_stem("resumed/predictions.csv") == read_csv_by_stem("run/predictions.csv")
    assert not [*Path("resumed").glob("fine_tuning/*/checkpoints")]


def test_repeating_the_command_repairs_the_backbone_without_training(project, training_spy):
    expected = biat_tsc.load("run").predict("night")
    zero_bytes(Path("run/frozen.safetensors"))
    with pytest.raises(biat_tsc.UserError, match="damaged"):
        biat_tsc.load("run")
    run_adapt()
    assert biat_tsc.load("run").predict("night") == expected
    assert not training_spy.called


def test_update_reuses_the_teacher_and_trains_on_the_annotations(project, training_spy):
    """The annotations swap two classes, and one image from outside the target adds a class."""
    names = {"red": "green", "green": "red", "blue": "blue"}
    Image.new("RGB", (16, 16), "yellow").save("yellow.png")
    rows = [f"night/{x}/{x}{n}.png,{label}" for x, label in names.items() for n in range(6)]
    Path("labels.csv").write_text("\n".join(["path,label", *rows, "yellow.png,yellow"]))

    Path("run/fine_tuning/annotated-images").mkdir()

    model = run_adapt(labeled="labels.csv")

    assert training_spy.call_count == 1
    assert model.metadata.fine_tuned != biat_tsc.load("run/earlier/1").metadata.fine_tuned
    assert model.classes == ["blue", "green", "red", "yellow"]
    predictions = model.predict("night")
    assert all(x.label == names[Path(x.path).parent.name] for x in predictions)
    assert sum(x.confidence == 1 for x in predictions) >= len(rows)  # Fingerprints still match.
    assert Path("run/fine_tuning/annotated-images").exists()


def test_turning_it_off_updates_an_interrupted_run(project):
    with request_stop_after(7), pytest.raises(RunInterrupted):
        run_adapt("stopped")
    assert not run_adapt("stopped", TUNED | {"model.fine_tune": False}).results["fine_tuned"]


def test_rejected_network_is_not_self_trained_and_keeps_the_backbone(project, monkeypatch):
    monkeypatch.setattr(fine_tuned, "MIN_SOURCE_ACCURACY", 1.01)
    # The request arrives after the last step's checkpoint.
    with (
        request_stop_after(STEP_COUNT + 1),
        pytest.raises(RunInterrupted, match=f"step {STEP_COUNT}"),
    ):
        run_adapt("rejected")
    assert not run_adapt("rejected").results["fine_tuned"]
    [metrics] = Path("rejected").glob("fine_tuning/*/metrics.jsonl")
    assert json.loads(metrics.read_text().splitlines()[-1])["step"] == STEP_COUNT
    assert AnnotationModel.load(RunDirectory("rejected")).fine_tuned.weight < 0.5


def test_auto_fine_tunes_only_without_evidence_and_with_weights(project, monkeypatch, caplog):
    fields = TUNED | {"model.fine_tune": "auto"}
    assert not run_adapt("small_target", fields).results["fine_tuned"]
    monkeypatch.setattr(fine_tuning, "MIN_TARGET_IMAGES", 10)
    assert run_adapt("no_evidence", fields).results["fine_tuned"]
    with mock.patch("biat_tsc.pipelines.correction.find_evidence", lambda *_: Evidence(True)):
        run_adapt("evidence", fields)
    with mock.patch("biat_tsc.models.hub.parse_source", lambda _: ("owner/missing", "main")):
        run_adapt("offline", {})
    assert "model.fine_tune_weights" in caplog.text
    assert [x.parent.name for x in sorted(Path().glob("*/fine_tuning"))] == ["no_evidence", "run"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model.fine_tune": "maybe"}, "model.fine_tune"),
        ({"model.freeze": "conv1"}, "model.freeze=all"),
        ({"method": "supervised"}, "applies to a labeler"),
        ({"model.fine_tune_weights": "missing.safetensors"}, "model.fine_tune_weights"),
    ],
)
def test_invalid_settings_are_rejected_before_the_run_exists(fields, message, project):
    with pytest.raises(biat_tsc.UserError, match=message):
        run_adapt("invalid", TUNED | fields)
    assert not Path("invalid/config.json").exists()


def test_default_workdir_is_that_of_runs_without_the_field():
    config = biat_tsc.load_config("adapt")
    older = biat_tsc.load_config("adapt", {"model.fine_tune": False})
    assert config.model.fine_tune == "auto"
    assert get_default_workdir(config) == get_default_workdir(older)


def make_clusters(seed, labels=LABELS):
    rng = np.random.default_rng(seed)
    return np.float32(3 * np.eye(3, 16)[labels] + 0.5 * rng.standard_normal((len(labels), 16)))


def test_comparison_prefers_only_labels_that_follow_the_frozen_neighbors():
    source, target = LabeledFeatures(make_clusters(0), LABELS), make_clusters(1)
    logits = np.eye(3, dtype=np.float32)[LABELS]
    shuffled = np.random.default_rng(0).permutation(logits)
    ratios = [fine_tuned.compute_consistency_ratio(x, source, target) for x in (logits, shuffled)]
    assert [bool(fine_tuned.Comparison(1, x).prefers_fine_tuned) for x in ratios] == [True, False]
    assert not fine_tuned.Comparison(0.7, ratios[0]).prefers_fine_tuned


def test_neighbors_correct_scattered_errors():
    noisy = np.where(np.arange(len(LABELS)) % 5, LABELS, (LABELS + 1) % 3)
    arguments = make_clusters(0), make_clusters(1), np.ones(3) / 3
    p = fine_tuned.refine_predictions(np.eye(3, dtype=np.float32)[noisy], *arguments)
    assert np.mean(p.argmax(1) == LABELS) > 0.95


@pytest.mark.parametrize(("fraction", "expected"), [(0.6, 0.6), (0.4, 0.5), (0.1, 0.1)])
def test_alignment_corrects_a_bias_but_not_a_label_shift(fraction, expected):
    margins = np.float32(4 * (np.linspace(0, 1, 1000) - 1 + fraction))
    p = fine_tuned.align_marginals(np.c_[margins, 0 * margins], np.array([0.8, 0.2]))
    assert np.mean(p.argmax(1) == 0) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("is_fine_tuned_correct", [False, True])
def test_annotations_overrule_the_preferred_teacher(is_fine_tuned_correct):
    """The kernel is uninformative, so only the choice of the teacher can correct the labels."""
    rng = np.random.default_rng(0)
    features = np.float32(rng.standard_normal((len(LABELS), 200)) / 200**0.5)
    correct, wrong = (
        build_posterior(np.float32(0.7 * np.eye(3)[x] + 0.1), np.zeros(len(x), np.float32))
        for x in (LABELS, rng.permutation(LABELS))
    )
    frozen, other, weight = (
        (wrong, correct, 0.1) if is_fine_tuned_correct else (correct, wrong, 0.9)
    )
    teacher, indices = FineTunedTeacher(other, weight), np.arange(20)
    model = AnnotationModel(features, frozen, indices[:0], Evidence(), teacher)

    before, after = (model.apply_annotations(x, LABELS[x], 3) for x in (indices[:0], indices))

    assert np.mean(before.probabilities.argmax(1) == LABELS) < 0.5
    assert np.mean(after.probabilities.argmax(1) == LABELS) > 0.95
    assert after.evidence.prefers_fine_tuned == is_fine_tuned_correct


def test_network_that_saw_the_annotations_changes_only_unconfident_labels():
    one_hot = np.eye(2)[[0, 0, 0]]
    labels = PseudoLabels(one_hot, correctness_probability=np.array([0.98, 0.78, 1]))
    changed = correction.apply_predictions(labels, 1 - one_hot)
    assert changed.probabilities.argmax(1).tolist() == [0, 1, 0]
    assert changed.correctness_probability.tolist() == [0.98, 0.7, 1]


def test_disagreement_widens_the_interval():
    agreeing = Evidence(tested_count=30, fine_tuned_weight=0.7)
    low, high = estimate_interval(70, 0, agreeing)
    wider_low, wider_high = estimate_interval(70, 0, agreeing._replace(disagreement=0.5))
    assert wider_low < low - 2
    assert wider_high > high + 2


@pytest.mark.parametrize("size", [24, 100])
def test_compact_resnet_resizes_like_pillow(size):
    image = np.random.default_rng(0).random((size, size), np.float32)
    expected = Image.fromarray(image).resize((64, 64), Image.Resampling.BILINEAR)
    matrix = _make_bilinear_matrix(size, 64)
    np.testing.assert_allclose(matrix @ image @ matrix.T, expected, atol=1e-5)


def test_update_without_the_source_keeps_the_fine_tuned_network(project, training_spy):
    expected = biat_tsc.load("run").metadata.fine_tuned
    config = Path("run/config.json").read_text()
    stored_source = json.loads(config)["data"]["source"]
    Path("run/config.json").write_text(config.replace(stored_source, str(Path("day").absolute())))
    shutil.rmtree("day")
    Path("night/red/red0.png").unlink()

    model = run_adapt(fields=TUNED | {"report": True})

    assert model.metadata.fine_tuned == expected and not training_spy.called
    assert model.results["accuracy"] == 100 and model.results["images"]["target"] == 71
    with pytest.raises(biat_tsc.UserError, match="fine_tune=true needs the source's images"):
        biat_tsc.adapt("run", "night", workdir="site", config=FIELDS | TUNED)

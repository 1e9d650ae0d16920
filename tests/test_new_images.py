"""Images that a run has not seen: its two models, their estimates, drift and the summary."""

import contextlib
import json
import shutil
import time
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
from PIL import Image

import biat_tsc
from biat_tsc.data.decoding import decode_image
from biat_tsc.features import encoder
from biat_tsc.inference import classifier
from biat_tsc.inference.drift import DriftReference, DriftStatistics
from biat_tsc.inference.export import export_classifier
from biat_tsc.inference.model_choice import describe_models
from biat_tsc.labelers.base import Evidence
from biat_tsc.labelers.inductive import approximate_calibrator
from biat_tsc.labelers.subspace import fit_subspace
from biat_tsc.models.calibrator import Calibrator
from biat_tsc.models.inductive import Generalization, InductiveModel
from biat_tsc.ops.statistics import normalize_rows
from biat_tsc.runs.predictions import STATUSES
from tests.deployment import add_vlm, list_manual_commands, run_command
from tests.helpers import CLASSES, capture_user_error, parse_csv, read_csv_by_stem, zero_bytes

FEATURE_DIM = 32


def write_occluded_images(directory, count, seed):
    """Every second image has a gray center, which is all that the backbone's crop shows."""
    rng = np.random.default_rng(seed)
    for channel, name in enumerate(reversed(CLASSES)):
        Path(directory, name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(0, 50, (16, 16, 3)) + 150 * np.eye(3, dtype=int)[channel]
            if index % 2:
                pixels[6:10, 6:10] = rng.integers(95, 105, 3)
            Image.fromarray(np.uint8(pixels)).save(Path(directory, name, f"{name}{index}.png"))


@pytest.fixture(scope="module")
def occluded_project(vlm_directory, tmp_path_factory):
    """The manual's commands, on images of which half need the VLM."""
    with contextlib.chdir(tmp_path_factory.mktemp("occluded")):
        for seed, name in enumerate(("studio", "field", "later")):
            write_occluded_images(name, 12, seed)
        for arguments in list_manual_commands("New images"):
            run_command(arguments, add_vlm(vlm_directory) | {"data.resize": 224})
        return Path.cwd()


def measure_accuracy(predictions):
    return np.mean([x.label == Path(x.path).parent.name for x in predictions])


def test_accurate_model_is_the_default_and_embeds_only_uncertain_images(
    occluded_project, monkeypatch
):
    counts, encode_items = [], classifier.encode_items
    monkeypatch.setattr(
        classifier, "encode_items", lambda x, *rest: counts.append(len(x)) or encode_items(x, *rest)
    )
    fast, default = (biat_tsc.load(occluded_project / "run", name) for name in ("fast", "auto"))

    assert measure_accuracy(fast.predict(occluded_project / "later")) < 0.85 and not counts
    assert measure_accuracy(default.predict(occluded_project / "later")) > 0.9
    assert default.model == "accurate" and 0 < sum(counts) <= 20
    models = default.results["new_images"]["models"]
    assert models["fast"]["megabytes"] < models["accurate"]["megabytes"]
    assert models["fast"]["estimated_accuracy"] <= models["accurate"]["estimated_accuracy"]

    counts.clear()
    expected = read_csv_by_stem(occluded_project / "run/predictions.csv")
    for row in default.predict(occluded_project / "field"):
        assert f"{row.confidence:.4f}" == expected[Path(row.path).stem]["confidence"]
    assert not counts


def test_onnx_file_of_the_accurate_model_equals_predict(occluded_project, tmp_path):
    export_classifier(occluded_project / "run", tmp_path, onnx_only=True)
    expected = biat_tsc.load(occluded_project / "run").predict(occluded_project / "later")

    images = np.stack([decode_image(Path(x.path).read_bytes(), 224) for x in expected])
    session = onnxruntime.InferenceSession(tmp_path / "classifier.onnx")
    probabilities, confidence, _, status = session.run(None, {"images": images})

    assert [CLASSES[n] for n in probabilities.argmax(1)] == [x.label for x in expected]
    assert [STATUSES[n] for n in status] == [x.status for x in expected]
    np.testing.assert_allclose(confidence, [x.confidence for x in expected], atol=0.02)


def test_run_holds_the_vlm_and_reports_its_loss(occluded_project, vlm_directory, tmp_path, caplog):
    biat_tsc.load(occluded_project / "run").save(tmp_path / "saved")
    config = tmp_path / "saved/config.json"
    config.write_text(config.read_text().replace(str(vlm_directory), str(tmp_path / "absent")))
    assert biat_tsc.load(tmp_path / "saved").model == "accurate"

    zero_bytes(tmp_path / "saved/vlm.safetensors")
    with pytest.raises(biat_tsc.UserError, match=r"vlm\.safetensors .* The fast model does not"):
        biat_tsc.load(tmp_path / "saved")
    (tmp_path / "saved/vlm.safetensors").unlink()
    assert biat_tsc.load(tmp_path / "saved").model == "fast"
    assert "Using the fast model" in caplog.text


def test_manual_commands_summarize_and_sort_the_new_batch(occluded_project):
    summary = json.loads((occluded_project / "summary.json").read_text())
    assert summary["images"] == sum(summary["statuses"].values()) == 36
    assert summary["drift"] is False and summary["model"] == "accurate"
    assert len(list(occluded_project.glob("sorted/*/*.png"))) == 36


def test_batch_is_sorted_by_status_and_the_command_names_what_is_wrong(project, capsys):
    shutil.copytree("night", "batch")
    Path("batch/damaged.png").write_bytes(b"not an image")
    expected = biat_tsc.sort("run", "expected")

    actual = biat_tsc.sort("run", "actual", images=["batch", "batch/damaged.png"])

    names = [
        {x.relative_to(root).as_posix() for x in root.glob("*/*")} for root in (actual, expected)
    ]
    assert names[0] == names[1] | {"review/damaged.png"}
    for arguments, message in (
        (["sort", "batch", "--output=batch/sorted"], "lies in batch"),
        (["predict", "batch", "--model=accurate"], "has only the fast model"),
        (["predict", "batch", "--summary=absent/summary.json"], "--summary must be a file"),
    ):
        assert message in capture_user_error(capsys, *arguments, "--workdir=run")


def test_predict_warns_of_drift_and_keeps_standard_output_for_the_table(project, capsys, caplog):
    Path("dark").mkdir()
    for file in Path("night").glob("*/*.png"):
        Image.open(file).point(lambda x: x // 10).save(f"dark/{file.name}")

    run_command(["predict", "dark", "--workdir=run", "--summary=summary.json"], {})

    assert len(parse_csv(capsys.readouterr().out)) == 72
    assert json.loads(Path("summary.json").read_text())["drift"] is True
    assert "Drift: these images differ" in caplog.text


def test_drift_needs_a_shared_change_and_not_other_class_frequencies(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    source, target, new = np.float32(
        4 * np.eye(FEATURE_DIM)[labels] + rng.normal(0, 0.5, (3, 300, FEATURE_DIM))
    )
    config = {"num_steps": 40, "model.bottleneck": 8, "report": False}
    model = biat_tsc.adapt((source, labels), target, workdir=tmp_path, config=config)
    shifted = new + np.float32(2 * np.eye(FEATURE_DIM)[-1])

    batches = new[:50], new, new[labels == 0], target, shifted[:9], shifted[:50]
    assert [model.summarize(x)["drift"] for x in batches] == [False] * 5 + [True]
    assert model.summarize(shifted[:9])["drift_score"] is None
    accuracy = 100 * np.mean(model.predict_proba(new).argmax(1) == labels)
    assert 100 * model.inductive.generalization.agreement == pytest.approx(accuracy, abs=4)


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        (Evidence(has_names=True), 80),
        (Evidence(), 60),
        (Evidence(has_names=True, annotation_count=10), 60),
    ],
)
def test_consistent_labels_raise_the_estimate_only_with_untested_evidence(evidence, expected):
    inductive = InductiveModel(None, Generalization(agreement=1), np.zeros(0))
    assert describe_models(inductive, 60, evidence, {})["estimated_accuracy"] == expected


def test_small_class_lies_in_the_subspace():
    rng, labels = np.random.default_rng(0), np.r_[np.arange(3000) % 10, [10] * 5]
    means, scales = rng.normal(size=(11, 256)), np.geomspace(3, 0.1, 256)
    x, new = (
        normalize_rows(means[y] + scales * rng.normal(size=(len(y), 256)))
        for y in (labels, [10] * 50)
    )

    weighted, unweighted = (
        fit_subspace(x, y, 11).compute_probabilities(new)[0] for y in (labels, 0 * labels)
    )

    assert np.mean(weighted > 0.5) < 0.1 < 0.9 < np.mean(unweighted > 0.5)


def test_near_duplicates_in_the_run_do_not_make_new_images_drift():
    rng = np.random.default_rng(0)
    x, new = (
        normalize_rows(
            4 * np.eye(FEATURE_DIM)[np.arange(n) % 3] + rng.normal(size=(n, FEATURE_DIM))
        )
        for n in (300, 50)
    )
    twins = normalize_rows(np.vstack([x, x + 0.01 * rng.normal(size=x.shape)]))
    reference = DriftReference.from_calibrator(
        Calibrator(np.zeros(FEATURE_DIM), twins, *[None] * 4), 3
    )

    (statistics := DriftStatistics()).add_embeddings(reference, new)

    assert statistics.compute_score() < 0.5


def test_statistics_of_a_few_images_reveal_none():
    x = np.float32(np.random.default_rng(0).normal(size=(1, FEATURE_DIM)))
    calibrator = Calibrator(x[0], 0 * x, np.zeros(1), np.ones(1), None, None)
    arrays = jax.tree.leaves(approximate_calibrator(calibrator, 3))
    assert not any(array.any() for array in arrays if FEATURE_DIM in array.shape)


def test_new_hard_link_to_the_weights_is_not_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "MIN_FILE_AGE_SECONDS", -1)
    (file := tmp_path / "weights").write_bytes(b"1")

    def open_tensors():
        return encoder.LazyTensors(file, "", lambda: {"x": np.frombuffer(file.read_bytes(), "u1")})

    _, linked, edited = (open_tensors() for _ in range(3))  # The first caches the digest.
    time.sleep(0.02)
    (tmp_path / "link").hardlink_to(file)
    assert linked["x"].tobytes() == b"1"
    file.write_bytes(b"2")
    with pytest.raises(biat_tsc.UserError, match="changed during the run"):
        edited["x"]

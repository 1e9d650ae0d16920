"""The default outputs of `adapt` with a VLM: statuses, the verdict and the report."""

import json
import pickle
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import biat_tsc
from biat_tsc.features.encoder import ImageEncoder
from biat_tsc.features.vlm import format_class_name
from biat_tsc.inference.predictions import build_predictions
from biat_tsc.labelers.base import Diagnostics, Evidence
from biat_tsc.main import run
from biat_tsc.pipelines.quality import assess_quality
from tests.helpers import (
    compute_export_probabilities,
    parse_csv,
    write_domains,
)

FIELDS = {"model.backbone": "small", "data.resize": 8, "data.crop": 8, "num_steps": 150}
FIELDS |= {"batch_size": 16, "model.large_teacher_images": 40}
OOD_COUNT = 12


@pytest.fixture(scope="module")
def vlm_project(vlm_directory, tmp_path_factory):
    """A directory with `day/`, `night/`, which also has striped OOD images, and their `run/`."""
    root, rng = write_domains(tmp_path_factory.mktemp("trust"), 12), np.random.default_rng(1)
    for n in range(OOD_COUNT):
        stripes = np.indices((16, 16, 3))[0] // 2 % 2 * 200 + rng.integers(50, size=(16, 16, 3))
        Image.fromarray(np.uint8(stripes)).save(root / "night" / f"ood{n}.png")
    config = FIELDS | {"model.large_teacher_weights": vlm_directory}
    biat_tsc.adapt(root / "day", root / "night", workdir=root / "run", config=config)
    return root


def test_each_image_gets_a_status_and_ood_images_are_unknown(vlm_project):
    rows = parse_csv((vlm_project / "run/predictions.csv").read_text())
    assert list(rows[0]) == ["path", "label", "confidence", "status", "runner_up", "unknown"]
    for row in rows:
        assert row["label"] != row["runner_up"]
        if "/ood" in row["path"]:
            assert row["status"] == "unknown" and float(row["confidence"]) < 0.5
        else:
            assert row["status"] != "unknown" and row["label"] in row["path"]


def test_predict_reproduces_the_run_and_unpacks_into_three_values(vlm_project):
    stored = parse_csv((vlm_project / "run/predictions.csv").read_text())
    predictions = biat_tsc.load(vlm_project / "run").predict([row["path"] for row in stored])
    for row, prediction in zip(stored, pickle.loads(pickle.dumps(predictions)), strict=True):
        _, label, confidence = prediction
        assert (label, prediction.status) == (row["label"], row["status"])
        expected = [float(row[name]) for name in ("confidence", "unknown")]
        assert [confidence, prediction.unknown] == pytest.approx(expected, abs=1e-3)


def test_unseen_kind_of_ood_image_is_unknown(vlm_project):
    stripes = np.uint8(np.indices((16, 16, 3))[1] // 2 % 2 * 255)
    model = biat_tsc.load(vlm_project / "run")
    ood, inlier = model.predict([stripes, vlm_project / "day/red/red0.png"])
    assert ood.status == "unknown" != inlier.status


def test_report_starts_with_the_verdict_and_ends_with_the_curves(vlm_project):
    results = json.loads((vlm_project / "run/results.json").read_text())
    page = (vlm_project / "run/report.html").read_text("utf-8").partition("<body>")[2]
    order = [
        f"<b>{results['verdict']}</b>",
        "What adaptation changed",
        "Out of distribution",
        "Training",
    ]
    assert sorted(order, key=page.index) == order
    assert "features-after" not in page and page.count("nearest: ") == OOD_COUNT
    assert biat_tsc.evaluate(vlm_project / "run") == results


def test_export_gives_the_calibrated_probabilities(vlm_project, tmp_path):
    assert run(["export", f"--workdir={vlm_project / 'run'}", f"--output={tmp_path}"]) == 0
    files = sorted((vlm_project / "night").rglob("*0.png"))
    images = np.stack([Image.open(file).resize((8, 8), Image.BILINEAR) for file in files])
    program = jax.export.deserialize(bytearray((tmp_path / "classifier.jaxexport").read_bytes()))
    expected = compute_export_probabilities(biat_tsc.load(vlm_project / "run"), files)
    np.testing.assert_allclose(program.call(images), expected, atol=1e-3)


def test_command_prints_the_verdict_and_embeds_nothing_twice(
    vlm_project, vlm_directory, tmp_path, monkeypatch, capsys, caplog
):
    monkeypatch.setattr(
        ImageEncoder, "__call__", lambda *_: pytest.fail("An image was embedded again.")
    )
    moved = shutil.copytree(vlm_project / "night", tmp_path / "night")
    fields = FIELDS | {"model.large_teacher_weights": vlm_directory, "report": False}
    flags = [f"--config.{field}={value}" for field, value in fields.items()]
    with caplog.at_level("INFO", "biat_tsc"):
        assert (
            run(
                ["adapt", str(vlm_project / "day"), str(moved), f"--workdir={tmp_path}/run", *flags]
            )
            == 0
        )
    summary = json.loads(capsys.readouterr().out)
    assert f"Verdict: {summary['verdict']}" in caplog.text and summary["estimated_accuracy"] > 40


@pytest.mark.parametrize("weights", ["", "absent", "{root}", "{root}/day/red/red0.png"])
def test_unavailable_vlm_weights_name_the_option_that_disables_it(
    weights, domains_root, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    config = FIELDS | {"model.large_teacher_weights": weights.format(root=domains_root)}
    with pytest.raises(biat_tsc.UserError, match=r"model\.large_teacher=false"):
        biat_tsc.adapt(
            domains_root / "day", domains_root / "night", workdir=tmp_path / "run", config=config
        )
    assert not (tmp_path / "run").exists()


def test_adapt_never_flips_images():
    assert not biat_tsc.load_config("adapt", {"model.freeze": "none"}).data.flip


def test_class_names_are_split_into_words():
    names = ["back_pack", "TrashCan", "teddy-bear", "青い猫"]
    assert [*map(format_class_name, names)] == ["back pack", "Trash Can", "teddy bear", "青い猫"]


@pytest.mark.parametrize(
    ("changes", "verdict", "reason"),
    [
        ({}, "good", "Between 89% and 100% of the labels"),
        ({"confidence": 0.8}, "check", "Between 69% and 98% of the labels"),
        ({"confidence": 0.6}, "unreliable", "Between 47% and 87% of the labels"),
        ({"ood_count": 40}, "check", "40% of the images look like none"),
        ({"first_class": 95}, "check", "95% of the images were given one class"),
        ({"source_accuracy": 0.7}, "check", "expected to get 70%"),
        ({"evidence": Evidence()}, "check", "Label ten images"),
        ({"evidence": Evidence(annotation_count=4)}, "check", "Label ten more images"),
        ({"evidence": None}, "check", "An earlier release"),
        ({"evidence": Evidence(has_annotations=True, tested_count=30)}, "good", "Between 84%"),
        # The estimate is high enough, but not its lower bound.
        (
            {"evidence": Evidence(has_annotations=True, tested_count=10), "confidence": 0.9},
            "check",
            "Between 63%",
        ),
    ],
)
def test_verdict_and_its_first_reason(changes, verdict, reason):
    scenario = {"confidence": 0.96, "ood_count": 0, "first_class": 50, "source_accuracy": 0.99}
    scenario |= {"evidence": Evidence(has_names=True)} | changes
    first_probability = np.where(
        np.arange(100) < scenario["first_class"], scenario["confidence"], 1 - scenario["confidence"]
    )
    predictions = build_predictions(
        np.c_[first_probability, 1 - first_probability]
    ).apply_ood_probability(1.0 * (np.arange(100) < scenario["ood_count"]), 0.9)
    diagnostics = Diagnostics(
        predictions.labels, scenario["source_accuracy"], evidence=scenario["evidence"]
    )

    assessment = assess_quality(predictions, diagnostics, "ab")

    assert assessment["estimated_accuracy"] == pytest.approx(100 * scenario["confidence"])
    assert assessment["verdict"] == verdict and reason in assessment["reasons"][0]

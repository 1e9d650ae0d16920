"""A stored run keeps decoding its data as it did at its start."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from biat_tsc import api
from biat_tsc.data.decoding.bit_depth import FULL_RANGE_SCALE
from biat_tsc.features import table
from biat_tsc.main import run
from tests.helpers import CLASSES, make_tiny_config


@pytest.fixture(autouse=True)
def working_directory(domains_root, tmp_path, monkeypatch):
    """An 8-bit source, and a 12-bit target whose classes differ in brightness."""
    monkeypatch.chdir(shutil.copytree(domains_root / "day", tmp_path / "day").parent)
    rng = np.random.default_rng(0)
    for name, max_value in zip(CLASSES, (400, 1000, 4000), strict=True):
        Path("night", name).mkdir(parents=True)
        for n in range(3):
            samples = rng.integers(max_value, size=(10, 10), dtype=np.uint16)
            Image.fromarray(samples).save(f"night/{name}/{n}.png")


def test_predict_renders_a_single_image_with_the_targets_scale(capsys, caplog):
    api.train(make_tiny_config(Path()), "run")
    model = api.load("run")
    dim = Image.open("night/blue/0.png")
    rendered = np.rint(np.asarray(dim) * (255 / 4095)).astype(np.uint8)
    np.testing.assert_allclose(model.embed(["night/blue/0.png", dim]), model.embed([rendered] * 2))

    with Path("run/predictions.csv").open() as file:
        stored = [(row["path"], row["label"]) for row in csv.DictReader(file)]
    assert run(["predict", "run/predictions.csv", "--workdir=run"]) == 0
    repeated = csv.DictReader(capsys.readouterr().out.splitlines())
    assert [(row["path"], row["label"]) for row in repeated] == stored

    caplog.clear()
    model.predict([Image.new("RGB", (4, 4))] * 5 + [dim.convert("F")])
    blank, unscaled = caplog.messages
    assert "blank" in blank and "5 in all" in blank and "its own range" in unscaled


def test_run_without_stored_scales_resumes_with_its_original_decoding(monkeypatch, caplog):
    images = sorted(Path("day").rglob("*.png"))
    Path("day.txt").write_text("".join(f"{p} {2 - CLASSES.index(p.parent.name)}\n" for p in images))
    with monkeypatch.context() as patch:
        patch.setattr(table, "compute_scale", lambda levels: FULL_RANGE_SCALE)
        first = api.train(make_tiny_config(Path()), "run")
    stored = json.loads(Path("run/config.json").read_text())
    del stored["scales"]
    Path("run/config.json").write_text(json.dumps(stored))

    resumed = api.train(make_tiny_config(Path(), data__source="day.txt", num_steps=8), "run")

    assert (resumed["step"], resumed["split_hash"]) == (8, first["split_hash"])
    assert api.evaluate("run")["confusion"] == resumed["confusion"]
    assert "not the images" not in caplog.text

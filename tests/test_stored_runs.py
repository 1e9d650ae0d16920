"""Runs of format 1 open whole, and no run depends on the preset that created it.

released/format1.tar.xz was written by commit 6b366e4, under /data, from the images and the weights
that it also holds: `finished` by `adapt`, `export` from that, and `stopped` by a SIGTERM to
demo:tsc_cdan at step 3 of 6. `unbroken.safetensors` is the model of that run without the signal.
"""

import csv
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from biat_tsc import api, load_config
from biat_tsc.config.defaults import default_config
from biat_tsc.config.fields import fill_defaults, flatten_config
from biat_tsc.main import run
from biat_tsc.runs.directory import RunDirectory
from tests.helpers import ROOT, assert_same_arrays, load_final_arrays, make_tiny_arguments
from tests.released import extract_archive


@pytest.fixture
def archive(tmp_path):
    return extract_archive("format1", tmp_path)


def get_path_overrides(archive):
    files = {"data.source": "day", "data.target": "night", "model.weights": "small.safetensors"}
    return {field: archive / name for field, name in files.items()}


def format_path_flags(archive):
    return [f"--config.{field}={path}" for field, path in get_path_overrides(archive).items()]


def read_stored_predictions(archive):
    with (archive / "finished/predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    files = [archive / row["path"].removeprefix("/data/") for row in rows]
    return files, [(r["label"], pytest.approx(float(r["confidence"]), abs=1e-3)) for r in rows]


def predict_labels(model, files):
    return [(label, confidence) for _, label, confidence in model.predict(files)]


def test_finished_run_of_format_1_predicts_scores_and_reports(archive):
    files, expected = read_stored_predictions(archive)
    model = api.load(archive / "finished")

    assert predict_labels(model, files) == expected
    assert (
        api.evaluate(archive / "finished", get_path_overrides(archive))["confusion"]
        == model.results["confusion"]
    )
    (archive / "finished/report.html").unlink()
    assert run(["report", f"--workdir={archive / 'finished'}"]) == 0
    assert "data:image/jpeg" in (archive / "finished/report.html").read_text("utf-8")


@pytest.mark.parametrize("name", ["finished", "stopped"])
def test_format_1_is_migrated_to_a_value_for_every_later_field(name, archive):
    config = RunDirectory(archive / name).load_metadata().config
    assert flatten_config(config).keys() >= flatten_config(default_config()).keys()
    assert flatten_config(fill_defaults(config)) == flatten_config(config)


def test_stopped_run_of_format_1_resumes_to_the_uninterrupted_result(archive, caplog):
    workdir = archive / "stopped"
    with caplog.at_level("INFO", "biat_tsc"):
        assert (
            run(
                [
                    f"--config={workdir}/config.json",
                    f"--workdir={workdir}",
                    *format_path_flags(archive),
                ]
            )
            == 0
        )

    assert "Resuming from step 3" in caplog.text
    resumed, uninterrupted = workdir / "model.safetensors", archive / "unbroken.safetensors"
    assert_same_arrays(*map(safetensors.numpy.load_file, (resumed, uninterrupted)), 1e-4)


def test_run_of_format_1_is_repeated_with_its_own_config(archive):
    config = f"--config={archive}/finished/config.json"
    assert (
        run(
            [
                config,
                f"--workdir={archive}/again",
                *format_path_flags(archive),
                "--config.report=false",
            ]
        )
        == 0
    )
    files, expected = read_stored_predictions(archive)
    assert predict_labels(api.load(archive / "again"), files) == expected


def test_export_of_format_1_runs_and_equals_a_new_one(archive):
    files, expected = read_stored_predictions(archive)
    metadata = json.loads((archive / "export/classifier.json").read_text())
    size = (metadata["preprocessing"]["resize"],) * 2
    images = np.stack([Image.open(file).resize(size, Image.BILINEAR) for file in files])
    assert run(["export", f"--workdir={archive / 'finished'}"]) == 0

    exports = archive / "export", archive / "finished/export"
    for export in exports:
        program = jax.export.deserialize(bytearray((export / "classifier.jaxexport").read_bytes()))
        probabilities = np.asarray(program.call(images))
        assert [(metadata["classes"][row.argmax()], row.max()) for row in probabilities] == expected
    for name in ("model.safetensors", "head.safetensors"):
        assert_same_arrays(*(safetensors.numpy.load_file(export / name) for export in exports))


def test_stored_config_does_not_depend_on_its_preset(domains_root, tmp_path):
    preset = tmp_path / "mine.py"
    preset.write_text((ROOT / "configs/demo.py").read_text())
    assert (
        run([f"--config={preset}:mme", *make_tiny_arguments(domains_root, tmp_path / "run")[1:]])
        == 0
    )
    preset.unlink()

    assert run([f"--config={tmp_path}/run/config.json", f"--workdir={tmp_path}/again"]) == 0

    assert_same_arrays(load_final_arrays(tmp_path / "again"), load_final_arrays(tmp_path / "run"))
    first, repeated = (
        RunDirectory(tmp_path / n).read_json("results.json") for n in ("run", "again")
    )
    assert repeated == first
    changed = load_config(f"{tmp_path}/run/config.json", {"method": "ent", "num_steps": 9})
    assert "mme" not in changed
    assert {"field": "num_steps", "preset": 1500, "run": 9} in changed.origin.departures

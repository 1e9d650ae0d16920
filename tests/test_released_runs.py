"""Runs of formats 2 and 3 open whole, and give the outputs that their own release stored."""

import csv
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from PIL import Image

import biat_tsc
from biat_tsc.main import run
from biat_tsc.runs import migration
from biat_tsc.runs.resume_checks import get_default_workdir
from tests.helpers import assert_same_arrays, load_final_arrays, read_csv_by_stem, zero_bytes
from tests.released import FORMAT_2_RELEASES, RELEASES, extract_archive, read_command

DATA_PATHS = {"data.source": "day", "data.target": "night", "model.weights": "small.safetensors"}
ALL_RELEASES = pytest.mark.parametrize("release", RELEASES, indirect=True)


@pytest.fixture
def release(request, tmp_path, monkeypatch):
    """An extracted archive, as the current directory, with an empty store of verified weights."""
    from biat_tsc.utils.cache import Store

    Store("hashes").file.unlink(missing_ok=True)
    monkeypatch.chdir(tmp_path)
    return extract_archive(getattr(request, "param", FORMAT_2_RELEASES[-1]), tmp_path)


def read_predictions(file, tolerance=None):
    """The rows by path. With a `tolerance`, their numbers compare approximately."""
    with Path(file).open(newline="") as lines:
        rows = [{name: cell or None for name, cell in row.items()} for row in csv.DictReader(lines)]
    for row in rows:
        for name in ("confidence", "unknown"):
            if row[name]:
                number = float(row[name])
                row[name] = pytest.approx(number, abs=tolerance) if tolerance else number
    return {row["path"]: row for row in rows}


def read_json(file):
    return json.loads(Path(file).read_text())


@ALL_RELEASES
@pytest.mark.parametrize("name", ["committee", "tsc_cdan"])
def test_finished_run_predicts_and_evaluates_as_stored(name, release):
    expected = read_predictions(f"{name}/predictions.csv", 1e-3)
    assert {p.path: p._asdict() for p in biat_tsc.load(name).predict([*expected])} == expected

    results, expected = biat_tsc.evaluate(name, DATA_PATHS), read_json(f"{name}/results.json")
    for key in ("accuracy", "estimated_accuracy", "teacher_accuracy"):
        assert results.get(key) == pytest.approx(expected.get(key), abs=0.01), key
    for key in ("confusion", "statuses", "split_hash", "answers"):
        assert key not in expected or results[key] == expected[key], key
    # An audit is evidence. Its own release also required the VLM for `good`.
    assert results["verdict"] == ("good" if expected.get("audit") else expected.get("verdict"))
    if audit := expected.get("audit"):
        assert {key: results["audit"][key] for key in audit} == audit
    else:
        assert not results.get("audit")


@ALL_RELEASES
def test_run_exports_the_stored_model_over_its_stored_export(release):
    paths = [*read_predictions("committee/predictions.csv")]
    images = np.stack([Image.open(path) for path in paths])
    expected = biat_tsc.load("committee").trace_network(images).logits.argmax(1)
    shutil.copytree("export", "stored")
    assert run(["export", "--workdir=committee", "--output=export"]) == 0

    for name in ("model.safetensors", "head.safetensors"):
        assert_same_arrays(
            *(safetensors.numpy.load_file(f"{x}/{name}") for x in ("export", "stored"))
        )
    program = jax.export.deserialize(bytearray(Path("export/classifier.jaxexport").read_bytes()))
    outputs = [program.call(images)]
    for file in Path().glob("*/classifier.onnx"):
        outputs += onnxruntime.InferenceSession(file).run(["probabilities"], {"images": images})
    for probabilities in outputs:
        np.testing.assert_array_equal(probabilities.argmax(1), expected)
    exemplar = safetensors.numpy.load_file("committee/model.safetensors")["doubt/examples"][0]
    is_format_2 = read_json("committee/config.json")["format_version"] == 2
    for directory, expected_count in (("stored", is_format_2), ("export", 0)):
        serialized = Path(directory, "classifier.jaxexport").read_bytes()
        assert serialized.count(exemplar.tobytes()) == expected_count


@ALL_RELEASES
@pytest.mark.parametrize("method", ["committee", "ntsc"])
def test_stopped_run_resumes_with_its_own_command(method, release, caplog):
    name = f"stopped_{method}"
    with caplog.at_level("INFO", "biat_tsc"):
        assert run(read_command(release, name)) == 0

    assert "Resuming from step 10" in caplog.text
    expected = read_predictions(f"uninterrupted_{method}.csv", 0.01)
    assert read_predictions(f"{name}/predictions.csv") == expected
    assert read_json(f"{name}/config.json")["format_version"] == migration.FORMAT_VERSION
    assert Path(name, "pseudo_labels/0.npz").exists() == (method == "committee")
    assert not any("pseudo_labels" in key for key in load_final_arrays(release / name))
    assert run(read_command(release, name)) == 0  # With config.json in the current format.


@pytest.mark.parametrize("release", RELEASES[:1], indirect=True)
def test_override_of_a_later_field_is_not_ignored(release, capsys):
    assert run([*read_command(release, "committee"), "--config.model.initializer=xavier"]) == 2
    assert "model.initializer is 'pytorch' there" in capsys.readouterr().err


@pytest.mark.parametrize("release", RELEASES[1:], indirect=True)
def test_annotations_and_audit_survive_an_update(release):
    annotations, audit = (
        read_csv_by_stem("committee/answers.csv"),
        read_json("committee/results.json")["audit"],
    )
    assert annotations["striped0"]["label"] == "unknown" and audit["images"] > 20
    suggested = Path(biat_tsc.suggest("committee", 1)[0].path)
    assert suggested.stem not in annotations
    Path("labels.csv").write_text(f"path,label\n{suggested},red\n")

    assert run([*read_command(release, "committee"), "--labeled=labels.csv"]) == 0

    predictions, results = (
        read_csv_by_stem("committee/predictions.csv"),
        read_json("committee/results.json"),
    )
    for stem, row in annotations.items():
        column = "status" if row["label"] == "unknown" else "label"
        assert predictions[stem][column] == row["label"]
    assert results["answers"] == len(annotations) + 1
    assert results["audit"]["images"] == audit["images"]


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("model.safetensors", "absent.safetensors"),
        ("frozen.safetensors", "small.safetensors"),
        ("frozen.safetensors", "random"),
    ],
)
def test_zeroed_weights_without_a_checksum_are_refused(name, weights, release):
    config = read_json("committee/config.json")
    config["model"]["weights"] = weights
    Path("committee/config.json").write_text(json.dumps(config))
    biat_tsc.load("committee")  # The cached verification must not cover the damaged file.
    zero_bytes(Path("committee", name))
    with pytest.raises(biat_tsc.UserError, match=f"{name} is damaged"):
        biat_tsc.load("committee")


def test_default_workdir_is_the_same_as_in_format_2(release):
    config = biat_tsc.load_config("committee/config.json")
    assert get_default_workdir(config) == "runs/adapt-committee-90d7e675"


def test_earliest_layouts_of_format_2_are_migrated(release):
    values = read_json("committee/config.json")
    expected = migration.migrate_config(values) | {"audit": [[4, 0], [2, 0]]}
    del values["committee"]["evenness"]
    values["committee"]["wariness"] = 3.0
    assert migration.migrate_config(values | {"audit": [4, 2]}) == expected

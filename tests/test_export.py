"""An export holds nothing about single images, and replaces the earlier one atomically."""

import errno
import hashlib
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from PIL import ExifTags, Image

import biat_tsc
from biat_tsc.data.decoding import decode_image
from biat_tsc.labelers.inductive import approximate_calibrator
from biat_tsc.main import run
from biat_tsc.models.calibrator import Calibrator
from biat_tsc.ops.statistics import normalize_rows
from tests.helpers import ROOT, capture_user_error, read_code_blocks, read_directory, run_adapt

FEATURE_DIM = 96
EXPORT_WITH_SIGNAL = """
import os, pathlib, sys
from biat_tsc.main import run
write_bytes = pathlib.Path.write_bytes
def write_and_signal(path, data):
    write_bytes(path, data)
    if path.name == "head.safetensors":
        os.kill(os.getpid(), int(sys.argv[1]))
pathlib.Path.write_bytes = write_and_signal
run(sys.argv[2:])
"""


@pytest.fixture(scope="module")
def embedding_run(tmp_path_factory):
    """A committee run on three classes of embeddings, and new ones, of which some are OOD."""
    rng, labels = np.random.default_rng(0), np.arange(600) % 3
    means, scales = 0.6 * rng.normal(size=(3, FEATURE_DIM)), np.linspace(1.5, 0.2, FEATURE_DIM)
    source, target, new = np.float32(
        means[labels] + scales * rng.normal(size=(3, 600, FEATURE_DIM))
    )
    new[:10, -10:] += 5
    workdir = tmp_path_factory.mktemp("embeddings") / "run"
    config = {"num_steps": 100, "model.bottleneck": 8, "report": False}
    biat_tsc.adapt((source, labels), target, workdir=workdir, config=config)
    return workdir, new


def export_run(workdir, output_directory):
    return run(["export", f"--workdir={workdir}", f"--output={output_directory}"])


def list_vectors(arrays, feature_dim):
    """Returns the nonzero rows and columns of length `feature_dim`, as unit vectors."""
    rows = [
        np.moveaxis(x, x.shape.index(feature_dim), -1) for x in arrays if feature_dim in x.shape
    ]
    vectors = np.vstack([x.reshape(-1, feature_dim) for x in rows])
    return normalize_rows(vectors[vectors.any(1)])


def test_export_holds_no_embedding_and_equals_predict_on_new_images(embedding_run, tmp_path):
    workdir, new = embedding_run
    assert export_run(workdir, tmp_path) == 0

    exemplars = safetensors.numpy.load_file(workdir / "model.safetensors")["doubt/examples"]
    for path, data in read_directory(tmp_path).items():
        assert len(data) < exemplars.nbytes / 4, path.name
        assert not any(exemplar[:2].tobytes() in data for exemplar in exemplars), path.name
    graph = onnx.load(tmp_path / "classifier.onnx").graph
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer]
    assert np.abs(exemplars @ list_vectors(arrays, FEATURE_DIM).T).max() < 0.7

    session = onnxruntime.InferenceSession(tmp_path / "classifier.onnx")
    names = [output.name for output in session.get_outputs()]
    assert names == ["probabilities", "confidence", "unknown", "status"]
    probabilities, confidence, unknown, status = session.run(None, {"embeddings": new})
    program = jax.export.deserialize(bytearray((tmp_path / "classifier.jaxexport").read_bytes()))
    np.testing.assert_allclose(program.call(new), probabilities, atol=1e-5)
    model = biat_tsc.load(workdir)
    np.testing.assert_allclose(probabilities, model.predict_proba(new), atol=1e-5)
    expected = model.predict(new)
    np.testing.assert_allclose(confidence, [x.confidence for x in expected], atol=1e-4)
    np.testing.assert_allclose(unknown, [x.unknown for x in expected], atol=1e-4)
    assert [("accept", "review", "unknown")[n] for n in status] == [x.status for x in expected]
    assert set(status) == {0, 1, 2}


def test_subspace_has_no_axis_near_an_outlier():
    rng = np.random.default_rng(0)
    exemplars = rng.normal(size=(600, FEATURE_DIM))
    exemplars[:60] = exemplars[0] + 0.01 * exemplars[:60]  # Near copies define a principal axis.
    exemplars = np.float32(normalize_rows(exemplars))
    reliability, zeros = np.full(600, 0.9), np.zeros(600)
    calibrator = Calibrator(zeros[:FEATURE_DIM], exemplars, zeros, reliability, None, None)

    arrays = jax.tree.leaves(approximate_calibrator(calibrator, 3))

    assert np.abs(exemplars @ list_vectors(arrays, FEATURE_DIM).T).max() < 0.6


def test_manual_example_agrees_with_predict_on_files_as_people_save_them(project, capsys):
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pixels = rng.integers(256, size=(40, 64, 4), dtype=np.uint8)
    Image.fromarray(pixels[..., :3]).save("a.jpg", exif=exif)
    Image.fromarray(pixels).save("transparent.png")
    Image.fromarray(pixels | np.uint8([255, 255, 255, 0])).save("white_drawing.png")
    Image.fromarray(pixels[..., :3]).convert("P").save("palette.png", transparency=0)
    Image.fromarray(pixels[..., :3]).convert("CMYK").save("cmyk.jpg")
    Image.fromarray(pixels[..., 0] * np.uint16(16)).save("night/12_bits.png")
    run_adapt()
    (_, command), (_, code) = read_code_blocks("ONNX")

    assert run(command.split()[1:]) == 0
    exec(code, scope := {})

    assert {x.name for x in Path("run/export").iterdir()} == {"classifier.onnx", "classifier.json"}
    assert scope["steps"]["scale"] == {"integer": [0, 4095]}
    for file in [*Path().glob("*.*g"), Path("night/12_bits.png")]:
        expected = decode_image(file.read_bytes(), 8, "bilinear", {"integer": (0, 4095)})
        np.testing.assert_array_equal(scope["load_image"](file), expected, err_msg=file.name)
    [expected] = biat_tsc.load("run").predict("a.jpg")
    assert capsys.readouterr().out.split()[-3::2] == [expected.status, expected.label]


def test_int8_is_refused_for_a_backbone_that_it_would_not_quantize(
    shared_project, tmp_path, capsys
):
    arguments = f"--workdir={shared_project / 'run'}", f"--output={tmp_path / 'export'}"
    assert "needs a DINOv2 backbone" in capture_user_error(capsys, "export", *arguments, "--int8")
    assert not (tmp_path / "export").exists()


def test_export_holds_no_path_or_fingerprint(shared_project, tmp_path):
    assert export_run(shared_project / "run", tmp_path) == 0
    with np.load(shared_project / "run/target.npz") as arrays:
        forbidden = [*arrays["digests"].tolist(), b".png", str(shared_project).encode()]
    forbidden += [b"classifier.py", str(ROOT).encode()]
    for path, data in read_directory(tmp_path).items():
        assert not [text for text in forbidden if text in data], path.name


def test_manifest_has_the_hash_of_each_file_and_a_damaged_backbone_is_refused(
    shared_project, tmp_path
):
    from biat_tsc.models.weights import read_tensors

    assert export_run(shared_project / "run", tmp_path) == 0
    backbone = tmp_path / "model.safetensors"
    assert read_tensors(str(tmp_path))
    intact = read_directory(tmp_path)
    backbone.write_bytes(intact[backbone][:-4096] + bytes(4096))
    with pytest.raises(biat_tsc.UserError, match=r"model\.safetensors is damaged"):
        read_tensors(str(tmp_path))
    manifest = json.loads(intact.pop(tmp_path / "classifier.json"))
    assert manifest["sha256"] == {p.name: hashlib.sha256(x).hexdigest() for p, x in intact.items()}


@pytest.fixture
def earlier_export(shared_project, tmp_path):
    """An export of another model than `embedding_run`'s, beside a file of the user's."""
    assert export_run(shared_project / "run", tmp_path / "export") == 0
    (tmp_path / "export/notes.txt").write_text("The user's own")
    return tmp_path / "export"


def test_failed_export_keeps_the_earlier_one(embedding_run, earlier_export, monkeypatch, capsys):
    before, write_bytes = read_directory(earlier_export), Path.write_bytes

    def write_until_full(path, data):
        if path.name == "classifier.onnx":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    assert export_run(embedding_run[0], earlier_export) == 2
    assert str(earlier_export / "classifier.onnx") in capsys.readouterr().err
    assert read_directory(earlier_export) == before


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM], ids=lambda x: x.name)
def test_killed_export_changes_nothing_and_can_be_repeated(
    signal_number, embedding_run, earlier_export
):
    if signal_number == signal.SIGTERM:  # A first export has no manifest that marks its files.
        shutil.rmtree(earlier_export)
    before = read_directory(earlier_export)
    arguments = ["export", f"--workdir={embedding_run[0]}", f"--output={earlier_export}"]
    command = [sys.executable, "-c", EXPORT_WITH_SIGNAL, str(int(signal_number)), *arguments]
    assert subprocess.run(command, cwd=ROOT).returncode in (-signal_number, 128 + signal_number)

    assert {
        p: x for p, x in read_directory(earlier_export).items() if p.parent == earlier_export
    } == before
    assert run(arguments) == 0
    names = {path.name for path in earlier_export.iterdir()} - {"notes.txt", "classifier.json"}
    assert names == {"classifier.jaxexport", "classifier.onnx", "head.safetensors"}

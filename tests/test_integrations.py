"""Backbones by name, ONNX, plugins and the dry run, including the manual's examples."""

import csv
import io
import json
import re
import shlex
import shutil
import sys
import time
import tomllib
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from PIL import Image

import biat_tsc
from biat_tsc import main, methods
from biat_tsc.features.build import build_encoder
from biat_tsc.features.encoder import ImageEncoder, infer_shapes
from biat_tsc.inference import export
from biat_tsc.models import siglip
from biat_tsc.models.architecture import Architecture
from biat_tsc.models.backbone import make_backbone
from biat_tsc.models.onnx.convert import to_onnx
from biat_tsc.models.vit import make_vit
from biat_tsc.models.weights import to_torch
from biat_tsc.sweeps import runtime_estimation
from tests import helpers
from tests.helpers import capture_user_error, format_flags, read_code_blocks, reset_plugins

REPOSITORY = "google/vit-base-patch16-224"
VIT = {"model_type": "vit", "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
VIT |= {"intermediate_size": 16, "image_size": 8, "patch_size": 4}
PROCESSOR = {"size": 8, "resample": 3, "image_mean": [0.2, 0.3, 0.4]}
SHORT_RUN = {"num_steps": 6, "batch_size": 8, "report": False, "model.large_teacher": False}
SMALL = SHORT_RUN | {"model.backbone": "small", "data.resize": 10, "data.crop": 8}
DIRECTORY_DATA = {"data.dataset": "", "data.root": "."}


def run_manual_section(heading, fields):
    """Runs the code under `heading`, with the overrides `fields`. Returns its variables."""
    scope = {}
    for language, text in read_code_blocks(heading):
        if file := re.match(r"# (\w+\.py)\n", text):
            Path(file[1]).write_text(text)
        elif language == "python":
            exec(text, scope)
        for _, *arguments in map(shlex.split, text.splitlines() if language == "sh" else []):
            is_training = arguments[0] not in ("predict", "export", "table")
            data_fields = DIRECTORY_DATA if arguments[0] != "adapt" else {}
            reset_plugins()
            assert main.run(arguments + format_flags(data_fields | fields) * is_training) == 0
    return scope


def draw_variables(backbone, size):
    rng = np.random.default_rng(0)

    def draw_array(path, x):
        noise = rng.random(x.shape, np.float32) - 0.5
        is_scale = path[-1].key in ("scale", "var")
        return 1 + noise if is_scale else 3 * noise / np.sqrt(np.prod(x.shape[:-1]), dtype="f")

    image = jax.ShapeDtypeStruct((1, size, size, 3), np.float32)
    return jax.tree.map_with_path(draw_array, infer_shapes(backbone, image)[1])


def write_model(directory, config=VIT, dtype=np.float32):
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    tensors = to_torch(draw_variables(make_vit(Architecture.from_config(config)), 8))
    tensors = {name: x.astype(dtype) for name, x in tensors.items()}
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")


def predict_with_onnx(directory, files):
    metadata = json.loads(Path(directory, "classifier.json").read_text())["preprocessing"]
    size, resample = (metadata["resize"],) * 2, Image.Resampling[metadata["resample"].upper()]
    images = np.stack([Image.open(file).resize(size, resample) for file in files])
    session = onnxruntime.InferenceSession(f"{directory}/classifier.onnx")
    return session.run(None, {"images": images})[0]


@pytest.fixture(autouse=True)
def working_directory(domains_root, tmp_path, monkeypatch):
    """Holds the manual's directories, and a hub cache with a tiny `REPOSITORY`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    for name in ("studio", "printed"):
        Path(name).symlink_to(domains_root / "day")
    for name in ("field", "handwritten"):
        Path(name).symlink_to(domains_root / "night")
    Image.open(domains_root / "night/red/red0.png").save("a.jpg")
    Path("coral.py").write_text(read_code_blocks("Adding a method")[0][1])
    write_model(
        (repository_directory := tmp_path / f"hub/models--{REPOSITORY.replace('/', '--')}")
        / "snapshots/1"
    )
    (repository_directory / "refs").mkdir()
    (repository_directory / "refs/main").write_text("1")
    yield
    reset_plugins()


def test_committee_on_a_named_backbone_opens_without_the_hub_and_runs_as_onnx(capsys):
    run_manual_section(
        "Backbones by name", SHORT_RUN | {"num_steps": 30, "model.precision": "float32"}
    )
    predicted = capsys.readouterr().out
    shutil.rmtree("hub")

    assert main.run(["predict", "field/", "--workdir=run"]) == 0
    assert predicted.endswith(capsys.readouterr().out)
    run_manual_section("ONNX", {})

    model, files = biat_tsc.load("run"), sorted(Path("field").glob("*/*.png"))
    assert capsys.readouterr().out.split()[-1] == model.predict("a.jpg")[0].label == "red"
    assert model.encoder.preprocessing.mean == pytest.approx(PROCESSOR["image_mean"])
    assert model.encoder.preprocessing.resize == 8 and model.calibrator
    for batch in (files, files[:1]):
        expected = helpers.compute_export_probabilities(model, batch)
        np.testing.assert_allclose(predict_with_onnx("run/export", batch), expected, atol=1e-5)
    assert main.run(["export", "--workdir=run"]) == 0
    exported = biat_tsc.load_config("adapt", {"model.backbone": "run/export"})
    assert build_encoder(exported).preprocessing == model.encoder.preprocessing


def test_model_directory_is_fine_tuned_and_its_run_opens_without_it(tmp_path, monkeypatch, capsys):
    write_model(Path("mine"), VIT | {"model_type": "clip_vision_model"}, jnp.bfloat16)
    fields = SHORT_RUN | {"model.backbone": "mine", "model.freeze": "embeddings", "method": "ent"}
    model = biat_tsc.adapt("studio", "field", workdir="run", config=fields)
    monkeypatch.chdir("hub")
    workdir = tmp_path / "run"
    assert main.run([f"--config={workdir}/config.json", f"--workdir={workdir}"]) == 0
    other = biat_tsc.load_config(f"{workdir}/config.json", {"model.backbone": REPOSITORY})
    assert build_encoder(other).backbone.architecture.model_type == "vit"
    shutil.rmtree(tmp_path / "mine")

    assert biat_tsc.evaluate(workdir)["accuracy"] == model.results["accuracy"]
    assert main.run(["export", f"--workdir={workdir}"]) == 0
    assert json.loads((workdir / "export/classifier.json").read_text())["backbone"] == "mine"
    stored = (workdir / "config.json").read_text()
    (workdir / "config.json").write_text(stored.replace("clip_vision_model", "os:system"))
    assert "model.architecture is damaged" in capture_user_error(
        capsys, "export", f"--workdir={workdir}"
    )


def test_model_image_size_keeps_the_presets_margin_unless_overridden():
    def get_sizes(preset, **fields):
        data = biat_tsc.load_config(preset, {"model.backbone": REPOSITORY, **fields}).data
        return data.resize, data.crop

    assert (get_sizes("adapt"), get_sizes("office31")) == ((8, 8), (9, 8))
    assert get_sizes("adapt", **{"data.resize": 16, "data.crop": 12}) == (16, 12)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "convnext"}, "it is a convnext model.*embeddings"),
        ({"architecture": "resnet18"}, "no model of transformers.*embeddings"),
        (VIT | {"hidden_act": "mish"}, "mish.*embeddings"),
        (VIT | {"image_size": [8, 16]}, "not square"),
        (VIT | {"num_attention_heads": 5}, "dimensions are not valid"),
        (VIT | {"num_channels": 1}, "RGB"),
        ([1], "cannot be a backbone"),
        (VIT, "contains no model.safetensors"),
    ],
)
def test_unsupported_model_is_refused(config, message, capsys):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    arguments = ["adapt", "studio", "field", "--config.model.backbone=./model", "--workdir=run"]
    assert re.search(message, capture_user_error(capsys, *arguments)) and not Path("run").exists()


def test_feature_cache_key_covers_everything_that_features_depend_on():
    def compute_cache_key(backbone):
        return ImageEncoder(backbone, to_torch(draw_variables(backbone, 8)), "", "hash").fingerprint

    def make_custom_backbone(factor):
        class CustomBackbone(type(make_backbone("small"))):
            def stage(self, name, x, training):
                return factor * super().stage(name, x, training)

        return CustomBackbone().replace_preprocessing(resize=8, crop=8)

    assert (
        compute_cache_key(make_custom_backbone(1.5))
        == compute_cache_key(make_custom_backbone(1.5))
        != compute_cache_key(make_custom_backbone(2.5))
    )
    first, other = (
        make_vit(Architecture.from_config(VIT | {"num_attention_heads": n})) for n in (2, 4)
    )
    assert compute_cache_key(first) != compute_cache_key(other)
    built_in = [make_backbone("dinov2_small"), make_backbone("dinov2_base"), siglip.SigLIP()]
    assert [backbone.signature for backbone in built_in] == ["DINOv2", "DINOv2Base", "SigLIP"]


@pytest.mark.parametrize(
    ("backbone", "size"),
    [
        (make_backbone("small"), 12),
        (make_backbone("resnet18"), 33),
        (make_backbone("resnet18_compact"), 70),
        (make_backbone("alexnet").split_stages("features")[0], 70),
        (make_vit(Architecture.from_config(VIT | {"model_type": "siglip_vision_model"})), 8),
        (make_vit(Architecture.from_config(VIT | {"model_type": "clip_vision_model"})), 8),
        (make_vit(Architecture.from_config(VIT | {"model_type": "dinov2_with_registers"})), 13),
        (
            make_vit(
                Architecture.from_config(VIT | {"model_type": "dinov2", "use_swiglu_ffn": True})
            ),
            12,
        ),
    ],
)
def test_each_backbone_runs_as_onnx_in_float32(backbone, size):
    def build_forward(backbone):
        return ImageEncoder(backbone, to_torch(variables), "", "").encode_in_jax

    backbone = backbone.replace_preprocessing(resize=size + 3, crop=size)
    variables = draw_variables(backbone, size)
    images = np.random.default_rng(0).integers(256, size=(3, size + 3, size + 3, 3), dtype="u1")
    image = jax.ShapeDtypeStruct(images.shape[1:], images.dtype)

    model = to_onnx(build_forward(backbone.clone(dtype=jnp.bfloat16)), image, ("x", "y"))

    onnx.checker.check_model(model, full_check=True)
    [actual] = onnxruntime.InferenceSession(model).run(None, {"x": images})
    expected = build_forward(backbone)(images)
    assert np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected)


def test_operators_of_custom_backbones_convert_to_onnx():
    def apply_operators(x):
        y = nn.avg_pool(x, (2, 3), (1, 2), "SAME") + nn.max_pool(x, (3, 3), (1, 2), "SAME")
        y = jnp.stack([nn.gelu(y, False), jnp.sin(y) * jnp.cos(y), jnp.abs(y) ** 0.3], 2)
        return jnp.where((y != 0) & ~(y < 0.1) | (y >= 1), jnp.sqrt(y**2), -jnp.sign(y)).min(1)

    x = np.random.default_rng(0).normal(size=(2, 5, 6, 3)).astype("f")
    model = to_onnx(apply_operators, jax.ShapeDtypeStruct(x.shape[1:], x.dtype), ("x", "y"))
    [actual] = onnxruntime.InferenceSession(model).run(None, {"x": x})
    np.testing.assert_allclose(actual, jax.jit(apply_operators)(x), atol=1e-5)


def test_custom_backbone_exports_and_replaces_only_its_own_files(capsys, caplog, monkeypatch):
    run_manual_section("Your own backbone", SHORT_RUN)
    metadata = json.loads((description := Path("run/export/classifier.json")).read_text())
    del metadata["files"]  # As 0.1.0 left it.
    description.write_text(json.dumps(metadata))
    Path("run/export/classifier.onnx").unlink()
    assert main.run(["export", "--workdir=run"]) == 0
    files = sorted(Path("field").glob("*/*0.png"))
    expected = biat_tsc.load("run").predict_proba(files)
    np.testing.assert_allclose(predict_with_onnx("run/export", files), expected, atol=1e-5)
    reset_plugins()
    shutil.copy("tiny.py", "run")
    assert "--plugin=FILE" in capture_user_error(capsys, "predict", "a.jpg", "--workdir=run")

    Path("odd.py").write_text(Path("tiny.py").read_text().replace("x.mean(", "x.cumsum(1).mean("))
    assert main.run(["export", "--plugin=odd.py", "--workdir=run"]) == 0
    assert "uses JAX's cumsum" in caplog.text and not Path("run/export/classifier.onnx").exists()
    Path("run/export/classifier.onnx").write_text("Someone else's")
    assert "already holds" in capture_user_error(
        capsys, "export", "--plugin=tiny.py", "--workdir=run"
    )
    monkeypatch.setattr(export, "MAX_PROGRAM_BYTES", 100)
    assert main.run(["export", "--workdir=run"]) == 0
    assert "over 2 GB" in caplog.text and not Path("run/export/classifier.jaxexport").exists()
    assert Path("run/export/classifier.onnx").read_text() == "Someone else's"


def test_custom_method_works_with_adapt_sweep_and_table(capsys):
    run_manual_section("Your own method", SMALL)

    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])["coral"] > 0
    [file] = Path("sweeps").rglob("results.json")
    results, stdout = json.loads(file.read_text()), capsys.readouterr().out
    assert f"| tsc_coral | {results['accuracy']:.1f} |" in stdout
    assert f"| coral | {results['teacher_accuracy']:.1f} |" in stdout
    shutil.copytree(file.parent, file.parents[2] / "only_at/seed0")  # An ablation's row.
    for flags, row_count in (([], 2), (["--methods", "coral"], 1)):
        assert main.run(["table", "demo-0shot", "--workdir=sweeps", "--format=csv", *flags]) == 0
        records = csv.DictReader(io.StringIO(capsys.readouterr().out))
        assert sum(bool(record["mean"]) for record in records) == row_count
    arguments = ["sweep", "demo-0shot", "--workdir=sweeps", "--methods", "coral"]
    assert "--plugin=FILE" in capture_user_error(capsys, *arguments)
    assert "no file absent.py" in capture_user_error(capsys, *arguments, "--plugin=absent.py")


def test_installed_method_is_imported_only_when_used(tmp_path, monkeypatch, request):
    [pyproject] = (text for language, text in read_code_blocks("Plugins") if language == "toml")
    [(group, entry_points)] = tomllib.loads(pyproject)["project"]["entry-points"].items()
    lines = [f"{name} = {value}" for name, value in (entry_points | {"hollow": "json"}).items()]
    (metadata := tmp_path / "coral-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: coral\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("coral", None))
    reset_plugins()

    assert "tsc_coral" in methods.list_methods() and "coral" not in sys.modules
    config = SMALL | {"method": "coral", "coral.weight": 0}
    biat_tsc.adapt("studio", "field", workdir="run", config=config)

    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])["coral"] == 0
    with pytest.raises(biat_tsc.UserError, match="json should register the method 'hollow'"):
        biat_tsc.load_config("demo:hollow")


@pytest.fixture
def fake_clock(monkeypatch):
    """A clock on which a training step takes a second, and all else nearly no time."""
    steps, train_step = [], runtime_estimation.train_step
    monkeypatch.setattr(
        runtime_estimation, "train_step", lambda *x: steps.append(1) or train_step(*x)
    )
    clock = {"perf_counter": staticmethod(lambda: len(steps) + time.perf_counter() / 1e9)}
    monkeypatch.setattr(runtime_estimation, "time", type("Clock", (), clock))
    monkeypatch.setattr(runtime_estimation, "MAX_CALLS", 2)


def test_dry_run_estimates_the_duration_without_data(fake_clock, capsys):
    fields = {"model.backbone": "small", "model.freeze": "conv2", "data.resize": 8, "data.crop": 8}
    run_manual_section(
        "Before spending days", fields | {"data.dataset": "office31", "model.weights": "a/b"}
    )

    stdout = capsys.readouterr().out
    assert "to do     office31/dslr-amazon-0shot/tsc_cdan/seed2\n" in stdout
    assert "36 runs: 36 to do." in stdout
    assert "The dslr images of office31 are not in .: the sweep will download domain_" in stdout
    assert "The weights a/b: the sweep will download them." in stdout
    assert "About 100.0 hours (4.2 days) for 36 runs" in stdout
    assert not Path("sweeps").exists() and not Path("tfds").exists()


def test_dry_run_counts_only_the_remaining_work(fake_clock, capsys):
    sweep = ["sweep", "demo-0shot", "--workdir=sweeps", "--methods", "supervised"]
    sweep += format_flags(DIRECTORY_DATA | SMALL | {"num_steps": 40, "checkpoint_every": 30})
    assert main.run([*sweep, "--seeds=2"]) == 0
    method_directory = Path("sweeps/demo/printed-handwritten-0shot/supervised")
    (method_directory / "seed1/results.json").unlink()
    shutil.rmtree(method_directory / "seed1/checkpoints/40")
    shutil.copytree(method_directory / "seed0", method_directory / "seed2")
    before = helpers.read_directory("sweeps")
    capsys.readouterr()

    assert main.run([*sweep, "--seeds=4", "--dry-run"]) == 0

    stdout = capsys.readouterr().out
    assert "4 runs: 1 finished, 1 begun, 1 refused, 1 to do.\nNothing is missing." in stdout
    assert "seed1: at step 30 of 40" in stdout and "seed is 0 there and 2 here" in stdout
    assert "About 50 seconds for 2 runs" in stdout
    assert helpers.read_directory("sweeps") == before
    assert main.run([*sweep, "--dry-run", "--config.data.root=absent"]) == 0
    assert "There is no directory or list" in capsys.readouterr().out


def test_dry_run_lists_the_manual_downloads(monkeypatch, capsys):
    monkeypatch.setattr(
        runtime_estimation.Profiler,
        "measure_timings",
        lambda *_: runtime_estimation.Timings(1, 0, 0, 0),
    )
    arguments = ["sweep", "biat-2", "--dry-run", "--workdir=sweeps", "--tasks", "Home:1"]
    assert main.run([*arguments, "--methods", "mme", "--shard=1/36", "--config.data.root=."]) == 0
    stdout = capsys.readouterr().out
    assert "- alexnet needs its pretrained weights as a file" in stdout
    assert "get OfficeHomeDataset_10072016.zip from" in stdout
    assert "About 13.9 hours for 1 run " in stdout and "if none stops early" in stdout

"""A frozen DINOv2 in int8: close to float32, independent of the batch, and used only on a CPU."""

import json
import pickle

import jax
import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import biat_tsc
from biat_tsc.config.fields import fill_defaults
from biat_tsc.data.decoding import decode_image
from biat_tsc.features import encoder as encoder_module
from biat_tsc.features.build import build_encoder
from biat_tsc.features.encoder import ImageEncoder, infer_shapes
from biat_tsc.main import run
from biat_tsc.models.architecture import Architecture
from biat_tsc.models.onnx import int8
from biat_tsc.models.onnx.convert import to_onnx
from biat_tsc.models.siglip import SigLIP
from biat_tsc.models.transformer import linear
from biat_tsc.models.vit import DINOv2, make_vit
from biat_tsc.models.weights import to_torch
from biat_tsc.utils import devices

make_rng = np.random.default_rng
VIT = {"model_type": "dinov2", "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"image_size": 8, "patch_size": 4}
IMAGES = make_rng(0).integers(256, size=(5, 8, 8, 3), dtype="u1")


def draw_tensors(backbone):
    variables, rng = infer_shapes(backbone, jax.ShapeDtypeStruct((1, 8, 8, 3), "f"))[1], make_rng(0)

    def draw_array(path, x):
        return (str(path[-1].key) == "scale") + 0.15 * rng.standard_normal(x.shape, "f")

    return to_torch(jax.tree.map_with_path(draw_array, variables))


def make_encoder(use_int8=True, **fields):
    backbone = make_vit(Architecture.from_config(VIT | fields)).replace_preprocessing(
        resize=8, crop=8
    )
    return ImageEncoder(backbone, draw_tensors(backbone), "", "", use_int8)


def compute_relative_error(actual, expected):
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def build_linear_graph(kernel, token_count):
    row = jax.ShapeDtypeStruct((token_count, len(kernel)), "f")
    return to_onnx(lambda x: linear(x, kernel, None, "float32"), row, ("x", "y"), int8.LAYER_RULES)


@pytest.fixture
def fields(tmp_path):
    """Overrides that give `adapt` a tiny DINOv2."""
    (directory := tmp_path / "vit").mkdir()
    (directory / "config.json").write_text(json.dumps(VIT))
    save_file(make_encoder().tensors, directory / "model.safetensors")
    fields = {"model.backbone": str(directory), "data.resize": 8, "data.crop": 8}
    return fields | {"method": "supervised", "num_steps": 20, "report": False}


FAMILIES = [
    {"qkv_bias": False},
    {"model_type": "dinov2_with_registers", "use_swiglu_ffn": True, "image_size": 12},
]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_close_to_float32(family):
    encoder = make_encoder(**family)
    assert (
        1e-4
        < compute_relative_error(encoder(IMAGES), np.asarray(encoder.encode_in_jax(IMAGES)))
        < 0.04
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_other_layers_are_converted_exactly(family, monkeypatch):
    monkeypatch.delitem(int8.LAYER_RULES, "linear")
    encoder = make_encoder(**family)
    assert compute_relative_error(encoder(IMAGES), np.asarray(encoder.encode_in_jax(IMAGES))) < 1e-5


def test_output_is_independent_of_batch_core_count_and_pickling(monkeypatch):
    encoder = make_encoder()
    expected = encoder(IMAGES)
    monkeypatch.setattr(int8, "get_cpu_count", lambda: 1)
    for other in (make_encoder(), pickle.loads(pickle.dumps(encoder))):
        np.testing.assert_array_equal([other(image[None])[0] for image in IMAGES], expected)


def test_outlier_channel_preserves_the_differences_between_tokens():
    x, kernel = make_rng(0).standard_normal((2, 64, 64), "f")
    x[:, 3] = 100
    actual, expected = int8.PerSampleSession(build_linear_graph(kernel, 64))(x[None])[0], x @ kernel
    assert compute_relative_error(actual - actual.mean(0), expected - expected.mean(0)) < 0.08


def test_outlier_token_in_the_mlp_does_not_affect_the_others():
    x, kernel = make_rng(0).standard_normal((2, 64, 64), "f")
    x[5] *= 1000
    assert (
        compute_relative_error(
            int8.PerSampleSession(build_linear_graph(kernel[:, :16], 64))(x[None]),
            x @ kernel[:, :16],
        )
        < 0.04
    )


def test_no_two_products_overflow_16_bits_and_zeros_stay_zeros():
    kernel = make_rng(0).standard_normal((64, 16), "f")
    kernel[:, 0] = 0
    graph = build_linear_graph(kernel, 2)
    constants = map(onnx.numpy_helper.to_array, onnx.load_from_string(graph).graph.initializer)
    [levels] = [x for x in constants if x.dtype == np.int8]
    assert 2**14 < 2 * 255 * int(np.abs(levels).max()) < 2**15
    assert not int8.PerSampleSession(graph)(np.zeros((1, 2, 64), "f")).any()


def test_int8_applies_only_to_a_whole_built_in_dinov2_on_a_cpu(fields, monkeypatch):
    def make_config(**changes):
        changes = {name.replace("__", "."): value for name, value in changes.items()}
        return fill_defaults(biat_tsc.load_config("adapt", fields | changes))

    default_config = make_config()
    assert build_encoder(default_config).int8
    assert (
        build_encoder(default_config).fingerprint
        != build_encoder(make_config(model__precision="float32")).fingerprint
    )
    others = [{"model__precision": "bfloat16"}, {"model__int8": False}, {"model__freeze": "block0"}]
    others.append({"model__cache_frozen": False})
    others.append({"model__backbone": "small"})
    assert not any(build_encoder(make_config(**changes)).int8 for changes in others)
    assert DINOv2().supports_int8 and not SigLIP().supports_int8
    assert not type("Own", (DINOv2,), {"__module__": "mine"})().supports_int8

    monkeypatch.setattr(devices, "is_cpu_backend", lambda: False)
    monkeypatch.setattr(devices, "select_compute_dtype", lambda *_: np.dtype("f"))
    assert not build_encoder(default_config).int8


def test_run_keeps_its_numeric_precision(fields, domains_root, tmp_path, monkeypatch):
    workdir, target = tmp_path / "run", domains_root / "night"
    expected = biat_tsc.adapt(domains_root / "day", target, workdir=workdir, config=fields).embed(
        target
    )
    with monkeypatch.context() as patch:
        patch.setattr(encoder_module, "infer_shapes", lambda *_: pytest.fail("It was traced."))
        np.testing.assert_array_equal(biat_tsc.load(workdir).embed(target), expected)

    with monkeypatch.context() as patch:
        patch.setenv("BIAT_TSC_CACHE", str(tmp_path / "empty"))
        np.testing.assert_array_equal(biat_tsc.load(workdir).embed(target), expected)

    stored_config = json.loads((workdir / "config.json").read_text()) | {"format_version": 1}
    del stored_config["model"]["int8"]
    (workdir / "config.json").write_text(json.dumps(stored_config))
    old_model = biat_tsc.load(workdir)
    assert (
        old_model.encoder.precision == devices.select_compute_dtype("auto", fast_on_cpu=True).name
    )
    assert 0 < compute_relative_error(old_model.embed(target), expected) < 0.05


def test_int8_export_has_integer_weights_and_matches_predict(fields, domains_root, tmp_path):
    model = biat_tsc.adapt(
        domains_root / "day", domains_root / "night", workdir=tmp_path, config=fields
    )
    assert run(["export", f"--workdir={tmp_path}", "--onnx-only", "--int8"]) == 0

    contents = (tmp_path / "export/classifier.onnx").read_bytes()
    constants = map(onnx.numpy_helper.to_array, onnx.load_from_string(contents).graph.initializer)
    assert any(x.dtype == np.int8 for x in constants)
    files = sorted(domains_root.glob("day/*/*.png"))
    steps = model.encoder.preprocessing
    images = np.stack([decode_image(x.read_bytes(), steps.resize, steps.resample) for x in files])
    np.testing.assert_allclose(
        int8.PerSampleSession(contents)(images), model.predict_proba(files), atol=1e-4
    )

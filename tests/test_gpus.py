"""GPU and TPU behavior, tested with fake devices and lowered programs."""

import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest

from biat_tsc.config.fields import fill_defaults
from biat_tsc.methods.batch import Batch
from biat_tsc.training.build import build_method
from biat_tsc.utils import devices
from tests.helpers import ROOT, make_tiny_config

FAILING_PLUGIN = """
import os

def initialize():
    print(os.environ["XLA_FLAGS"])
    raise RuntimeError("the driver is too old")
"""
START_SCRIPT = """
import jax
from biat_tsc.utils import devices

devices.DRIVER_FILES = ["."]
try:
    devices.initialize_devices()
finally:
    print(jax.numpy.arange(3).sum())  # XLA aborts on a flag that it does not know.
"""


@pytest.fixture
def plugin_directory(tmp_path):
    """A directory with an installed CUDA plugin that fails to initialize."""
    (tmp_path / "fake_cuda.py").write_text(FAILING_PLUGIN)
    (dist_info := tmp_path / "fake_cuda-1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: fake_cuda\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text("[jax_plugins]\nxla_cuda13 = fake_cuda\n")
    return tmp_path


@pytest.fixture
def set_option():
    original_values = dict(jax.config.values)
    yield jax.config.update
    for name in ("jax_platforms", "jax_default_matmul_precision"):
        jax.config.update(name, original_values[name])


@pytest.fixture
def mock_device(monkeypatch, set_option):
    def set_device(platform, **attributes):
        monkeypatch.setattr(jax, "default_backend", lambda: platform)
        monkeypatch.setattr(jax, "devices", lambda: [types.SimpleNamespace(**attributes)])

    return set_device


@pytest.fixture
def startup_process(plugin_directory):
    variables = {
        "PYTHONPATH": str(plugin_directory),
        "JAX_PLATFORMS": "",
        "CUDA_VISIBLE_DEVICES": "0",
    }
    variables["TPU_SKIP_MDS_QUERY"] = "1"  # JAX tries every installed platform.
    return subprocess.run(
        [sys.executable, "-c", START_SCRIPT],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="a real GPU might start")  # noqa: PTH110
def test_plugin_receives_the_determinism_flag_and_its_failure_stops_the_run(startup_process):
    assert "UserError: JAX could not start the GPU" in startup_process.stderr
    flags, total = startup_process.stdout.splitlines()
    assert flags == f"--xla_gpu_exclude_nondeterministic_ops=true {os.environ['XLA_FLAGS']}"
    assert total == "3"


@pytest.mark.parametrize(
    ("platforms", "has_gpu", "has_plugin", "visible_devices", "expected"),
    [
        (None, True, True, "0", True),
        ("cuda,cpu", False, False, "0", True),
        ("cpu", True, True, "0", False),
        (None, False, True, "0", False),  # A login node.
        (None, True, False, "0", False),  # JAX itself warns of this one.
        (None, True, True, "", False),
    ],
)
def test_gpu_is_expected_only_if_requested_or_usable(
    platforms,
    has_gpu,
    has_plugin,
    visible_devices,
    expected,
    plugin_directory,
    set_option,
    monkeypatch,
):
    set_option("jax_platforms", platforms)
    monkeypatch.setattr(devices, "DRIVER_FILES", [plugin_directory] * has_gpu)
    monkeypatch.setattr(sys, "path", [str(plugin_directory)] * has_plugin)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert devices.is_gpu_expected() == expected


def test_explicit_determinism_flag_is_preserved(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags := f"{devices.DETERMINISM_FLAG}=false")
    devices.enable_determinism()
    assert os.environ["XLA_FLAGS"] == flags


@pytest.mark.parametrize(
    ("capability", "expected_dtype"),
    [("7.0", "float32"), ("7.5", "float32"), ("8.0", "bfloat16"), ("12.0", "bfloat16")],
)
def test_auto_precision_is_bfloat16_only_on_gpus_that_support_it(
    capability, expected_dtype, mock_device
):
    mock_device("gpu", compute_capability=capability)
    assert devices.select_compute_dtype("auto").name == expected_dtype
    assert devices.select_compute_dtype("bfloat16").name == "bfloat16"


@pytest.mark.parametrize(("platform", "uses_highest_precision"), [("tpu", True), ("cpu", False)])
def test_float32_products_use_the_highest_precision_except_on_a_cpu(
    platform, uses_highest_precision, mock_device, domains_root
):
    mock_device(platform)
    config = fill_defaults(make_tiny_config(domains_root, "dann", model__precision="float32"))
    method, key = build_method(config, 3), jax.random.key(0)
    images = jax.ShapeDtypeStruct((8, 8, 8, 3), jnp.float32)
    batch = Batch(*(images, jax.ShapeDtypeStruct((8,), jnp.int32)) * 3)
    state = jax.eval_shape(lambda batch: method.init(key, batch, None, 8), batch)

    step = jax.jit(method.update).trace(state, batch, key)
    lines = step.lower(lowering_platforms=("cuda", "tpu")).as_text().splitlines()

    products = [line for line in lines if ".convolution" in line or ".dot_general" in line]
    assert {"HIGHEST" in line for line in products} == {uses_highest_precision}

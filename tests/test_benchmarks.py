"""The speed benchmark and its PyTorch baselines, at minimal sizes."""

import contextlib
import io
import itertools
import json
import os
import runpy
import sys
import time
from argparse import Namespace

import pytest
import torch

from benchmarks import comparison, harness, process, speed, timing
from benchmarks.pytorch import data, train
from biat_tsc.config.fields import fill_defaults
from tests.helpers import make_tiny_config, start_process, wait_for_process


def test_speed_measures_every_implementation_and_resumes(tmp_path, monkeypatch, capsys):
    """Tasks run in this process, which saves each from importing PyTorch or JAX again."""
    run_subprocess, modules = harness.run_module, []

    def run_in_process(module, arguments, environment):
        modules.append(module)
        if module == "biat_tsc.main":
            return run_subprocess(module, arguments, environment)
        with monkeypatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
            patch.setattr(sys, "argv", [module, *arguments])
            patch.delitem(sys.modules, module, raising=False)  # runpy warns of an imported module.
            for name, value in environment.items():
                patch.setenv(name, value)
            runpy.run_module(module, run_name="__main__")
        return process.ProcessResult(0, output.getvalue(), "", 1.0, 1)

    monkeypatch.setattr(harness, "run_module", run_in_process)
    options = ["--tiny", "--device=cpu", f"--output={tmp_path}", "--cases", "demo-tsc"]
    assert speed.main(options) == 0
    case = json.loads((tmp_path / "speed.json").read_text())["cases"]["demo-tsc"]
    seconds = {name: result["seconds"] for name, result in case["contenders"].items()}
    assert seconds.keys() == {"ours", "stock", "tuned"}

    modules.clear()
    capsys.readouterr()
    assert speed.main([*options, "config-error", "--resume"]) == 0
    output = capsys.readouterr().out
    assert modules == ["biat_tsc.main"]
    assert f"| {seconds['stock'] / seconds['ours']:.2f}× |" in output
    assert (tmp_path / "speed.md").read_text().strip() == output.strip()

    command = start_process(*options, "--resume", "--thorough", module="benchmarks.speed")
    assert "other options" in wait_for_process(command, status=2)[1]


def test_tuning_extends_the_fastest_setup_and_survives_a_failure(monkeypatch):
    monkeypatch.setattr(
        comparison, "measure_ceilings", lambda _: {"PyTorch": {"float32": 1, "bfloat16": 2}}
    )
    fake_bench = Namespace(thorough=False, device="cuda", options=Namespace(tiny=False))

    def fake_measure(setup):
        if setup.compile == "reduce-overhead":
            return {"error": "CUDA graphs are unavailable"}
        return {"seconds": (2 if setup.precision == "float32" else 3) - bool(setup.compile)}

    results_by_setup = comparison.tune_pytorch(
        fake_bench, fake_measure, False, comparison.list_compile_modes(fake_bench)
    )
    result = comparison.build_comparison({}, {}, results_by_setup)
    assert result["contenders"]["tuned"] == {"seconds": 1, "setup": "float32, compiled (default)"}
    assert len(result["tried"]) == 4


def test_timer_waits_for_queued_work_and_reads_gpu_utilization(tmp_path, monkeypatch):
    fake_program = tmp_path / "nvidia-smi"
    fake_program.write_text('#!/bin/sh\necho 80; echo 100; : > "$0.ready"; exec sleep 60\n')
    fake_program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")

    calls = itertools.count()  # Call 0 is the warm-up, before the GPU is monitored.

    def wait_for_device():
        time.sleep(0.05)
        while next(calls) and not (tmp_path / "nvidia-smi.ready").exists():
            time.sleep(0.01)

    result = timing.time_calls(lambda: None, wait_for_device, seconds=0.01, brief=True)
    assert result["seconds"] >= 0.05
    assert result["busy"] == pytest.approx(0.9)


def test_flop_count_equals_that_of_the_matrix_products(domains_root):
    fields = {"model__freeze": "all", "model__bottleneck": 0, "data__shots": 0, "cdan__hidden": 16}
    config = fill_defaults(make_tiny_config(domains_root, "tsc_cdan", **fields))
    batch_size, feature_dim, class_count = config.batch_size, 128, 3
    heads = (
        2 * (2 * batch_size + batch_size) * feature_dim * class_count
    )  # Forward and weights: the features need no gradient.
    discriminator = 2 * batch_size * (2 * feature_dim * class_count * 16 + 3 * 16 * 16 + 3 * 16)
    assert train.count_flops(config.to_dict()) == {"flops": 2 * (heads + discriminator)}


@pytest.mark.parametrize("augment", ["crop", "resized_crop"])
def test_tuned_and_stock_loaders_return_the_same_images(domains_root, augment):
    config = make_tiny_config(domains_root, data__augment=augment, data__flip=True)
    images = data.read_class_directories(domains_root / "day")
    tuned = data.ResidentLoader(images, config, "cpu")
    stock = torch.stack([x for x, _ in data.FileDataset(images, config.data, training=False)])
    torch.testing.assert_close(torch.cat(list(tuned.iterate_test_batches(5))), stock)

    x, labels = next(tuned.iterate_training_batches(40))
    assert x.shape == (40, 3, 8, 8)
    assert torch.equal(x.mean((2, 3)).argmax(1), 2 - labels)  # The classes are blue, green and red.
    assert len(x.flatten(1).unique(dim=0)) > len(images.paths)

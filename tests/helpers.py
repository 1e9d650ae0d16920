"""Tiny datasets and configs, subprocess helpers, and readers of a run's files."""

import contextlib
import csv
import dataclasses
import io
import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from biat_tsc import load_config

ROOT = Path(__file__).parent.parent
CLASSES = ("blue", "green", "red")


def write_domains(root, images_per_class=8, size=16):
    """Writes noisy squares of three colors: bright in `day/`, dim in `night/`."""
    rng = np.random.default_rng(0)
    for domain, brightness in (("day", 200), ("night", 110)):
        for channel, name in enumerate(reversed(CLASSES)):
            (root / domain / name).mkdir(parents=True)
            for index in range(images_per_class):
                pixels = rng.integers(0, 50, (size, size, 3))
                pixels[..., channel] += brightness
                image = Image.fromarray(pixels.astype(np.uint8))
                image.save(root / domain / name / f"{name}{index}.png")
    return root


def write_open_set_domains(root):
    """Writes both domains, and yellow and striped OOD images directly in `night/`."""
    rng = np.random.default_rng(1)
    write_domains(root, 24)
    stripes = np.indices((16, 16, 3))[0] // 2 % 2 * 200
    for name, pixels in (("yellow", np.array([110, 110, 0])), ("striped", stripes)):
        for index in range(12):
            noisy = pixels + rng.integers(50, size=(16, 16, 3))
            Image.fromarray(np.uint8(noisy)).save(root / "night" / f"{name}{index}.png")
    return root


def run_adapt(*flags, workdir="run", status=0):
    """Runs `adapt day night` in this process and the current directory, and checks `status`."""
    from biat_tsc.main import run

    fields = {"model.backbone": "small", "data.resize": 8, "data.crop": 8, "num_steps": 150}
    fields |= {"batch_size": 16, "model.large_teacher": False, "report": False}
    overrides = [f"--config.{field}={value}" for field, value in fields.items()]
    assert run(["adapt", "day", "night", f"--workdir={workdir}", *overrides, *flags]) == status


def read_csv_by_stem(path):
    """Returns a CSV file's rows, keyed by the stem of their `path` column."""
    with Path(path).open(encoding="utf-8", newline="") as file:
        return {Path(row["path"]).stem: row for row in csv.DictReader(file)}


def make_tiny_overrides(root, **fields):
    """Returns overrides that shorten the demo to 6 steps. The keyword `a__b` sets `a.b`."""
    return {
        "data.dataset": "",
        "data.source": root / "day",
        "data.target": root / "night",
        "data.shots": 1,
        "data.resize": 10,
        "data.crop": 8,
        "model.bottleneck": 16,
        "batch_size": 8,
        "num_steps": 6,
        "log_every": 2,
        "eval_every": 2,
        "checkpoint_every": 3,
        "report": False,
    } | {name.replace("__", "."): value for name, value in fields.items()}


def make_tiny_config(root, method="supervised", **fields):
    return load_config(f"demo:{method}", make_tiny_overrides(root, **fields))


def make_tiny_arguments(root, workdir, method="supervised", **fields):
    overrides = make_tiny_overrides(root, **fields)
    flags = [f"--config.{name}={value}" for name, value in overrides.items()]
    return [f"--config=demo:{method}", f"--workdir={workdir}", *flags]


def start_process(*arguments, device_count=1, module="biat_tsc.main", **environment):
    """Starts `module` in a subprocess with `device_count` simulated devices."""
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(device_count)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def start_float64_process(commands, path, **options):
    """Starts one subprocess that runs all `commands`, which it reads from the file `path`."""
    if not path.exists():
        path.write_text(json.dumps(commands))
    return start_process(path, module="tests.float64_runner", **options)


def wait_for_process(process, status=0, timeout=600):
    """Returns the stdout and stderr of `process`, which must exit with `status`."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, stderr
    return stdout, stderr


def load_final_arrays(workdir):
    """Returns all arrays of a run's latest checkpoint."""
    from etils import epath

    from biat_tsc.training.checkpoints import CheckpointStore

    with CheckpointStore(epath.Path(workdir) / "checkpoints", read_only=True) as checkpoints:
        return checkpoints.load_latest().arrays


def compute_export_probabilities(model, inputs):
    """Returns `predict_proba` as if all `inputs` were new, which is how an export treats them."""
    unseen = model.inductive._replace(known_digests=np.zeros(0))
    return dataclasses.replace(model, inductive=unseen).predict_proba(inputs)


def assert_same_arrays(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, tolerance, tolerance, err_msg=name)


def read_directory(directory):
    """Returns the bytes of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def zero_bytes(path, offset=None, count=256):
    """Zeroes `count` bytes at `offset`, by default the middle. Hard links keep the old contents."""
    data = bytearray(path.read_bytes())
    start = len(data) // 2 if offset is None else offset
    data[start : start + count] = bytes(len(data[start : start + count]))
    path.unlink()
    path.write_bytes(data)


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def format_flags(fields):
    return [f"--config.{field}={value}" for field, value in fields.items()]


def capture_user_error(capsys, *arguments):
    """Returns the stderr of a command that must exit with status 2."""
    from biat_tsc.main import run

    capsys.readouterr()
    assert run(list(map(str, arguments))) == 2
    return capsys.readouterr().err


def read_code_blocks(heading):
    """Returns the (language, text) pairs under a `##` heading on any page of the manual."""
    pages = (page.read_text() for page in ROOT.glob("docs/*.md"))
    [section] = [s for page in pages for s in page.split("\n## ") if s.startswith(f"{heading}\n")]
    return re.findall(r"```(\w+)\n(.*?)```", section, re.S)


def reset_plugins():
    """Restores the registries to their state in a new process."""
    from biat_tsc import labelers, methods, models

    for registry, built_in in (
        (methods._METHODS, methods._BUILT_IN),
        (models.BACKBONES, models._BUILT_IN),
        (labelers.LABELERS, labelers.BUILT_IN),
    ):
        vars(registry).update(_entries=dict(built_in))
        vars(registry).pop("_entry_points", None)


@contextlib.contextmanager
def request_stop_after(step_count):
    """Makes the training loop see SIGTERM after `step_count` steps."""
    from biat_tsc.training import loop

    counter = itertools.count(1)
    watcher = contextlib.nullcontext(lambda: next(counter) >= step_count)
    with mock.patch.object(loop, "watch_stop_requests", lambda: watcher):
        yield

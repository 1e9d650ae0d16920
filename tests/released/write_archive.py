"""Writes the stored-run fixtures of whichever release `PYTHONPATH` names.

    PYTHONPATH=CHECKOUT python tests/released/write_archive.py /data tests/released/COMMIT.tar.xz

The runs store the path of the scratch directory, here /data, which must not exist. The contents:

    day/, night/, small.safetensors   The source, the target and the pretrained weights.
    committee/                        A finished `adapt`; if the release has annotations, with
                                      some, an `unknown` label and an audit.
    tsc_cdan/                         A finished run of a method with a teacher and no calibrator.
    stopped_committee/, stopped_ntsc/ Runs that got SIGTERM at step `STOP_STEP`.
    uninterrupted_METHOD.csv          The predictions of those runs without the signal.
    export/                           The export of committee/.
    commands.json                     Each run's command line.
    methods.json                      Each method's config fields and checkpoint keys.
"""

import contextlib
import csv
import itertools
import json
import os
import shutil
import signal
import sys
import tarfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import safetensors.numpy
from PIL import Image

from biat_tsc import api, load_config, methods
from biat_tsc.config.fields import fill_defaults, flatten_config
from biat_tsc.features.build import build_encoder
from biat_tsc.main import run
from biat_tsc.methods.batch import Batch
from biat_tsc.training import steps
from biat_tsc.training.build import build_method

STOP_STEP = 10
FIELDS = {"model.backbone": "small", "model.weights": "small.safetensors", "model.bottleneck": 8}
FIELDS |= {"model.precision": "float32", "model.large_teacher": False, "report": False}
FIELDS |= {"data.resize": 8, "data.crop": 8, "batch_size": 16, "num_steps": 40}


def format_command(workdir, **fields):
    flags = [f"--config.{name}={value}" for name, value in (FIELDS | fields).items()]
    return ["adapt", "day", "night", f"--workdir={workdir}", *flags]


COMMANDS = {
    "committee": format_command("committee", num_steps=120),
    "tsc_cdan": [
        *format_command("tsc_cdan", method="tsc_cdan", num_steps=6),
        "--config.cdan.hidden=4",
    ],
    "stopped_committee": format_command("stopped_committee"),
    "stopped_ntsc": format_command("stopped_ntsc", method="ntsc"),
}


def write_inputs():
    """Noisy squares of three colors, and in the target some striped ones of no class."""
    rng = np.random.default_rng(0)
    images = {f"night/striped{n}": np.indices((8, 8, 3))[0] % 2 * 200 for n in range(5)}
    for domain, brightness, count in (("day", 200, 6), ("night", 110, 14)):
        for channel, name in enumerate(("red", "green", "blue")):
            color = brightness * np.eye(3, dtype=int)[channel]
            images |= {f"{domain}/{name}/{name}{n}": color for n in range(count)}
    for name, pixels in images.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(pixels + rng.integers(50, size=(8, 8, 3)))).save(f"{name}.png")
    tensors = build_encoder(load_config("adapt", FIELDS | {"model.weights": "random"})).tensors
    quantized = {name: np.round(16 * x) / 16 for name, x in tensors.items()}  # For a small archive.
    safetensors.numpy.save_file(quantized, "small.safetensors")


def annotate_committee_run():
    """Two annotations, one of them `unknown`, and then an audit of 24 images."""

    def update_run(paths):
        rows = [(path, Path(path).parent.name.replace("night", "unknown")) for path in paths]
        with Path("labels.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("path", "label"), *rows])
        assert run([*COMMANDS["committee"], "--labeled=labels.csv"]) == 0
        Path("labels.csv").unlink()

    update_run(["night/red/red0.png", "night/striped0.png"])
    update_run([suggestion.path for suggestion in api.suggest("committee", 24, audit=True)])


def write_stopped_run(method):
    command, counter, train_step = (
        COMMANDS[f"stopped_{method}"],
        itertools.count(1),
        steps.train_step,
    )

    def step_with_sigterm(*arguments):
        if next(counter) == STOP_STEP:
            os.kill(os.getpid(), signal.SIGTERM)
        return train_step(*arguments)

    with mock.patch.object(steps, "train_step", step_with_sigterm):
        assert run(command) == 128 + signal.SIGTERM
    assert run([*command, "--workdir=uninterrupted"]) == 0
    shutil.copy("uninterrupted/predictions.csv", f"uninterrupted_{method}.csv")
    shutil.rmtree("uninterrupted")


def write_runs():
    """In the current directory, which holds the inputs."""
    assert run(COMMANDS["committee"]) == run(COMMANDS["tsc_cdan"]) == 0
    if hasattr(api, "suggest"):
        annotate_committee_run()
    assert run(["export", "--workdir=committee", "--output=export"]) == 0


def describe_method(name):
    """The dotted config fields and the checkpoint keys of a run of the method `name`."""
    config = fill_defaults(load_config(f"demo:{name}", {"data.shots": 1}))
    images, labels = np.zeros((2, 12, 12, 3), np.float32), np.zeros(2, np.int32)
    batch, method = Batch(*[images, labels] * 3), build_method(config, 3)
    state = jax.eval_shape(lambda key: method.init(key, batch, None, 2), jax.random.key(0))
    keys = [
        "state/" + jax.tree_util.keystr(path, simple=True, separator="/")
        for path, leaf in jax.tree.leaves_with_path(state)
        if leaf.size
    ]
    return {"fields": sorted(flatten_config(config)), "checkpoint_keys": sorted(keys)}


def list_methods():
    """Each section of hyperparameters appears in at least one of them."""
    return [*(name for name in methods.list_sections() if name != "tsc"), "tsc_cdan"]


def reset_member(member):
    """Leaves out TensorBoard's files, whose names hold the host's."""
    if "events.out" in member.name:
        return None
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def write_archive(scratch_directory, archive_path):
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")  # No source directories.
    scratch_directory.mkdir()
    with contextlib.chdir(scratch_directory):
        write_inputs()
        write_runs()
        for method in ("committee", "ntsc"):
            write_stopped_run(method)
        Path("commands.json").write_text(json.dumps(COMMANDS))
        descriptions = {name: describe_method(name) for name in list_methods()}
        Path("methods.json").write_text(json.dumps(descriptions))
    with tarfile.open(archive_path, "w:xz") as archive:
        archive.add(scratch_directory, ".", filter=reset_member)
    shutil.rmtree(scratch_directory)


if __name__ == "__main__":
    write_archive(*map(Path, sys.argv[1:]))

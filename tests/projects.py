"""Helpers for tests that use the `project` fixture, whose root is the current directory."""

import json
import re
from pathlib import Path

import numpy as np

import biat_tsc
from biat_tsc.annotations.prediction_diff import find_corrections
from biat_tsc.runs.directory import RunDirectory
from tests.helpers import read_csv_by_stem
from tests.vectors import SHORT_RUN, make_embeddings

SOURCE, (TARGET, _) = make_embeddings(0), make_embeddings(1)


def find_image(stem):
    return next(Path("night").rglob(f"{stem}.png"))


def write_annotations(annotations, path="answers.csv"):
    """Writes labels by image stem to `path`, and returns the flag that passes them to `adapt`."""
    Path(path).write_text("".join(f"{find_image(k)},{x}\n" for k, x in annotations.items()))
    return f"--labeled={path}"


def read_results(workdir="run"):
    return json.loads(Path(workdir, "results.json").read_text())


def read_labels(workdir="run"):
    """Returns each image's predicted label by stem, or "unknown" if that is its status."""
    rows = read_csv_by_stem(f"{workdir}/predictions.csv")
    return {k: "unknown" if x["status"] == "unknown" else x["label"] for k, x in rows.items()}


def assert_eval_agrees():
    relative_paths = {"source": "day", "target": "night"}
    assert biat_tsc.evaluate("run") | relative_paths == read_results()


def edit_predictions(stem, label):
    """Changes one label in run/predictions.csv, and returns the file's new text."""
    path = Path("run/predictions.csv")
    path.write_text(edited := re.sub(rf"({stem}\.png),\w+", rf"\1,{label}", path.read_text()))
    return edited


def list_corrections(path):
    return {Path(x.path).stem: x.label for x in find_corrections(Path(path), RunDirectory("run"))}


def swap_names(first, second):
    temporary = Path(first).rename("temporary")
    Path(second).rename(first)
    temporary.rename(second)


def adapt_embeddings(target, labeled=None, **arrays):
    """Adapts from `SOURCE` to `target`, which it saves in field.npz beside `arrays`."""
    np.savez("field.npz", embeddings=target, **arrays)
    return biat_tsc.adapt(SOURCE, "field.npz", labeled=labeled, workdir="run", config=SHORT_RUN)

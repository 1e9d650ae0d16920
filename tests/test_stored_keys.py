"""Fails when the current code stores an unmigrated key or config field that earlier runs lack."""

import contextlib
import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors

import biat_tsc
from biat_tsc.config.fields import flatten_config
from biat_tsc.data.decoding import DECODING_STEPS
from biat_tsc.labelers.base import Evidence
from biat_tsc.main import run
from biat_tsc.runs import migration
from biat_tsc.runs.directory import METADATA_KEYS, read_config_file
from tests.helpers import load_final_arrays
from tests.released import DIRECTORY, RELEASES, extract_archive, read_command
from tests.released.write_archive import describe_method, list_methods

# Keys that the last release did not store and that need no migration, each with the reason.
INDUCTIVE_KEYS = [
    *("center", "generalization", "known_digests"),
    *(
        f"{x}_probe/{key}"
        for x in ("class", "ood")
        for key in ("kernel", "bias", "slope", "intercept")
    ),
    *(f"subspace/{x}" for x in ("basis", "min_inlier_energy", "min_typical_energy", "temperature")),
]
OPTIONAL_KEYS = {
    **{
        f"committee/{file}: inductive/{key}": "Without it, the run's calibrator serves new images."
        for file in ("checkpoints", "model.safetensors")
        for key in INDUCTIVE_KEYS
    },
    **{
        f"committee/results.json: new_images.{key}": "Without it, the report omits the estimate."
        for key in (
            "default",
            "estimated_accuracy",
            *(f"models.fast.{x}" for x in ("estimated_accuracy", "megabytes", "vlm_fraction")),
        )
    },
    **{
        f"export/classifier.onnx: {name}": "Only other programs read it."
        for name in ("confidence", "unknown", "status")
    },
    **{
        f"export/classifier.json: {key}": "Only other programs read it."
        for key in ("int8", "model", "statuses", *(f"preprocessing.{x}" for x in DECODING_STEPS))
    },
    **dict.fromkeys(
        [
            "committee/stored_source.npz",
            *(
                f"committee/stored_source.npz: {x}"
                for x in ("fields", "labels", "digests", "indices", "embeddings")
            ),
        ],
        "Without it, the run needs its source's images, as before.",
    ),
    "committee/pseudo_labels": "Without it, the labels are read from the checkpoint.",
    "committee/checkpoints: model_threshold": "Without it, the calibrator's threshold is used.",
    **{
        f"committee/results.json: audit.{key}": "Without it, the report omits the sample's score."
        for key in ("labeled", "correct", "sample_accuracy")
    },
    "committee/results.json: fine_tuned": "Nothing reads it.",
    "committee/results.json: accuracy_interval": "Without it, the report omits the interval.",
    **dict.fromkeys(
        [
            "committee/annotation_model.npz",
            *(
                f"committee/annotation_model.npz: {x}"
                for x in ("features", "posterior", "external_labels", "has_names", "has_no_shift")
            ),
        ],
        "Without it, the model is read from target.npz.",
    ),
    **{
        f"committee/checkpoints: findings/evidence/{key}": "Without it, the run is unverified."
        for key in Evidence._fields
    },
    **dict.fromkeys(
        [
            "committee/source_issues.csv",
            *(
                f"committee/source_issues.csv: {x}"
                for x in ("path", "label", "suggested_label", "score")
            ),
            *(
                f"committee/checkpoints: source_issues/{x}"
                for x in ("scores", "suggested_labels", "is_excluded")
            ),
        ],
        "Without them, no source sample is excluded or listed.",
    ),
}
# Their own keys are data, such as class names.
DATA_MAPPINGS = ("answers", "class_accuracy", "scales", "sha256", "unreadable", "versions")
# Methods that came after the last release, as `describe_method` described them when they did.
NEW_METHODS = DIRECTORY / "new_methods.json"


def list_json_keys(values):
    return flatten_config(values | {name: None for name in DATA_MAPPINGS if name in values})


def list_file_keys(path):
    """Returns the file's keys as the current code reads them, after any migration."""
    if path.name == "checkpoints":
        record = json.loads(next(path.glob("*/record/metadata")).read_text())
        return [*load_final_arrays(path.parent.absolute()), *flatten_config(record)]
    if path.name == "target_manifest.json":  # Its keys are the images' paths.
        return []
    match path.suffix:
        case ".json":
            is_config = path.name == "config.json"
            return list_json_keys(
                read_config_file(path) if is_config else json.loads(path.read_text())
            )
        case ".csv":
            return next(csv.reader(path.read_text().splitlines()))
        case ".npz":
            with np.load(path) as arrays:
                return {
                    name.partition("/")[0] for name in arrays.files
                }  # Without an encoder's hash.
        case ".safetensors":
            with safetensors.safe_open(path, "np") as file:
                return [*file.keys(), *(file.metadata() or {})]
        case ".onnx":
            graph = onnx.load(path).graph
            return [value.name for value in (*graph.input, *graph.output)]
    return []


def list_stored_keys():
    """Returns "FILE" and "FILE: KEY" for committee/ and export/ in the current directory."""
    keys = set()
    for path in (*Path("committee").iterdir(), *Path("export").iterdir()):
        if not path.name.startswith("events.") and not path.name.endswith(".lock"):
            keys |= {str(path), *(f"{path}: {key}" for key in list_file_keys(path))}
    return keys


def test_every_stored_key_is_migrated_or_optional(tmp_path):
    with contextlib.chdir(extract_archive(RELEASES[-1], tmp_path)):
        released_keys = list_stored_keys()
        # An update with a larger audit and one more annotation writes every file again.
        suggestion, *_ = biat_tsc.suggest("committee", 2, audit=True)
        Path("labels.csv").write_text(f"path,label\n{suggestion.path},red\n")
        assert run([*read_command(tmp_path, "committee"), "--labeled=labels.csv"]) == 0
        shutil.rmtree("export")
        assert run(["export", "--workdir=committee", "--output=export"]) == 0
        current_keys = list_stored_keys()

    assert sorted(current_keys - released_keys) == sorted(OPTIONAL_KEYS), (
        "Migrate each new key where its file is read (runs/migration.py), or add it "
        "to OPTIONAL_KEYS if files without it open whole."
    )
    # The migration moves these from the checkpoint to pseudo_labels/.
    moved_keys = {key for key in released_keys if "checkpoints: pseudo_labels/" in key}
    moved_keys.add("committee/target.npz: features")  # To annotation_model.npz.
    always_null_keys = {"committee/checkpoints: selection.findings"}
    removed_keys = released_keys - moved_keys - always_null_keys - current_keys
    assert not removed_keys, f"Stored keys were removed or renamed: {sorted(removed_keys)}"


@pytest.fixture(scope="module")
def released_methods(tmp_path_factory):
    """For each method, its descriptions by every release that had it."""
    directories = [extract_archive(name, tmp_path_factory.mktemp(name)) for name in RELEASES]
    descriptions = {}
    for file in (*(directory / "methods.json" for directory in directories), NEW_METHODS):
        for name, description in json.loads(file.read_text()).items():
            descriptions.setdefault(name, []).append(description)
    return descriptions


@pytest.mark.parametrize("method", list_methods())
def test_every_config_field_and_checkpoint_key_is_migrated(method, released_methods):
    current = describe_method(method)
    assert method in released_methods, f'Add to {NEW_METHODS}: "{method}": {json.dumps(current)}'
    for released in released_methods[method]:
        values = {}
        for field in released["fields"]:
            section, _, name = field.rpartition(".")
            (values.setdefault(section, {}) if section else values)[name] = None
        migrated = migration.migrate_config(values | {"method": method})
        fields = flatten_config({k: v for k, v in migrated.items() if k not in METADATA_KEYS})
        assert sorted(fields) == current["fields"], "Add each new field to ADDED_FIELDS."
        arrays = dict.fromkeys(released["checkpoint_keys"], np.zeros(()))
        assert sorted(migration.migrate_checkpoint_arrays(arrays)) == current["checkpoint_keys"], (
            "A stopped run could not resume: migrate its arrays in runs/migration.py."
        )

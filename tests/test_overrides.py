"""How overrides combine with a preset or a stored run, and how results.json reports them."""

import json
import os
import types
from pathlib import Path

import pytest

import biat_tsc
from biat_tsc import UserError, api, load_config
from biat_tsc.config.fields import fill_defaults
from biat_tsc.runs.directory import RunMetadata
from tests.helpers import ROOT, make_tiny_config

ALEXNET = {"model.backbone": "alexnet", "model.weights": "alexnet.pth"}
LEARNING_RATE = "optimizer.learning_rate"


class CustomPath:
    """An `os.PathLike` whose `str` is not its path."""

    def __init__(self, path):
        self.path = path

    def __fspath__(self):
        return os.fspath(self.path)


def write_run_config(config, directory):
    metadata = RunMetadata(fill_defaults(config), ("a", "b"), "split", "weights")
    (file := directory / "config.json").write_text(json.dumps(metadata.to_json()))
    return str(file)


def get_image_sizes(config):
    return config.data.resize, config.data.crop


def get_departures(config):
    return {item["field"]: (item["preset"], item["run"]) for item in config.origin.departures}


@pytest.mark.parametrize(
    ("preset", "overrides", "expected"),
    [
        ("adapt", {"data.resize": "448"}, (448, 448)),
        ("adapt", {"data.resize": 112}, (112, 112)),
        ("adapt", {"data.crop": 112}, (112, 112)),
        ("adapt", {"data.crop": 448}, (448, 448)),
        ("office31", {"data.resize": 512}, (512, 448)),
        ("office31", {"data.crop": 112}, (128, 112)),
        ("domainnet", ALEXNET | {"data.resize": 512}, (512, 454)),
    ],
)
def test_one_image_size_scales_the_other(preset, overrides, expected):
    assert get_image_sizes(load_config(preset, overrides)) == expected


def test_scaled_image_size_is_a_departure_and_an_explicit_one_is_preserved():
    config = load_config("adapt", {"data.resize": 448})
    assert get_departures(config) == {"data.crop": (224, 448), "data.resize": (224, 448)}
    config = load_config("adapt", {"data.resize": 448, "data.crop": 224})
    assert get_departures(config) == {"data.resize": (224, 448)}


def test_image_sizes_follow_a_stored_run_and_a_published_backbone(tmp_path):
    run_file = write_run_config(load_config("office31"), tmp_path)
    assert get_image_sizes(load_config(run_file, {"data.resize": 512})) == (512, 448)

    (model_directory := tmp_path / "vit").mkdir()
    (model_directory / "config.json").write_text('{"model_type": "vit", "image_size": 448}')
    backbone = {"model.backbone": model_directory}
    for spec in ("office31", run_file):
        assert get_image_sizes(load_config(spec, backbone)) == (512, 448)
        assert get_image_sizes(load_config(spec, backbone | {"data.resize": 128})) == (128, 112)

    run_file = write_run_config(load_config("office31", {"data.resize": 128}), tmp_path)
    assert get_image_sizes(load_config(run_file, backbone)) == (128, 112)


@pytest.mark.parametrize(
    ("spec", "overrides", "field", "expected"),
    [
        ("domainnet:biat", {LEARNING_RATE: 0.02}, LEARNING_RATE, (0.0025, 0.02)),
        ("domainnet:biat", {LEARNING_RATE: 0.0025}, LEARNING_RATE, None),
        ("domainnet:biat", {LEARNING_RATE: 0.0}, LEARNING_RATE, (0.0025, 0.0)),
        ("domainnet:biat", {"optimizer.warmup_steps": 100}, "optimizer.warmup_steps", None),
        ("domainnet:biat", {"biat.epsilon": 0.02}, "biat.epsilon", None),
        ("domainnet", {"model.freeze": "all", LEARNING_RATE: 0.02}, LEARNING_RATE, (0.01, 0.02)),
        ("office31", {"model.freeze": "all", "num_steps": 1000}, "num_steps", None),
        ("office31", {"data.target": "dslr", LEARNING_RATE: 0.003}, LEARNING_RATE, None),
    ],
)
def test_preset_value_does_not_depend_on_its_override(spec, overrides, field, expected):
    config = load_config(spec, overrides)
    assert config[field] == overrides[field]
    assert get_departures(config).get(field) == expected


def test_rounded_batch_size_is_one_departure_from_the_preset(domains_root, tmp_path, monkeypatch):
    monkeypatch.setattr("biat_tsc.training.build.Experiment.batch_size", 8)
    results = api.train(make_tiny_config(domains_root, batch_size=7, num_steps=1), tmp_path)
    departures = [item for item in results["departures"] if item["field"] == "batch_size"]
    assert [(item["preset"], item["run"]) for item in departures] == [(32, 8)]


@pytest.mark.parametrize("field", ["data.labeled", "data.root", "model.weights", "model.head"])
def test_none_clears_an_optional_field(field):
    assert load_config("adapt", {field: None})[field] == ""


@pytest.mark.parametrize(
    "overrides",
    [
        {"model.freeze": None},
        {"model.backbone": None},
        {"data.source": ["day", None]},
        {"data.target": ["day", "night"]},
        {"data.root": b"day"},
    ],
    ids=str,
)
def test_text_field_rejects_other_types(overrides):
    with pytest.raises(UserError, match=f"{next(iter(overrides))} must be a string or a path"):
        load_config("adapt", overrides)


def test_adapt_accepts_none_as_root_and_preserves_its_arguments(
    domains_root, tmp_path, monkeypatch
):
    def return_config(config, workdir):
        return types.SimpleNamespace(build_standalone_classifier=lambda directory: config)

    monkeypatch.setattr(api, "_run_and_report", return_config)
    monkeypatch.chdir(domains_root)
    fields = {"data.root": None, "data.test": None}
    config = biat_tsc.adapt("day", "night", test="night", workdir=tmp_path, config=fields)
    assert (config.data.root, config.data.test) == ("", "night")


@pytest.mark.parametrize("path_type", [Path, CustomPath])
def test_paths_are_accepted_wherever_strings_are(path_type, domains_root, tmp_path):
    (directory := tmp_path / "12:00").mkdir()
    preset_file = directory / "preset.py"
    preset_file.write_text((ROOT / "configs/demo.py").read_text())
    overrides = {
        "data.root": path_type(domains_root),
        "data.source": [path_type("a"), path_type("b")],
    }
    config = load_config(path_type(preset_file), overrides)
    assert (config.data.root, config.data.source) == (str(domains_root), ("a", "b"))
    assert load_config(f"{preset_file}:mme").method == "mme"

    run_file = path_type(write_run_config(make_tiny_config(domains_root, num_steps=1), directory))
    workdir = path_type(tmp_path / "run")
    assert biat_tsc.train(run_file, workdir)["step"] == biat_tsc.evaluate(workdir)["step"] == 1
    biat_tsc.load(workdir).save(path_type(tmp_path / "copy"))
    assert len(biat_tsc.load(tmp_path / "copy").predict(path_type(domains_root / "day"))) == 24

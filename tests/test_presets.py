"""Each preset, on synthetic images at its dataset's paths."""

import json

import pytest
import safetensors.torch
import torchvision

from biat_tsc import api, load_config
from biat_tsc.main import run
from tests import standins

SMALL_OVERRIDES = {
    "model.backbone": "small",
    "data.resize": 10,
    "data.crop": 8,
    "model.bottleneck": 16,
}
SMALL_OVERRIDES |= {"num_steps": 1, "report": False}


@pytest.fixture(scope="module")
def split_lists(tmp_path_factory):
    return standins.write_lists(tmp_path_factory.mktemp("lists"))


@pytest.mark.parametrize("preset", ["office_home", "office31_ssda", "office31", "imageclef"])
def test_preset_trains_one_step(preset, split_lists, tmp_path):
    data = load_config(preset, SMALL_OVERRIDES).data
    standins.write_directories(
        tmp_path / "data", data.dataset, split_lists, [data.source, data.target]
    )
    config = load_config(
        preset, SMALL_OVERRIDES | {"data.root": tmp_path / "data", "data.splits": split_lists}
    )

    results = api.train(config, tmp_path / "run")

    assert results["step"] == 1 and results["accuracy"] is not None
    departed_fields = {departure["field"] for departure in results["departures"]}
    assert departed_fields == SMALL_OVERRIDES.keys() - {"report"}


def test_domainnet_downloads_trains_and_evaluates(split_lists, tmp_path, monkeypatch, capsys):
    standins.write_mirror(tmp_path / "mirror", "domainnet", split_lists, ["real", "clipart"])
    weights = tmp_path / "resnet34.safetensors"
    safetensors.torch.save_file(torchvision.models.resnet34().state_dict(), weights)
    fields = {"data.root": tmp_path / "data", "model.weights": weights, "model.freeze": "layer3"}
    fields |= {"data.resize": 36, "data.crop": 32, "num_steps": 1, "batch_size": 4, "report": False}
    workdir = f"--workdir={tmp_path / 'run'}"

    with standins.serve_directory(tmp_path / "mirror") as server:
        monkeypatch.setenv("BIAT_TSC_MIRROR", server.url)
        flags = [f"--config.{field}={value}" for field, value in fields.items()]
        assert run(["--config=domainnet", workdir, *flags]) == 0
        capsys.readouterr()
        assert run(["eval", workdir]) == 0

    results = json.loads((tmp_path / "run/results.json").read_text())
    assert json.loads(capsys.readouterr().out)["confusion"] == results["confusion"]
    assert len(results["class_accuracy"]) == 126 and results["images"]["shots"] == 3 * 126
    assert results["notes"], "results.json must note that the images differ from the benchmark's."


def test_scenario_selects_its_settings_and_is_not_a_departure():
    alexnet = {"model.backbone": "alexnet", "model.weights": "alexnet.pth", "data.shots": 1}
    config = load_config("domainnet:mme", alexnet)
    assert (config.batch_size, config.data.crop, config.model.head) == (32, 227, "normalized")
    assert not config.origin.departures

    config = load_config("office31", {"data.target": "dslr"})
    assert (config.optimizer.learning_rate, config.origin.departures) == (0.003, ())
    config = load_config("office31", {"data.target": "dslr", "optimizer.learning_rate": 0.01})
    departure = {"field": "optimizer.learning_rate", "preset": 0.003, "run": 0.01}
    assert config.origin.departures == (departure,)

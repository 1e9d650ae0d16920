"""A classifier's stored files: damage is detected, and `save` is atomic."""

import errno
from dataclasses import replace
from pathlib import Path

import pytest

import biat_tsc
from biat_tsc.config.fields import apply_overrides
from biat_tsc.main import run
from biat_tsc.models.weights import read_tensors
from biat_tsc.runs.directory import RunDirectory
from tests.helpers import read_directory, run_adapt, zero_bytes


@pytest.mark.parametrize("name", ["frozen.safetensors", "model.safetensors"])
def test_zeroed_weights_are_refused_and_a_rerun_repairs_them(name, project, capsys):
    expected = biat_tsc.load("run").predict("night")
    zero_bytes(Path("run", name))
    commands = [["predict", "night"], ["export"], *[["eval"]] * (name == "frozen.safetensors")]
    for command in commands:
        assert run([*command, "--workdir=run"]) == 2
        assert f"{name} is damaged" in capsys.readouterr().err
    with pytest.raises(biat_tsc.UserError, match="checksum"):
        read_tensors(f"run/{name}")
    run_adapt()
    assert biat_tsc.load("run").predict("night") == expected


def test_zeroed_target_arrays_are_refused(project):
    intact, expected = Path("run/target.npz").read_bytes(), biat_tsc.suggest("run", 2)
    size = len(intact)
    for offset in [*range(0, size, size // 16), *range(size - 320, size, 16)]:
        Path("run/target.npz").write_bytes(intact)
        zero_bytes(Path("run/target.npz"), offset, 16)
        try:
            assert biat_tsc.suggest("run", 2) == expected  # Zip has fields that nothing reads.
        except biat_tsc.UserError as error:
            assert "target.npz is damaged" in str(error)


@pytest.fixture
def longer_model(project):
    """The classifier of the same run, as if resumed with a larger `num_steps`."""
    model = biat_tsc.load("run")
    config = apply_overrides(model.metadata.config, {"num_steps": 300})
    return replace(model, metadata=replace(model.metadata, config=config))


def test_failed_save_leaves_the_directory_as_it_was(longer_model, monkeypatch):
    biat_tsc.load("run").save("saved")
    before, names, write = read_directory("saved"), set(Path().iterdir()), RunDirectory.write

    def write_until_full(run_directory, name, *arguments):
        if name == "model.safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(run_directory, name, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "write", write_until_full)
        for directory in ("saved", "new"):
            with pytest.raises(OSError, match="No space"):
                longer_model.save(directory)
    assert read_directory("saved") == before and set(Path().iterdir()) == names
    longer_model.save("saved")
    assert biat_tsc.load("saved").metadata.config.num_steps == 300


def test_save_refuses_a_training_run_of_another_length(longer_model):
    before = read_directory("run")
    with pytest.raises(biat_tsc.UserError, match="holds a run of 150 steps"):
        longer_model.save("run")
    assert read_directory("run") == before

"""Killed processes, damaged checkpoints, full disks, and directories of another run."""

import errno
import json
import shutil
import time
import types

import orbax.checkpoint as ocp
import pytest
from PIL import Image

from biat_tsc import api
from biat_tsc.data.decoding.formats import UnreadableImageError
from biat_tsc.data.readers import directories
from biat_tsc.main import run
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.utils.cache import get_cache_sizes, make_cache_directory
from biat_tsc.utils.errors import UserError
from tests.helpers import (
    assert_same_arrays,
    load_final_arrays,
    make_tiny_arguments,
    make_tiny_config,
    read_directory,
    start_process,
    wait_for_process,
)


@pytest.fixture(scope="module")
def reference_run(domains_root, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("reference")
    api.train(make_tiny_config(domains_root), workdir)
    return workdir


@pytest.fixture
def finished_run(reference_run, tmp_path):
    """A copy of a run with checkpoints at steps 3 and 6."""
    return shutil.copytree(reference_run, tmp_path / "run")


def wait_for_file(pattern, directory, process):
    while not any(directory.glob(pattern)) and process.poll() is None:
        time.sleep(0.002)


def test_repeatedly_killed_run_equals_an_uninterrupted_run(domains_root, tmp_path, monkeypatch):
    fields = {"num_steps": 30, "checkpoint_every": 2}
    arguments = make_tiny_arguments(domains_root, tmp_path / "run", **fields)
    api.train(make_tiny_config(domains_root, **fields), tmp_path / "uninterrupted")
    # The feature cache starts empty, so that the first kill interrupts its creation.
    compilation_cache = {"JAX_COMPILATION_CACHE_DIR": str(make_cache_directory("compiled"))}
    monkeypatch.setenv("BIAT_TSC_CACHE", str(tmp_path / "cache"))
    patterns = ["cache/*arrays/*", "run/checkpoints/*tmp*", "run/checkpoints/1?"]
    for pattern, delay in zip(patterns, (0, 0, 0.08), strict=True):
        process = start_process(*arguments, **compilation_cache)
        wait_for_file(pattern, tmp_path, process)
        time.sleep(delay)
        process.kill()
        wait_for_process(process, status=-9)
    assert run(arguments) == 0

    assert_same_arrays(
        load_final_arrays(tmp_path / "run"), load_final_arrays(tmp_path / "uninterrupted")
    )
    steps = [record["step"] for record in RunDirectory(tmp_path / "run").load_metrics()]
    assert steps == list(range(2, 31, 2))


def test_active_run_locks_its_directory_and_saves_on_sigterm(domains_root, tmp_path):
    fields = {"num_steps": 10**6, "checkpoint_every": 10**6}
    process = start_process(
        *make_tiny_arguments(domains_root, tmp_path, eval_every=1000, log_every=1000, **fields)
    )
    try:
        wait_for_file("events.*", tmp_path, process)
        with pytest.raises(UserError, match="Another run is using"):
            api.train(make_tiny_config(domains_root, eval_every=1000, **fields), tmp_path)
        process.terminate()
        _, errors = wait_for_process(process, status=143)
    finally:
        process.kill()
    assert f"Saved at step {load_final_arrays(tmp_path)['state/step']}." in errors


def test_nonfinite_loss_stops_the_run_and_preserves_the_checkpoint(domains_root, tmp_path):
    fields = {"optimizer__learning_rate": 1e12, "checkpoint_every": 1, "num_steps": 50}
    with pytest.raises(UserError, match=r"stopped at step \d+: .* not finite"):
        api.train(make_tiny_config(domains_root, **fields), tmp_path / "frequent")
    assert load_final_arrays(tmp_path / "frequent")["state/step"] >= 1

    infrequent_fields = fields | {"checkpoint_every": 50, "log_every": 50, "eval_every": 50}
    with pytest.raises(UserError, match=r"step \d: the loss is not finite in cross_entropy"):
        api.train(make_tiny_config(domains_root, **infrequent_fields), tmp_path / "infrequent")


@pytest.mark.parametrize("damage", ["truncated", "bit flipped", "missing"])
def test_damaged_checkpoint_falls_back_to_the_previous_one(
    damage, domains_root, finished_run, reference_run
):
    files = [path for path in (finished_run / "checkpoints/6").rglob("*") if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data[:100] if damage == "truncated" else data)
    if damage == "missing":
        largest.unlink()

    assert load_final_arrays(finished_run)["state/step"] == 3
    api.train(make_tiny_config(domains_root), finished_run)
    assert_same_arrays(load_final_arrays(finished_run), load_final_arrays(reference_run))


def test_full_disk_loses_no_checkpoint(domains_root, finished_run, reference_run, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(ocp.PyTreeCheckpointHandler, "finalize", raise_disk_full)
        with pytest.raises(UserError, match="No space left"):
            api.train(make_tiny_config(domains_root, num_steps=12), finished_run)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
        with pytest.raises(UserError, match="has 0 MB free, and needs"):
            api.train(make_tiny_config(domains_root, num_steps=12), finished_run)

    assert {"3", "6"} <= {path.name for path in (finished_run / "checkpoints").iterdir()}
    assert_same_arrays(load_final_arrays(finished_run), load_final_arrays(reference_run))
    assert api.train(make_tiny_config(domains_root, num_steps=12), finished_run)["step"] == 12


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"seed": 1}, "seed is 0 there and 1 here"),
        ({"method": "dann"}, "method is 'supervised' there"),
        ({"num_steps": 4}, "already at step 6"),
    ],
)
def test_different_config_is_rejected(fields, message, domains_root, finished_run):
    original_files = read_directory(finished_run)
    with pytest.raises(UserError, match=message):
        api.train(make_tiny_config(domains_root, **fields), finished_run)
    assert read_directory(finished_run) == original_files


def test_resuming_accepts_moved_data_and_rejects_a_changed_image(
    domains_root, finished_run, tmp_path
):
    moved_data = shutil.copytree(domains_root, tmp_path / "moved")
    assert api.train(make_tiny_config(moved_data, num_steps=8), finished_run)["step"] == 8
    original_files, image = read_directory(finished_run), moved_data / "day/red/red0.png"

    Image.new("RGB", (16, 16), "red").save(image)
    shutil.copystat(domains_root / "day/red/red0.png", image)

    with pytest.raises(UserError, match="other images or labels"):
        api.train(make_tiny_config(moved_data, num_steps=8), finished_run)
    assert read_directory(finished_run) == original_files


def test_failed_image_read_is_retried_in_the_next_run(domains_root, tmp_path, monkeypatch):
    data, read_image = shutil.copytree(domains_root, tmp_path / "data"), directories.read_image

    def fail_on_one_image(path):
        if path.endswith("day/red/red0.png"):
            raise UnreadableImageError("Input/output error")
        return read_image(path)

    with monkeypatch.context() as patch:
        patch.setattr(directories, "read_image", fail_on_one_image)
        assert api.train(make_tiny_config(data), tmp_path / "first")["images"]["source"] == 23
    assert api.train(make_tiny_config(data), tmp_path / "second")["images"]["source"] == 24


@pytest.mark.parametrize("name", ["config.json", "results.json"])
def test_unrelated_files_are_not_overwritten(name, domains_root, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match="choose another"):
        api.train(make_tiny_config(domains_root), tmp_path)
    assert read_directory(tmp_path) == {tmp_path / name: b"{}"}


def test_newer_format_version_is_rejected(finished_run):
    config = json.loads((finished_run / "config.json").read_text())
    (finished_run / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        api.load(finished_run)


def test_cache_commands_list_and_clear_only_the_cache(domains_root, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BIAT_TSC_CACHE", str(tmp_path))
    api.train(make_tiny_config(domains_root), tmp_path / "run")
    assert run(["cache", "list"]) == 0 and "arrays" in capsys.readouterr().out
    assert any(get_cache_sizes().values())
    assert run(["cache", "clear"]) == 0
    assert not any(get_cache_sizes().values()) and (tmp_path / "run/results.json").exists()

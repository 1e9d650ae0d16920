"""A sweep trains small runs in parallel workers, with the same results as sequential runs."""

import json
import os
import shutil
import signal
import time
from types import SimpleNamespace

import jax
import psutil
import pytest

from biat_tsc import UserError, api, main, methods, models
from biat_tsc.methods.baselines.supervised import Supervised
from biat_tsc.models.convnets import SmallNet
from biat_tsc.runs import directory
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.sweeps import workers
from biat_tsc.sweeps.sweep import plan_runs
from biat_tsc.sweeps.tables import TABLES
from biat_tsc.sweeps.workers import Job, select_next_job
from biat_tsc.utils import plugins
from tests import helpers

ROW_PATH = "demo/printed-handwritten-0shot/supervised"


@pytest.fixture(autouse=True)
def reset_plugins(monkeypatch):
    monkeypatch.setattr(plugins, "plugin_files", [])


@pytest.fixture
def fields(domains_root, tmp_path):
    (tmp_path / "printed").symlink_to(domains_root / "day")
    (tmp_path / "handwritten").symlink_to(domains_root / "night")
    overrides = helpers.make_tiny_overrides(tmp_path, data__root=tmp_path)
    return {
        k: v for k, v in overrides.items() if k not in ("data.source", "data.target", "data.shots")
    }


def make_sweep_arguments(workdir, fields, seeds):
    options = [f"--config.{name}={value}" for name, value in fields.items()]
    selection = ["--methods", "supervised", f"--seeds={seeds}"]
    return ["sweep", "demo-0shot", f"--workdir={workdir}", *selection, *options]


def plan_jobs(name, fields, rows=(), seeds=3):
    runs = plan_runs(TABLES[name].select_cells(rows), seeds, fields)
    return [Job(run, config, None, "") for run, config in runs]


def test_parallel_runs_equal_sequential_runs_resume_and_survive_a_failure(
    fields, tmp_path, monkeypatch, capsys
):
    sequential_root, row = tmp_path / "sequential", tmp_path / "sweep" / ROW_PATH
    for job in plan_jobs("demo-0shot", fields, ["supervised"]):
        api.train(job.config, sequential_root / f"seed{job.run.seed}")
    partial_run = shutil.copytree(sequential_root / "seed2", row / "seed2")
    shutil.rmtree(partial_run / "checkpoints/6")
    (partial_run / "results.json").unlink()

    monkeypatch.setenv("BIAT_TSC_JOBS", "2")
    monkeypatch.setattr(api, "train", None)  # Only the workers can train.
    with directory.lock_directory(RunDirectory(row / "seed3")):
        assert main.run(make_sweep_arguments(tmp_path / "sweep", fields, 4)) == 2
    assert (
        f"1 of 4 runs failed:\n  {ROW_PATH}/seed3: Another run is using" in capsys.readouterr().err
    )

    for seed in ("seed0", "seed1", "seed2"):
        workdirs = row / seed, sequential_root / seed
        helpers.assert_same_arrays(*map(helpers.load_final_arrays, workdirs), 1e-5)
        for name in ("config.json", "results.json"):
            actual, expected = (json.loads((workdir / name).read_text()) for workdir in workdirs)
            assert actual == expected
    assert [file.suffix for file in partial_run.glob("events*.3")] == [
        ".3"
    ]  # It resumed at step 3.


def test_killed_worker_loses_one_run_and_sigterm_saves_the_others(fields, tmp_path):
    endless_fields = fields | dict.fromkeys(["num_steps", "checkpoint_every", "eval_every"], 10**9)
    endless_fields["optimizer.learning_rate"] = (
        1e-4  # The tiny run would diverge after some 400 steps.
    )
    sweep = helpers.start_process(
        *make_sweep_arguments(tmp_path, endless_fields, 4), BIAT_TSC_JOBS="2"
    )

    def wait_for_worker(seed):
        """Returns the worker once its events file is open, by when it handles SIGTERM."""
        events = f"{tmp_path / ROW_PATH}/seed{seed}/events"
        for _ in range(3000):
            assert sweep.poll() is None
            for child in psutil.Process(sweep.pid).children():
                if child.status() != "zombie" and events in str(child.open_files()):
                    return child
            time.sleep(0.1)
        pytest.fail(f"Seed {seed} did not start.")

    try:
        first_worker, killed_worker = wait_for_worker(0), wait_for_worker(1)
        killed_worker.kill()
        replacement_worker = wait_for_worker(2)
        for process in (first_worker, sweep):  # A scheduler may signal workers too.
            os.kill(process.pid, signal.SIGTERM)
        errors = helpers.wait_for_process(sweep, 143)[1]
    finally:
        sweep.kill()

    assert "seed1 failed: Its process ended with status -9" in errors
    assert "Traceback" not in errors and "leaked" not in errors
    assert not first_worker.is_running() and not replacement_worker.is_running()
    for seed in (0, 2):
        assert helpers.load_final_arrays(tmp_path / ROW_PATH / f"seed{seed}")["state/step"] > 0
    assert not (tmp_path / ROW_PATH / "seed3").exists()


def test_worker_count_depends_on_run_size_cores_and_memory(monkeypatch, tmp_path):
    monkeypatch.delenv("BIAT_TSC_JOBS", raising=False)
    monkeypatch.setattr(workers, "get_cpu_count", lambda: 16)
    monkeypatch.setattr(workers, "_get_memory_limit", lambda: 1e12)
    monkeypatch.setattr(workers, "_fill_cache", lambda config: 0.5e9)

    def count_workers(name, fields, rows=("cdan",)):
        return workers.choose_worker_count(plan_jobs(name, fields, rows, seeds=1) * 3)

    frozen = {"model.freeze": "all"}
    assert count_workers("tsc-2", frozen | {"num_steps": 10_000}) == 16
    assert count_workers("demo-0shot", {}) == 3
    assert count_workers("demo-0shot", {"num_steps": 10}) == 1
    monkeypatch.setattr(workers, "_get_memory_limit", lambda: 20e9)
    assert count_workers("tsc-2", frozen) == 4

    monkeypatch.setenv("BIAT_TSC_JOBS", "2")
    assert count_workers("tsc-2", frozen) == 2
    assert count_workers("tsc-2", {}) == count_workers("tsc-2", {"model.freeze": "layer3"}) == 1
    assert count_workers("demo-0shot", {"data.resize": 224, "data.crop": 224}) == 1
    custom_entry = methods.MethodEntry(type("Custom", (Supervised,), {"__module__": __name__}))
    monkeypatch.setitem(
        methods._METHODS._entries, "custom", custom_entry
    )  # Not registered in a worker.
    assert count_workers("demo-0shot", {}, ["custom"]) == 1
    monkeypatch.setitem(
        models.BACKBONES._entries, "custom", models.BackboneEntry(SmallNet, "random")
    )
    assert count_workers("demo-0shot", frozen | {"model.backbone": "custom"}) == 1
    (tmp_path / "patch.py").touch()
    plugins.run_plugin(tmp_path / "patch.py")
    assert count_workers("tsc-2", frozen) == 1

    monkeypatch.setenv("BIAT_TSC_JOBS", "many")
    with pytest.raises(UserError, match="BIAT_TSC_JOBS must be a count"):
        count_workers("demo-0shot", {})


def test_worker_prefers_its_row_and_then_the_row_with_fewest_workers():
    jobs = plan_jobs("demo-0shot", {}, ["dan", "jan", "mcc"], seeds=1)

    def select_row(pending_jobs, *rows):
        fake_workers = [SimpleNamespace(row=row) for row in rows]
        return select_next_job(pending_jobs, rows[0], fake_workers).run.row.name

    assert select_row(jobs, "jan", "dan") == "jan"
    assert select_row(jobs, "ent", "dan") == "jan"
    assert select_row(jobs[:1], "ent", "dan") == "dan"


def test_sweep_in_a_single_process_cluster_starts_no_workers(monkeypatch):
    """Each worker would join the cluster again."""
    monkeypatch.setenv("BIAT_TSC_JOBS", "2")
    monkeypatch.setattr(workers, "_fill_cache", lambda config: 0)
    jobs = plan_jobs("demo-0shot", {}, ["cdan"])
    assert workers.choose_worker_count(jobs) == 2

    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    assert workers.choose_worker_count(jobs) == 1

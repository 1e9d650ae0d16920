"""Run directories on cloud storage, with the real clients and a mock bucket that injects faults."""

import errno
import time

import numpy as np
import pytest

from biat_tsc import api
from biat_tsc.labelers.committee import Committee
from biat_tsc.main import run
from biat_tsc.runs import directory
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.training.checkpoints import CheckpointStore, Selection
from biat_tsc.utils.errors import TransientError, UserError
from biat_tsc.utils.paths import annotate_write_errors
from tests import buckets
from tests.helpers import (
    assert_same_arrays,
    load_final_arrays,
    make_tiny_arguments,
    make_tiny_config,
)

WORKDIR = "gs://bucket/run"


@pytest.fixture(autouse=True)
def bucket(monkeypatch):
    buckets.disable_retry_delays(monkeypatch)
    return buckets.reset_bucket()


def save_checkpoints(*steps):
    with CheckpointStore(RunDirectory(WORKDIR).path / "checkpoints") as checkpoints:
        for step in steps:
            checkpoints.save(step, {"x": np.full(3, step)}, Selection())


def get_latest_step():
    with CheckpointStore(RunDirectory(WORKDIR).path / "checkpoints") as checkpoints:
        return checkpoints.load_latest().step


def test_run_retries_brief_faults_and_resumes_after_a_persistent_one(
    bucket, domains_root, tmp_path
):
    for name in ("config.json", "metrics.jsonl", "tfevents", "predictions.csv"):
        bucket.fail("POST", name, times=buckets.GCSFS_ATTEMPTS)
    bucket.fail("POST", "checkpoints/6/commit_success")
    assert run(make_tiny_arguments(domains_root, WORKDIR)) == 75

    bucket.faults.pop()
    assert run(make_tiny_arguments(domains_root, WORKDIR)) == 0
    assert not any(fault["times"] for fault in bucket.faults)
    api.train(make_tiny_config(domains_root), tmp_path)
    assert_same_arrays(load_final_arrays(WORKDIR), load_final_arrays(tmp_path))
    assert [record["step"] for record in RunDirectory(WORKDIR).load_metrics()] == [2, 3, 4, 6]
    events = [stored.data for name, stored in bucket.objects.items() if "tfevents" in name]
    assert len(events) == 2 and all(b"cross_entropy" in data for data in events)
    assert api.load(WORKDIR).classes == ["blue", "green", "red"]


@pytest.mark.parametrize(("status", "exit_status"), [(503, 75), (502, 75), (403, 2)])
def test_only_a_retryable_write_failure_is_a_transient_error(
    status, exit_status, bucket, domains_root
):
    bucket.fail("POST", "config.json", status=status)
    assert run(make_tiny_arguments(domains_root, WORKDIR)) == exit_status


def test_committee_stores_its_pseudo_labels_and_resumes_from_them(
    bucket, domains_root, tmp_path, monkeypatch
):
    arguments = make_tiny_arguments(domains_root, WORKDIR, "committee")
    api.train(make_tiny_config(domains_root, "committee"), tmp_path)
    bucket.fail("POST", "pseudo_labels/1.npz", times=buckets.GCSFS_ATTEMPTS)
    bucket.fail("POST", "checkpoints/6/commit_success")
    assert run(arguments) == 75

    bucket.faults.pop()
    monkeypatch.setattr(Committee, "infer_labels", None)  # Inferring them again would raise.
    assert run(arguments) == 0
    assert bucket.faults[0]["times"] == 0 and bucket.uploads["run/pseudo_labels/1.npz"] == 1
    assert_same_arrays(load_final_arrays(WORKDIR), load_final_arrays(tmp_path))
    predictions = bucket.objects["run/predictions.csv"].data
    assert predictions == (tmp_path / "predictions.csv").read_bytes()


def test_damage_invalidates_a_checkpoint_and_a_failed_read_does_not(bucket):
    save_checkpoints(1, 2)
    bucket.fail("GET", "checkpoints/2/record/metadata")
    with pytest.raises(TransientError, match="Cannot read checkpoint 2"):
        get_latest_step()
    bucket.faults.clear()
    assert get_latest_step() == 2

    del bucket.objects["run/checkpoints/2/arrays/manifest.ocdbt"]
    assert get_latest_step() == 1
    assert {name.split("/")[2] for name in bucket.objects} == {"1", "damaged-2.old"}


def test_lease_locks_the_directory_after_a_failed_heartbeat(bucket, monkeypatch):
    monkeypatch.setattr(directory, "HEARTBEAT_SECONDS", 0.4)
    run_directory = RunDirectory(WORKDIR)
    with directory.lock_directory(run_directory):
        bucket.fail("POST", ".lock", times=1, status=403)
        while bucket.faults[0]["times"]:
            time.sleep(0.01)
        with (
            pytest.raises(UserError, match="Another run is using"),
            directory.lock_directory(run_directory),
        ):
            pass
        bucket.fail("DELETE", ".lock")
    assert "run/.lock" in bucket.objects
    with directory.lock_directory(run_directory):  # As after a killed run.
        pass


def test_stale_network_disk_is_a_transient_error_and_a_full_disk_is_not():
    with pytest.raises(TransientError, match="/scratch/run"), annotate_write_errors("/scratch/run"):
        raise OSError(errno.ESTALE, "Stale file handle")
    with pytest.raises(OSError, match="/scratch/run"), annotate_write_errors("/scratch/run"):
        raise OSError(errno.ENOSPC, "No space left on device")

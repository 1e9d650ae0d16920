"""Two hosts with separate disks and one bucket. All tests share a single pair of processes."""

import json
import types

import pytest

from biat_tsc import api
from tests import buckets, standins
from tests.helpers import (
    load_final_arrays,
    make_tiny_arguments,
    make_tiny_config,
    read_directory,
    start_process,
    wait_for_process,
)
from tests.pod_host import make_cluster_variables

WORKDIR = "gs://bucket/run"


@pytest.fixture(scope="module")
def pod(domains_root, tmp_path_factory):
    root, bucket = tmp_path_factory.mktemp("pod"), buckets.reset_bucket()
    api.train(make_tiny_config(domains_root), WORKDIR)
    lists = standins.write_lists(root / "lists")
    standins.write_mirror(root / "mirror", "office31", lists, ["webcam", "amazon"])
    streaming_overrides = {"data__device_budget_gb": 0, "num_steps": 100, "checkpoint_every": 100}
    scenarios = {
        "reopen_checkpoints": "gs://bucket/checkpoints",  # Saves must not move the sync point.
        "resume_after_sigterm": make_tiny_arguments(domains_root, WORKDIR, **streaming_overrides),
        "read_unshared_checkpoints": "checkpoints",
        "fail_to_commit": "gs://bucket/failing",
        "load_office31": {"root": "gs://bucket/data", "splits": str(lists)},
    }
    bucket.fail("POST", "failing/1/commit_success")
    (root / "scenarios.json").write_text(json.dumps(scenarios))

    with standins.serve_directory(root / "mirror") as mirror:
        hosts = [
            start_process(
                root / "scenarios.json",
                module="tests.pod_host",
                BIAT_TSC_CACHE=str(root / f"cache{n}"),
                BIAT_TSC_MIRROR=mirror.url,
                **variables,
            )
            for n, variables in enumerate(make_cluster_variables())
        ]
        try:
            outputs = [wait_for_process(host, timeout=300)[0] for host in hosts]
        finally:
            for host in hosts:
                host.kill()
    results = [json.loads(output.splitlines()[-1]) for output in outputs]
    by_scenario = {scenario: [host[scenario] for host in results] for scenario in scenarios}
    return types.SimpleNamespace(root=root, bucket=bucket, mirror=mirror, **by_scenario)


def test_sigterm_before_the_first_resumed_step_stops_every_host(pod):
    """The run streams under `jax.thread_guard`, which rejects collectives from a second thread."""
    assert pod.resume_after_sigterm == [143, 143]
    assert 6 < load_final_arrays(WORKDIR)["state/step"] < 100


def test_every_host_sees_the_leaders_checkpoint_deletions(pod):
    assert pod.reopen_checkpoints == [[[102, [101, 102]], [104, [103, 104]]]] * 2


def test_hosts_never_resume_from_different_steps(pod):
    assert all("different checkpoints" in message for message in pod.read_unshared_checkpoints)


def test_failed_save_is_a_transient_error_on_the_leader_and_blocks_no_host(pod):
    assert pod.fail_to_commit == [True, False]


def test_only_the_leader_downloads_and_uploads_a_dataset(pod):
    assert pod.load_office31 == [186, 186]
    assert sum(path.endswith(".tar.gz") for path, _ in pod.mirror.requests) == 1
    assert {n for name, n in pod.bucket.uploads.items() if name.startswith("data/")} == {1}


def test_hosts_cache_the_same_number_of_compiled_programs(pod):
    cached_programs = [read_directory(pod.root / f"cache{n}/biat_tsc-compiled") for n in "01"]
    assert len(cached_programs[0]) == len(cached_programs[1])

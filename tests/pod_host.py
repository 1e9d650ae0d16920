"""One of two hosts on loopback. It runs the scenarios in a JSON file, and prints their results."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from biat_tsc.config.defaults import default_config
from biat_tsc.data.splits import load_splits
from biat_tsc.main import run
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.training.checkpoints import CheckpointStore, Selection
from biat_tsc.utils import devices
from biat_tsc.utils.cache import get_cache_root
from biat_tsc.utils.errors import TransientError, UserError
from tests import buckets


def make_cluster_variables():
    """Returns the environment variables of each of two hosts."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = "{}:{}".format(*probe.getsockname())
    shared = {"BIAT_TSC_COORDINATOR": coordinator, "BIAT_TSC_NUM_PROCESSES": "2"}
    return [shared | {"BIAT_TSC_PROCESS_ID": process_id} for process_id in "01"]


def resume_after_sigterm(arguments):
    if not devices.is_leader():
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(2)  # JAX's runtime polls for the signal once a second.
    with jax.thread_guard(True):
        return run(arguments)


def reopen_checkpoints(workdir):
    """As each run of a sweep does, and a run that is then evaluated."""
    observed_steps = []
    for steps in ((101, 102), (103, 104)):
        with CheckpointStore(RunDirectory(workdir).path) as checkpoints:
            for step in steps:
                checkpoints.save(step, {"x": np.full(3, step)}, Selection())
        with CheckpointStore(RunDirectory(workdir).path) as checkpoints:
            latest_step = checkpoints.load_latest().step
            observed_steps.append([latest_step, sorted(checkpoints.manager.all_steps())])
    return observed_steps


def read_unshared_checkpoints(name):
    path = RunDirectory(get_cache_root() / name).path
    with CheckpointStore(path) as checkpoints:
        checkpoints.save(1, {"x": np.ones(3)}, Selection())
    with pytest.raises(UserError) as caught, CheckpointStore(path) as checkpoints:
        checkpoints.load_latest()
    return str(caught.value)


def fail_to_commit(workdir):
    """Returns whether the error is transient. With one raised, no host waits for the other."""
    buckets.disable_retry_delays(pytest.MonkeyPatch())
    with (
        pytest.raises(UserError) as caught,
        CheckpointStore(RunDirectory(workdir).path) as checkpoints,
    ):
        checkpoints.save(1, {"x": np.ones(3)}, Selection())
        raise UserError("Exiting the context")
    return caught.type is TransientError


def load_office31(fields):
    data = default_config().data
    data.update({"dataset": "office31", "source": "webcam", "target": "amazon", **fields})
    with pytest.MonkeyPatch.context() as patch:
        buckets.read_records_through_gcsfs(patch, get_cache_root())
        source = load_splits(data, 0, barrier=devices.run_on_leader_first).source
        return len({source.table.read(index) for index in source.indices})


if __name__ == "__main__":
    get_cache_root().mkdir(exist_ok=True)
    devices.initialize_devices()
    scenarios = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps({name: globals()[name](argument) for name, argument in scenarios.items()}))

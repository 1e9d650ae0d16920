"""A cluster's environment variables, and SIGTERM outside the training steps."""

import os
import signal
import subprocess
import sys

import pytest

from biat_tsc import api
from biat_tsc.main import run
from biat_tsc.training.checkpoints import CheckpointStore
from biat_tsc.utils.errors import RunInterrupted
from tests.helpers import ROOT, load_final_arrays, make_tiny_arguments, make_tiny_config
from tests.pod_host import make_cluster_variables

COORDINATOR, PROCESS_COUNT = "BIAT_TSC_COORDINATOR", "BIAT_TSC_NUM_PROCESSES"
PROCESS_ID = "BIAT_TSC_PROCESS_ID"
ADDRESS = make_cluster_variables()[0][COORDINATOR]
VALID_VARIABLES = {COORDINATOR: ADDRESS, PROCESS_COUNT: "1", PROCESS_ID: "0"}
TERMINATE_AFTER_JOINING = """
import os, signal, sys, time
from biat_tsc.main import run
from biat_tsc.utils import devices

devices.initialize_devices()
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(2)  # JAX's runtime polls for the signal once a second.
sys.exit(run(sys.argv[1:]))
"""


def run_python(*arguments, **variables):
    """With no variable that would send JAX's cluster detection to a metadata or API server."""
    prefixes = "SLURM_", "OMPI_", "PRTE_", "KUBERNETES_", "TPU_"
    environment = {k: v for k, v in os.environ.items() if not k.startswith(prefixes)}
    environment |= {"TPU_SKIP_MDS_QUERY": "1"} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300
    )


def test_single_process_cluster_stops_on_sigterm_before_the_loop(domains_root, tmp_path):
    variables = make_cluster_variables()[0] | {PROCESS_COUNT: "1"}
    arguments = make_tiny_arguments(domains_root, tmp_path, num_steps=100)
    process = run_python("-c", TERMINATE_AFTER_JOINING, *arguments, **variables)
    assert process.returncode == 143, process.stderr
    assert load_final_arrays(tmp_path)["state/step"] < 100


def test_sigterm_during_the_last_save_is_not_lost(domains_root, tmp_path, monkeypatch):
    config, save = make_tiny_config(domains_root, num_steps=1), CheckpointStore.save

    def terminate_and_save(*arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        return save(*arguments)

    monkeypatch.setattr(CheckpointStore, "save", terminate_and_save)
    with pytest.raises(RunInterrupted, match="step 1"):
        api.train(config, tmp_path)
    assert api.train(config, tmp_path)["step"] == 1


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [
        ({COORDINATOR: ADDRESS}, f"Not set: {PROCESS_COUNT}, {PROCESS_ID}."),
        ({PROCESS_COUNT: "2", PROCESS_ID: "1"}, f"Not set: {COORDINATOR}."),
        (VALID_VARIABLES | {COORDINATOR: "127.0.0.1"}, f"{COORDINATOR} must be HOST:PORT"),
        (VALID_VARIABLES | {PROCESS_COUNT: "two"}, f"{PROCESS_COUNT} must be"),
        (VALID_VARIABLES | {PROCESS_ID: "1"}, f"{PROCESS_ID} must be from 0 to 0"),
        ({"BIAT_TSC_DISTRIBUTED": "true"}, "BIAT_TSC_DISTRIBUTED must be 1 or 0"),
    ],
)
def test_invalid_cluster_variables_are_a_user_error(
    variables, expected_message, domains_root, tmp_path, monkeypatch, capsys
):
    for name, value in ({"TPU_SKIP_MDS_QUERY": "1"} | variables).items():
        monkeypatch.setenv(name, value)
    assert run(make_tiny_arguments(domains_root, tmp_path)) == 2
    assert expected_message in capsys.readouterr().err


def test_partial_slurm_variables_are_a_user_error(domains_root, tmp_path):
    variables = {"BIAT_TSC_DISTRIBUTED": "1", "SLURM_JOB_ID": "7", "SLURM_NTASKS": "2"}
    process = run_python(
        "-m", "biat_tsc.main", *make_tiny_arguments(domains_root, tmp_path), **variables
    )
    assert process.returncode == 2 and "Traceback" not in process.stderr
    assert "Not set: SLURM_STEP_NODELIST, SLURM_PROCID, SLURM_LOCALID." in process.stderr

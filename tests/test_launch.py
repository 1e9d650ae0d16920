"""The launch scripts, against fake gcloud, Slurm and Python programs."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

LAUNCH_DIRECTORY = Path(__file__).parents[1] / "launch"
WORKDIR = "--workdir=gs://bucket/run"
POD_OPTIONS = ["--name=pod", "--zone=zone", "--type=v5litepod-16"]
SPECIAL_ARGUMENTS = [
    "",
    "two  words",
    "it's",
    '"',
    "$HOME",
    "$(false)",
    "`false`",
    "a\nb\n",
    "\\",
    "*",
]
SPECIAL_ARGUMENTS += [":", ";", "--", "--dry-run", "%s", "~", "é→", ""]

# With the fakes, these are all that is on the scripts' PATH, so no real gcloud can be reached.
TOOLS = "bash cat cp dirname flock git grep mkdir mktemp rm setsid sha256sum tail tar touch true"
pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, TOOLS.split())), reason="needs the tools of a Linux host"
)

PRELUDE = r"""#!/usr/bin/env bash
record_call() { printf '%s\0' "${@:2}" $'\x1e' >>"$SANDBOX/$1.calls"; }
# Pops the next value that the test planned in the file $1, or prints the default $2.
pop_planned() {
  local plan=()
  [[ ! -e $1 ]] || read -ra plan <"$1"
  echo "${plan[@]:1}" >"$1"
  echo "${plan[0]:-$2}"
}
"""
FAKES = {
    "python3": r"""
case "$1 $2" in
  "-c "*)
    [[ $0 == */python3 ]] && version=${PYTHON3_VERSION:-3.13} || version=${0##*/python}
    "$REAL_PYTHON" -Sc "import sys; sys.version_info = (${version/./,}, 0); $2" ;;
  "-m venv")
    record_call venv "$0"; mkdir -p "${!#}/bin"; cp "$0" "${!#}/bin/python"
    cp "$SANDBOX/bin/true" "${!#}/bin/pip" ;;
  "-m pip")
    if [[ ${!#} == uv ]]; then mkdir -p "${@: -2:1}/bin"; cp "$SANDBOX/bin/uv" "${@: -2:1}/bin"
    else record_call pip "${@:3}"; exit "$(pop_planned "$SANDBOX/pip" 0)"; fi ;;
  "-m biat_tsc.main")
    trap 'record_call saved; exit 143' TERM
    record_call environment "$$" "$PWD" "${BIAT_TSC_DISTRIBUTED:-}" "${EXTRA:-}"
    record_call platforms "${JAX_PLATFORMS:-}"
    outcome=$(pop_planned "$SANDBOX/outcomes${WORKER:-}" 0)
    record_call "program${WORKER:-}" "${@:3}"
    echo "log of the program"
    case $outcome in
      hang) for _ in {1..400}; do "$REAL_SLEEP" 0.05; done; exit 99 ;;
      preempt) echo "SUSPENDED SERVICE" >"$SANDBOX/pod"; exit 134 ;;
      deleted) echo "SUSPENDED USER" >"$SANDBOX/pod"; exit 134 ;;
      *) exit "$outcome" ;;
    esac ;;
esac
""",
    "uv": '[[ $2 != find ]] || echo "$SANDBOX/bin/python${!#}"',
    "sleep": "",
    "gcloud": r"""
record_call gcloud "${@:3}"
case "$3 $4" in
  "queued-resources list")
    state=$(pop_planned "$SANDBOX/states" "")
    [[ $state != error ]] || exit 1
    printf 'pod-2\tACTIVE\t\n'
    [[ -e $SANDBOX/pod ]] || exit 0
    read -r current initiator <"$SANDBOX/pod"
    printf 'pod\t%s\t%s\n' "${state:-$current}" "$initiator" ;;
  "queued-resources create")
    [[ ! -e $SANDBOX/pod && -z ${NAME_TAKEN:-} ]] || exit 1
    echo ACTIVE >"$SANDBOX/pod"; rm -rf "$SANDBOX"/home?; mkdir "$SANDBOX"/home{0,1} ;;
  "queued-resources delete") rm "$SANDBOX/pod" ;;
  "tpu-vm scp") for home in "$SANDBOX"/home?; do cp "$5" "$6" "$home"; done ;;
  "tpu-vm ssh")
    for flag; do [[ $flag != --command=* ]] || command=${flag#*=}; done
    for worker in ${WORKERS:-0}; do
      cd "$SANDBOX/home$worker"
      # As gcloud does when a connection drops.
      [[ -z ${RECONNECT:-} ]] || WORKER=$worker bash -c "$command"
      WORKER=$worker bash -c "$command" || status=${status:-$?}
    done
    exit "${status:-0}" ;;
esac
""",
    "srun": r"""
record_call srun "$@"
record_call task "$$"
while [[ $1 == --* ]]; do shift; done
for word; do [[ $word != : ]] || exit 1; done
[[ -n ${WORKERS:-} ]] || exec "$@"
highest=0
for worker in $WORKERS; do
  WORKER=$worker "$@" || highest=$(($? > highest ? $? : highest))
done
exit "$highest"
""",
    "squeue": 'echo "${JOB_STATE:-RUNNING}"',
    "scontrol": 'record_call scontrol "$@"',
}


class Sandbox:
    """A checkout, the fake programs, and the calls that they recorded."""

    def __init__(self, root):
        self.root = root
        self.checkout = root / "a checkout's $name"
        self.environment = {
            "PATH": str(root / "bin"),
            "HOME": str(root),
            "TMPDIR": str(root),
            "SANDBOX": str(root),
            "REAL_PYTHON": sys.executable,
            "REAL_SLEEP": shutil.which("sleep"),
        }

    def start_script(self, script, *arguments, **variables):
        return subprocess.Popen(
            [self.checkout / "launch" / script, *arguments],
            env=self.environment | variables,
            cwd=self.root,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def run_script(self, script, *arguments, **variables):
        process = self.start_script(script, *arguments, **variables)
        self.output, _ = process.communicate(timeout=30)
        return process.returncode

    def run_tpu(self, *options, arguments=(WORKDIR,), **variables):
        return self.run_script(
            "tpu.sh", "run", *POD_OPTIONS, *options, "--", *arguments, **variables
        )

    def run_sbatch(self, *arguments, wait=True, **variables):
        spooled = shutil.copy(self.checkout / "launch/slurm.sh", self.root / "slurm_script")
        job = {
            "SLURM_JOB_ID": "7",
            "SLURM_SUBMIT_DIR": str(self.checkout),
            "SLURM_NTASKS_PER_NODE": "4",
            "SLURM_GPUS_ON_NODE": "4",
            "SLURM_CPUS_PER_TASK": "8",
        }
        return (self.run_script if wait else self.start_script)(
            spooled, *arguments, **job | variables
        )

    def run_git(self, *arguments):
        subprocess.run(["git", *arguments], cwd=self.checkout, env=self.environment, check=True)

    def write_files(self, *names, text=""):
        for name in names:
            (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
            (self.checkout / name).write_text(text)

    def plan_values(self, name, values):
        (self.root / name).write_text(f"{values}\n")

    def read_calls(self, name):
        log = self.root / f"{name}.calls"
        records = log.read_text().split("\x1e\0")[:-1] if log.exists() else []
        return [record.split("\0")[:-1] for record in records]

    def wait_for_call(self, name):
        deadline = time.monotonic() + 20
        while not self.read_calls(name):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def list_provisioning_calls(self):
        return [call[1] for call in self.read_calls("gcloud") if call[1] in ("create", "delete")]


@pytest.fixture
def sandbox(tmp_path):
    sandbox = Sandbox(tmp_path)
    programs = tmp_path / "bin"
    programs.mkdir()
    for tool in TOOLS.split():
        (programs / tool).symlink_to(shutil.which(tool))
    for name, body in (FAKES | {"python3.14": FAKES["python3"]}).items():
        (programs / name).write_text(PRELUDE + body)
        (programs / name).chmod(0o755)
    shutil.copytree(LAUNCH_DIRECTORY, sandbox.checkout / "launch")
    for name in (".python-version", "Makefile"):
        shutil.copy(LAUNCH_DIRECTORY.with_name(name), sandbox.checkout)
    sandbox.write_files("requirements.txt", "pyproject.toml", "biat_tsc/main.py", "configs/demo.py")
    sandbox.run_git("init", "--quiet", "--template=")
    sandbox.run_git("add", ".")
    return sandbox


def test_shellcheck_passes():
    shellcheck = Path(sys.executable).with_name("shellcheck")
    subprocess.run([shellcheck, *LAUNCH_DIRECTORY.glob("*.sh")], check=True)


def test_host_installs_and_then_execs_the_program(sandbox):
    sandbox.plan_values("outcomes", 143)
    process = sandbox.start_script("host.sh", "cuda", *SPECIAL_ARGUMENTS)
    process.communicate()
    assert process.returncode == 143
    assert sandbox.read_calls("program") == [SPECIAL_ARGUMENTS]
    # The same process, in the caller's directory, and without cluster detection.
    assert sandbox.read_calls("environment") == [[str(process.pid), str(sandbox.root), "", ""]]
    [pip] = sandbox.read_calls("pip")
    assert {f"{sandbox.checkout}/requirements.txt", f"{sandbox.checkout}[cuda]"} <= set(pip)


@pytest.mark.parametrize(("extra", "platforms"), [("cuda12", "cuda,cpu"), ("tpu", "tpu,cpu")])
def test_host_requires_its_accelerator(sandbox, extra, platforms):
    assert sandbox.run_script("host.sh", extra) == 0
    assert f"{sandbox.checkout}[{extra}]" in sandbox.read_calls("pip")[0]
    assert sandbox.read_calls("platforms") == [[platforms]]


def test_host_installs_once_per_requirements_file(sandbox):
    for process in [sandbox.start_script("host.sh", "--install-only", "tpu") for _ in range(3)]:
        process.communicate()
        assert process.returncode == 0
    assert (len(sandbox.read_calls("pip")), sandbox.read_calls("program")) == (1, [])
    sandbox.write_files("requirements.txt", text="jax==1")
    assert sandbox.run_script("host.sh", "tpu") == 0
    assert len(sandbox.read_calls("pip")) == 2


def test_host_retries_a_failed_install(sandbox):
    sandbox.plan_values("pip", 2)
    assert sandbox.run_script("host.sh", "tpu") == 1
    assert not sandbox.read_calls("program")
    assert sandbox.run_script("host.sh", "tpu") == 0
    assert len(sandbox.read_calls("pip")) == 2


def run_installer(sandbox, installer, **variables):
    if installer == "host.sh":
        return sandbox.run_script("host.sh", "--install-only", "tpu", **variables)
    return sandbox.run_script(shutil.which("make"), "-sC", sandbox.checkout, "install", **variables)


@pytest.mark.parametrize("installer", ["host.sh", "make"])
@pytest.mark.parametrize("version", ["3.11", "3.15"])
def test_installers_skip_an_unsupported_python3(sandbox, installer, version):
    pinned_python = sandbox.root / "bin/python3.14"
    hidden_python = pinned_python.rename(sandbox.root / "hidden")
    assert run_installer(sandbox, installer, PYTHON3_VERSION=version) == 2
    assert "uv python install 3.14" in sandbox.output.splitlines()[0]

    hidden_python.rename(pinned_python)
    assert run_installer(sandbox, installer, PYTHON3_VERSION=version) == 0
    assert sandbox.read_calls("venv") == [[str(pinned_python)]]


@pytest.mark.parametrize("installer", ["host.sh", "make"])
def test_installers_accept_the_python_of_accelerator_images(sandbox, installer):
    (sandbox.root / "bin/python3.14").unlink()
    assert run_installer(sandbox, installer, PYTHON3_VERSION="3.12") == 0
    assert sandbox.read_calls("venv") == [[str(sandbox.root / "bin/python3")]]


@pytest.mark.parametrize("installer", ["host.sh", "make"])
def test_installers_use_the_requested_python(sandbox, installer):
    requested = {"BIAT_TSC_PYTHON": "python3", "PYTHON": "python3"}
    assert run_installer(sandbox, installer, PYTHON3_VERSION="3.11", **requested) == 2
    assert run_installer(sandbox, installer, **requested) == 0
    assert sandbox.read_calls("venv") == [[str(sandbox.root / "bin/python3")]]


def test_slurm_reports_missing_allocation_options(sandbox):
    assert sandbox.run_sbatch(WORKDIR, SLURM_CPUS_PER_TASK="") == 2
    assert "--cpus-per-task" in sandbox.output and not sandbox.read_calls("pip")


def test_tpu_creates_runs_on_every_worker_and_deletes(sandbox):
    sandbox.plan_values("states", "error WAITING_FOR_RESOURCES PROVISIONING")
    options = ["--spot", "--project=p", "--create-flag=--network=n", "--env=EXTRA=a $b\n'c"]
    arguments = [WORKDIR, *SPECIAL_ARGUMENTS]
    assert (
        sandbox.run_tpu(*options, arguments=arguments, WORKERS="0 1", PYTHON3_VERSION="3.10") == 0
    )
    assert sandbox.read_calls("program0") == sandbox.read_calls("program1") == [arguments]
    assert [call[2:] for call in sandbox.read_calls("environment")] == [["1", "a $b\n'c"]] * 2
    assert "log of the program" in sandbox.output
    assert sandbox.list_provisioning_calls() == ["create", "delete"]

    calls = sandbox.read_calls("gcloud")
    assert [call[1] for call in calls][:6] == ["list", "list", "create", "list", "list", "scp"]
    assert all({"--zone=zone", "--project=p", "--quiet"} <= set(call) for call in calls)
    assert all("--worker=all" in call for call in calls if call[0] == "tpu-vm")
    assert {"--spot", "--network=n", "--node-id=pod"} <= set(calls[2])
    assert {"--accelerator-type=v5litepod-16", "--runtime-version=v2-alpha-tpuv5-lite"} <= set(
        calls[2]
    )
    assert not list(sandbox.root.glob("tmp.*"))


def test_tpu_uploads_no_secret_and_no_ignored_file(sandbox):
    sandbox.write_files(".gitignore", text="*.log\n")
    sandbox.write_files(
        "biat_tsc/forced.log", "biat_tsc/.env", "biat_tsc/a/.ssh/config", "notes.txt"
    )
    sandbox.write_files(
        "biat_tsc/id_rsa", "biat_tsc/Credentials.json", "biat_tsc/tls.pem", "configs/a.json"
    )
    sandbox.write_files("biat_tsc/page.html", "biat_tsc/removed.py")
    sandbox.run_git("add", "--force", ".")
    (sandbox.checkout / "biat_tsc/removed.py").unlink()
    sandbox.write_files("configs/untracked.py", "biat_tsc/ignored.log")
    sandbox.write_files("biat_tsc/main.py", text="uncommitted")
    assert sandbox.run_tpu() == 0
    code = sandbox.root / "home0/biat_tsc-worker/code"
    assert {str(file.relative_to(code)) for file in code.rglob("*") if file.is_file()} == {
        *("biat_tsc/main.py", "biat_tsc/page.html", "configs/demo.py", "launch/host.sh"),
        *("pyproject.toml", "requirements.txt", "arguments", "variables"),
        *(".python-version", "launch/find_python.sh"),
    }
    assert (code / "biat_tsc/main.py").read_text() == "uncommitted"
    assert "Not shipping configs/untracked.py" in sandbox.output


@pytest.mark.parametrize(
    ("outcomes", "retries", "status", "pod_count"),
    [
        ("preempt 0", 0, 0, 2),  # Preemption does not count as a retry.
        ("143 0", 1, 0, 1),
        ("75 0", 1, 0, 1),
        ("2", 1, 2, 1),
        ("1 1", 1, 1, 1),
        ("deleted", 1, 2, 1),
    ],
)
def test_tpu_retries_only_resumable_failures(sandbox, outcomes, retries, status, pod_count):
    sandbox.plan_values("outcomes0", outcomes)
    assert sandbox.run_tpu(f"--retries={retries}") == status
    assert sandbox.read_calls("program0") == [[WORKDIR]] * len(outcomes.split())
    assert sandbox.list_provisioning_calls() == ["create", "delete"] * pod_count


@pytest.mark.parametrize("outcomes", [("75 75", "134 134"), ("134 134", "75 75")])
def test_tpu_keeps_the_pod_after_exhausting_retries_on_a_transient_error(sandbox, outcomes):
    for worker, planned in enumerate(outcomes):
        sandbox.plan_values(f"outcomes{worker}", planned)
    assert sandbox.run_tpu("--retries=1", WORKERS="0 1") == 75
    assert len(sandbox.read_calls("program1")) == 2
    assert sandbox.list_provisioning_calls() == ["create"]
    assert "is billed" in sandbox.output


def test_tpu_runs_the_program_once_when_gcloud_reconnects(sandbox):
    sandbox.plan_values("outcomes0", 2)
    assert sandbox.run_tpu(RECONNECT="1") == 2
    assert len(sandbox.read_calls("program0")) == 1


def test_tpu_rejects_a_busy_pod_and_saves_when_interrupted(sandbox):
    assert sandbox.run_script("tpu.sh", "create", *POD_OPTIONS) == 0
    sandbox.plan_values("outcomes0", "hang")
    first = sandbox.start_script("tpu.sh", "run", *POD_OPTIONS, "--", WORKDIR)
    sandbox.wait_for_call("program0")
    assert sandbox.run_tpu() == 2
    assert "Another run is using this pod" in sandbox.output
    assert not sandbox.read_calls("saved")

    first.terminate()
    output, _ = first.communicate(timeout=30)
    assert (first.returncode, len(sandbox.read_calls("saved"))) == (143, 1)
    assert "tpu.sh delete" in output
    assert sandbox.list_provisioning_calls() == ["create"]
    assert sandbox.run_script("tpu.sh", "delete", *POD_OPTIONS) == 0
    assert not (sandbox.root / "pod").exists()


def test_tpu_saves_then_deletes_its_pod_when_stopped_with_no_terminal(sandbox):
    sandbox.plan_values("outcomes0", "hang")
    launcher = sandbox.start_script("tpu.sh", "run", *POD_OPTIONS, "--", WORKDIR)
    sandbox.wait_for_call("program0")
    launcher.stdout.close()
    launcher.terminate()
    assert launcher.wait(timeout=30) == 143
    assert len(sandbox.read_calls("saved")) == 1
    assert sandbox.list_provisioning_calls() == ["create", "delete"]


def test_tpu_deletes_a_failed_request_only_if_it_created_it(sandbox):
    assert sandbox.run_tpu(NAME_TAKEN="1") == 1
    assert sandbox.list_provisioning_calls() == ["create"]
    sandbox.plan_values("states", "FAILED FAILED")
    assert sandbox.run_tpu() == 2
    assert sandbox.list_provisioning_calls() == ["create", "create", "delete"]


def test_tpu_dry_run_calls_no_gcloud(sandbox):
    assert (
        sandbox.run_tpu("--dry-run", "--env=TOKEN=hidden", arguments=["--workdir", "gs://b/r"]) == 0
    )
    assert not sandbox.read_calls("gcloud")
    verbs = [line.split()[4] for line in sandbox.output.splitlines() if line.startswith("gcloud")]
    assert verbs == ["create", "scp", "ssh", "ssh", "delete"]
    assert "biat_tsc/main.py" in sandbox.output
    assert "hidden" not in sandbox.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--", "--workdir=runs/a"], "--workdir=gs://"),
        (["--config=demo"], "go after --"),
        (["--name=A b"], "--name=NAME"),
        (["--type=v9-8"], "--runtime"),
        (["--retries=many"], "nonnegative integer"),
        (["--env=TOKEN"], "NAME=VALUE"),
    ],
)
def test_tpu_rejects_invalid_options_before_calling_gcloud(sandbox, options, message):
    assert sandbox.run_script("tpu.sh", "run", *POD_OPTIONS, *options) == 2
    assert message in sandbox.output
    assert not sandbox.read_calls("gcloud")


def test_slurm_runs_the_program_as_a_cluster(sandbox):
    assert sandbox.run_sbatch(*SPECIAL_ARGUMENTS) == 0
    assert sandbox.read_calls("program") == [SPECIAL_ARGUMENTS]
    assert sandbox.read_calls("environment")[0][2] == "1"
    assert "--kill-on-bad-exit=0" in sandbox.read_calls("srun")[0]
    assert not sandbox.read_calls("scontrol")


def test_slurm_header_requests_sigterm_for_the_tasks_and_requeueing():
    header = (LAUNCH_DIRECTORY / "slurm.sh").read_text().partition("\nset ")[0].splitlines()
    assert all(line.startswith("#") for line in header)  # sbatch stops at the first command.
    assert {"#SBATCH --signal=TERM@300", "#SBATCH --requeue"} <= set(header)


@pytest.mark.parametrize(
    ("status", "variables", "requeued"),
    [
        (143, {}, ["7"]),
        (143, {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}, ["7_3"]),
        (143, {"JOB_STATE": "COMPLETING"}, []),
        (143, {"SLURM_RESTART_COUNT": "20"}, []),
        (2, {}, []),
    ],
)
def test_slurm_requeues_only_a_saved_run_that_was_not_cancelled(
    sandbox, status, variables, requeued
):
    sandbox.plan_values("outcomes", status)
    assert sandbox.run_sbatch(WORKDIR, **variables) == status
    assert sandbox.read_calls("scontrol") == [["requeue", job] for job in requeued]


@pytest.mark.parametrize(("outcomes", "status"), [("75 0", 0), ("75 75 75", 75), ("2", 2)])
def test_slurm_retries_only_after_a_transient_error(sandbox, outcomes, status):
    sandbox.plan_values("outcomes0", outcomes)
    sandbox.plan_values("outcomes1", " ".join(o if o == "0" else "134" for o in outcomes.split()))
    variables = {"BIAT_TSC_RETRIES": "2", "BIAT_TSC_CUDA": "cuda12", "WORKERS": "0 1"}
    assert sandbox.run_sbatch(WORKDIR, **variables) == status
    assert len(sandbox.read_calls("srun")) == len(outcomes.split())
    assert [pip[-1] for pip in sandbox.read_calls("pip")] == [f"{sandbox.checkout}[cuda12]"]
    assert not sandbox.read_calls("scontrol")


def test_slurm_sigterm_to_a_task_reaches_the_program(sandbox):
    sandbox.plan_values("outcomes", "hang")
    job = sandbox.run_sbatch(WORKDIR, wait=False)
    sandbox.wait_for_call("program")
    os.kill(int(sandbox.read_calls("task")[0][0]), signal.SIGTERM)
    job.communicate(timeout=30)
    assert (job.returncode, len(sandbox.read_calls("saved"))) == (143, 1)
    assert sandbox.read_calls("scontrol") == [["requeue", "7"]]


def test_slurm_rejects_a_task_count_that_differs_from_the_gpu_count(sandbox):
    assert sandbox.run_sbatch(WORKDIR, SLURM_GPUS_ON_NODE="8") == 2
    assert "--ntasks-per-node=8" in sandbox.output
    assert not sandbox.read_calls("srun")

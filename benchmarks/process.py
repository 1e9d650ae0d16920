"""Runs a benchmark's `main`, and the subprocesses that it measures."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from biat_tsc.main import EXIT_STOPPED, EXIT_USER_ERROR
from biat_tsc.utils.errors import UserError

ROOT = Path(__file__).parent.parent


def run_main(main: Callable[[list[str]], int]) -> NoReturn:
    """SIGTERM unwinds `main`, so that it kills the subprocess that it is waiting for."""
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(EXIT_STOPPED))
    try:
        sys.exit(main(sys.argv[1:]))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_USER_ERROR)


class ProcessResult(NamedTuple):
    status: int
    stdout: str
    stderr: str
    seconds: float
    peak_bytes: int  # Resident memory of the process, or of its largest child if that is more.


def run_module(
    module: str, arguments: Sequence[str], environment: Mapping[str, str]
) -> ProcessResult:
    """Runs `python -m module`. An interruption kills its whole process group."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            cwd=ROOT,
            env={**os.environ, **environment},
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        try:
            _, status, usage = os.wait4(process.pid, 0)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return ProcessResult(process.returncode, stdout.read(), stderr.read(), seconds, peak)

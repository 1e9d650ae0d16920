"""Takes each measurement once, in its own process, and stores it so that a run can resume."""

import json
import logging
import os
import shutil
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.process import run_module
from biat_tsc.utils.errors import UserError

type Result = dict[str, Any]  # With the key "error" if the process failed.

FIXED_OPTIONS = (
    "device",
    "tiny",
    "thorough",
    "seconds",
    "data",
    "dinov2",
)  # --resume cannot change them.

log = logging.getLogger(__name__)


class Harness:
    def __init__(self, options: Namespace):
        self.options, self.work_directory = options, options.output.absolute() / "speed-work"
        if not options.resume:
            shutil.rmtree(self.work_directory, ignore_errors=True)
        self.work_directory.mkdir(parents=True, exist_ok=True)
        self.file = self.work_directory / "measured.json"
        stored = json.loads(self.file.read_text()) if self.file.exists() else {}
        # Failures are retried, except torch.compile's: they take minutes, and are not fatal.
        self.measurements = {k: v for k, v in stored.items() if "error" not in v or "compiled" in k}
        settings = {name: str(getattr(options, name)) for name in FIXED_OPTIONS}
        if self.measure_once("settings", lambda: settings) != settings:
            raise UserError(f"{options.output} was started with other options: omit --resume.")

        self.environment = {"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else {}
        self.machine = self.prepare_input("describe_machine")
        if options.device == "cuda" and not self.machine["gpu"]:
            raise UserError("PyTorch finds no GPU.")
        self.device = "cuda" if self.machine["gpu"] else "cpu"
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        self.environment = {
            "CUDA_VISIBLE_DEVICES": first_gpu if self.device == "cuda" else "",
            "JAX_PLATFORMS": "cuda,cpu" if self.device == "cuda" else "cpu",
        }
        self.thorough = options.thorough or (self.device == "cuda" and not options.tiny)

    def measure_once(self, key: str, measure: Callable[[], Result]) -> Result:
        if key not in self.measurements:
            self.measurements[key] = measure()
            (partial := self.file.with_suffix(".part")).write_text(json.dumps(self.measurements))
            partial.replace(self.file)
        return self.measurements[key]

    def prepare_input(self, task: str, **arguments: Any) -> Result:
        """Returns the result of a function of `benchmarks.inputs`."""
        return self.run_untimed_task("benchmarks.inputs", task, **arguments)

    def run_untimed_task(self, module: str, task: str, **arguments: Any) -> Result:
        """Runs an untimed task, and raises `UserError` if it fails."""

        def run_task() -> Result:
            process = run_module(module, [task, json.dumps(arguments)], self.environment)
            if process.status:
                raise UserError(f"{module} failed in {task}:\n{process.stderr[-2000:]}")
            return json.loads(process.stdout)

        return self.measure_once(json.dumps([module, task, arguments]), run_task)

    def time_task(self, key: str, module: str, task: str, cold: bool, **arguments: Any) -> Result:
        return self.time_command(key, module, [task, json.dumps(arguments)], cold)

    def time_command(
        self, key: str, module: str, argv: Sequence[str], cold: bool, status: int = 0
    ) -> Result:
        """Times a module. `seconds` is the process's, unless it prints its own as JSON.

        Args:
            key: The measurement's name.
            module: Run with `python -m`.
            argv: Its arguments.
            cold: Whether it starts with empty caches.
            status: The expected exit status.
        """

        def measure() -> Result:
            log.info("Measuring %s", key)
            environment = self.environment
            if cold:
                shutil.rmtree(self.work_directory / "cold", ignore_errors=True)
                environment = environment | self.cold_caches
            process = run_module(module, argv, environment)
            if process.status != status:
                log.warning("%s failed:\n%s", key, process.stderr[-2000:])
                return {"error": f"exit status {process.status}: {process.stderr[-2000:]}"}
            printed = json.loads(process.stdout) if process.stdout.startswith("{") else {}
            return {"seconds": process.seconds, "peak_bytes": process.peak_bytes} | printed

        return self.measure_once(key, measure)

    @property
    def cold_caches(self) -> dict[str, str]:
        names = ("BIAT_TSC_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        return {name: str(self.work_directory / "cold" / name.lower()) for name in names}

    def reserve_directory(self, key: str) -> Path:
        """Returns the directory of measurement `key`. An interrupted one's is deleted."""
        directory = self.work_directory / "".join(c if c.isalnum() else "-" for c in key)
        if key not in self.measurements:
            shutil.rmtree(directory, ignore_errors=True)
        return directory

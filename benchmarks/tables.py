"""The speed cases that run part of a sweep: the rows that PyTorch has too, over three seeds.

Both sides start with cached features and nothing compiled.
"""

import json
import os
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from benchmarks.comparison import Comparison, Fields, format_key, prepare_images, select_fastest
from benchmarks.harness import Harness, Result
from benchmarks.pytorch.setups import Setup
from benchmarks.timing import dispatch_task
from benchmarks.training import CACHED_FEATURES, TRAINING_CASES
from biat_tsc import load_config
from biat_tsc.config.fields import fill_defaults
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.sweeps.grid import Table
from biat_tsc.sweeps.sweep import plan_runs, run_sweep
from biat_tsc.sweeps.tables import TABLES

THIS_MODULE, BASELINE_MODULE = "benchmarks.tables", "benchmarks.pytorch.tables"
SEED_COUNT = 3


@dataclass(frozen=True)
class SweepCase:
    table: str
    rows: tuple[str, ...]
    tasks: tuple[str, ...]
    step_case: str  # The step case whose tuning it reuses.

    def __call__(self, harness: Harness) -> Comparison:
        name, job = f"table-{self.table}", self.prepare_arguments(harness)
        configs = harness.run_untimed_task(THIS_MODULE, "prepare_sweep", **job)["configs"]

        def time_pytorch(setup: Setup) -> Result:
            arguments = {"configs": configs, "setup": setup, "device": harness.device}
            return harness.time_task(
                format_key(name, setup), BASELINE_MODULE, "run_sweep", True, **arguments
            )

        key = f"{name}: ours"
        ours = harness.time_task(
            key,
            THIS_MODULE,
            "run_our_sweep",
            False,
            directory=str(harness.reserve_directory(key)),
            **job,
        )
        tried = {setup: time_pytorch(setup) for setup in self.list_setups(harness)}
        contenders = {
            "ours": ours,
            "tuned": tried[best := select_fastest(tried)] | {"setup": str(best)},
        }
        for result in contenders.values() if "model.freeze" in job["fields"] else ():
            result.pop("accuracy", None)  # These features are random.
        return {"contenders": contenders, "tried": {str(s): result for s, result in tried.items()}}

    def list_setups(self, harness: Harness) -> list[Setup]:
        """Returns the fastest eager setup and the fastest of all, since compiling takes time."""
        steps = next(case for case in TRAINING_CASES if case.name == self.step_case).tune_steps(
            harness
        )
        eager = {setup: step for setup, step in steps.items() if not setup.compile}
        return list(dict.fromkeys([select_fastest(eager), select_fastest(steps)]))

    def prepare_arguments(self, harness: Harness) -> dict[str, Any]:
        """Links the benchmark's two directories as the domains of the first task."""
        is_demo, root = (
            self.step_case.startswith("demo"),
            harness.work_directory / f"{self.table}-domains",
        )
        first = TABLES[self.table].select_cells(tasks=self.tasks).columns[0].scenarios[0]
        directories = harness.prepare_input("find_digits") if is_demo else prepare_images(harness)
        root.mkdir(exist_ok=True)
        for domain, directory in zip(
            (first.source, first.target), directories.values(), strict=True
        ):
            (root / domain).unlink(missing_ok=True)
            (root / domain).symlink_to(directory)
        fields: Fields = {"data.dataset": "", "data.root": str(root)}
        if not is_demo:
            fields |= CACHED_FEATURES | harness.run_untimed_task(
                THIS_MODULE, "write_weights", file=str(root / "resnet50.safetensors")
            )
        fields |= {"num_steps": 4} if harness.options.tiny else {}
        return {"selection": [self.table, self.rows, self.tasks], "fields": fields}


FROZEN_TSC_2 = SweepCase("tsc-2", ("supervised", "tsc_cdan"), ("A-W", "W-A"), "features-tsc")
DEMO_ABLATION = SweepCase("demo-ablation", ("without_evat", "biat"), ("P-H",), "demo-biat")


def _select_table(name: str, rows: list[str], tasks: list[str]) -> Table:
    return TABLES[name].select_cells(rows, tasks)


def write_weights(file: str) -> Fields:
    """Writes random weights to `file`, so that each run reads them like pretrained ones."""
    from biat_tsc.features.build import build_encoder

    config = fill_defaults(load_config("office31", CACHED_FEATURES | {"model.weights": "random"}))
    save_file({name: x.copy() for name, x in build_encoder(config).tensors.items()}, file)
    return {"model.weights": file}


def prepare_sweep(selection: list, fields: Fields) -> Result:
    """Fills the feature cache, and returns the sweep's configs for PyTorch."""
    from biat_tsc.pipelines.inputs import load_experiment

    configs = [
        fill_defaults(config)
        for _, config in plan_runs(_select_table(*selection), SEED_COUNT, fields)
    ]
    load_experiment(configs[0])
    for data in (config.data for config in configs):
        data.update({role: str(Path(data.root, data[role])) for role in ("source", "target")})
    return {"configs": [config.to_dict() for config in configs]}


def run_our_sweep(selection: list, fields: Fields, directory: str) -> Result:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{directory}/compiled"  # An empty one.
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"  # As in the default cache.
    run_sweep(_select_table(*selection), RunDirectory(directory), SEED_COUNT, fields)
    results = (json.loads(file.read_text()) for file in Path(directory).rglob("results.json"))
    return {"accuracy": statistics.mean(result["accuracy"] for result in results)}


if __name__ == "__main__":
    dispatch_task(globals())

"""The speed benchmark's cases. Each returns every implementation's result, and the setups tried."""

import functools
from collections.abc import Callable

from benchmarks.comparison import CLI, Comparison
from benchmarks.harness import Harness
from benchmarks.inference import compare_adapt, compare_embed, compare_predict
from benchmarks.tables import DEMO_ABLATION, FROZEN_TSC_2
from benchmarks.training import TRAINING_CASES


def time_startup(name: str, argument: str, status: int, harness: Harness) -> Comparison:
    return {
        "contenders": {
            "ours": harness.time_command(f"{name}: ours", CLI, [argument], False, status)
        }
    }


CASES: dict[str, Callable[[Harness], Comparison]] = {
    **{training.name: training.compare_steps for training in TRAINING_CASES},
    **{f"{t.name}-run": t.compare_runs for t in TRAINING_CASES if t.is_demo or t.is_full_size},
    "table-tsc-2": FROZEN_TSC_2,
    "table-demo-ablation": DEMO_ABLATION,
    "adapt": compare_adapt,
    "embed": compare_embed,
    "predict": compare_predict,
    "predict-one": functools.partial(compare_predict, is_single_image=True),
    "help": functools.partial(time_startup, "help", "--help", 0),
    "config-error": functools.partial(
        time_startup, "config-error", "--config=demo:no_such_method", 2
    ),
}
SLOW_CPU_CASES = {f"{training.name}-run" for training in TRAINING_CASES if training.is_full_size}

"""What all speed cases share: their images, the tuning of PyTorch, and their result format."""

from collections.abc import Callable
from typing import Any

from benchmarks.harness import Harness, Result
from benchmarks.pytorch.setups import STOCK, Setup

CLI, OURS = "biat_tsc.main", "benchmarks.jax_training"
TRAIN = "benchmarks.pytorch.train"
PRECISIONS = ("float32", "bfloat16")

type Fields = dict[str, Any]
type Comparison = dict[str, Any]  # `contenders`: results by name; `tried`: tuned results by setup.


def measure_ceilings(harness: Harness) -> dict[str, dict[str, float]]:
    """Returns each framework's matrix multiplication rate in FLOP/s, by precision."""
    size = 256 if harness.options.tiny else 8192 if harness.device == "cuda" else 2048
    job = {"size": size, "seconds": harness.options.seconds / 2}
    return {
        "JAX": harness.run_untimed_task(OURS, "measure_peak_flops", **job),
        "PyTorch": harness.run_untimed_task(
            TRAIN, "measure_peak_flops", device=harness.device, **job
        ),
    }


def prepare_images(harness: Harness) -> Fields:
    """Returns the config fields of the source and the target."""
    if harness.options.data:
        sample = str(harness.work_directory / "sample") if harness.device == "cpu" else ""
        return harness.prepare_input(
            "find_office31", root=str(harness.options.data.absolute()), sample=sample
        )
    classes, size = (3, 48) if harness.options.tiny else (31, 400)
    root = str(harness.work_directory / "images")
    return harness.prepare_input(
        "generate_images", root=root, classes=classes, per_class=10, size=size
    )


def select_fastest[Key](results: dict[Key, Result]) -> Key:
    return min(results, key=lambda setup: results[setup].get("seconds", float("inf")))


def tune_pytorch(
    harness: Harness, measure: Callable[[Setup], Result], slow: bool, changes: list[Fields]
) -> dict[Setup, Result]:
    """Measures each precision, and then each of `changes` applied to the fastest setup so far.

    A `slow` case takes minutes per setup on a CPU. Without --thorough, it tries only the precision
    in which PyTorch's matrix multiplication is faster.
    """
    rates = measure_ceilings(harness)["PyTorch"]
    brief = not harness.thorough and (slow or harness.options.tiny)
    precisions = [max(rates, key=rates.__getitem__)] if brief else PRECISIONS
    tried = {setup: measure(setup) for setup in (Setup(True, p) for p in precisions)}
    for change in [] if brief and harness.options.tiny else changes:
        setup = select_fastest(tried)._replace(**change)
        tried[setup] = measure(setup)
    return tried


def list_compile_modes(harness: Harness) -> list[Fields]:
    modes = ("default", "reduce-overhead") if harness.device == "cuda" else ("default",)
    return [{"compile": mode} for mode in modes]


def build_comparison(ours: Result, stock: Result, tried: dict[Setup, Result]) -> Comparison:
    best = select_fastest(tried)
    contenders = {
        "ours": ours,
        "stock": stock | {"setup": str(STOCK)},
        "tuned": tried[best] | {"setup": str(best)},
    }
    return {"contenders": contenders, "tried": {str(s): result for s, result in tried.items()}}


def format_key(name: str, setup: Setup) -> str:
    return f"{name}: tuned, {setup}" if setup.tuned else f"{name}: stock"


def time_training_command(harness: Harness, name: str, argv: list[str], fields: Fields) -> Result:
    """Times a training command with empty caches, and like the baselines without a report."""
    key = f"{name}: ours"
    options = [f"--config.{k}={v}" for k, v in (fields | {"report": False}).items()]
    return harness.time_command(
        key, CLI, [*argv, *options, f"--workdir={harness.reserve_directory(key)}"], True
    )

"""This package's side of the step and matrix multiplication measurements."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import dispatch_task, time_calls
from biat_tsc.config.fields import Config
from biat_tsc.pipelines.inputs import load_experiment
from biat_tsc.training.build import build_method
from biat_tsc.training.steps import initialize_state, lower_step, train_step
from biat_tsc.utils import devices


def time_steps(config: dict[str, Any], seconds: float, brief: bool) -> dict[str, Any]:
    """Times batch assembly and training steps, as the loop runs them between two logs."""
    devices.initialize_devices()
    experiment = load_experiment(Config(config))
    method = build_method(experiment.config, experiment.network.classes)
    iterator, seed = experiment.create_batch_iterator(), devices.replicate(np.int32(0))
    first_batch = iterator.get_batch(0)
    state = initialize_state(method, seed, first_batch, None, len(experiment.splits.target))
    compiled = lower_step(method, state, first_batch, seed).compile()  # `train_step` reuses it.
    batches = iterator.iterate_batches(range(sys.maxsize))

    def run_step() -> None:
        nonlocal state
        state, _ = train_step(method, state, next(batches), seed)

    result = time_calls(run_step, lambda: jax.block_until_ready(state), seconds, brief)
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(state.weights)):
        raise FloatingPointError("The weights are not finite.")
    return result | {
        "setup": jnp.dtype(experiment.network.backbone.dtype).name,
        "xla_flops": (compiled.cost_analysis() or {}).get("flops"),
        "device_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
    }


def measure_peak_flops(size: int, seconds: float) -> dict[str, Any]:
    """Returns the FLOP/s of a large matrix multiplication, by precision."""
    matmul = jax.jit(lambda x: jnp.matmul(x, x, preferred_element_type=jnp.float32))

    def measure_rate(dtype: str) -> float:
        x = last = jax.random.normal(jax.random.key(0), (size, size), dtype)

        def run_matmul() -> None:
            nonlocal last
            last = matmul(x)

        return (
            2
            * size**3
            / time_calls(run_matmul, lambda: last.block_until_ready(), seconds)["seconds"]
        )

    return {dtype: measure_rate(dtype) for dtype in ("float32", "bfloat16")}


if __name__ == "__main__":
    dispatch_task(globals())

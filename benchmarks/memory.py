"""Prints the memory that XLA plans for each preset's step on this backend. No step is run."""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.process import run_main
from benchmarks.table import format_table
from biat_tsc import load_config, methods
from biat_tsc.config.fields import fill_defaults
from biat_tsc.features.build import split_backbone
from biat_tsc.features.encoder import infer_shapes
from biat_tsc.methods.batch import Batch, BatchPseudoLabels
from biat_tsc.training.build import build_method
from biat_tsc.training.steps import lower_step
from biat_tsc.utils import devices

CLASS_COUNTS = {"office31": 31, "imageclef": 12, "domainnet": 126, "office_home": 65}
CLASS_COUNTS |= {"office31_ssda": 31, "adapt": 31, "mnist_usps": 10, "demo": 10}
GIGABYTE = 1e9
TARGET_COUNT = 3000  # For a method that stores state for each unlabeled image.


def measure_preset(preset: str, precision: str) -> list[str]:
    config = fill_defaults(
        load_config(preset, {"model.precision": precision, "model.weights": "random"})
    )
    method = build_method(config, CLASS_COUNTS[preset])
    spec: Any = jax.ShapeDtypeStruct
    image = spec((1, config.data.crop, config.data.crop, 3), jnp.float32)
    shape = infer_shapes(split_backbone(config)[0], image)[0].shape[1:]
    n = devices.round_up_to_device_count(config.batch_size)
    sizes = n, n if config.data.shots else 0, n * config.unlabeled_ratio
    layouts = (shape, jnp.float32), ((), jnp.int32)
    sharding = devices.get_batch_sharding()
    batch = Batch(*(spec((n, *s), dtype, sharding=sharding) for n in sizes for s, dtype in layouts))
    if methods.is_labeler(config.method):
        shapes = (sizes[2], CLASS_COUNTS[preset]), (sizes[2],), (n, CLASS_COUNTS[preset])
        arrays = (spec(shape, jnp.float32, sharding=sharding) for shape in shapes)
        batch = batch._replace(pseudo_labels=BatchPseudoLabels(*arrays))
    initialize = functools.partial(method.init, backbone=None, targets=TARGET_COUNT)
    state = jax.eval_shape(initialize, jax.random.key(0), batch)
    plan: Any = lower_step(method, state, batch, jnp.int32(0)).compile().memory_analysis()
    resident = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    byte_counts = resident, plan.temp_size_in_bytes, resident + plan.temp_size_in_bytes
    dtype = jnp.dtype(method.network.backbone.dtype).name
    names = preset, config.method, config.model.backbone, dtype
    return [*names, *(f"{size / GIGABYTE:.2f}" for size in byte_counts)]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument(
        "--presets", nargs="+", choices=CLASS_COUNTS, default=CLASS_COUNTS, metavar="NAME"
    )
    parser.add_argument("--precision", choices=("auto", "float32", "bfloat16"), default="auto")
    options = parser.parse_args(argv)
    devices.initialize_devices()
    header = ["preset", "method", "backbone", "precision", "state and batch", "temporary", "total"]
    print("GB on each device, of {count} × {kind}\n".format(**devices.describe_devices()))
    print(
        format_table(
            header, (measure_preset(preset, options.precision) for preset in options.presets)
        )
    )
    return 0


if __name__ == "__main__":
    run_main(main)

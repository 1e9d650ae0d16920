"""Runs the command lines in a JSON file until one fails, with float64 in place of float32.

The order of a sum depends on the device count. In float32, that can move a ReLU's input across
zero, which changes a gradient by a whole term. Which inputs are that close depends on the CPU.
"""

import json
import logging
import sys
from pathlib import Path

import jax


def enable_float64():
    """Call it before Flax is imported, since Flax reads `float32` for its defaults."""
    jax.config.update("jax_enable_x64", True)
    jax.numpy.float32 = jax.numpy.float64

    from biat_tsc.utils import devices

    devices.select_compute_dtype = lambda *_: jax.numpy.dtype("float64")


if __name__ == "__main__":
    enable_float64()

    from biat_tsc.main import run
    from biat_tsc.utils.logs import configure_logging

    configure_logging(logging.INFO)  # `main` does this, and `run` does not.
    commands = json.loads(Path(sys.argv[1]).read_text())
    with jax.thread_guard(True):  # Hosts would order collectives from two threads differently.
        sys.exit(next(filter(None, map(run, commands)), 0))

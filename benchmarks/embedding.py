"""The steady-state time per image, from its file to its embedding."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.timing import dispatch_task, time_calls


def time_images(
    embed: Callable[[list[Path]], Any], files: list[str], seconds: float
) -> dict[str, Any]:
    """The first pass over the files compiles, and is not timed."""
    paths = [Path(file) for file in files]
    result = time_calls(lambda: embed(paths), lambda: None, seconds, brief=True)
    return result | {"seconds": result["seconds"] / len(files)}


def time_embedding(config: dict[str, Any], files: list[str], seconds: float) -> dict[str, Any]:
    from biat_tsc.config.fields import Config
    from biat_tsc.features.build import build_encoder  # The baselines must not import JAX.
    from biat_tsc.features.encoder import ImageEncoder
    from biat_tsc.features.loader import Loader
    from biat_tsc.utils import devices

    devices.initialize_devices()
    encoder = build_encoder(Config(config))
    assert isinstance(encoder, ImageEncoder)
    loader = Loader(encoder, read_only=True)  # Every pass then misses the cache.
    result = time_images(lambda paths: list(loader.load(paths, Path.read_bytes)), files, seconds)
    return result | {"setup": encoder.precision}


if __name__ == "__main__":
    dispatch_task(globals())

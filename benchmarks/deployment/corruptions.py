"""Degraded copies of images, as a camera that has drifted would take them."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

SIZE = 224  # Blur and noise are in pixels of this size, whatever the original's.

type Corruption = Callable[[Image.Image, np.random.Generator], Image.Image]


def _blur(radius: float) -> Corruption:
    return lambda image, rng: image.filter(ImageFilter.GaussianBlur(radius))


def _change_pixels(gain: float, deviation: float) -> Corruption:
    def apply(image: Image.Image, rng: np.random.Generator) -> Image.Image:
        pixels = gain * np.asarray(image) + rng.normal(0, deviation, (SIZE, SIZE, 3))
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

    return apply


CORRUPTIONS = {
    "blur 5": _blur(5),
    "blur 10": _blur(10),
    "noise 50": _change_pixels(1, 50),
    "noise 110": _change_pixels(1, 110),
    "exposure 0.06": _change_pixels(0.06, 2),
    "exposure 4": _change_pixels(4, 0),
}


def write_corrupted(files: Sequence[str], name: str, directory: Path) -> list[str]:
    """Writes a copy of each of `files` under the corruption `name`, and returns their paths."""
    rng, paths = np.random.default_rng(0), []
    (directory := directory / name).mkdir(parents=True, exist_ok=True)
    for index, file in enumerate(files):
        with Image.open(file) as original:
            image = original.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BICUBIC)
        paths.append(str(directory / f"{index}.bmp"))
        CORRUPTIONS[name](image, rng).save(paths[-1])
    return paths

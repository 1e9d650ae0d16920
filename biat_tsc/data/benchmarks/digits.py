"""The demo's images: digits printed in matplotlib's fonts, and scikit-learn's handwritten ones.

The handwritten digits are the test set of E. Alpaydin and C. Kaynak's "Optical Recognition of
Handwritten Digits" (UCI Machine Learning Repository, 1998).
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw, ImageFont

from biat_tsc.utils.cache import make_cache_directory

FONTS = ("DejaVuS*.ttf", "STIXGeneral*.ttf", "cmr10.ttf", "cmb10.ttf", "cmss10.ttf", "cmtt10.ttf")
SAMPLES_PER_FONT = 10  # Of each digit.

type Digits = Iterator[tuple[int, Image.Image]]


def prepare_digits() -> Path:
    """Returns a directory with `printed/0..9` and `handwritten/0..9`, generated on first use."""
    root = make_cache_directory("digits") / "1"
    with FileLock(root.with_suffix(".lock")):
        if not root.exists():
            partial_root = root.with_suffix(".part")
            shutil.rmtree(partial_root, ignore_errors=True)
            domains = {"printed": _render_printed(), "handwritten": _load_handwritten()}
            for domain, digits in domains.items():
                for index, (digit, image) in enumerate(digits):
                    directory = partial_root / domain / str(digit)
                    directory.mkdir(parents=True, exist_ok=True)
                    image.save(directory / f"{index:04}.png")
            partial_root.rename(root)
    return root


def _load_handwritten() -> Digits:
    from sklearn.datasets import load_digits

    digits = load_digits()
    for digit, pixels in zip(digits.target, digits.images, strict=True):
        yield digit, Image.fromarray(np.rint(pixels * 255 / 16).astype(np.uint8))


def _render_printed() -> Digits:
    import matplotlib

    directory = Path(matplotlib.get_data_path(), "fonts", "ttf")
    files = [x for glob in FONTS for x in sorted(directory.glob(glob)) if "Display" not in x.name]
    rng = np.random.default_rng(0)
    for file in files:
        font = ImageFont.truetype(file, 48)
        for digit in list(range(10)) * SAMPLES_PER_FONT:
            yield digit, _render_digit(digit, font, rng)


def _render_digit(
    digit: int, font: ImageFont.FreeTypeFont, rng: np.random.Generator
) -> Image.Image:
    """Renders a rotated digit like the handwritten ones: 32 pixels tall, then averaged to 8."""
    canvas = Image.new("L", (96, 96))
    stroke_width = int(rng.integers(3))
    ImageDraw.Draw(canvas).text((48, 48), str(digit), 255, font, "mm", stroke_width=stroke_width)
    canvas = canvas.rotate(rng.uniform(-12, 12), Image.Resampling.BILINEAR)
    glyph = canvas.crop(canvas.getbbox())
    width = min(32, round(32 * glyph.width / glyph.height * rng.uniform(0.8, 1.1)))
    frame = Image.new("L", (32, 32))
    frame.paste(glyph.resize((width, 32), Image.Resampling.BILINEAR), ((32 - width) // 2, 0))
    return frame.reduce(4)

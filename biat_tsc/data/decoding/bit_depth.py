"""Decoded image types, and the quantization of high-bit-depth images to 8 bits."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

# The (black, white) sample values for each `Levels.kind`. A dataset may mix kinds.
type Scale = Mapping[str, tuple[float, float]]
FULL_RANGE_SCALE: Scale = {"integer": (0.0, 65535.0), "float": (0.0, 1.0)}
NO_SCALE: Scale = {}

_STANDARD_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_OUTLIER_FRACTION = 1e-4  # Of an image's samples, at each end, that may be hot or dead pixels.
_NO_DATA_THRESHOLD = 1e30  # Geospatial rasters mark missing data with the largest float.


class Levels(NamedTuple):
    """The range of one image's samples. The field order and the `kind` strings are stored."""

    kind: str  # "integer" or "float".
    low: float
    high: float


def compute_scale(levels: Iterable[Levels]) -> Scale:
    """Returns one range for all images of each kind, which preserves their relative brightness."""
    ranges: dict[str, tuple[float, float]] = {}
    for kind, low, high in levels:
        lowest, highest = ranges.get(kind, (low, high))
        ranges[kind] = min(low, lowest), max(high, highest)
    return {kind: _round_range(*ranges[kind]) for kind in sorted(ranges)}


def _round_range(low: float, high: float) -> tuple[float, float]:
    """Rounds outward, so that adding images to a dataset seldom changes its scale."""
    white = next((white for white in _STANDARD_WHITE_LEVELS if high <= white), 0)
    if low >= 0 and white and not 0 < high - low < white / 4:
        return 0.0, float(white)
    step = 2.0 ** math.floor(math.log2((high - low or abs(high)) / 8))
    return step * math.floor(low / step), step * (math.floor(high / step) + 1)


class HighBitDepthImage(NamedTuple):
    """An image with more than 8 bits per sample."""

    kind: str
    samples: np.ndarray  # Shape (H, W) or (H, W, 3). float32, with NaN for missing data.
    alpha: np.ndarray | None  # Shape (H, W), in [0, 1].

    @classmethod
    def from_array(
        cls, raw: np.ndarray, has_alpha: bool = False, no_data: float | None = None
    ) -> Self:
        """Converts `raw`, of shape (H, W) or (H, W, bands). Samples of `no_data` become NaN."""
        bands = np.atleast_3d(raw)
        if raw.ndim > 3 or bands.shape[-1] - has_alpha not in (1, 3):
            raise ValueError(f"neither gray nor RGB: its samples have the shape {raw.shape}")
        alpha = bands[..., -1] / (bands[..., -1].max() or 1) if has_alpha else None
        intensities = bands[..., :3] if bands.shape[-1] > 2 else bands[..., 0]
        with np.errstate(over="ignore"):
            samples = intensities.astype(np.float32)
        samples[np.abs(samples) > _NO_DATA_THRESHOLD] = np.nan
        if no_data is not None:
            samples[intensities == no_data] = np.nan
        return cls("float" if raw.dtype.kind == "f" else "integer", samples, alpha)

    @property
    def levels(self) -> Levels:
        """The range of the samples, excluding missing data and outliers."""
        valid = self.samples[~np.isnan(self.samples)]
        if not valid.size:
            return Levels(self.kind, math.inf, -math.inf)
        outlier_count = math.ceil(_OUTLIER_FRACTION * (valid.size - 1))
        ranks = [outlier_count, -1 - outlier_count]
        low, high = np.partition(valid, ranks)[ranks]
        if low >= high:  # Only a few pixels differ from a uniform background.
            low, high = valid.min(), valid.max()
        return Levels(self.kind, float(low), float(high))

    def quantize(self, scale: Scale) -> Image.Image:
        """Returns an 8-bit image. If `scale` lacks this kind, the image's own levels apply."""
        black, white = scale.get(self.kind) or compute_scale([self.levels])[self.kind]
        intensities = (self.samples - black) * (255 / (white - black))
        if self.samples.ndim == 3 and (black, white) == FULL_RANGE_SCALE["integer"]:
            intensities = self.samples // 256  # Bit-identical to Pillow on 48-bit RGB.
        image = create_8_bit_image(intensities)
        if self.alpha is not None:
            image.putalpha(create_8_bit_image(255 * self.alpha))
        return image


class Raster(NamedTuple):
    """A decoded image, with its file's display metadata."""

    pixels: Image.Image | HighBitDepthImage
    orientation: int = 1  # The EXIF tag.
    icc_profile: bytes | None = None


def create_8_bit_image(intensities: np.ndarray) -> Image.Image:
    """Clips and rounds `intensities` to [0, 255]. NaN becomes 0."""
    return Image.fromarray(np.nan_to_num(intensities).clip(0, 255).round().astype(np.uint8))

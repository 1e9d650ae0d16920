"""Decodes image files to the pixels that an image viewer would display."""

import functools
import hashlib
import io

import numpy as np
from PIL import Image, ImageCms

from biat_tsc.data.decoding.bit_depth import NO_SCALE, HighBitDepthImage, Raster, Scale
from biat_tsc.data.decoding.formats import load_raster, wrap_decoder_errors

_MIN_WHITE_INTENSITY, _MAX_BLANK_RANGE = 240, 2  # Out of 255.
# What `decode_image` does before it resizes, as an export's classifier.json states it.
DECODING_STEPS = {
    "jpeg_draft": True,
    "exif_orientation": True,
    "color_space": "sRGB",
    "background": "white",
    "background_if_blank": "black",
    "blank_intensity": _MIN_WHITE_INTENSITY,
    "keep_aspect_ratio": False,
}
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(
    contents: bytes, size: int, resample: str = "bilinear", scale: Scale = NO_SCALE
) -> np.ndarray:
    """Decodes a file and resizes it without keeping the aspect ratio. It is thread-safe.

    Args:
        contents: The encoded image.
        size: The output's height and width.
        resample: The name of a Pillow resampling filter.
        scale: The intensity ranges of high-bit-depth images. By default, the image's own.

    Returns:
        Shape (size, size, 3). uint8 sRGB.

    Raises:
        UnreadableImageError: The file is corrupt, too large or in an unsupported format.
    """
    return render_raster(load_raster(contents, size), size, resample, scale)


def render_raster(raster: Raster, size: int, resample: str, scale: Scale) -> np.ndarray:
    """Like `decode_image`, for an image that is already loaded."""
    with wrap_decoder_errors():
        image = convert_for_display(raster, scale)
        return np.asarray(image.resize((size, size), Image.Resampling[resample.upper()]))


def convert_for_display(raster: Raster, scale: Scale) -> Image.Image:
    """Returns the image as opaque 8-bit sRGB, with its EXIF orientation applied."""
    pixels, orientation, icc_profile = raster
    with wrap_decoder_errors():
        image = pixels.quantize(scale) if isinstance(pixels, HighBitDepthImage) else pixels
        if orientation in _TRANSPOSE_BY_ORIENTATION:
            image = image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
        return _convert_to_srgb(image, icc_profile)


def hash_pixels(pixels: np.ndarray) -> bytes:
    """Returns the digest of a rendered image, as 16 hexadecimal digits."""
    return hashlib.sha256(pixels.data).hexdigest()[:16].encode()


def hash_contents(contents: bytes) -> bytes:
    """Returns 16 bytes that identify a file's contents."""
    return hashlib.sha256(contents).digest()[:16]


def is_blank(pixels: np.ndarray) -> bool:
    return all(np.ptp(pixels[..., channel]) <= _MAX_BLANK_RANGE for channel in range(3))


def _convert_to_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if isinstance(icc_profile, bytes) and (transform := _build_transform(icc_profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if alpha is None else _flatten_alpha(image, alpha)


def _flatten_alpha(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """Composites over white, or over black if the image would be invisible on white."""

    def composite_over(color: str) -> Image.Image:
        background = Image.new("RGB", image.size, color)
        background.paste(image, mask=alpha)
        return background

    on_white = composite_over("white")
    is_white = np.min(on_white.getextrema()) >= _MIN_WHITE_INTENSITY
    return composite_over("black") if is_white and np.ptp(alpha.getextrema()) > 0 else on_white


@functools.lru_cache(maxsize=32)
def _build_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns None for sRGB, and for a corrupt or incompatible profile, which viewers ignore."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if "sRGB" in ImageCms.getProfileDescription(profile):
            return None
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None

"""Detects a file's format, and decodes it with Pillow, tifffile, imagecodecs or pydicom.

All but Pillow are imported on first use: pydicom alone takes 0.3 s.
"""

import contextlib
import functools
import io
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from biat_tsc.data.decoding.bit_depth import HighBitDepthImage, Raster, create_8_bit_image

MAX_PIXELS = 120_000_000  # Admits a phone's 108-megapixel photograph.

# Raster formats only: Pillow would pass PostScript to Ghostscript, which executes it.
Image.init()
_RASTER_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
PILLOW_FORMATS = tuple(name for name in _RASTER_FORMATS if name in Image.OPEN)
_PNG_BIT_DEPTH_OFFSET = 24
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)  # Values of TIFF's PhotometricInterpretation.
_TIFF_ALPHA_TYPES = {1, 2}  # Values of TIFF's ExtraSamples.

# Oversized images and unusual TIFFs are handled below, so Pillow's warnings are redundant.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")
warnings.filterwarnings("ignore", module="pydicom")  # Scanners deviate harmlessly from DICOM.


class UnreadableImageError(Exception):
    """An image must be skipped. The message is the reason."""


@contextlib.contextmanager
def wrap_decoder_errors() -> Iterator[None]:
    """Re-raises any exception as an `UnreadableImageError`."""
    try:
        yield
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"more than {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError("not an image, or a kind that is not read") from None
    except Exception as error:  # The parsers raise arbitrary exception types on corrupt files.
        raise UnreadableImageError(" ".join(str(error).split()) or type(error).__name__) from error


def check_header(file: IO[bytes]) -> None:
    """Raises `UnreadableImageError` for an unsupported format, or more than `MAX_PIXELS`."""
    with wrap_decoder_errors():
        _select_decoder(file)


def load_raster(contents: bytes | Image.Image, size: int) -> Raster:
    """Decodes an image.

    Args:
        contents: A file's contents, or a Pillow image.
        size: A large JPEG may be downscaled while decoding, to no less than this height and width.

    Returns:
        The pixels, before orientation and color conversion.

    Raises:
        UnreadableImageError: The file is corrupt, too large or in an unsupported format.
    """
    with wrap_decoder_errors():
        if isinstance(contents, Image.Image):
            return _load_pillow_image(contents)
        return _select_decoder(io.BytesIO(contents), size)()


def _select_decoder(file: IO[bytes], size: int = 0) -> Callable[[], Raster]:
    """Validates the header, and returns a function that decodes the pixels."""
    header = file.read(132)
    file.seek(0)
    if header[128:] == b"DICM":
        pixel_count, decoder = _count_dicom_pixels(file), lambda: _decode_dicom(file)
    elif header.startswith(_TIFF_SIGNATURES) and (pixel_count := _count_tiff_pixels(file)):
        decoder = functools.partial(_decode_tiff, file)
    else:
        formats = _register_heif() if header[4:8] == b"ftyp" else PILLOW_FORMATS
        image = Image.open(file, formats=formats)
        pixel_count, decoder = image.width * image.height, lambda: _decode_draft(image, size)
        if image.format == "PNG" and image.mode[0] == "R" and header[_PNG_BIT_DEPTH_OFFSET] == 16:
            decoder = functools.partial(_decode_16_bit_png, image, file)
    if pixel_count > MAX_PIXELS:
        raise Image.DecompressionBombError
    return decoder


@functools.cache
def _register_heif() -> tuple[str, ...]:
    """Registers the HEIF plugin, and returns the Pillow formats including it."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    return (*PILLOW_FORMATS, "HEIF")


def _decode_draft(image: Image.Image, size: int) -> Raster:
    image.draft(None, (size, size))  # A large JPEG decodes at 1/2, 1/4 or 1/8 scale.
    return _load_pillow_image(image)


def _load_pillow_image(image: Image.Image) -> Raster:
    image.load()
    orientation = 1
    with contextlib.suppress(Exception):  # Corrupt EXIF, which viewers also ignore.
        orientation = int(image.getexif()[ExifTags.Base.Orientation])
    pixels = HighBitDepthImage.from_array(np.asarray(image)) if image.mode[0] in "IF" else image
    return Raster(pixels, orientation, image.info.get("icc_profile"))


def _decode_16_bit_png(image: Image.Image, file: IO[bytes]) -> Raster:
    """Uses imagecodecs, since Pillow discards the low bytes of 16-bit color."""
    import imagecodecs

    raster = _load_pillow_image(image)
    file.seek(0)
    samples = imagecodecs.png_decode(file.read())
    has_alpha = samples.shape[-1] in (2, 4)
    return raster._replace(pixels=HighBitDepthImage.from_array(samples, has_alpha))


def _open_tiff_page(file: IO[bytes]) -> Any:
    import tifffile

    file.seek(0)
    return tifffile.TiffFile(file).pages.first


def _count_tiff_pixels(file: IO[bytes]) -> int:
    """Reads a high-bit-depth TIFF's header. Returns 0 for other TIFFs, which Pillow decodes."""
    with contextlib.suppress(Exception):
        page = _open_tiff_page(file)
        if page.bitspersample > 8 and page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
            return page.size // min(page.samplesperpixel, 4)
    return 0


def _decode_tiff(file: IO[bytes]) -> Raster:
    """Uses tifffile: Pillow rejects some high-bit-depth TIFFs, and silently corrupts others."""
    page = _open_tiff_page(file)
    samples = page.asarray(maxworkers=1)
    if "S" in page.axes:
        samples = np.moveaxis(samples, page.axes.index("S"), -1)
    if page.photometric == _WHITE_IS_ZERO:
        samples = ~samples if samples.dtype.kind in "iu" else 1 - samples
    no_data = page.nodata if "GDAL_NODATA" in page.tags else None
    has_alpha = not _TIFF_ALPHA_TYPES.isdisjoint(page.extrasamples)
    pixels = HighBitDepthImage.from_array(samples, has_alpha, no_data)
    return Raster(pixels, page.tags.valueof(ExifTags.Base.Orientation, 1), page.iccprofile)


def _count_dicom_pixels(file: IO[bytes]) -> int:
    """Reads only the header, and rejects files that do not contain exactly one frame."""
    import pydicom

    header = pydicom.dcmread(file, stop_before_pixels=True)
    if "Rows" not in header:
        raise ValueError("a DICOM file that holds no image")
    if (frame_count := int(header.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"a DICOM file of {frame_count} frames: save each as an image")
    return header.Columns * header.Rows


def _decode_dicom(file: IO[bytes]) -> Raster:
    """Applies the file's window. Without one, high-bit-depth gray uses its dataset's scale."""
    import pydicom
    from pydicom import pixels

    file.seek(0)
    scan = pydicom.dcmread(file)
    samples, photometric = scan.pixel_array, scan.PhotometricInterpretation
    max_value = 2**scan.BitsStored - 1
    if photometric == "PALETTE COLOR":
        samples = pixels.apply_color_lut(samples, scan)
        max_value = 255 if samples.max() < 256 else 65535
    if samples.ndim == 3:
        return Raster(create_8_bit_image(255 * (samples / max_value)))

    values, is_inverted = pixels.apply_modality_lut(samples, scan), photometric == "MONOCHROME1"
    if scan.get("WindowCenter") is not None and scan.get("WindowWidth"):
        center, width = (float(np.ravel(x)[0]) for x in (scan.WindowCenter, scan.WindowWidth))
        intensities = (values - (center - 0.5)) / max(width - 1, 1e-6) + 0.5  # PS3.3, C.11.2.1.2.
    elif max_value == 255:
        intensities = samples / max_value
    else:
        values = values.astype(np.float32)
        return Raster(HighBitDepthImage.from_array(max_value - values if is_inverted else values))
    return Raster(create_8_bit_image(255 * (1 - intensities if is_inverted else intensities)))

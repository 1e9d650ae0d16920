"""Images of every supported format and mode decode to the pixels that a viewer shows."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps

from biat_tsc.data.decoding import decode_image, render_raster
from biat_tsc.data.decoding.formats import UnreadableImageError, load_raster

pytestmark = pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Image size")

SIZE = 16
PIXELS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 40]]], np.uint8)
PIXELS = PIXELS.repeat(8, 0).repeat(8, 1)
IMAGE = Image.fromarray(PIXELS)
GRAY = np.asarray(IMAGE.convert("L"))


def encode_image(image, format="PNG", **options):
    file = io.BytesIO()
    if format == "HEIF":  # Not through Pillow, whose plugin the reader must register itself.
        pillow_heif.from_pillow(image).save(file, **options)
    else:
        image.save(file, format, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "expected", "tolerance"),
    [
        (encode_image(IMAGE), PIXELS, 0),
        (encode_image(IMAGE, "BMP"), PIXELS, 0),
        (encode_image(IMAGE, "GIF"), PIXELS, 0),
        (encode_image(IMAGE, "TIFF", compression="tiff_lzw"), PIXELS, 0),
        (encode_image(IMAGE, "WEBP", lossless=True), PIXELS, 0),
        (encode_image(IMAGE, "HEIF", quality=-1, chroma=444), PIXELS, 2),
        (encode_image(IMAGE.quantize(4)), PIXELS, 0),
        (encode_image(IMAGE.convert("RGBA")), PIXELS, 0),
        (encode_image(IMAGE.convert("CMYK"), "TIFF"), PIXELS, 0),
        (encode_image(IMAGE.convert("CMYK"), "JPEG", quality=98), PIXELS, 2),
        (encode_image(IMAGE, icc_profile=b"damaged"), PIXELS, 0),
        (encode_image(IMAGE.convert("L")), GRAY[..., None], 0),
        (encode_image(Image.fromarray(GRAY > 128)), 255 * (GRAY > 128)[..., None], 0),
        (encode_image(Image.fromarray(GRAY.astype(np.uint16) * 257)), GRAY[..., None], 0),
        (
            encode_image(Image.fromarray((GRAY.astype(int) * 257).astype(">u2")), "TIFF"),
            GRAY[..., None],
            0,
        ),
        (encode_image(Image.fromarray(GRAY.astype(np.float32) / 255), "TIFF"), GRAY[..., None], 0),
    ],
    ids=lambda value: "",
)
def test_formats_and_modes(data, expected, tolerance):
    pixels = decode_image(data, SIZE)
    assert (pixels.shape, pixels.dtype) == ((SIZE, SIZE, 3), np.uint8)
    assert np.abs(pixels.astype(int) - expected).max() <= tolerance


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(IMAGE.resize((24, 20)), format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(
        decode_image(data, SIZE), upright.resize((SIZE, SIZE), Image.BILINEAR)
    )


def test_heic_orientation_is_applied_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode_image(IMAGE, "HEIF", quality=-1, chroma=444, exif=exif.tobytes())
    assert np.abs(decode_image(data, SIZE).astype(int) - np.rot90(PIXELS, -1)).max() <= 2


@pytest.mark.parametrize("exif", [b"Exif\0\0junk", b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01"])
def test_damaged_exif_is_ignored(exif):
    damaged, clean = encode_image(IMAGE, "JPEG", exif=exif), encode_image(IMAGE, "JPEG")
    np.testing.assert_array_equal(decode_image(damaged, SIZE), decode_image(clean, SIZE))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (encode_image(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), 255),
        (encode_image(Image.new("RGBA", (4, 4), (0, 0, 0, 51))), 204),
        (encode_image(Image.new("LA", (4, 4), (0, 51))), 204),
        (encode_image(Image.new("P", (4, 4), 0), "GIF", transparency=0), 255),
        (encode_image(Image.new("RGB", (4, 4)), transparency=(0, 0, 0)), 255),
    ],
    ids=lambda value: "",
)
def test_transparency_is_composited_over_white(data, expected):
    assert (decode_image(data, SIZE) == expected).all()


@pytest.mark.parametrize("background", [(0, 0, 0, 0), (255, 255, 255, 0)])
def test_white_drawing_on_transparency_is_composited_over_black(background):
    drawing = Image.new("RGBA", (SIZE, SIZE), background)
    drawing.paste("white", (0, 3, SIZE, 4))
    assert decode_image(encode_image(drawing), SIZE)[:5, 0, 0].tolist() == [0, 0, 0, 255, 0]


def test_an_embedded_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")
    profile = swapped.replace("sRGB".encode("utf-16-be"), "odd!".encode("utf-16-be"))
    pixels = decode_image(encode_image(IMAGE, icc_profile=profile), SIZE)
    assert np.abs(pixels.astype(int) - PIXELS[..., ::-1]).max() <= 1


def test_a_large_jpeg_decodes_at_reduced_size_to_nearly_the_same_pixels():
    data = encode_image(IMAGE.resize((700, 500), Image.BICUBIC), "JPEG", quality=95)
    full_decode = render_raster(load_raster(Image.open(io.BytesIO(data)), 64), 64, "bilinear", {})
    assert np.abs(decode_image(data, 64).astype(int) - full_decode).mean() < 1.5


@pytest.mark.parametrize("side_length", [11_000, 60_000])
def test_pixel_limit_is_checked_from_the_header(side_length):
    data = bytearray(encode_image(IMAGE))
    data[16:24] = struct.pack(">II", side_length, side_length)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(UnreadableImageError, match="120,000,000 pixels"):
        decode_image(bytes(data), SIZE)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"some text",
        encode_image(IMAGE, "JPEG")[:-20],
        encode_image(IMAGE)[:60],
        encode_image(IMAGE, "EPS"),
    ],
    ids=["empty", "text", "half a JPEG", "half a PNG", "PostScript"],
)
def test_unreadable_image_is_refused(data):
    with pytest.raises(UnreadableImageError, match=r"\w"):
        decode_image(data, SIZE)

"""High-bit-depth images: TIFF, 16-bit PNG and DICOM."""

import io

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile

from biat_tsc.data.decoding import decode_image
from biat_tsc.data.decoding.bit_depth import FULL_RANGE_SCALE, compute_scale
from biat_tsc.data.decoding.formats import UnreadableImageError, load_raster
from biat_tsc.data.readers.directories import find_images, read_image

SIZE = 16
GRAY = np.arange(256).reshape(SIZE, SIZE)
COLOR = np.dstack([GRAY, GRAY.T, 255 - GRAY])


def encode_tiff(samples, dtype, **options):
    tifffile.imwrite(file := io.BytesIO(), samples.astype(dtype), **options)
    return file.getvalue()


def encode_png(samples):
    return bytes(imagecodecs.png_encode(samples.astype(np.uint16)))


def encode_dicom(samples, photometric="MONOCHROME2", bits=12, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(samples.astype(np.uint8 if bits == 8 else np.uint16), photometric, bits)
    dataset.update(tags)
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def replace_first_pixel(value, samples):
    return np.where(GRAY == 0, value, samples)


FILES = {
    "floats to 255": (encode_tiff(GRAY, "f4"), GRAY),
    "doubles to 1": (encode_tiff(GRAY / 255, "f8"), GRAY),
    "big-endian floats, compressed": (
        encode_tiff(GRAY, "f4", byteorder=">", compression="lzw"),
        GRAY,
    ),
    "8 bits in 16": (encode_png(GRAY), GRAY),
    "12 bits in 16": (encode_png(GRAY * 16), GRAY),
    "12-bit color PNG": (encode_png(COLOR * 16), COLOR),
    "12 bits and alpha": (encode_png(np.dstack([GRAY * 16, GRAY * 0 + 65535])), GRAY),
    "color in planes": (encode_tiff(COLOR.transpose(2, 0, 1) * 16, "u2", photometric="rgb"), COLOR),
    "float color": (encode_tiff(COLOR / 255, "f4", photometric="rgb"), COLOR),
    "white is zero": (encode_tiff((255 - GRAY) * 257, "u2", photometric="miniswhite"), GRAY),
    "upside down": (encode_tiff(GRAY[::-1], "u2", extratags=[(274, "H", 1, 4)]), GRAY),
    "signed": (encode_tiff(GRAY * 8 - 1024, "i2"), GRAY),
    "thermal": (encode_png(GRAY + 29_952), GRAY),
    "NaN": (encode_tiff(replace_first_pixel(np.nan, GRAY), "f4"), GRAY),
    "nodata values": (
        encode_tiff(np.where(GRAY < 9, -9999, GRAY), "f4", extratags=[(42113, "s", 0, "-9999")]),
        np.where(GRAY < 9, 0, GRAY),
    ),
    "a hot pixel": (
        encode_png(replace_first_pixel(65535, GRAY * 16)),
        replace_first_pixel(255, GRAY),
    ),
    "DICOM": (encode_dicom(GRAY * 16), GRAY),
    "DICOM negative": (encode_dicom(4095 - GRAY * 16, "MONOCHROME1"), GRAY),
    "DICOM in color": (encode_dicom(COLOR, "RGB", 8), COLOR),
    "DICOM with a window": (
        encode_dicom(
            GRAY * 2 + 900,
            RescaleSlope=1,
            RescaleIntercept=-1000,
            WindowCenter=[128, 500],
            WindowWidth=[256, 2000],
        ),
        (GRAY * 2 - 100).clip(0, 255),
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_high_bit_depth_image_matches_its_8_bit_equivalent(name):
    data, expected = FILES[name]
    assert np.abs(decode_image(data, SIZE) - np.atleast_3d(expected)).max() <= 1


def test_dataset_shares_one_scale_for_each_sample_type():
    files = [encode_png(GRAY * 16), encode_png(GRAY * 2), encode_tiff(GRAY / 510, "f4")]
    scale = compute_scale(load_raster(data, SIZE).pixels.levels for data in files)
    assert [decode_image(data, SIZE, scale=scale).max() for data in files] == [254, 32, 128]


def test_a_48_bit_photograph_keeps_its_high_bytes():
    np.testing.assert_array_equal(
        decode_image(encode_png(COLOR * 256 + 255), SIZE, scale=FULL_RANGE_SCALE), COLOR
    )


def test_dicom_is_found_without_an_extension(tmp_path):
    (tmp_path / "IM0001").write_bytes(encode_dicom(GRAY, bits=8))
    (file,) = find_images(tmp_path)
    np.testing.assert_array_equal(decode_image(read_image(file), SIZE)[..., 0], GRAY)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (encode_dicom(np.stack([GRAY] * 2)), "2 frames"),
        (encode_dicom(GRAY)[:-100], "less than expected"),
        (encode_dicom(GRAY, Rows=20_000, Columns=20_000), "120,000,000 pixels"),
        (encode_tiff(np.dstack([GRAY] * 6), "u2", planarconfig="contig"), "neither gray nor RGB"),
    ],
    ids=["volume", "truncated", "huge", "six bands"],
)
def test_unreadable_image_is_refused(data, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        decode_image(data, SIZE)

"""Reads in-memory inputs: arrays, Pillow images, pandas tables and Hugging Face data sets.

Tables and data sets are duck-typed, so neither library is imported. In every function, `origin`
names the input in error messages.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from biat_tsc.data.names import format_names
from biat_tsc.data.readers.embeddings import EMBEDDING_KEYS, LABEL_KEYS, find_key
from biat_tsc.data.readers.tables import PATH_HEADINGS
from biat_tsc.utils.errors import UserError

MAX_CHANNELS = 4
# Normalized column names. Columns that contain the data take precedence over paths.
INPUT_HEADINGS = ["embeddings", "embedding", "image", "images", "img"]
INPUT_HEADINGS += [*EMBEDDING_KEYS, "paths", *PATH_HEADINGS]


class EncodedImage(NamedTuple):
    """An image file's contents, from a Hugging Face data set."""

    contents: bytes


type ImageInput = str | Image.Image | EncodedImage


class Columns(NamedTuple):
    inputs: Any  # Images, their paths or their embeddings.
    labels: Any = None


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_table(value: Any) -> bool:
    """Whether `value` has named columns. A numeric frame without a known heading is an array."""
    if isinstance(value, Mapping) or hasattr(value, "features"):
        return True
    return hasattr(value, "columns") and (
        find_key([*INPUT_HEADINGS, *LABEL_KEYS], value.columns) is not None
        or np.asarray(value[:1]).dtype.kind not in "fiu"
    )


def is_vector(value: Any) -> bool:
    """Whether `value` is a single embedding."""
    is_list = isinstance(value, list | tuple) and bool(value) and np.isscalar(value[0])
    return (is_list and not is_path(value[0])) or getattr(value, "ndim", 0) == 1


def extract_columns(table: Any, origin: str) -> Columns:
    """Returns the input column and any label column of a mapping, data frame or data set."""
    if hasattr(table, "features"):
        return _extract_dataset_columns(table, origin)
    if isinstance(table, Mapping) and any(hasattr(split, "features") for split in table.values()):
        splits = format_names(list(table))
        raise UserError(f"The data set in {origin} has the splits {splits}. Pass one.")
    headings = list(getattr(table, "columns", table))
    input_key, label_key = _find_input_key(headings, origin), find_key(LABEL_KEYS, headings)
    return Columns(table[input_key], None if label_key is None else table[label_key])


def _extract_dataset_columns(dataset: Any, origin: str) -> Columns:
    """Returns a Hugging Face data set's images undecoded, and its labels as class names."""
    if not hasattr(dataset, "__len__"):
        raise UserError(f"The data set in {origin} is a stream. Load it without streaming=True.")
    dataset, features = dataset.with_format(None), dataset.features
    keys_by_type = {type(feature).__name__: key for key, feature in reversed(features.items())}
    if input_key := keys_by_type.get("Image"):
        dataset = dataset.cast_column(input_key, type(features[input_key])(decode=False))
    input_key = input_key or _find_input_key(list(features), origin)
    inputs = (x for batch in dataset.select_columns(input_key).iter(256) for x in batch[input_key])
    if not (label_key := find_key(LABEL_KEYS, features) or keys_by_type.get("ClassLabel")):
        return Columns(inputs)
    labels = dataset.select_columns(label_key)[:][label_key]
    if names := getattr(features[label_key], "names", None):
        labels = [None if label is None or label < 0 else names[label] for label in labels]
    return Columns(inputs, labels)


def _find_input_key(headings: list[Any], origin: str) -> Any:
    if (key := find_key(INPUT_HEADINGS, headings)) is None:
        raise UserError(
            f"The table in {origin} has the columns {format_names(headings)}, and none called "
            "`path`, `image` or `embedding`. Rename one, or pass (images or embeddings, labels)."
        )
    return key


def convert_to_array(values: Any, origin: str) -> np.ndarray:
    """Converts an array-like, a tensor on any device, or a column with an array in each cell."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values  # NumPy has no bfloat16.
    try:
        array = np.asarray(list(values) if isinstance(values, Iterator) else values)
        return np.array(array.tolist()) if array.dtype == object else array
    except ValueError:
        raise UserError(f"The rows of {origin} differ in length.") from None


def iterate_images(images: Any, origin: str) -> Iterator[ImageInput]:
    """Flattens one image, a batch, a table, or any iterable of those, into single images."""
    if is_path(images):
        yield os.fspath(images)
    elif isinstance(images, Image.Image):
        yield images
    elif isinstance(images, Mapping) and images.keys() == {"bytes", "path"}:
        yield EncodedImage(images["bytes"]) if images["bytes"] else images["path"]
    elif is_table(images):
        yield from iterate_images(extract_columns(images, origin).inputs, origin)
    elif getattr(images, "ndim", 0) >= 2:
        yield from _split_pixel_array(convert_to_array(images, origin))
    else:
        is_binary = isinstance(images, bytes | bytearray | memoryview) or hasattr(images, "read")
        if is_binary or not isinstance(images, Iterable):
            hint = " PIL.Image.open reads an open file, or io.BytesIO(contents)." * is_binary
            raise UserError(
                f"Expected a path, a Pillow image or a uint8 array in {origin}, not "
                f"{type(images).__name__}.{hint}"
            )
        for image in images:
            yield from iterate_images(image, origin)


def _split_pixel_array(pixels: np.ndarray, is_in_batch: bool = False) -> Iterator[Image.Image]:
    """Accepts (H, W) or (H, W, C), or a batch of those or of (C, H, W)."""
    if pixels.dtype != np.uint8:
        hint = " Embeddings need a run that was given embeddings." * (pixels.ndim == 2)
        raise UserError(f"Arrays of pixels must be uint8, not {pixels.dtype}.{hint}")
    if pixels.ndim == 2:
        yield Image.fromarray(pixels)
    elif pixels.ndim == 3 and pixels.shape[-1] <= MAX_CHANNELS:
        yield Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    elif pixels.ndim == 3 and is_in_batch and len(pixels) <= MAX_CHANNELS:
        yield from _split_pixel_array(np.moveaxis(pixels, 0, -1))
    elif pixels.ndim == 3 and len(pixels) in (3, 4):
        raise UserError(
            f"An array of shape {pixels.shape} could be one image or {len(pixels)} gray ones. Pass "
            "np.moveaxis(x, 0, -1) for one, or x[..., None] for several."
        )
    else:
        for image in pixels:
            yield from _split_pixel_array(image, is_in_batch=True)

"""Loads a classifier's inputs: files, directories, lists, tables, images and embeddings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from biat_tsc.data.decoding.bit_depth import Scale
from biat_tsc.data.names import has_embedding_suffix, is_list_argument
from biat_tsc.data.readers import embeddings, memory
from biat_tsc.data.readers.directories import find_images, read_image
from biat_tsc.data.readers.lists import index_list_file
from biat_tsc.data.readers.memory import EncodedImage
from biat_tsc.features.encoder import EmbeddingEncoder, Encoder, ImageEncoder
from biat_tsc.features.loader import MAX_GROUP_SIZE, ImageWarnings, LoadedImage, Loader
from biat_tsc.utils.errors import UserError

type Images = Any  # Any of those, singly or in an iterable.
type Item = Path | Image.Image | EncodedImage
ORIGIN = "the input"  # Names the data in error messages.


def load_images(
    images: Images, encoder: Encoder, scales: Mapping[str, Scale]
) -> Iterator[list[LoadedImage]]:
    """Yields groups of encoded inputs, and logs their warnings once, at the end.

    It reads the feature cache but never writes to it, since these images belong to no run.

    Args:
        images: The inputs.
        encoder: The run's frozen encoder.
        scales: The run's. High-bit-depth images are rendered as its target was, and embeddings
            must lie in the valid range of one of its domains.
    """
    groups: Iterable[list[LoadedImage]]
    if isinstance(encoder, EmbeddingEncoder):
        rows = _load_embeddings(images, encoder.embedding_dim, scales)
        groups = map(list, batched(rows, 2 * MAX_GROUP_SIZE))
    else:
        scale = get_scale(scales)
        groups = Loader(encoder, read_only=True).load(iterate_items(images), _read_item, scale)
    with ImageWarnings() as warnings:
        for group in groups:
            for image in group:
                warnings.record_image(get_item_name(image.item), image)
            yield group


def encode_items(
    items: Sequence[Item], encoder: ImageEncoder, scales: Mapping[str, Scale]
) -> np.ndarray:
    """Returns another encoder's rows for items that `load_images` has found readable."""
    rows = []
    for group in Loader(encoder, read_only=True).load(items, _read_item, get_scale(scales)):
        for image in group:
            if image.error:
                raise UserError(f"{get_item_name(image.item)} is no longer readable: {image.error}")
            rows.append(image.row)
    return np.array(rows)


def get_scale(scales: Mapping[str, Scale]) -> Scale:
    """Returns the scale of new high-bit-depth images: the target's, or else the source's."""
    return {**scales["source"], **scales["target"]}


def get_item_name(item: Item | str) -> str:
    return str(item) if isinstance(item, Path | str) else ""


def iterate_items(images: Images) -> Iterator[Item]:
    """Yields single images, expanding directories and list files."""
    for image in memory.iterate_images(images, ORIGIN):
        yield from _iterate_files(Path(image)) if isinstance(image, str) else [image]


def _iterate_files(path: Path) -> Iterator[Path]:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if not path.is_dir() and has_embedding_suffix(path.name):
        raise UserError(f"{path} holds arrays, and this classifier takes images.")
    if not path.is_dir() and is_list_argument(path.name):
        index = index_list_file(path)
        yield from (Path(index.storage.names[i]) for i in dict.fromkeys(index.indices.tolist()))
        return
    files = find_images(path)
    if (first := next(files, None)) is None:
        raise UserError(f"{path} holds no images.")
    yield first
    yield from files


def _read_item(item: Item) -> bytes | Image.Image:
    if isinstance(item, EncodedImage):
        return item.contents
    return read_image(item) if isinstance(item, Path) else item


def _load_embeddings(
    inputs: Any, feature_dim: int, scales: Mapping[str, Scale]
) -> Iterator[LoadedImage]:
    for names, values in _iterate_blocks(inputs, feature_dim):
        if values.shape[1] != feature_dim:
            raise _create_input_error(feature_dim, embeddings.describe_input_kind(values.shape[1]))
        errors = embeddings.find_invalid_rows(values, scales.values())
        for index, (name, row) in enumerate(zip(names, values, strict=True)):
            problem = errors.get(index, "")
            yield LoadedImage(name, digest=embeddings.hash_embedding(row), row=row, error=problem)


def _iterate_blocks(inputs: Any, feature_dim: int) -> Iterator[tuple[Iterable[str], np.ndarray]]:
    """Yields the names and the (N, D) embeddings of one block of inputs at a time."""
    if memory.is_path(inputs):
        if not has_embedding_suffix(str(inputs)):
            raise _create_input_error(feature_dim, str(inputs))
        if not Path(inputs).is_file():
            raise UserError(f"{inputs} does not exist.")
        storage: Any = embeddings.index_embeddings(Path(inputs)).storage
        yield storage.names, storage.values
    elif memory.is_table(inputs):
        yield from _iterate_blocks(memory.extract_columns(inputs, ORIGIN).inputs, feature_dim)
    elif hasattr(inputs, "shape") or memory.is_vector(inputs):
        array = np.atleast_2d(memory.convert_to_array(inputs, ORIGIN))
        values = embeddings.convert_embeddings(array, ORIGIN)
        yield [""] * len(values), values
    elif isinstance(inputs, Iterable) and not isinstance(inputs, bytes):
        for element in inputs:
            yield from _iterate_blocks(element, feature_dim)
    else:
        raise _create_input_error(feature_dim, type(inputs).__name__)


def _create_input_error(feature_dim: int, received: str) -> UserError:
    return UserError(
        f"This classifier takes {embeddings.describe_input_kind(feature_dim)}, as an array or "
        f"an .npz file, and not {received}."
    )

"""Decodes and encodes images through the cache, and summarizes their problems in warnings."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, chain, islice
from typing import Any, Self

import numpy as np
from PIL import Image

from biat_tsc.data.decoding import hash_contents, hash_pixels, is_blank, render_raster
from biat_tsc.data.decoding.bit_depth import NO_SCALE, HighBitDepthImage, Levels, Scale
from biat_tsc.data.decoding.formats import UnreadableImageError, load_raster
from biat_tsc.features.encoder import ImageEncoder
from biat_tsc.utils.cache import Store, compute_cache_key
from biat_tsc.utils.parallel import get_cpu_count, prefetch_map

CACHE_VERSION = 2  # Increment it when decoding or a backbone's numerics change.
DIGEST_SIZE = 16  # In bytes, of both a content key and a pixel digest.
BLANK_MARKER = b"-"  # Appended to a blank image's cache entries.
FILES_PER_TASK, MAX_GROUP_SIZE = 8, 256

MAX_EXAMPLES = 3
UNREADABLE_WARNING = "Skipping unreadable images"
BLANK_WARNING = "Some images come out blank, so their labels mean little"
UNSCALED_WARNING = "The run has no scale for high-bit-depth images, so each uses its own range"

type Reader = Callable[[Any], bytes | Image.Image]

log = logging.getLogger(__name__)


@dataclass
class LoadedImage:
    """An image's loading state. A finished one has a `row`, an `error`, or only `levels`."""

    item: Any
    key: bytes = b""  # The hash of the file's contents, and of its scale if it needs one.
    digest: bytes = b""  # The hash of its pixels.
    pixels: np.ndarray | None = None  # Released after encoding.
    row: np.ndarray | None = None
    levels: Levels | None = None  # Of a high-bit-depth image that has no scale.
    is_new: bool = False  # Whether it was a cache miss.
    is_blank: bool = False
    error: str = ""  # Why it is unreadable.

    @property
    def entry(self) -> bytes:
        assert self.row is not None
        return self.digest + self.row.tobytes() + BLANK_MARKER * self.is_blank


class Loader:
    """Loads images through a store of `LoadedImage.entry` by key, one for each encoder."""

    def __init__(self, encoder: ImageEncoder, read_only: bool = False):
        self.encoder = encoder
        self.store = Store(compute_cache_key(CACHE_VERSION, encoder.fingerprint).hex(), read_only)

    def load(
        self, items: Iterable[Any], read: Reader, scale: Scale | None = NO_SCALE
    ) -> Iterator[list[LoadedImage]]:
        """Decodes and encodes images on a thread pool. It reads the store, but does not write it.

        Args:
            items: The images' identifiers.
            read: Returns an item's file contents or Pillow image.
            scale: For high-bit-depth images. If None, only their levels are measured.

        Yields:
            Groups of images in input order, each with at most `chunk_size` cache misses.
        """
        worker_count = min(get_cpu_count(), 16)
        tasks = batched(items, FILES_PER_TASK)
        decoded = prefetch_map(lambda x: self._decode_images(x, read, scale), tasks, worker_count)
        groups = self._group_images(chain.from_iterable(decoded))
        for group in groups:  # Serial until the encoder has run, so that only one thread compiles.
            yield self._encode_group(group)
            if any(image.is_new for image in group):
                break
        yield from prefetch_map(self._encode_group, groups, worker_count)

    def decode_row(self, entry: bytes) -> np.ndarray:
        row = self.encoder.row
        return np.frombuffer(entry, row.dtype, row.size, DIGEST_SIZE).reshape(row.shape)

    def _decode_images(
        self, items: Iterable[Any], read: Reader, scale: Scale | None
    ) -> list[LoadedImage]:
        group = [LoadedImage(item) for item in items]
        for image in group:
            try:
                self._decode_image(image, read(image.item), scale)
            except UnreadableImageError as error:
                image.error = str(error)
        return group

    def _decode_image(
        self, image: LoadedImage, contents: bytes | Image.Image, scale: Scale | None
    ) -> None:
        size, resample = self.encoder.preprocessing.resize, self.encoder.preprocessing.resample
        if isinstance(contents, bytes):
            image.key = hash_contents(contents)
        if self._load_cached(image):
            return
        raster = load_raster(contents, size)
        if isinstance(pixels := raster.pixels, HighBitDepthImage):
            if scale is None or pixels.kind not in scale:
                image.levels = pixels.levels
                if scale is None:
                    return
            image.key = image.key and compute_cache_key(image.key, scale.get(pixels.kind))
            if self._load_cached(image):
                return
        image.pixels = render_raster(raster, size, resample, scale or NO_SCALE)
        image.digest = hash_pixels(image.pixels)
        image.is_new, image.is_blank = True, is_blank(image.pixels)

    def _load_cached(self, image: LoadedImage) -> bool:
        if entry := image.key and self.store.get("rows", [image.key]).get(image.key):
            image.digest, image.row = entry[:DIGEST_SIZE], self.decode_row(entry)
            image.is_blank = len(entry) > DIGEST_SIZE + image.row.nbytes
        return bool(entry)

    def _group_images(self, images: Iterable[LoadedImage]) -> Iterator[list[LoadedImage]]:
        group: list[LoadedImage] = []
        miss_count, chunk_size = 0, self.encoder.chunk_size
        for image in images:
            group.append(image)
            miss_count += image.is_new
            if miss_count == chunk_size or len(group) == max(chunk_size, MAX_GROUP_SIZE):
                yield group
                group, miss_count = [], 0
        if group:
            yield group

    def _encode_group(self, group: list[LoadedImage]) -> list[LoadedImage]:
        if new_images := [image for image in group if image.is_new]:
            rows = self.encoder(np.array([image.pixels for image in new_images]))
            for image, row in zip(new_images, rows, strict=True):
                image.pixels, image.row = None, row
        return group


def format_warning(message: str, examples: Iterable[str], count: int) -> str:
    listed = ", ".join(islice(examples, MAX_EXAMPLES))
    return f"{message} ({count:,} in all): {listed}{', ...' if count > MAX_EXAMPLES else '.'}"


class ImageWarnings:
    """Counts problems in a stream of images in constant memory, and logs them on exit."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = defaultdict(list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for message, count in self._counts.items():
            log.warning("%s", format_warning(message, self._examples[message], count))

    def record_image(self, name: str, image: LoadedImage) -> None:
        name = name or "one in memory"
        if image.error:
            self._add_example(UNREADABLE_WARNING, f"{name} ({image.error})")
        if image.is_blank:
            self._add_example(BLANK_WARNING, name)
        if image.levels:
            self._add_example(UNSCALED_WARNING, name)

    def _add_example(self, message: str, example: str) -> None:
        self._counts[message] += 1
        if self._counts[message] <= MAX_EXAMPLES:
            self._examples[message].append(example)

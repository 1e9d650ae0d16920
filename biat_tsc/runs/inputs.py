"""Writes in-memory inputs to the run directory, from which they are read like any other files.

The file names contain content hashes. So the same call resumes its run, and an update never
overwrites the inputs of an archived version.
"""

import contextlib
import hashlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock
from PIL import Image

from biat_tsc.config.data_paths import INPUTS_DIRECTORY, DataPaths, join_paths
from biat_tsc.data.readers import memory
from biat_tsc.data.readers.embeddings import convert_embeddings, convert_labels
from biat_tsc.data.readers.memory import Columns, EncodedImage, ImageInput
from biat_tsc.runs.directory import CONFIG_FILE, RunDirectory, encode_text
from biat_tsc.runs.predictions import write_table
from biat_tsc.utils.cache import make_cache_directory
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.parallel import get_cpu_count, prefetch_map
from biat_tsc.utils.paths import is_remote

PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class InputWriter:
    """A context manager. After an exception it deletes its new files, unless the run has begun.

    Args:
        directory: The run's directory.
        root: The base of the relative image paths in the inputs.
    """

    def __init__(self, directory: RunDirectory, root: str = ""):
        self._directory, self._root = directory, Path(root).expanduser()
        # Only TFDS data can be read from a bucket.
        parent = make_cache_directory("arrays") if is_remote(directory.path) else directory.path
        self._output_directory = Path(parent, INPUTS_DIRECTORY)
        self._created_paths: list[Path] = []
        self._file_names: list[str] = []  # Those that config.json names once the run has begun.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        if not exception_type or not self._created_paths:
            return
        stored = self._directory.read_optional(CONFIG_FILE) or b""
        if not all(name.encode() in stored for name in self._file_names):
            for path in reversed(self._created_paths):
                with contextlib.suppress(OSError):
                    path.rmdir() if path.is_dir() else path.unlink()

    def write_sources(self, data: Any) -> DataPaths:
        """Like `write_input`, but a list, or a tuple that holds a path, is several sources."""
        if isinstance(data, list) or (isinstance(data, tuple) and any(map(memory.is_path, data))):
            roles = [f"source{n + 1}" for n in range(len(data))] if len(data) > 1 else ["source"]
            return join_paths([*map(self.write_input, data, roles)])
        return self.write_input(data, "source")

    def write_input(self, data: Any, role: str) -> str:
        """Writes `data`, unless it is a path or None, and returns the value of its config field.

        Args:
            data: Images or embeddings, a table, or a tuple of either and its labels.
            role: The name of the argument, such as "target". All others need labels.
        """
        if data is None or memory.is_path(data):
            return os.fspath(data or "")
        origin = f"`{role}`"
        inputs, labels = _extract_columns(data, origin)
        if labels is None and role != "target":
            raise UserError(
                f"{origin} needs labels. Give a directory, a list or an .npz file; a table with a "
                "`label` column; or a tuple (images or embeddings, labels)."
            )
        first, inputs = _peek_first(inputs, origin)
        # Hosts may share the directory.
        with FileLock(make_cache_directory("arrays") / "inputs.lock"):
            write = self._write_embeddings if memory.is_vector(first) else self._write_images
            file = write(inputs, labels, role)
        self._file_names.append(file.name)
        return str(file)

    def _write_embeddings(self, inputs: Any, labels: Any, role: str) -> Path:
        values = convert_embeddings(memory.convert_to_array(inputs, f"`{role}`"), f"`{role}`")
        paths = [f"{role}/{index}" for index in range(len(values))]
        names = _convert_labels(labels, len(values), role)
        np.savez(buffer := io.BytesIO(), embeddings=values, labels=names, paths=paths)
        return self._write_file(role, ".npz", buffer.getvalue())

    def _write_images(self, inputs: Any, labels: Any, role: str) -> Path:
        """Returns the path of a CSV that lists the image files and their labels."""
        images, paths = map(_load_pixels, memory.iterate_images(inputs, f"`{role}`")), []
        for index, encoded in enumerate(prefetch_map(_encode_image, images, get_cpu_count())):
            if isinstance(encoded, str):
                paths.append(self._resolve_path(encoded, role, index))
            else:
                file = self._write_file(f"{role}/{index:06}", *encoded)
                paths.append(file.relative_to(self._output_directory).as_posix())
        rows = zip(paths, _convert_labels(labels, len(paths), role), strict=True)
        write_table(("path", "label"), rows, text := io.StringIO())
        return self._write_file(role, ".csv", encode_text(text.getvalue()))

    def _resolve_path(self, name: str, role: str, index: int) -> str:
        if (file := self._root / Path(name).expanduser()).is_file():
            return str(file.absolute())
        if role in ("labeled", "test"):  # It may name a row of the target's embeddings.
            return name
        raise UserError(f"Row {index} of `{role}` names {str(file)!r}, which is not a file.")

    def _write_file(self, stem: str, suffix: str, contents: bytes) -> Path:
        digest = hashlib.sha256(contents).hexdigest()[:12]
        file = self._output_directory / f"{stem}-{digest}{suffix}"
        if not file.exists():
            self._created_paths += reversed([x for x in (file, *file.parents) if not x.exists()])
            file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists() or file.read_bytes() != contents:
            RunDirectory(file.parent).write(file.name, contents)
        return file


def _extract_columns(data: Any, origin: str) -> Columns:
    is_pair = isinstance(data, tuple) and len(data) == 2
    if is_pair and not (memory.is_path(data[1]) or isinstance(data[1], Image.Image)):
        return Columns(_extract_columns(data[0], origin).inputs, data[1])
    if memory.is_table(data):
        return memory.extract_columns(data, origin)
    if not isinstance(data, Iterable) or isinstance(data, bytes | bytearray | set | str):
        raise UserError(
            f"{origin} cannot be {type(data).__name__}. Give a path, an array, a list of images, "
            "a table, a data set, or a tuple (images or embeddings, labels)."
        )
    return Columns(memory.convert_to_array(data, origin) if hasattr(data, "columns") else data)


def _peek_first(inputs: Any, origin: str) -> tuple[Any, Any]:
    """Returns the first item, and an iterable that still includes it."""
    remaining = iter(inputs)
    for first in remaining:
        return first, itertools.chain([first], remaining) if remaining is inputs else inputs
    raise UserError(f"{origin} is empty.")


def _convert_labels(labels: Any, count: int, role: str) -> list[str]:
    if labels is None:
        return [""] * count
    values = memory.convert_to_array(labels, f"`{role}`") if hasattr(labels, "detach") else labels
    values = list(values) if isinstance(values, Iterator) else values
    return convert_labels(np.asarray(values, object), count, f"`{role}`")


def _load_pixels(image: ImageInput) -> ImageInput:
    """Pillow decodes lazily, which is unsafe if two threads receive the same image."""
    if isinstance(image, Image.Image):
        try:
            image.load()
        except OSError:
            return EncodedImage(b"")  # It is skipped and reported like any damaged file.
    return image


def _encode_image(image: ImageInput) -> str | tuple[str, bytes]:
    """Returns a path, or a suffix and contents. It is lossless, so `predict` sees equal pixels."""
    if isinstance(image, str):
        return image
    if isinstance(image, EncodedImage):
        return ".jpg" if image.contents.startswith(b"\xff\xd8") else ".png", image.contents
    copy, buffer = image.copy(), io.BytesIO()
    if copy.mode in PNG_MODES:
        copy.save(buffer, "PNG", compress_level=1, exif=image.getexif())
        return ".png", buffer.getvalue()
    copy = copy if copy.mode[0] in "IFC" else copy.convert("RGB")
    copy.save(buffer, "TIFF", compression="raw", exif=image.getexif())
    return ".tif", buffer.getvalue()

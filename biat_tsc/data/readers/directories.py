"""Finds, indexes and reads the image files in a directory tree."""

import contextlib
import functools
import hashlib
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from biat_tsc.data import names
from biat_tsc.data.decoding.formats import UnreadableImageError, check_header
from biat_tsc.data.names import format_names, has_image_suffix
from biat_tsc.data.readers.image_index import ImageIndex
from biat_tsc.utils.cache import compute_cache_key
from biat_tsc.utils.errors import UserError

logger = logging.getLogger(__name__)

_SYSTEM_FILES = {"__macosx", "thumbs.db", "@eadir", "$recycle.bin", "system volume information"}


@dataclass(frozen=True, eq=False)
class FileStorage:
    """A `Storage` of image files."""

    names: Sequence[str]

    def read(self, index: int) -> bytes:
        return read_image(self.names[index])

    def compute_cache_keys(self) -> list[bytes]:
        paths = resolve_real_paths(self.names)
        return [compute_cache_key(path, get_file_version(path)) for path in paths]


def index_directory(directory: Path, excluded: Collection[Path] = ()) -> ImageIndex:
    """Indexes the images under `directory`, labeled by the first level at which the tree branches.

    Args:
        directory: The root of the tree, or a single image.
        excluded: Subdirectories to skip.

    Raises:
        UserError: There are no images, or a subdirectory cannot be listed.
    """
    files, parents = [], []
    depth = len(directory.parts)
    interned: dict[tuple[str, ...], tuple[str, ...]] = {}  # One tuple per directory, not per image.
    for path in find_images(directory, excluded):
        parent = path.parts[depth:-1]
        files.append(str(path))
        parents.append(interned.setdefault(parent, parent))
    if not files:
        raise UserError(f"There are no images in {str(directory)!r}.")
    level = find_branching_level(interned)
    raw_labels = {parent: (*(parent[level:] or [""]), *parent[:level]) for parent in interned}
    storage, labels = FileStorage(files), [raw_labels[parent] for parent in parents]
    indices = np.arange(len(files))
    return ImageIndex(str(directory), storage, indices, labels, directory_counts=Counter(parents))


def find_branching_level(paths: Iterable[tuple[str, ...]]) -> int:
    """Counts the leading levels with a single directory, like `images` in amazon/images/CLASS."""
    level = 0
    while len({parts[level] for parts in paths if len(parts) > level}) == 1:
        level += 1
    return level


def find_images(path: Path, excluded: Collection[Path] = ()) -> Iterator[Path]:
    """Lazily yields the images under `path`, sorted by name at each level.

    Args:
        path: A directory. A file yields itself.
        excluded: Directories to skip where they are below `path`.

    Raises:
        UserError: `path` does not exist, a directory cannot be listed, or a link is broken.
    """
    if not path.exists():
        raise UserError(f"There is no file or directory {str(path)!r}.")
    if not path.is_dir():
        return iter([path])
    return _filter_images(_walk_files(path, (), set(map(Path.resolve, excluded))), path)


def _filter_images(files: Iterable[Path], directory: Path) -> Iterator[Path]:
    skipped_counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for file in files:
        if is_image(file):
            yield file
        elif not file.name.lower().endswith(names.TEXT_SUFFIXES):
            # A broken link may stand for a whole class, on a disk that is not mounted.
            if file.is_symlink() and not os.path.lexists(os.path.realpath(file)):
                raise UserError(
                    f"{file} is a link to {file.readlink()}, which does not exist. "
                    "Fix or remove it."
                )
            skipped_counts[file.suffix.lower()] += 1
            examples.setdefault(file.suffix.lower(), str(file))
    if skipped_counts:
        shown = format_names([examples[suffix] for suffix, _ in skipped_counts.most_common(3)])
        message = "In %s, skipping files that are not images (%d in all), such as %s."
        logger.warning(message, directory, skipped_counts.total(), shown)


def _walk_files(
    directory: Path, ancestors: tuple[Path, ...], excluded: set[Path]
) -> Iterator[Path]:
    real_path = directory.resolve()
    if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):
        return  # A symlink cycle.
    if ancestors and real_path in excluded:
        logger.info("Excluding %s from the source.", directory)
        return
    try:
        with os.scandir(directory) as entries:
            # Only names, since there may be millions. A trailing slash marks a directory.
            visible = (entry for entry in entries if not is_system_file(entry.name))
            children = sorted(entry.name + "/" * is_directory(entry) for entry in visible)
    except OSError as error:
        raise UserError(f"Cannot list {str(directory)!r}: {error.strerror}.") from error
    for name in children:
        if name.endswith("/"):
            yield from _walk_files(directory / name, (*ancestors, real_path), excluded)
        else:
            yield directory / name


def is_system_file(name: str) -> bool:
    """Whether a file or directory is hidden, or is metadata of an archiver or operating system."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def is_directory(entry: os.DirEntry[str]) -> bool:
    with contextlib.suppress(OSError):  # A symlink to itself.
        return entry.is_dir()
    return False


def is_image(path: Path) -> bool:
    """Whether `path` has an image suffix, or else a valid image header."""
    if has_image_suffix(path.name):
        return True
    with contextlib.suppress(OSError, UnreadableImageError), _open_regular_file(path) as file:
        check_header(file)
        return True
    return False


def _open_regular_file(path: Path) -> BinaryIO:
    if not path.is_file():  # Opening a pipe would block forever.
        raise UnreadableImageError("missing, or not a regular file")
    return path.open("rb")


def read_image(path: str | Path) -> bytes:
    """Returns a file's contents, or raises `UnreadableImageError` if its header is rejected."""
    if str(path).lower().endswith(names.UNSUPPORTED_IMAGE_SUFFIXES):
        raise UnreadableImageError("a format that is not read: convert it to PNG or JPEG")
    try:
        with _open_regular_file(Path(path)) as file:
            check_header(file)
            file.seek(0)
            return file.read()
    except OSError as error:
        raise UnreadableImageError(error.strerror) from error


def resolve_real_paths(paths: Iterable[str]) -> Iterator[str]:
    """Yields each path with its directory made canonical. A symlinked file is not followed."""
    resolve_directory = functools.cache(os.path.realpath)
    for directory, name in map(os.path.split, paths):
        yield f"{resolve_directory(directory)}{os.sep}{name}"


def get_file_version(path: str | Path) -> tuple[int, ...]:
    """Returns the size, mtime, ctime and inode, or an empty tuple if `stat` fails.

    Copying tools can preserve the size and mtime, but not the ctime. Renaming a directory changes
    none of those, so the inode distinguishes the files of swapped directories.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 - building a Path would double the cost.
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def flag_duplicates(paths: Sequence[str], originals: Sequence[str]) -> list[bool]:
    """Returns whether each file's contents equal an original's. Only equal sizes are read."""

    def hash_file(path: str) -> bytes | str:
        with contextlib.suppress(UnreadableImageError):
            return hashlib.sha256(read_image(path)).digest()
        return path

    sizes = {get_file_version(path)[:1] for path in originals}
    digests = set(map(hash_file, originals))
    return [
        bool(sizes) and get_file_version(x)[:1] in sizes and hash_file(x) in digests for x in paths
    ]

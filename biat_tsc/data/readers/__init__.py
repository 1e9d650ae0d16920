"""Opens a data argument as an `ImageIndex`, with the reader for its format."""

from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path

from biat_tsc.data.dataset import Storage
from biat_tsc.data.names import LIST_SUFFIXES, has_embedding_suffix
from biat_tsc.data.readers import directories, embeddings
from biat_tsc.data.readers.image_index import HostBarrier, ImageIndex
from biat_tsc.data.readers.lists import index_list_file
from biat_tsc.utils.errors import UserError, check_choice
from biat_tsc.utils.paths import is_remote

METADATA_FILES = ("metadata.jsonl", "metadata.csv")  # Hugging Face's label files.


def resolve_data_path(name: str, root: str) -> Path:
    """Returns `name` under `root`, unless it is a file found only from the working directory."""
    directory, path = Path(root).expanduser(), Path(name).expanduser()
    # A list file is often stored separately from its images, and `root` then locates the images.
    return path if path.is_file() and not (directory / path).exists() else directory / path


def open_index(
    name: str,
    root: str,
    classes: Collection[str] = (),
    excluded: Collection[Path] = (),
    barrier: HostBarrier = nullcontext,
) -> ImageIndex:
    """Indexes a data argument without decoding any image.

    Args:
        name: A directory, an image, a list file, an embeddings file or tfds:NAME/SPLIT.
        root: `data.root`: the base of relative paths, or TFDS's data directory.
        classes: The source's class names, which help to identify a table's label column.
        excluded: Subdirectories to skip.
        barrier: Entered while TFDS records are prepared.

    Returns:
        The samples, with their labels as written.

    Raises:
        UserError: `name` does not exist, is malformed or contains no samples.
    """
    if name.startswith("tfds:"):
        from biat_tsc.data.readers.records import index_tfds_split  # TFDS is slow to import.

        return index_tfds_split(name, root, barrier)
    if is_remote(name) or is_remote(root):
        raise UserError(f"{name!r} must be on this machine: only TFDS data is read from a bucket.")
    directory, path = Path(root).expanduser(), resolve_data_path(name, root)
    if path.is_file() and has_embedding_suffix(name):
        return embeddings.index_embeddings(path)
    if path.is_dir() or (path.exists() and directories.is_image(path)):
        return directories.index_directory(path, excluded)
    if path.exists():
        return index_list_file(path, root and str(directory), classes)
    if root and directory.is_dir() and len(Path(name).parts) == 1:
        names = (child.name for child in directory.iterdir() if child.is_dir())
        if choices := [choice for choice in names if not directories.is_system_file(choice)]:
            check_choice(f"directory in {root}:", name, choices)
    raise UserError(f"There is no directory or list {str(path)!r}.")


def open_labeled_index(
    name: str,
    root: str,
    classes: Collection[str] = (),
    excluded: Collection[Path] = (),
    barrier: HostBarrier = nullcontext,
    target: Storage | None = None,
) -> ImageIndex:
    """Like `open_index`, for data that needs labels.

    A directory without class subdirectories is read through its metadata file, if it has one.
    If `target` stores embeddings, a list file refers to those embeddings, not to image files.
    """
    path = resolve_data_path(name, root)
    is_list = name.lower().endswith(LIST_SUFFIXES)
    if isinstance(target, embeddings.EmbeddingStorage) and path.is_file() and is_list:
        return embeddings.index_embedding_labels(path, target)
    if has_embedding_suffix(name) and path.is_file():
        return embeddings.index_embeddings(path, needs_labels=True)
    index = open_index(name, root, classes, excluded, barrier)
    if index.directory_counts and not any(label[0] for label in index.labels):
        for file in (Path(index.origin, file_name) for file_name in METADATA_FILES):
            if file.is_file():
                return index_list_file(file, classes=classes)
    return index

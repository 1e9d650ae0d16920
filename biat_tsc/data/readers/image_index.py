"""The output of every reader: samples with raw labels, before class indices are assigned."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import numpy as np

from biat_tsc.data.dataset import Storage

# An image's candidate class names, most likely first: its label in a list file, or its ancestor
# directories. The first is empty for an unlabeled image.
type RawLabel = tuple[str, ...]

# Returns a context that the leader host exits before any other host enters it.
type HostBarrier = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True, eq=False)
class ImageIndex:
    """The entries of one directory, list file, embeddings file or TFDS split.

    Attributes:
        origin: The path or name that was read, for messages.
        storage: The encoded samples.
        indices: Shape (N,). Each entry's index in `storage`.
        labels: Each entry's raw label.
        line_numbers: Each entry's line. Only for a list file.
        class_numbers: The numeric label of each class directory. Only for a list file whose
            numbers and directories correspond one to one.
        label_error: Why the labels could not be read, or empty.
        directory_counts: Image counts by the components of a subdirectory. Only for a directory.
        fingerprints: The `fingerprint` column by path, with empty values if there is no such
            column. Only for a list file.
    """

    origin: str
    storage: Storage
    indices: np.ndarray
    labels: Sequence[RawLabel]
    line_numbers: Sequence[int] = ()
    class_numbers: Mapping[str, str] = field(default_factory=dict)
    label_error: str = ""
    directory_counts: Mapping[tuple[str, ...], int] = field(default_factory=dict)
    fingerprints: Mapping[str, str] = field(default_factory=dict)

    @property
    def directory_labels(self) -> dict[RawLabel, RawLabel]:
        """The inverse of `class_numbers`, as raw labels."""
        return {(number,): (directory,) for directory, number in self.class_numbers.items()}

    def get_path(self, position: int) -> str:
        return self.storage.names[self.indices[position]]

    def format_location(self, position: int) -> str:
        """Returns an entry's file and line, or else its path, for a message."""
        if self.line_numbers:
            return f"{self.origin}, line {self.line_numbers[position]}"
        return self.get_path(position)


def align_class_numbers(sources: Sequence[ImageIndex]) -> list[ImageIndex]:
    """Replaces numeric labels by their directories' names, unless all sources number them alike.

    A source that lacks a class often numbers the remaining classes differently.
    """
    pairs = {pair for source in sources for pair in source.class_numbers.items()}
    is_one_to_one = len(pairs) == len(dict(pairs)) == len({number for _, number in pairs})
    if is_one_to_one and all(source.class_numbers for source in sources):
        return list(sources)

    def relabel_source(source: ImageIndex) -> ImageIndex:
        directories = source.directory_labels
        labels = [directories.get(label, label) for label in source.labels]
        return replace(source, labels=labels, class_numbers={})

    return list(map(relabel_source, sources))

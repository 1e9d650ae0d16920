"""Derives the classes from the sources, and maps raw labels to class indices.

A target image's label resolves to a source class, a new class, out-of-distribution (OOD), or
unlabeled.
"""

import difflib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Self

import numpy as np

from biat_tsc.data.dataset import OUT_OF_DISTRIBUTION, UNLABELED
from biat_tsc.data.names import (
    format_names,
    is_number,
    is_placeholder,
    is_split_name,
    normalize_name,
)
from biat_tsc.data.readers.directories import find_branching_level
from biat_tsc.data.readers.image_index import ImageIndex, RawLabel
from biat_tsc.utils.errors import UserError

logger = logging.getLogger(__name__)

OOD_LABEL = "unknown"
UNAMBIGUOUS_OOD_LABEL = "none of these"  # Denotes OOD even if a class is named `unknown`.
MAX_CLASS_NAME_LENGTH = 200  # Of a new class.
MIN_RENAMED_CLASS_COUNT = 3  # This many new names and no known one suggest another naming scheme.


class Classes:
    """An ordered set of class names, with lookup by exact name, normalized name or alias.

    Args:
        names: The class names, in index order.
        class_numbers: The numeric label of each class directory in the source's list file. A class
            is named by one of the two, and the other is its alias.
    """

    def __init__(self, names: Sequence[str], class_numbers: Mapping[str, str] | None = None):
        self.names, self.class_numbers = tuple(names), class_numbers or {}
        self._indices = {name: index for index, name in enumerate(names)}
        self._spellings = defaultdict(list)  # By normalized name.
        for name in names:
            self._spellings[normalize_name(name)].append(name)
        pairs = self.class_numbers.items()
        is_numbered = all(number in self._indices for _, number in pairs)
        aliases = pairs if is_numbered else [(number, directory) for directory, number in pairs]
        self._aliases: dict[str, dict[str, int]] = {}  # By normalized alias, then by exact alias.
        for alias, name in aliases:
            self._aliases.setdefault(normalize_name(alias), {})[alias] = self.find_index(name)

    @classmethod
    def from_sources(cls, sources: Sequence[ImageIndex], stored_names: Sequence[str] = ()) -> Self:
        """Returns the sorted union of the sources' classes, each spelled as in its first source.

        Args:
            sources: The labeled source domains.
            stored_names: An existing run's classes. If it named numbered classes by their
                directories, those names are retained.

        Raises:
            UserError: A source's labels are ambiguous, or there are fewer than two classes.
        """
        names: list[str] = []
        for source in sources:
            previous, source_names = cls(names), _list_class_names(source)
            # Names that this source distinguishes, such as `A` and `A-`, must not be merged.
            counts = Counter(map(normalize_name, source_names))
            distinct = [x for x in source_names if counts[normalize_name(x)] > 1]
            distinct = [name for name in distinct if not stored_names or name in stored_names]
            added = [name for name in source_names if previous.find_index(name) == UNLABELED]
            names = sorted({*names, *distinct, *added})
        if len(names) < 2:
            raise UserError(
                f"The source {format_names([x.origin for x in sources])} needs at least two "
                f"classes and has {len(names)}. Pass one directory per class, or a list with a "
                "path and a label on each line (among more columns, name them `path` and `label`)."
            )
        if all(map(is_number, names)):
            names.sort(key=float)
        class_numbers = dict(pair for source in sources for pair in source.class_numbers.items())
        if stored_names and set(stored_names) == set(class_numbers):
            names = list(stored_names)
        classes = cls(names, class_numbers)
        for group in classes._spellings.values():
            if len(group) > 1:
                logger.warning("The source's %s remain separate classes.", format_names(group))
        return classes

    def with_new_classes(self, names: Sequence[str]) -> "Classes":
        extended = Classes((*self.names, *names))
        extended._aliases = self._aliases
        return extended

    def find_index(self, name: str) -> int:
        """Returns the index of the class `name`, or `UNLABELED` if it is unknown or ambiguous."""
        spellings = () if is_placeholder(name) else self._spellings.get(normalize_name(name), ())
        return self._indices.get(spellings[0] if len(spellings) == 1 else name, UNLABELED)

    def _find_alias_index(self, alias: str) -> int:
        indices = self._aliases.get(normalize_name(alias), {})
        return next(iter(indices.values())) if len(indices) == 1 else indices.get(alias, UNLABELED)

    def encode_labels(self, images: ImageIndex, quiet: bool = False) -> np.ndarray:
        """Maps raw labels to class indices: by name, by a number's directory, or by alias.

        A list file uses the first of those mappings that matches any label, so its labels apply as
        written unless none is a class. Other inputs use the mapping that matches the most labels.

        Args:
            images: The entries to label.
            quiet: Whether to suppress the log message about respelled labels.

        Returns:
            Shape (N,). Each entry's class index, or `UNLABELED`.
        """
        labels, directories = sorted(set(images.labels)), images.directory_labels
        mappings = [
            {x: _find_first_match(self.find_index, x) for x in labels},
            {x: _find_first_match(self.find_index, directories.get(x, ())) for x in labels},
            {x: _find_first_match(self._find_alias_index, x) for x in labels},
        ]
        score = any if images.line_numbers else sum
        mapping = max(mappings, key=lambda x: score(index != UNLABELED for index in x.values()))
        respellings = {
            f"{label[0]} as {self.names[index]}"
            for label, index in mapping.items()
            if index != UNLABELED and label[0] and self.names[index] not in label
        }
        if respellings and not quiet:
            logger.info("In %s, reading %s.", images.origin, format_names(sorted(respellings)))
        return np.array([mapping[label] for label in images.labels], np.int32)

    def encode_annotations(self, images: ImageIndex) -> np.ndarray:
        """Like `encode_labels`, but an OOD label becomes `OUT_OF_DISTRIBUTION`."""
        labels = self.encode_labels(images)
        for position in np.flatnonzero(labels == UNLABELED).tolist():
            if OUT_OF_DISTRIBUTION in (parse_label(name, self) for name in images.labels[position]):
                labels[position] = OUT_OF_DISTRIBUTION
        return labels

    def describe_renumbering(self, images: ImageIndex) -> list[str]:
        """Returns one warning if `images` and the source number a directory differently."""
        for directory, number in sorted(images.class_numbers.items()):
            expected, actual = self._find_alias_index(directory), self.find_index(number)
            expected = self.find_index(directory) if expected == UNLABELED else expected
            if UNLABELED not in (expected, actual) and expected != actual:
                return [
                    f"{images.origin} labels the directory {directory!r} {number}, and the source "
                    f"labels it {self.names[expected]}. Each label is used as written."
                ]
        return []

    def describe_mismatch(self, images: ImageIndex, labels: np.ndarray) -> str:
        """Returns a message about the raw labels that matched no class, or an empty string."""
        first_positions: dict[str, int] = {}
        for position in np.flatnonzero(labels == UNLABELED).tolist():
            if (name := images.labels[position][0]) and not is_placeholder(name):
                first_positions.setdefault(name, position)
        if not first_positions:
            return ""
        name, *others = first_positions
        cause = f"is not among {format_names(self.names)}"
        if spellings := self._spellings.get(normalize_name(name)):
            cause = f"could be any of {format_names(spellings)}"
        suffix = f" Also unmatched: {format_names(others)}." if others else ""
        location = images.format_location(first_positions[name])
        return f"{location}: the class {name!r} {cause}.{suffix}"


def _find_first_match(find_index: Callable[[str], int], label: RawLabel) -> int:
    return next((index for index in map(find_index, label) if index != UNLABELED), UNLABELED)


def _list_class_names(source: ImageIndex) -> list[str]:
    if source.label_error:
        raise UserError(source.label_error)
    names = sorted({label[0] for label in source.labels} - {""})
    if not source.line_numbers:
        return names
    # A placeholder is a class only as the name of its images' directory, or as -1 among numbers.
    is_numbered = all(is_number(name) for name in names if not is_placeholder(name))
    names = [
        name
        for name in names
        if not is_placeholder(name)
        or Path(source.get_path(source.labels.index((name,)))).parent.name == name
        or (is_numbered and is_number(name))
    ]
    _check_single_labels(source, names)
    return names


def _check_single_labels(images: ImageIndex, names: list[str], classes: Sequence[str] = ()) -> None:
    """Rejects `cat dog` if `cat` and `dog` are classes, unless it names its image's directory."""
    class_keys = set(map(normalize_name, (*names, *classes)))
    for name in names:
        key = normalize_name(name)
        cell = name.removeprefix('{"choices":')  # Label Studio's format for several labels.
        for separator in (r"[,;|+/&]", r"\s"):
            tokens = {normalize_name(token.strip()) for token in re.split(separator, cell)}
            if len(tokens) < 2 or not tokens <= class_keys - {key}:
                continue
            position = images.labels.index((name,))
            if normalize_name(Path(images.get_path(position)).parent.name) != key:
                raise UserError(
                    f"{images.format_location(position)}: {name!r} looks like several labels, and "
                    "an image takes one. Choose one, or if it is one class, join its words with _."
                )


def check_class_directories(source: ImageIndex, target: ImageIndex) -> None:
    """Raises `UserError` if the source's directories are splits or domains rather than classes."""
    directories = _count_subdirectory_images(source)
    if len(directories) < 2:
        return
    prefix = f"The source {source.origin!r} has the directories {format_names(sorted(directories))}"
    if all(map(is_split_name, directories)):
        raise UserError(
            f"{prefix}, which are not classes. Pass the one that contains the class directories."
        )
    target_keys = {normalize_name(name) for name, *_ in set(target.labels)}
    common_keys = target_keys.intersection(map(normalize_name, directories))
    if len(common_keys) > 1 and not _find_shared_subdirectories(target):
        return
    if shared := _find_shared_subdirectories(source):
        raise UserError(
            f"{prefix}, which share the subdirectories {format_names(shared)}, so either could be "
            "the classes. Pass one directory of class directories, or a list of paths and labels."
        )


def _count_subdirectory_images(images: ImageIndex) -> dict[str, Counter[str]]:
    """Counts each candidate class directory's images, by the subdirectories where it branches."""
    class_level = find_branching_level(images.directory_counts)
    subtrees: dict[str, dict[tuple[str, ...], int]] = defaultdict(dict)
    for parts, count in images.directory_counts.items():
        if len(parts) > class_level:
            subtrees[parts[class_level]][parts[class_level + 1 :]] = count
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for directory, subtree in subtrees.items():
        level = find_branching_level(subtree)
        for parts, count in subtree.items():
            counts[directory]["".join(parts[level : level + 1]).casefold()] += count
    return counts


def _find_shared_subdirectories(images: ImageIndex) -> list[str]:
    """Returns names common to several directories, if they cover most images and are not splits."""
    counters = _count_subdirectory_images(images).values()
    parent_counts = Counter(name for counter in counters for name in counter if name)
    shared = sorted(name for name, count in parent_counts.items() if count > 1)
    image_count = sum(counter[name] for counter in counters for name in shared)
    is_majority = len(shared) > 1 and 2 * image_count > len(images.indices)
    return shared if is_majority and not all(map(is_split_name, shared)) else []


def parse_label(name: str, classes: Classes) -> int:
    """Returns a class index, `OUT_OF_DISTRIBUTION` or `UNLABELED`. A class named `unknown` wins."""
    index = classes.find_index(name)
    is_ood = normalize_name(name) in (OOD_LABEL, normalize_name(UNAMBIGUOUS_OOD_LABEL))
    return OUT_OF_DISTRIBUTION if index == UNLABELED and is_ood else index


def get_label_name(label: int, classes: Sequence[str]) -> str:
    """The inverse of `parse_label`, for a class index or `OUT_OF_DISTRIBUTION`."""
    if label != OUT_OF_DISTRIBUTION:
        return classes[label]
    return UNAMBIGUOUS_OOD_LABEL if OOD_LABEL in map(normalize_name, classes) else OOD_LABEL


def is_same_label(first: str, second: str, classes: Classes) -> bool:
    """Whether two labels denote one class. `A` and `A-` differ if both are among `classes`."""
    index = parse_label(first, classes)
    is_identified = index != UNLABELED or normalize_name(first) == normalize_name(second)
    return is_identified and index == parse_label(second, classes)


def find_new_classes(labels: Iterable[str], classes: Classes) -> list[str]:
    """Returns the labels that would define new classes, sorted, each in its first spelling."""
    existing_keys = set(map(normalize_name, classes.names))
    is_numbered = all(map(is_number, classes.names))
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(labels):
        # If the classes have names, a number is more likely a class index than a new class.
        is_valid = 0 < len(name) <= MAX_CLASS_NAME_LENGTH and (is_numbered or not is_number(name))
        if is_valid and not is_placeholder(name) and parse_label(name, classes) == UNLABELED:
            spellings.setdefault(normalize_name(name), name)
    return sorted(name for key, name in spellings.items() if key not in existing_keys)


def find_new_classes_in_index(images: ImageIndex, classes: Classes) -> list[str]:
    """Like `find_new_classes`, but raises `UserError` if `images` seems to rename the classes."""
    labels = classes.encode_labels(images, quiet=True)
    names = find_new_classes((x[0] for x in compress(images.labels, labels == UNLABELED)), classes)
    if images.line_numbers:
        _check_single_labels(images, names, classes.names)
    if len(names) >= min(len(classes.names), MIN_RENAMED_CLASS_COUNT) and all(labels == UNLABELED):
        raise UserError(
            f"{classes.describe_mismatch(images, labels)} Use the source's class names; or, if all "
            "these are new classes, also include an image of an existing class."
        )
    return names


def find_closest_name(name: str, candidates: Sequence[str]) -> str:
    spellings = {normalize_name(candidate): candidate for candidate in candidates}
    return spellings[difflib.get_close_matches(normalize_name(name), spellings, n=1, cutoff=0)[0]]


def warn_of_new_classes(classes: Sequence[str], existing_count: int) -> None:
    for name in classes[existing_count:]:
        closest = find_closest_name(name, [other for other in classes if other != name])
        message = "%r is a new class. If that is a typo, the nearest name is %r."
        logger.warning(message, name, closest)


def warn_of_respellings(labels: Iterable[str], classes: Classes) -> None:
    """Logs the labels that match a class only if punctuation or spacing is ignored."""
    indices = {label: classes.find_index(label) for label in set(labels)}
    matches = {label: classes.names[n] for label, n in indices.items() if n != UNLABELED}
    respellings = sorted(
        f"{label} as {name}"
        for label, name in matches.items()
        if label.casefold() != name.casefold() and not is_number(label)
    )
    if respellings:
        message = "Ignoring punctuation and spacing in labels: reading %s."
        logger.warning(message, format_names(respellings))

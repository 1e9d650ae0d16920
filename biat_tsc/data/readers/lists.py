"""Reads list files of paths and labels, and resolves their paths to image files."""

import contextlib
import functools
import logging
import os
import re
import unicodedata
import urllib.parse
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from biat_tsc.data import names
from biat_tsc.data.dataset import Storage
from biat_tsc.data.names import extract_words, format_names, has_image_suffix, normalize_name
from biat_tsc.data.readers import tables
from biat_tsc.data.readers.directories import FileStorage, is_directory, is_system_file
from biat_tsc.data.readers.image_index import ImageIndex
from biat_tsc.utils.errors import UserError

logger = logging.getLogger(__name__)

_FORMULA_GUARD = re.compile(r"^'(?=\s*[-=+@])")  # predictions.csv adds it, for spreadsheets.
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")  # In a file name that is not UTF-8.
_ABSOLUTE_PATH = re.compile(r"[/\\]|[A-Za-z]\w*:")
_LABEL_STUDIO_PATH = re.compile(r"/data/(?:upload/\d+/[0-9a-f]{8}-|local-files/\?d=)(.+)")
_MAX_SIBLING_COUNT = 50  # More directories next to a list are classes, not base directories.


class Entry(NamedTuple):
    path: str
    label: str  # Empty if unlabeled.
    line_number: int


def index_list_file(file: Path, root: str = "", classes: Collection[str] = ()) -> ImageIndex:
    """Indexes the images that a list file names.

    Args:
        file: A delimited text file or a JSON Lines file.
        root: The first directory to try as the base of relative paths. See `PathResolver`.
        classes: The source's class names, which help to identify the label column.

    Returns:
        The index. Ambiguous labels only set its `label_error`, since a target needs no labels.

    Raises:
        UserError: The file is malformed, or a path does not match exactly one image.
    """
    resolver = PathResolver(file, root)
    table = tables.read_table(file, resolver.is_image)
    try:
        labels, label_error = tables.extract_labels(table, classes), ""
    except tables.AmbiguousLabelsError as error:
        labels, label_error = [""] * len(table.rows), str(error)
    entries = _build_entries(table, labels)
    paths = resolver.resolve_paths(entries)
    storage = FileStorage(sorted(set(paths)))  # In a directory's order, to share its extraction.
    path_indices = {path: index for index, path in enumerate(storage.names)}
    image_index = index_entries(file, entries, storage, [path_indices[path] for path in paths])
    fingerprints = dict.fromkeys(paths, "")
    if "fingerprint" in (headings := [heading.lower() for heading in table.header]):
        fingerprints = dict(zip(paths, table.get_cells(headings.index("fingerprint")), strict=True))
    return replace(image_index, label_error=label_error, fingerprints=fingerprints)


def index_entries(
    file: Path, entries: Sequence[Entry], storage: Storage, indices: list[int]
) -> ImageIndex:
    """Indexes `entries`, which are at `indices` in `storage`. Duplicate entries count once."""
    line_numbers: dict[tuple[int, str], int] = {}
    for index, entry in zip(indices, entries, strict=True):
        line_numbers.setdefault((index, entry.label), entry.line_number)
    unique_indices = np.array([index for index, _ in line_numbers])
    labels, lines = [(label,) for _, label in line_numbers], list(line_numbers.values())
    class_numbers = _infer_class_numbers(entries)
    return ImageIndex(str(file), storage, unique_indices, labels, lines, class_numbers)


def _infer_class_numbers(entries: Sequence[Entry]) -> dict[str, str]:
    """Returns each directory's label, if the labels are numbers that map one to one to them."""
    labels = {x for x in {entry.label for entry in entries} if x and not names.is_placeholder(x)}
    if len(labels) < 2 or not all(map(names.is_number, labels)):
        return {}
    pairs = {(get_parent_and_name(x.path)[0], x.label) for x in entries if x.label in labels}
    numbers = dict(pairs)
    return numbers if len(pairs) == len(numbers) == len(labels) and "" not in numbers else {}


def read_entries(file: Path) -> list[Entry]:
    """Returns a list file's entries in order, without checking that its images exist."""
    table = tables.read_table(file)
    return _build_entries(table, tables.extract_labels(table))


def _build_entries(table: tables.Table, labels: Sequence[str]) -> list[Entry]:
    cleaned_labels = {label: clean_label(label) for label in set(labels)}
    entries = []
    for row, label in zip(table.rows, labels, strict=True):
        if not (path := row.get_cell(table.path_column)):
            text = " ".join(row.cells).strip()[:80]
            raise UserError(f"{table.file}, line {row.line_number}: no image is named in {text!r}.")
        if tables.has_line_break(label):
            raise UserError(f"{table.file}, line {row.line_number}: the label spans several lines.")
        entries.append(Entry(unescape_cell(path), cleaned_labels[label], row.line_number))
    return entries


def read_rows(file: Path) -> list[dict[str, str]]:
    """Like `read_headings_and_rows`, but returns only the rows."""
    return read_headings_and_rows(file)[1]


def read_headings_and_rows(file: Path) -> tuple[list[str], list[dict[str, str]]]:
    """Reads a CSV file that this package wrote, and that a spreadsheet may have saved since.

    Returns:
        The headings in snake_case, even if there are no rows, and each row's cells by heading.

    Raises:
        UserError: The file does not have exactly one `path` column and one `label` column.
    """
    if re.fullmatch(rb"[^./\n]*\s*", contents := file.read_bytes()):  # At most a header.
        return re.findall(r"\w+", contents.decode(errors="replace").lower()), []
    table = tables.read_table(file, lambda x, _: has_image_suffix(x) or len(_split_path(x)) > 1)
    headings = [heading.lower().replace(" ", "_") for heading in table.header]
    if not {"path", "label"} <= set(headings):
        raise UserError(f"{file} has no header that names the columns `path` and `label`.")
    if repeated := [name for name in ("path", "label") if headings.count(name) > 1]:
        raise UserError(f"{file} has two columns named `{repeated[0]}`. Rename or delete one.")
    columns = list(enumerate(headings))
    rows = ({x: unescape_cell(row.get_cell(n)) for n, x in columns} for row in table.rows)
    return headings, [row | {"label": clean_label(row["label"])} for row in rows]


def unescape_cell(cell: str) -> str:
    """Undoes the formula guard and the escapes of undecodable bytes in this package's CSV."""
    return _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), _FORMULA_GUARD.sub("", cell))


def clean_label(label: str) -> str:
    """Removes the formula guard, collapses whitespace and normalizes to NFC."""
    return unicodedata.normalize("NFC", " ".join(_FORMULA_GUARD.sub("", label).split()))


def get_parent_and_name(path: str) -> tuple[str, str]:
    """Returns the last two components of a POSIX or Windows path. The first may be empty."""
    *_, parent, name = "", *_split_path(path)
    return parent, name


class PathRule(NamedTuple):
    """One way to resolve all the paths of a list file."""

    base_directory: str
    strip_count: int = 0  # Leading components to remove, from another machine's absolute paths.
    uses_label: bool = False  # Each file is in a subdirectory named after its label.


class PathResolver:
    """Finds the files that one list file names.

    The base directory is the first of these that contains the images: `root`, a directory named
    like the list, the list's directory, its `images` subdirectory, the working directory, and the
    list directory's parent and grandparent. Failing those, it is any directory next to the list.
    """

    def __init__(self, file: Path, root: str = ""):
        self.file, parent = file, file.parent
        self._list_subdirectories = functools.cache(_list_subdirectories)
        self._group_images_by_stem = functools.cache(_group_images_by_stem)
        self._find_files_cached = functools.cache(self._find_files)
        siblings = sorted(chain.from_iterable(self._list_subdirectories(str(parent)).values()))
        ranked = [
            *[Path(root)] * bool(root),
            *(parent / x for x in siblings if normalize_name(x) == normalize_name(file.stem)),
            *(parent, parent / "images", Path(), parent / "..", parent / "../.."),
        ]
        self._ranked_bases = list(dict.fromkeys(map(str, ranked)))
        are_classes = len(siblings) > _MAX_SIBLING_COUNT
        self._sibling_bases = [] if are_classes else [str(parent / x) for x in siblings]

    def is_image(self, cell: str, row: Sequence[str]) -> bool:
        return has_image_suffix(cell) or any(
            self._find_files_cached(base, path)
            for base in (*self._ranked_bases, *self._sibling_bases)
            for path in (cell, *(f"{x}/{cell}" for x in self._find_label_directories(row, base)))
        )

    def resolve_paths(self, entries: Sequence[Entry]) -> list[str]:
        """Returns each entry's file, or raises `UserError` if one is missing or ambiguous."""
        rule = self._infer_rule(entries)
        matches = [self._apply_rule(rule, entry) for entry in entries]
        if unresolved := [index for index, files in enumerate(matches) if len(files) != 1]:
            entry, files = entries[unresolved[0]], matches[unresolved[0]]
            location = f"{self.file}, line {entry.line_number}"
            if files:
                candidates = format_names(files)
                raise UserError(f"{location}: {entry.path!r} could be any of {candidates}.")
            raise UserError(
                f"{location}: there is no file {entry.path!r}, from {rule.base_directory!r} "
                f"({len(unresolved):,} of {len(entries):,} images are missing). Correct the list, "
                "or set data.root to the base directory of its paths."
            )
        if rule.strip_count:
            logger.info("In %s, reading %r as %r.", self.file, entries[0].path, matches[0][0])
        return [path for (path,) in matches]

    def _infer_rule(self, entries: Sequence[Entry]) -> PathRule:
        """Returns the first rule that resolves a sample, or else the best, to report its errors."""
        sample = entries[:: len(entries) // tables.SAMPLE_ROW_COUNT + 1]
        depth = len(_split_path(sample[0].path)) if _ABSOLUTE_PATH.match(sample[0].path) else 1
        base_groups, candidates = (self._ranked_bases, self._sibling_bases), []
        for strip_count, bases in product(range(min(depth, 32)), base_groups):
            options = product(bases, (False, True))
            rules = [PathRule(base, strip_count, uses_label) for base, uses_label in options]
            candidates += rules
            if valid := [rule for rule in rules if all(self._apply_rule(rule, x) for x in sample)]:
                return self._choose_rule(valid, sample[0], is_ranked=bases is self._ranked_bases)
        return max(
            candidates, key=lambda rule: sum(bool(self._apply_rule(rule, x)) for x in sample)
        )

    def _choose_rule(self, rules: list[PathRule], entry: Entry, is_ranked: bool) -> PathRule:
        """Breaks a tie, as between `train/` and `test/` when both contain `0.jpg`."""
        if not is_ranked:
            words = extract_words(self.file.stem)
            named = [x for x in rules if words & extract_words(Path(x.base_directory).name)]
            rules = named or rules
        files = [self._apply_rule(rule, entry)[0] for rule in rules]
        if other := next((file for file in files if not Path(file).samefile(files[0])), None):
            if not is_ranked:
                raise UserError(
                    f"{self.file}, line {entry.line_number}: {entry.path!r} could be {files[0]!r} "
                    f"or {other!r}. Put the list in its images' directory, or name it after that "
                    "directory."
                )
            message = "In %s, reading %r as %r, not %r."
            logger.warning(message, self.file, entry.path, files[0], other)
        return rules[0]

    def _apply_rule(self, rule: PathRule, entry: Entry) -> list[str]:
        base, path = rule.base_directory, entry.path
        if rule.strip_count:
            path = "/".join(_split_path(path)[rule.strip_count :])
        if not rule.uses_label:
            return self._find_files(base, path)
        subdirectories = self._find_label_directories([entry.label], base)
        return self._find_files(base, f"{subdirectories[0]}/{path}") if subdirectories else []

    def _find_label_directories(self, labels: Sequence[str], base: str) -> list[str]:
        """Returns each label's subdirectory. If several normalize alike, it must match exactly."""
        subdirectories = self._list_subdirectories(base)
        groups = ((label, subdirectories.get(normalize_name(label), [])) for label in labels)
        return [x for label, group in groups for x in group if len(group) == 1 or x == label]

    def _find_files(self, base: str, path: str) -> list[str]:
        """Returns the file at `path`, or else the images at `path` plus an extension."""
        for variant in _generate_path_variants(path):
            with contextlib.suppress(ValueError):  # `~NAME` with an invalid user name.
                variant = os.path.expanduser(variant)  # noqa: PTH111
            file = Path(base, variant)
            if os.path.isfile(file):  # noqa: PTH113 - it never raises.
                return [str(file)]
            groups = {} if has_image_suffix(path) else self._group_images_by_stem(str(file.parent))
            if images := groups.get(file.name):
                return images
        return []


def _split_path(path: str) -> list[str]:
    return re.split(r"[/\\]+", path)


def _generate_path_variants(path: str) -> Iterator[str]:
    """Yields `path`, then its equivalents if Windows, macOS or Label Studio wrote it."""
    yield path
    portable = path.replace("\\", "/")
    if match := _LABEL_STUDIO_PATH.fullmatch(path):
        portable = urllib.parse.unquote(match[1])
    forms = (unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))
    yield from (form for form in dict.fromkeys(forms) if form != path)


def _scan_directory(directory: str) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError, ValueError), os.scandir(directory) as entries:
        return [entry for entry in entries if not is_system_file(entry.name)]
    return []


def _list_subdirectories(directory: str) -> dict[str, list[str]]:
    """Returns the subdirectories' names, grouped by normalized name."""
    groups = defaultdict(list)
    for name in sorted(entry.name for entry in _scan_directory(directory) if is_directory(entry)):
        groups[normalize_name(name)].append(name)
    return groups


def _group_images_by_stem(directory: str) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in sorted(entry.name for entry in _scan_directory(directory)):
        if name.lower().endswith(names.IMAGE_SUFFIXES):
            groups[name.rpartition(".")[0]].append(str(Path(directory, name)))
    return groups

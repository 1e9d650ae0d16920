"""Parses `--classes`: class names, each with an optional description for the VLM."""

import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from biat_tsc.data.classes import Classes
from biat_tsc.data.dataset import UNLABELED
from biat_tsc.data.names import format_names, is_list_argument, normalize_name
from biat_tsc.data.readers import tables
from biat_tsc.data.readers.lists import clean_label
from biat_tsc.utils.errors import UserError

NAME_HEADINGS = ("name", "class", "label", "classname")
DESCRIPTION_HEADING = "description"
HEADER_LINE = re.compile(r'(?im)^"?(name|class|label)"? *[,;\t] *"?description\b')


def parse_classes(classes: Any) -> dict[str, str]:
    """Returns each class's description, which may be empty, by name.

    Args:
        classes: Comma-separated names; the path of a CSV of `name,description`; an iterable of
            names; or a mapping from names to descriptions.

    Raises:
        UserError: If the file is missing or malformed, or if a name is empty or repeated.
    """
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(classes, os.PathLike) or (isinstance(classes, str) and _is_path(classes)):
        pairs = _read_class_file(Path(classes).expanduser())
    elif isinstance(classes, Mapping):
        pairs = classes.items()
    elif isinstance(classes, Iterable):
        names = classes.strip(", ").split(",") if isinstance(classes, str) else classes
        pairs = ((name, "") for name in names)
    else:
        raise UserError(f"`classes` must be names or a path, not {type(classes).__name__}.")
    cleaned = [(clean_label(str(name)), clean_label(str(text or ""))) for name, text in pairs]
    check_class_names([name for name, _ in cleaned])
    return dict(cleaned)


def check_class_names(names: Sequence[str]) -> None:
    if not names:
        raise UserError("--classes names no class.")
    if not all(names):
        raise UserError(f"--classes has an empty name: [{format_names(names)}].")
    [(name, count)] = Counter(map(str.casefold, names)).most_common(1)  # The VLM ignores case.
    if count > 1:
        raise UserError(f"--classes names {name!r} twice.")


def describe_classes(data: Any, class_names: Sequence[str]) -> list[str]:
    """Returns the text for each of `class_names`: its entry of `data.descriptions`, or its name.

    Raises:
        UserError: If `data.classes` has a name that is not among `class_names`.
    """
    classes, texts = Classes(class_names), list(class_names)
    for name, description in zip(data.classes, data.descriptions, strict=False):
        if (index := classes.find_index(name)) == UNLABELED:
            raise UserError(
                f"--classes describes {name!r}, which is not among the source's classes: "
                f"{format_names(class_names)}."
            )
        texts[index] = description or texts[index]
    return texts


def _is_path(text: str) -> bool:
    """A long list of names would exceed the length limit of a path."""
    return is_list_argument(text) or ("," not in text and Path(text).expanduser().is_file())


def _read_class_file(file: Path) -> list[tuple[str, str]]:
    """The separator is the first one outside quotes, since a description may contain any."""
    text = tables.read_text(file)
    if header := HEADER_LINE.search(text):  # A title or Excel's `sep=` line may precede it.
        text = "\n" * text.count("\n", 0, header.start()) + text[header.start() :]
    separator = match[0] if (match := re.search(r"[,;\t]", re.sub(r'"[^"]*"', "", text))) else ","
    rows = list(tables.parse_csv(file, list(io.StringIO(text, newline="")), separator))
    headings = [normalize_name(cell) for cell in rows[0].cells] if rows else []
    name_column, text_columns = 0, slice(1, None)
    if DESCRIPTION_HEADING in headings or (headings and headings[0] in NAME_HEADINGS):
        rows = rows[1:]
        name_column = next((headings.index(x) for x in NAME_HEADINGS if x in headings), -1)
        if name_column < 0 or (any(headings[1:]) and DESCRIPTION_HEADING not in headings):
            raise UserError(f"{file} must have the columns `name` and `description`.")
        if DESCRIPTION_HEADING in headings:
            start = headings.index(DESCRIPTION_HEADING)
            text_columns = slice(start, start + 1 if any(headings[start + 1 :]) else None)
    return [
        (row.get_cell(name_column), f"{separator} ".join(filter(None, row.cells[text_columns])))
        for row in rows
    ]

"""Parses a list file as users, spreadsheets and labeling tools write it.

`read_table` infers the separator, the header and the path column. `extract_labels` then infers the
label column.
"""

import csv
import io
import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from biat_tsc.data import names
from biat_tsc.data.names import format_names, has_image_suffix, is_number, normalize_name
from biat_tsc.utils.errors import UserError

logger = logging.getLogger(__name__)

WHITESPACE = " "  # As a separator, any run of whitespace.
SEPARATORS = (",", ";", "\t", "|", WHITESPACE)
SAMPLE_ROW_COUNT = 100  # The separator and the path column are inferred from this many rows.
# Normalized column names, most likely first.
PATH_HEADINGS = ["path", "filepath", "imagepath", "file", "filename", "image", "img"]
PATH_HEADINGS += ["imageid", "imagename", "id"]
LABEL_HEADINGS = ["label", "labels", "class", "classname", "labelname", "category", "choice"]
LABEL_HEADINGS += ["classid", "target"]
_METADATA_HEADINGS = {"id", "index", "unnamed0", "confidence", "score", "split", "fold", "domain"}
_METADATA_HEADINGS |= {"width", "height", "likeliest", "runnerup"}
_TRUE_VALUES = {normalize_name("1"), "true", "yes"}
_BOOLEAN_VALUES = _TRUE_VALUES | {normalize_name("0"), "false", "no"}

# Whether a cell names an image. It also receives the row, which may name the image's directory.
type ImagePredicate = Callable[[str, Sequence[str]], bool]


class AmbiguousLabelsError(UserError):
    """A table's paths are readable, but its labels are not."""


class Row(NamedTuple):
    line_number: int
    cells: list[str]

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table(NamedTuple):
    file: Path
    header: list[str]  # Empty if the file has none.
    rows: list[Row]
    path_column: int
    is_unquoted: bool = False  # And whitespace-separated, so a label could be several columns.

    def get_cells(self, column: int) -> list[str]:
        return [row.get_cell(column) for row in self.rows]


class Column(NamedTuple):
    heading: str  # Empty if the table has no header.
    cells: list[str]

    @property
    def values(self) -> set[str]:
        return {cell for cell in set(self.cells) if cell and not names.is_placeholder(cell)}

    @property
    def title(self) -> str:
        return self.heading or next(filter(None, self.cells))


def _is_image_name(cell: str, row: Sequence[str]) -> bool:
    return has_image_suffix(cell)


def has_line_break(text: str) -> bool:
    return "\n" in text or "\r" in text


def read_table(file: Path, is_image: ImagePredicate = _is_image_name) -> Table:
    """Parses a delimited text file or a JSON Lines file.

    Args:
        file: UTF-8 text, with or without a header. Lines that start with `# ` are comments.
        is_image: Recognizes the cells that name images, including those without a suffix.

    Returns:
        The header, the data rows and the index of the path column.

    Raises:
        UserError: The file is not UTF-8 text, is malformed or names no images.
    """
    raw_lines = io.StringIO(read_text(file), newline="")  # A quoted path may contain "\r".
    if file.name.lower().endswith(names.JSON_LINES_SUFFIXES):
        header, rows = _parse_json_lines(file, raw_lines)
        return Table(file, header, rows, _find_path_column(file, header, rows, is_image))

    lines = ["\n" if re.match(r"\s*#(\s|#|$)", line) else line for line in raw_lines]
    separator = _detect_separator(file, lines, is_image)
    rows = list(_parse_rows(file, lines, separator, is_image))
    header, rows = _split_header(file, rows, is_image)
    if separator == WHITESPACE:
        first_line = rows[0].line_number
        if not _has_column_per_word(header, lines[first_line - 1]):
            rows = [row for row in rows if row.cells != header]
            is_quoted = any(lines[x.line_number - 1].rstrip().endswith(('"', "'")) for x in rows)
            return Table(file, [], rows, 0, not is_quoted)
        rows = [row for row in parse_csv(file, lines, WHITESPACE) if row.line_number >= first_line]
    rows = [row for row in rows if row.cells != header]  # Concatenated files repeat their header.
    return _build_table(file, header, rows, is_image)


def read_text(file: Path) -> str:
    if hint := names.get_format_hint(file.name):
        raise UserError(f"{file} {hint}.")
    try:
        # A run directory yields epath paths, whose `read_text` ignores the encoding.
        text = file.read_bytes().decode("utf-8-sig")
        if "\0" not in text:
            return text
        newline_count = text.count("\n", 0, text.index("\0"))
    except UnicodeDecodeError as error:
        newline_count = error.object.count(b"\n", 0, error.start)
    except OSError as error:
        raise UserError(f"Cannot read the list {str(file)!r}: {error.strerror}.") from None
    raise UserError(
        f"{file}, line {newline_count + 1}: not UTF-8 text. Pass a directory of images, or a list "
        "saved as UTF-8 (in a spreadsheet, as `CSV UTF-8`)."
    )


def _create_no_images_error(file: Path) -> UserError:
    return UserError(
        f"{file} names no images. Each line needs an image's path, then its label. If the paths "
        "lack extensions, store the list next to its images or set data.root to their directory."
    )


def _parse_json_lines(file: Path, lines: Iterator[str]) -> tuple[list[str], list[Row]]:
    """Returns the union of the objects' keys as the header, and one row per object."""
    records: dict[int, dict[str, Any]] = {}
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            try:
                records[line_number] = {**json.loads(line)}
            except (ValueError, TypeError, RecursionError):
                raise UserError(f"{file}, line {line_number}: not a JSON object.") from None

    def format_cell(value: Any) -> str:
        items = value if isinstance(value, list) else [value]
        return ", ".join(str(item).strip() for item in items if item is not None)

    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    return keys, [Row(n, [format_cell(x.get(key)) for key in keys]) for n, x in records.items()]


def _detect_separator(file: Path, lines: list[str], is_image: ImagePredicate) -> str:
    """Returns the separator that puts the most images in one column. A header breaks a tie."""
    sample = list(islice(filter(str.strip, lines), SAMPLE_ROW_COUNT))

    def score_separator(separator: str, predicate: ImagePredicate) -> int:
        rows: list[Row] = []
        try:
            rows.extend(_parse_rows(file, sample, separator, predicate))
        except UserError:  # Parsing the whole file will show whether this is a real error.
            rows.append(Row(0, ["", ""]))
        if separator != WHITESPACE and all(len(row.cells) == 1 for row in rows):
            return 0
        counts = Counter(column for row in rows for column in _find_image_columns(row, predicate))
        return max(counts.values(), default=0)

    def splits_header(separator: str) -> bool:
        cells = sample[0].split(separator) if sample and separator != WHITESPACE else []
        return len(cells) > 1 and any(normalize_name(cell) in PATH_HEADINGS for cell in cells)

    for predicate in (_is_image_name, is_image):  # The second accesses the file system.
        scores = {separator: score_separator(separator, predicate) for separator in SEPARATORS}
        if any(scores.values()):
            break
    return max(scores, key=lambda separator: (scores[separator], splits_header(separator)))


def _find_image_columns(row: Row, is_image: ImagePredicate) -> list[int]:
    return [column for column, cell in enumerate(row.cells) if cell and is_image(cell, row.cells)]


def _parse_rows(
    file: Path, lines: list[str], separator: str, is_image: ImagePredicate
) -> Iterator[Row]:
    if separator != WHITESPACE:
        return parse_csv(file, lines, separator)
    numbered_lines = enumerate(map(str.strip, lines), 1)
    return (Row(number, _split_line(line, is_image)) for number, line in numbered_lines if line)


def parse_csv(file: Path, lines: list[str], separator: str) -> Iterator[Row]:
    options: dict[str, Any] = {"delimiter": separator, "skipinitialspace": True}
    reader, start = csv.reader(lines, **options), 0
    try:
        for cells in reader:
            # An unbalanced quotation mark would otherwise consume the following lines.
            if has_line_break("".join(cells)):
                list(csv.reader(lines[start : reader.line_num], strict=True, **options))
            if any(stripped := [cell.strip() for cell in cells]):
                yield Row(start + 1, stripped)
            start = reader.line_num
    except csv.Error:
        raise UserError(f"{file}, line {start + 1}: a quotation mark is not closed.") from None


def _split_line(line: str, is_image: ImagePredicate) -> list[str]:
    """Splits at the last space that follows an image name: paths and labels may contain spaces."""
    if len(words := line.split()) > 2 or has_image_suffix(_strip_quotes(line)):
        word_ends = [match.end() for match in re.finditer(r"\S+", line[:4096])]
        for predicate in (_is_image_name, is_image):
            for end in reversed(word_ends):
                cells = [_strip_quotes(line[:end]), _strip_quotes(line[end:].strip())]
                if predicate(cells[0], cells):
                    return cells
    return list(map(_strip_quotes, words))


def _strip_quotes(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _split_header(
    file: Path, rows: list[Row], is_image: ImagePredicate
) -> tuple[list[str], list[Row]]:
    """Returns the header and the data rows. Title rows above the header are discarded."""
    numbered_rows = enumerate(rows[:SAMPLE_ROW_COUNT])
    image_rows = (index for index, row in numbered_rows if _find_image_columns(row, is_image))
    if (first := next(image_rows, None)) is None:
        raise _create_no_images_error(file)
    preamble, sample = rows[:first], rows[first : first + SAMPLE_ROW_COUNT]
    for index, row in reversed(list(enumerate(preamble))):
        if not {*map(normalize_name, row.cells)}.isdisjoint(PATH_HEADINGS + LABEL_HEADINGS):
            return row.cells, rows[index + 1 :]

    if not any(map(has_image_suffix, sample[0].cells)):
        # A row whose ID has no image file resembles a header, but its label recurs in the data.
        data_cells = {pair for row in sample for pair in enumerate(row.cells) if pair[1]}
        while preamble and not data_cells.isdisjoint(enumerate(preamble[-1].cells)):
            preamble.pop()
    if not preamble:
        return [], rows
    last = preamble[-1]
    logger.info("%s names no image up to line %d: read as headings.", file, last.line_number)
    is_header = all(last.get_cell(n) for n, cell in enumerate(sample[0].cells) if n and cell)
    return last.cells if is_header else [], rows[len(preamble) :]


def _has_column_per_word(header: list[str], first_line: str) -> bool:
    """Whether each word of a header such as `path label fold` names a column."""
    headings = list(map(normalize_name, header))
    if len(header) < 2 or (len(header) == 2 and headings[0] not in LABEL_HEADINGS):
        return False
    return len(first_line.split()) >= len(header) and not set(headings).isdisjoint(LABEL_HEADINGS)


def _build_table(file: Path, header: list[str], rows: list[Row], is_image: ImagePredicate) -> Table:
    header = header if len(header) > 1 else []
    if header and (row := next((row for row in rows if any(row.cells[len(header) :])), None)):
        raise UserError(
            f"{file}, line {row.line_number}: more columns than the header has. Put quotation "
            "marks around cells that contain the separator."
        )
    path_column = _find_path_column(file, header, rows, is_image)
    if not header and not path_column and all(sum(map(bool, row.cells)) <= 2 for row in rows):
        # Labels may be aligned with several tabs.
        rows = [Row(line_number, [cells[0], "".join(cells[1:])]) for line_number, cells in rows]
    return Table(file, header, rows, path_column)


def _find_path_column(
    file: Path, header: list[str], rows: list[Row], is_image: ImagePredicate
) -> int:
    """Labels and row numbers can match image names too, so headings and cardinality decide."""
    sample = rows[:SAMPLE_ROW_COUNT]
    for predicate in (_is_image_name, is_image):
        cells = {(n, row.cells[n]) for row in sample for n in _find_image_columns(row, predicate)}
        if cardinality := Counter(column for column, _ in cells):
            break
    else:
        raise _create_no_images_error(file)
    headings = dict(enumerate(map(normalize_name, header)))
    named = (n for heading in PATH_HEADINGS for n in cardinality if headings.get(n) == heading)
    fallback = max(sorted(cardinality), key=lambda n: (headings.get(n) != "", cardinality[n]))
    return next(named, fallback)


def extract_labels(table: Table, classes: Collection[str] = ()) -> list[str]:
    """Finds the label column, by its heading or else by its contents.

    Args:
        table: The parsed list file.
        classes: The source's class names. A column that contains one is preferred.

    Returns:
        Each row's label, which is empty if it has none.

    Raises:
        AmbiguousLabelsError: No single column can be identified, or a row has several labels.
    """
    headings = table.header or [""] * max(len(row.cells) for row in table.rows)
    candidates = {n: heading for n, heading in enumerate(headings) if n != table.path_column}
    for expected in LABEL_HEADINGS:
        for index, heading in candidates.items():
            if normalize_name(heading) == expected:
                return table.get_cells(index)

    nonempty = [Column(x, cells) for n, x in candidates.items() if any(cells := table.get_cells(n))]
    if not nonempty:
        return [""] * len(table.rows)
    columns = [x for x in nonempty if normalize_name(x.heading) not in _METADATA_HEADINGS]
    columns = [x for x in columns if not any(map(names.is_fingerprint, x.cells))]
    if not columns:
        raise _create_column_error(table, "none of {} seems to be the label", nonempty)
    if len(columns) > 1:
        return _choose_labels(table, columns, classes)
    if table.is_unquoted:
        _check_single_column(table, columns[0], classes)
    return columns[0].cells


def _create_column_error(table: Table, template: str, columns: list[Column]) -> UserError:
    reason = template.format(format_names([column.title for column in columns]))
    return AmbiguousLabelsError(
        f"{table.file}, line {table.rows[0].line_number}: {reason}. Add a header that names the "
        "columns `path` and `label`."
    )


def _choose_labels(table: Table, columns: list[Column], classes: Collection[str]) -> list[str]:
    """Narrows several candidate columns to one, or decodes them as one-hot labels."""
    class_keys = {normalize_name(name) for name in classes if not is_number(name)}
    columns = [x for x in columns if class_keys & set(map(normalize_name, x.values))] or columns
    titled = [column for column in columns if column.heading]
    flags = [x for x in titled if set(map(normalize_name, x.values)) <= _BOOLEAN_VALUES]
    informative = [column for column in columns if not _is_metadata(column)]
    if len(flags) > 1 and not any(x not in flags and _is_categorical(x) for x in informative):
        return _decode_one_hot(table, flags)

    columns = informative or columns
    columns = list(filter(_is_categorical, columns)) or columns
    # Without a header, a text column followed only by numeric ones is a label with measurements.
    is_numeric = [all(map(is_number, column.values)) for column in columns]
    if len(columns) > 1 and (table.header or is_numeric[0] or not all(is_numeric[1:])):
        raise _create_column_error(table, "any of {} could be the label", columns)
    logger.info("In %s, the labels are the column of %r.", table.file, columns[0].title)
    return columns[0].cells


def _is_metadata(column: Column) -> bool:
    """Whether `column` contains row numbers, measurements or split names."""
    values, row_count = column.values, len(column.cells)
    if not all(map(is_number, values)):
        return all(map(names.is_split_name, values))
    is_counter = any(column.cells == [str(n + first) for n in range(row_count)] for first in (0, 1))
    return is_counter or not all(float(value).is_integer() for value in values)


def _is_categorical(column: Column) -> bool:
    """Whether `column` is neither constant nor unique per row."""
    return 1 < len(set(column.cells)) < len(column.cells)


def _decode_one_hot(table: Table, flags: Sequence[Column]) -> list[str]:
    labels = []
    for index, row in enumerate(table.rows):
        marked = [x.heading for x in flags if normalize_name(x.cells[index]) in _TRUE_VALUES]
        if len(marked) > 1:
            raise AmbiguousLabelsError(
                f"{table.file}, line {row.line_number}: {format_names(marked)} are marked "
                "together, and an image takes one label. Mark one, or name a column `label`."
            )
        labels.append("".join(marked))
    return labels


def _check_single_column(table: Table, column: Column, classes: Collection[str]) -> None:
    """Rejects `cat 0`, `cat 1` and `dog 0` as two columns, but accepts `grade 0` and `grade 1`."""
    if not set(map(normalize_name, classes)).isdisjoint(map(normalize_name, column.values)):
        return
    groups = defaultdict(list)  # Labels, by their stem and by their last word.
    stems = set()
    for label in sorted(column.values):
        stem = words = label.split()
        while len(stem) > 1 and (is_number(stem[-1]) or names.is_split_name(stem[-1])):
            stem = stem[:-1]
        if stem == words:
            return
        stems.add(tuple(stem))
        groups["stem", *stem].append(label)
        groups["suffix", words[-1]].append(label)
    if len(stems) > 1 and (similar := next((x for x in groups.values() if len(x) > 1), None)):
        raise AmbiguousLabelsError(
            f"{table.file}: {format_names(similar[:2])} look like one label and another column. "
            "Add a header, such as `path label fold`, or put quotation marks around the labels."
        )

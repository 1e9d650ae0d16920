"""The `Prediction` type, and the writer of CSV files that spreadsheets open safely."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any, NamedTuple, Self

STATUSES = ACCEPT, REVIEW, UNKNOWN = "accept", "review", "unknown"
COLUMNS = ("path", "label", "confidence", "status", "runner_up", "unknown")

Cell = str | float | None


class _PositionalFields(NamedTuple):
    path: str
    label: str | None
    confidence: float | None


@dataclass(frozen=True, init=False, eq=False)
class Prediction(_PositionalFields):  # type: ignore[misc]
    """One image's result: a tuple of the first three fields, with the rest as attributes.

    An unreadable image has only a `path`. `status` and `unknown` are None from a method without a
    calibrator.
    """

    path: str
    label: str | None
    confidence: float | None
    status: str | None = None
    runner_up: str | None = None
    unknown: float | None = None

    # pandas reads the fields of a dataclass unless it is list-like, which this attribute denies.
    ndim = 0

    def __new__(
        cls,
        path: str,
        label: str | None = None,
        confidence: float | None = None,
        status: str | None = None,
        runner_up: str | None = None,
        unknown: float | None = None,
    ) -> Self:
        prediction = super().__new__(cls, path, label, confidence)
        vars(prediction).update(status=status, runner_up=runner_up, unknown=unknown)
        return prediction

    @classmethod
    def _make(cls, values: Iterable[Any]) -> Self:  # type: ignore[override]
        return values._replace() if isinstance(values, cls) else cls(*values)

    def _asdict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in COLUMNS}

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | changes)

    def __eq__(self, other: object) -> bool:
        """Compares all six fields; a plain tuple is compared with the first three."""
        if isinstance(other, Prediction):
            return self._asdict() == other._asdict()
        return super().__eq__(other)

    __ne__ = object.__ne__  # The inverse of `__eq__`; tuple's own compares only the items.
    __hash__ = tuple.__hash__  # Equal objects need equal hashes, and a plain tuple may be equal.


def format_status_counts(counts: Mapping[str, int]) -> str:
    return f"{counts[ACCEPT]:,} accepted, {counts[REVIEW]:,} to review, {counts[UNKNOWN]:,} unknown"


def write_csv(predictions: Iterable[Prediction], file: IO[str]) -> None:
    write_table(COLUMNS, (prediction._asdict().values() for prediction in predictions), file)


def write_table(columns: Sequence[str], rows: Iterable[Iterable[Cell]], file: IO[str]) -> None:
    """Writes a CSV with a header. A float has four decimals, and None is an empty cell."""
    writer = csv.writer(file, lineterminator="\n")
    quoting_writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for values in chain([columns], rows):
        row = [f"{x:.4f}" if isinstance(x, float) else escape_formula(x or "") for x in values]
        # Spreadsheets may split a cell at these too, and csv would leave them unquoted.
        (quoting_writer if set("\r;\t") & set("".join(row)) else writer).writerow(row)


def escape_formula(cell: str) -> str:
    """Prefixes an apostrophe to a cell that a spreadsheet would evaluate as a formula."""
    is_formula = cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n"))
    return f"'{cell}" if is_formula else cell

"""The reproduction's scores as Markdown tables."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from benchmarks.reproduce.plan import Trial
from benchmarks.reproduce.trial import Scores
from benchmarks.table import format_cell, format_table

type Cells = dict[tuple[str, str], list[Scores | None]]  # Each seed's scores, by row and column.

METRICS = ("accuracy", "teacher_accuracy", "ten_crop_accuracy", "accuracy_at_best_validation")


def compute_mean(runs: Sequence[Scores | None], metric: str) -> float | None:
    """Returns None unless every run has `metric`, since a partial mean would mislead."""
    values = [run[metric] for run in runs if run and metric in run]
    return statistics.mean(values) if len(values) == len(runs) else None


def format_summary(results: Iterable[tuple[Trial, Scores | None]]) -> str:
    tables: dict[str, Cells] = defaultdict(dict)
    for trial, scores in results:
        tables[trial.table].setdefault((trial.row, trial.column), []).append(scores)
    return "\n".join(
        f"## {name}: {metric}\n\n{_format_table(cells, metric)}"
        for name, cells in tables.items()
        for metric in METRICS
        if any(compute_mean(runs, metric) is not None for runs in cells.values())
    )


def _format_table(cells: Cells, metric: str) -> str:
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    lines = []
    for row in rows:
        groups = [cells.get((row, column), [None]) for column in columns]
        groups.append([run for runs in groups for run in runs])
        lines.append([row, *(format_cell(compute_mean(runs, metric), "{:.1f}") for runs in groups)])
    return format_table(["", *columns, "Mean"], lines)

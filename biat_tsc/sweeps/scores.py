"""Aggregates a sweep's scores beside the paper's, and formats them as a table or a figure."""

import csv
import functools
import io
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from etils import epath

from biat_tsc import methods
from biat_tsc.config.fields import flatten_config
from biat_tsc.models import get_short_name
from biat_tsc.reporting import charts
from biat_tsc.runs.directory import RESULTS_FILE, RunDirectory
from biat_tsc.runs.predictions import escape_formula
from biat_tsc.sweeps.grid import Column, Row, Run, Scenario, Table

LATEX_ESCAPES = {"±": r"$\pm$", "→": r"$\to$", "–": "--", "…": r"\dots{}"}
LATEX_ESCAPES |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX_ESCAPES |= {x: f"\\{x}" for x in "&%$#_{}"} | {x: f"${x}$" for x in "<>|"}


class Score(NamedTuple):
    mean: float
    deviation: float | None = None
    seed_count: int = 0  # 0 for a published score.


class ScoreLine(NamedTuple):
    """A row of the printed table."""

    name: str
    origin: str  # "ours" or "paper".
    scores: list[Score | None]
    setting: str


class RunScore(NamedTuple):
    accuracy: float
    overrides: list[str]
    setting: str
    as_teacher: bool


@dataclass(frozen=True)
class Scores:
    table: Table
    columns: list[Column]
    lines: list[ScoreLine]
    notes: list[str]


def collect_scores(
    full_table: Table, workdir: RunDirectory, rows: Sequence[str] = (), tasks: Sequence[str] = ()
) -> Scores:
    """Reads a sweep's results.

    Args:
        full_table: A named table.
        workdir: The sweep's directory.
        rows: By default the table's own, and any other method that has been run on its tasks.
        tasks: By default all.
    """
    stored = _find_stored_methods(full_table.select_cells(tasks=tasks), workdir)
    is_ablation = any(row.fields for row in full_table.rows)  # An ablation has a single method.
    default_rows = [row.name for row in full_table.rows] + ([] if is_ablation else stored)
    table = full_table.select_cells(rows or default_rows, tasks, stored)
    columns = [*table.columns, *table.list_mean_columns()]
    lines, run_scores = [], {}
    for row in table.rows:
        scores, run_scores[row.name] = _aggregate_row(table, row, columns, workdir)
        setting = _describe_setting({row.name: run_scores[row.name]})
        lines.append(ScoreLine(row.name, "ours", scores, setting))
    for name, by_column in _parse_published_scores(full_table).items():
        if name in run_scores or not rows:
            setting = f"{table.published_setting}. {table.footnotes.get(name, '')}".strip()
            lines.append(ScoreLine(name, "paper", [*map(by_column.get, columns)], setting))
    order = list(dict.fromkeys(line.name for line in lines))
    lines.sort(key=lambda line: order.index(line.name))
    return Scores(table, columns, lines, _build_notes(table, lines, run_scores))


def _parse_published_scores(table: Table) -> dict[str, dict[Column, Score]]:
    columns, by_row = [*table.columns, *table.list_mean_columns()], {}
    for name, *cells in map(str.split, table.published.strip().splitlines()):
        scores = [Score(*map(float, cell.split("±"))) for cell in cells]  # type: ignore[arg-type]
        by_row[name] = dict(zip(columns, scores, strict=True))
    return by_row


def _find_stored_methods(table: Table, workdir: RunDirectory) -> list[str]:
    """Lists the methods with runs on the table's tasks, and their teachers, registered first."""
    registered, stored = methods.list_methods(), set()
    for scenario in (scenario for column in table.columns for scenario in column.scenarios):
        cell = workdir.path / table.get_relative_path(scenario)
        names = RunDirectory(cell).list_names()
        stored |= {name for name in names if name in registered or _is_method_row(cell / name)}
    stored |= {name.removeprefix(methods.TSC_PREFIX) for name in stored}
    return [name for name in registered if name in stored] + sorted(stored - set(registered))


def _is_method_row(row: epath.Path) -> bool:
    """Returns False for an ablation's row or an unrelated file."""
    runs = (RunDirectory(row / name) for name in RunDirectory(row).list_names())
    run = next((run for run in runs if run.has_file(RESULTS_FILE)), None)
    return run is not None and run.load_metadata().config.method == row.name


def _aggregate_row(
    table: Table, row: Row, columns: Iterable[Column], workdir: RunDirectory
) -> tuple[list[Score | None], list[RunScore]]:
    """A seed counts in a column only if it has finished in all the column's scenarios."""
    run_scores: list[RunScore] = []

    @functools.cache
    def read_accuracies(scenario: Scenario) -> dict[int, float]:
        cell = RunDirectory(workdir.path / table.get_relative_path(scenario))
        names = cell.list_names(row.name) + cell.list_names(methods.TSC_PREFIX + row.name)
        by_seed = {}
        for seed in sorted({int(name[4:]) for name in names if re.fullmatch(r"seed\d+", name)}):
            run = Run(table, row, scenario, seed)
            if score := _read_score(run, run, workdir) or _read_score(run, run.tsc_run, workdir):
                by_seed[seed] = score.accuracy
                run_scores.append(score)
        return by_seed

    def compute_score(column: Column) -> Score | None:
        by_scenario = [read_accuracies(scenario) for scenario in column.scenarios]
        common_seeds = set(by_scenario[0]).intersection(*by_scenario)
        values = [statistics.fmean(x[seed] for x in by_scenario) for seed in common_seeds]
        deviation = statistics.stdev(values) if len(values) > 1 else None
        return Score(statistics.fmean(values), deviation, len(values)) if values else None

    return [compute_score(column) for column in columns], run_scores


def _read_score(run: Run, stored_run: Run, workdir: RunDirectory) -> RunScore | None:
    """Reads the score of `run` from `stored_run`: itself, or the TSC run that it teaches."""
    directory, as_teacher = stored_run.get_directory(workdir), stored_run is not run
    if not directory.has_file(RESULTS_FILE):
        return None
    results = directory.read_json(RESULTS_FILE)
    config = flatten_config(directory.load_metadata().config)
    if as_teacher and not run.is_tsc_teacher(config["model.freeze"]):
        return None
    accuracy = results["teacher_accuracy" if as_teacher else "accuracy"]
    if accuracy is None or (as_teacher and results["selection"] != "last"):
        return None
    changed = {d["field"]: (d["preset"], d["run"]) for d in results["departures"]}
    changed |= {field: (value, config[field]) for field, value in run.table.fields.items()}
    overrides = [
        f"{field}={get_short_name(used) if field == 'model.backbone' else used}"
        for field, (expected, used) in changed.items()
        if used != expected and run.accepts_field(field) and field not in run.row.fields
    ]
    state = {"none": "fully trained", "all": "frozen"}.get(config["model.freeze"], "partly frozen")
    step = {"last": "the last step", "validation": "the best validation step"}[results["selection"]]
    weights = config["model.weights"] and f" (weights: {PurePath(config['model.weights']).name})"
    backbone = get_short_name(config["model.backbone"])
    setting = f"backbone {backbone}{weights}, {state}, scored at {step}"
    return RunScore(accuracy, overrides, setting, as_teacher)


def _describe_setting(run_scores: dict[str, list[RunScore]]) -> str:
    """Describes the runs. An override that applies to only some of them names their rows."""
    runs = [run_score for row in run_scores.values() for run_score in row]
    if not runs:
        return "no finished runs."
    overrides = []
    for override, count in Counter(d for run in runs for d in run.overrides).items():
        rows = [n for n, row in run_scores.items() if any(override in r.overrides for r in row)]
        whole_rows = count == sum(len(run_scores[name]) for name in rows)
        where = f" ({'' if whole_rows else 'some runs of '}{', '.join(rows)})"
        overrides.append(override + (where if count < len(runs) else ""))
    settings = "; or ".join(dict.fromkeys(run.setting for run in runs))
    return f"{settings}. Overrides of the preset: {'; '.join(overrides) or 'none'}."


def _build_notes(
    table: Table, lines: list[ScoreLine], run_scores: dict[str, list[RunScore]]
) -> list[str]:
    ours = [score for line in lines if line.origin == "ours" for score in line.scores]
    seed_count = max((score.seed_count for score in ours if score), default=0)
    statistic = f"mean ± sample deviation over {seed_count} seeds" if seed_count > 1 else "one seed"
    setting = _describe_setting(run_scores)
    notes = [f"Ours: accuracy in percent{f', {statistic}' if seed_count else ''}; {setting}"]
    if any(score and score.seed_count < seed_count for score in ours):
        notes.append("(n=…): only that many seeds have finished.")
    if None in ours:
        notes.append(f"{ours.count(None)} of our {len(ours)} cells have no result, and show –.")
    if teachers := [name for name, row in run_scores.items() if any(run.as_teacher for run in row)]:
        names = ", ".join(teachers)
        notes.append(f"{names}: scored as the teacher in TSC's run, which trains identically.")
    if papers := [line.name for line in lines if line.origin == "paper"]:
        notes.append(f"Paper: as printed there, not measured here; {table.published_setting}.")
        notes += [table.footnotes[name] for name in papers if name in table.footnotes]
    return notes


def format_markdown(scores: Scores) -> str:
    header, *body = _format_cells(scores, emphasis="*{}*")
    separator = ["---"] * (len(header) - len(scores.columns)) + ["---:"] * len(scores.columns)
    rows = [f"| {' | '.join(cells)} |" for cells in (header, separator, *body)]
    notes = ["- " + re.sub(r"([\\`*<\[])", r"\\\1", note) for note in scores.notes]
    return "\n".join([f"**{scores.table.title}**", "", *rows, "", *notes, ""])


def format_latex(scores: Scores) -> str:
    """Returns a table that needs the booktabs package."""
    escapes = str.maketrans(LATEX_ESCAPES)
    header, *body = _format_cells(scores, emphasis=r"\textit{{{}}}", escapes=escapes)
    alignment = ("r" * len(scores.columns)).rjust(len(header), "l")
    caption = " ".join([f"{scores.table.title}.", *scores.notes]).translate(escapes)
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
    lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", " & ".join(header) + r" \\"]
    lines += [r"\midrule", *(" & ".join(cells) + r" \\" for cells in body), r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table}", ""])


def format_csv(scores: Scores) -> str:
    """Returns a record for each cell. The mean of a missing cell is empty."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["method", "from", "task", "shots", "mean", "deviation", "seeds", "setting"])
    for line in scores.lines:
        for column, score in zip(scores.columns, line.scores, strict=True):
            values = [x if x is None else round(x, 2) for x in (score or (None, None))[:2]]
            seed_count = "" if line.origin == "paper" else score.seed_count if score else 0
            cell = [escape_formula(line.name), line.origin, column.task, column.shots]
            writer.writerow([*cell, *values, seed_count, escape_formula(line.setting)])
    return text.getvalue()


FORMATS = {"markdown": format_markdown, "csv": format_csv, "latex": format_latex}


def plot_scores(scores: Scores) -> str | None:
    """Returns an SVG with a curve per task over `table.x_field`, or None if there is none."""
    table = scores.table
    xs = {x.name: x.fields[table.x_field] for x in table.rows if table.x_field in x.fields}
    lines = sorted((line for line in scores.lines if line.name in xs), key=lambda x: xs[x.name])
    series: dict[str, list[tuple[float, float, float]]] = {}
    for line in lines:
        for column, score in zip(scores.columns, line.scores, strict=True):
            if score:
                point = xs[line.name], score.mean, score.deviation or 0
                series.setdefault(_format_heading(column), []).append(point)
    return charts.draw_curves(series, table.x_label, "accuracy (%)") if series else None


def _format_heading(column: Column) -> str:
    return column.task.replace("-", "→") + (f" {column.shots}-shot" if column.shots else "")


def _format_cells(
    scores: Scores, emphasis: str, escapes: dict[int, str] | None = None
) -> list[list[str]]:
    """Returns the header and the rows. Published rows are marked with the `emphasis` format."""
    seed_count = max((s.seed_count for line in scores.lines for s in line.scores if s), default=0)
    has_paper = any(line.origin == "paper" for line in scores.lines)

    def format_score(score: Score | None) -> str:
        if score is None:
            return "–"
        spread = "" if score.deviation is None else f" ± {score.deviation:.1f}"
        count = f" (n={score.seed_count})" if 0 < score.seed_count < seed_count else ""
        return f"{score.mean:.1f}{spread}{count}"

    def format_row(name: str, origin: str, cells: list[str]) -> list[str]:
        style = emphasis if origin == "paper" else "{}"
        cells = [name, origin, *cells] if has_paper else [name, *cells]
        return [style.format(cell.translate(escapes or {})) for cell in cells]

    header = format_row("Method", "From", [_format_heading(column) for column in scores.columns])
    body = [format_row(x.name, x.origin, [*map(format_score, x.scores)]) for x in scores.lines]
    return [header, *body]

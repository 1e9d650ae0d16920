"""A table as a grid of runs: methods in rows, tasks in columns, and several seeds per cell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from biat_tsc import methods
from biat_tsc.api import load_config
from biat_tsc.config.fields import flatten_config
from biat_tsc.models import RANDOM_WEIGHTS
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.utils.errors import check_choice
from biat_tsc.utils.plugins import check_registered

type Fields = Mapping[str, Any]


class Scenario(NamedTuple):
    preset: str
    source: str
    target: str
    shots: int


@dataclass(frozen=True)
class Column:
    """A task. Its score is the mean over its scenarios, of which most columns have one."""

    task: str  # As on the command line: A-W.
    scenarios: tuple[Scenario, ...]

    @property
    def shots(self) -> int:
        return self.scenarios[0].shots

    @property
    def name(self) -> str:
        return f"{self.task}:{self.shots}" if self.shots else self.task


@dataclass(frozen=True)
class Row:
    name: str
    method: str
    fields: Fields = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Table:
    title: str
    rows: tuple[Row, ...]
    columns: tuple[Column, ...]
    fields: Fields = field(default_factory=dict)  # Overrides for all its runs.
    has_mean: bool = False
    published: str = ""  # One line per row: its name, then the paper's scores and their means.
    published_setting: str = ""
    footnotes: Mapping[str, str] = field(default_factory=dict)  # On published rows, by name.
    x_field: str = ""  # If the table is a figure: the field that the rows vary.
    x_label: str = ""  # The label of that axis.

    def select_cells(
        self,
        rows: Sequence[str] = (),
        tasks: Sequence[str] = (),
        stored_methods: Sequence[str] = (),
    ) -> "Table":
        """Returns the table with other rows or fewer columns.

        Args:
            rows: Row names, any method names, or "all". If empty, the table's own.
            tasks: Task or column names. If empty, all.
            stored_methods: Methods that have stored runs. They need not be registered now.

        Raises:
            UserError: If a row or a task is unknown.
        """
        rows_by_name = {x: Row(x, x) for x in [*methods.list_methods(), *stored_methods]}
        rows_by_name |= {row.name: row for row in self.rows}
        for name in rows:
            check_registered("method", name, [*rows_by_name, "all"])
        for name in tasks:
            check_choice("task", name, {n for c in self.columns for n in (c.task, c.name)})
        shots, names = self.columns[0].shots, []
        for name in rows:
            names += list_methods(shots, methods.list_sections()) if name == "all" else [name]
        selected_rows = tuple(rows_by_name[name] for name in dict.fromkeys(names))
        columns = tuple(c for c in self.columns if not tasks or {c.task, c.name} & set(tasks))
        return replace(self, rows=selected_rows or self.rows, columns=columns)

    def get_relative_path(self, scenario: Scenario) -> str:
        """Returns a path without the table's name, so that tables share identical runs."""
        preset, source, target, shots = scenario
        return f"{'-'.join([preset, *self.fields.values()])}/{source}-{target}-{shots}shot"

    def list_mean_columns(self) -> list[Column]:
        """Returns a column of means for each shot count that has several tasks."""
        groups: dict[int, list[Scenario]] = {}
        for column in self.columns if self.has_mean else ():
            groups.setdefault(column.shots, []).extend(column.scenarios)
        return [Column("Mean", tuple(group)) for group in groups.values() if len(group) > 1]


def list_methods(shots: int, candidates: Sequence[str] = methods.BUILT_IN) -> list[str]:
    """Lists the baseline, the other methods, and TSC with the two papers' teachers."""
    others = [name for name in candidates if name not in ("supervised", "tsc", "zero_shot")]
    names = ["supervised", *others, "tsc_dann", "tsc_cdan", "tsc_biat"]
    return [name for name in names if shots or not methods.get_traits(name).needs_shots]


@dataclass(frozen=True)
class Run:
    """One seed of one cell."""

    table: Table
    row: Row
    scenario: Scenario
    seed: int

    @property
    def name(self) -> str:
        return f"{self.table.get_relative_path(self.scenario)}/{self.row.name}/seed{self.seed}"

    @property
    def cell_fields(self) -> dict[str, Any]:
        """The config fields that its cell and seed determine."""
        _, source, target, shots = self.scenario
        data = {"data.source": source, "data.target": target, "data.shots": shots}
        return {"method": self.row.method, "seed": self.seed, **data}

    def get_directory(self, sweep_directory: RunDirectory) -> RunDirectory:
        return RunDirectory(sweep_directory.path / self.name)

    def accepts_field(self, field: str) -> bool:
        """Returns False for a field in another method's section."""
        section = field.partition(".")[0]
        other_sections = set(methods.list_sections()) - set(methods.get_sections(self.row.method))
        return section not in other_sections

    def build_config(self, overrides: Fields) -> ConfigDict:
        fields = {"report": False, "model.bundle_frozen": False, **self.table.fields}
        fields |= {name: value for name, value in overrides.items() if self.accepts_field(name)}
        return load_config(self.scenario.preset, {**fields, **self.row.fields, **self.cell_fields})

    @property
    def tsc_run(self) -> "Run":
        """The TSC run whose teacher is this run's method."""
        method = methods.TSC_PREFIX + self.row.method
        return replace(self, row=Row(method, method))

    def is_tsc_teacher(self, freeze: str) -> bool:
        """Returns whether the teacher in `tsc_run` trains as this run does, under `freeze`."""
        if self.row.fields or self.row.method.startswith(methods.TSC_PREFIX):
            return False
        if self.tsc_run.row.method not in methods.list_methods():
            return True  # No preset has settings for it, so the two cannot differ.
        # Only the configs are compared, so no weights file is needed.
        fields = {"model.weights": RANDOM_WEIGHTS, "model.freeze": freeze}
        standalone = flatten_config(self.build_config(fields))
        as_teacher = flatten_config(self.tsc_run.build_config(fields))
        differing = {n for n in standalone | as_teacher if standalone.get(n) != as_teacher.get(n)}
        return all(n == "method" or not self.accepts_field(n) for n in differing)

"""The pairs of domains in some datasets, and the table of their scores."""

import itertools
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.table import format_table
from biat_tsc import api
from biat_tsc.data.dataset import Splits
from biat_tsc.data.readers.directories import find_images
from biat_tsc.data.splits import load_splits

type Row = dict[str, Any]


class Task(NamedTuple):
    source: Path
    target: Path

    @property
    def name(self) -> Row:
        return {"task": f"{self.source.parent.name}, {self.source.name} → {self.target.name}"}

    def load_splits(self) -> Splits:
        return load_splits(api.build_adapt_config(self.source, self.target).data, 0)

    @property
    def ood_directory(self) -> Path:
        return self.target.with_name(f"extra_{self.target.name}")

    def write_open_set_list(self, directory: Path) -> Path:
        """Writes a list of the target's images and its OOD images, and returns its path."""
        files = itertools.chain(find_images(self.target), find_images(self.ood_directory))
        (directory / "mixed.txt").write_text("".join(f"{file.absolute()}\n" for file in files))
        return directory / "mixed.txt"


def list_tasks(datasets: Iterable[Path], domain_names: Collection[str] | None = None) -> list[Task]:
    def list_domains(dataset: Path) -> list[Path]:
        directories = (x for x in sorted(dataset.glob("*/")) if not x.name.startswith("extra_"))
        return [x for x in directories if x.name in (domain_names or [x.name])]

    return [
        Task(*pair)
        for dataset in datasets
        for pair in itertools.permutations(list_domains(dataset), 2)
    ]


def format_scores(rows: list[Row]) -> str:
    def compute_mean(values: list[Any]) -> Any:
        return np.mean(values) if all(isinstance(x, float | np.floating) for x in values) else ""

    means = ["mean", *(compute_mean([row[column] for row in rows]) for column in list(rows[0])[1:])]
    lines = [*(list(row.values()) for row in rows), means]
    cells = [
        [x if isinstance(x, str) else "" if x is None else f"{x:.1f}" for x in line]
        for line in lines
    ]
    return format_table(list(rows[0]), cells)

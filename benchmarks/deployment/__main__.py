"""python -m benchmarks.deployment DATASET... prints the tables of docs/benchmarks.md#deployment."""

import argparse
import json
import logging
import sys
import tempfile
from pathlib import Path

from benchmarks.accuracy.tasks import Row, format_scores, list_tasks
from benchmarks.deployment.measurements import Measurements
from benchmarks.table import format_table

PARTS = {
    "new-images": Measurements.measure_new_images,
    "zero-shot": Measurements.measure_zero_shot,
    "source-free": Measurements.measure_source_free,
    "drift": Measurements.measure_drift,
    "export": Measurements.measure_export,
}


def format_drift(batches: list[Row]) -> str:
    """Counts every clean batch, and the harmful ones of each other kind."""
    rows = []
    for kind in dict.fromkeys(x["kind"] for x in batches):
        counted = [x for x in batches if x["kind"] == kind and (x["is_harmful"] or kind == "clean")]
        columns = "is_flagged", "accepted", "wrongly accepted"
        rows.append(
            [kind, f"{len(counted):,}", *(f"{sum(x[k] for x in counted):,}" for k in columns)]
        )
    return format_table(["kind", "batches", "flagged", "accepted images", "of those, wrong"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", type=Path, metavar="DATASET")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--domains", nargs="+", help="only these")
    parser.add_argument("--keep", type=Path, help="keep the runs here, and reuse them")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        for part in args.parts:
            tasks, rows = list_tasks(args.datasets, args.domains), []
            if part == "zero-shot":  # The source plays no part.
                tasks = [*{task.target: task for task in tasks}.values()]
            for task in tasks:
                directory = Path(
                    args.keep or temporary, "-".join([*task.source.parts[-2:], task.target.name])
                )
                directory.mkdir(parents=True, exist_ok=True)
                for row in PARTS[part](Measurements(task, directory)):
                    rows.append(task.name | row)
                    print(json.dumps({"part": part} | rows[-1]), file=sys.stderr, flush=True)
            print(f"{part}\n\n{format_drift(rows) if part == 'drift' else format_scores(rows)}\n")


if __name__ == "__main__":
    main()

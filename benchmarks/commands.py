"""Times each command and the Python API on Office-31, with warm caches.

It uses your cache. Filling an empty one takes some minutes, which the table omits.
"""

import argparse
import csv
import io
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.process import ProcessResult, run_main, run_module
from benchmarks.table import format_table
from biat_tsc.utils.errors import UserError

ANNOTATION_COUNT = 30
NEW_PATH = "NEW"  # In a command line, it is replaced by an unused path.


class CommandTimer:
    def __init__(self, root: Path, repeats: int):
        self.root, self.repeats, self.run_count = root, repeats, 0
        self.rows: list[list[str]] = []

    def time_command(
        self, title: str, *argv: object, module: str = "biat_tsc.main"
    ) -> ProcessResult:
        """Records the fastest of `repeats` runs. The first one fills the caches."""
        results = [self.run_command(*argv, module=module) for _ in range(self.repeats)]
        best = min(results, key=lambda result: result.seconds)
        self.rows.append([title, f"{best.seconds:.1f} s", f"{best.peak_bytes / 1e9:.1f} GB"])
        return best

    def run_command(self, *argv: object, module: str = "biat_tsc.main") -> ProcessResult:
        self.run_count += 1
        arguments = [
            str(self.latest_path if argument is NEW_PATH else argument) for argument in argv
        ]
        if (process := run_module(module, arguments, {})).status:
            raise UserError(f"{module} {' '.join(arguments)} failed:\n{process.stderr}")
        return process

    @property
    def latest_path(self) -> Path:
        """The path that `NEW_PATH` last stood for."""
        return self.root / str(self.run_count)


def annotate_queries(queries: str) -> Iterator[str]:
    """Yields a CSV line for each query, labeled by the image's directory."""
    for query in csv.DictReader(io.StringIO(queries)):
        yield f"{query['path']},{Path(query['path']).parent.name}\n"


def time_commands(timer: CommandTimer, source: Path, target: Path) -> None:
    timer.time_command("`--help`", "--help")
    timer.time_command("`cache`", "cache")
    for pair in ((target, source), (source, target)):
        title = f"`adapt {pair[0].name} {pair[1].name}`, into a new directory"
        timer.time_command(title, "adapt", *pair, "--workdir", NEW_PATH)
    run, adapt = f"--workdir={timer.latest_path}", ("adapt", source, target)
    timer.time_command("The same, into the finished run", *adapt, run)
    queries = timer.time_command("`suggest`", "suggest", f"--count={ANNOTATION_COUNT}", run).stdout
    (annotations := timer.root / "answers.csv").write_text("".join(annotate_queries(queries)))
    title = f"`adapt` with {ANNOTATION_COUNT} annotations, into a new directory"
    timer.time_command(title, *adapt, f"--labeled={annotations}", "--workdir", NEW_PATH)
    timer.time_command(f"`predict` on {target.name}", "predict", target, run)
    for command in ("eval", "export", "report"):
        timer.time_command(f"`{command}`", command, run)
    timer.time_command("`sort`", "sort", run, "--output", NEW_PATH)
    timer.time_command("`make demo`", NEW_PATH, module="biat_tsc.demo")
    calls = json.loads(timer.run_command(source, target, run, module="benchmarks.calls").stdout)
    timer.rows += [[title, f"{1000 * seconds:,.1f} ms", ""] for title, seconds in calls.items()]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a directory of domains")
    parser.add_argument("--domains", nargs=2, default=["amazon", "webcam"], metavar="NAME")
    parser.add_argument("--repeats", type=int, default=2, help="runs of each command")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as root:
        timer = CommandTimer(Path(root), options.repeats)
        time_commands(timer, *(options.data.absolute() / name for name in options.domains))
    print(format_table(["", "time", "peak memory"], timer.rows))
    return 0


if __name__ == "__main__":
    run_main(main)

"""Times this package beside stock and tuned PyTorch, and writes speed.md and speed.json."""

import argparse
import json
import shlex
from pathlib import Path

from benchmarks.cases import CASES, SLOW_CPU_CASES
from benchmarks.comparison import measure_ceilings, prepare_images
from benchmarks.harness import Harness
from benchmarks.process import run_main
from benchmarks.table import format_report
from biat_tsc.utils.errors import UserError


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add(
        "--cases",
        nargs="+",
        choices=CASES,
        metavar="CASE",
        help=f"any of {', '.join(CASES)}. Default: all, except full-size runs on a CPU",
    )
    add("--output", type=Path, default=Path("runs/speed"), help="default: %(default)s")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto")
    add("--data", type=Path, help="Office-31, for amazon to webcam. Default: synthetic")
    add("--dinov2", type=Path, help="a copy of facebook/dinov2-small. Default: random weights")
    add("--seconds", type=float, default=3, help="timing duration per case. Default: %(default)s")
    add(
        "--thorough",
        action="store_true",
        help="try every tuned setup in the slow cases too. Always so on a GPU",
    )
    add("--tiny", action="store_true", help="only check that the cases work")
    add("--resume", action="store_true", help="keep the measurements that --output already holds")
    return parser.parse_args(argv)


def main(argv: list[str]) -> int:
    options = parse_arguments(argv)
    if options.tiny:
        options.seconds = min(options.seconds, 0.05)
    harness = Harness(options)
    (options.output / "speed.md").unlink(missing_ok=True)  # It marks a complete, successful run.
    names = options.cases or [
        n for n in CASES if harness.device == "cuda" or n not in SLOW_CPU_CASES
    ]
    counts = [
        len(list(Path(directory).glob("*/*"))) for directory in prepare_images(harness).values()
    ]
    results = {
        "command": shlex.join(["python", "-m", "benchmarks.speed", *argv]),
        "tiny": options.tiny,
        "machine": harness.machine,
        "images": "{:,} source and {:,} target, {}".format(
            *counts, "of Office-31" if options.data else "synthetic"
        ),
        "ceilings": measure_ceilings(harness),
        "cases": {},
    }
    for name in names:
        results["cases"][name] = CASES[name](harness)
        (options.output / "speed.json").write_text(json.dumps(results, indent=2) + "\n")
    print(format_report(results))
    cases = results["cases"].values()
    if any("error" in result for case in cases for result in case["contenders"].values()):
        raise UserError(f"A measurement failed: see {options.output / 'speed.json'}.")
    (options.output / "speed.md").write_text(format_report(results))
    return 0


if __name__ == "__main__":
    run_main(main)

"""python -m benchmarks.deployment.timing SOURCE DOMAIN... times each mode at two sizes.

The large target is all images of each labeled DOMAIN, and the small one every tenth of those.
Run it twice, so that the features are cached.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from benchmarks.process import run_module
from benchmarks.table import format_table
from biat_tsc.data.readers.directories import find_images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument("domains", nargs="+", type=Path, metavar="DOMAIN")
    args = parser.parse_args()
    files = [file.absolute() for domain in args.domains for file in find_images(domain)]
    classes = ",".join(sorted({file.parent.name for file in files}))

    def time_command(*arguments: object) -> str:
        result = run_module("biat_tsc.main", [*map(str, arguments)], {})
        assert result.status == 0, result.stderr
        return f"{result.seconds:.0f} s, {result.peak_bytes / 1e9:.1f} GB"

    columns: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as temporary:
        target, earlier, output = (Path(temporary, x) for x in ("target.txt", "earlier", "output"))
        time_command(
            "adapt", args.source.absolute(), args.domains[0].absolute(), f"--workdir={earlier}"
        )
        model = f"--workdir={earlier}", "--model=fast"
        commands = {
            "zero-shot": ("adapt", f"--classes={classes}", target, f"--workdir={output}"),
            "source-free": ("adapt", earlier, target, f"--workdir={output}"),
            "predict": ("predict", target, *model),
            "sort": ("sort", target, *model, f"--output={output}"),
        }
        for sample in (files[::10], files):
            target.write_text("".join(f"{file}\n" for file in sample))
            columns[f"{len(sample):,} images"] = times = []
            for command in commands.values():
                times.append(time_command(*command))
                shutil.rmtree(output, ignore_errors=True)
    print(format_table(["", *columns], [*map(list, zip(commands, *columns.values(), strict=True))]))


if __name__ == "__main__":
    main()

"""Measures the labeling page's latency in Chromium, on a copy of a finished run."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks.table import format_table
from biat_tsc.labeling.active_learner import DEFAULT_AUDIT_SIZE, ROUND_SIZE

# From the key press until the next image is decoded, when aria-busy changes.
TIME_KEY_PRESS = """() => new Promise((done) => {
    const start = performance.now();
    document.dispatchEvent(new KeyboardEvent("keydown", { key: "1" }));
    new MutationObserver(() => done(performance.now() - start))
        .observe(document.body, { attributeFilter: ["aria-busy"] });
})"""


def measure_latencies(url: str) -> dict[str, np.ndarray]:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(url)

        def annotate_images() -> np.ndarray:
            page.wait_for_selector("body[aria-busy=false]")
            return np.array(
                [page.evaluate(TIME_KEY_PRESS) for _ in range(DEFAULT_AUDIT_SIZE)]
            ).reshape(-1, ROUND_SIZE)

        query_times = annotate_images()
        page.check("#audit")
        audit_times = annotate_images()
    return {
        "The next image": query_times[:, :-1],
        "The next image of an audit": audit_times[:, :-1],
        "Every tenth, with the update": np.r_[query_times[:, -1], audit_times[:, -1]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    with tempfile.TemporaryDirectory() as scratch:
        run = shutil.copytree(parser.parse_args().run, Path(scratch, "run"))
        command = [sys.executable, "-m", "biat_tsc.main", "label", f"--workdir={run}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                times = measure_latencies(server.stdout.readline().strip())
            finally:
                server.kill()
    rows = ([name, f"{np.median(x):.0f}", f"{x.max():.0f}"] for name, x in times.items())
    print(format_table(["", "median, ms", "longest, ms"], rows))


if __name__ == "__main__":
    main()

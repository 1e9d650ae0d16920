"""Times the commands on a very large target whose images are already cached.

The files are tiny and their cached embeddings are synthetic, so the setup takes a minute and not
hours. Everything that is timed is the product's own code, with the real backbone.
"""

import argparse
import csv
import hashlib
import io
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.process import run_module
from benchmarks.table import format_table
from biat_tsc import api
from biat_tsc.data.splits import load_splits
from biat_tsc.features.build import build_encoder
from biat_tsc.features.encoder import ImageEncoder
from biat_tsc.features.extraction import extract_splits
from biat_tsc.features.loader import DIGEST_SIZE, LoadedImage, Loader
from biat_tsc.utils import devices

SOURCE_IMAGES, ADDED_IMAGES = 20_000, 100


def write_random_image(file: Path, rng: np.random.Generator) -> bytes:
    pixels = rng.integers(256, size=(4, 4, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(contents := io.BytesIO(), "BMP")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(contents.getvalue())
    return contents.getvalue()


def write_cached_domain(
    directory: Path, count: int, means: np.ndarray, loader: Loader, rng: np.random.Generator
) -> None:
    """Writes class directories, and caches embeddings that are the class means plus noise."""
    for label, mean in enumerate(means):
        entries = {}
        for n in range(label, count, len(means)):
            contents = write_random_image(directory / f"class{label}" / f"{n}.bmp", rng)
            key = hashlib.sha256(contents).digest()[:DIGEST_SIZE]
            row = mean + 2 * rng.standard_normal(len(mean), np.float32)
            entries[key] = LoadedImage(n, digest=key.hex()[:DIGEST_SIZE].encode(), row=row).entry
        loader.store.put(rows=entries)


def time_commands(root: Path, image_count: int, class_count: int) -> list[list[str]]:
    source, target, rng = root / "source", root / "target", np.random.default_rng(0)
    config = api.build_adapt_config(source, target)
    encoder = build_encoder(config)
    assert isinstance(encoder, ImageEncoder)
    means = rng.standard_normal((class_count + 1, *encoder.row.shape), np.float32)
    write_cached_domain(source, SOURCE_IMAGES, means[1:], Loader(encoder), rng)
    write_cached_domain(target, image_count, means[1:] + 2 * means[0], Loader(encoder), rng)

    def time_extraction(title: str) -> list[str]:
        start = time.perf_counter()
        extract_splits(load_splits(config.data, config.seed), encoder)
        return [title, f"{time.perf_counter() - start:.1f} s", ""]

    rows = [time_extraction("Listing and extraction, with every file new and its contents cached")]
    rows.append(time_extraction("The same again"))

    def time_command(title: str, *argv: object) -> str:
        process = run_module("biat_tsc.main", [*map(str, argv), f"--workdir={root / 'run'}"], {})
        if process.status:
            raise RuntimeError(process.stderr)
        rows.append([title, f"{process.seconds:.1f} s", f"{process.peak_bytes / 1e9:.1f} GB"])
        return process.stdout

    time_command("`adapt`, with the VLM's images not cached", "adapt", source, target)
    queries = csv.DictReader(io.StringIO(time_command("`suggest`", "suggest", "--count=30")))
    annotations = root / "answers.csv"
    annotations.write_text("".join(f"{x['path']},{Path(x['path']).parent.name}\n" for x in queries))
    time_command(
        "`adapt`, with those 30 annotations", "adapt", source, target, f"--labeled={annotations}"
    )
    time_command("`suggest --audit`", "suggest", "--audit")
    time_command("`sort`", "sort", f"--output={root / 'sorted'}")

    for n in range(ADDED_IMAGES):
        write_random_image(target / "class0" / f"added{n}.bmp", rng)
    rows.append(time_extraction(f"Listing and extraction, with {ADDED_IMAGES} images added"))
    start = time.perf_counter()
    added = sorted(target.glob("class0/added*"))
    list(Loader(encoder).load(added, Image.open))  # Pillow images bypass the cache.
    return [
        *rows,
        [f"Embedding those {ADDED_IMAGES} alone", f"{time.perf_counter() - start:.1f} s", ""],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000, help="in the target")
    parser.add_argument("--classes", type=int, default=31)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        os.environ["BIAT_TSC_CACHE"] = f"{root}/cache"
        devices.initialize_devices()
        rows = time_commands(Path(root), options.images, options.classes)
    print(
        format_table(
            [f"{SOURCE_IMAGES:,} + {options.images:,} images", "time", "peak memory"], rows
        )
    )


if __name__ == "__main__":
    main()

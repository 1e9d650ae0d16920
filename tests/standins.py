"""Fake benchmark datasets: synthetic images and lists, and a loopback mirror that serves them.

    lists = write_lists(path / "lists")                    # Or the published lists' directory.
    write_directories(path / "root", "office31", lists)    # For data.root and data.splits.
    write_mirror(path / "mirror", "domainnet", lists)      # For BIAT_TSC_MIRROR.

As a program it serves a mirror until it is interrupted, at the real size if given the real lists:

    python -m tests.standins DIR domainnet real clipart --lists=SSDA_MME/data/txt --size=300
"""

import argparse
import contextlib
import functools
import hashlib
import http.server
import io
import shutil
import tarfile
import threading
import zipfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from biat_tsc.data.benchmarks.catalog import BENCHMARKS

TRUNCATED_BYTE_COUNT = 500  # Bytes sent before a download drops or stalls.


def encode_image(name, label=0, size=16, format="JPEG"):
    """Returns an image with its class's colors and its own noise, which a network can learn."""
    colors = np.random.default_rng(label).integers(0, 200, (2, 2, 3))
    noise = np.random.default_rng(zlib.crc32(str(name).encode())).integers(0, 56, (8, 8, 3))
    pixels = colors.repeat(4, 0).repeat(4, 1) + noise
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).resize((size, size), 0).save(file, format)
    return file.getvalue()


def write_image(path, label=0, size=16):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image(path, label, size))
    return path


def write_classes(directory, classes=("cat", "dog"), per_class=3, size=16):
    """Writes class directories that hold 0.jpg, 1.jpg and so on."""
    for label, name in enumerate(classes):
        for index in range(per_class):
            write_image(directory / name / f"{index}.jpg", label, size)
    return directory


def write_lists(directory, per_class=6):
    """Writes every dataset's lists, in the published layout. `per_class` must be 6 or more."""
    for dataset in BENCHMARKS.values():
        list_directory = directory / dataset.list_directories[0]
        list_directory.mkdir(parents=True, exist_ok=True)
        for domain in dataset.sizes:
            lines = [
                (index, f"{_format_image_path(dataset, domain, name, index)} {label}\n")
                for label, name in enumerate(dataset.classes)
                for index in range(per_class)
            ]
            files = {_get_full_list_name(dataset, domain): range(per_class)}
            for shots in dataset.published_shots:
                files[f"labeled_target_images_{domain}_{shots}.txt"] = range(shots)
                files[f"unlabeled_target_images_{domain}_{shots}.txt"] = range(shots, per_class)
                files[f"validation_target_images_{domain}_3.txt"] = range(per_class)[-2:]
            for name, indices in files.items():
                (list_directory / name).write_text(
                    "".join(line for index, line in lines if index in indices)
                )
    return directory


def _format_image_path(dataset, domain, name, index):
    if dataset.is_flat:
        return f"{domain}/{name}_{index}.jpg"
    return f"{domain}{'/images' * (dataset.name == 'office31')}/{name}/{index:04d}.jpg"


def _get_full_list_name(dataset, domain):
    return f"{domain}_list.txt" if dataset.is_flat else f"labeled_source_images_{domain}.txt"


def _iterate_files(dataset, domain, lists, size):
    """Yields the path and contents of each file in a domain's archive."""
    list_path = Path(lists, dataset.list_directories[0], _get_full_list_name(dataset, domain))
    if dataset.is_flat:
        yield f"list/{domain}List.txt", list_path.read_bytes()
    prefix = "Real World" if (dataset.name, domain) == ("office_home", "Real") else domain
    for path, label in dict(map(str.split, list_path.read_text().splitlines())).items():
        parts = path.split("/")
        relative_path = "/".join(parts[parts.index(domain) + 1 :])
        yield f"{prefix}/{relative_path}", encode_image(path, int(label), size)
    if dataset.is_subset:
        yield f"{prefix}/zigzag/0.jpg", encode_image("a class that the lists leave out")


def write_directories(root, name, lists, domains=None, size=16):
    """Writes an extracted dataset, with an image at each path in its lists."""
    dataset = BENCHMARKS[name]
    for domain in domains or dataset.sizes:
        for path, contents in _iterate_files(dataset, domain, lists, size):
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(contents)
    return root


def write_archives(directory, name, lists, domains=None, size=16):
    """Writes a dataset's archives under their published names, and returns their paths."""
    dataset = BENCHMARKS[name]
    directory.mkdir(parents=True, exist_ok=True)
    domains_by_archive = {}
    for domain in domains or dataset.sizes:
        domains_by_archive.setdefault(directory / dataset.archive.format(domain=domain), []).append(
            domain
        )
    for archive, archive_domains in domains_by_archive.items():
        files = (
            file
            for domain in archive_domains
            for file in _iterate_files(dataset, domain, lists, size)
        )
        if archive.suffix == ".zip":
            prefix = "" if dataset.is_subset else f"{archive.stem}/"
            with zipfile.ZipFile(archive, "w") as zipped:
                for path, contents in files:
                    zipped.writestr(prefix + path, contents)
        else:
            with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
                for path, contents in files:
                    entry = tarfile.TarInfo(path)
                    entry.size = len(contents)
                    tar.addfile(entry, io.BytesIO(contents))
    return list(domains_by_archive)


def write_mirror(directory, name, lists, domains=None, size=16):
    """Adds a dataset's archives and lists to a mirror, and declares their checksums."""
    write_archives(directory / name, name, lists, domains, size)
    list_directory = BENCHMARKS[name].list_directories[0]
    (directory / "splits" / list_directory).mkdir(parents=True, exist_ok=True)
    for file in Path(lists, list_directory).glob("*.txt"):
        shutil.copyfile(file, directory / "splits" / list_directory / file.name)
    with (directory / "MD5SUMS").open("w") as checksum_file:
        for path in sorted(filter(Path.is_file, directory.glob("*/**/*"))):
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "md5").hexdigest()
            checksum_file.write(f"{digest}  {path.relative_to(directory)}\n")
    return directory


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Range"]))
        path = Path(self.translate_path(self.path))
        fault = (self.server.faults.get(path.name) or [None]).pop(0)
        if fault == "busy":
            return self.send_error(503)
        if not path.is_file():
            return self.send_error(404)
        start = int((self.headers["Range"] or "bytes=0-")[6:-1]) if self.server.ranges else 0
        if start and start >= path.stat().st_size:
            return self.send_error(416)
        self.send_response(206 if start else 200)
        if fault == "page":
            self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Length", str(path.stat().st_size - start))
        self.end_headers()
        with path.open("rb") as file, contextlib.suppress(ConnectionError):
            file.seek(start)
            if fault in ("drop", "stall"):
                self.wfile.write(file.read(TRUNCATED_BYTE_COUNT))
                self.rfile.read(fault == "stall")  # Until the client leaves.
            else:
                shutil.copyfileobj(file, self.wfile)
        return None

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_directory(directory, port=0):
    """Yields a loopback server with `url` and `requests`.

    `faults[name]` lists the faults of a file's next requests: "busy", "page", "drop", "stall".
    """
    handler = functools.partial(_Handler, directory=str(directory))
    with http.server.ThreadingHTTPServer(("127.0.0.1", port), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.faults, server.ranges = [], {}, True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def main():
    parser = argparse.ArgumentParser(description="Serves a mirror of synthetic images.")
    parser.add_argument(
        "directory", type=Path, help="Where the mirror is written, unless it is there."
    )
    parser.add_argument("dataset", choices=BENCHMARKS)
    parser.add_argument("domains", nargs="*")
    parser.add_argument(
        "--lists", type=Path, help="The directory holding multi/, office/ and so on."
    )
    parser.add_argument("--size", type=int, default=16, help="The images' side in pixels.")
    parser.add_argument("--port", type=int, default=0)
    args = parser.parse_args()
    mirror = args.directory / "mirror"
    if not (mirror / "MD5SUMS").exists() or not (mirror / args.dataset).exists():
        lists = args.lists or write_lists(args.directory / "lists")
        write_mirror(mirror, args.dataset, lists, args.domains, args.size)
    with serve_directory(mirror, args.port) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"BIAT_TSC_MIRROR={server.url}", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()

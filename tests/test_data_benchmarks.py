"""The benchmark datasets, from directories, archives and a loopback mirror of synthetic images."""

import gzip
import shutil
import subprocess
import sys
import tracemalloc
import types
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

from biat_tsc.config.defaults import default_config
from biat_tsc.data import builders
from biat_tsc.data.benchmarks import catalog, download
from biat_tsc.data.decoding import decode_image
from biat_tsc.data.splits import load_splits
from biat_tsc.main import run
from biat_tsc.utils.errors import UserError
from tests import buckets, standins

PAIRS = {
    "domainnet": ("real", "clipart"),
    "office_home": ("Real", "Art"),
    "office31": ("webcam", "amazon"),
    "imageclef": ("i", "p"),
}
ARCHIVE = catalog.OFFICE31.archive


@pytest.fixture(scope="module")
def lists(tmp_path_factory):
    return standins.write_lists(tmp_path_factory.mktemp("lists"))


@pytest.fixture(scope="module")
def mirror_template(tmp_path_factory, lists):
    directory = tmp_path_factory.mktemp("stock")
    for name, domains in PAIRS.items():
        standins.write_mirror(directory, name, lists, domains)
    return directory


@pytest.fixture(autouse=True)
def server(tmp_path, mirror_template, monkeypatch):
    """Every test has a mirror, so that none can reach a real address."""
    monkeypatch.setenv("BIAT_TSC_CACHE", str(tmp_path / "cache"))
    buckets.disable_retry_delays(monkeypatch)
    with standins.serve_directory(shutil.copytree(mirror_template, tmp_path / "mirror")) as server:
        monkeypatch.setenv(download.MIRROR_VARIABLE, server.url)
        yield server


def load_benchmark(dataset="office31", **fields):
    data = default_config().data
    source, target = PAIRS.get(dataset, ("", ""))
    data.update({"dataset": dataset, "source": source, "target": target})
    data.update({key: str(v) if isinstance(v, Path) else v for key, v in fields.items()})
    return load_splits(data, 0)


def read_samples(dataset):
    return [
        (dataset.table.read(r), label)
        for r, label in zip(dataset.indices, dataset.labels, strict=True)
    ]


def write_office31(tmp_path, lists):
    return standins.write_directories(tmp_path / "root", "office31", lists, PAIRS["office31"])


@pytest.mark.parametrize("name", PAIRS)
def test_download_and_extracted_directories_give_the_same_splits(
    name, tmp_path, lists, server, capsys
):
    shots = 0 if name == "imageclef" else 3
    downloaded = load_benchmark(name, shots=shots, splits="" if shots else lists)
    assert any(note.startswith(f"The {PAIRS[name][0]} images") for note in downloaded.notes)
    assert capsys.readouterr().out == ""

    standins.write_directories(tmp_path / "root/wrapper", name, lists, PAIRS[name])
    server.requests.clear()
    extracted = load_benchmark(name, shots=shots, root=tmp_path / "root", splits=lists)
    assert not server.requests
    assert not (tmp_path / "root/tfds").exists()

    classes = catalog.BENCHMARKS[name].classes
    assert downloaded.classes == extracted.classes == tuple(classes)
    assert (
        len(downloaded.source.table.names) == len(extracted.source.table.names) == 6 * len(classes)
    )
    assert (len(downloaded.shots), len(downloaded.test)) == (
        shots * len(classes),
        (6 - shots) * len(classes),
    )
    assert list(downloaded.target.indices) == list(downloaded.test.indices)
    assert set(downloaded.validation.indices) <= set(downloaded.test.indices)
    for split_name in ("source", "shots", "validation", "test"):
        dataset = getattr(downloaded, split_name)
        assert read_samples(dataset) == read_samples(getattr(extracted, split_name))
        assert all(classes[k] in n for n, k in zip(dataset.names, dataset.labels, strict=True))


def test_prepared_data_is_reused_and_still_marked_as_unpublished(tmp_path, lists):
    first = load_benchmark(splits=lists)
    shutil.rmtree(tmp_path / "mirror")
    (catalog.get_default_root(catalog.OFFICE31) / ARCHIVE).unlink()
    again = load_benchmark(splits=lists)
    assert again.source.table.compute_cache_keys() == first.source.table.compute_cache_keys()
    assert any("not from the published archive" in note for note in again.notes)
    with ThreadPoolExecutor(4) as executor:
        read = list(executor.map(again.source.table.read, again.source.indices))
    assert read == [image for image, _ in read_samples(first.source)]


def test_undeclared_fake_files_fail_the_published_checksums(tmp_path, lists):
    (tmp_path / "mirror/MD5SUMS").unlink()
    with pytest.raises(UserError, match=r"webcam\.txt: its MD5 is .* set data\.splits"):
        load_benchmark(shots=1)
    with pytest.raises(UserError, match=r"not 1b536d114869a5a8aa4580b89e9758fb"):
        load_benchmark(splits=lists)


def test_dead_link_error_names_the_file_and_its_destination(tmp_path, lists):
    archive = (tmp_path / "mirror/office31" / ARCHIVE).rename(tmp_path / ARCHIVE)
    root = tmp_path / "root"
    with pytest.raises(UserError, match=f"404.*gatech.*save it as {root / ARCHIVE}"):
        load_benchmark(root=root, splits=lists)
    archive.rename(root / ARCHIVE)
    assert len(load_benchmark(root=root, splits=lists).source) == 186


@pytest.mark.parametrize(
    ("faults", "ranges"), [(["stall", "busy", *["drop"] * 9], True), (["drop"], False)]
)
def test_download_survives_stalls_and_dropped_connections(
    faults, ranges, lists, server, monkeypatch
):
    monkeypatch.setattr(download, "_TIMEOUT_SECONDS", 1)
    server.faults |= {ARCHIVE: list(faults), "MD5SUMS": ["busy"]}
    server.ranges = ranges
    assert len(load_benchmark(splits=lists).source) == 186
    requested_ranges = [start for path, start in server.requests if path.endswith(ARCHIVE)]
    assert (
        len(requested_ranges) == len(faults) + 1
        and requested_ranges[1] == f"bytes={standins.TRUNCATED_BYTE_COUNT}-"
    )


def test_repeatedly_failing_download_is_a_transient_error(tmp_path, lists, server, capsys):
    command = ["--config=office31", f"--config.data.splits={lists}", f"--workdir={tmp_path}/run"]
    command += ["--config.model.weights=random"]
    server.faults[ARCHIVE] = ["drop", *["busy"] * 20]
    assert run(command) == 75 and "503" in capsys.readouterr().err
    server.faults.clear()
    assert len(load_benchmark(splits=lists).source) == 186
    assert (f"/office31/{ARCHIVE}", f"bytes={standins.TRUNCATED_BYTE_COUNT}-") in server.requests[
        -2:
    ]


def test_html_page_in_place_of_an_archive_is_reported(lists, server):
    server.faults[ARCHIVE] = ["page"]
    with pytest.raises(UserError, match=r"an HTML page.*gatech") as caught:
        load_benchmark(splits=lists)
    assert caught.type is UserError


def test_google_drive_url_has_its_resource_key():
    query = urllib.parse.urlsplit(catalog.OFFICE31.archive_urls[ARCHIVE]).query
    assert urllib.parse.parse_qs(query)["resourcekey"] == ["0-gNMHVtZfRAyO_t2_WrOunA"]


def test_free_space_is_checked_before_writing(tmp_path, lists, mirror_template, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10_000))
    root = tmp_path / "root"
    with pytest.raises(UserError, match=r"free, and needs .* for real\.zip.* data\.root"):
        load_benchmark("domainnet", root=root, splits=lists)
    assert not list(root.glob("real.zip*"))
    shutil.copy(mirror_template / "domainnet/real.zip", root)
    with pytest.raises(UserError, match=r"free, and needs .* records"):
        load_benchmark("domainnet", root=root, splits=lists)
    assert not list(root.rglob("*array_record*"))


@pytest.mark.parametrize(
    ("name", "file"),
    [("office31", ARCHIVE), ("office31", "mine.tgz"), ("office_home", "mine.zip")],
)
def test_truncated_archive_is_refused_and_kept(name, file, tmp_path, lists, mirror_template):
    archive_bytes = (mirror_template / name / catalog.BENCHMARKS[name].archive).read_bytes()
    archive = tmp_path / "root" / file
    archive.parent.mkdir()
    archive.write_bytes(archive_bytes[: len(archive_bytes) // 2])
    root = archive if file == "mine.tgz" else archive.parent
    with pytest.raises(UserError, match=f"{file} is incomplete"):
        load_benchmark(name, root=root, splits=lists)
    assert archive.stat().st_size == len(archive_bytes) // 2
    archive.write_bytes(archive_bytes)
    assert len(load_benchmark(name, root=root, splits=lists).test) == 6 * len(
        catalog.BENCHMARKS[name].classes
    )


def test_dataset_without_a_url_is_downloaded_manually(tmp_path, lists, monkeypatch):
    assert not catalog.IMAGECLEF.archive_urls
    monkeypatch.delenv(download.MIRROR_VARIABLE)
    with pytest.raises(UserError, match=r"imageclef\.org.*data\.root"):
        load_benchmark("imageclef", root=tmp_path / "root")
    cache_keys = []
    for size in (16, 24):  # The second archive takes the place of the first.
        standins.write_archives(tmp_path / "root", "imageclef", lists, size=size)
        splits = load_benchmark("imageclef", root=tmp_path / "root", splits=lists)
        cache_keys.append(splits.target.table.compute_cache_keys())
    assert cache_keys[0] != cache_keys[1]


def test_two_processes_prepare_concurrently_after_a_kill(tmp_path, lists, server):
    def start_loader(prelude=""):
        code = "from tests.test_data_benchmarks import *; "
        code += f"{prelude}load_benchmark(splits={str(lists)!r})"
        return subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parent.parent)

    assert (
        start_loader(
            "import os; builders.Builder._generate_shard = lambda *_: os._exit(9); "
        ).wait()
        == 9
    )
    records = catalog.get_default_root(catalog.OFFICE31) / "tfds/office31/webcam"
    assert list(records.glob("incomplete*"))
    assert [process.wait() for process in (start_loader(), start_loader())] == [0, 0]
    assert not list(records.glob("incomplete*"))
    assert [path for path, _ in server.requests].count(f"/office31/{ARCHIVE}") == 1
    assert len(read_samples(load_benchmark(splits=lists).source)) == 186


def test_preparation_holds_only_one_shard_in_memory(tmp_path, monkeypatch):
    for index in range(100):
        path = standins.write_image(tmp_path / f"amazon/mug/{index}.jpg")
        path.write_bytes(path.read_bytes() + bytes(200_000))
    monkeypatch.setattr(builders, "SHARD_BYTES", 1_000_000)
    builder = builders.Office31(config="amazon", origin=tmp_path, data_dir=tmp_path / "tfds")
    tracemalloc.start()
    builder.download_and_prepare()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8_000_000
    example = tfds.data_source("office31/amazon", split="train", data_dir=tmp_path / "tfds")[0]
    assert (example["file_name"], example["label"]) == (b"amazon/mug/0.jpg", 17)


def test_records_in_a_bucket(tmp_path, lists, monkeypatch):
    bucket = buckets.reset_bucket()
    buckets.read_records_through_gcsfs(monkeypatch, tmp_path)
    bucket.fail("POST", "array_record", times=buckets.GCSFS_ATTEMPTS)
    first = read_samples(load_benchmark(root="gs://bucket/data", splits=lists).source)
    shutil.rmtree(tmp_path / "cache")
    shutil.rmtree(tmp_path / "mirror")
    assert read_samples(load_benchmark(root="gs://bucket/data", splits=lists).source) == first


def test_missing_images_and_wrong_classes_are_refused(tmp_path, lists):
    root = write_office31(tmp_path, lists)
    with pytest.raises(UserError, match="has 186 images, but office31's webcam has 795"):
        load_benchmark(root=root)
    (root / "amazon/images/mug/0004.jpg").unlink()
    with pytest.raises(UserError, match=r"line 89: 'amazon/images/mug/0004\.jpg' is not in"):
        load_benchmark(root=root, splits=lists, shots=1)
    (root / "webcam/images/mug").rename(root / "webcam/images/cup")
    with pytest.raises(UserError, match="the class 'cup' is not among"):
        load_benchmark(root=root)
    shutil.rmtree(root / "webcam/images/cup")
    with pytest.raises(UserError, match="no images of 'mug'"):
        load_benchmark(root=root)


def test_lists_with_foreign_paths_and_other_class_numbers(tmp_path, lists):
    root = write_office31(tmp_path, lists)
    (tmp_path / "passed_around/office").mkdir(parents=True)
    for domain in PAIRS["office31"]:
        lines = (lists / f"office/labeled_source_images_{domain}.txt").read_text().splitlines()
        text = "".join(f"/data/{path} {30 - int(k)}\r\n" for path, k in map(str.split, lines))
        (tmp_path / f"passed_around/office/{domain}_list.txt").write_bytes(text.encode())
    splits = load_benchmark(root=root, splits=tmp_path / "passed_around")
    assert read_samples(splits.test) == read_samples(
        load_benchmark(root=root, splits=lists / "office").test
    )


@pytest.mark.parametrize("write", [standins.write_directories, standins.write_archives])
def test_imageclef_lists_give_one_image_two_labels(write, tmp_path):
    lists = standins.write_lists(tmp_path / "lists", per_class=50)
    pascal = lists / "image-clef/p_list.txt"
    pascal.write_text(pascal.read_text().replace("people_0.jpg", "dog_0.jpg"))
    write(tmp_path / "root", "imageclef", lists, PAIRS["imageclef"])
    splits = load_benchmark("imageclef", root=tmp_path / "root")
    assert (len(splits.target), len(splits.test)) == (599, 600)


def test_unpublished_shots_are_seeded_and_noted(tmp_path, lists):
    splits = load_benchmark(root=write_office31(tmp_path, lists), splits=lists, shots=2)
    assert len(splits.shots) == 62
    assert "no published 2-shot split" in splits.notes[0]


def test_every_published_list_has_a_checksum(lists):
    for dataset in (catalog.DOMAINNET, catalog.OFFICE_HOME, catalog.OFFICE31):
        for file in (lists / dataset.list_directories[0]).iterdir():
            assert f"splits/{file.relative_to(lists)}" in download.PUBLISHED_CHECKSUMS


def test_tfds_dataset_is_a_domain_without_tensorflow(tmp_path, server, monkeypatch):
    from tensorflow_datasets.image_classification import mnist

    images = np.random.default_rng(0).integers(0, 256, (4, 28, 28), np.uint8)
    for split_name in ("train", "t10k"):
        files = {"images-idx3": bytes(16) + images.tobytes(), "labels-idx1": bytes(8) + b"\3\7\3\7"}
        for name, data in files.items():
            (tmp_path / f"mirror/{split_name}-{name}-ubyte.gz").write_bytes(gzip.compress(data))
    monkeypatch.setattr(mnist.MNIST, "URL", f"{server.url}/")
    monkeypatch.setattr(mnist, "_TRAIN_EXAMPLES", 4)
    monkeypatch.setattr(mnist, "_TEST_EXAMPLES", 4)
    root = tmp_path / "tfds"
    splits = load_benchmark("", root=root, source="tfds:mnist/train", target="tfds:mnist/test[:3]")
    assert (splits.classes, len(splits.test)) == (("3", "7"), 3)
    actual = {
        decode_image(data, 28)[..., 0].tobytes(): label
        for data, label in read_samples(splits.source)
    }
    assert actual == {image.tobytes(): index % 2 for index, image in enumerate(images)}
    with pytest.raises(UserError, match=r"tfds:mnist/tset.*train"):
        load_benchmark("", root=root, source="tfds:mnist/tset", target="tfds:mnist/test")
    with pytest.raises(UserError, match=r"^.{,300}mnsit -> mnist"):
        load_benchmark("", root=root, source="tfds:mnsit/train", target="tfds:mnist/test")
    overlapping = load_benchmark(
        "",
        root=root,
        source="tfds:mnist/train",
        target="tfds:mnist/test",
        test="tfds:mnist/test",
        shots=1,
    )
    assert sorted([*overlapping.shots.indices, *overlapping.test.indices]) == [0, 1, 2, 3]

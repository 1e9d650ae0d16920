"""Each image is encoded once, and damaged cache entries are recomputed."""

import shutil
import sqlite3

import numpy as np
import pytest
from PIL import Image

from biat_tsc import api
from biat_tsc.data.readers import directories
from biat_tsc.data.readers.directories import index_directory
from biat_tsc.features import table as feature_table
from biat_tsc.features.build import build_encoder
from biat_tsc.features.encoder import ImageEncoder
from biat_tsc.features.loader import Loader
from biat_tsc.utils.cache import clear_cache
from biat_tsc.utils.errors import UserError
from tests.helpers import make_tiny_config, start_process, wait_for_process

ALL_INDICES = np.arange(24)


@pytest.fixture
def image_directory(domains_root, tmp_path, monkeypatch):
    """A writable directory of 24 images, and an empty cache."""
    monkeypatch.setenv("BIAT_TSC_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(domains_root / "day", tmp_path / "day")


@pytest.fixture(params=["embeddings", "large images"])
def loader(request, domains_root, image_directory):
    """Embeddings are held in memory, and large images are streamed from the store."""
    fields = {"model__freeze": "all"} if request.param == "embeddings" else {"data__resize": 96}
    return Loader(build_encoder(make_tiny_config(domains_root, **fields)))


@pytest.fixture
def encoded_counts(monkeypatch):
    """The number of images in each call of the encoder."""
    counts, encode = [], ImageEncoder.__call__
    monkeypatch.setattr(
        ImageEncoder, "__call__", lambda f, x: counts.append(len(x)) or encode(f, x)
    )
    return counts


def extract_features(directory, loader):
    return feature_table.extract_table(
        index_directory(directory).storage, Loader(loader.encoder), "test"
    )


def test_only_new_contents_are_encoded_after_adding_renaming_and_copying(
    image_directory, loader, encoded_counts
):
    before = extract_features(image_directory, loader).take(ALL_INDICES)
    moved = image_directory.rename(image_directory.with_name("moved"))
    (moved / "blue/blue0.png").rename(moved / "blue/a.png")
    shutil.copy(moved / "blue/a.png", moved / "red/y.png")
    Image.new("RGB", (16, 16), "red").save(moved / "red/z.png")
    encoded_counts.clear()

    after = extract_features(moved, loader).take(np.arange(26))

    assert sum(encoded_counts) == 1
    np.testing.assert_array_equal(after[:25], before[[*ALL_INDICES, 0]])
    assert not (after[25] == before).all(tuple(range(1, before.ndim))).any()


def test_cached_file_is_not_read(image_directory, loader, monkeypatch):
    expected = extract_features(image_directory, loader).take(ALL_INDICES)
    monkeypatch.setattr(directories, "read_image", lambda path: pytest.fail(f"{path} was read"))
    np.testing.assert_array_equal(
        extract_features(image_directory, loader).take(ALL_INDICES), expected
    )


def test_extraction_resumes_after_an_interruption(
    image_directory, loader, encoded_counts, monkeypatch
):
    def interrupt_after_18(iterable, *options):
        for n, image in enumerate(iterable, 1):
            yield image
            if n == 18:
                raise KeyboardInterrupt

    monkeypatch.setattr(ImageEncoder, "chunk_size", 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(feature_table, "COMMIT_SECONDS", -1)
        patch.setattr(feature_table, "track_progress", interrupt_after_18)
        extract_features(image_directory, loader)

    with sqlite3.connect(loader.store.file) as database:
        assert database.execute("SELECT count(*) FROM rows").fetchone() == (18,)
    resumed = extract_features(image_directory, loader).take(ALL_INDICES)
    clear_cache()
    np.testing.assert_allclose(
        resumed, extract_features(image_directory, loader).take(ALL_INDICES), atol=1e-6
    )


@pytest.mark.parametrize("table", ["rows", "stamps"])
@pytest.mark.parametrize("value", ["zeroblob(length(value))", "substr(value, 1, 20)", "NULL"])
def test_only_a_damaged_entry_is_recomputed(table, value, image_directory, loader, encoded_counts):
    expected = extract_features(image_directory, loader).take(ALL_INDICES)
    with sqlite3.connect(loader.store.file) as database:
        database.execute(f"UPDATE {table} SET value = {value} WHERE rowid <= 3")
    encoded_counts.clear()

    for _ in range(2):
        np.testing.assert_allclose(
            extract_features(image_directory, loader).take(ALL_INDICES), expected, atol=1e-6
        )
    assert sum(encoded_counts) == (3 if table == "rows" else 0)


@pytest.mark.parametrize("damage", ["truncated", "emptied", "zeroed", "zeroed within"])
def test_damaged_store_is_rebuilt(damage, image_directory, loader):
    expected = extract_features(image_directory, loader).take(ALL_INDICES)
    data = loader.store.file.read_bytes()
    third = len(data) // 3
    loader.store.file.write_bytes(
        {
            "truncated": data[:third],
            "emptied": b"",
            "zeroed": bytes(len(data)),
            "zeroed within": data[:third] + bytes(third) + data[2 * third :],
        }[damage]
    )
    np.testing.assert_allclose(
        extract_features(image_directory, loader).take(ALL_INDICES), expected, atol=1e-6
    )


def test_clearing_the_cache_does_not_affect_a_live_run(image_directory, loader):
    live_table = extract_features(image_directory, loader)
    expected = live_table.take(ALL_INDICES)
    clear_cache()
    np.testing.assert_array_equal(live_table.take(ALL_INDICES), expected)


def test_predict_reads_the_cache_and_works_without_one(
    domains_root, image_directory, encoded_counts, tmp_path, monkeypatch
):
    api.train(make_tiny_config(domains_root, model__freeze="all"), tmp_path / "run")
    encoded_counts.clear()
    expected = api.load(tmp_path / "run").predict(image_directory)
    assert not encoded_counts

    (tmp_path / "file").touch()
    monkeypatch.setenv("BIAT_TSC_CACHE", str(tmp_path / "file/cache"))  # Not even root can write.
    output, errors = wait_for_process(
        start_process("predict", image_directory, f"--workdir={tmp_path / 'run'}")
    )
    assert [line.split(",")[1] for line in output.splitlines()[1:]] == [p.label for p in expected]
    assert "cache" not in errors
    with pytest.raises(UserError, match="Set BIAT_TSC_CACHE"):
        api.train(make_tiny_config(domains_root), tmp_path / "second")


def test_runs_share_their_frozen_weights_but_do_not_depend_on_each_other(
    domains_root, image_directory, tmp_path
):
    for seed in range(2):
        api.train(
            make_tiny_config(domains_root, model__freeze="all", seed=seed), tmp_path / str(seed)
        )
    first, second = (tmp_path / f"{seed}/frozen.safetensors" for seed in range(2))
    assert first.samefile(second)
    expected = [p.label for p in api.load(tmp_path / "1").predict(image_directory)]

    clear_cache()
    shutil.rmtree(tmp_path / "0")
    moved = (tmp_path / "1").rename(tmp_path / "moved")

    assert [p.label for p in api.load(moved).predict(image_directory)] == expected

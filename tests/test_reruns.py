"""No work is repeated, within a run or by the next, and no cached value goes stale."""

import os
import pickle
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import biat_tsc
from biat_tsc import UserError, api
from biat_tsc.features import encoder
from biat_tsc.features.encoder import LazyTensors
from biat_tsc.models.weights import hash_tensors
from biat_tsc.reporting import thumbnails
from biat_tsc.runs import target_snapshot
from biat_tsc.runs.directory import FROZEN_WEIGHTS_FILE, RunDirectory
from biat_tsc.training import evaluation
from tests.helpers import ROOT, make_tiny_config, run_adapt
from tests.projects import TARGET, adapt_embeddings, swap_names


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BIAT_TSC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("method", "fields"),
    [("committee", {}), ("tsc_supervised", {"data__validation": 2, "selection": "validation"})],
)
def test_no_image_passes_through_a_network_twice(
    domains_root, tmp_path, monkeypatch, method, fields
):
    counts, run_network = Counter(), evaluation.Evaluator.run_network

    def count_passes(evaluator, weights, dataset, fields):
        leaves = jax.tree.leaves([weights[name] for name in ("backbone", "bottleneck", "head")])
        weights_hash = hash(b"".join(np.asarray(x).tobytes() for x in leaves))
        counts.update((weights_hash, digest) for digest in dataset.digests)
        return run_network(evaluator, weights, dataset, fields)

    monkeypatch.setattr(evaluation.Evaluator, "run_network", count_passes)
    monkeypatch.setattr(evaluation, "REPORT_SAMPLE_SIZE", 10)
    monkeypatch.setattr("biat_tsc.reporting.collect.REPORT_SAMPLE_SIZE", 10)
    config = make_tiny_config(
        domains_root, method, report=True, num_steps=4, eval_every=4, **fields
    )

    outcome = api._run_and_report(config, tmp_path)

    assert (tmp_path / "report.html").exists()
    splits, evaluator = outcome.experiment.splits, outcome.experiment.evaluator
    assert {image for _, image in counts} >= {*splits.target.digests, *splits.test.digests}
    assert set(counts.values()) == {1}
    for dataset in (splits.test, splits.source, splits.target):  # Some fields are not yet cached.
        actual = evaluator.compute_outputs(outcome.weights, dataset)._asdict()
        np.testing.assert_equal(actual, run_network(evaluator, outcome.weights, dataset, [*actual]))


def test_second_report_decodes_no_image(project, monkeypatch):
    run_adapt("--config.report=true")
    page = (project / "run/report.html").read_text()
    for name in ("report.html", "report.json"):
        (project / "run" / name).unlink()
    monkeypatch.delattr(thumbnails, "decode_image")

    run_adapt("--config.report=true")

    assert "data:image/jpeg" in page
    assert (project / "run/report.html").read_text() == page


def write_weights(file, value):
    """Writes a file whose size and modification time do not depend on `value`."""
    tensors = {"text.a": np.full(3, value, "f")}
    safetensors.numpy.save_file(tensors | {"vision.a": np.ones(3, "f")}, file)
    os.utime(file, (0, 0))
    return hash_tensors(tensors)


def test_weights_hash_is_cached_until_the_file_changes(empty_cache, tmp_path, monkeypatch):
    file, read_calls, read = tmp_path / "model.safetensors", [], encoder.read_tensors
    monkeypatch.setattr(
        encoder, "read_tensors", lambda *args: read_calls.append(args) or read(*args)
    )
    first = write_weights(file, 1)
    assert (
        LazyTensors.from_prefix(file, "text.").digest
        == LazyTensors.from_prefix(file, "text.").digest
        == first
    )
    assert len(read_calls) == 2  # The file is too recent for its timestamps to be trusted.

    monkeypatch.setattr(encoder, "MIN_FILE_AGE_SECONDS", -1)
    hashed, unread = LazyTensors.from_prefix(file, "text."), LazyTensors.from_prefix(file, "text.")
    assert hashed.digest == unread.digest == first
    assert len(read_calls) == 3
    assert LazyTensors.from_prefix(file, "vision.").digest != first

    change_time = file.stat().st_ctime_ns
    while file.stat().st_ctime_ns == change_time:
        second = write_weights(file, 2)
    assert LazyTensors.from_prefix(file, "text.").digest == second
    with pytest.raises(UserError, match="changed during the run"):
        unread["text.a"]


def test_classifier_survives_its_weights_file_and_damage_affects_only_one_run(
    domains_root, empty_cache, tmp_path, monkeypatch
):
    monkeypatch.setattr(encoder, "MIN_FILE_AGE_SECONDS", -1)
    fields = {"model.backbone": "small", "data.resize": 8, "data.crop": 8, "num_steps": 2}
    fields |= {"method": "supervised", "report": False}

    def adapt_with_weights(name, weights):
        config = fields | {"model.weights": str(weights)}
        return api.adapt(
            domains_root / "day", domains_root / "night", workdir=tmp_path / name, config=config
        )

    weights = tmp_path / "weights.safetensors"
    safetensors.numpy.save_file(adapt_with_weights("random", "random").encoder.tensors, weights)
    expected = adapt_with_weights("first", weights).embed(domains_root / "night")
    with (tmp_path / "first/frozen.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(7).tobytes())
    with pytest.raises(UserError, match="is damaged"):
        api.load(tmp_path / "first")
    second = adapt_with_weights("second", weights)
    unread = adapt_with_weights("third", weights)
    original = hash_tensors(safetensors.numpy.load_file(weights))
    weights.unlink()

    assert hash_tensors(api.load(tmp_path / "second").encoder.tensors) == original
    assert hash_tensors(dict(unread.encoder.tensors)) == original
    np.testing.assert_equal(
        pickle.loads(pickle.dumps(second)).embed(domains_root / "night"), expected
    )


def test_shared_file_is_created_once_and_again_after_a_link_is_modified(empty_cache, tmp_path):
    directory, created = RunDirectory(tmp_path), []

    def write_shared_file(name, cache_key):
        directory.write_shared(name, cache_key, lambda: created.append(name) or cache_key.encode())
        return directory.read(name)

    assert [
        write_shared_file("a", "one"),
        write_shared_file("b", "one"),
        write_shared_file("c", "two"),
    ] == [b"one", b"one", b"two"]
    (tmp_path / "b").write_bytes(b"own")
    assert write_shared_file("d", "one") == b"one"
    assert created == ["a", "c", "d"]


def test_run_on_plain_images_imports_no_unused_library(domains_root):
    code = f"""
import sys
import biat_tsc.main, biat_tsc.pipelines.adapt, biat_tsc.reporting.collect
import biat_tsc.reporting.report
from biat_tsc.data import decoding
from biat_tsc.data.readers import directories
decoding.decode_image(directories.read_image({str(domains_root / "day/red/red0.png")!r}), 8)
print(*sys.modules)"""
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()

    unused = "flask pydicom imagecodecs pillow_heif gcsfs tensorflow_datasets sklearn matplotlib"
    unused += " scipy.optimize google.cloud.storage torch onnx onnxruntime"
    assert not {*unused.split()} & {*loaded}


def test_rerun_neither_loads_nor_rewrites_the_frozen_weights(project, monkeypatch):
    names, read, file = [], RunDirectory.read, Path("run", FROZEN_WEIGHTS_FILE)
    inode = file.stat().st_ino
    monkeypatch.setattr(RunDirectory, "read", lambda *args: names.append(args[1]) or read(*args))
    run_adapt()
    assert FROZEN_WEIGHTS_FILE not in names and file.stat().st_ino == inode


def test_rerun_on_embeddings_hashes_only_the_changed_images(project, monkeypatch):
    shutil.rmtree("run")
    paths = sorted(map(str, Path("night").rglob("*.png")))[: len(TARGET)]
    adapt_embeddings(TARGET, paths=paths)
    swap_names(*paths[:2])
    hashed_paths, hash_samples = [], target_snapshot.hash_samples
    monkeypatch.setattr(
        target_snapshot,
        "hash_samples",
        lambda path: hashed_paths.append(path) or hash_samples(path),
    )
    adapt_embeddings(TARGET, paths=paths)
    assert sorted(hashed_paths) == paths[:2]
    biat_tsc.sort("run", "out")  # It compares each file with its recorded hash.

"""What the training loop requires of every method. A registered method is covered automatically."""

import json
import os
import pickle
import random
import shutil
import signal

import jax
import numpy as np
import pytest

from biat_tsc import api, labelers, methods
from biat_tsc.labelers.base import LabeledFeatures, LabelerInputs, VLMFeatures
from biat_tsc.training.metrics import MetricWriter
from biat_tsc.utils.errors import RunInterrupted
from tests import toy
from tests.helpers import (
    CLASSES,
    assert_same_arrays,
    load_final_arrays,
    make_tiny_config,
    start_process,
    wait_for_process,
)
from tests.sharded_steps import DEVICE_COUNT, PMAP_OVERRIDES

TEACHERS = [name for name in methods.list_methods() if not name.startswith("tsc_")]
METHODS = [*TEACHERS, "tsc_cdan"]
# Complete runs cover one method for each kind of state that outlives a step: a discriminator and
# a per-sample memory; a survey's result; a file of pseudo-labels; a teacher with a second head.
REPRESENTATIVES = ["cat", "ntsc", "committee", "tsc_biat"]
OVERRIDES = {"selection": "validation", "data__validation": 2, "optimizer__learning_rate": 0.003}


@pytest.fixture(scope="module", params=REPRESENTATIVES)
def uninterrupted_run(request, domains_root, tmp_path_factory):
    """A method's name, and the directory of its run."""
    workdir = tmp_path_factory.mktemp(request.param)
    api.train(make_tiny_config(domains_root, request.param, **OVERRIDES), workdir)
    return request.param, workdir


@pytest.fixture(scope="module")
def step_results(tmp_path_factory):
    """The output of `tests.sharded_steps` for all methods."""
    file = tmp_path_factory.mktemp("sharded_steps") / "results.pickle"
    wait_for_process(
        start_process(file, *METHODS, module="tests.sharded_steps", device_count=DEVICE_COUNT)
    )
    return pickle.loads(file.read_bytes())


def assert_finite(tree):
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("name", METHODS)
def test_sharded_steps_match_unsharded_steps(name, step_results):
    toy.assert_trees_close(step_results[name]["sharded"], step_results[name]["unsharded"], 1e-7)


@pytest.mark.parametrize("name", PMAP_OVERRIDES)
def test_pmap_steps_match_the_training_loop(name, step_results):
    toy.assert_trees_close(step_results[name]["pmap"], step_results[name]["sharded"], 1e-7)


def test_resumed_run_equals_uninterrupted_run(
    uninterrupted_run, domains_root, tmp_path, monkeypatch
):
    name, workdir = uninterrupted_run
    config, add_logs, step_logs = (
        make_tiny_config(domains_root, name, **OVERRIDES),
        MetricWriter.add,
        [],
    )

    def terminate_at_step_3(writer, logs):
        add_logs(writer, logs)
        step_logs.append(logs)
        if len(step_logs) == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(MetricWriter, "add", terminate_at_step_3)
    with pytest.raises(RunInterrupted, match="step 3"):
        api.train(config, tmp_path)
    api.train(config, tmp_path)

    assert len(step_logs) == config.num_steps
    assert_same_arrays(load_final_arrays(tmp_path), load_final_arrays(workdir))
    assert (tmp_path / "predictions.csv").read_text() == (workdir / "predictions.csv").read_text()


def test_test_labels_affect_neither_weights_nor_selection(
    uninterrupted_run, domains_root, tmp_path
):
    name, workdir = uninterrupted_run
    files = sorted((domains_root / "night").rglob("*.png"))
    labels = random.Random(0).choices(CLASSES, k=len(files))
    for file, label in zip(files, labels, strict=True):
        (tmp_path / "test" / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / "test" / label)

    config = make_tiny_config(domains_root, name, data__test=tmp_path / "test", **OVERRIDES)
    results = api.train(config, tmp_path / "run")

    original_results = json.loads((workdir / "results.json").read_text())
    assert results["confusion"] != original_results["confusion"]
    assert results["step"] == original_results["step"]
    assert_same_arrays(load_final_arrays(tmp_path / "run"), load_final_arrays(workdir))


@pytest.mark.parametrize("name", METHODS)
def test_losses_are_finite_on_constant_inputs_and_large_logits(name):
    method, (batch, _) = toy.make_minimal_setup(name, model__head="linear")
    state = toy.initialize_state(method, batch)

    def scale_head(path, x):
        return np.asarray(x) * np.float32(1e6) if "head" in jax.tree_util.keystr(path) else x

    def fill_inputs(value):
        names = "source", "shots", "target", "strong_source", "strong_shots", "strong_target"
        return batch._replace(**{x: np.full_like(getattr(batch, x), value) for x in names})

    scaled_state = jax.tree.map_with_path(scale_head, state)
    assert abs(method.predict(scaled_state, batch.target)).max() > 1e3
    for initial, inputs in (
        (state, fill_inputs(0)),
        (state, fill_inputs(2)),
        (scaled_state, batch),
    ):
        if any(map(method.surveys_at, range(method.num_steps))):
            initial = toy.run_survey(method, initial, inputs)
        assert_finite(toy.run_step(method, initial, inputs))


@pytest.mark.parametrize("name", labelers.BUILT_IN)
@pytest.mark.parametrize("value", [0, 2])
def test_pseudo_labels_are_finite_on_constant_embeddings(name, value):
    def make_features(count):
        labels = np.arange(count, dtype=np.int32) % len(CLASSES)
        return LabeledFeatures(np.full((count, 128), value, np.float32), labels)

    target = make_features(15).embeddings
    inputs = LabelerInputs(CLASSES, target, make_features(24), make_features(3))
    if name == "zero_shot":
        inputs = inputs._replace(vlm=VLMFeatures(None, None, None, target, target[: len(CLASSES)]))
    assert_finite(methods.get_method_class(name)().infer_labels(inputs))


@pytest.mark.parametrize("name", TEACHERS)
def test_every_method_can_be_a_tsc_teacher(name):
    """Without shots, unless the method requires them."""
    tsc, (batch, _) = toy.make_minimal_setup(f"tsc_{name}")
    if not methods.get_traits(name).needs_shots:
        names = "shots", "shot_labels", "strong_shots"
        batch = batch._replace(**{x: getattr(batch, x)[:0] for x in names})
    state = jax.eval_shape(lambda: toy.initialize_state(tsc, batch))
    next_state, logs = jax.eval_shape(
        lambda state: toy.run_step(tsc, toy.run_survey(tsc, state, batch), batch), state
    )
    assert next_state == state
    assert {"student", "teacher_wins"} < logs.keys()

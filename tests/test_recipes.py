"""The presets' settings from the reference code, and their departures from the papers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from sklearn.metrics import cohen_kappa_score
from torchvision.transforms.functional import ten_crop

from benchmarks import precision
from biat_tsc import api, load_config
from biat_tsc.config.fields import fill_defaults
from biat_tsc.methods import biat
from biat_tsc.ops.linalg import l2_normalize
from biat_tsc.pipelines.run import reopen_run
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.training.build import build_method
from biat_tsc.utils.errors import UserError
from tests.helpers import make_tiny_config
from tests.toy import initialize_state, make_toy_batch, make_toy_method


def build_preset_method(preset, **fields):
    return build_method(load_config(preset, {"model.weights": "random"} | fields), classes=31)


@pytest.fixture(scope="module")
def finished_run(domains_root, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("recipes")
    config = make_tiny_config(domains_root, "tsc_supervised", data__ten_crop=True, num_steps=4)
    return workdir, api.train(config, workdir)


def test_ten_crops_match_torchvision_and_their_mean_prediction_is_scored(finished_run, monkeypatch):
    workdir, results = finished_run
    outcome = reopen_run(RunDirectory(workdir), {})
    experiment, dataset = outcome.experiment, outcome.experiment.splits.test
    classifiers, evaluator = outcome.checkpoint.selection.classifiers, experiment.evaluator
    images = torch.from_numpy(dataset.take()).permute(0, 3, 1, 2)
    crops = [crop.permute(0, 2, 3, 1).numpy() for crop in ten_crop(images, [8, 8])]

    preprocess = experiment.network.backbone.preprocess_for_evaluation
    padded_crops = np.pad(np.concatenate(crops), [(0, 0), (1, 1), (1, 1), (0, 0)])
    for name, key in (("output", "ten_crop_accuracy"), ("teacher", "teacher_ten_crop_accuracy")):
        logits = experiment.network(classifiers[name], preprocess(padded_crops)).logits
        labels = jax.nn.softmax(logits).reshape(10, len(dataset), -1).sum(0).argmax(-1)
        assert results[key] == pytest.approx(100 * np.mean(labels == dataset.labels))

    views, run_network = [], evaluator.run_network

    def record_view(weights, view, fields):
        if len(view):
            views.append(view.take()[:, 1:9, 1:9])
        return run_network(weights, view, fields)

    monkeypatch.setattr(evaluator, "run_network", record_view)
    evaluator.predict_ten_crop(classifiers["output"], dataset, margin=2)
    assert sorted(x.tobytes() for x in views) == sorted(x.tobytes() for x in crops)


def test_bfloat16_gradients_differ_slightly_in_every_module(finished_run, capsys):
    workdir, _ = finished_run
    assert precision.main([str(workdir)]) == 0
    statistics = json.loads((workdir / "precision.json").read_text())
    modules = {"backbone", "bottleneck", "head"}
    assert statistics.keys() == modules | {f"student's {module}" for module in modules}
    for module in statistics.values():
        assert module["cosine"] > 0.9 and 0 < module["error_over_noise"] < 1


def test_pixel_perturbation_size_is_independent_of_brightness():
    x = np.stack([np.full((4, 4, 3), value, np.float32) for value in (0.5, 2.4)])
    direction = np.random.default_rng(0).normal(size=x.shape).astype(np.float32)

    def compute_rms_perturbations(**fields):
        method = build_preset_method("domainnet", **fields, **{"biat.epsilon": 0.1})
        return np.sqrt(np.mean((method.perturb_inputs(x, direction) - x) ** 2, (1, 2, 3)))

    np.testing.assert_allclose(compute_rms_perturbations(), [0.1, 0.1], rtol=1e-4)
    for fields in ({"biat.relative": True}, {"model.freeze": "layer3"}):
        np.testing.assert_allclose(compute_rms_perturbations(**fields), [0.05, 0.24], rtol=1e-4)


def test_aat_control_leaves_only_the_source_unperturbed():
    method, batch = make_toy_method("biat", biat__aat_reach=0), make_toy_batch()
    clean = biat.CleanPass(None, None, None, batch.labeled, batch.labeled, None)
    np.testing.assert_array_equal(method.generate_aat_examples(clean, batch).images, batch.source)
    assert not np.allclose(method.generate_at_examples(clean, batch).images, batch.labeled)


def test_evat_warmup_ends_before_early_stopping_can_occur():
    config, method = load_config("domainnet"), build_preset_method("domainnet")
    earliest_end = (1 + config.patience) * config.eval_every
    assert method.compute_warmup_factor(0) < 1e-3
    assert method.compute_warmup_factor(earliest_end - 2 * config.eval_every) == 1


def test_evat_agreement_falls_when_its_probes_change_the_labels():
    class LinearModel:
        key, has_batch_norm = jax.random.key(0), False

        def __init__(self):
            self.notes = {}

        def probe(self, x):
            return x[:, 0, 0]

        def for_direction_search(self):
            return self

    def compute_notes(xi):
        model, method = LinearModel(), make_toy_method("biat", biat__xi=xi)
        return jax.jit(lambda batch: (method.generate_evat_examples(model, batch), model.notes)[1])(
            make_toy_batch()
        )

    assert compute_notes(1e-4)["evat_agreement"] == 1 > 0.8 > compute_notes(1.0)["evat_agreement"]


def test_student_priority_follows_cohens_kappa():
    tsc, random = make_toy_method("tsc_cdan", num_steps=100), np.random.default_rng(0)
    teacher = random.normal(0, 1, (40, 3)).astype(np.float32)
    student = 50 * (teacher + random.normal(0, 0.5, teacher.shape).astype(np.float32))
    expected = cohen_kappa_score(teacher.argmax(1), student.argmax(1))
    assert tsc.compute_agreement(teacher, student) == pytest.approx(expected, rel=1e-5)

    collapsed_student = jnp.tile(jnp.array([50.0, 0, 0]), (40, 1))
    assert tsc.select_pseudo_labels(teacher, collapsed_student, step=100)[1].all()
    assert 0 < tsc.select_pseudo_labels(teacher, student, step=100)[1].mean() < 1


def test_baselines_follow_cdans_code_and_tsc_follows_its_paper():
    baseline, tsc = (build_preset_method(f"office31:{name}") for name in ("mada", "tsc_cdan"))
    assert (baseline.optimizer.momentum, baseline.optimizer.clip_norm) == (0.9, 0)
    assert (baseline.reversal, tsc.optimizer.momentum) == (0.06, 0.95)

    network = build_preset_method("office31", **{"model.backbone": "resnet18"}).network
    for module, inputs, outputs in ((network.bottleneck, 512, 256), (network.head, 256, 31)):
        variables = module.init(jax.random.key(0), np.ones((1, inputs)), False)
        (kernel,) = (x for x in jax.tree.leaves(variables) if x.ndim == 2)
        assert kernel.var() == pytest.approx(2 / (inputs + outputs), rel=0.1)
    with pytest.raises(UserError, match="xavier"):
        build_preset_method("office31", **{"model.initializer": "xaver"})


def test_digit_presets_with_shots_use_one_head_for_all_methods():
    configs = (
        load_config(f"mnist_usps:{m}", {"data.shots": 1}) for m in ("supervised", "mme", "biat")
    )
    assert {fill_defaults(config).model.head for config in configs} == {"cosine"}


def test_published_recipe_has_every_value_that_the_papers_state():
    tsc = build_preset_method("office31", recipe="published")
    optimizer = tsc.optimizer
    assert (optimizer.momentum, optimizer.weight_decay) == (0.95, 5e-4)
    assert optimizer.backbone_scale == 0.1
    assert (optimizer.clip_norm, optimizer.warmup_steps) == (0, 0)
    assert (tsc.student_weight, tsc.delta, tsc.teacher.weight) == (0.3, 10, 2)
    assert not tsc.earned_say

    method = build_preset_method("domainnet", recipe="published")
    assert (method.optimizer.learning_rate, method.optimizer.warmup_steps) == (0.01, 0)
    assert (method.at_weight, method.aat_weight, method.evat_on_shots) == (1, 2, True)
    assert 0.1 <= method.mme_weight <= 2.5
    departure = {"field": "recipe", "preset": "tuned", "run": "published"}
    assert load_config("office31", {"recipe": "published"}).origin.departures == (departure,)


@pytest.mark.parametrize("preset", ["office31", "office31:tsc_mcc", "domainnet"])
def test_only_the_strong_recipe_trains_on_strong_views(preset):
    assert build_preset_method(preset, recipe="strong").needs_strong_target
    assert not build_preset_method(preset).needs_strong_target


def test_recipe_without_an_effect_is_rejected(finished_run):
    cases = {"demo": "published", "office31": "paper", "office31:cdan": "strong"}
    for spec, recipe in (cases | {finished_run[0] / "config.json": "published"}).items():
        with pytest.raises(UserError, match="recipe"):
            load_config(spec, {"recipe": recipe})


def test_direction_search_is_accurate_in_float16_on_confident_images(monkeypatch):
    monkeypatch.setattr("biat_tsc.methods.base.get_search_dtype", lambda: jnp.float16)
    fields = {"model__freeze": "all", "model__bottleneck_norm": False, "biat__noise_scale": 10}
    fields |= {"model__temperature": 0.02}
    exact, rounded = (
        make_toy_method("biat", model__precision=precision, biat__xi=0.002, **fields)
        for precision in ("float32", "bfloat16")
    )
    x = np.random.default_rng(0).normal(size=(64, exact.network.backbone.width)).astype(np.float32)
    batch = make_toy_batch()._replace(source=x, shots=x, target=x)
    state = initialize_state(exact, batch)
    assert jax.nn.softmax(exact.predict(state, x)).max() > 1 - 1e-7

    def compute_directions(method):
        perturb = jax.jit(
            lambda: (
                method.generate_evat_examples(
                    method.bind_model(state, jax.random.key(0)), batch
                ).images
            )
        )
        return l2_normalize(perturb() - x)

    cosines = np.sum(compute_directions(exact) * compute_directions(rounded), axis=1)
    assert cosines.min() > 0.9

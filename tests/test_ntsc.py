"""NTSC's teacher and competition, on synthetic embeddings whose classes are known."""

import functools

import jax
import numpy as np
import pytest

from biat_tsc import api, load_config
from biat_tsc.labelers import ntsc
from biat_tsc.methods.base import State, Survey
from biat_tsc.models.network import Output
from biat_tsc.ops import linalg, neighbors
from biat_tsc.training.build import build_method
from tests import toy
from tests.helpers import make_tiny_config
from tests.test_committee import LONG_TAIL, UNIFORM, normalize_rows

CLASS_COUNT, FEATURE_DIM, SAMPLE_COUNT = 6, 48, 300
METHOD = build_method(load_config("adapt:ntsc"), CLASS_COUNT)
TWO_CLASSES = np.array([1, 1, 0, 0, 0, 0])


def make_survey(
    seed, class_prior=UNIFORM, shift=1.5, count=SAMPLE_COUNT, shot_count=0, moved_class_count=0
):
    """Returns the outputs of a nearest-mean student of the source, and the true target labels."""
    rng = np.random.default_rng(seed)
    means, direction = (normalize_rows(rng.normal(size=(n, FEATURE_DIM))) for n in (CLASS_COUNT, 1))
    offset = shift * normalize_rows(direction + 0.7 * means[rng.integers(CLASS_COUNT)])
    moved_means = normalize_rows(rng.normal(size=(moved_class_count, FEATURE_DIM)))
    shifted = offset + np.r_[moved_means, means[moved_class_count:]]

    def draw_outputs(labels, centers):
        x = np.float32(centers[labels] + 0.22 * rng.normal(size=(len(labels), FEATURE_DIM)))
        return Output(x, x, np.float32(10 * normalize_rows(x) @ means.T))

    labels, shot_labels = np.arange(SAMPLE_COUNT) % CLASS_COUNT, np.arange(shot_count) % CLASS_COUNT
    true_labels = rng.choice(CLASS_COUNT, count, p=class_prior / class_prior.sum())
    source, target = draw_outputs(labels, means), draw_outputs(true_labels, shifted)
    shots = draw_outputs(shot_labels, shifted)
    return Survey(source, labels, shots, shot_labels, target), true_labels


def trace_competition(survey):
    return METHOD.survey(State(0, {}, {}), survey).memory


run_competition = jax.jit(trace_competition)


def compute_accuracies(survey, true_labels, run_competition=run_competition):
    """Returns the accuracy of the student, and that of the pseudo-labels."""
    predictions = survey.target.logits.argmax(1), np.asarray(run_competition(survey).labels)
    return [100 * float(np.mean(x == true_labels)) for x in predictions]


@pytest.mark.parametrize(
    "class_prior", [UNIFORM, LONG_TAIL, TWO_CLASSES], ids=["uniform", "long tail", "two classes"]
)
def test_domain_shift_is_corrected_under_any_label_shift(class_prior):
    accuracies = [compute_accuracies(*make_survey(seed, class_prior)) for seed in range(5)]
    before, after = np.transpose(accuracies)
    assert (after > before - 1).all()
    assert after.mean() > max(before.mean() + 10, 90)


def test_accuracy_does_not_drop_on_thirty_samples():
    before, after = np.transpose([compute_accuracies(*make_survey(n, count=30)) for n in range(5)])
    assert (after >= before).all()


def test_student_wins_near_the_source_and_teacher_far_from_it():
    near, far = (run_competition(make_survey(0, shift=shift)[0]) for shift in (0, 1.5))
    assert np.mean(near.teacher_won) < 0.7
    assert np.mean(far.teacher_won) > 0.95


def test_shots_identify_classes_that_differ_from_the_source():
    def compute_mean_accuracy(shot_count):
        cases = (make_survey(n, shot_count=shot_count, moved_class_count=3) for n in range(5))
        return np.mean([compute_accuracies(*case)[1] for case in cases])

    assert compute_mean_accuracy(3 * CLASS_COUNT) > compute_mean_accuracy(0) + 10


def test_grouped_target_keeps_the_order_of_its_labels(monkeypatch):
    monkeypatch.setattr(ntsc, "MAX_GROUP_SIZE", 110)
    retraced = jax.jit(functools.partial(trace_competition))
    assert compute_accuracies(*make_survey(0, count=301), retraced)[1] > 95


def test_100_000_samples_need_under_a_gigabyte():
    def describe_outputs(count):
        return Output(*(jax.ShapeDtypeStruct((count, n), np.float32) for n in (768, 768, 126)))

    labels, shot_labels = (jax.ShapeDtypeStruct((count,), np.int32) for count in (100_000, 378))
    outputs = describe_outputs(100_000)
    survey = Survey(outputs, labels, describe_outputs(378), shot_labels, outputs)
    assert run_competition.lower(survey).compile().memory_analysis().temp_size_in_bytes < 1e9


def test_cross_domain_graphs_match_a_full_sort_across_blocks():
    rng = np.random.default_rng(0)
    target, source = (np.float32(normalize_rows(rng.normal(size=(n, 8)))) for n in (300, 200))
    build_graphs = jax.jit(neighbors.build_cross_domain_graphs, static_argnums=2)
    to_target, to_source = jax.device_get(build_graphs(target, source, 5))

    similarity = target @ np.concatenate([target, source]).T
    np.fill_diagonal(similarity, -np.inf)
    np.testing.assert_array_equal(to_target.indices, np.argsort(-similarity[:, :300])[:, :5])
    is_source = np.argsort(-similarity)[:, :5] >= 300
    np.testing.assert_array_equal((to_source.weights > 0).sum(1), is_source.sum(1))


def test_sample_is_left_out_of_its_own_prototype():
    rng = np.random.default_rng(0)
    x, prototypes = rng.normal(size=(4, 5)), rng.normal(size=(3, 5))
    weights = rng.uniform(size=(4, 3))
    remainders = prototypes - weights[..., None] * x[:, None]
    np.testing.assert_allclose(
        jax.jit(linalg.compute_leave_one_out_similarity)(x, prototypes, weights),
        np.sum(normalize_rows(x)[:, None] * normalize_rows(remainders), -1),
        atol=1e-5,
    )


def test_frozen_backbone_has_one_competition_and_a_trainable_one_four():
    def list_competition_steps(**fields):
        method = build_method(load_config("adapt:ntsc", {"num_steps": 100} | fields), CLASS_COUNT)
        return [step for step in range(100) if method.surveys_at(step)]

    assert list_competition_steps() == [50]
    assert list_competition_steps(**{"model.freeze": "none"}) == [20, 40, 60, 80]


def test_student_learns_pseudo_labels_only_after_a_competition():
    method, batch = toy.make_toy_method("ntsc"), toy.make_toy_batch()
    state = toy.initialize_state(method, batch)
    for term in ("pseudo_labels", "adversarial"):
        assert toy.run_step(method, state, batch)[1][term] == 0
    _, logs = toy.run_step(method, toy.run_survey(method, state, batch), batch)
    assert logs["adversarial"] > logs["pseudo_labels"] > 0


def test_target_of_one_image_gets_a_label(domains_root, tmp_path):
    (target := tmp_path / "one.txt").write_text(f"{domains_root / 'night/red/red0.png'}\n")
    config = make_tiny_config(domains_root, "ntsc", data__target=target, data__shots=0)
    api.train(config, tmp_path / "run")
    _, row = (tmp_path / "run" / "predictions.csv").read_text().splitlines()
    assert 0 < float(row.split(",")[2]) <= 1

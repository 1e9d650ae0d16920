"""Properties that follow from the papers' definitions, for any inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from biat_tsc.methods.base import CLASSIFIER
from biat_tsc.methods.baselines.mme import compute_minimax_entropy
from biat_tsc.methods.batch import deinterleave_rows, interleave_rows
from biat_tsc.methods.biat import compute_consensus
from biat_tsc.methods.losses import cross_entropy, entropy, scale_perturbation
from biat_tsc.methods.tsc import is_teacher_selected
from tests.toy import (
    assert_trees_close,
    initialize_state,
    make_toy_batch,
    make_toy_method,
    run_step,
)

few_examples = settings(max_examples=15, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**16)
EPSILON = 0.01
BIAT = make_toy_method("biat", biat__epsilon=EPSILON)


def compute_norms(x):
    return np.linalg.norm(np.asarray(x, np.float64).reshape(len(x), -1), axis=1)


@jax.jit
def compute_examples_and_loss_changes(batch):
    state, key = initialize_state(BIAT, batch), jax.random.key(0)
    model, clean = BIAT.bind_model(state, key), BIAT.run_clean_pass(state, batch, key)
    at, aat, evat = (
        BIAT.generate_at_examples(clean, batch),
        BIAT.generate_aat_examples(clean, batch),
        BIAT.generate_evat_examples(model, batch),
    )

    def compute_hnet_loss(x):
        return cross_entropy(model.probe(x), batch.labels).mean()

    def compute_tnet_loss(x):
        logits = deinterleave_rows(
            model.probe(interleave_rows(x, batch.shots), "target_head"), x, batch.shots
        )[0]
        return cross_entropy(logits, batch.source_labels).mean()

    changes = (
        compute_hnet_loss(at.images) - compute_hnet_loss(batch.labeled),
        compute_tnet_loss(aat.images) - compute_tnet_loss(batch.source),
    )
    return (at.images, aat.images, evat.images), changes


@few_examples
@given(seeds)
def test_perturbation_norm_is_epsilon_times_the_image_norm(seed):
    batch = make_toy_batch(seed)
    perturbed, _ = compute_examples_and_loss_changes(batch)
    for images, clean in zip(perturbed, (batch.labeled, batch.source, batch.target), strict=True):
        np.testing.assert_allclose(
            compute_norms(images - clean), EPSILON * compute_norms(clean), rtol=1e-3
        )


@few_examples
@given(seeds, st.integers(-30, 30))
def test_perturbation_is_independent_of_the_gradient_scale(seed, exponent):
    x, direction = np.random.default_rng(seed).normal(size=(2, 4, 9)).astype(np.float32)
    r = scale_perturbation(jnp.asarray(direction * 10.0**exponent), x, 0.1)
    np.testing.assert_allclose(compute_norms(r), 0.1 * compute_norms(x), rtol=1e-4)


@few_examples
@given(seeds)
def test_at_raises_hnet_loss_and_aat_lowers_tnet_loss(seed):
    _, (hnet_change, tnet_change) = compute_examples_and_loss_changes(make_toy_batch(seed))
    assert hnet_change > 0 > tnet_change


def test_tnet_loss_updates_only_its_head():
    zero_weights = {"biat__at_weight": 0, "biat__aat_weight": 0, "biat__evat_weight": 0}
    method, batch = make_toy_method("biat", biat__mme_weight=0, **zero_weights), make_toy_batch()
    state = initialize_state(method, batch)
    negated_head = jax.tree.map(jnp.negative, state.weights["target_head"])
    other_state = state._replace(weights=state.weights | {"target_head": negated_head})

    (first, logs), (second, other_logs) = (
        run_step(method, state, batch),
        run_step(method, other_state, batch),
    )

    assert logs["tnet"] != other_logs["tnet"]
    assert_trees_close(method.get_classifiers(first), method.get_classifiers(second))
    kernels = [s.weights["target_head"]["params"]["kernel"] for s in (state, first)]
    assert not np.allclose(*kernels)


def test_perturbed_passes_do_not_update_running_statistics():
    batch = make_toy_batch()
    biat = make_toy_method("biat", biat__mme_weight=0, biat__epsilon=1.0)
    supervised = make_toy_method("supervised")

    def get_statistics(state):
        return state.weights["backbone"]["batch_stats"]

    before = get_statistics(initialize_state(biat, batch))
    after, expected = (
        get_statistics(run_step(method, initialize_state(method, batch), batch)[0])
        for method in (biat, supervised)
    )

    assert_trees_close(after, expected, 1e-6)
    assert not np.allclose(after["conv1_norm"]["mean"], before["conv1_norm"]["mean"])


@pytest.mark.parametrize(("modules", "sign"), [(["head"], 1), (CLASSIFIER[:-1], -1)])
def test_the_head_raises_entropy_and_the_features_lower_it(modules, sign):
    method, batch = make_toy_method("mme", optimizer__learning_rate=1e-4), make_toy_batch()

    @jax.jit
    def compute_entropy_change(state, key):
        updated, _ = method.descend(
            state, modules, lambda m: {"": compute_minimax_entropy(m, batch)}, key
        )
        before, after = (
            entropy(method.bind_model(s, key).probe(batch.target)) for s in (state, updated)
        )
        return after.mean() - before.mean()

    assert sign * compute_entropy_change(initialize_state(method, batch), jax.random.key(0)) > 0


def test_consensus_weights_confident_steps_and_consistent_images():
    confident, uncertain, uniform = [9.0, 0, 0], [0, 0.7, 0], [0.0, 0, 0]
    labels, weights = compute_consensus(
        jnp.array([[confident, confident], [confident, uncertain], [uncertain, uniform]])
    )
    assert labels.tolist() == [0, 0, 1]
    assert 1 > weights[0] > 0.99 and weights[0] > weights[1] > weights[2] > 1 / 3


@pytest.mark.parametrize(
    ("p1", "p2", "threshold", "expected"),
    [
        (0.80, 0.99, 0.7, True),  # Above the threshold, with a more confident student.
        (0.65, 0.60, 0.9, True),  # Below it, but more confident than the student.
        (0.65, 0.80, 0.9, False),
        (0.65, 0.65, 0.9, False),  # Eq. 9's inequalities are strict.
    ],
)
def test_equation_9(p1, p2, threshold, expected):
    logits = jnp.log(jnp.array([[p1, 1 - p1], [1 - p2, p2]]))
    assert is_teacher_selected(logits[0], logits[1], threshold) == expected


def test_teacher_priority_decays_with_progress():
    tsc = make_toy_method("tsc_cdan", num_steps=100, tsc__earned_say=False)
    teacher, student = jnp.log(jnp.array([[[0.8, 0.2]], [[0.1, 0.9]]]))
    labels = [
        int(tsc.select_pseudo_labels(teacher, student, step)[0][0]) for step in (0, 13, 14, 100)
    ]
    assert labels == [0, 0, 1, 1]  # sigmoid(10 p) passes 0.8 at p = 0.139.


@pytest.mark.parametrize("name", ["cdan", "biat", "supervised"])
def test_teacher_trains_identically_inside_tsc(name):
    standalone, tsc = make_toy_method(name), make_toy_method(f"tsc_{name}")
    state, tsc_state = (
        initialize_state(standalone, make_toy_batch()),
        initialize_state(tsc, make_toy_batch()),
    )
    for batch in map(make_toy_batch, range(3)):
        state, tsc_state = run_step(standalone, state, batch)[0], run_step(tsc, tsc_state, batch)[0]
    assert_trees_close(tsc_state.memory, state, 1e-6)


@few_examples
@given(st.lists(st.integers(0, 12), min_size=1, max_size=3).filter(any))
def test_separate_inverts_join(sizes):
    arrays = [np.arange(size) + 100 * n for n, size in enumerate(sizes)]
    assert_trees_close(deinterleave_rows(interleave_rows(*arrays), *arrays), arrays)

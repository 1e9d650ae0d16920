"""The committee's pseudo-labels, on synthetic embeddings whose classes are known."""

import jax
import numpy as np
import pytest

from biat_tsc.labelers import committee
from biat_tsc.labelers.base import LabeledFeatures, LabelerInputs, PseudoLabels, VLMFeatures
from biat_tsc.labelers.committee import probes, resemblance, subset_selection
from biat_tsc.ops.assignment import interleave_by_class, select_covering_sample

CLASS_COUNT, FEATURE_DIM, SAMPLE_COUNT, BUDGET = 6, 48, 300, 200
CLASS_NAMES = tuple("abcdef")
UNIFORM, LONG_TAIL = np.ones(CLASS_COUNT), np.geomspace(1, 1 / 20, CLASS_COUNT)
OOD_LABEL = CLASS_COUNT
LABELER = committee.Committee()


def normalize_rows(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def make_inputs(
    seed,
    class_prior=UNIFORM,
    shift=1.5,
    noise=(0.3, 0.15),
    class_sizes=None,
    has_true_names=True,
    shot_count=0,
    subset=None,
):
    """Returns `LabelerInputs` and the target's true labels. Each new shape is compiled anew.

    Args:
        seed: Of all random draws.
        class_prior: The target's, unnormalized. A seventh entry is that of OOD samples.
        shift: The distance between the domains.
        noise: The standard deviations of the backbone's embeddings and of the VLM's.
        class_sizes: The source's.
        has_true_names: Whether the text embeddings match the classes.
        shot_count: The number of labeled target samples.
        subset: The `VLMSubset`. By default the committee selects it.
    """
    rng = np.random.default_rng(seed)
    true_labels = rng.choice(len(class_prior), SAMPLE_COUNT, p=class_prior / class_prior.sum())
    labels, shot_labels = np.arange(SAMPLE_COUNT) % CLASS_COUNT, np.arange(shot_count) % CLASS_COUNT
    max_rank = SAMPLE_COUNT if class_sizes is None else np.array(class_sizes)[labels]
    in_source = np.arange(SAMPLE_COUNT) // CLASS_COUNT < max_rank

    def draw_embeddings(deviation):
        means = normalize_rows(rng.normal(size=(CLASS_COUNT + 1, FEATURE_DIM)))
        direction = normalize_rows(rng.normal(size=FEATURE_DIM)) + 0.7 * means[0]
        shifted = means + shift * normalize_rows(direction)
        source, *others = (
            np.float32(centers[y] + deviation * rng.normal(size=(len(y), FEATURE_DIM)))
            for centers, y in ((means, labels), (shifted, shot_labels), (shifted, true_labels))
        )
        return source[in_source], *others, np.float32(means[:CLASS_COUNT])

    (source, shots, target, _), (*vlm_embeddings, text) = map(draw_embeddings, noise)
    source, shots = LabeledFeatures(source, labels[in_source]), LabeledFeatures(shots, shot_labels)
    inputs = LabelerInputs(CLASS_NAMES, target, source, shots)
    subset = subset or LABELER.select_vlm_subset(inputs, BUDGET)
    text = text if has_true_names else np.float32(rng.normal(size=text.shape))
    selected = (x[indices] for x, indices in zip(vlm_embeddings, subset, strict=True))
    return inputs._replace(vlm=VLMFeatures(subset, *selected, text)), true_labels


def compute_accuracies(inputs, true_labels):
    """Returns the source-only accuracy and the committee's, on the in-distribution samples."""
    labels, is_inlier = LABELER.infer_labels(inputs), true_labels != OOD_LABEL
    predictions = labels.diagnostics.source_only_labels, labels.probabilities.argmax(1)
    return [100 * float(np.mean((x == true_labels)[is_inlier])) for x in predictions]


@pytest.mark.parametrize("class_prior", [UNIFORM, LONG_TAIL, np.array([0, 1, 1, 0, 0, 0])], ids=str)
def test_domain_shift_is_corrected_under_any_label_shift(class_prior):
    accuracies = [compute_accuracies(*make_inputs(seed, class_prior)) for seed in range(4)]
    before, after = np.transpose(accuracies)
    assert (after >= before).all()
    assert after.mean() > max(before.mean() + 10, 90)


def test_single_class_target_is_not_split():
    cases = (make_inputs(seed, np.eye(CLASS_COUNT)[3], 0.5, (0.15, 0.1)) for seed in range(4))
    assert min(compute_accuracies(*case)[1] for case in cases) > 95


def test_imbalanced_source_keeps_the_accuracy_of_a_balanced_one():
    def compute_mean_accuracy(class_sizes):
        cases = (make_inputs(seed, class_sizes=class_sizes) for seed in range(4))
        return np.mean([compute_accuracies(*case)[1] for case in cases])

    assert compute_mean_accuracy([1, 1, 50, 1, 1, 1]) > compute_mean_accuracy([1] * 6) - 3 > 70


def test_one_large_class_does_not_lower_the_source_accuracy():
    inputs, _ = make_inputs(0, noise=(0.1, 0.1), class_sizes=[3, 3, 40, 3, 3, 3])
    assert LABELER.infer_labels(inputs).diagnostics.source_accuracy > 0.9


def test_duplicates_and_an_unvalidated_teacher_do_not_inflate_the_source_accuracy():
    inputs, _ = make_inputs(0, noise=(0.9, 0.9))
    indices = np.arange(SAMPLE_COUNT) // 2
    inputs = inputs._replace(
        source=LabeledFeatures(inputs.source.embeddings[indices], inputs.source.labels[indices]),
        vlm=inputs.vlm._replace(
            source=inputs.vlm.source[:CLASS_COUNT],
            subset=inputs.vlm.subset._replace(source=2 * np.arange(CLASS_COUNT)),
        ),
    )
    assert LABELER.infer_labels(inputs).diagnostics.source_accuracy < 0.5


def test_nearly_identical_embeddings_are_separated():
    inputs, true_labels = make_inputs(0)

    def shrink_spread(x):
        return 0.003 * x + 1

    source, vlm = inputs.source, inputs.vlm
    inputs = inputs._replace(
        source=source._replace(embeddings=shrink_spread(source.embeddings)),
        target=shrink_spread(inputs.target),
        vlm=vlm._replace(source=shrink_spread(vlm.source), target=shrink_spread(vlm.target)),
    )
    assert compute_accuracies(inputs, true_labels)[1] > 90


def test_zero_shot_teacher_counts_only_if_the_names_describe_the_source():
    with_true_names, with_random_names = (
        LABELER.infer_labels(make_inputs(0, has_true_names=x)[0]).diagnostics.teacher_agreement
        for x in (True, False)
    )
    assert with_true_names["names"] > 0.9 and "names" not in with_random_names


def test_ood_samples_are_detected_and_do_not_lower_the_accuracy():
    for seed in range(3):
        inputs, true_labels = make_inputs(seed, np.r_[UNIFORM, 2], noise=(0.15, 0.1))
        is_flagged = LABELER.infer_labels(inputs).ood_probability > 0.5
        assert is_flagged[true_labels == OOD_LABEL].mean() > 0.9
        assert is_flagged[true_labels != OOD_LABEL].mean() < 0.05
        assert compute_accuracies(inputs, true_labels)[1] > 98
        assert np.mean(LABELER.infer_labels(make_inputs(seed)[0]).ood_probability > 0.5) < 0.03


def test_correctness_probability_tracks_the_accuracy():
    easy, hard = make_inputs(0, noise=(0.15, 0.1)), make_inputs(0, noise=(0.8, 0.8))
    assert compute_accuracies(*easy)[1] > 98 and compute_accuracies(*hard)[1] < 65
    assert LABELER.infer_labels(easy[0]).correctness_probability.mean() > 0.9
    assert LABELER.infer_labels(hard[0]).correctness_probability.mean() < 0.7


def test_shots_identify_classes_that_differ_from_the_source():
    def compute_accuracy(shot_count):
        inputs, labels = make_inputs(
            0, noise=(0.15, 0.1), has_true_names=False, shot_count=shot_count
        )
        swap = np.array([1, 0, 2, 3, 4, 5])  # Two classes are swapped in the target.
        shots = inputs.shots._replace(labels=swap[inputs.shots.labels])
        return compute_accuracies(inputs._replace(shots=shots), swap[labels])[1]

    assert compute_accuracy(5 * CLASS_COUNT) > compute_accuracy(0) + 15


def test_samples_beyond_max_samples_are_labeled_by_their_neighbors(monkeypatch):
    inputs, true_labels = make_inputs(0, noise=(0.1, 0.1))
    monkeypatch.setattr(committee, "MAX_SAMPLES", 200)
    # No other test has this shape, so no trace with another MAX_SAMPLES is shared.
    inputs = inputs._replace(target=inputs.target[1:], vlm=None)
    assert compute_accuracies(inputs, true_labels[1:])[1] > 98


def test_rare_classes_beyond_max_samples_are_labeled(monkeypatch):
    monkeypatch.setattr(committee, "MAX_SAMPLES", 200)
    rng, source_labels = np.random.default_rng(0), np.arange(120) % CLASS_COUNT
    true_labels = np.r_[np.arange(400) % 2, np.arange(2, CLASS_COUNT).repeat(5)]
    means = np.eye(CLASS_COUNT, FEATURE_DIM, dtype=np.float32)
    source, target = (
        np.float32(means[y] + shift + rng.normal(0, 0.08, (len(y), FEATURE_DIM)))
        for y, shift in ((source_labels, 0), (true_labels, 0.05))
    )
    shots = LabeledFeatures(source[:0], source_labels[:0])
    inputs = LabelerInputs(CLASS_NAMES, target, LabeledFeatures(source, source_labels), shots)
    subset = LABELER.select_vlm_subset(inputs, 150)
    vlm = VLMFeatures(subset, source[subset.source], source[:0], target[subset.target], means)

    labels = LABELER.infer_labels(inputs._replace(vlm=vlm))

    assert set(true_labels[subset.target]) == set(range(CLASS_COUNT))
    np.testing.assert_array_equal(labels.probabilities.argmax(1), true_labels)
    assert labels.ood_probability[400:].max() < 0.5


def test_covering_sample_adds_only_rare_classes_in_at_most_a_quarter():
    labels = np.r_[np.zeros(100, int), np.arange(1, 4).repeat(10)]
    scores = np.eye(4)[labels] * np.linspace(1, 1.5, 130)[:, None]
    sample = jax.jit(select_covering_sample, static_argnums=1)(scores, 24, np.array([50]))
    assert sample.tolist() == [*range(17), 50, 108, 109, 118, 119, 128, 129]


def test_100_000_samples_need_under_a_gigabyte():
    source, shots = (
        LabeledFeatures(jax.ShapeDtypeStruct((n, 384), "f4"), jax.ShapeDtypeStruct((n,), "i4"))
        for n in (100_000, 0)
    )
    arguments = LABELER._get_arguments(LabelerInputs(CLASS_NAMES, source.embeddings, source, shots))
    program = committee._infer_labels.lower(*arguments, None).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1e9


def test_without_the_vlm_no_class_absorbs_similar_ones():
    def make_similar_classes(seed):
        rng, labels = np.random.default_rng(seed), np.arange(SAMPLE_COUNT) % CLASS_COUNT
        means = normalize_rows(rng.normal(size=(CLASS_COUNT, FEATURE_DIM)))
        means[1:3] = means[0] + 0.2 * means[1:3]
        shifted = means.copy()
        shifted[:3] += 0.15 * normalize_rows(means[0] - means[1:3].mean(0))
        source, target = (
            np.float32(x[labels] + rng.normal(0, 0.1, (SAMPLE_COUNT, FEATURE_DIM)))
            for x in (means, shifted)
        )
        shots = LabeledFeatures(source[:0], labels[:0])
        return LabelerInputs(CLASS_NAMES, target, LabeledFeatures(source, labels), shots), labels

    before, after = np.mean([compute_accuracies(*make_similar_classes(n)) for n in range(4)], 0)
    assert after > before - 5  # The class means alone lose 10.


def test_small_source_is_interleaved_in_every_class():
    labels, source_ids = np.arange(100) % 2, np.arange(100) // 94
    order = jax.jit(interleave_by_class)(labels, source_ids)
    assert np.bincount((2 * labels + source_ids)[order[:12]]).tolist() == [3, 3, 3, 3]


def test_vlm_subset_covers_every_class_within_the_budget():
    inputs, _ = make_inputs(0, class_sizes=[1, 1, 50, 1, 1, 1])
    subset = inputs.vlm.subset
    assert sum(map(len, subset)) == BUDGET
    assert len(set(subset.target.tolist())) == len(subset.target)
    assert set(inputs.source.labels[subset.source]) == set(range(CLASS_COUNT))


def test_appended_samples_do_not_change_the_redundancy_of_earlier_ones():
    compute_redundancy = jax.jit(subset_selection.compute_redundancy)
    x = np.float32(np.random.default_rng(0).normal(size=(50, 8)))
    x -= x.mean(0)
    extended = np.asarray(compute_redundancy(np.r_[x, x[:1], -x[:1]]))  # The mean is unchanged.
    np.testing.assert_allclose(extended[:50], compute_redundancy(x), atol=1e-5)
    assert extended[50] == pytest.approx(1, abs=1e-5)


def test_leave_one_out_scores_match_a_probe_fitted_without_the_sample():
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(12, 4)), np.eye(3)[[0] * 6 + [1] * 4 + [2] * 2]
    weights = np.asarray(jax.jit(probes.compute_balanced_weights)(labels), float)
    ridge = 3e-3 * np.sum(weights[:, None] * (x - weights @ x) ** 2) * np.diag([1, 1, 1, 1, 0])
    design, y = np.c_[x, np.ones(12)], labels - 1 / 3

    def score_held_out(index):
        weighted = design.T * weights * (np.arange(12) != index)
        return design[index] @ np.linalg.solve(weighted @ design + ridge, weighted @ y)

    probe = jax.jit(probes.fit_ridge_probe)(probes.FeatureView(x, labels, x[:0]))
    expected = [*map(score_held_out, range(12))]
    np.testing.assert_allclose(probe.leave_one_out_scores, expected, atol=1e-4)


def test_vlm_that_has_not_learned_the_source_loses_its_weight():
    accuracies = []
    for seed in range(3):
        inputs, true_labels = make_inputs(seed, noise=(0.2, 30), has_true_names=False)
        assert "large" not in LABELER.infer_labels(inputs).diagnostics.teacher_agreement
        accuracies.append(compute_accuracies(inputs, true_labels)[1])
    assert min(accuracies) > 95


@pytest.mark.parametrize("class_prior", [UNIFORM, np.array([0, 1, 1, 0, 0, 0])], ids=str)
def test_limited_adaptation_reverts_a_swap_but_splits_no_class(class_prior):
    inputs, true_labels = make_inputs(0, class_prior, 0.5, (0.15, 0.1))

    def compute_accuracy(labels):
        p = LABELER.limit_adaptation(inputs, PseudoLabels(np.float32(np.eye(CLASS_COUNT)[labels])))
        return np.mean(p.argmax(1) == true_labels)

    assert compute_accuracy(true_labels) > 0.97
    assert compute_accuracy(np.array([0, 2, 1, 3, 4, 5])[true_labels]) > 0.9


def test_ood_samples_beside_one_diffuse_class_of_three_are_not_confident():
    rng, axes = np.random.default_rng(0), np.eye(FEATURE_DIM)
    labels = np.arange(SAMPLE_COUNT) % 3

    def draw_embeddings():  # Class 0 has five subclasses, so its mean is nearest to the origin.
        x = axes[labels] + 1.2 * axes[rng.integers(3, 8, SAMPLE_COUNT)] * (labels == 0)[:, None]
        return np.float32(x + rng.normal(0, 0.08, x.shape))

    source, target = LabeledFeatures(draw_embeddings(), labels), draw_embeddings()
    is_ood = np.arange(SAMPLE_COUNT) % 5 < 2
    target[is_ood] = rng.normal(0, 0.2, (is_ood.sum(), FEATURE_DIM)) + 0.05 * axes[0]
    inputs = LabelerInputs(("a", "b", "c"), target, source, None)
    pseudo_labels = PseudoLabels(np.eye(3)[np.where(is_ood, 0, labels)], np.zeros(SAMPLE_COUNT))

    ood_probability = resemblance.estimate_ood_probability(inputs, pseudo_labels, 0)

    assert np.mean(ood_probability[is_ood] > 0.2) > 0.8 and ood_probability[~is_ood].max() < 0.05

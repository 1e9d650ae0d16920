"""Simulates labeling sessions and audits. Annotations correct the posterior, with no training."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.answers.user import SimulatedUser
from biat_tsc.annotations.annotation import TargetAnnotations
from biat_tsc.annotations.audit import estimate_accuracy, select_threshold
from biat_tsc.annotations.posteriors import split_posterior
from biat_tsc.inference.predictions import build_predictions
from biat_tsc.labeling.active_learner import (
    DEFAULT_AUDIT_SIZE,
    ROUND_SIZE,
    ActiveLearner,
    CorrectedModel,
)
from biat_tsc.runs.directory import RunDirectory

ANNOTATION_COUNTS, SESSION_COUNT, AUDIT_COUNT = range(0, 101, ROUND_SIZE), 10, 200
CANDIDATE_FRACTION = 0.7  # Of the images. Each session draws its own, so that sessions differ.

type Indices = list[int] | np.ndarray
# Its last argument holds the unannotated candidates, in random order.
type Strategy = Callable[[ActiveLearner, CorrectedModel, TargetAnnotations, np.ndarray], Indices]


def select_suggested(
    learner: ActiveLearner,
    view: CorrectedModel,
    annotations: TargetAnnotations,
    candidates: np.ndarray,
) -> Indices:
    excluded = np.setdiff1d(range(len(annotations.labels)), candidates).tolist()
    return learner.select_queries(view, annotations, ROUND_SIZE, excluded)


STRATEGIES: dict[str, Strategy] = {
    "suggest": select_suggested,
    "least confidence": lambda _, view, __, x: x[
        np.argsort(view.predictions.confidence[x])[:ROUND_SIZE]
    ],
    "random": lambda _, __, ___, candidates: candidates[:ROUND_SIZE],
}


def open_run(user: SimulatedUser, run: Path) -> tuple[ActiveLearner, np.ndarray]:
    """Returns the run's active learner, and the true class index of each target image."""
    learner = ActiveLearner(RunDirectory(run))
    labels = map(user.get_true_label, learner.snapshot.names)
    return learner, np.array([*map(user.classes.index, labels)])


def reveal_labels(annotations: TargetAnnotations, indices: Indices, true: np.ndarray) -> np.ndarray:
    """Returns `annotations.labels` with the `true` labels at `indices` and their duplicates."""
    labels = annotations.labels.copy()
    for index in indices:
        labels[annotations.digests == annotations.digests[index]] = true[index]
    return labels


def simulate_session(
    learner: ActiveLearner, true: np.ndarray, select_queries: Strategy, seed: int
) -> Iterator[tuple[float, float]]:
    """Yields the accuracy and its estimate after each of `ANNOTATION_COUNTS`."""
    annotations = learner.load_annotations()
    order = np.random.default_rng(seed).permutation(len(true))
    candidates = order[: round(CANDIDATE_FRACTION * len(true))]
    for _ in ANNOTATION_COUNTS:
        view = learner.correct_model(annotations)
        predictions = view.predictions.apply_annotations(annotations.labels)
        yield 100 * float(np.mean(predictions.labels == true)), predictions.estimated_accuracy
        candidates = candidates[~annotations.is_annotated[candidates]]
        queries = select_queries(learner, view, annotations, candidates)
        annotations = replace(annotations, labels=reveal_labels(annotations, queries, true))


def simulate_strategies(user: SimulatedUser) -> dict[str, np.ndarray]:
    """Returns each strategy's mean accuracy after each of `ANNOTATION_COUNTS`."""
    run, seeds = open_run(user, user.initial_run), range(SESSION_COUNT)
    return {
        name: np.mean([[*simulate_session(*run, strategy, seed)] for seed in seeds], 0)[:, 0]
        for name, strategy in STRATEGIES.items()
    }


def measure_estimate_error(user: SimulatedUser, count: int) -> float:
    """Returns the estimate's mean absolute error after `count` annotations, over all sessions."""
    run, index = open_run(user, user.initial_run), ANNOTATION_COUNTS.index(count)
    sessions = (simulate_session(*run, select_suggested, seed) for seed in range(SESSION_COUNT))
    return float(np.mean([np.ptp(next(islice(session, index, None))) for session in sessions]))


def simulate_audits(user: SimulatedUser, run: Path) -> dict[str, float | None]:
    """Annotated images are correct by definition, so they do not count as accepted."""
    learner, true = open_run(user, run)
    initial, rng = learner.load_annotations(), np.random.default_rng(0)
    probabilities, ood_probability = split_posterior(learner.snapshot.posterior)
    predictions = build_predictions(probabilities).apply_ood_probability(ood_probability, 0)
    precision = learner.precision
    covers, widths, accepted_fractions, meets_precision = [], [], [], []
    for _ in range(AUDIT_COUNT):
        sample = rng.choice(
            np.flatnonzero(~initial.is_annotated), DEFAULT_AUDIT_SIZE, replace=False
        ).tolist()
        labels = reveal_labels(initial, sample, true)
        audit_sample = dict.fromkeys(sample, int(initial.is_annotated.sum()))
        annotations = replace(initial, labels=labels, audit_sample=audit_sample)
        is_correct = predictions.apply_annotations(labels).labels == true
        result = estimate_accuracy(predictions.labels, annotations)
        assert result
        low, high = result.interval
        covers.append(low - 1e-9 <= 100 * is_correct.mean() <= high + 1e-9)
        widths.append(high - low)
        cutoff = select_threshold(
            predictions.labels,
            predictions.confidence,
            annotations,
            precision,
            learner.snapshot.threshold,
        )
        is_accepted = (predictions.confidence >= cutoff)[~annotations.is_annotated]
        if is_accepted.any():
            accepted_fractions.append(is_accepted.mean())
            meets_precision.append(
                is_correct[~annotations.is_annotated][is_accepted].mean() >= precision
            )
    return {
        "covers": 100 * float(np.mean(covers)),
        "width": float(np.mean(widths)),
        "accepts any": 100 * len(meets_precision) / AUDIT_COUNT,
        "accepted": 100 * float(np.mean(accepted_fractions)) if accepted_fractions else None,
        "meets the precision": 100 * float(np.mean(meets_precision)) if meets_precision else None,
    }

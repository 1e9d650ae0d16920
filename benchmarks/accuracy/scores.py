"""Scores of a run against its test labels, and those of other libraries on the same features."""

from typing import Any

import numpy as np
import skada
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

from biat_tsc.data.dataset import UNLABELED
from biat_tsc.features.extraction import FeatureSplits
from biat_tsc.features.table import FeatureDataset
from biat_tsc.pipelines.results import Outcome
from biat_tsc.runs.predictions import ACCEPT, UNKNOWN

BIN_COUNT = 15
ADAPTERS = {
    "CORAL": skada.CORALAdapter,
    "subspace alignment": lambda: skada.SubspaceAlignmentAdapter(n_components=32),
    "entropic OT": lambda: skada.EntropicOTMappingAdapter(reg_e=0.05),
}


def get_target_labels(splits: FeatureSplits) -> np.ndarray:
    """Returns the test label of each target image, or `UNLABELED` for an OOD image."""
    by_digest = dict(zip(splits.test.digests, splits.test.labels, strict=True))
    return np.array([by_digest.get(digest, UNLABELED) for digest in splits.target.digests])


def score_calibration(outcome: Outcome) -> dict[str, Any]:
    """Returns the estimated accuracy, the calibration error and the statuses, in percent."""
    predictions, true_labels = outcome.predictions, get_target_labels(outcome.experiment.splits)
    is_correct, status = predictions.labels == true_labels, np.asarray(predictions.status)
    bins = np.minimum(predictions.confidence * BIN_COUNT, BIN_COUNT - 1).astype(int)
    gaps = np.bincount(bins, predictions.confidence - is_correct)
    accepted = status == ACCEPT
    return {
        "estimate": outcome.results["estimated_accuracy"],
        "verdict": outcome.results["verdict"],
        "calibration error": 100 * np.abs(gaps).sum() / len(true_labels),
        "accepted": 100 * accepted.mean(),
        "of which correct": 100 * is_correct[accepted].mean() if accepted.any() else None,
        "unknown": 100 * np.mean(status == UNKNOWN),
    }


def score_ood_detection(outcome: Outcome) -> dict[str, float]:
    predictions, true_labels = outcome.predictions, get_target_labels(outcome.experiment.splits)
    is_ood, is_flagged = true_labels == UNLABELED, np.asarray(predictions.status) == UNKNOWN
    return {
        "accuracy on the known": outcome.results["accuracy"],
        "AUROC": 100 * roc_auc_score(is_ood, predictions.unknown),
        "H-score": compute_h_score(
            np.where(is_flagged, UNLABELED, predictions.labels), true_labels, UNLABELED
        ),
    }


def compute_h_score(labels: np.ndarray, true_labels: np.ndarray, ood_label: Any) -> float:
    """Returns the harmonic mean of the known classes' mean recall and the OOD recall."""
    recalls = {
        label: np.mean(labels[true_labels == label] == label) for label in np.unique(true_labels)
    }
    ood_recall = recalls.pop(ood_label)
    known_recall = np.mean([*recalls.values()])
    return float(200 * known_recall * ood_recall / (known_recall + ood_recall))


def score_logistic_regression(splits: FeatureSplits) -> float:
    """Returns the accuracy of logistic regression on the backbone's embeddings."""
    model = _create_regression().fit(_normalize_features(splits.source), splits.source.labels)
    return _compute_accuracy(model.predict(_normalize_features(splits.target)), splits)


def score_baselines(splits: FeatureSplits) -> dict[str, float]:
    """Scores logistic regression, alone and after each of skada's adapters."""
    source, target, labels = (
        _normalize_features(splits.source),
        _normalize_features(splits.target),
        splits.source.labels,
    )
    accuracies = {"logistic regression": score_logistic_regression(splits)}
    domains = np.repeat([1, -1], [len(source), len(target)])
    x, y = np.vstack([source, target]), np.r_[labels, np.full(len(target), -1)]
    for name, adapter in ADAPTERS.items():
        pipeline = skada.make_da_pipeline(adapter(), _create_regression()).fit(
            x, y, sample_domain=domains
        )
        predicted = pipeline.predict(target, sample_domain=domains[len(source) :])
        accuracies[name] = _compute_accuracy(predicted, splits)
    return accuracies


def _normalize_features(dataset: FeatureDataset) -> np.ndarray:
    return normalize(dataset.take().astype(float))


def _create_regression() -> LogisticRegression:
    return LogisticRegression(C=100, max_iter=1000)


def _compute_accuracy(predicted: np.ndarray, splits: FeatureSplits) -> float:
    true_labels = get_target_labels(splits)
    return 100 * np.mean((predicted == true_labels)[true_labels >= 0])

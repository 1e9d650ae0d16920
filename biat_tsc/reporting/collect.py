"""Computes the contents of report.json, whose size does not grow with the data, and its t-SNE."""

from dataclasses import replace

import numpy as np

from biat_tsc.config.data_paths import split_paths
from biat_tsc.config.fields import InputKind, get_input_kind
from biat_tsc.features.table import FeatureDataset
from biat_tsc.models import RANDOM_WEIGHTS
from biat_tsc.models.network import Weights
from biat_tsc.pipelines.results import Outcome
from biat_tsc.reporting.report_data import Projection, ReportData, hash_results
from biat_tsc.reporting.thumbnails import ThumbnailSelector, render_adversarial_examples
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.runs.target_snapshot import build_manifest
from biat_tsc.training.evaluation import REPORT_SAMPLE_SIZE, get_pass_size
from biat_tsc.utils import devices
from biat_tsc.utils.parallel import get_cpu_count, limit_blas_threads, prefetch_map

PERPLEXITY = 30
TSNE_STEPS, EXAGGERATED_STEPS = 200, 50

# A description of the features, their values, and each row's domain or class.
type FeatureSample = tuple[str, np.ndarray, np.ndarray]


def collect_report_data(outcome: Outcome, directory: RunDirectory) -> ReportData | None:
    """Returns the data on the leader, and None on other hosts. All hosts must call it."""
    samples, label_kind = _sample_features(outcome)
    splits, predictions = outcome.experiment.splits, outcome.predictions
    if not devices.is_leader():
        return None
    config = outcome.experiment.config
    manifest = build_manifest(splits.target) if get_input_kind(config) is InputKind.IMAGES else {}
    selector = ThumbnailSelector(splits, predictions, manifest, config.data.resize)
    diagnostics = outcome.diagnostics
    labels = {"predicted": predictions.labels[selector.is_inlier]}
    source_only = diagnostics.source_only_labels if diagnostics else None
    if source_only is not None:
        labels["before"] = source_only[selector.is_inlier]
    labels |= {"source": splits.whole_source.labels, "test": splits.test.labels}
    counts = {k: np.bincount(x, minlength=len(splits.classes)) for k, x in labels.items()}
    data = ReportData(
        stamp=hash_results(directory),
        layouts=_project_samples(samples),
        classes_are=label_kind,
        counts={name: values.tolist() for name, values in counts.items()},
        gallery=selector.select_extremes(counts["predicted"]) if selector.has_images else {},
        adversarial=render_adversarial_examples(outcome),
    )
    if source_only is not None:
        data["changes"] = selector.summarize_changes(source_only)
    if diagnostics and selector.has_images:
        data["review"] = selector.select_review_images()
        data["unknown"] = selector.select_ood_images()
    return data


def _sample_features(outcome: Outcome) -> tuple[dict[str, FeatureSample], str]:
    """Returns the features to project by figure, and "true" or "predicted" for their classes."""
    experiment, selection = outcome.experiment, outcome.checkpoint.selection
    splits, network = experiment.splits, experiment.network
    # Fewer samples if a forward pass is slow, as for photographs on a CPU.
    size = min(REPORT_SAMPLE_SIZE, 16 * get_pass_size(splits.source.table.row.size))
    uses_test_labels = 2 * len(splits.test) >= min(size, len(splits.target))
    source = splits.source.take_first(size // 2)
    target = (splits.test if uses_test_labels else splits.target).take_first(size)
    ids = splits.source_ids
    source_ids = np.zeros(len(source), int) if ids is None else ids[: len(source)]
    target_id = len(split_paths(experiment.config.data.source))
    # All sources of an earlier run appear under its name.
    domains = np.r_[
        np.minimum(source_ids, target_id - 1), np.full(min(len(target), size // 2), target_id)
    ]

    def compute_features(weights: Weights, dataset: FeatureDataset) -> np.ndarray:
        output = experiment.evaluator.compute_outputs(weights, dataset, ["features"])
        return np.asarray(output.features)

    def compute_initial_features(dataset: FeatureDataset) -> np.ndarray:
        if is_pretrained or (
            network.backbone.is_empty and not experiment.config.model.cache_frozen
        ):
            return initial_evaluator.compute_embeddings(weights, dataset)
        inputs = dataset.take().reshape(len(dataset), dataset.table.row.size)
        return inputs[:, :: 1 + dataset.table.row.size // 4096]

    output, pretrained = selection.classifiers["output"], experiment.load_pretrained()
    weights = output | {"backbone": pretrained or {}}  # Without adapters, LoRA runs its base.
    is_pretrained = pretrained or experiment.base_weights
    # The copy has its own evaluator, so the run's cached outputs are not evicted.
    initial_evaluator = replace(experiment).evaluator
    initial_description = "the pretrained backbone's features"
    if experiment.encoder.origin == RANDOM_WEIGHTS:
        initial_description = "the network's input"
    if outcome.inputs.metadata.fine_tuned:
        initial_description = "the fine-tuned backbone's features"
    if get_input_kind(experiment.config) is InputKind.EMBEDDINGS:
        initial_description = "the given embeddings"
    classes = target.labels if uses_test_labels else outcome.predictions.labels[: len(target)]
    initial = [compute_initial_features(x) for x in (source, target.take_first(size // 2))]
    samples = {"before": (initial_description, np.vstack(initial), domains)}
    # Logits, or a layer fitted to pseudo-labels, show clusters whatever the accuracy.
    if network.backbone.is_empty and (outcome.diagnostics or not network.bottleneck.width):
        samples["output"] = initial_description, compute_initial_features(target), classes
    else:
        final_description = "the head's input"
        learned = {k: compute_features(w, target) for k, w in sorted(selection.classifiers.items())}
        after = [compute_features(output, source), learned["output"][: size // 2]]
        samples["after"] = final_description, np.vstack(after), domains
        samples |= {name: (final_description, x, classes) for name, x in learned.items()}
    if not len(source):
        samples = {name: x for name, x in samples.items() if name not in ("before", "after")}
    return samples, "true" if uses_test_labels else "predicted"


def _project_samples(samples: dict[str, FeatureSample]) -> dict[str, Projection]:
    def project_sample(sample: FeatureSample) -> Projection:
        description, features, groups = sample
        points = compute_tsne(features).astype(float)
        points *= 100 / (np.abs(points).max() or 1)
        return Projection(of=description, points=points.round(1).tolist(), groups=groups.tolist())

    with limit_blas_threads():
        projections = prefetch_map(project_sample, samples.values(), get_cpu_count())
        return dict(zip(samples, projections, strict=True))


def compute_tsne(features: np.ndarray) -> np.ndarray:
    """Projects features onto the plane by exact t-SNE (van der Maaten and Hinton, 2008).

    For hundreds of points, the exact gradient takes less time than importing scikit-learn.

    Args:
        features: Shape (N, D). Rows are compared by cosine distance.

    Returns:
        Shape (N, 2).
    """
    x = features.astype(np.float32)
    x /= np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)
    x -= x.mean(0)
    gram = x @ x.T
    y = _compute_principal_components(gram)
    if len(x) < 5:
        return y
    p = _compute_affinities(gram)
    velocity, gains, ones = np.zeros_like(y), np.ones_like(y), np.ones((len(y), 1), np.float32)
    for step in range(TSNE_STEPS):
        exaggeration, momentum = (6, 0.5) if step < EXAGGERATED_STEPS else (1, 0.8)
        squares = np.sum(y * y, 1, keepdims=True)
        kernel = np.hstack([squares + 1, ones, -2 * y]) @ np.hstack([ones, squares, y]).T
        np.reciprocal(kernel, out=kernel)  # 1 / (1 + ‖yᵢ − yⱼ‖²)
        force = kernel * (-1 / (exaggeration * (kernel.sum() - len(y))))
        force += p
        force *= kernel
        force_sums = force @ np.hstack([y, ones])
        gradient = 4 * exaggeration * (force_sums[:, 2:] * y - force_sums[:, :2])
        gains = np.where(gradient * velocity < 0, gains + 0.2, np.maximum(0.8 * gains, 0.01))
        velocity = momentum * velocity - len(y) / (4 * exaggeration) * gains * gradient
        y += velocity
    return y


def _compute_principal_components(gram: np.ndarray) -> np.ndarray:
    """Runs PCA by power iteration. This start is deterministic and keeps the global structure."""
    y = np.random.default_rng(0).standard_normal((len(gram), 2), np.float32)
    for _ in range(10 if len(gram) > 2 else 0):
        y = np.linalg.qr(gram @ y)[0]
    return 0.01 * y


def _compute_affinities(gram: np.ndarray) -> np.ndarray:
    """Returns Gaussian affinities over the nearest neighbors, bisected to the perplexity."""
    count = len(gram)
    distances = gram.diagonal() - 2 * gram  # Up to a constant for each row.
    np.fill_diagonal(distances, np.inf)
    nearest = np.argsort(distances, 1)[:, : min(3 * PERPLEXITY, max(count // 3, 4))]
    distances = np.take_along_axis(distances, nearest, 1)
    distances -= distances[:, :1]
    log_precision = np.full((count, 1), 5, np.float32)
    for stride in 0.5 ** np.arange(-3, 10, dtype=np.float32):
        energy = np.minimum(np.exp(log_precision) * distances, 30)
        weights = np.exp(-energy)
        total = weights.sum(1, keepdims=True)
        entropy = np.log(total) + np.sum(weights * energy, 1, keepdims=True) / total
        log_precision += np.where(entropy > np.log(nearest.shape[1] / 3), stride, -stride)
    p = np.zeros_like(gram)
    np.put_along_axis(p, nearest, weights / total, 1)
    return (p + p.T) / (2 * count)

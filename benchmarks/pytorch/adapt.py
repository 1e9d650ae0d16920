"""The baseline for `adapt` and `predict`: DINOv2 from transformers, then skada's CORAL."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor
from transformers import Dinov2Model

from benchmarks.embedding import time_images
from benchmarks.pytorch.data import (
    WORKERS,
    FileDataset,
    Images,
    make_loader,
    read_class_directories,
)
from benchmarks.pytorch.setups import Setup
from benchmarks.timing import dispatch_task


class Embedder:
    def __init__(self, config: ConfigDict, setup: Setup, device: str):
        self.data, self.device, self.dtype = config.data, device, getattr(torch, setup.precision)
        model: Any = Dinov2Model.from_pretrained(config.model.weights, dtype=self.dtype)
        self.model = model.to(device)
        self.batch_size, self.workers = 32, WORKERS
        if setup.tuned:  # A CPU is fastest if a batch fits its cache, and has no spare cores.
            cores = min(os.cpu_count() or 1, 16)
            self.batch_size, self.workers = (128, cores) if device == "cuda" else (4, cores // 4)
        if setup.compile:
            self.model.compile(mode=setup.compile)

    @torch.inference_mode()
    def __call__(self, images: Images) -> Tensor:
        files = FileDataset(images, self.data, training=False)
        workers = self.workers if len(files) > self.batch_size else 0
        features = [
            self.model(x.to(self.device, self.dtype)).pooler_output.float().clone()
            for x, _ in make_loader(files, self.batch_size, workers)
        ]
        return torch.cat(features).cpu()


def adapt_head(config: dict, setup: list, device: str, workdir: str) -> dict[str, Any]:
    os.environ["POT_BACKEND_DISABLE_JAX"] = "1"  # Otherwise skada would import JAX.
    from skada import CORALAdapter, make_da_pipeline
    from sklearn.linear_model import LogisticRegression

    embedder = Embedder(ConfigDict(config), Setup(*setup), device)
    source, target = (read_class_directories(config["data"][role]) for role in ("source", "target"))
    source_features, target_features = embedder(source).numpy(), embedder(target).numpy()
    domains = np.repeat([1, -1], [len(source.paths), len(target.paths)])
    labels = np.concatenate([source.labels, np.full(len(target.paths), -1)])  # skada's "unknown".
    pipeline = make_da_pipeline(CORALAdapter(), LogisticRegression(max_iter=1000))
    pipeline.fit(np.concatenate([source_features, target_features]), labels, sample_domain=domains)

    coral, classifier = (step.get_estimator() for _, step in pipeline.steps)
    Path(workdir).mkdir(exist_ok=True)
    bias = classifier.intercept_ - classifier.coef_ @ coral.mean_target_
    np.savez(Path(workdir, "head.npz"), weight=classifier.coef_, bias=bias)
    return {"accuracy": 100 * np.mean(pipeline.predict(target_features) == target.labels.numpy())}


def time_embedding(
    config: dict, setup: list, device: str, files: list[str], seconds: float
) -> dict:
    embedder = Embedder(ConfigDict(config), Setup(*setup), device)
    dummy_labels = torch.zeros(len(files))
    return time_images(lambda paths: embedder(Images(paths, dummy_labels)), files, seconds)


def predict_labels(
    config: dict, setup: list, device: str, workdir: str, images: str
) -> dict[str, Any]:
    """Classifies a file or class directories. The head is linear, so skada is not needed."""
    paths = [Path(images)] if Path(images).is_file() else read_class_directories(images).paths
    embedder = Embedder(ConfigDict(config), Setup(*setup), device)
    features = embedder(Images(paths, torch.zeros(len(paths)))).numpy()
    with np.load(Path(workdir, "head.npz")) as head:
        labels = (features @ head["weight"].T + head["bias"]).argmax(1)
    return {"class_counts": np.bincount(labels).tolist()}


if __name__ == "__main__":
    dispatch_task(globals())

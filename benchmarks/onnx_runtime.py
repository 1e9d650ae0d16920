"""The baseline that serves transformers' DINOv2 in ONNX Runtime, without PyTorch."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.embedding import time_images
from benchmarks.timing import dispatch_task

MEAN, STD = np.array([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)], np.float32)


class Embedder:
    def __init__(self, graph: str, batch_size: int, shared: bool):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        cores, options = os.cpu_count() or 1, onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads, self.workers = (cores, 1) if shared else (1, cores)
        self.session, self.batch_size = onnxruntime.InferenceSession(graph, options), batch_size
        self.size = self.session.get_inputs()[0].shape[2:]

    def __call__(self, paths: list[Path]) -> np.ndarray:
        batches = batched(paths, self.batch_size)
        with ThreadPoolExecutor(self.workers) as executor:
            return np.concatenate(list(executor.map(self.embed_batch, batches)))

    def embed_batch(self, paths: tuple[Path, ...]) -> np.ndarray:
        x = (np.array([*map(self.decode_image, paths)], "f4") / 255 - MEAN) / STD
        return self.session.run(["features"], {"pixels": x.transpose(0, 3, 1, 2)})[0]

    def decode_image(self, path: Path) -> Image.Image:
        image = Image.open(path)
        image.draft(None, self.size)
        return image.convert("RGB").resize(self.size, Image.Resampling.BILINEAR)


def time_embedding(graph: str, serving: list, files: list[str], seconds: float) -> dict[str, Any]:
    return time_images(Embedder(graph, *serving), files, seconds)


def predict_labels(graph: str, serving: list, workdir: str, images: str) -> dict[str, Any]:
    """Uses the linear head that the PyTorch baseline adapted."""
    paths = [Path(images)] if Path(images).is_file() else sorted(Path(images).glob("*/*"))
    features = Embedder(graph, *serving)(paths)
    with np.load(Path(workdir, "head.npz")) as head:
        labels = (features @ head["weight"].T + head["bias"]).argmax(1)
    return {"class_counts": np.bincount(labels).tolist()}


if __name__ == "__main__":
    dispatch_task(globals())

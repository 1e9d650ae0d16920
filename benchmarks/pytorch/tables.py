"""A sweep in tuned PyTorch. Its runs share one process, and so their compiled code."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from ml_collections import ConfigDict
from torch import Tensor, nn

from benchmarks.pytorch import data, train
from benchmarks.pytorch.biat import BiAT
from benchmarks.pytorch.networks import SGD, Batch
from benchmarks.pytorch.tsc import Classifier
from benchmarks.timing import dispatch_task


class SourceOnly(nn.Module):
    def __init__(self, config: ConfigDict, class_count: int, fused: bool):
        super().__init__()
        self.output = Classifier(config, class_count)
        self.optimizer = SGD(self.output, config.optimizer, fused)

    def step(self, batch: Batch, step: int) -> None:
        self.accumulate_gradients(batch)
        self.optimizer.apply_gradients(step)

    def accumulate_gradients(self, batch: Batch) -> None:
        F.cross_entropy(self.output(batch.source), batch.source_labels).backward()


class AblatedBiAT(BiAT):
    def compute_evat_loss(self, x: Tensor, direction: Tensor) -> Tensor:
        """Like ours, it skips the passes if the weight is 0."""
        return (
            super().compute_evat_loss(x, direction)
            if self.settings.evat_weight
            else 0 * self.head.weight[0, 0]
        )


class SharedImages(data.ResidentLoader):
    """An image is decoded once for all the runs, and cached features can be scored."""

    decoded: ClassVar[dict[Path, np.ndarray]] = {}

    def decode_image(self, path: Path) -> np.ndarray:
        if path not in self.decoded:
            self.decoded[path] = super().decode_image(path)
        return self.decoded[path]

    def iterate_test_batches(self, size: int) -> Iterator[Tensor]:
        return (
            iter(self.inputs.split(512))
            if self.inputs.ndim == 2
            else super().iterate_test_batches(size)
        )


def run_sweep(configs: list[dict], setup: list, device: str) -> dict[str, Any]:
    train.METHODS |= {"supervised": SourceOnly, "biat": AblatedBiAT}
    data.ResidentLoader = SharedImages  # type: ignore[misc]
    torch._dynamo.config.recompile_limit = 1000  # Past it, a step would quietly run eagerly.
    return {
        "accuracy": statistics.mean(
            train.run_training(c, setup, device)["accuracy"] for c in configs
        )
    }


if __name__ == "__main__":
    dispatch_task(globals())

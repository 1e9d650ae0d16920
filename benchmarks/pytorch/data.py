"""Endless training batches: loaded as in the published code, or tuned for speed."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from ml_collections import ConfigDict
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler, TensorDataset

from benchmarks.pytorch.networks import WIDTHS, Batch

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
WORKERS = 3  # For each loader, as in MME's code.

type Stream = Iterator[tuple[Tensor, Tensor]]  # Of inputs and labels.


class Images(NamedTuple):
    paths: list[Path]
    labels: Tensor


def read_class_directories(root: str | Path) -> Images:
    paths = sorted(Path(root).glob("*/*"))
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    return Images(paths, torch.from_numpy(labels))


def load_splits(data: ConfigDict) -> tuple[Images, Images, Images]:
    """Returns the source, the first `data.shots` target images of each class, and the rest."""
    paths, labels = read_class_directories(data.target)
    is_shot = torch.arange(len(labels)) - torch.searchsorted(labels, labels) < data.shots
    shots, target = (
        Images([paths[n] for n in mask.nonzero()], labels[mask]) for mask in (is_shot, ~is_shot)
    )
    return read_class_directories(data.source), shots, target


def create_features(images: Images, config: ConfigDict) -> Tensor:
    """Returns random features, since a step's time does not depend on their values."""
    return torch.randn(len(images.paths), WIDTHS[config.model.backbone]).relu()


class FileDataset(Dataset):
    """Decodes and transforms an image on every access."""

    def __init__(self, images: Images, data: ConfigDict, training: bool):
        from torchvision import transforms as T

        crop = T.RandomCrop(data.crop)
        if data.augment == "resized_crop":
            crop = T.RandomResizedCrop(data.crop, scale=(data.min_crop_area, 1))
        augment = [crop, T.RandomHorizontalFlip(0.5 * data.flip)]
        self.images = images
        self.transform = T.Compose(
            [
                T.Resize((data.resize, data.resize)),
                *(augment if training else [T.CenterCrop(data.crop)]),
                T.ToTensor(),
                T.Normalize(MEAN, STD),
            ]
        )

    def __len__(self) -> int:
        return len(self.images.paths)

    def __getitem__(self, n: int) -> tuple[Tensor, Tensor]:
        image = Image.open(self.images.paths[n]).convert("RGB")
        return self.transform(image), self.images.labels[n]


class StockLoader:
    """Pillow in loader workers. Unlike in the published code, they are never restarted."""

    def __init__(self, images: Images, config: ConfigDict, device: str):
        self.images, self.config, self.device = images, config, device

    def iterate_training_batches(self, size: int) -> Stream:
        dataset: Any = FileDataset(self.images, self.config.data, training=True)
        workers = WORKERS
        if self.config.model.freeze == "all":
            dataset = TensorDataset(create_features(self.images, self.config), self.images.labels)
            workers = 0
        sampler = RandomSampler(dataset, num_samples=1 << 40)
        for x, labels in make_loader(dataset, size, workers, sampler):
            yield x.to(self.device), labels.to(self.device)

    def iterate_test_batches(self, size: int) -> Iterator[Tensor]:
        dataset = FileDataset(self.images, self.config.data, training=False)
        return (x.to(self.device) for x, _ in make_loader(dataset, size, WORKERS))


def make_loader(dataset: Any, batch_size: int, worker_count: int, sampler: Any = None) -> Any:
    """Workers are forked on Linux: with Python 3.14's default, each would import PyTorch again."""
    context = "fork" if worker_count and sys.platform == "linux" else None
    return DataLoader(
        dataset,
        batch_size,
        sampler=sampler,
        num_workers=worker_count,
        multiprocessing_context=context,
    )


class ResidentLoader:
    """Images that are decoded once, kept on the device, and augmented there in batches."""

    def __init__(self, images: Images, config: ConfigDict, device: str):
        self.data, self.labels = config.data, images.labels.to(device)
        self.mean, self.std = (255 * torch.tensor(v, device=device) for v in (MEAN, STD))
        self.augment: Callable[[Tensor], Tensor] = lambda indices: self.inputs[indices]
        if config.model.freeze == "all":
            self.inputs = create_features(images, config).to(device)
            return
        with ThreadPoolExecutor(os.cpu_count()) as executor:
            pixels = np.stack(list(executor.map(self.decode_image, images.paths)))
        self.inputs = torch.from_numpy(pixels).to(device)
        self.augment = (
            self.apply_resized_crop if self.data.augment == "resized_crop" else self.apply_crop
        )

    def decode_image(self, path: Path) -> np.ndarray:
        image, size = Image.open(path), (self.data.resize, self.data.resize)
        image.draft(None, size)
        return np.asarray(image.convert("RGB").resize(size, Image.Resampling.BILINEAR))

    def iterate_training_batches(self, size: int) -> Stream:
        count, device = len(self.labels), self.labels.device
        while True:
            epochs = [torch.randperm(count, device=device) for _ in range(1 + 16 * size // count)]
            for indices in torch.cat(epochs).unfold(0, size, size):
                yield self.augment(indices), self.labels[indices]

    def iterate_test_batches(self, size: int) -> Iterator[Tensor]:
        start = (self.data.resize - self.data.crop) // 2
        window = slice(start, start + self.data.crop)
        return map(self.normalize_pixels, self.inputs[:, window, window].split(size))

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        return ((pixels - self.mean) / self.std).permute(0, 3, 1, 2)  # Channels last in memory.

    def apply_crop(self, indices: Tensor) -> Tensor:
        data, shape, device = self.data, (len(indices), 1), indices.device
        corner = torch.randint(data.resize - data.crop + 1, (2, *shape), device=device)
        ys, xs = corner + torch.arange(data.crop, device=device)
        if data.flip:
            xs = torch.where(torch.rand(shape, device=device) < 0.5, xs.flip(1), xs)
        return self.normalize_pixels(
            self.inputs[indices[:, None, None], ys[:, :, None], xs[:, None]]
        )

    def apply_resized_crop(self, indices: Tensor) -> Tensor:
        area, aspect, left, top, flip = torch.rand(5, len(indices), 1, 1, device=indices.device)
        area = self.data.min_crop_area + (1 - self.data.min_crop_area) * area
        aspect = ((2 * aspect - 1) * math.log(4 / 3)).exp()
        width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
        line = torch.linspace(-1, 1, self.data.crop, device=indices.device)
        xs = (2 * left - 1) * (1 - width) + width * line
        ys = (2 * top - 1) * (1 - height) + height * line[:, None]
        xs = torch.where(flip < 0.5 * self.data.flip, -xs, xs)
        grid = torch.stack(torch.broadcast_tensors(xs, ys), dim=-1)
        x = F.grid_sample(self.normalize_pixels(self.inputs[indices]), grid, align_corners=True)
        return x.contiguous(memory_format=torch.channels_last)


def combine_streams(source: Stream, shots: Stream | None, target: Stream) -> Iterator[Batch]:
    for (x, labels), (unlabeled, _) in zip(source, target, strict=True):
        yield Batch(x, labels, *(next(shots) if shots else (x[:0], labels[:0])), unlabeled)

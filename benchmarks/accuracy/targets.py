"""Derives other tasks from a labeled pair of domains. Each image is still embedded only once."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from biat_tsc.data.dataset import UNLABELED, Dataset, Splits

type Variation = Callable[[Splits, Generator], Splits]


def replace_target(splits: Splits, test: Dataset) -> Splits:
    return replace(splits, test=test, target=replace(test, labels=np.full(len(test), UNLABELED)))


def sample_target_classes(splits: Splits, rng: Generator, count: int) -> Splits:
    classes = rng.permutation(len(splits.classes))[:count]
    return replace_target(splits, splits.test.select(np.isin(splits.test.labels, classes)))


def make_binary(splits: Splits, rng: Generator) -> Splits:
    pair = rng.permutation(len(splits.classes))[:2]

    def select_pair(dataset: Dataset) -> Dataset:
        dataset = dataset.select(np.isin(dataset.labels, pair))
        return replace(dataset, labels=(dataset.labels == pair[1]).astype(np.int32))

    classes = tuple(splits.classes[n] for n in pair)
    splits = replace(splits, classes=classes, source=select_pair(splits.source))
    return replace_target(splits, select_pair(splits.test))


def make_long_tailed(splits: Splits, rng: Generator) -> Splits:
    """Class sizes fall geometrically from the median size to a twentieth of it."""
    labels, class_count = splits.test.labels, len(splits.classes)
    sizes = np.median(np.bincount(labels)) * np.geomspace(1, 1 / 20, class_count)
    indices = [
        rng.permutation(np.flatnonzero(labels == label))[: max(round(size), 1)]
        for label, size in zip(rng.permutation(class_count), sizes, strict=True)
    ]
    return replace_target(splits, splits.test.select(np.concatenate(indices)))


def remove_domain_shift(splits: Splits, rng: Generator) -> Splits:
    source, test = map(splits.source.select, np.array_split(rng.permutation(len(splits.source)), 2))
    return replace_target(replace(splits, source=source), test)


def shrink_target(splits: Splits, rng: Generator) -> Splits:
    return replace_target(splits, splits.test.select(rng.permutation(len(splits.test))[:30]))


def shrink_source(splits: Splits, rng: Generator, max_size: int) -> Splits:
    """Keeps `max_size` source images of one class, and one image of each other class."""
    labels, largest = splits.source.labels, rng.integers(len(splits.classes))
    indices = [
        rng.permutation(np.flatnonzero(labels == label))[: max_size if label == largest else 1]
        for label in range(len(splits.classes))
    ]
    return replace(splits, source=splits.source.select(np.concatenate(indices)))


def make_open_set(splits: Splits) -> Splits:
    """A third of the classes are shared, a third are only in the source, and the rest are OOD."""
    third, test = len(splits.classes) // 3, splits.test
    source = splits.source.select(splits.source.labels < 2 * third)
    splits = replace_target(splits, test.select(test.labels // third != 1))
    shared = test.select(test.labels < third)
    return replace(splits, classes=splits.classes[: 2 * third], source=source, test=shared)


def drop_source_classes(splits: Splits) -> Splits:
    """The first source loses one third of the classes, the second another, and so on."""
    source = splits.source
    source_ids = np.searchsorted(source.table.offsets, source.indices, "right") - 1
    return replace(splits, source=source.select(source.labels % 3 != source_ids % 3))


EDGE_CASES: dict[str, Variation] = {
    "a third of the classes": lambda s, r: sample_target_classes(s, r, -(-len(s.classes) // 3)),
    "20-to-1 long tail": make_long_tailed,
    "no shift": remove_domain_shift,
    "2 classes in the target": functools.partial(sample_target_classes, count=2),
    "2 classes in both": make_binary,
    "30 images": shrink_target,
    "1 source image per class": functools.partial(shrink_source, max_size=1),
    "the same, but 50 of one": functools.partial(shrink_source, max_size=50),
}

"""Joins a benchmark's images to its published list files, and validates the result."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from biat_tsc.data.benchmarks import catalog, download
from biat_tsc.data.benchmarks.catalog import Benchmark, DomainImages
from biat_tsc.data.classes import Classes
from biat_tsc.data.names import format_names, normalize_name
from biat_tsc.data.readers.directories import FileStorage, find_images
from biat_tsc.data.readers.image_index import HostBarrier, ImageIndex
from biat_tsc.data.readers.lists import get_parent_and_name, index_entries, read_entries
from biat_tsc.utils.cache import make_cache_directory
from biat_tsc.utils.errors import UserError, check_choice
from biat_tsc.utils.paths import is_remote

FEW_SHOT_LISTS_URL = (
    "https://raw.githubusercontent.com/VisionLearningGroup/SSDA_MME/"
    "ee04dddc846eec12eff1cbf2b0fa746945c2b173/data/txt"
)


def load_benchmark(
    data: ConfigDict, warnings: list[str], barrier: HostBarrier
) -> tuple[Classes, list[ImageIndex]]:
    """Indexes the benchmark `data.dataset`, downloading and preparing it if necessary.

    Args:
        data: `config.data`.
        warnings: Receives a message for each deviation from the published data.
        barrier: Entered while TFDS records are prepared.

    Returns:
        The classes, and the indexes of the source and the target. If the few-shot split is
        published, those of the shots and the validation images follow.

    Raises:
        UserError: A domain is unknown, or images, lists or classes are missing.
    """
    benchmark = catalog.BENCHMARKS[data.dataset]
    source, target = (_parse_domain(benchmark, data, field) for field in ("source", "target"))
    is_few_shot = data.shots in benchmark.published_shots and not data.labeled
    if data.shots and not is_few_shot and not data.labeled:
        warnings.append(f"{benchmark.name} has no published {data.shots}-shot split: it is seeded.")

    # The lists come first, so that an error in them is raised before gigabytes are downloaded.
    domains = [source] if is_few_shot else [source, target]
    splits = data.splits
    lists = [(x, _get_domain_list(benchmark, x, splits, is_few_shot, warnings)) for x in domains]
    if is_few_shot:
        for split, count in (("unlabeled", data.shots), ("labeled", data.shots), ("validation", 3)):
            stem = f"{split}_target_images_{target}_{count}"
            lists.append((target, _get_few_shot_list(benchmark, stem, splits, warnings)))
    images = {x: _load_images(benchmark, x, data.root, warnings, barrier) for x in dict(lists)}
    indexes = [_index_domain(benchmark, images[domain], file) for domain, file in lists]

    numbers = {name: str(number) for number, name in enumerate(benchmark.classes)}
    classes = Classes(benchmark.classes, numbers if benchmark.is_flat else indexes[0].class_numbers)
    for index in indexes:
        _check_classes(benchmark, classes, index)
    for (domain, file), index in zip(lists, indexes, strict=True):
        if not is_few_shot and len(index.indices) != benchmark.sizes[domain]:
            problem = (
                f"{index.origin} has {len(index.indices):,} images, but {benchmark.name}'s "
                f"{domain} has {benchmark.sizes[domain]:,}."
            )
            if not file:
                raise UserError(
                    f"{problem} Download it again from {benchmark.homepage}, or set "
                    "data.dataset='' to train on the directories as they are."
                )
            warnings.append(problem)
    return classes, indexes


def _parse_domain(benchmark: Benchmark, data: ConfigDict, field: str) -> str:
    domain = benchmark.resolve_domain(data[field]) or data[field]
    check_choice(f"data.{field} of {benchmark.name}", domain, benchmark.sizes)
    return domain


def _load_images(
    benchmark: Benchmark, domain: str, root: str, warnings: list[str], barrier: HostBarrier
) -> DomainImages:
    """Returns the domain's extracted directory if there is one, or else its TFDS records."""
    root = root or str(catalog.get_default_root(benchmark))
    if not is_remote(root) and (
        directory := catalog.find_extracted_directory(benchmark, domain, Path(root).expanduser())
    ):
        paths = [str(x) for x in find_images(directory) if benchmark.has_class(x.parent.name)]
        file = _find_domain_list(benchmark, domain, directory.parent) if benchmark.is_flat else None
        return DomainImages(FileStorage(paths), str(directory), file)
    from biat_tsc.data.builders import load_records  # TFDS is slow to import.

    return load_records(benchmark, domain, root, warnings, barrier)


def _get_list_directories(benchmark: Benchmark, parent: Path) -> list[Path]:
    if not parent.is_dir():
        raise UserError(f"data.splits: there is no directory {str(parent)!r}.")
    return [parent, *(parent / name for name in benchmark.list_directories)]


def _find_domain_list(benchmark: Benchmark, domain: str, parent: Path) -> Path | None:
    directories = _get_list_directories(benchmark, parent)
    files = (file for directory in directories for file in sorted(directory.glob("[!.]*.txt")))
    return next((file for file in files if benchmark.is_domain_list(domain, file.name)), None)


def _get_domain_list(
    benchmark: Benchmark, domain: str, splits: str, is_few_shot: bool, warnings: list[str]
) -> Path | None:
    """Returns the list of all of a domain's images, if `splits` has one or one is required."""
    if splits and not is_few_shot:
        if file := _find_domain_list(benchmark, domain, Path(splits).expanduser()):
            return file
        if not benchmark.published_shots:
            raise UserError(f"data.splits: there is no {domain}_list.txt in {splits!r}.")
    if splits or is_few_shot or benchmark.is_subset:
        return _get_few_shot_list(benchmark, f"labeled_source_images_{domain}", splits, warnings)
    return None


def _get_few_shot_list(benchmark: Benchmark, stem: str, splits: str, warnings: list[str]) -> Path:
    """Returns a list published with MME (Saito et al., 2019), from `splits` or downloaded."""
    name = f"{benchmark.list_directories[0]}/{stem}.txt"
    key, url = f"splits/{name}", f"{FEW_SHOT_LISTS_URL}/{name}"
    if splits:
        directories = _get_list_directories(benchmark, Path(splits).expanduser())
        file = next(filter(Path.is_file, (x / f"{stem}.txt" for x in directories)), None)
        if not file:
            raise UserError(f"data.splits: there is no {stem}.txt in {splits!r}. It is at {url}")
    else:
        expected_md5 = download.fetch_expected_checksums().get(key)
        # Cached by checksum, so that a mirror's own lists never replace the published ones.
        file = make_cache_directory("splits") / str(expected_md5) / f"{stem}.txt"
        manual_steps = f"get the lists at {url} and set data.splits to their directory"
        download.download_file(key, url, expected_md5, file, manual_steps)
    canonical_text = "".join(f"{entry.path} {entry.label}\n" for entry in read_entries(file))
    md5 = hashlib.md5(canonical_text.encode(), usedforsecurity=False).hexdigest()
    if md5 != download.PUBLISHED_CHECKSUMS.get(key):
        warnings.append(f"{file.name} is not the published list.")
    return file


def _index_domain(benchmark: Benchmark, images: DomainImages, file: Path | None) -> ImageIndex:
    """Indexes the images that a list file names, or else all images by their class directories."""
    file, paths, origin = file or images.list_file, images.storage.names, images.origin
    if not file:
        order = np.array(sorted(range(len(paths)), key=paths.__getitem__), int)
        labels = [get_parent_and_name(paths[index])[:1] for index in order]
        if benchmark.is_flat and len(set(labels)) == 1:
            raise UserError(f"{origin} needs its labels: set data.splits to a directory of lists.")
        return ImageIndex(origin, images.storage, order, labels)

    def get_join_key(path: str) -> Sequence[str]:
        parent, name = get_parent_and_name(path)
        return name if benchmark.is_flat else (normalize_name(parent), name)

    key_indices = {get_join_key(path): index for index, path in enumerate(paths)}
    entries = read_entries(file)
    indices = [key_indices.get(get_join_key(entry.path), -1) for entry in entries]
    if -1 in indices:
        entry = entries[indices.index(-1)]
        raise UserError(
            f"{file}, line {entry.line_number}: {entry.path!r} is not in {origin} "
            f"({indices.count(-1):,} of {len(entries):,} images are missing). The lists need the "
            f"whole of {benchmark.name}, from {benchmark.homepage}."
        )
    return index_entries(file, entries, images.storage, indices)


def _check_classes(benchmark: Benchmark, classes: Classes, images: ImageIndex) -> None:
    labels = classes.encode_labels(images)
    present = set(labels.tolist())
    missing = [name for index, name in enumerate(classes.names) if index not in present]
    problem = classes.describe_mismatch(images, labels)
    if not problem and labels.min(initial=0) < 0:
        problem = f"{images.format_location(int(labels.argmin()))}: there is no label."
    if not problem and missing:
        problem = f"{images.origin} has no images of {format_names(missing)}."
    if problem:
        raise UserError(
            f"{problem} {benchmark.name} has {len(classes.names)} classes; set data.dataset='' to "
            "train on others."
        )

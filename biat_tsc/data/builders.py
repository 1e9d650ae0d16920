"""TFDS builders for the papers' benchmarks, with one config per domain and no TensorFlow."""

import functools
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

import tensorflow_datasets as tfds
from etils import epath
from filelock import FileLock
from tqdm import tqdm

from biat_tsc.data.benchmarks import catalog, download
from biat_tsc.data.benchmarks.catalog import Benchmark, DomainImages
from biat_tsc.data.benchmarks.download import ArchiveMember
from biat_tsc.data.classes import Classes
from biat_tsc.data.names import has_image_suffix
from biat_tsc.data.readers.image_index import HostBarrier
from biat_tsc.data.readers.lists import get_parent_and_name, read_entries
from biat_tsc.data.readers.records import RecordStorage, prepare_records
from biat_tsc.utils.errors import UserError, call_with_retries, is_transient
from biat_tsc.utils.logs import create_progress_bar
from biat_tsc.utils.paths import check_free_space, is_remote, resolve_path

SHARD_BYTES = 32 << 20  # TFDS buffers one shard in memory while writing.
SPLIT = "train"
_INFO_FILE, _METADATA_FILE, _LIST_FILE = "dataset_info.json", "metadata.json", "list.txt"


class Builder(tfds.core.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Copies one domain's image files into TFDS records, without re-encoding them.

    Examples have `image`, `label` and `file_name`. The metadata repeats the file names in order,
    so that joining a list file to the images reads no records. A subclass's name determines its
    TFDS data directory.

    Args:
        origin: The archive or directory to read. Only `download_and_prepare` needs it.
        **kwargs: The arguments of `tfds.core.DatasetBuilder`, such as `config` and `data_dir`.
    """

    VERSION = tfds.core.Version("1.0.0")
    url_infos = None  # `download` verifies the archives, so TFDS need not look for checksums.
    benchmark: ClassVar[Benchmark]

    def __init_subclass__(cls, **kwargs: Any):
        cls.BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=name) for name in cls.benchmark.sizes]
        super().__init_subclass__(**kwargs)

    def __init__(self, *, origin: str | os.PathLike[str] = "", **kwargs: Any):
        super().__init__(**{"file_format": "array_record", **kwargs})
        self._origin = origin

    def _info(self) -> Any:
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=self.benchmark.classes),
            "file_name": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=f"The images of {self.benchmark.name}, with their file names.",
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            homepage=self.benchmark.homepage,
            metadata=tfds.core.MetadataDict(),
        )

    def _download_and_prepare(self, dl_manager: Any, download_config: Any = None) -> None:
        if not self._origin:
            raise ValueError("pass the builder an archive or a directory as `origin`.")
        with download.open_archive(epath.Path(self._origin)) as members:
            images = [x._replace(name=name) for x in members if (name := self._get_file_name(x))]
            if not images:
                raise UserError(
                    f"{self._origin} has no directory of {self.builder_config.name} images. "
                    f"Get {self.benchmark.name} from {self.benchmark.homepage}."
                )
            if not is_remote(self.data_path):
                size, parent = sum(image.size for image in images), Path(self.data_path).parent
                check_free_space(parent, size, "the images' records", download.LOCATION_SETTINGS)
            labels, digest = self._extract_list_labels(members), hashlib.sha256()
            title = f"Preparing {self.builder_config.name}"
            with create_progress_bar(title, total=len(images)) as bar:
                self._shards = [
                    functools.partial(self._generate_shard, shard, labels, digest, bar)
                    for shard in _split_into_shards(images)
                ]
                super()._download_and_prepare(dl_manager, download_config)
        self.info.metadata.update(names=[image.name for image in images], digest=digest.hexdigest())

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, Any]:
        return {SPLIT: self._shards}

    def _get_file_name(self, member: ArchiveMember) -> str:
        """Returns an image's path starting at the domain's directory, or "" for any other file."""
        parts = member.name.replace("\\", "/").split("/")
        domains = list(map(self.benchmark.resolve_domain, parts[:-1]))
        domain = self.builder_config.name
        is_image = domain in domains and has_image_suffix(member.name)
        if is_image and self.benchmark.has_class(parts[-2]):
            return "/".join(parts[domains.index(domain) :])
        return ""

    def _extract_list_labels(self, members: Sequence[ArchiveMember]) -> dict[str, int]:
        """Saves a flat benchmark's list file with the records, and returns labels by file name."""
        for member in members if self.benchmark.is_flat else ():
            if self.benchmark.is_domain_list(self.builder_config.name, Path(member.name).name):
                (self.data_path / _LIST_FILE).write_bytes(member.read())
                indices = {str(index): index for index in range(len(self.benchmark.classes))}
                entries = read_entries(self.data_path / _LIST_FILE)
                return {get_parent_and_name(x.path)[1]: indices.get(x.label, -1) for x in entries}
        return {}

    def _generate_shard(
        self, shard: Sequence[ArchiveMember], labels: dict[str, int], digest: Any, bar: tqdm
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        classes = Classes(self.benchmark.classes)
        for member in shard:
            parent, name = get_parent_and_name(member.name)
            label, image = labels.get(name, classes.find_index(parent)), member.read()
            digest.update(ascii((member.name, len(image))).encode() + image)
            yield member.name, {"image": image, "label": label, "file_name": member.name}
            bar.update()


def _split_into_shards(members: Sequence[ArchiveMember]) -> Iterator[Sequence[ArchiveMember]]:
    start = size = 0
    for end, member in enumerate(members, 1):
        size += member.size
        if size >= SHARD_BYTES or end == len(members):
            yield members[start:end]
            start, size = end, 0


class Domainnet126(Builder):
    benchmark = catalog.DOMAINNET


class OfficeHome(Builder):
    benchmark = catalog.OFFICE_HOME


class Office31(Builder):
    benchmark = catalog.OFFICE31


class Imageclef(Builder):
    benchmark = catalog.IMAGECLEF


BUILDERS = {builder.benchmark.name: builder for builder in Builder.__subclasses__()}


def load_records(
    benchmark: Benchmark, domain: str, root: str, warnings: list[str], barrier: HostBarrier
) -> DomainImages:
    """Opens a domain's records under `root`/tfds, building them first if necessary.

    Args:
        benchmark: The data set.
        domain: One of its domains.
        root: A directory or an archive, local or in a bucket.
        warnings: Receives a message if the images may differ from the published ones.
        barrier: Entered while the records are built.

    Raises:
        UserError: The archive is unavailable or corrupt, or the records cannot be written.
    """
    with barrier():
        directory = call_with_retries(lambda: _ensure_records(benchmark, domain, root), root)
    metadata = json.loads((directory / _METADATA_FILE).read_text())
    published_md5 = download.PUBLISHED_CHECKSUMS.get(download.get_archive_key(benchmark, domain))
    archive = metadata.get("archive", {})
    if published_md5 and archive and archive["md5"] != published_md5:
        warnings.append(
            f"The {domain} images are not from the published archive: {archive['name']} has the "
            f"MD5 {archive['md5']}, not {published_md5}."
        )
    elif not published_md5 and metadata.get("from_mirror"):
        warnings.append(f"The {domain} images may be a mirror's: no checksum is published.")
    builder = call_with_retries(lambda: tfds.builder_from_directory(directory), directory)
    storage = RecordStorage(builder, SPLIT, metadata["names"], metadata["digest"])
    list_file = cast(Path, directory / _LIST_FILE)
    return DomainImages(storage, str(directory), list_file if list_file.exists() else None)


def _ensure_records(benchmark: Benchmark, domain: str, root: str) -> epath.Path:
    """Builds the records unless they are up to date, and returns their directory."""
    root_path = resolve_path(root) if is_remote(root) else epath.Path(root).expanduser()
    root_directory, builder = download.get_root_directory(root_path), BUILDERS[benchmark.name]
    relative_path = Path("tfds", builder.name, domain, str(builder.VERSION))
    directory = root_directory / relative_path
    if _is_up_to_date(directory, download.find_archive(benchmark, domain, root_path)):
        return directory
    # A bucket supports neither locks nor renames, so its records are built locally and uploaded.
    local_root = catalog.get_default_root(benchmark) if is_remote(root) else Path(root_directory)
    local_directory = local_root / relative_path
    try:
        local_directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(local_directory.with_name(".lock")):
            if not _is_up_to_date(directory, download.find_archive(benchmark, domain, root_path)):
                destination = epath.Path(local_directory)
                _build_records(benchmark, domain, root_path, local_root, destination)
                if is_remote(root):
                    _upload_records(local_directory, directory)
    except OSError as error:
        if is_transient(error):
            raise
        raise UserError(f"Cannot prepare {benchmark.name}'s {domain} in {root}: {error}.") from None
    return directory


def _describe_archive(archive: epath.Path) -> dict[str, Any]:
    stat = archive.stat()
    return {"name": archive.name, "bytes": stat.length, "modified": stat.mtime}


def _is_up_to_date(directory: epath.Path, archive: epath.Path | None) -> bool:
    """Whether `directory` contains records that were built from `archive`, if that still exists."""
    if not (directory / _INFO_FILE).exists():
        return False
    recorded = json.loads((directory / _METADATA_FILE).read_text()).get("archive")
    if not archive or not recorded or _describe_archive(archive).items() <= recorded.items():
        return True
    return download.compute_md5(archive) == recorded["md5"]


def _build_records(
    benchmark: Benchmark, domain: str, root: epath.Path, local_root: Path, directory: epath.Path
) -> None:
    archive, md5 = download.fetch_archive(benchmark, domain, root, local_root)
    if directory.exists():  # Renamed first, so that a killed process leaves no partial data set.
        directory.rename(directory.parent / f"incomplete.{os.urandom(4).hex()}")
    for stale_directory in directory.parent.glob("incomplete.*"):
        stale_directory.rmtree()
    builder = BUILDERS[benchmark.name](origin=archive, config=domain, data_dir=local_root / "tfds")
    builder.info.metadata["archive"] = {**_describe_archive(archive), "md5": md5}
    builder.info.metadata["from_mirror"] = bool(download.get_mirror_url())
    prepare_records(builder)


def _upload_records(directory: Path, destination: epath.Path) -> None:
    """Uploads `_INFO_FILE` last, since it marks the records as complete."""
    (destination / _INFO_FILE).unlink(missing_ok=True)
    destination.mkdir(parents=True, exist_ok=True)
    files = sorted(directory.iterdir(), key=lambda file: file.name == _INFO_FILE)
    for file in create_progress_bar("Uploading", iterable=files):
        (destination / file.name).write_bytes(file.read_bytes())

"""Downloads and verifies a benchmark's files, and reads its archives without extracting them."""

import contextlib
import functools
import hashlib
import http.client
import itertools
import os
import tarfile
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from etils import epath
from filelock import FileLock

from biat_tsc.data.benchmarks.catalog import Benchmark
from biat_tsc.data.readers.directories import is_system_file
from biat_tsc.utils.errors import TransientError, UserError, call_with_retries, get_error_type
from biat_tsc.utils.logs import create_progress_bar
from biat_tsc.utils.paths import check_free_space

MIRROR_VARIABLE = "BIAT_TSC_MIRROR"
LOCATION_SETTINGS = "data.root or BIAT_TSC_CACHE"  # They select the disk for a data set.
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 20


def _parse_checksums(text: str) -> dict[str, str]:
    """Parses the output of `md5sum` into checksums by path."""
    lines = (line.strip().partition(" ") for line in text.splitlines())
    return {key.lstrip(" *").removeprefix("./"): checksum for checksum, _, key in lines}


# MD5, since only that is known for the archives. A key is also the file's path on a mirror.
PUBLISHED_CHECKSUMS = _parse_checksums((resources.files(__package__) / "MD5SUMS").read_text())


def get_mirror_url() -> str:
    return os.environ.get(MIRROR_VARIABLE, "").rstrip("/")


def fetch_expected_checksums() -> dict[str, str]:
    """Returns the published checksums, overridden by those in a mirror's own MD5SUMS."""
    if not (mirror_url := get_mirror_url()):
        return PUBLISHED_CHECKSUMS

    def fetch_checksums() -> dict[str, str]:
        with urllib.request.urlopen(f"{mirror_url}/MD5SUMS", timeout=_TIMEOUT_SECONDS) as response:
            return _parse_checksums(response.read().decode(errors="replace"))

    setting = f"{MIRROR_VARIABLE}={mirror_url}"
    try:
        return PUBLISHED_CHECKSUMS | call_with_retries(fetch_checksums, setting)
    except urllib.error.HTTPError:
        return PUBLISHED_CHECKSUMS
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(f"Cannot reach {setting}: {error}. Correct or unset it.") from None


def compute_md5(path: Path | epath.Path) -> str:
    def hash_file() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()  # type: ignore[arg-type]

    return call_with_retries(hash_file, path)


def download_file(
    key: str, url: str, expected_md5: str | None, path: Path, manual_steps: str
) -> None:
    """Downloads a file atomically, unless it exists. An interrupted download is resumed.

    Args:
        key: The file's path on a mirror.
        url: The publisher's URL, used if no mirror is set.
        expected_md5: The checksum to verify, if known.
        path: The destination.
        manual_steps: How to obtain the file manually, for the error message.

    Raises:
        UserError: The download failed, or the checksum differs.
    """
    url = f"{get_mirror_url()}/{key}" if get_mirror_url() else url
    partial_path = path.with_name(f"{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if path.exists():
                return
            _download_with_retries(url, partial_path)
            if expected_md5 and (md5 := compute_md5(partial_path)) != expected_md5:
                partial_path.unlink()
                raise OSError(f"its MD5 is {md5}, not {expected_md5}")
            partial_path.rename(path)
    except (TransientError, OSError, http.client.HTTPException) as error:
        raise get_error_type(error)(
            f"Could not download {url}: {error.__cause__ or error}. Run the command again to "
            f"retry, or {manual_steps}."
        ) from None


def _download_with_retries(url: str, path: Path) -> None:
    """Retries for as long as the file grows."""
    while True:
        previous_size = _get_file_size(path)
        try:
            return call_with_retries(lambda: _resume_download(url, path), url)
        except TransientError:
            if _get_file_size(path) <= previous_size:
                raise


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _resume_download(url: str, path: Path) -> None:
    offset = _get_file_size(path)
    request = urllib.request.Request(url, headers={"Range": f"bytes={offset}-"} if offset else {})
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # The file is already complete.
        raise
    with response:
        if response.headers.get_content_type() == "text/html":
            raise OSError("the response is an HTML page, such as a sign-in form or a quota notice")
        is_resumed = response.status == http.HTTPStatus.PARTIAL_CONTENT
        _write_response(response, path, offset if is_resumed else 0)


def _write_response(response: http.client.HTTPResponse, path: Path, offset: int) -> None:
    total = None if response.length is None else offset + response.length
    check_free_space(path.parent, (total or 0) - _get_file_size(path), path.stem, LOCATION_SETTINGS)
    options = {"unit": "B", "unit_scale": True, "delay": 0.5}
    bar = create_progress_bar(path.stem, initial=offset, total=total, **options)
    with bar, path.open("ab" if offset else "wb") as file:
        while chunk := response.read1(_CHUNK_BYTES):  # `read` would lose its buffer on a timeout.
            bar.update(file.write(chunk))
        if total and file.tell() < total:
            raise ConnectionError(f"the connection closed after {file.tell():,} of {total:,} bytes")


def get_root_directory(root: epath.Path) -> epath.Path:
    """Returns `data.root`, or its parent if it is an archive."""
    return root.parent if root.name.lower().endswith(ARCHIVE_SUFFIXES) else root


def get_archive_key(benchmark: Benchmark, domain: str) -> str:
    return f"{benchmark.name}/{benchmark.archive.format(domain=domain)}"


def find_archive(benchmark: Benchmark, domain: str, root: epath.Path) -> epath.Path | None:
    """Finds the archive in `root` by its published name or, if that varies, as the only one."""
    directory, name = get_root_directory(root), benchmark.archive.format(domain=domain)
    if directory != root and name == benchmark.archive:
        if not root.exists():
            raise UserError(f"data.root: there is no file {str(root)!r}.")
        return root
    if (directory / name).exists():
        return directory / name
    if benchmark.archive_urls or not directory.exists():
        return None
    paths = (path for path in directory.iterdir() if not is_system_file(path.name))
    archives = [path for path in paths if path.name.lower().endswith(ARCHIVE_SUFFIXES)]
    return archives[0] if len(archives) == 1 else None


def fetch_archive(
    benchmark: Benchmark, domain: str, root: epath.Path, download_directory: Path
) -> tuple[epath.Path, str]:
    """Returns the archive in `root`, or one downloaded into `download_directory`, and its MD5.

    Raises:
        UserError: The archive cannot be downloaded, or its checksum is not the expected one.
    """
    name, key = benchmark.archive.format(domain=domain), get_archive_key(benchmark, domain)
    expected_md5 = fetch_expected_checksums().get(key)
    manual_steps = (
        f"get the archive from {benchmark.homepage} and save it as "
        f"{get_root_directory(root) / name}, or extract it into that directory (data.root)"
    )
    if not (archive := find_archive(benchmark, domain, root)):
        url, path = benchmark.archive_urls.get(name, ""), download_directory / name
        if not url and not get_mirror_url():
            raise UserError(
                f"{benchmark.name}'s {domain} images cannot be downloaded: {manual_steps}."
            )
        download_file(key, url, expected_md5, path, manual_steps)
        return epath.Path(path), expected_md5 or compute_md5(path)
    md5, published_md5 = compute_md5(archive), PUBLISHED_CHECKSUMS.get(key)
    if published_md5 and archive.name == name and md5 not in (published_md5, expected_md5):
        raise UserError(
            f"{archive} is incomplete or not the published file: its MD5 is {md5}, not "
            f"{expected_md5}. Delete it to have it downloaded, or {manual_steps}."
        )
    return archive, md5


class ArchiveMember(NamedTuple):
    name: str
    size: int
    read: Callable[[], bytes]


@contextlib.contextmanager
def open_archive(path: epath.Path) -> Iterator[list[ArchiveMember]]:
    """Yields the files of a zip, a tar or a directory, in the order in which they read fastest."""
    try:
        with contextlib.ExitStack() as stack:
            members = _list_members(path, stack)
            yield [x for x in members if not any(map(is_system_file, Path(x.name).parts))]
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise UserError(
            f"{path} is incomplete or corrupt ({reason}). Replace it with a complete copy and run "
            "the command again."
        ) from None


def _list_members(path: epath.Path, stack: contextlib.ExitStack) -> Iterator[ArchiveMember]:
    if path.is_dir():
        for file in filter(Path.is_file, sorted(Path(path).rglob("*"))):
            name = file.relative_to(str(path)).as_posix()
            yield ArchiveMember(name, file.stat().st_size, file.read_bytes)
        return
    stream = stack.enter_context(path.open("rb"))
    if path.name.lower().endswith(".zip"):
        archive = stack.enter_context(zipfile.ZipFile(stream))
        for info in itertools.filterfalse(zipfile.ZipInfo.is_dir, archive.infolist()):
            read = functools.partial(archive.read, info)
            yield ArchiveMember(info.filename, info.file_size, read)
        return
    tar = stack.enter_context(tarfile.open(fileobj=stream))  # noqa: SIM115 - the stack closes it.

    def read_member(member: tarfile.TarInfo) -> bytes:
        return tarfile.ExFileObject(tar, member).read()

    for member in filter(tarfile.TarInfo.isfile, tar):
        yield ArchiveMember(member.name, member.size, functools.partial(read_member, member))

"""Resolves a pretrained model's files, locally or on Hugging Face."""

import logging
import re
from pathlib import Path

from biat_tsc.utils.errors import TransientError, UserError

WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")  # Older models have only the second.

# The commits of the built-in models. Runs do not record these, so a change needs a migration.
DEFAULT_REVISIONS = {
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/resnet34.tv_in1k": "1b7b21cca82ff974d341713f777bf740c2db38c4",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
}

log = logging.getLogger(__name__)


def resolve_file(source: str, *names: str, field: str = "model.weights") -> Path:
    """Returns the local path of a model file, and downloads it if necessary.

    Args:
        source: A file, a directory, or a repository as OWNER/NAME[@REVISION].
        names: File names within the directory or repository, in order of preference.
        field: The config field to name in errors.

    Raises:
        UserError: If the file does not exist. It is a `TransientError` if a retry may succeed.
    """
    if path := find_local_file(source, *names):
        return path
    if Path(source).expanduser().exists():
        raise UserError(f"{source} contains no {names[0]}.")
    if not is_repository(source):
        raise UserError(f"{field}: {source} does not exist.")
    try:
        return _download_file(source, names, field)
    except UserError:
        # A cache that was filled for offline use may hold another commit than the default one.
        file = source in DEFAULT_REVISIONS and find_local_file(f"{source}@main", *names)
        if not file:
            raise
        log.warning("Cannot fetch %s@%s. Using %s", source, DEFAULT_REVISIONS[source], file)
        return file


def _download_file(source: str, names: tuple[str, ...], field: str) -> Path:
    from huggingface_hub import constants, errors, hf_hub_download

    repository, revision = parse_source(source)
    url = f"https://huggingface.co/{repository}/tree/{revision}"
    permanent_errors = errors.RepositoryNotFoundError, errors.RevisionNotFoundError, ValueError
    for name in names:
        log.info("Fetching %s of %s from Hugging Face", name, source)
        try:
            return Path(hf_hub_download(repository, name, revision=revision))
        except errors.RemoteEntryNotFoundError:
            continue
        except Exception as error:
            is_permanent = isinstance(error, permanent_errors) or constants.HF_HUB_OFFLINE
            raise (UserError if is_permanent else TransientError)(
                f"Cannot fetch {source} ({type(error).__name__}). Download {name} from "
                f"{url} and pass its directory as --config.{field}=DIR."
            ) from error
    raise UserError(f"{url} contains no {names[0]}.")


def find_local_file(source: str, *names: str) -> Path | None:
    """Like `resolve_file`, but offline, so that a change on the hub cannot affect a run."""
    path = Path(source).expanduser()
    if path.is_dir():
        return next((path / name for name in names if (path / name).exists()), None)
    if not is_repository(source):
        return path if path.exists() else None
    from huggingface_hub import try_to_load_from_cache

    repository, revision = parse_source(source)
    for name in names:  # Skips a name only if the cache records that the repository lacks it.
        cached_path = try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(cached_path, str):
            return Path(cached_path)
        if cached_path is None:
            break
    return None


def is_repository(source: str) -> bool:
    """Whether `source` has the form OWNER/NAME[@REVISION] and is not a local path."""
    path = Path(source).expanduser()
    is_file = path.suffix in (".safetensors", ".pth", ".pt", ".bin")
    is_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\w[\w.-]*)?", source)
    return bool(is_name) and not (is_file or path.exists())


def parse_source(source: str) -> tuple[str, str]:
    """Returns the repository and the revision of OWNER/NAME[@REVISION]."""
    repository, _, revision = source.partition("@")
    return repository, revision or DEFAULT_REVISIONS.get(repository, "main")


def pin_source(source: str, stored_source: str, *names: str, field: str) -> str:
    """Appends @COMMIT to a repository that would otherwise follow its main branch.

    Args:
        source: A path or a repository. Paths and pinned repositories are returned unchanged.
        stored_source: What this returned when the run began, or "". Its commit is reused.
        names: As for `resolve_file`, which fetches the file if the commit is not yet known.
        field: The config field to name in errors.
    """
    if not is_repository(source) or "@" in source or source in DEFAULT_REVISIONS:
        return source
    if stored_source.startswith(f"{source}@"):
        return stored_source
    snapshot_directory = resolve_file(source, *names, field=field).parent
    return f"{source}@{snapshot_directory.name}"

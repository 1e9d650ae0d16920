"""Compares a command with the run in its directory: whether it may resume or update that run."""

import hashlib
import logging
from collections.abc import Collection

from biat_tsc import methods
from biat_tsc.config.fields import (
    OPERATIONAL_FIELDS,
    SCENARIO_FIELDS,
    Config,
    apply_overrides,
    fill_defaults,
    flatten_config,
)
from biat_tsc.runs import migration
from biat_tsc.runs.directory import (
    CONFIG_FILE,
    OUTPUT_FILES,
    PATH_FIELDS,
    RunDirectory,
    RunMetadata,
    resolve_config_paths,
)
from biat_tsc.utils.errors import UserError

MUTABLE_FIELDS = OPERATIONAL_FIELDS | PATH_FIELDS | {"num_steps"}  # A resumed run may change these.
MISMATCHES = {"split_hash": "other images or labels", "weights_hash": "other pretrained weights"}
UPDATABLE_PRESET = "adapt"

log = logging.getLogger(__name__)


def inherit_migrated_fields(directory: RunDirectory, config: Config) -> Config:
    """Returns `config` with defaults, and the stored run's value of each field added since.

    A preset may set such a field to another value, and the command that began the run must still
    resume it. A field in which `config` overrides its preset is left for `check_same_config`.
    """
    if not (stored := directory.find_metadata()):
        return fill_defaults(config)
    if config.model.cache_frozen is None and _is_cached_by_default(stored.config):
        config = apply_overrides(config, {"model.cache_frozen": True})
    config = fill_defaults(config)
    overridden = {entry["field"] for entry in config.origin.departures}
    inheritable = set(stored.migrated_fields) - overridden - MUTABLE_FIELDS - SCENARIO_FIELDS
    values = flatten_config(stored.config)
    inherited = {k: values[k] for k in _diff_configs(stored.config, config) if k in inheritable}
    message = "%s is older than the field %s, and keeps %r for it."
    for field, value in inherited.items():
        log.info(message, directory.path, field, value)
    return apply_overrides(config, inherited)


def _is_cached_by_default(stored: Config) -> bool:
    """Earlier releases cached a partly frozen backbone too, without an override."""
    overridden = {entry["field"] for entry in stored.origin.departures}
    return stored.model.cache_frozen and "model.cache_frozen" not in overridden


def check_same_config(directory: RunDirectory, config: Config) -> None:
    """Checks `directory` against `config`, whose defaults are filled in, before data is loaded.

    Raises:
        UserError: If it holds a run with another config, or a run's files without a config.json.
    """
    if directory.has_file(CONFIG_FILE):
        _check_fields(directory, config, MUTABLE_FIELDS | _list_updatable_fields(config))
    elif existing := [name for name in OUTPUT_FILES if directory.has_file(name)]:
        raise UserError(f"{directory.path} already holds {existing[0]}: choose another --workdir.")


def check_same_run(directory: RunDirectory, metadata: RunMetadata) -> None:
    """Like `check_same_config`, but allows no update, and compares the data and weights too."""
    check_same_config(directory, metadata.config)
    if not (stored := directory.find_metadata()):
        return
    _check_fields(directory, metadata.config, MUTABLE_FIELDS)
    if reasons := "; ".join(_diff_hashes(stored, metadata)):
        raise UserError(
            f"{directory.path} holds another run ({reasons}): choose another --workdir."
        )


def check_same_length(directory: RunDirectory, config: Config) -> None:
    """Raises `UserError` if the stored run has another `num_steps`. Only resuming may change it."""
    stored = directory.find_metadata()
    if stored and (steps := stored.config.num_steps) != config.num_steps:
        raise UserError(f"{directory.path} holds a run of {steps} steps: choose another --workdir.")


def is_updatable(directory: RunDirectory, config: Config) -> bool:
    """Whether `directory` holds a run that `config` may give other annotations or target images."""
    return config.origin.preset == UPDATABLE_PRESET and directory.has_file(CONFIG_FILE)


def is_update(directory: RunDirectory, metadata: RunMetadata) -> bool:
    """Whether `metadata` changes only an `adapt` run's annotations, target or updatable fields."""
    config = metadata.config
    if not is_updatable(directory, config):
        return False
    stored, source_paths = directory.load_metadata(), resolve_config_paths(config)["data"]["source"]
    fields = _diff_configs(stored.config, config).keys() - MUTABLE_FIELDS
    return (
        migration.is_same_source(stored, metadata.source_hash, source_paths)
        and stored.weights_hash == metadata.weights_hash
        and fields <= _list_updatable_fields(config)
        and bool(fields or _diff_hashes(stored, metadata))
    )


def get_default_workdir(config: Config) -> str:
    """Returns a path that depends only on the command, so that repeating the command resumes."""
    ignored = MUTABLE_FIELDS - PATH_FIELDS
    fields = {k: v for k, v in flatten_config(config).items() if k not in ignored and v is not None}
    if not any(entry["field"] == "model.fine_tune" for entry in config.origin.departures):
        del fields["model.fine_tune"]  # The preset's value differs from that of older runs.
    # Omitting the fields that are None or have their migration value preserves older runs' paths.
    items = sorted(fields.items() - migration.ADDED_FIELDS.items())
    digest = hashlib.sha256(repr(items).encode()).hexdigest()[:8]
    return f"runs/{config.origin.preset}-{config.method}-{digest}"


def _list_updatable_fields(config: Config) -> set[str]:
    name = methods.get_sections(config.method)[0]
    is_allowed = config.origin.preset == UPDATABLE_PRESET and methods.is_labeler(name)
    fields = {f"{name}.precision", "model.fine_tune", "data.classes", "data.descriptions"}
    return fields if is_allowed else set()


def _check_fields(directory: RunDirectory, config: Config, ignored: Collection[str]) -> None:
    differences = _diff_configs(directory.load_metadata().config, config)
    if reasons := [text for field, text in differences.items() if field not in ignored]:
        raise UserError(
            f"{directory.path} holds another run ({'; '.join(reasons)}): choose another "
            f"--workdir, or resume that run with --config={directory.path / CONFIG_FILE}."
        )


def _diff_configs(stored: Config, config: Config) -> dict[str, str]:
    """Describes each field that differs. One that `stored` lacks counts as equal."""
    values = flatten_config(stored)
    return {
        field: f"{field} is {values[field]!r} there and {value!r} here"
        for field, value in flatten_config(config).items()
        if values.get(field, value) != value
    }


def _diff_hashes(stored: RunMetadata, metadata: RunMetadata) -> list[str]:
    return [text for k, text in MISMATCHES.items() if getattr(stored, k) != getattr(metadata, k)]

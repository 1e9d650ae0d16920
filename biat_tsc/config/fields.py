"""Reads, overrides and validates config fields by dotted name, and resolves `model.backbone`."""

import dataclasses
import enum
import functools
import math
import numbers
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from ml_collections import ConfigDict

from biat_tsc import methods
from biat_tsc.config.data_paths import join_paths
from biat_tsc.config.defaults import default_config
from biat_tsc.models import BACKBONES, HEADS, is_hub_model
from biat_tsc.models.architecture import RESAMPLING, Architecture, read_architecture
from biat_tsc.utils.errors import UserError, check_choice

# These select an experiment within a protocol, so they are not recorded as overrides.
SCENARIO_FIELDS = {"method", "seed", "data.root", "data.source", "data.target", "data.splits"}
SCENARIO_FIELDS |= {"data.labeled", "data.test", "model.weights", "model.large_teacher_weights"}
SCENARIO_FIELDS |= {"model.fine_tune_weights", "data.classes", "data.descriptions"}
# These change how a run executes, but not its results.
OPERATIONAL_FIELDS = {"log_every", "checkpoint_every", "report"}
OPERATIONAL_FIELDS |= {"data.device_budget_gb", "model.bundle_frozen"}
# These are None, or "auto" in an override, until `fill_defaults` derives them. Each is listed with
# the value that it has unless the method or `model.freeze` calls for another.
AUTO_FIELDS = {"model.cache_frozen": True, "optimizer.average_decay": 0.0}

RESNETS = ("resnet18", "resnet34", "resnet50")
CHOICES = {
    "selection": ("last", "validation"),
    "data.augment": ("none", "crop", "resized_crop", "strong"),
    "data.resample": ("", *RESAMPLING),
    "model.fine_tune": ("auto", "true", "false"),
    "model.fine_tune_backbone": ("", "small", "resnet18_compact", *RESNETS),
    "model.head": ("", *HEADS),
    "model.precision": ("auto", "float32", "bfloat16"),
    "optimizer.kind": ("sgd", "adamw"),
}
POSITIVE_FIELDS = {"num_steps", "batch_size", "unlabeled_ratio", "log_every", "eval_every"}
POSITIVE_FIELDS |= {"checkpoint_every", "data.resize", "data.crop", "model.temperature"}
POSITIVE_FIELDS |= {"biat.power_steps", "biat.noise_scale", "adr.feature_stages"}
POSITIVE_FIELDS |= {"committee.temperature", "committee.small_say", "committee.own_vote"}
MAXIMA: dict[str, float] = {"seed": 2**31 - 1, "num_steps": 2**31 - 1, "data.resize": 4096}
MAXIMA |= {"biat.share": 1, "data.min_crop_area": 1, "committee.evenness": 0.99}
MAXIMA |= {"optimizer.average_decay": 1, "adamatch.marginal_decay": 1}
MIN_VLM_IMAGES = 40
NO_WEIGHTS = "none"
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class MissingWeightsError(UserError):
    """The backbone has no default weights, and `model.weights` is empty."""


class Origin(NamedTuple):
    """A config's preset, and its overrides of that preset. The field names are stored keys."""

    preset: str = ""
    departures: tuple[dict[str, Any], ...] = ()  # Each has the keys `field`, `preset` and `run`.
    file: str = ""  # The config.json that it was derived from, if any.


class Config(ConfigDict):
    """A ConfigDict with an `origin` attribute, which is not one of its fields."""

    origin = Origin()

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], origin: Origin) -> Self:
        config = cls(fields)
        object.__setattr__(config, "origin", origin)  # Plain assignment would create a field.
        return config


def copy_config(config: ConfigDict) -> Config:
    return apply_overrides(config, {})


def apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> Config:
    """Returns a copy of `config` with some fields replaced.

    Args:
        config: It is not modified.
        overrides: Values by dotted field name. Strings are parsed as the field's type. None clears
            a string field whose default is empty.

    Raises:
        UserError: If a field is unknown, or a value is invalid for its type.
    """
    fields = config.to_dict()  # Much faster to modify than a ConfigDict.
    for field, value in overrides.items():
        section, _, name = field.rpartition(".")
        typed = _convert_value(field, value, get_default(fields["method"], field))
        (fields.setdefault(section, {}) if section else fields)[name] = typed
    return Config.from_fields(fields, getattr(config, "origin", Origin()))


def flatten_config(config: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the values of a nested config by dotted field name."""
    fields: dict[str, Any] = {}
    for name, value in config.items():
        value = tuple(value) if isinstance(value, list) else value  # JSON has no tuples.
        nested = isinstance(value, ConfigDict | dict)
        fields |= flatten_config(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return fields


def get_hyperparameters(section: str) -> dict[str, Any]:
    """Returns the fields of a method's config section, with their defaults."""
    fields = dataclasses.fields(methods.get_method_class(section))
    return {x.name: x.default for x in fields if isinstance(x.default, bool | int | float | str)}


def fill_defaults(config: ConfigDict) -> Config:
    """Returns a copy with all defaults explicit, so that later releases cannot change them."""
    filled = copy_config(config)
    for section in methods.get_sections(config.method):
        filled[section] = get_hyperparameters(section) | dict(config.get(section, {}))
    traits = methods.get_traits(config.method)
    filled.model.head = config.model.head or traits.head
    filled.model.cache_frozen = should_cache_frozen(config)
    if config.optimizer.get("average_decay") is None:
        filled.optimizer.average_decay = traits.average_decay
    pin_architecture(filled.model)
    return filled


def should_cache_frozen(config: ConfigDict) -> bool:
    """Resolves `model.cache_frozen`. Caching is faster, but it precludes augmentation."""
    model = config.model
    if model.cache_frozen is not None:
        return model.cache_frozen
    if model.freeze == "none" or get_input_kind(config) is InputKind.EMBEDDINGS:
        return True  # There are no frozen stages.
    from biat_tsc.methods.factory import needs_strong_views  # It imports JAX.

    return model.freeze == "all" and not needs_strong_views(config)


@functools.cache
def _get_default_fields() -> Mapping[str, Any]:
    return flatten_config(default_config())


def get_default(method: str, field: str) -> Any:
    """Returns the default of a dotted `field`. Raises UserError if `method` has none."""
    section = field.partition(".")[0]
    defaults = _get_default_fields()
    if field not in defaults and section in methods.list_sections():
        check_choice(f"section for {method}", section, methods.get_sections(method))
        defaults = flatten_config({section: get_hyperparameters(section)})
    check_choice("field", field, defaults)
    return defaults[field]


def _convert_value(field: str, value: Any, default: Any) -> Any:
    if field == "data.source" and isinstance(value, list | tuple):
        return join_paths([_convert_text(field, item) for item in value])
    if isinstance(default, tuple):
        items = value if isinstance(value, list | tuple) else str(value or "").split(",")
        return tuple(_convert_text(field, item).strip() for item in items) if value else ()
    if field == "model.fine_tune" and (word := str(value).lower()) in BOOLEANS:
        return str(BOOLEANS[word]).lower()
    if field in AUTO_FIELDS and value in (None, "auto"):
        return None
    if (kind := type(AUTO_FIELDS.get(field, default))) is str:
        return "" if value is None and default == "" else _convert_text(field, value)
    try:
        typed = BOOLEANS[str(value).lower()] if kind is bool else kind(str(value))
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "an integer", float: "a number"}[kind]
        raise UserError(f"{field} must be {expected}, not {value!r}.") from None
    if kind in (int, float) and not 0 <= typed < math.inf:
        raise UserError(f"{field} must be finite and not negative, but is {value}.")
    return typed


def _convert_text(field: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, str | numbers.Number):
        raise UserError(f"{field} must be a string or a path, not {value!r}.")
    return str(value)


def validate_config(config: ConfigDict) -> None:
    """Raises UserError if a field is out of range, or the backbone's weights are missing."""
    fields = flatten_config(config)
    for field, choices in CHOICES.items():
        check_choice(field, fields[field], choices)
    for field in POSITIVE_FIELDS & fields.keys():
        if fields[field] <= 0:
            raise UserError(f"{field} must be above 0.")
    name = methods.get_sections(config.method)[0]
    labeler_limits = {f"{name}.precision": 1} if methods.is_labeler(name) else {}
    for field, limit in (MAXIMA | labeler_limits).items():
        if (fields.get(field) or 0) > limit:
            raise UserError(f"{field} must be at most {limit}.")
    if 0 < config.model.large_teacher_images < MIN_VLM_IMAGES:
        raise UserError(
            f"model.large_teacher_images must be {MIN_VLM_IMAGES} or more. To run "
            "without the vision-language model, pass --config.model.large_teacher=false."
        )
    if config.model.fine_tune == "true":
        _validate_fine_tuning(config)
    if (crop := config.data.crop) > (resize := config.data.resize):
        raise UserError(f"data.crop ({crop}) exceeds data.resize ({resize}).")
    if not (get_default_weights(config.model.backbone) or config.model.weights):
        raise MissingWeightsError(
            f"{config.model.backbone} needs its pretrained weights as a file: pass "
            "--config.model.weights=FILE (torchvision's .pth, or the same as .safetensors), or "
            "choose one that is fetched by name, such as --config.model.backbone=resnet34."
        )


def _validate_fine_tuning(config: ConfigDict) -> None:
    if get_input_kind(config) is InputKind.EMBEDDINGS:
        raise UserError("model.fine_tune=true needs images, but the inputs are embeddings.")
    if not methods.is_labeler(config.method):
        raise UserError(f"model.fine_tune=true applies to a labeler, not to {config.method}.")
    if config.model.freeze != "all" or config.model.cache_frozen is False:
        raise UserError(
            "model.fine_tune=true trains a second network beside a frozen backbone, so it needs "
            "model.freeze=all, with its features cached."
        )


class InputKind(enum.Enum):
    IMAGES = enum.auto()
    EMBEDDINGS = enum.auto()


def get_input_kind(config: ConfigDict) -> InputKind:
    return InputKind.EMBEDDINGS if parse_embedding_dim(config.model.backbone) else InputKind.IMAGES


def format_embedding_input(embedding_dim: int) -> str:
    """Returns the value of `model.backbone` that declares embeddings as a run's input."""
    return f"embeddings_{embedding_dim}"


def parse_embedding_dim(backbone: str) -> int:
    """The inverse of `format_embedding_input`. Returns 0 for the name of an image backbone."""
    return int(match[1]) if (match := re.fullmatch(r"embeddings_([0-9]{1,9})", backbone)) else 0


def get_default_weights(backbone: str) -> str:
    """Returns the weights source to use when `model.weights` is empty, or "" if there is none."""
    if parse_embedding_dim(backbone):
        return NO_WEIGHTS
    return backbone if is_hub_model(backbone) else BACKBONES[backbone].weights


def get_architecture(model: ConfigDict) -> Architecture | None:
    """Returns None for a registered backbone. A pin applies only to the backbone that it names."""
    if (pinned := model.get("architecture")) and pinned["of"] == model.backbone:
        return Architecture.from_json(pinned["fields"])
    return read_architecture(model.backbone) if is_hub_model(model.backbone) else None


def pin_architecture(model: ConfigDict) -> None:
    """Stores the architecture in `model`, so that the run loads without the model's files."""
    if architecture := get_architecture(model):
        if (directory := Path(model.backbone).expanduser()).is_dir():
            model.backbone = str(directory.absolute())
        model.architecture = {"of": model.backbone, "fields": architecture.to_json()}
    elif "architecture" in model:
        del model["architecture"]

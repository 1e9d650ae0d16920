"""All that the files of earlier releases need in order to open. No other module knows of them.

It imports JAX only to verify weights, since every command reads config.json through it.
"""

import contextlib
import copy
import re
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from ml_collections import ConfigDict

from biat_tsc import methods
from biat_tsc.data.decoding.bit_depth import FULL_RANGE_SCALE
from biat_tsc.models import RANDOM_WEIGHTS
from biat_tsc.utils.cache import Store
from biat_tsc.utils.errors import UserError

type Tensors = Mapping[str, np.ndarray]

FORMAT_VERSION = 7  # Increment it in a release that stores new keys: older ones then refuse.

# Every config field and method hyperparameter that a stored run may lack, with the value that
# reproduces such a run. It fills in any missing field whatever the run's `format_version`, since
# several sets of fields were stored as version 2. An entry's value must never change.
ADDED_FIELDS: dict[str, Any] = {
    # Added in format 2.
    "biat.aat_reach": 1.0,
    "biat.longest_warmup": 0,
    "biat.relative": True,
    "cat.reversal": 1.0,
    "cdan.reversal": 1.0,
    "cdan_e.detach_weights": True,
    "cdan_e.reversal": 1.0,
    "dann.reversal": 1.0,
    "data.ten_crop": False,
    "mada.reversal": 1.0,
    "model.initializer": "pytorch",
    "model.int8": False,
    "model.large_teacher": False,
    "model.large_teacher_images": 0,
    "model.large_teacher_weights": "",
    "model.norm_by_domain": False,
    "optimizer.clip_norm": 0.0,
    "optimizer.kind": "sgd",
    "optimizer.warmup_steps": 0,
    "tsc.earned_say": False,
    "vat.relative": True,
    # Added in format 3.
    "biat.evat_epsilon_scale": 1.0,
    "biat.joint_pass": False,
    "biat.noise_scale": 1.0,
    "biat.strong_weight": 0.0,
    "biat.unit_cotangents": False,
    "cat.batch_norm": False,
    "cdan.batch_norm": False,
    "cdan_e.batch_norm": False,
    "dann.batch_norm": False,
    "data.min_crop_area": 0.08,
    "mada.batch_norm": False,
    "model.target_statistics": False,
    "recipe": "tuned",
    "tsc.min_schedule_steps": 0,
    "tsc.strong_views": False,
    # Added in format 4.
    "model.cache_frozen": True,
    # Added in format 6.
    "data.resample": "",
    "model.fine_tune": "false",
    "model.fine_tune_backbone": "",
    "model.fine_tune_steps": 0,
    "model.fine_tune_weights": "",
    "model.lora_rank": 0,
    "optimizer.average_decay": 0.0,
    # Added in format 7.
    "data.classes": (),
    "data.descriptions": (),
}
# The same for the keys of config.json that are not config fields.
ADDED_METADATA: dict[str, Any] = {
    "scales": {},
    "source_hash": "",
    "answers": {},
    "audit": [],
    "migrated_fields": [],
    "fine_tuned": None,
}
# Up to format 3, the committee's pseudo-labels were part of the training state.
_PSEUDO_LABEL_KEYS = {
    "beliefs": "probabilities",
    "unknown": "unknown",
    "chance": "correctness",
    "share_ratio": "log_prior_ratio",
    "findings": "findings",
}
# These published files hold exactly the backbone's tensors, in float32.
_EXACT_WEIGHT_SOURCES = ("facebook/dinov2-small", "facebook/dinov2-base")
# The classes that a pickled estimator names up to format 3, by module.
_PICKLED_CLASSES = {
    "classifier.classifier": ["Classifier"],
    "models.doubt": ["Doubt"],
    "models.embeddings": ["Embeddings"],
    "models.frozen": ["Frozen"],
    "models.heads": ["Bottleneck", "Head"],
    "runs.record": ["Record"],
}


def migrate_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `stored` in the current format. The fields that it lacked join `migrated_fields`."""
    migrated = copy.deepcopy({**ADDED_METADATA, **stored})
    unused_sections = set(methods.BUILT_IN) - set(methods.get_sections(stored["method"]))
    for field, value in ADDED_FIELDS.items():
        section, _, name = field.rpartition(".")
        if section not in unused_sections:
            owner = migrated.setdefault(section, {}) if section else migrated
            if name not in owner:
                owner[name] = value
                migrated["migrated_fields"].append(field)
    # The first committee runs had this field in place of `evenness`, and no value is equivalent.
    if migrated.get("committee", {}).pop("wariness", None) is not None:
        migrated["committee"]["evenness"] = 0.8
    migrated.setdefault("is_labeler", stored["method"] == "committee")
    # A run that stored no scales rendered each kind of sample over its whole range.
    if not migrated["scales"]:
        migrated["scales"] = {"source": FULL_RANGE_SCALE, "target": FULL_RANGE_SCALE}
    migrated["audit"] = migrate_audit_sample(migrated["audit"])
    return migrated


def migrate_audit_sample(entries: list[Any]) -> list[Any]:
    """Returns [image index, annotation count] pairs. The first audits stored only the indices."""
    return [[entry, 0] if isinstance(entry, int) else entry for entry in entries]


def is_same_source(stored: Any, source_hash: str, source_paths: object) -> bool:
    """Whether the `RunMetadata` has that source. Format 1 has no hash, so its paths identify it."""
    if stored.source_hash:
        return stored.source_hash == source_hash
    return stored.config.data.source == source_paths


def migrate_checkpoint_arrays(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Moves the calibrator and the pseudo-labels of formats 2 and 3 into the attachments."""
    migrated = {re.sub("^selected/output/doubt/", "doubt/", k): x for k, x in arrays.items()}
    for prefix in ("state/memory/", "state/memory/memory/"):  # The second is under TSC.
        if f"{prefix}share_ratio" not in arrays or f"{prefix}beliefs" not in arrays:
            continue
        is_inferred = arrays[f"{prefix}findings/source_accuracy"] > 0  # They began as zeros.
        for key in [key for key in arrays if key.startswith(prefix)]:
            field, separator, rest = key.removeprefix(prefix).partition("/")
            value = migrated.pop(key)
            is_absent_teacher = rest.startswith("agreement/") and value < 0
            if is_inferred and not is_absent_teacher:
                migrated[f"pseudo_labels/{_PSEUDO_LABEL_KEYS[field]}{separator}{rest}"] = value
    return migrated


def migrate_snapshot(arrays: Tensors) -> dict[str, np.ndarray]:
    """Returns the arrays of an annotation model, which up to format 4 were part of target.npz."""
    no_evidence = dict.fromkeys(("has_names", "has_no_shift"), np.asarray(False))
    values = {"features": arrays["features"], "posterior": arrays["chances"]}
    return values | {"external_labels": np.zeros(0, int)} | no_evidence


def list_export_files(description: Mapping[str, Any], directory: Path) -> Any:
    """Returns the file names in an export's classifier.json, which release 0.1.0 did not list."""
    if "files" in description:
        return description["files"]
    names = ["model.safetensors", "head.safetensors", "classifier.jaxexport"]
    if not all((directory / name).exists() for name in names):
        return None
    return names + ["config.json"] * str(description["backbone"]).startswith("dinov2")


def verify_frozen_weights(tensors: Tensors, config: ConfigDict, weights_hash: str) -> None:
    """Verifies a frozen.safetensors of format 1 or 2, which has no checksum.

    Raises:
        ValueError: If `tensors` are provably not the run's pretrained weights.
    """
    from biat_tsc.features import build
    from biat_tsc.models.hub import WEIGHTS_FILES, find_local_file
    from biat_tsc.models.weights import hash_tensors

    def verify_tensors() -> bool:
        # `weights_hash` covers the whole pretrained file, which may hold more than `tensors`.
        if hash_tensors(tensors) == weights_hash:
            return True
        source, (stages, _) = build.get_weights_source(config), build.split_backbone(config)
        if source == RANDOM_WEIGHTS or (source in _EXACT_WEIGHT_SOURCES and stages.has_all_stages):
            raise ValueError("its tensors do not match weights_hash in config.json")
        with contextlib.suppress(UserError):  # The pretrained file is optional.
            if find_local_file(source, *WEIGHTS_FILES):
                pretrained = build.build_encoder(config)
                if pretrained.weights_hash == weights_hash:
                    return _compare_tensors(tensors, pretrained.tensors, source)
        return False

    _verify_once(tensors, weights_hash, verify_tensors)


def verify_trained_weights(
    tensors: Tensors, split_hash: str, load_expected: Callable[[], Tensors | None]
) -> None:
    """Verifies a model.safetensors of format 1 or 2 against the checkpoint, which has a CRC.

    Raises:
        ValueError: If `tensors` differ from those that `load_expected` returns.
    """

    def verify_tensors() -> bool:
        expected = load_expected()
        return expected is not None and _compare_tensors(tensors, expected, "the checkpoint")

    _verify_once(tensors, split_hash, verify_tensors)


def _compare_tensors(tensors: Tensors, expected: Tensors, origin: str) -> bool:
    for name in sorted(tensors.keys() & expected.keys()):
        if not np.array_equal(tensors[name], np.asarray(expected[name], tensors[name].dtype)):
            raise ValueError(f"its tensor {name} differs from that in {origin}")
    return True


def _verify_once(tensors: Tensors, run_hash: str, verify_tensors: Callable[[], bool]) -> None:
    """Caches a success by the tensors' checksum, which is far faster than `verify_tensors`."""
    from biat_tsc.models.checksums import compute_checksum

    key = f"{compute_checksum(tensors)} {run_hash}".encode()
    if not Store("hashes", read_only=True).get("stamps", [key]) and verify_tensors():
        with contextlib.suppress(UserError):  # `predict` works without a cache.
            Store("hashes").put(stamps={key: b"verified"})


class PickledObject:
    """Receives the attributes of an object whose class no longer exists."""

    def __new__(cls, *args: object) -> Self:
        return super().__new__(cls)


def register_pickled_classes() -> None:
    """Lets `pickle` resolve the classes that an earlier release's estimator names."""
    for suffix, names in _PICKLED_CLASSES.items():
        module = sys.modules.setdefault(name := f"biat_tsc.{suffix}", types.ModuleType(name))
        vars(module).update(dict.fromkeys(names, PickledObject))


def migrate_pickled_classifier(classifier: Any) -> dict[str, Any]:
    """Returns the `Classifier.to_stored_form` of a `PickledObject`, or of that form itself."""
    if not isinstance(classifier, PickledObject):
        return classifier
    from flax.traverse_util import flatten_dict

    attributes = vars(classifier)
    # The attributes of the pickled class, unlike those of `RunMetadata`, are config.json's keys.
    metadata = dict(vars(attributes["record"]))
    config, audit = metadata.pop("config"), [*metadata.pop("audit").items()]
    origin = {"preset": config.origin.preset, "departures": config.origin.departures}
    return {
        "config": config.to_dict() | origin | metadata | {"audit": audit},
        "model": flatten_dict(attributes["weights"], sep="/"),
        "frozen": {},
        "results": attributes["results"],
    }

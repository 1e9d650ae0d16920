"""Exports a run's classifier in formats that do not depend on this package."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from biat_tsc.data.decoding import DECODING_STEPS
from biat_tsc.features.encoder import EmbeddingEncoder, ImageEncoder
from biat_tsc.inference.classifier import Classifier
from biat_tsc.inference.inputs import get_scale
from biat_tsc.inference.model_choice import AUTO
from biat_tsc.inference.predictions import compute_status_indices
from biat_tsc.labelers.inductive import approximate_calibrator
from biat_tsc.models import get_short_name
from biat_tsc.models.architecture import CONFIG_FILE, PROCESSOR_FILE
from biat_tsc.models.calibrator import REJECT_ALL_THRESHOLD
from biat_tsc.models.checksums import EXPORT_MANIFEST
from biat_tsc.models.inductive import Generalization, InductiveModel
from biat_tsc.models.onnx.convert import UnsupportedOperationError, to_onnx
from biat_tsc.models.onnx.int8 import LAYER_RULES
from biat_tsc.models.vit import VisionTransformer
from biat_tsc.models.weights import to_torch
from biat_tsc.runs.migration import list_export_files
from biat_tsc.runs.predictions import STATUSES
from biat_tsc.utils.atomic import stage_directory
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.paths import annotate_write_errors, is_remote

FORMAT_VERSION = 1
JAX_FILE, ONNX_FILE = "classifier.jaxexport", "classifier.onnx"
BACKBONE_FILE, HEAD_FILE = "model.safetensors", "head.safetensors"
EXPORT_FILES = (BACKBONE_FILE, HEAD_FILE, JAX_FILE, ONNX_FILE, CONFIG_FILE, PROCESSOR_FILE)
PLATFORMS = ("cpu", "cuda", "tpu")
ONNX_OUTPUTS = ("probabilities", "confidence", "unknown", "status")
MAX_PROGRAM_BYTES = 2e9  # Bytes of weights. FlatBuffers and Protocol Buffers both end at 2 GiB.

log = logging.getLogger(__name__)


def export_classifier(
    workdir: str | os.PathLike[str],
    output: str | os.PathLike[str],
    model_name: str = AUTO,
    onnx_only: bool = False,
    int8: bool = False,
) -> Path:
    """Writes the directory that docs/export.md describes, atomically, and returns its path.

    Args:
        workdir: A finished run's directory.
        output: A local directory.
        model_name: The model for new images, as for `Classifier.load`.
        onnx_only: Whether to write only classifier.onnx and classifier.json.
        int8: Whether classifier.onnx has int8 weights in its transformer layers.

    Raises:
        UserError: If `output` is remote, if a file would be overwritten that is not part of a
            previous export, or if the backbone does not support `onnx_only` or `int8`.
    """
    if is_remote(output):
        raise UserError("An export is written on this machine: name a directory with --output.")
    model, output = Classifier.load(workdir, model_name), Path(output).expanduser()
    backbone = model.merged_network[0].backbone
    if int8 and not backbone.supports_int8:
        name = get_short_name(model.metadata.classifier_config.model.backbone)
        raise UserError(f"--int8 needs a DINOv2 backbone, but the classifier has {name}.")
    files = _serialize_programs(model, onnx_only, int8)
    if not onnx_only:
        files = _serialize_weights(model) | files
        if isinstance(backbone, VisionTransformer):
            files[CONFIG_FILE] = _serialize_json(backbone.transformers_config)
            files[PROCESSOR_FILE] = _serialize_json(backbone.processor_config)
    hashes = {name: hashlib.sha256(contents).hexdigest() for name, contents in files.items()}
    manifest = _build_manifest(model) | {"int8": int8, "files": list(files), "sha256": hashes}
    files[EXPORT_MANIFEST] = _serialize_json(manifest)

    def select_replaced(names: set[str]) -> set[str]:
        previous = _list_previous_export(output)
        if foreign := sorted((names & files.keys()) - previous):
            raise UserError(f"{output} already holds {foreign[0]}: choose another --output.")
        return previous

    with stage_directory(output, select_replaced, EXPORT_MANIFEST) as staged:
        for name, contents in files.items():
            with annotate_write_errors(output / name):
                (staged / name).write_bytes(contents)
    return output


def _serialize_weights(model: Classifier) -> dict[str, bytes]:
    _, weights = model.merged_network
    backbone = to_torch(model.encoder.variables) | to_torch(weights.get("backbone", {}))
    modules = {name: weights.get(name, {}) for name in ("bottleneck", "head")}
    collections = {
        key: {name: variables[key] for name, variables in modules.items() if key in variables}
        for key in ("params", "batch_stats")
    }
    tensors = {BACKBONE_FILE: backbone, HEAD_FILE: to_torch(collections)}
    return {name: safetensors.numpy.save(x, {"format": "pt"}) for name, x in tensors.items() if x}


def _serialize_programs(model: Classifier, onnx_only: bool, int8: bool) -> dict[str, bytes]:
    """Serializes the map from a batch of resized uint8 images or embeddings to predictions."""

    def report_omission(message: str) -> None:
        if onnx_only or int8:
            raise UserError(message)
        log.warning("%s", message)

    weights = model.encoder.variables, model.merged_network[1], model.vlm and model.vlm.variables
    if sum(x.nbytes for x in jax.tree.leaves(weights)) > MAX_PROGRAM_BYTES:
        report_omission(
            f"There is no {JAX_FILE} and no {ONNX_FILE}: neither can hold over 2 GB of weights."
        )
        return {}
    image, classify, programs = model.encoder.input, _build_export_function(model), {}
    if not onnx_only:
        images = image.update(shape=(*jax.export.symbolic_shape("n"), *image.shape))
        # With the default precision, a GPU or a TPU would round float32.
        with jax.default_matmul_precision("highest"), _omit_source_locations():
            program = jax.export.export(jax.jit(lambda x: classify(x)[0]), platforms=PLATFORMS)
            programs[JAX_FILE] = bytes(program(images).serialize())
    name = "embeddings" if isinstance(model.encoder, EmbeddingEncoder) else "images"
    try:
        rules = LAYER_RULES if int8 else {}
        programs[ONNX_FILE] = to_onnx(classify, image, (name, *ONNX_OUTPUTS), rules)
    except UnsupportedOperationError as reason:
        report_omission(
            f"There is no {ONNX_FILE}: the backbone uses {reason}, which is not translated."
        )
    return programs


def _build_export_function(model: Classifier) -> Callable[[jax.Array], tuple[jax.Array, ...]]:
    """Returns the function of `ONNX_OUTPUTS`. Without a calibrator, every status is `review`."""
    threshold = float(model.calibrator.threshold) if model.calibrator else REJECT_ALL_THRESHOLD
    if model.calibrator and not model.inductive:  # Its exemplars must not leave the run.
        log.warning(
            "An earlier release made this run, so the export only approximates its statuses."
        )
        calibrator = approximate_calibrator(model.calibrator, len(model.classes))
        model = replace(model, inductive=InductiveModel(calibrator, Generalization(0), np.zeros(0)))

    def classify_images(images: jax.Array) -> tuple[jax.Array, ...]:
        probabilities, unknown = model.trace_calibrated(images)
        confidence = probabilities.max(1)
        unknown = 0 * confidence if unknown is None else unknown
        confidence *= 1 - unknown
        return (
            probabilities,
            confidence,
            unknown,
            compute_status_indices(confidence, unknown, threshold),
        )

    return classify_images


@contextlib.contextmanager
def _omit_source_locations() -> Iterator[None]:
    """JAX would store the path of each Python file on the stack, the user's own included."""
    option = "jax_traceback_in_locations_limit"
    previous_limit = getattr(jax.config, option)
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, previous_limit)


def _list_previous_export(directory: Path) -> set[str]:
    """Returns the files of a previous export in `directory`. No other file may be replaced."""
    try:
        manifest = json.loads((directory / EXPORT_MANIFEST).read_bytes())
    except (OSError, ValueError):
        return set()
    required_keys = {"format_version", "backbone", "head"}
    if not (isinstance(manifest, dict) and required_keys <= manifest.keys()):
        return set()
    if not isinstance(listed := list_export_files(manifest, directory), list):
        return set()
    return {EXPORT_MANIFEST, *(name for name in EXPORT_FILES if name in listed)}


def _build_manifest(model: Classifier) -> dict[str, Any]:
    config, steps = model.metadata.classifier_config, None
    if isinstance(model.encoder, ImageEncoder):
        preprocessing = model.encoder.preprocessing
        steps = {
            "resize": preprocessing.resize,
            "resample": preprocessing.resample,
            "center_crop": preprocessing.crop,
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            **DECODING_STEPS,
            "scale": get_scale(model.metadata.scales),
        }
    return {
        "format_version": FORMAT_VERSION,
        "classes": model.classes,
        "statuses": STATUSES,
        "model": model.model,
        "backbone": get_short_name(config.model.backbone),
        "head": {"kind": config.model.head, "temperature": config.model.temperature},
        "preprocessing": steps,
    }


def _serialize_json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode()

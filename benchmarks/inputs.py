"""Prepares the speed benchmark's inputs, in a subprocess so that the parent stays small."""

import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from benchmarks.timing import dispatch_task
from biat_tsc import __version__, load_config
from biat_tsc.config.fields import fill_defaults
from biat_tsc.data.benchmarks.catalog import OFFICE31, find_extracted_directory
from biat_tsc.data.benchmarks.digits import prepare_digits
from biat_tsc.utils.errors import UserError

LIBRARIES = ["jax", "flax", "onnxruntime", "torch", "torchvision", "transformers", "skada"]
LIBRARIES += ["numpy", "pillow"]
SAMPLES_PER_CLASS = 10
VARIABLES = ("OPENBLAS_", "OMP_", "MKL_", "ONEDNN_", "XLA_", "LD_PRELOAD")  # They affect speed.


def describe_machine() -> dict[str, Any]:
    import torch

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return {
        "cpu": next(names, platform.machine()),
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "load_at_start": os.getloadavg()[0],
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": {"biat_tsc": __version__, "python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in LIBRARIES},
        "environment": {k: v for k, v in os.environ.items() if k.startswith(VARIABLES)},
    }


def build_config(preset: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the config with all defaults, so that PyTorch reads it without JAX."""
    return fill_defaults(load_config(preset, fields)).to_dict()


def find_digits() -> dict[str, str]:
    return _to_data_fields(prepare_digits() / "printed", prepare_digits() / "handwritten")


def find_office31(root: str, sample: str) -> dict[str, str]:
    """Returns amazon and webcam: whole, or as links to a subset in the directory `sample`."""
    directories = []
    for domain in ("amazon", "webcam"):
        if not (directory := find_extracted_directory(OFFICE31, domain, Path(root))):
            raise UserError(f"{root} has no directory {domain}.")
        directories.append(directory / "images" if (directory / "images").is_dir() else directory)
        if sample:
            directories[-1] = _link_sample(directories[-1], Path(sample, domain))
    return _to_data_fields(*directories)


def _link_sample(domain: Path, links: Path) -> Path:
    for directory in domain.glob("*/"):
        (links / directory.name).mkdir(parents=True, exist_ok=True)
        files = sorted(directory.glob("*.jpg"))
        for file in {
            files[n * len(files) // SAMPLES_PER_CLASS] for n in range(SAMPLES_PER_CLASS) if files
        }:
            (link := links / directory.name / file.name).unlink(missing_ok=True)
            link.symlink_to(file)
    return links


def generate_images(root: str, classes: int, per_class: int, size: int) -> dict[str, str]:
    """Writes JPEG files of blurred noise around a pattern for each class."""
    rng = np.random.default_rng(0)
    patterns = rng.uniform(0, 200, (classes, 24, 24, 3))
    for domain, brightness in (("source", 1.0), ("target", 0.7)):
        for label, pattern in enumerate(patterns):
            (directory := Path(root, domain, f"class{label:02}")).mkdir(parents=True, exist_ok=True)
            for n in range(per_class):
                pixels = brightness * pattern + rng.uniform(0, 55, pattern.shape)
                image = Image.fromarray(pixels.astype(np.uint8))
                image.resize((size, size)).save(directory / f"{n}.jpg")
    return _to_data_fields(Path(root, "source"), Path(root, "target"))


def create_dinov2(directory: str) -> dict[str, str]:
    """Writes a DINOv2-small with random weights, which all implementations read."""
    from transformers import Dinov2Config, Dinov2Model

    shape = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    Dinov2Model(shape).save_pretrained(directory)
    return {"model.weights": directory}


def export_onnx_graph(weights: str, size: int, file: str) -> dict[str, str]:
    """Exports transformers' DINOv2 with PyTorch, for any batch size."""
    import torch
    from transformers import Dinov2Model

    model, pixels = Dinov2Model.from_pretrained(weights), torch.zeros(1, 3, size, size)
    # Otherwise the graph would interpolate the position embeddings in every call.
    layer = model.embeddings
    positions = layer.interpolate_pos_encoding(layer(pixels), size, size).detach()
    layer.interpolate_pos_encoding = lambda *_: positions
    torch.onnx.export(
        model,
        (pixels,),
        file,
        input_names=["pixels"],
        output_names=["tokens", "features"],
        dynamic_axes={"pixels": {0: "batch"}},
        dynamo=False,
    )
    return {"graph": file}


def quantize_graph(graph: str) -> dict[str, str]:
    """Applies ONNX Runtime's dynamic int8 quantization, in the range that suits any CPU."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization import quantize_dynamic

    file = graph.replace(".onnx", "-int8.onnx")
    quantize_dynamic(graph, file, ["MatMul"], per_channel=True, reduce_range=True)
    return {"graph": file}


def _to_data_fields(source: Path, target: Path) -> dict[str, str]:
    return {"data.source": str(source.absolute()), "data.target": str(target.absolute())}


if __name__ == "__main__":
    dispatch_task(globals())

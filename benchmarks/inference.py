"""The speed cases that a frozen backbone dominates: `adapt`, `predict` and embedding."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.comparison import (
    CLI,
    Comparison,
    Fields,
    build_comparison,
    format_key,
    list_compile_modes,
    prepare_images,
    select_fastest,
    time_training_command,
    tune_pytorch,
)
from benchmarks.harness import Harness, Result
from benchmarks.pytorch.setups import STOCK, Setup

ADAPT, EMBEDDING, SERVER = (
    "benchmarks.pytorch.adapt",
    "benchmarks.embedding",
    "benchmarks.onnx_runtime",
)
ONNX_RUNTIME = "ONNX Runtime"  # It is measured only on a CPU.
CPU_IMAGE_COUNT = 64


class Serving(NamedTuple):
    """A configuration of ONNX Runtime."""

    batch: int
    shared: bool  # Whether all the cores work on one batch, or each on its own.
    precision: str = "float32"

    def __str__(self) -> str:
        cores = "on all cores" if self.shared else "per core"
        return f"{self.precision}, batch {self.batch} {cores}"


SERVINGS = Serving(1, shared=False), Serving(4, shared=False), Serving(4, shared=True)


def get_adapt_fields(harness: Harness) -> Fields:
    weights = harness.options.dinov2
    directory = str(weights.absolute() if weights else harness.work_directory / "dinov2")
    fields = (
        {"model.weights": directory}
        if weights
        else harness.prepare_input("create_dinov2", directory=directory)
    )
    tiny = {"data.resize": 28, "data.crop": 28, "num_steps": 4} if harness.options.tiny else {}
    # Like the baselines, `ntsc` passes each image through one backbone.
    return prepare_images(harness) | fields | tiny | {"method": "ntsc"}


def get_adapt_config(harness: Harness) -> Fields:
    return harness.prepare_input("build_config", preset="adapt", fields=get_adapt_fields(harness))


def time_onnx_runtime(
    harness: Harness, name: str, task: str, serving: Serving, **arguments: Any
) -> Result:
    config, file = get_adapt_config(harness), str(harness.work_directory / "dinov2.onnx")
    weights, size = config["model"]["weights"], config["data"]["crop"]
    graph = harness.prepare_input("export_onnx_graph", weights=weights, size=size, file=file)
    graph = (
        harness.prepare_input("quantize_graph", **graph) if serving.precision == "int8" else graph
    )
    job = {"serving": [serving.batch, serving.shared], **graph, **arguments}
    result = harness.time_task(f"{name}: {ONNX_RUNTIME}, {serving}", SERVER, task, True, **job)
    return result | {"setup": str(serving)}


def time_pytorch(harness: Harness, name: str, task: str, setup: Setup, **arguments: Any) -> Result:
    job = {"config": get_adapt_config(harness), "setup": setup, "device": harness.device}
    return harness.time_task(format_key(name, setup), ADAPT, task, True, **job, **arguments)


def time_our_adapt(harness: Harness) -> Result:
    fields = get_adapt_fields(harness)
    directories = [fields.pop("data.source"), fields.pop("data.target")]
    return time_training_command(harness, "adapt", ["adapt", *directories], fields)


def time_pytorch_adapt(harness: Harness, setup: Setup) -> Result:
    workdir = harness.reserve_directory(format_key("adapt", setup))
    return time_pytorch(harness, "adapt", "adapt_head", setup, workdir=str(workdir))


def list_cold_compile_modes(harness: Harness) -> list[Fields]:
    """On a CPU, torch.compile takes longer than the whole command does without it."""
    return list_compile_modes(harness) if harness.thorough else []


def compare_adapt(harness: Harness) -> Comparison:
    measure = functools.partial(time_pytorch_adapt, harness)
    tried = tune_pytorch(harness, measure, True, list_cold_compile_modes(harness))
    return build_comparison(time_our_adapt(harness), measure(STOCK), tried)


def get_embedding_arguments(harness: Harness) -> Fields:
    files = sorted(map(str, Path(prepare_images(harness)["data.target"]).glob("*/*")))
    if harness.device == "cpu":
        files = files[:: max(1, len(files) // CPU_IMAGE_COUNT)][:CPU_IMAGE_COUNT]
    return {"files": files, "seconds": harness.options.seconds}


def time_servings(harness: Harness) -> dict[Serving, Result]:
    return {
        serving: time_onnx_runtime(
            harness, "embed", "time_embedding", serving, **get_embedding_arguments(harness)
        )
        for serving in SERVINGS
    }


def compare_embed(harness: Harness) -> Comparison:
    job = get_embedding_arguments(harness)

    def measure(setup: Setup) -> Result:
        return time_pytorch(harness, "embed", "time_embedding", setup, **job)

    ours = harness.time_task(
        "embed: ours", EMBEDDING, "time_embedding", True, config=get_adapt_config(harness), **job
    )
    tried = tune_pytorch(harness, measure, True, list_compile_modes(harness))
    result = build_comparison(ours, measure(STOCK), tried)
    result["images"] = len(job["files"])
    if harness.device == "cpu":
        by_serving = time_servings(harness)
        result["contenders"][ONNX_RUNTIME] = by_serving[select_fastest(by_serving)]
        in_int8 = select_fastest(by_serving)._replace(precision="int8")
        result["contenders"][f"{ONNX_RUNTIME} in int8"] = time_onnx_runtime(
            harness, "embed", "time_embedding", in_int8, **job
        )
        result["tried"] |= {f"{ONNX_RUNTIME}, {serving}": x for serving, x in by_serving.items()}
    return result


def compare_predict(harness: Harness, is_single_image: bool = False) -> Comparison:
    name, target = (
        "predict-one" if is_single_image else "predict",
        prepare_images(harness)["data.target"],
    )
    path = str(min(Path(target).glob("*/*"))) if is_single_image else target
    time_our_adapt(harness)
    time_pytorch_adapt(harness, STOCK)
    argv = ["predict", path, f"--workdir={harness.reserve_directory('adapt: ours')}"]
    head = str(harness.reserve_directory(format_key("adapt", STOCK)))

    def measure(setup: Setup) -> Result:
        return time_pytorch(harness, name, "predict_labels", setup, workdir=head, images=path)

    ours = harness.time_command(f"{name}: ours", CLI, argv, cold=True)
    tried = tune_pytorch(
        harness,
        measure,
        not is_single_image,
        [] if is_single_image else list_cold_compile_modes(harness),
    )
    result = build_comparison(ours, measure(STOCK), tried)
    if harness.device == "cpu":
        serving = (
            Serving(1, shared=True) if is_single_image else select_fastest(time_servings(harness))
        )
        job = {"workdir": head, "images": path}
        result["contenders"][ONNX_RUNTIME] = time_onnx_runtime(
            harness, name, "predict_labels", serving, **job
        )
    if is_single_image:
        harness.time_command(f"{name}: ours, to fill the cache", CLI, argv, cold=False)
        again = harness.time_command(f"{name}: ours again", CLI, argv, cold=False)
        result["contenders"]["ours, compiled before"] = again
    return result

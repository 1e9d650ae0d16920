"""The inference benchmark's baselines compute the same outputs from the same images."""

import numpy as np
import pytest
import torch
import transformers
from ml_collections import ConfigDict

from benchmarks import inputs, onnx_runtime, table
from benchmarks.pytorch import adapt, data
from benchmarks.pytorch.setups import STOCK


@pytest.mark.filterwarnings("ignore")  # PyTorch's exporter emits many.
def test_onnx_runtime_embeddings_match_pytorch(domains_root, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "patch_size": 4}
    model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes, image_size=20))
    model.save_pretrained(tmp_path)
    graph = inputs.export_onnx_graph(str(tmp_path), 12, str(tmp_path / "graph.onnx"))["graph"]
    images = data.read_class_directories(domains_root / "day")
    config = {"model": {"weights": str(tmp_path)}}
    config["data"] = {"resize": 12, "crop": 12, "augment": "none", "flip": False}

    expected = adapt.Embedder(ConfigDict(config), STOCK, "cpu")(images)

    for runtime_options in ((1, False), (5, True)):
        actual = onnx_runtime.Embedder(graph, *runtime_options)(images.paths)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_cpu_benchmark_samples_each_class_evenly(tmp_path):
    for domain in ("amazon", "webcam"):
        for name, count in (("bike", 30), ("mug", 3)):
            (directory := tmp_path / domain / "images" / name).mkdir(parents=True)
            for n in range(count):
                (directory / f"{n:02}.jpg").touch()

    inputs.find_office31(str(tmp_path), str(tmp_path / "sample"))

    bikes, mugs = (sorted((tmp_path / "sample/webcam" / x).iterdir()) for x in ("bike", "mug"))
    assert [int(link.resolve().stem) for link in bikes] == list(range(0, 30, 3)) and len(mugs) == 3


def test_table_has_a_speedup_for_each_baseline_and_an_embedding_rate():
    seconds = {"ours": 0.01, "ONNX Runtime": 0.025, "ours, compiled before": 0.005}
    case = {"images": 64, "contenders": {name: {"seconds": x} for name, x in seconds.items()}}
    rows = [(row["speed-up"], row["images/s"]) for row in table.format_case_rows("embed", case, 1)]
    assert rows == [("", "100.0"), ("2.50×", "40.0"), ("", "200.0")]

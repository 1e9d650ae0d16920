"""Dynamic int8 quantization of transformer layers, and their execution in ONNX Runtime."""

import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from biat_tsc.models import transformer
from biat_tsc.models.onnx.convert import Equation, Graph, Rule
from biat_tsc.utils.parallel import get_cpu_count

# Without VNNI, x86 adds two products of a uint8 and a weight in 16 bits: 2 · 255 · 64 just fits.
MAX_QUANTIZED_WEIGHT = 64
ROTATION_SIZE = 32  # Channels per Hadamard block. Larger blocks are slower and gain little.
MIN_SCALE = 1e-20  # The scale of a row of zeros.


def _convert_linear(g: Graph, e: Equation, x: str, kernel: str, bias: str = "") -> str:
    """Quantizes a linear layer after a Hadamard rotation of its input and kernel.

    Outlier channels would otherwise leave the others few of the 256 levels. The rotation spreads
    them over a block and preserves the product.
    """
    rows = g.pop_constant(kernel).T
    outputs, inputs = rows.shape
    rotation = _make_hadamard_matrix(size := math.gcd(inputs, ROTATION_SIZE))
    rows = (rows.reshape(-1, size) @ rotation).reshape(rows.shape)
    blocks = g.reshape(x, (-1, size))
    x = g.add_node("MatMul", blocks, g.add_shared_constant(f"rotation{size}", rotation))
    x = g.reshape(x, e.invars[0].aval.shape)
    if outputs >= inputs:
        return _add_quantized_matmul(g, x, rows, bias)
    # The MLP's hidden layer also has outlier tokens, so each token gets its own scale.
    highest = g.add_node("ReduceMax", x, g.add_constant([-1]))
    negated_lowest = g.add_node("Neg", g.add_node("ReduceMin", x, g.add_constant([-1])))
    scales = g.add_node("Max", highest, negated_lowest, g.add_constant(MIN_SCALE, np.float32))
    y = g.add_node("Mul", _add_quantized_matmul(g, g.add_node("Div", x, scales), rows), scales)
    return g.add_node("Add", y, bias) if bias else y


def _add_quantized_matmul(g: Graph, x: str, rows: np.ndarray, bias: str = "") -> str:
    """Adds `x @ rows.T + bias`, with one quantization scale for each row."""
    scales = np.maximum(np.maximum(rows.max(1), -rows.min(1)), MIN_SCALE) / MAX_QUANTIZED_WEIGHT
    quantized = np.rint(rows / scales[:, None]).astype(np.int8)
    weights = g.add_constant(quantized.T, np.int8), g.add_constant(scales, np.float32)
    return g.add_contrib_node("DynamicQuantizeMatMul", x, *weights, "", bias)


@functools.cache
def _make_hadamard_matrix(size: int) -> np.ndarray:
    """Returns an orthonormal Hadamard matrix. `size` must be a power of two."""
    if size == 1:
        return np.ones((1, 1), np.float32)
    block = np.array([[1, 1], [1, -1]], np.float32) * 0.5**0.5
    return np.kron(block, _make_hadamard_matrix(size // 2))


def _convert_attention(g: Graph, e: Equation, *qkv: str) -> str:
    shapes = [x.aval.shape for x in e.invars]
    heads, width = shapes[0][2:]
    joined = (g.reshape(x, (*s[:2], heads * width)) for x, s in zip(qkv, shapes, strict=True))
    return g.reshape(g.add_contrib_node("MultiHeadAttention", *joined, num_heads=heads), shapes[0])


def _convert_layer_norm(g: Graph, e: Equation, x: str, scale: str, bias: str, epsilon: str) -> str:
    return g.add_node("LayerNormalization", x, scale, bias, epsilon=float(g.pop_constant(epsilon)))


def _get_jaxpr_name(function: Any) -> str:
    """Raises AttributeError if `function` is not jitted, since its rule would then never match."""
    return function.__wrapped__.__name__


LAYER_RULES: dict[str, Rule] = {
    _get_jaxpr_name(transformer.attention): _convert_attention,
    _get_jaxpr_name(transformer.erf_gelu): lambda g, e, x: g.add_contrib_node("Gelu", x),
    _get_jaxpr_name(transformer.layer_norm): _convert_layer_norm,
    _get_jaxpr_name(transformer.linear): _convert_linear,
}


class PerSampleSession:
    """Runs each sample alone on one thread, so results depend on neither batch nor CPU count."""

    def __init__(self, model: bytes):
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read on import.
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # For builds that do not read it.
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._model, self._executor = model, ThreadPoolExecutor(get_cpu_count())
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._input = self._session.get_inputs()[0].name

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        return np.concatenate(list(self._executor.map(self._run_sample, batch)))

    def _run_sample(self, sample: np.ndarray) -> np.ndarray:
        return self._session.run(None, {self._input: sample[None]})[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return PerSampleSession, (self._model,)

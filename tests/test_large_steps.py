"""The memory and speed optimizations of full-size steps, which must not change the gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from benchmarks import memory
from biat_tsc import load_config
from biat_tsc.methods.batch import Batch
from biat_tsc.models.convnets import ResNet18
from biat_tsc.models.layers import convolve, max_pool
from biat_tsc.training import steps
from biat_tsc.training.build import build_method

RANDOM = np.random.default_rng(0)


def assert_same_gradients(jax_function, torch_function, *inputs):
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    expected = torch_function(tensors[0].permute(0, 3, 1, 2), *tensors[1:]).permute(0, 2, 3, 1)
    weights = RANDOM.normal(size=expected.shape).astype(np.float32)
    expected.backward(torch.tensor(weights))
    for index, tensor in enumerate(tensors):  # Separately: BiAT needs only the image's gradient.
        gradient = jax.jit(jax.grad(lambda *x: jnp.vdot(jax_function(*x), weights), index))(*inputs)
        np.testing.assert_allclose(gradient, tensor.grad, atol=1e-3)


@pytest.mark.parametrize(
    ("image_size", "kernel_size", "stride", "padding"), [(16, 7, 2, 3), (54, 11, 4, 2)]
)
def test_first_layer_gradients_match_pytorch(image_size, kernel_size, stride, padding):
    x = RANDOM.normal(size=(2, image_size, image_size, 3)).astype(np.float32)
    kernel = RANDOM.normal(size=(kernel_size, kernel_size, 3, 4)).astype(np.float32)
    assert_same_gradients(
        lambda x, kernel: convolve(x, kernel, (stride, stride), [(padding, padding)] * 2),
        lambda x, kernel: torch.conv2d(x, kernel.permute(3, 2, 0, 1), None, stride, padding),
        x,
        kernel,
    )


@pytest.mark.parametrize(("image_size", "padding"), [(8, 1), (7, 0)])
def test_max_pool_breaks_ties_like_pytorch(image_size, padding):
    x = RANDOM.integers(3, size=(2, image_size, image_size, 2)).astype(
        np.float32
    )  # Many values are equal.
    assert_same_gradients(
        lambda x: max_pool(x, padding), lambda x: torch.max_pool2d(x, 3, 2, padding), x
    )


def compute_temporary_bytes():
    fields = {"model.backbone": "resnet18", "model.weights": "random", "model.precision": "float32"}
    method = build_method(load_config("domainnet:biat", fields), 5)
    x = jax.ShapeDtypeStruct((32, 224, 224, 3), jnp.float32)
    labels = jax.ShapeDtypeStruct((32,), jnp.int32)
    batch = Batch(x, labels, x, labels, x, labels)
    state = jax.eval_shape(lambda b: method.init(jax.random.key(0), b, None, 9), batch)
    # conftest.py selects the preset FAST_COMPILE, which plans other buffers than a real run's.
    options = {"xla_cpu_opt_preset": "CPU_OPT_PRESET_DEFAULT"}
    program = steps.lower_step(method, state, batch, np.int32(0)).compile(options)
    return program.memory_analysis().temp_size_in_bytes


def test_ordered_large_step_needs_less_memory(monkeypatch):
    monkeypatch.setattr(ResNet18, "depths", (1, 1, 1, 1))
    ordered_bytes = compute_temporary_bytes()
    monkeypatch.setattr(steps, "LARGE_BATCH_ELEMENTS", np.inf)
    assert ordered_bytes < min(1.15e9, 0.9 * compute_temporary_bytes())


def test_memory_table_counts_the_state_and_the_batch(monkeypatch):
    monkeypatch.setattr(memory, "GIGABYTE", 1e3)
    *names, argument_size, temporary_size, _ = memory.measure_preset("adapt", "float32")
    assert names == ["adapt", "committee", "dinov2_small", "float32"]
    weights_and_moments = 3 * 4 * (384 + 31) * 512 / 1e3
    assert weights_and_moments < float(argument_size) < 3 * weights_and_moments
    assert float(temporary_size) > 0

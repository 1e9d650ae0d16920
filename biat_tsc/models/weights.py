"""Reads pretrained weights, and converts between Flax variables and PyTorch state dicts."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from biat_tsc.models.checksums import verify_pretrained_file
from biat_tsc.models.hub import WEIGHTS_FILES, resolve_file
from biat_tsc.utils.errors import UserError

Tensors = Mapping[str, np.ndarray]  # With PyTorch's names and layouts.

TORCH_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
TORCH_AXES = {2: (1, 0), 4: (3, 2, 0, 1)}  # Of dense and convolution kernels.


def to_torch(variables: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Converts Flax variable collections to a PyTorch state dict of NumPy arrays."""
    tensors = {}
    for path, value in jax.tree.leaves_with_path(variables):
        name, axes = _get_torch_layout(path, value.ndim)
        tensors[name] = np.ascontiguousarray(np.transpose(np.asarray(value), axes))
    return tensors


def from_torch(tensors: Tensors, shapes: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Converts a PyTorch state dict to float32 Flax variables.

    Args:
        tensors: The state dict. Unused entries are ignored.
        shapes: A pytree with the structure and shapes of the result.
        origin: The source of `tensors`, for the error message.

    Raises:
        UserError: If a tensor is missing or has the wrong shape.
    """

    def get_variable(path: tuple[Any, ...], expected: Any) -> np.ndarray:
        name, axes = _get_torch_layout(path, expected.ndim)
        shape = tuple(expected.shape[axis] for axis in axes)
        if name not in tensors or tensors[name].shape != shape:
            raise UserError(
                f"{origin} does not fit the backbone: it has no tensor {name} of shape {shape}."
            )
        return np.transpose(tensors[name], np.argsort(axes).tolist()).astype(np.float32, copy=False)

    return jax.tree.map_with_path(get_variable, dict(shapes))


def _get_torch_layout(path: tuple[Any, ...], ndim: int) -> tuple[str, tuple[int, ...]]:
    """Returns a variable's PyTorch name, and the permutation to PyTorch's axis order."""
    *layers, leaf = ".".join(entry.key for entry in path[1:]).split(".")
    axes = TORCH_AXES[ndim] if leaf == "kernel" and ndim in TORCH_AXES else tuple(range(ndim))
    return ".".join([*layers, TORCH_LEAVES.get(leaf, leaf)]), axes


def hash_tensors(tensors: Tensors) -> str:
    """Returns the SHA-256 of the names and bytes, or the cached `digest` of `LazyTensors`."""
    if cached := getattr(tensors, "digest", None):
        return cached
    hasher = hashlib.sha256()
    for name in sorted(tensors):
        hasher.update(name.encode())
        hasher.update(np.ascontiguousarray(tensors[name]).view(np.uint8).data)
    return hasher.hexdigest()


def read_tensors(source: str, prefix: str = "") -> Tensors:
    """Reads the tensors whose names start with `prefix`, without executing pickled code.

    Args:
        source: A file, a directory or a Hugging Face repository.
        prefix: It stays in the returned names.

    Raises:
        UserError: If the file is missing, corrupt, or contains anything but tensors.
    """
    path = resolve_file(source, *WEIGHTS_FILES)
    try:
        if path.suffix != ".safetensors":
            return {name: x for name, x in _read_pytorch(path).items() if name.startswith(prefix)}
        verify_pretrained_file(path)
        with safetensors.safe_open(path, "np") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names if name.startswith(prefix)}
    except UserError:
        raise
    except Exception as error:  # Each reader has its own exception types.
        reason = str(error).partition("\n")[0][:200]
        raise UserError(f"Cannot read {path} as plain weights: {reason}") from error


def _read_pytorch(path: Path) -> Tensors:
    try:
        import torch
    except ImportError:
        raise UserError(
            f"Reading {path} needs PyTorch: install the `torch` extra, or give a .safetensors file."
        ) from None
    tensors = torch.load(path, map_location="cpu", weights_only=True)
    return {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}

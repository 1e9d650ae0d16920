"""Vision transformers: DINOv2 (Oquab et al., TMLR 2024), ViT, and SigLIP's and CLIP's towers."""

import math
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from biat_tsc.models.architecture import RESAMPLING, Architecture
from biat_tsc.models.backbone import Backbone
from biat_tsc.models.preprocessing import Preprocessing
from biat_tsc.models.transformer import CLIP, DINOV2, VIT, Transformer, project_tokens
from biat_tsc.models.weights import Tensors, read_tensors

VISION_PREFIX = "vision_model."  # Of the image tower's tensors in SigLIP and CLIP.


class VisionTransformer(Transformer, Backbone):  # type: ignore[override]
    is_matmul_bound: ClassVar = True

    @property
    def stages(self) -> tuple[str, ...]:  # type: ignore[override]
        blocks = (f"block{n}" for n in range(self.architecture.num_hidden_layers))
        return ("embeddings", *blocks, *["pool"] * self.is_family("siglip"))

    @property
    def min_image_size(self) -> int:  # type: ignore[override]
        return self.architecture.patch_size

    @property
    def signature(self) -> str:
        is_generic = type(self) is VisionTransformer
        return self.architecture.to_json() if is_generic else super().signature

    @property
    def supports_int8(self) -> bool:
        """int8 lowers SigLIP's accuracy on similar images, and a plugin's subclass is untested."""
        return self.is_family("dinov2") and bool(self.signature)

    @property
    def transformers_config(self) -> dict[str, object]:
        return self.architecture.config

    @property
    def processor_config(self) -> dict[str, object]:
        """The config of a transformers image processor that resizes to a square and crops."""
        preprocessing = self.preprocessing
        return {
            "image_processor_type": "BitImageProcessor",
            "size": {"height": preprocessing.resize, "width": preprocessing.resize},
            "crop_size": {"height": preprocessing.crop, "width": preprocessing.crop},
            "resample": RESAMPLING.index(preprocessing.resample),
            "image_mean": preprocessing.mean,
            "image_std": preprocessing.std,
        }

    @nn.nowrap
    def is_family(self, *families: str) -> bool:
        return self.architecture.model_type.startswith(families)

    def stage(self, name: str, x: Array, training: bool) -> Array:
        is_tower = self.is_family("siglip", "clip")
        if name == "embeddings":
            return self.embed_tower_images(x) if is_tower else self.embed_images(x)
        final_norm = f"{VISION_PREFIX}post_layernorm" if is_tower else "layernorm"
        if name == "pool":
            return self.pool_tokens(self.apply_norm(x, final_norm), f"{VISION_PREFIX}head")
        layers = f"{VISION_PREFIX}encoder.layers" if is_tower else "encoder.layer"
        block = f"{layers}.{name.removeprefix('block')}"
        names = CLIP if is_tower else VIT if self.is_family("vit") else DINOV2
        if name != self.stages[-1]:
            return self.apply_block(x, block, names)
        # Nothing reads the last block's patch tokens.
        return self.apply_norm(self.apply_block(x, block, names, slice(1))[:, 0], final_norm)

    def embed_images(self, images: Array) -> Array:
        """Returns DINOv2's or ViT's tokens: the class token, any registers, and the patches."""
        tokens = self.embed_patches(images, "embeddings.patch_embeddings.projection")
        positions = self.get_weight("embeddings.position_embeddings", 1, 1 + self.grid_size**2, -1)
        tokens = self.add_positions(tokens, positions[0, 1:])
        if self.is_family("dinov2") and self.architecture.use_mask_token:
            self.get_weight("embeddings.mask_token", 1, -1)  # Unused, but exports must have it.
        prefix = [self.get_weight("embeddings.cls_token", 1, 1, -1) + positions[:, :1]]
        if self.is_family("dinov2_with_registers"):
            count = self.architecture.num_register_tokens
            prefix.append(self.get_weight("embeddings.register_tokens", 1, count, -1))
        return _prepend_tokens(prefix, tokens)

    def embed_tower_images(self, images: Array) -> Array:
        """Returns SigLIP's patch tokens, or CLIP's class token and patch tokens."""
        name, is_clip = f"{VISION_PREFIX}embeddings", self.is_family("clip")
        tokens = self.embed_patches(images, f"{name}.patch_embedding", bias=not is_clip)
        token_count = is_clip + self.grid_size**2
        positions = self.get_weight(f"{name}.position_embedding.weight", token_count, -1)
        if not is_clip:
            return self.add_positions(tokens, positions)
        prefix = self.get_weight(f"{name}.class_embedding", -1) + positions[None, :1]
        tokens = _prepend_tokens([prefix], self.add_positions(tokens, positions[1:]))
        return self.apply_norm(tokens, f"{VISION_PREFIX}pre_layrnorm")  # Misspelled upstream.

    def embed_patches(self, images: Array, name: str, bias: bool = True) -> Array:
        """Projects each patch of (N, H, W, 3) `images` to a token."""
        patch_size = self.architecture.patch_size
        batch_size, size = images.shape[0], images.shape[1] // patch_size
        patches = images[:, : size * patch_size, : size * patch_size]
        patches = patches.reshape(batch_size, size, patch_size, size, patch_size, 3).swapaxes(2, 3)
        kernel = self.get_weight(f"{name}.kernel", patch_size, patch_size, 3, -1)
        kernel = kernel.reshape(-1, self.width)
        tokens = project_tokens(patches.reshape(batch_size, size * size, -1), kernel, self.dtype)
        return tokens + self.get_weight(f"{name}.bias", -1) if bias else tokens

    @property
    def grid_size(self) -> int:
        """The side of the position embeddings' grid, in patches."""
        return self.architecture.image_size // self.architecture.patch_size

    def add_positions(self, tokens: Array, positions: Array) -> Array:
        """Adds position embeddings, which are interpolated if the image has another size."""
        if tokens.shape[1] == len(positions):
            return tokens + positions
        antialias = self.is_family("dinov2_with_registers")
        matrix = _make_bicubic_matrix(self.grid_size, math.isqrt(tokens.shape[1]), antialias)
        grid = positions.reshape(self.grid_size, self.grid_size, -1)
        grid = jnp.einsum("ih,hwc,jw->ijc", matrix, grid, matrix, precision="highest")
        return tokens + grid.reshape(1, tokens.shape[1], -1)

    def pool_tokens(self, tokens: Array, name: str) -> Array:
        """Attention pooling with one learned query."""
        probe = self.get_weight(f"{name}.probe", 1, 1, -1).repeat(tokens.shape[0], 0)
        in_proj = f"{name}.attention.in_proj"
        kernels = jnp.split(self.get_weight(f"{in_proj}_weight", 3 * self.width, -1), 3)
        biases = jnp.split(self.get_weight(f"{in_proj}_bias", 3 * self.width), 3)
        qkv = zip((probe, tokens, tokens), kernels, biases, strict=True)
        x = self.apply_attention(*(project_tokens(y, w.T, self.dtype) + b for y, w, b in qkv))
        x = self.linear(x[:, 0], f"{name}.attention.out_proj")
        return x + self.apply_mlp(self.apply_norm(x, f"{name}.layernorm"), name, CLIP)

    @nn.nowrap
    def read_weights(self, source: str) -> Tensors:
        """Also finds the tensors in a larger model, with a text tower or a classifier head."""
        model_prefix = VISION_PREFIX if self.is_family("siglip", "clip") else ""
        file_prefix = model_prefix or f"{self.architecture.model_type}."
        tensors = read_tensors(source, file_prefix) or read_tensors(source)
        return {model_prefix + name.removeprefix(file_prefix): x for name, x in tensors.items()}


def make_vit(architecture: Architecture) -> VisionTransformer:
    preprocessing = make_preprocessing(architecture)
    return VisionTransformer(architecture=architecture, preprocessing=preprocessing)


def make_preprocessing(architecture: Architecture) -> Preprocessing:
    size, mean, std = architecture.size, architecture.image_mean, architecture.image_std
    return Preprocessing(size, size, resample=architecture.resample, mean=mean, std=std)


def _prepend_tokens(prefix: list[Array], tokens: Array) -> Array:
    """Broadcasts `prefix` over the batch, and concatenates them before `tokens`."""
    copies = (jnp.broadcast_to(x, (tokens.shape[0], *x.shape[1:])) for x in prefix)
    return jnp.concatenate([*copies, tokens], 1)


def _make_bicubic_matrix(size: int, new_size: int, antialias: bool) -> np.ndarray:
    """Returns the (new_size, size) matrix of PyTorch's bicubic resize. jax.image's differs."""
    centers = (np.arange(new_size)[:, None] + 0.5) * size / new_size - 0.5
    if antialias:  # As in Pillow, the kernel widens when downsampling.
        distances = np.abs(centers - np.arange(size)) / max(1, size / new_size)
        weights = _evaluate_cubic_kernel(distances, a=-0.5)
        return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    taps = np.floor(centers) + np.arange(-1, 3)
    weights = _evaluate_cubic_kernel(np.abs(centers - taps), a=-0.75)
    sources = np.eye(size)[taps.clip(0, size - 1).astype(int)]
    return np.einsum("nt,nts->ns", weights, sources).astype(np.float32)


def _evaluate_cubic_kernel(d: np.ndarray, a: float) -> np.ndarray:
    """Evaluates the cubic convolution kernel (Keys, 1981) at distances `d`."""
    near, far = ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.select([d <= 1, d < 2], [near, far])


BASE = {"model_type": "dinov2", "image_size": 518}
SMALL = BASE | {"hidden_size": 384, "num_attention_heads": 6}


class DINOv2(VisionTransformer):
    architecture: Architecture = Architecture.from_config(SMALL)


class DINOv2Base(VisionTransformer):
    architecture: Architecture = Architecture.from_config(BASE)

"""The vision-language model (VLM): SigLIP's embeddings of images and of class names."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from ml_collections import ConfigDict

from biat_tsc.config.fields import parse_embedding_dim
from biat_tsc.features.encoder import ImageEncoder, LazyTensors, infer_shapes, pad_rows
from biat_tsc.features.extraction import FeatureSplits
from biat_tsc.features.table import FeatureDataset, encode_subset
from biat_tsc.labelers.base import VLMFeatures, VLMSubset
from biat_tsc.models import siglip
from biat_tsc.models.hub import pin_source, resolve_file
from biat_tsc.models.network import Variables
from biat_tsc.models.weights import from_torch
from biat_tsc.utils import devices
from biat_tsc.utils.cache import Store, compute_cache_key
from biat_tsc.utils.errors import UserError

REPOSITORY = "google/siglip-base-patch16-224"
FILES = ("model.safetensors", "tokenizer.json")
OPT_OUT_HINT = "To run without the vision-language model, pass --config.model.large_teacher=false."
PROMPT = "this is a photo of {}."
CPU_MAX_IMAGES = 600  # These take as long as 1,700 images in DINOv2 small.
TEXT_BATCH_SIZE = 4


@dataclass(frozen=True)
class VLMEncoder:
    """SigLIP's files, its compute precision, and the maximum number of images to embed."""

    weights: Path
    tokenizer: Path
    precision: str
    max_images: int

    @classmethod
    def from_config(cls, model: ConfigDict) -> Self:
        """Resolves the files for `config.model`. It may download them, but reads none."""
        with _append_opt_out_hint():
            if parse_embedding_dim(model.backbone):
                raise UserError("model.large_teacher needs images, but the inputs are embeddings.")
            files = [find_vlm_file(model, name) for name in FILES]
            if files[0] == files[1]:
                raise UserError(f"{files[0]} must be a directory with {' and '.join(FILES)}.")
        default = CPU_MAX_IMAGES if devices.is_cpu_backend() else np.iinfo(np.int32).max
        return cls(files[0], files[1], model.precision, model.large_teacher_images or default)

    def extract_features(
        self, splits: FeatureSplits, subset: VLMSubset, class_texts: Sequence[str]
    ) -> VLMFeatures:
        """Embeds a text for each class and the images in `subset`, through the cache.

        Only one tower is in memory at a time. A stored source may shorten `subset.source`.

        Raises:
            UserError: If a stored source lacks this VLM's embeddings of some class.
        """
        text, encoder = self.embed_class_names(class_texts), self.build_image_encoder()
        pairs = zip((splits.source, splits.shots, splits.target), subset, strict=True)
        source, shots, target = (embed_images(x.select(n), encoder) for x, n in pairs)
        if len(source) < min(len(subset.source), len(class_texts)):
            raise UserError(f"The earlier run has no embeddings by {self.weights}. {OPT_OUT_HINT}")
        subset = subset._replace(source=subset.source[: len(source)])
        return VLMFeatures(subset, source, shots, target, text)

    def build_image_encoder(self) -> ImageEncoder:
        with _append_opt_out_hint():
            return build_image_tower(self.weights, self.precision)

    def embed_class_names(self, classes: Sequence[str]) -> np.ndarray:
        """Returns the (C, D) text embeddings of each class's prompt, through the cache."""
        tower, store = siglip.TextTower(_select_dtype(self.precision)), Store("names")
        with _append_opt_out_hint():
            tensors = LazyTensors.from_prefix(self.weights, "text_model.")
        fingerprint, token_ids = (tensors.digest, str(tower.dtype)), self._tokenize_prompts(classes)
        keys = [compute_cache_key(fingerprint, ids) for ids in token_ids]
        cached = store.get("rows", keys)
        if missing := {k: ids for k, ids in zip(keys, token_ids, strict=True) if k not in cached}:
            sample = jax.ShapeDtypeStruct((1, siglip.SEQUENCE_LENGTH), np.int32)
            _, shapes = infer_shapes(tower, sample)
            with _append_opt_out_hint():
                variables = jax.device_put(from_torch(tensors, shapes, str(self.weights)))
            del tensors
            for chunk in batched(missing, TEXT_BATCH_SIZE):
                tokens = pad_rows(np.array([missing[k] for k in chunk], np.int32), TEXT_BATCH_SIZE)
                rows = np.asarray(_embed_tokens(tower, variables, tokens), np.float32)
                cached |= zip(chunk, map(np.ndarray.tobytes, rows), strict=False)
            store.put(rows={key: cached[key] for key in missing})
        return np.stack([np.frombuffer(cached[key], np.float32) for key in keys])

    def _tokenize_prompts(self, classes: Sequence[str]) -> list[list[int]]:
        prompts = (PROMPT.format(format_class_name(name)) for name in classes)
        return siglip.tokenize_texts(self.tokenizer, prompts, siglip.SEQUENCE_LENGTH)


def build_image_tower(weights: Path, precision: str) -> ImageEncoder:
    """Returns SigLIP's image encoder. Its `weights` are read at the first cache miss."""
    tensors = LazyTensors.from_prefix(weights, "vision_model.")
    return ImageEncoder(
        siglip.SigLIP(_select_dtype(precision)), tensors, str(weights), tensors.digest
    )


def find_vlm_file(model: ConfigDict, name: str = FILES[0]) -> Path:
    source = model.large_teacher_weights or REPOSITORY
    return resolve_file(source, name, field="model.large_teacher_weights")


def embed_images(dataset: FeatureDataset, encoder: ImageEncoder) -> np.ndarray:
    return encode_subset(dataset, encoder, "for the VLM").take()


def pin_vlm_source(source: str, stored_source: str) -> str:
    """`pin_source` for `model.large_teacher_weights`."""
    with _append_opt_out_hint():
        return pin_source(source, stored_source, FILES[0], field="model.large_teacher_weights")


def _select_dtype(precision: str) -> Any:
    return devices.select_compute_dtype(precision, fast_on_cpu=True)


@contextlib.contextmanager
def _append_opt_out_hint() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise type(error)(f"{error} {OPT_OUT_HINT}") from error


@functools.partial(jax.jit, static_argnums=0)
def _embed_tokens(tower: siglip.TextTower, variables: Variables, tokens: np.ndarray) -> Any:
    return tower.apply(variables, tokens, False)


def format_class_name(name: str) -> str:
    """Splits a class name into words. The tokenizer would drop punctuation and join them."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))

"""SigLIP base (Zhai et al., ICCV 2023), matching transformers: an image and a text encoder."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import flax.linen as nn
import tokenizers
from jax import Array

from biat_tsc.models.architecture import Architecture
from biat_tsc.models.preprocessing import Preprocessing
from biat_tsc.models.transformer import CLIP, Transformer
from biat_tsc.models.vit import VisionTransformer, make_preprocessing

PAD_TOKEN = "</s>"


def tokenize_texts(tokenizer_file: Path, texts: Iterable[str], length: int) -> list[list[int]]:
    """Returns each text's token IDs, truncated or right-padded with `PAD_TOKEN` to `length`."""
    tokenizer: Any = tokenizers.Tokenizer.from_file(str(tokenizer_file))
    # transformers requires tokenizers < 0.24, so both APIs are installed beside this package.
    if tokenizers.__version__.startswith("0."):
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(length=length, pad_id=tokenizer.token_to_id(PAD_TOKEN))
        return [tokenizer.encode(text).ids for text in texts]
    from tokenizers import Padding, Truncation  # type: ignore[attr-defined]

    compiled = tokenizer.compile()
    padding = Padding(length=length, pad_id=compiled.token_to_id(PAD_TOKEN))
    truncation = Truncation(length)
    return [compiled.encode(text, padding=padding, truncation=truncation).ids for text in texts]


BASE = Architecture.from_config({"model_type": "siglip"})
PREPROCESSING = make_preprocessing(BASE)
TEXT_BLOCK_COUNT, VOCABULARY_SIZE, SEQUENCE_LENGTH = 12, 32_000, 64
IMAGE_PARAMETER_COUNT = 92_884_224


class SigLIP(VisionTransformer):
    """The image tower."""

    architecture: Architecture = BASE
    preprocessing: Preprocessing = PREPROCESSING


class TextTower(Transformer):
    """Embeds (N, SEQUENCE_LENGTH) token IDs. It was trained without a padding mask."""

    architecture: Architecture = BASE

    @nn.compact
    def __call__(self, tokens: Array, training: bool) -> Array:
        prefix = "text_model.embeddings"
        x = self.get_weight(f"{prefix}.token_embedding.weight", VOCABULARY_SIZE, -1)[tokens]
        x += self.get_weight(f"{prefix}.position_embedding.weight", SEQUENCE_LENGTH, -1)
        for n in range(TEXT_BLOCK_COUNT):
            x = self.apply_block(x, f"text_model.encoder.layers.{n}", CLIP)
        x = self.apply_norm(x[:, -1], "text_model.final_layer_norm")
        return self.linear(x, "text_model.head")

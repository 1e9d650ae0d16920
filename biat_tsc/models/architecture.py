"""Vision transformer architectures, parsed from Hugging Face config files. It imports no JAX."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from biat_tsc.models import hub
from biat_tsc.utils.errors import UserError

CONFIG_FILE, PROCESSOR_FILE = "config.json", "preprocessor_config.json"
EMBEDDINGS_HINT = "For any other model, compute its embeddings and pass them to `adapt`."
ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "gelu_new", "quick_gelu")
RESAMPLING = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # By Pillow's index.

# Each family's fields, with their defaults in the transformers library.
_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "image_size": 224}
_VIT: dict[str, Any] = _BASE | {"intermediate_size": 3072, "patch_size": 16}
_VIT |= {"hidden_act": "gelu", "layer_norm_eps": 1e-12}
_CLIP = _VIT | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_DINOV2 = _BASE | {"patch_size": 14, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
_DINOV2 |= {"mlp_ratio": 4, "qkv_bias": True, "use_swiglu_ffn": False}
FAMILIES: dict[str, dict[str, Any]] = {
    "dinov2": _DINOV2 | {"use_mask_token": True},
    "dinov2_with_registers": _DINOV2 | {"patch_size": 16, "num_register_tokens": 4},
    "vit": _VIT | {"qkv_bias": True},
    "siglip_vision_model": _VIT | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
    "clip_vision_model": _CLIP,
}

# The defaults of each family's image processor.
_INCEPTION = {"image_mean": (0.5,) * 3, "image_std": (0.5,) * 3}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_OPENAI = {"image_mean": (0.48145466, 0.4578275, 0.40821073)}
_OPENAI |= {"image_std": (0.26862954, 0.26130258, 0.27577711)}
PROCESSORS: dict[str, dict[str, Any]] = {
    "dinov2": _IMAGENET | {"resample": 3, "size": 224},
    "dinov2_with_registers": _IMAGENET | {"resample": 3, "size": 224},
    "vit": _INCEPTION | {"resample": 2},
    "siglip_vision_model": _INCEPTION | {"resample": 3},
    "clip_vision_model": _OPENAI | {"resample": 3},
}


@dataclass(frozen=True)
class Architecture:
    """Field names follow transformers and are stored keys. Those with defaults are optional."""

    model_type: str
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    image_size: int  # The resolution of the position embeddings.
    patch_size: int
    hidden_act: str
    layer_norm_eps: float
    size: int  # The resolution that the image processor outputs.
    resample: str
    image_mean: tuple[float, ...]
    image_std: tuple[float, ...]
    intermediate_size: int = 0
    mlp_ratio: float = 0
    qkv_bias: bool = True
    use_swiglu_ffn: bool = False
    use_mask_token: bool = True
    num_register_tokens: int = 0

    @classmethod
    def from_config(cls, model: dict[str, Any], processor: dict[str, Any] | None = None) -> Self:
        """Parses the contents of config.json and preprocessor_config.json.

        Raises:
            ValueError: If the model is not a supported vision transformer.
        """
        family = model.get("model_type")
        if family in ("siglip", "clip"):
            family, model = f"{family}_vision_model", model.get("vision_config") or {}
        if family not in FAMILIES:
            kind = f"a {family} model" if family else "no model of transformers"
            raise ValueError(f"it is {kind}, and only DINOv2, ViT, SigLIP and CLIP are supported")
        if model.get("num_channels", 3) != 3 or not model.get("vision_use_head", True):
            raise ValueError("it does not map an RGB image to one embedding")
        fields = {name: model.get(name, default) for name, default in FAMILIES[family].items()}
        fields |= {name: _parse_square_size(fields[name]) for name in ("image_size", "patch_size")}
        specified = {name: value for name, value in (processor or {}).items() if value is not None}
        pixels = _parse_processor({"size": fields["image_size"]} | PROCESSORS[family] | specified)
        return cls(family, **fields, **pixels)

    def __post_init__(self) -> None:
        counts = self.hidden_size, self.num_attention_heads, self.num_hidden_layers, self.patch_size
        if not all(isinstance(n, int) and n > 0 for n in counts) or counts[0] % counts[1]:
            raise ValueError("its dimensions are not valid for a transformer")
        if self.model_type not in FAMILIES or self.hidden_act not in ACTIVATIONS:
            raise ValueError(f"a {self.model_type} model with {self.hidden_act} is not supported")

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            fields = json.loads(text)
            return cls(**fields | {k: tuple(fields[k]) for k in ("image_mean", "image_std")})
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"The run's model.architecture is damaged: {error}.") from error

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @property
    def config(self) -> dict[str, Any]:
        """The fields of config.json."""
        return {name: getattr(self, name) for name in ("model_type", *FAMILIES[self.model_type])}

    @property
    def mlp_dim(self) -> int:
        width = self.intermediate_size or int(self.mlp_ratio * self.hidden_size)
        return (int(width * 2 / 3) + 7) // 8 * 8 if self.use_swiglu_ffn else width


def read_architecture(source: str) -> Architecture:
    """Reads a Hugging Face repository, or a directory, in which the processor file is optional."""
    try:
        model = _read_json(source, CONFIG_FILE)
        default = Architecture.from_config(model)
        if not (hub.is_repository(source) or hub.find_local_file(source, PROCESSOR_FILE)):
            return default
        return Architecture.from_config(model, _read_json(source, PROCESSOR_FILE))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise UserError(f"{source} cannot be a backbone: {error}. {EMBEDDINGS_HINT}") from error


def _read_json(source: str, name: str) -> dict[str, Any]:
    if Path(source).expanduser().is_file():
        raise UserError(f"model.backbone must be a model's directory, but {source} is a file.")
    return dict(json.loads(hub.resolve_file(source, name, field="model.backbone").read_bytes()))


def _parse_processor(processor: dict[str, Any]) -> dict[str, Any]:
    """Returns the preprocessing fields, with the mean and std rescaled for pixels in [0, 1]."""
    scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    identity = {} if processor.get("do_normalize", True) else {"image_mean": 0, "image_std": 1}

    def get_channel_values(name: str) -> tuple[float, ...]:
        value = (processor | identity)[name]
        red, green, blue = value if isinstance(value, list | tuple) else [value] * 3
        return tuple(x / (255 * scale) for x in (red, green, blue))

    crop = processor.get("do_center_crop", True) and processor.get("crop_size")
    return {
        "size": _parse_square_size(crop or processor["size"]),
        "resample": RESAMPLING[processor["resample"]],
        **{name: get_channel_values(name) for name in ("image_mean", "image_std")},
    }


def _parse_square_size(size: Any) -> int:
    """Returns the side length from an integer, a list or a dict of equal lengths."""
    lengths = list(size.values()) if isinstance(size, dict) else size
    side, *others = set(filter(None, lengths if isinstance(lengths, list) else [lengths]))
    if others:
        raise ValueError(f"{size} is not square")
    return int(side)

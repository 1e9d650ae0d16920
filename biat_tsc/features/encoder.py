"""Encoders map a run's input kind, images or embeddings, to the input of its trainable network."""

import contextlib
import functools
import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from biat_tsc.data.readers.directories import get_file_version
from biat_tsc.models.backbone import Backbone
from biat_tsc.models.layers import Subnetwork
from biat_tsc.models.network import Variables
from biat_tsc.models.preprocessing import Preprocessing
from biat_tsc.models.weights import Tensors, from_torch, hash_tensors, read_tensors
from biat_tsc.utils import __version__, devices
from biat_tsc.utils.cache import Store, compute_cache_key
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.parallel import get_cpu_count

MIN_FILE_AGE_SECONDS = 2  # A newer file could change again without a new modification time.


class LazyTensors(Tensors):
    """Tensors that are read on first access. Their hash is cached until the file changes.

    Args:
        file: The weights file.
        selector: Identifies the subset of the file that `read` returns.
        read: Reads the tensors.
    """

    def __init__(self, file: Path, selector: str, read: Callable[[], Tensors]):
        self._file, self._read, self._version = file, read, get_file_version(file)
        is_old_enough = max(self._version[1:], default=0) / 1e9 < time.time() - MIN_FILE_AGE_SECONDS
        key = compute_cache_key(__version__, str(file.resolve()), self._version, selector)
        cached_hash = Store("hashes", read_only=True).get("stamps", [key]).get(key)
        self.digest = cached_hash.decode() if cached_hash else hash_tensors(self)
        if is_old_enough and not cached_hash:
            with contextlib.suppress(UserError):  # `predict` needs no writable cache.
                Store("hashes").put(stamps={key: self.digest.encode()})

    @classmethod
    def from_prefix(cls, file: Path, prefix: str) -> Self:
        return cls(file, prefix, lambda: read_tensors(str(file), prefix))

    @functools.cached_property
    def _tensors(self) -> Tensors:
        tensors = self._read()
        # Runs share a file through hard links, and each new or removed link changes its version.
        # Without a digest yet, the constructor is about to hash these very tensors.
        is_unchanged = get_file_version(self._file) == self._version or not hasattr(self, "digest")
        if not is_unchanged and hash_tensors(tensors) != self.digest:
            raise UserError(f"{self._file} changed during the run.")
        return tensors

    def __getitem__(self, name: str) -> np.ndarray:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UncachedStages:
    """Frozen stages as an argument of a jitted function. They run in evaluation mode."""

    backbone: Backbone = field(metadata={"static": True})
    variables: Variables

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.asarray(self.backbone.apply(self.variables, x, False))


@dataclass(frozen=True, eq=False)
class EmbeddingEncoder:
    """The encoder of a run whose inputs are embeddings. It passes them on unchanged."""

    embedding_dim: int
    origin: str

    tensors: ClassVar[Tensors] = {}
    variables: ClassVar[Variables] = {}
    shapes: ClassVar[Variables] = {}
    base_weights: ClassVar[Variables] = {}
    weights_hash: ClassVar[str] = hash_tensors({})
    chunk_size: ClassVar[int] = 128

    @property
    def input(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.embedding_dim,), np.float32)

    @property
    def output(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, self.embedding_dim), np.float32)

    @property
    def embedding_key(self) -> str:
        return f"input{self.embedding_dim}"

    def load_into_memory(self) -> Self:
        return self

    def encode_in_jax(self, embeddings: jax.Array) -> jax.Array:
        return embeddings


@dataclass(frozen=True, eq=False)
class ImageEncoder:
    """A backbone's frozen stages. With no stages, it passes the images on unchanged."""

    backbone: Backbone
    tensors: Tensors
    origin: str  # Of the tensors, for messages.
    weights_hash: str  # Of the whole pretrained backbone, of which `tensors` may be a subset.
    int8: bool = False  # Whether a call runs in ONNX Runtime, with int8 matrix products.
    is_cached: bool = True  # Whether they run once for each image, or on every augmented batch.
    adapted_stages: Backbone | None = None  # The remaining stages, if LoRA keeps them frozen too.

    @property
    def preprocessing(self) -> Preprocessing:
        return self.backbone.preprocessing

    @property
    def chunk_size(self) -> int:
        """The images per call. On a CPU, few enough that their activations fit in its cache."""
        if self.int8:  # Images run one per thread, so this only keeps all CPUs busy.
            return max(16, get_cpu_count())
        size = max(2, 2 * 224**2 // self.preprocessing.crop**2) if devices.is_cpu_backend() else 128
        return min(size, 128) * jax.local_device_count()

    @property
    def input(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of one resized image."""
        return jax.ShapeDtypeStruct((*[self.preprocessing.resize] * 2, 3), np.uint8)

    @functools.cached_property
    def row(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of one image's row in a feature table."""
        if self.backbone.is_empty:
            return self.input
        return self.output.update(shape=self.output.shape[1:])

    @property
    def output(self) -> jax.ShapeDtypeStruct:
        """The input of the stages that follow, for a batch of one image."""
        if self.backbone.has_all_stages and self.backbone.signature:  # Avoids a slow trace.
            return jax.ShapeDtypeStruct((1, self.backbone.width), jnp.float32)
        return infer_shapes(self.backbone, self.image)[0]

    @property
    def image(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, *[self.preprocessing.crop] * 2, 3), jnp.float32)

    @property
    def precision(self) -> str:
        return "int8" if self.int8 else str(self.backbone.dtype)

    @property
    def fingerprint(self) -> tuple[object, ...]:
        """Everything that a row depends on, except the image. It is part of the cache key."""
        backbone, preprocessing = self.backbone, self.preprocessing
        pixels = preprocessing.resize, preprocessing.resample
        if backbone.is_empty:
            return pixels
        stages = backbone.signature or self._lowered_program, backbone.stop, self.precision
        return (*pixels, preprocessing.crop, *stages, self.weights_hash)

    @property
    def embedding_key(self) -> str:
        """Equal for encoders whose rows are comparable, whatever their precision."""
        steps = self.preprocessing
        fields = steps.resize, steps.resample, steps.crop, self.backbone.has_all_stages
        return hashlib.sha256(repr((*fields, self.weights_hash)).encode()).hexdigest()[:16]

    @functools.cached_property
    def _lowered_program(self) -> str:
        images = self.input.update(shape=(1, *self.input.shape))
        return _forward.lower(self.backbone, self.variables, images).as_text()

    @functools.cached_property
    def variables(self) -> Variables:
        return from_torch(self.tensors, self.shapes, self.origin)

    @property
    def shapes(self) -> Variables:
        """Those of `variables`, without reading any tensor."""
        return infer_shapes(self.backbone, self.image)[1]

    @functools.cached_property
    def base_weights(self) -> Variables:
        """The variables of `adapted_stages`. Empty without LoRA."""
        return self.load_variables(self.adapted_stages) if self.adapted_stages else {}

    @functools.cached_property
    def _device_variables(self) -> Variables:
        def cast_kernel(path: tuple[jax.tree_util.DictKey, ...], x: np.ndarray) -> np.ndarray:
            return x.astype(self.backbone.dtype) if str(path[-1].key).endswith("kernel") else x

        replicated = devices.get_batch_sharding(local=True).update(spec=jax.P())
        return jax.device_put(jax.tree.map_with_path(cast_kernel, self.variables), replicated)

    @functools.cached_property
    def _int8_session(self) -> Callable[[np.ndarray], np.ndarray]:
        from biat_tsc.models.onnx import convert, int8  # Slow, and unused on a cache hit.

        # Not jitted, so that the weights are constants in the jaxpr.
        forward = functools.partial(_apply, self.backbone, self.variables)
        model = convert.to_onnx(forward, self.input, ("images", "rows"), int8.LAYER_RULES)
        return int8.PerSampleSession(model)

    def load_variables(self, stages: Backbone) -> Variables:
        """Returns the pretrained variables of the `stages` that follow the encoder's."""
        _, shapes = infer_shapes(stages, jax.ShapeDtypeStruct(self.output.shape, jnp.float32))
        return from_torch(self.tensors, shapes, self.origin)

    def get_cached_stages(self) -> "ImageEncoder":
        """Returns the encoder whose output the feature tables hold."""
        return self if self.is_cached else replace(self, backbone=self.backbone.clone(stop=0))

    def get_uncached_stages(self) -> UncachedStages | None:
        """Returns the frozen stages that remain to be run on the tables' rows."""
        if self.is_cached or self.backbone.is_empty:
            return None
        return UncachedStages(self.backbone, devices.replicate(self.variables))

    def load_into_memory(self) -> "ImageEncoder":
        """Returns a picklable copy that no longer depends on the weights file."""
        return replace(self, tensors=dict(self.tensors))

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Encodes up to `chunk_size` images. Fewer are padded, to avoid recompilation."""
        if self.backbone.is_empty:
            return images
        if self.int8:
            return self._int8_session(images)
        sharding = devices.get_batch_sharding(local=True)
        padded = jax.device_put(pad_rows(images, self.chunk_size), sharding)
        return np.asarray(_forward(self.backbone, self._device_variables, padded))[: len(images)]

    def encode_in_jax(self, images: jax.Array) -> jax.Array:
        """Encodes any number of images inside a JAX transformation. It never uses int8."""
        return images if self.backbone.is_empty else _forward(self.backbone, self.variables, images)


type Encoder = ImageEncoder | EmbeddingEncoder


def _apply(backbone: Backbone, variables: Variables, images: jax.Array) -> jax.Array:
    return jnp.asarray(backbone.apply(variables, backbone.preprocess_for_evaluation(images), False))


# The name `_apply` appears in the lowered program, and thus in a plugin backbone's cache key.
_forward = jax.jit(_apply, static_argnums=0)


@functools.cache
def infer_shapes(
    backbone: Subnetwork, x: jax.ShapeDtypeStruct
) -> tuple[jax.ShapeDtypeStruct, Variables]:
    """Returns the shapes of the output and of the variables of `backbone`, for the input `x`."""
    return jax.eval_shape(lambda x: backbone.init_with_output(jax.random.key(0), x, False), x)


def pad_rows(x: np.ndarray, row_count: int) -> np.ndarray:
    """Pads `x` to `row_count` rows by repeating them."""
    return x if len(x) == row_count else np.resize(x, (row_count, *x.shape[1:]))

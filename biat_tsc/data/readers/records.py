"""Prepares and reads any TFDS image classification data set, without TensorFlow."""

import contextlib
import glob
import hashlib
import importlib.resources.abc
import importlib.util
import io
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import tensorflow_datasets as tfds
from etils import epath
from PIL import Image
from tensorflow_datasets.core import dataset_builder
from tensorflow_datasets.core.features import image_feature
from tensorflow_datasets.core.utils import gcs_utils
from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as lazy_tensorflow
from tensorflow_datasets.proto import tf_example_pb2

from biat_tsc.data.readers.image_index import HostBarrier, ImageIndex
from biat_tsc.utils.cache import compute_cache_key
from biat_tsc.utils.errors import UserError, call_with_retries, get_error_type

# Some releases look up every data set in a public bucket, which blocks for minutes when offline.
gcs_utils._is_gcs_disabled = True

_FILE_NAME_KEYS = ("file_name", "filename", "image/filename", "image_filename")
_GFILE = SimpleNamespace(
    GFile=open,
    copy=shutil.copyfile,
    exists=os.path.exists,
    glob=glob.glob,
    isdir=os.path.isdir,
    listdir=os.listdir,
    walk=os.walk,
)


class RecordStorage:
    """A `Storage` of the encoded images in one TFDS split. `digest` identifies its contents."""

    def __init__(
        self, builder: Any, split: str, names: Sequence[str], digest: str, image_key: str = "image"
    ):
        _require_array_record()
        self.names, self._digest, self._image_key = names, digest, image_key
        raw_bytes = tfds.decode.DeserializeMethod.RAW_BYTES
        self._source = builder.as_data_source(split, deserialize_method=raw_bytes)
        self._lock = threading.Lock()  # A shard's reader is stateful.

    def __len__(self) -> int:
        return len(self._source)

    def read_features(self, index: int) -> Any:
        with self._lock:
            record = call_with_retries(lambda: self._source[index], "the records")
        return tf_example_pb2.Example.FromString(record).features.feature

    def read(self, index: int) -> bytes:
        return self.read_features(index)[self._image_key].bytes_list.value[0]

    def compute_cache_keys(self) -> list[bytes]:
        return [compute_cache_key(self._digest, index) for index in range(len(self))]


def index_tfds_split(spec: str, root: str, barrier: HostBarrier) -> ImageIndex:
    """Indexes a TFDS split, preparing the data set first if necessary.

    Args:
        spec: tfds:NAME/SPLIT.
        root: The data directory. If empty, TFDS's default.
        barrier: Entered while the data set is prepared.

    Raises:
        UserError: The data set is unknown, has no images and labels, or cannot be prepared.
    """
    name, _, split = spec.removeprefix("tfds:").rpartition("/")
    if not name or not split:
        raise UserError(f"{spec!r} needs a data set and a split, as in tfds:beans/train.")
    data_directory = str(epath.Path(root).expanduser()) if root else None
    names: list[str] = []
    try:
        with barrier():
            builder = call_with_retries(lambda: _load_builder(name, data_directory), spec)
        image_key, label_key = _find_feature_keys(builder.info)
        storage = RecordStorage(builder, split, names, _hash_shards(builder, split), image_key)
    except Exception as error:  # Each data set runs its own code, which may raise anything.
        raise get_error_type(error)(f"Cannot read {spec}: {_summarize_error(error)}") from error

    classes = [(name,) for name in builder.info.features[label_key].names]
    name_key = next((key for key in _FILE_NAME_KEYS if key in builder.info.features), None)
    labels = []
    for index in range(len(storage)):
        features = storage.read_features(index)
        file_name = name_key and features[name_key].bytes_list.value[0].decode(errors="replace")
        names.append(f"{spec}/{file_name or index}")
        label = features[label_key].int64_list.value[0]
        labels.append(classes[label] if label >= 0 else ("",))  # Hidden test labels are -1.
    return ImageIndex(spec, storage, np.arange(len(names)), labels)


def prepare_records(builder: Any) -> None:
    """Writes a builder's records as ArrayRecord files, which are readable without TensorFlow."""
    _require_array_record()
    download_config = tfds.download.DownloadConfig(try_download_gcs=False)
    with contextlib.redirect_stdout(io.StringIO()):  # TFDS would print into a command's output.
        builder.download_and_prepare(file_format="array_record", download_config=download_config)


def _require_array_record() -> None:
    if not importlib.util.find_spec("array_record"):
        raise UserError(
            "TFDS data and archives need the array-record package, which has no wheels for this "
            "platform. Extract the images, and pass their directories."
        )


def _load_builder(name: str, data_directory: str | None) -> Any:
    with _stub_tensorflow():
        builder = tfds.builder(name, data_dir=data_directory)
        if builder.is_prepared():
            return builder
        _find_feature_keys(builder.info)  # Rejects an unusable data set before its download.
        try:
            prepare_records(builder)
        except (ImportError, AttributeError) as error:
            raise ValueError(
                f"preparing it needs TensorFlow or another package ({_summarize_error(error)}). "
                f"Where that is installed, run `tfds build {name} --file_format=array_record "
                "--data_dir=DIR`, then set data.root=DIR."
            ) from error
    return builder


@contextlib.contextmanager
def _stub_tensorflow() -> Iterator[None]:
    """Replaces TensorFlow's file access and PNG encoding, which is all that most builders use.

    A builder that uses more raises ImportError or AttributeError.
    """
    with contextlib.ExitStack() as stack:
        # TFDS imports this backport without depending on it.
        backport = {"importlib_resources": importlib.resources}
        stack.enter_context(mock.patch.dict(vars(dataset_builder), backport))
        if not importlib.util.find_spec("tensorflow"):
            file_io, compat = SimpleNamespace(gfile=_GFILE), SimpleNamespace(as_text=os.fsdecode)
            stack.enter_context(mock.patch.dict(vars(lazy_tensorflow), io=file_io, compat=compat))
            encoder_class = image_feature._ImageEncoder
            stack.enter_context(mock.patch.object(encoder_class, "_encode_image", _encode_image))
        yield


def _encode_image(encoder: Any, pixels: np.ndarray) -> bytes:
    is_gray = pixels.shape[-1] == 1
    return encoder._encode_pil_image(Image.fromarray(pixels[..., 0] if is_gray else pixels))


def _find_feature_keys(info: Any) -> tuple[str, str]:
    """Returns the keys of the image and the label, preferring the `supervised_keys`."""
    keys = sorted(info.features, key=lambda key: key not in (info.supervised_keys or ("label",)))
    image_keys = [key for key in keys if isinstance(info.features[key], tfds.features.Image)]
    label_keys = [key for key in keys if isinstance(info.features[key], tfds.features.ClassLabel)]
    if not image_keys or not label_keys:
        raise ValueError("it does not have an image and a class label for each example.")
    return image_keys[0], label_keys[0]


def _hash_shards(builder: Any, split: str) -> str:
    digest = hashlib.sha256()
    for shard in builder.info.splits[split].file_instructions:
        stat = epath.Path(shard.filename).stat()
        version = shard.filename, shard.skip, shard.take, stat.length, stat.mtime
        digest.update(ascii(version).encode())
    return digest.hexdigest()


def _summarize_error(error: Exception) -> str:
    """Returns one line: for an unknown name, TFDS's message lists a thousand data sets."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if len(lines) > 10:
        lines = [lines[0], *(line for line in lines if line.startswith("Did you mean"))]
    return " ".join(lines) or repr(error)

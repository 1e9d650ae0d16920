"""The defaults of `biat-tsc adapt`, shared by all data sets. See docs/methods.md."""

import functools
from pathlib import Path

from ml_collections import ConfigDict

from biat_tsc.config.data_paths import split_paths
from biat_tsc.config.defaults import default_config
from biat_tsc.config.fields import format_embedding_input
from biat_tsc.data.names import has_embedding_suffix
from biat_tsc.methods import get_sections, is_labeler, uses_vlm


def get_config(method: str = "committee") -> ConfigDict:
    config = default_config()
    config.update(
        method=method, num_steps=1200, batch_size=64, eval_every=100, checkpoint_every=1200
    )
    # No mirroring: the class may depend on orientation.
    config.data.update(resize=224, crop=224, augment="resized_crop", flip=False)
    # A high-temperature cosine head stays near the class means, so it transfers best.
    config.model.update(
        backbone="dinov2_small", freeze="all", bottleneck=0, head="cosine", temperature=0.1
    )
    config.model.int8 = True
    config.optimizer.update(
        learning_rate=0.1, backbone_scale=0.002, decay_gamma=0.005, decay_power=1.0
    )
    if "ntsc" in get_sections(method):
        config.ntsc = ConfigDict({"sharpness": 3.0})  # Or else the head underfits the labels.
    if is_labeler(get_sections(method)[0]):
        config.model.large_teacher = uses_vlm(method)
        config.model.fine_tune = "auto" if method == "committee" else "false"
        # The student needs a hidden layer to fit pseudo-labels that come from a larger model.
        config.unlabeled_ratio = 2
        config.model.update(bottleneck=512, bottleneck_norm=True, head="linear")
        config.optimizer.update(kind="adamw", learning_rate=0.003, weight_decay=0.05)
    return config


def refine(config: ConfigDict) -> None:
    """Disables the backbone and the VLM if the source contains embeddings."""
    source, root = split_paths(config.data.source)[0], config.data.root
    if not has_embedding_suffix(source):
        return
    if has_embedding_suffix(config.data.target) and not Path(root, source).expanduser().exists():
        source = config.data.target  # An existing run has a copy of its source.
    if dim := _read_embedding_dim(source, root):
        config.model.update(backbone=format_embedding_input(dim), large_teacher=False)


@functools.cache  # Each `load_config` executes this file anew, and calls `refine` several times.
def _read_embedding_dim(source: str, root: str) -> int:
    from biat_tsc.data.readers import open_index  # Its imports are slow.
    from biat_tsc.data.readers.embeddings import get_embedding_dim

    return get_embedding_dim(open_index(source, root).storage)

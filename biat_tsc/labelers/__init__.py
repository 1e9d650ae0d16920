"""Labelers infer pseudo-labels from embeddings. They have no optimizer and no training state.

This module imports no JAX, so that a mistyped name fails quickly.
"""

from collections.abc import Callable
from typing import NamedTuple

from biat_tsc.utils.plugins import Registry

__all__ = ["register"]


class LabelerEntry(NamedTuple):
    cls: str | type  # The class, or its import path.
    uses_vlm: bool = False


BUILT_IN = {
    "committee": LabelerEntry("biat_tsc.labelers.committee:Committee", uses_vlm=True),
    "zero_shot": LabelerEntry("biat_tsc.labelers.zero_shot:ZeroShot", uses_vlm=True),
}
LABELERS = Registry("labeler", BUILT_IN)


def register[Class: type](name: str, uses_vlm: bool = False) -> Callable[[Class], Class]:
    """Returns a class decorator that makes a `Labeler` available as `--config.method=NAME`.

    Args:
        name: The method's name, and that of the config section that holds its fields.
        uses_vlm: Whether it receives SigLIP's embeddings when `model.large_teacher` is true. It
            must then implement `select_vlm_subset`.
    """

    def add_labeler(cls: Class) -> Class:
        LABELERS.add(name, LabelerEntry(cls, uses_vlm))
        return cls

    return add_labeler

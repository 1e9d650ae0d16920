"""The annotation record, its array view over a target, and the matching of records to images."""

import functools
import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from biat_tsc.data.classes import Classes, is_same_label, parse_label
from biat_tsc.data.dataset import UNLABELED
from biat_tsc.data.names import format_names
from biat_tsc.data.readers.directories import resolve_real_paths
from biat_tsc.runs.directory import AuditSample
from biat_tsc.utils.errors import UserError

MIN_AUDIT_SIZE = 20
MIN_RESPONSE_RATE = 0.75  # Sparse annotations of a random sample were hand-picked, so are biased.

log = logging.getLogger(__name__)


class Annotation(NamedTuple):
    """A label that a user gave to a target image."""

    path: str
    label: str
    fingerprint: str = ""  # Identifies the image if it moves. A hand-written line needs none.
    listed_path: str = ""  # Its path in `--labeled`, which may hold another image by now.
    listed_label: str = ""  # Its last label in `--labeled`, which does not undo a later change.


@dataclass(frozen=True, eq=False)
class TargetAnnotations:
    """A target's annotations as arrays, in the order of its N images.

    Attributes:
        digests: Shape (N,). The content digests. Duplicates are adjacent.
        labels: Shape (N,). An index into `classes`, `OUT_OF_DISTRIBUTION` or `UNLABELED`.
        audit_sample: The randomly sampled indices in order, each with the number of training
            annotations that existed when it was sampled.
        classes: The source's classes, followed by those that annotations have added.
    """

    digests: np.ndarray
    labels: np.ndarray
    audit_sample: AuditSample
    classes: Classes

    @property
    def is_annotated(self) -> np.ndarray:
        return self.labels != UNLABELED

    @functools.cached_property
    def held_out_indices(self) -> np.ndarray:
        """The prefix of `audit_sample` that the user has completed, including skipped images."""
        indices = np.fromiter(self.audit_sample, int)
        is_annotated = self.is_annotated[indices]
        is_dense = is_annotated.cumsum() >= MIN_RESPONSE_RATE * np.arange(1, len(indices) + 1)
        return indices[: np.flatnonzero(is_annotated & is_dense).max(initial=-1) + 1]

    @property
    def audit_indices(self) -> np.ndarray:
        """`held_out_indices` if at least `MIN_AUDIT_SIZE` of them are annotated, or else none."""
        indices = self.held_out_indices
        return indices if self.is_annotated[indices].sum() >= MIN_AUDIT_SIZE else indices[:0]

    @functools.cached_property
    def is_training_label(self) -> np.ndarray:
        """The mask of annotated images that are neither held out nor duplicates of such."""
        return self.is_annotated & ~np.isin(self.digests, self.digests[self.held_out_indices])


class TargetIndex:
    """Finds a target's images by real path or by fingerprint."""

    def __init__(self, paths: Sequence[str], digests: np.ndarray, classes: Classes):
        self.paths, self._classes = list(resolve_real_paths(paths)), classes
        self.fingerprints = [*map(format_fingerprint, digests.tolist())]
        self._by_path = {path: index for index, path in enumerate(self.paths)}
        self._by_fingerprint = {key: index for index, key in enumerate(self.fingerprints)}
        self._reported: set[tuple[str, str]] = set()

    def create_annotation(self, index: int, label: str) -> Annotation:
        return Annotation(self.paths[index], label, self.fingerprints[index])

    def match_annotations(self, annotations: Sequence[Annotation]) -> dict[str, Annotation]:
        """Returns the annotations of target images by fingerprint, each with its current path.

        Raises:
            UserError: If an image, or an image and its duplicate, have different labels.
        """
        matched: dict[str, Annotation] = {}
        unmatched, displaced = set(), set()
        for annotation, index in zip(annotations, self._find_indices(annotations), strict=True):
            if index is None:
                unmatched.add(annotation.path)
                continue
            path, fingerprint = self.paths[index], self.fingerprints[index]
            if self.fingerprints[self._by_path.get(annotation.path, index)] != fingerprint:
                displaced.add(annotation.path)
            annotation = annotation._replace(path=path, fingerprint=fingerprint)
            first = matched.setdefault(fingerprint, annotation)
            if not is_same_label(first.label, annotation.label, self._classes):
                duplicate = "" if first.path == path else f" (as its copy {path})"
                raise UserError(
                    f"{first.path} has two annotations: {first.label!r}, and "
                    f"{annotation.label!r}{duplicate}. Keep one."
                )
        self._warn_once("Skipping annotations whose images have changed or are missing", unmatched)
        message = "Matching annotations by fingerprint: their paths hold other images"
        self._warn_once(message, displaced)
        return matched

    def _warn_once(self, message: str, paths: set[str]) -> None:
        if unreported := sorted(path for path in paths if (message, path) not in self._reported):
            log.warning("%s (%d in all): %s.", message, len(unreported), format_names(unreported))
            self._reported.update((message, path) for path in unreported)

    def _find_indices(self, annotations: Sequence[Annotation]) -> list[int | None]:
        """A fingerprint overrides a path, unless its line was copied from one where they agree."""
        indices = map(self._by_path.get, resolve_real_paths(x.path for x in annotations))
        pairs = [*zip((x.fingerprint for x in annotations), indices, strict=True)]
        consistent = {"", *(x for x, i in pairs if i is not None and self.fingerprints[i] == x)}
        return [
            index if index is not None and key in consistent else self._by_fingerprint.get(key)
            for key, index in pairs
        ]


def format_fingerprint(digest: bytes) -> str:
    """Adds a prefix, so that a spreadsheet does not parse the digest as a number."""
    return "px" + digest.decode()


def hash_target(digests: np.ndarray) -> str:
    return hashlib.sha256(digests.tobytes()).hexdigest()


def resolve_labels(
    labels: Mapping[str, str], fingerprints: Iterable[str], classes: Classes
) -> np.ndarray:
    """Returns a class index, `OUT_OF_DISTRIBUTION` or `UNLABELED` for each of `fingerprints`.

    Args:
        labels: Label names by fingerprint.
        fingerprints: The images to look up.
        classes: The classes that the names refer to.

    Raises:
        UserError: If a name refers to no class.
    """
    indices = {name: parse_label(name, classes) for name in set(labels.values())}
    if invalid := sorted(name for name, index in indices.items() if index == UNLABELED):
        raise UserError(
            f"The annotation {invalid[0]!r} is none of {format_names(classes.names)}, and "
            "cannot be the name of a new class."
        )
    return np.array([indices.get(labels.get(x, ""), UNLABELED) for x in fingerprints], np.int32)

"""The schema of report.json: the small sample of a run's data that its report shows.

The keys of the TypedDicts and the field order of the NamedTuples are a file format.
"""

import base64
import hashlib
import io
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
from PIL import Image

from biat_tsc.runs.archive import get_unedited_file_name
from biat_tsc.runs.directory import REPORT_DATA_FILE, RESULTS_FILE, RunDirectory
from biat_tsc.utils.errors import UserError


class Thumbnail(NamedTuple):
    image: str  # A data URI.
    path: str
    confidence: float
    test_label: str | None  # Only if it differs from the prediction.


class Projection(TypedDict):
    """The t-SNE projection of some samples' features."""

    of: str  # A description of the features.
    points: list[list[float]]
    groups: list[int]  # Each point's domain or class.


class FlaggedImage(NamedTuple):
    """An image whose status is review or unknown."""

    image: str
    path: str
    label: str
    runner_up: str
    probability: float  # That the label is correct or, for an unknown image, that no class applies.
    test_label: str | None


class LabelTransition(NamedTuple):
    """The images that the source-only probe assigns to one class, and the run to another."""

    before: str
    after: str
    image_count: int
    examples: list[Thumbnail]


class LabelChanges(TypedDict):
    images: int
    moves: list[LabelTransition]  # The most frequent.
    accuracies: list[float]  # Before and after, if some target images have test labels.


class ReportData(TypedDict):
    stamp: str
    layouts: dict[str, Projection]  # "before", "output", maybe "after", and for TSC "teacher".
    classes_are: str  # In the last two: "true" or "predicted".
    counts: dict[str, list[int]]  # Images per class: "predicted", "source", "test", "before".
    gallery: dict[str, list[list[Thumbnail]]]  # By class: the most and the least confident.
    adversarial: dict[str, list[str]]  # By class: a row of BiAT's Fig. 3.
    # Only for a labeler's run:
    changes: NotRequired[LabelChanges]
    review: NotRequired[list[FlaggedImage]]
    unknown: NotRequired[list[FlaggedImage]]


def hash_results(directory: RunDirectory) -> str:
    """Returns a hash of the run's results, which changes when the run is continued."""
    contents = directory.read(RESULTS_FILE) + directory.read(get_unedited_file_name(directory))
    return hashlib.sha256(contents).hexdigest()


def load_report_data(directory: RunDirectory) -> ReportData | None:
    """Returns the contents of report.json, or None if it is missing, damaged or stale."""
    fingerprint = hash_results(directory)
    try:
        data = directory.read_json(REPORT_DATA_FILE)
    except UserError:  # It can be collected again.
        return None
    return data if data and data["stamp"] == fingerprint else None


def encode_data_uri(pixels: np.ndarray, quality: int = 80) -> str:
    """Returns an RGB image as a JPEG data URI."""
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=quality, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()

"""Classifies and normalizes user-written names of files, classes, columns and directories."""

import functools
import re
import unicodedata
from collections.abc import Sequence

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".jp2", ".heic", ".heif", ".hif", ".dcm", ".dicom"),
)
# Indexed and reported as skipped, never decoded: many RAW files parse as a TIFF of their thumbnail.
UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".cr2", ".cr3", ".nef", ".arw", ".dng", ".orf", ".rw2", ".raf", ".pef", ".srw", ".raw"),
    *(".svg", ".eps", ".psd", ".jxl", ".exr", ".tga", ".fits", ".nii", ".nii.gz"),
)
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
LIST_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_LINES_SUFFIXES)
_SIDECAR_SUFFIXES = (".json", ".xml", ".xmp", ".yaml", ".yml", ".md", ".html", ".ini", ".log")
TEXT_SUFFIXES = LIST_SUFFIXES + _SIDECAR_SUFFIXES
_ALL_IMAGE_SUFFIXES = IMAGE_SUFFIXES + UNSUPPORTED_IMAGE_SUFFIXES

# Formats that users pass instead of a directory or a list file, and how to convert each.
_FORMAT_HINTS = {
    (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar"): (
        "is an archive. Extract it, and pass the directory or list that it contains"
    ),
    (".h5", ".hdf5", ".mat", ".pt", ".pkl"): (
        "contains arrays. Save embeddings as .npz, and images as files in one directory per class"
    ),
    (".xlsx", ".xls", ".ods", ".numbers"): "is a spreadsheet. Save it as `CSV UTF-8`",
    (".json", ".xml", ".parquet"): "is not a list. Export its paths and labels as CSV",
}
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "eval"}
_SPLIT_NAMES |= {"test", "testing", "pred", "unlabeled", "unlabelled"}
# As R, pandas, databases and spreadsheets write them. `None` is often a real class.
_MISSING_VALUES = {"NA", "N/A", "n/a", "<NA>", "nan", "NaN", "NAN", "null", "NULL", "\\N", "?"}
_MISSING_VALUES |= {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!", "#DIV/0!"}


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_ALL_IMAGE_SUFFIXES)


def has_embedding_suffix(name: str) -> bool:
    return name.lower().endswith((".npz", ".npy"))


def get_format_hint(name: str) -> str:
    """Returns why a file with this suffix cannot be read as a list file, or an empty string."""
    return next((hint for key, hint in _FORMAT_HINTS.items() if name.lower().endswith(key)), "")


def is_list_argument(name: str) -> bool:
    """Whether the file is intended as a list file, in a supported format or not."""
    is_list = name.lower().endswith(LIST_SUFFIXES) or bool(get_format_hint(name))
    return is_list and not has_image_suffix(name)


def is_number(name: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?([eE][-+][0-9]{1,2})?", name))


def is_fingerprint(cell: str) -> bool:
    """Whether `cell` has the format of an image fingerprint, as in answers.csv."""
    return bool(re.fullmatch(r"px[0-9a-f]{16}", cell))


@functools.lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Returns a key that ignores case, spacing, punctuation, Unicode form and zero padding."""
    if is_number(name):
        return repr(float(name))
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(char for char in folded if unicodedata.category(char)[0] not in "PZC") or name


def extract_words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", name.casefold()))


def is_split_name(name: str) -> bool:
    """Whether `name` denotes a split of a data set, such as `test`, `seg_train` or `val2017`."""
    return bool(extract_words(name) & _SPLIT_NAMES)


def is_placeholder(label: str) -> bool:
    """Whether `label` is a conventional marker of a missing value, such as `NA` or `-1`."""
    return label in _MISSING_VALUES or normalize_name(label) == normalize_name("-1")


def format_names(names: Sequence[str], limit: int = 8) -> str:
    """Returns the first `limit` names, quoted, and the count of the rest, for a message."""
    remainder = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + remainder

"""Domain adaptation for image classifiers: BiAT, TSC and their baselines, in JAX."""

from biat_tsc.api import adapt, evaluate, load, load_config, sort, suggest, train
from biat_tsc.utils import __version__
from biat_tsc.utils.errors import UserError

__all__ = [
    "UserError",
    "__version__",
    "adapt",
    "evaluate",
    "load",
    "load_config",
    "sort",
    "suggest",
    "train",
]

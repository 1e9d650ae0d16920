"""ImageCLEF-DA without target labels, as in the TSC paper's Table I."""

from ml_collections import ConfigDict

from biat_tsc.config.protocols import PAPER_RECIPES, refine_unsupervised, unsupervised

RECIPES = PAPER_RECIPES


def get_config(method: str = "tsc_cdan") -> ConfigDict:
    config = unsupervised(method)
    config.data.update(dataset="imageclef", source="i", target="p")
    return config


refine = refine_unsupervised

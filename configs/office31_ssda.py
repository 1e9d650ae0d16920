"""Office-31 with 1 or 3 labeled target images a class, as in the BiAT paper's Table 2."""

from ml_collections import ConfigDict

from biat_tsc.config.protocols import PAPER_RECIPES, refine_semi_supervised, semi_supervised

ALTERNATIVES = {"data.shots": (1, 3), "model.backbone": ("alexnet",)}
RECIPES = PAPER_RECIPES


def get_config(method: str = "biat") -> ConfigDict:
    config = semi_supervised(method)
    config.data.update(dataset="office31", source="webcam", target="amazon")
    config.model.backbone = "alexnet"
    return config


refine = refine_semi_supervised

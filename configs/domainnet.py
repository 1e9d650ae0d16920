"""DomainNet-126 with 1 or 3 labeled target images a class, as in the BiAT paper's Table 1."""

from ml_collections import ConfigDict

from biat_tsc.config.protocols import PAPER_RECIPES, refine_semi_supervised, semi_supervised

ALTERNATIVES = {"data.shots": (1, 3), "model.backbone": ("alexnet", "resnet34")}
RECIPES = PAPER_RECIPES


def get_config(method: str = "biat") -> ConfigDict:
    config = semi_supervised(method)
    config.data.update(dataset="domainnet", source="real", target="clipart")
    config.model.backbone = "resnet34"
    return config


refine = refine_semi_supervised

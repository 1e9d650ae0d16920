"""Office-31 without target labels, as in the TSC paper's Table II."""

from ml_collections import ConfigDict

from biat_tsc.config.protocols import PAPER_RECIPES, refine_unsupervised, unsupervised

RECIPES = PAPER_RECIPES


def get_config(method: str = "tsc_cdan") -> ConfigDict:
    config = unsupervised(method)
    config.data.update(dataset="office31", source="amazon", target="webcam")
    return config


def refine(config: ConfigDict) -> None:
    refine_unsupervised(config)
    task = config.data.source, config.data.target
    if task in (("amazon", "dslr"), ("dslr", "webcam")) and config.model.freeze != "all":
        config.optimizer.learning_rate = 0.003  # CDAN's code uses a lower rate for these tasks.

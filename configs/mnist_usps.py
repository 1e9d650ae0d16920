"""Between MNIST and USPS, from scratch. `data.root` holds the class directories of each."""

from ml_collections import ConfigDict

from biat_tsc.config.defaults import default_config
from biat_tsc.methods import get_sections, get_traits

ALTERNATIVES = {"data.shots": (0, 1, 3)}

ADVERSARY = {"hidden": 128, "dropout": 0.0, "ramp_steps": 200}
METHODS = {
    "biat": {"epsilon": 0.12, "evat_weight": 3.0, "mme_weight": 1.5},
    "cat": ADVERSARY,
    "cdan": ADVERSARY,
    "cdan_e": ADVERSARY,
    "dann": ADVERSARY,
    "ent": {"weight": 0.3},
    "mada": ADVERSARY | {"hidden": 32},
    "mme": {"weight": 0.3},
    "vat": {"epsilon": 0.12},
}


def get_config(method: str = "tsc_cdan") -> ConfigDict:
    config = default_config()
    config.update(method=method, num_steps=2000, eval_every=1000, checkpoint_every=2000)
    config.data.update(source="mnist", target="usps", shots=int(get_traits(method).needs_shots))
    config.data.update(resize=18, crop=16, flip=False)
    config.model.update(backbone="small", bottleneck=32)
    config.optimizer.update(learning_rate=0.03, backbone_scale=1.0, weight_decay=0.003)
    if "adr" in get_sections(method):
        config.optimizer.weight_decay /= 5  # F decays in each of its five stages.
    config.update({name: METHODS[name] for name in get_sections(method) if name in METHODS})
    return config


def refine(config: ConfigDict) -> None:
    if config.data.shots:  # All methods get BiAT's head, which needs a lower learning rate.
        config.model.head = "cosine"
        config.optimizer.update(learning_rate=0.01, warmup_steps=100)

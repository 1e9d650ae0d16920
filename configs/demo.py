"""Printed digits to handwritten ones. It needs no download, and takes seconds on a CPU."""

from ml_collections import ConfigDict

from biat_tsc.config.defaults import default_config
from biat_tsc.config.protocols import common_head
from biat_tsc.methods import get_sections, get_traits

ALTERNATIVES = {"data.shots": (0, 1, 3)}

ADVERSARY = {"hidden": 128, "dropout": 0.0, "ramp_steps": 200}
METHODS = {
    "biat": {"epsilon": 0.15, "relative": True, "evat_weight": 3.0, "mme_weight": 1.5},
    "cat": ADVERSARY,
    "cdan": ADVERSARY | {"weight": 2.0},
    "cdan_e": ADVERSARY | {"weight": 2.0},
    "dann": ADVERSARY,
    "ent": {"weight": 0.3},
    "mada": ADVERSARY | {"hidden": 32},
    "mme": {"weight": 0.3},
    "vat": {"epsilon": 0.15, "relative": True},
}


def get_config(method: str = "biat") -> ConfigDict:
    config = default_config()
    config.update(method=method, num_steps=1500, eval_every=100, checkpoint_every=1000)
    config.data.update(dataset="digits", source="printed", target="handwritten")
    config.data.update(shots=int(get_traits(method).needs_shots), resize=14, crop=12, flip=False)
    config.model.update(backbone="small", bottleneck=32, head=common_head(method, "linear"))
    config.optimizer.update(learning_rate=0.06, backbone_scale=1.0, weight_decay=0.003)
    if "biat" in get_sections(method):
        # Its supervised losses have 4 times the weight.
        config.optimizer.update(learning_rate=0.015, warmup_steps=100)
    if "adr" in get_sections(method):
        config.optimizer.weight_decay /= 5  # F decays in each of its five stages.
    config.update({name: METHODS[name] for name in get_sections(method) if name in METHODS})
    return config

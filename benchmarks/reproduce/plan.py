"""Which runs the reproduction makes: the controls of each method, then the best at full size."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

type Overrides = Mapping[str, Any]

PACS_TASK = "P-C"
DOMAINS = {"A": "amazon", "D": "dslr", "W": "webcam", "P": "photo", "C": "cartoon"}
OFFICE31_TASKS = ("A-W", "D-W", "W-D", "A-D", "D-A", "W-A")
FEW_SHOT_TASKS = tuple((task, shots) for task in ("W-A", "D-A", PACS_TASK) for shots in (1, 3))
CONTROL_TASKS, CONTROL_SEED = ("D-A", PACS_TASK), 10  # No reported run has this seed.
CONTROL_SIZE, FULL_SIZE = 128, 224
TSC_CONTROL_STEPS, TSC_STEPS, FEW_SHOT_STEPS = 800, 1500, 600

TSC_BASE: dict[str, Any] = {"optimizer.learning_rate": 0.01}
TSC_BASE |= {"optimizer.momentum": 0.9, "optimizer.clip_norm": 0}
TSC_BASE |= {"model.bottleneck_norm": True, "model.initializer": "pytorch"}
TSC_BASE |= {"model.target_statistics": True, "data.min_crop_area": 0.3, "tsc.student_weight": 1}
TSC_BASE |= {"tsc.min_schedule_steps": 10_000}
BIAT_BASE = {"biat.epsilon": 0.002, "biat.unit_cotangents": True, "biat.joint_pass": True}

# Each control changes its method's base in one respect. The likeliest causes come first.
TSC_CONTROLS: dict[str, Overrides] = {
    "base": {},
    "momentum 0.95, clipped": {"optimizer.momentum": 0.95, "optimizer.clip_norm": 5},
    "linear bottleneck": {"model.bottleneck_norm": False, "model.initializer": "xavier"},
    "one pass, BatchNorm in the discriminator": {"model.norm_by_domain": False}
    | {"cdan.batch_norm": True, "cdan.dropout": 0},
    "statistics of both domains": {"model.target_statistics": False},
    "backbone at 0.03": {"optimizer.backbone_scale": 0.03},
    "crops from 8%": {"data.min_crop_area": 0.08},
    "plain crops": {"data.augment": "crop"},
    "T_p rises over this run": {"tsc.min_schedule_steps": 0},
    "β 0.3": {"tsc.student_weight": 0.3},
    "β 3": {"tsc.student_weight": 3},
}
BIAT_CONTROLS: dict[str, Overrides] = {
    "base": {},
    "ε 0.02": {"biat.epsilon": 0.02},
    "ε 0.0005, E-VAT's 0.004": {"biat.epsilon": 0.0005, "biat.evat_epsilon_scale": 8},
    "rate 0.005": {"optimizer.learning_rate": 0.005},
    "λ3 4": {"biat.evat_weight": 4},
    "λ4 1.2": {"biat.mme_weight": 1.2},
    "MME's head": {"model.head": "normalized"},
    "separate passes, raw cotangents": {"biat.unit_cotangents": False, "biat.joint_pass": False},
}
MME_CONTROLS: dict[str, Overrides] = {
    "base": {},
    "cosine head": {"model.head": "cosine"},
    "rate 0.005": {"optimizer.learning_rate": 0.005},
    "rate 0.02": {"optimizer.learning_rate": 0.02},
    "weight 0.03": {"mme.weight": 0.03},
    "weight 0.3": {"mme.weight": 0.3},
    "weight 1": {"mme.weight": 1},
    "cosine head, weight 0.3": {"model.head": "cosine", "mme.weight": 0.3},
}


class Trial(NamedTuple):
    """One run, and its cell in the summary."""

    table: str
    row: str
    task: str
    preset: str
    overrides: Overrides

    @property
    def column(self) -> str:
        shots = self.overrides.get("data.shots")
        return f"{self.task} {shots}-shot" if shots else self.task


def list_control_settings() -> dict[str, dict[str, Overrides]]:
    """Returns the overrides of each control, by method and by the control's name."""
    studies = {"tsc_cdan": (TSC_BASE, TSC_CONTROLS), "biat": (BIAT_BASE, BIAT_CONTROLS)}
    return {
        method: {name: {**base, **change} for name, change in controls.items()}
        for method, (base, controls) in (studies | {"mme": ({}, MME_CONTROLS)}).items()
    }


def list_controls(method: str, name: str) -> list[Trial]:
    settings = {**list_control_settings()[method][name], "seed": CONTROL_SEED}
    settings |= {"data.crop": CONTROL_SIZE, "data.ten_crop": False}
    if method == "biat":  # A perturbation of equal norm has more in each of fewer pixels.
        settings["biat.epsilon"] *= FULL_SIZE / CONTROL_SIZE
    table = f"Controls of {method}"
    if method == "tsc_cdan":
        return [
            _make_uda_trial(table, name, x, method, settings, TSC_CONTROL_STEPS)
            for x in CONTROL_TASKS
        ]
    return [_make_ssda_trial(table, name, x, 3, method, settings) for x in CONTROL_TASKS]


def iterate_confirmations(best: Mapping[str, Overrides], seeds: Sequence[int]) -> Iterator[Trial]:
    """The papers' comparisons at full size. `best` holds the winning overrides of some methods."""
    for seed in seeds:
        if "tsc_cdan" in best:
            yield from _iterate_uda_confirmations({**best["tsc_cdan"], "seed": seed})
        yield from _iterate_ssda_confirmations({k: {**x, "seed": seed} for k, x in best.items()})


def _iterate_uda_confirmations(settings: Overrides) -> Iterator[Trial]:
    teacher = _drop_section(settings, "tsc")
    rows = {"cdan": ("cdan", teacher), "tsc_cdan": ("tsc_cdan", settings)}
    rows["tsc_cdan, strong"] = "tsc_cdan", {**settings, "tsc.strong_views": True}
    for row, (method, overrides) in rows.items():
        for task in OFFICE31_TASKS:
            yield _make_uda_trial("Office-31", row, task, method, overrides, TSC_STEPS)


def _iterate_ssda_confirmations(best: Mapping[str, Overrides]) -> Iterator[Trial]:
    rows = {method: (method, best[method]) for method in ("mme", "biat") if method in best}
    if "mme" in best:
        rows["supervised"] = "supervised", _drop_section(best["mme"], "mme")
    if "biat" in best:
        rows["biat, strong"] = "biat", {**best["biat"], "recipe": "strong"}
    for row, (method, settings) in rows.items():
        for task, shots in FEW_SHOT_TASKS:
            yield _make_ssda_trial("Few shots", row, task, shots, method, settings)
    for term in ("at", "aat", "evat", "mme") if "biat" in best else ():
        settings = {**best["biat"], f"biat.{term}_weight": 0}
        yield _make_ssda_trial("Few shots", f"biat without {term}", "W-A", 3, "biat", settings)


def _make_uda_trial(
    table: str, row: str, task: str, method: str, settings: Overrides, steps: int
) -> Trial:
    """CDAN's schedules of 10,000 steps, compressed to `steps`."""
    schedules = {"cdan.ramp_steps": steps // 5, "optimizer.decay_gamma": 10 / steps}
    fields = {"model.backbone": "resnet50", "num_steps": steps, "eval_every": steps // 4}
    return Trial(table, row, task, f"office31:{method}", {**schedules, **fields, **settings})


def _make_ssda_trial(
    table: str, row: str, task: str, shots: int, method: str, settings: Overrides
) -> Trial:
    fields: dict[str, Any] = {"model.backbone": "resnet34", "data.shots": shots}
    fields |= {"num_steps": FEW_SHOT_STEPS, "eval_every": FEW_SHOT_STEPS // 4}
    fields |= {"optimizer.decay_gamma": 3 / FEW_SHOT_STEPS, "optimizer.warmup_steps": 50}
    return Trial(table, row, task, f"office31_ssda:{method}", {**fields, **settings})


def _drop_section(settings: Overrides, section: str) -> Overrides:
    return {name: value for name, value in settings.items() if not name.startswith(f"{section}.")}

"""The speed cases that train: single steps, and whole runs."""

import functools
from dataclasses import dataclass, field
from typing import Any

from benchmarks.comparison import (
    OURS,
    TRAIN,
    Comparison,
    Fields,
    build_comparison,
    format_key,
    list_compile_modes,
    prepare_images,
    select_fastest,
    time_training_command,
    tune_pytorch,
)
from benchmarks.harness import Harness, Result
from benchmarks.pytorch.setups import STOCK, Setup


@dataclass(frozen=True)
class TrainingCase:
    name: str
    preset: str
    overrides: Fields = field(default_factory=dict)

    @property
    def is_demo(self) -> bool:
        return self.preset.startswith("demo")

    @property
    def is_full_size(self) -> bool:
        return not (self.is_demo or "model.freeze" in self.overrides)

    def get_fields(self, harness: Harness) -> Fields:
        fields = {"data.dataset": "", "model.weights": "random", "selection": "last", "patience": 0}
        fields |= {"data.validation": 0} | self.overrides
        fields |= harness.prepare_input("find_digits") if self.is_demo else prepare_images(harness)
        if harness.options.tiny and self.is_full_size:
            crop = 63 if fields.get("model.backbone") == "alexnet" else 32
            fields |= {"batch_size": 2, "data.resize": crop + 4, "data.crop": crop}
        return fields

    def build_config(self, harness: Harness, **overrides: Any) -> Result:
        return harness.prepare_input(
            "build_config", preset=self.preset, fields=self.get_fields(harness) | overrides
        )

    def get_timing_arguments(self, harness: Harness) -> dict[str, Any]:
        brief = self.is_full_size and not harness.thorough
        return {
            "config": self.build_config(harness),
            "seconds": harness.options.seconds,
            "brief": brief,
        }

    def time_pytorch_step(self, harness: Harness, setup: Setup) -> Result:
        job = self.get_timing_arguments(harness) | {"setup": setup, "device": harness.device}
        return harness.time_task(format_key(self.name, setup), TRAIN, "time_steps", False, **job)

    def tune_steps(self, harness: Harness) -> dict[Setup, Result]:
        small = self.is_demo and harness.device == "cpu"  # Threads may cost more than they save.
        changes: list[Fields] = [{"one_thread": True}] if small else []
        measure = functools.partial(self.time_pytorch_step, harness)
        tried = tune_pytorch(
            harness, measure, self.is_full_size, changes + list_compile_modes(harness)
        )
        if harness.device == "cuda":
            captured = Setup(True, select_fastest(tried).precision, captured=True)
            tried |= {s: measure(s) for s in (captured, captured._replace(compile="default"))}
        return tried

    def compare_steps(self, harness: Harness) -> Comparison:
        ours = harness.time_task(
            f"{self.name}: ours", OURS, "time_steps", False, **self.get_timing_arguments(harness)
        )
        flops = harness.run_untimed_task(TRAIN, "count_flops", config=self.build_config(harness))
        return (
            build_comparison(ours, self.time_pytorch_step(harness, STOCK), self.tune_steps(harness))
            | flops
        )

    def compare_runs(self, harness: Harness) -> Comparison:
        name = f"{self.name}-run"
        length = {"num_steps": 4} if harness.options.tiny else {} if self.is_demo else LONG_RUN
        config = self.build_config(harness, **length)

        def time_pytorch(setup: Setup) -> Result:
            job = {"config": config, "setup": setup, "device": harness.device}
            return harness.time_task(format_key(name, setup), TRAIN, "run_training", True, **job)

        # Compiling may cost more than it saves: try the fastest eager setup and the best forecast.
        steps = {s: step for s, step in self.tune_steps(harness).items() if not s.captured}
        forecasts = {
            setup: {"seconds": step["warm_up_seconds"] + config["num_steps"] * step["seconds"]}
            for setup, step in steps.items()
            if "error" not in step
        }
        eager = {setup: step for setup, step in steps.items() if not setup.compile}
        setups = dict.fromkeys([select_fastest(eager), select_fastest(forecasts or eager)])
        ours = time_training_command(
            harness, name, [f"--config={self.preset}"], self.get_fields(harness) | length
        )
        return build_comparison(
            ours, time_pytorch(STOCK), {setup: time_pytorch(setup) for setup in setups}
        )


# Cached features have the same dimension for any image size, and small images extract faster.
CACHED_FEATURES = {"model.freeze": "all", "data.resize": 32, "data.crop": 32}
LONG_RUN = {"num_steps": 500}
TRAINING_CASES = (
    TrainingCase("demo-biat", "demo:biat"),
    TrainingCase("demo-tsc", "demo:tsc_cdan"),
    TrainingCase(
        "features-biat", "office31_ssda:biat", CACHED_FEATURES | {"model.backbone": "resnet34"}
    ),
    TrainingCase("features-tsc", "office31:tsc_cdan", CACHED_FEATURES),
    TrainingCase("alexnet-biat", "office31_ssda:biat", {"model.backbone": "alexnet"}),
    TrainingCase("resnet34-biat", "office31_ssda:biat", {"model.backbone": "resnet34"}),
    TrainingCase("resnet50-tsc", "office31:tsc_cdan"),
)

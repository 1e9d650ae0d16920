"""Runs the control runs at 128 pixels, then the best at 224. It needs a GPU, and resumes."""

import argparse
import multiprocessing
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from benchmarks.reproduce import plan
from benchmarks.reproduce.plan import Trial
from benchmarks.reproduce.summary import compute_mean, format_summary
from benchmarks.reproduce.trial import Scores, build_trial_method, read_scores, run_trial
from biat_tsc.api import load_config
from biat_tsc.config.fields import Config
from biat_tsc.methods.hyperparameters import split_hyperparameters
from biat_tsc.utils import devices


def load_trial_config(trial: Trial, options: argparse.Namespace) -> Config:
    source, target = (plan.DOMAINS[letter] for letter in trial.task.split("-"))
    fields: dict[str, Any] = {
        "data.root": options.office31,
        "data.source": source,
        "data.target": target,
    }
    if trial.task == plan.PACS_TASK:
        fields = {"data.dataset": "", "data.source": options.pacs / source}
        fields["data.target"] = options.pacs / target
    elif options.splits and trial.overrides.get("data.shots"):
        fields["data.splits"] = options.splits
    if options.weights:
        backbone = trial.overrides["model.backbone"]
        fields["model.weights"] = options.weights / f"{backbone}.safetensors"
    return load_config(trial.preset, {**fields, **trial.overrides, **dict(options.set)})


def read_trial_scores(trial: Trial, options: argparse.Namespace) -> Scores | None:
    return read_scores(load_trial_config(trial, options), options.output)


def group_by_compiled_step(
    trials: Iterable[Trial], options: argparse.Namespace
) -> list[list[Trial]]:
    groups: dict[Hashable, list[Trial]] = defaultdict(list)
    for trial in trials:
        config = load_trial_config(trial, options)
        template, _ = split_hyperparameters(build_trial_method(config, class_count=2))
        groups[template, config.data.dataset].append(trial)
    return list(groups.values())


def run_group(trials: list[Trial], options: argparse.Namespace) -> None:
    for trial in trials:
        title = f"{trial.table}, {trial.row}, {trial.column}, seed {trial.overrides['seed']}"
        try:
            scores = run_trial(load_trial_config(trial, options), options.output)
        except FloatingPointError as error:  # A control may diverge. It then cannot be selected.
            print(f"{title}: {error}", flush=True)
        else:
            print(f"{title}: {scores['accuracy']:.1f}", flush=True)


def run_stage(trials: list[Trial], options: argparse.Namespace) -> None:
    """Each worker process compiles one step at a time, beside the others, and trains its trials."""
    pending = [trial for trial in trials if not read_trial_scores(trial, options)]
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
    executor = ProcessPoolExecutor(options.workers, context, max_tasks_per_child=1)
    try:
        groups = group_by_compiled_step(pending, options)
        for future in as_completed([executor.submit(run_group, x, options) for x in groups]):
            future.result()
    finally:  # After a failure or a signal, the other workers would go on using the GPU.
        executor.shutdown(wait=False, cancel_futures=True)
        for process in multiprocessing.active_children():
            process.kill()


def select_best_control(method: str, options: argparse.Namespace) -> str:
    """Returns the name of the control with the highest mean accuracy at the last step."""

    def get_mean_accuracy(name: str) -> float:
        runs = [read_trial_scores(trial, options) for trial in plan.list_controls(method, name)]
        return compute_mean(runs, "accuracy") or 0

    return max(plan.list_control_settings()[method], key=get_mean_accuracy)


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    def parse_override(text: str) -> tuple[str, str]:
        field, value = text.split("=", 1)
        return field, value

    parser = argparse.ArgumentParser(prog="python -m benchmarks.reproduce", description=__doc__)
    add = parser.add_argument
    add("--office31", type=Path, required=True, help="the directory of amazon, dslr and webcam")
    add("--pacs", type=Path, required=True, help="the directory of photo and cartoon")
    add("--splits", type=Path, help="the directory of the few-shot lists. Default: download them")
    add("--weights", type=Path, help="holds resnet{34,50}.safetensors. Default: download them")
    add("--output", type=Path, default=Path("runs/reproduce"), help="default: %(default)s")
    methods = list(plan.list_control_settings())
    add("--methods", nargs="+", choices=methods, default=methods, help="default: all")
    add("--seeds", nargs="+", type=int, default=[0], help="at 224 pixels. Default: 0")
    add("--workers", type=int, default=8, help="processes, which share the GPU. Default: 8")
    add("--set", nargs="+", type=parse_override, default=[], metavar="FIELD=VALUE", help="for all")
    return parser.parse_args(argv)


def main(argv: list[str]) -> int:
    options = parse_arguments(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TQDM_DISABLE", "1")  # The workers' bars would overwrite each other.
    devices.initialize_devices()
    settings = {method: plan.list_control_settings()[method] for method in options.methods}
    trials = [
        trial
        for method, controls in settings.items()
        for name in controls
        for trial in plan.list_controls(method, name)
    ]
    run_stage(trials, options)
    best = {method: select_best_control(method, options) for method in settings}
    print(f"Best controls: {best}", flush=True)
    best_settings = {method: settings[method][name] for method, name in best.items()}
    confirmations = list(plan.iterate_confirmations(best_settings, options.seeds))
    run_stage(confirmations, options)
    print(format_summary((x, read_trial_scores(x, options)) for x in trials + confirmations))
    return 0

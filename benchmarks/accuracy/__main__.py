"""Scores `adapt` on every pair of labeled domains: the tables of docs/benchmarks.md.

A DATASET is a directory of domains, each with a directory per class. Its `extra_DOMAIN` holds that
domain's out-of-distribution images. Embeddings are cached, so only the first run is slow.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.accuracy import label_noise, scores, settings, targets
from benchmarks.accuracy.runner import Runner
from benchmarks.accuracy.tasks import Row, Task, format_scores, list_tasks
from biat_tsc import api
from biat_tsc.data.splits import load_splits
from biat_tsc.labelers.base import LabeledFeatures
from biat_tsc.methods import is_labeler
from biat_tsc.utils import devices

MIN_OPEN_SET_CLASSES = 30  # Enough to divide into thirds.


def score_pairs(runner: Runner, tasks: list[Task]) -> Iterator[Row]:
    for task in tasks:
        outcome = runner.run_method(task.load_splits())
        row = task.name | {"source only": runner.measure_accuracy(task.load_splits(), "supervised")}
        row[runner.method] = outcome.results["accuracy"]
        yield row | (scores.score_calibration(outcome) if is_labeler(runner.method) else {})


def score_peers(runner: Runner, tasks: list[Task]) -> Iterator[Row]:
    for task in tasks:
        splits = runner.prepare_inputs(task.load_splits(), "supervised").experiment.splits
        yield task.name | scores.score_baselines(splits)


def score_embeddings(runner: Runner, tasks: list[Task]) -> Iterator[Row]:
    """Passes the backbone's embeddings as arrays, so there is no VLM."""
    for task in tasks:
        splits = runner.prepare_inputs(task.load_splits(), "supervised").experiment.splits
        source, test = ((x.take(), x.labels) for x in (splits.source, splits.test))
        row = task.name | {"logistic regression": scores.score_logistic_regression(splits)}
        for method in ("supervised", runner.method):
            with tempfile.TemporaryDirectory() as workdir:
                fields = runner.get_overrides(method) | {"method": method, "report": False}
                results = api.adapt(source, test, workdir=workdir, config=fields).results
            row[method] = results["accuracy"]
        yield row | {"estimate": results["estimated_accuracy"], "verdict": results["verdict"]}


def score_multiple_sources(runner: Runner, tasks: list[Task]) -> Iterator[Row]:
    """Adapts to each domain from all its dataset's other domains, if there are several."""
    for target in dict.fromkeys(task.target for task in tasks):
        if len(others := [task.source for task in tasks if task.target == target]) > 1:
            splits = load_splits(api.build_adapt_config(others, target).data, 0)
            name = f"{target.parent.name}, {' + '.join(x.name for x in others)} → {target.name}"
            cases = {"whole": splits, "each lacking classes": targets.drop_source_classes(splits)}
            yield {"task": name} | {k: runner.measure_accuracy(x) for k, x in cases.items()}


def score_open_set(runner: Runner, tasks: list[Task]) -> Iterator[Row]:
    for task in tasks:
        splits = task.load_splits()
        if task.ood_directory.exists():
            with tempfile.TemporaryDirectory() as directory:
                config = api.build_adapt_config(
                    task.source, task.write_open_set_list(Path(directory)), test=task.target
                )
                splits = load_splits(config.data, 0)
        elif len(splits.classes) >= MIN_OPEN_SET_CLASSES:
            splits = targets.make_open_set(splits)
        else:
            continue
        yield task.name | scores.score_ood_detection(runner.run_method(splits))


def score_edge_cases(runner: Runner, tasks: list[Task]) -> Iterator[Row]:
    for name, derive_task in targets.EDGE_CASES.items():
        cases = [
            derive_task(x.load_splits(), np.random.default_rng(n)) for n, x in enumerate(tasks)
        ]
        before = np.array([runner.measure_accuracy(case, "supervised") for case in cases])
        after = np.array([runner.measure_accuracy(case) for case in cases])
        means = {"source only": before.mean(), runner.method: after.mean()}
        yield {"task": name, **means, "worst change": (after - before).min()}


def score_label_noise(runner: Runner, tasks: list[Task]) -> Iterator[Row]:
    for path, task in {task.source: task for task in tasks}.items():
        source = runner.prepare_inputs(task.load_splits(), "supervised").experiment.splits.source
        row = label_noise.score_detection(LabeledFeatures(source.take(), source.labels))
        yield {"source": f"{path.parent.name}, {path.name}"} | row


def score_hyperparameters(runner: Runner, tasks: list[Task]) -> Iterator[Row]:
    by_dataset = defaultdict(list)
    for task in tasks:
        by_dataset[task.source.parent.name].append(
            settings.measure_accuracies(runner, task.load_splits())
        )
    yield from settings.cross_validate(by_dataset)


PARTS: dict[str, Callable[[Runner, list[Task]], Iterator[Row]]] = {
    "pairs": score_pairs,
    "peers": score_peers,
    "embeddings": score_embeddings,
    "sources": score_multiple_sources,
    "strangers": score_open_set,
    "awkward": score_edge_cases,
    "label_noise": score_label_noise,
    "left_out": score_hyperparameters,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("datasets", nargs="+", type=Path, metavar="DATASET")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    add("--domains", nargs="+", help="only pairs of these")
    add("--method", default="committee")
    add("--set", nargs="+", default=[], metavar="FIELD=VALUE", help="overrides of adapt's config")
    options = parser.parse_args()
    devices.initialize_devices()

    tasks = list_tasks(options.datasets, options.domains)
    runner = Runner(options.method, dict(change.split("=", 1) for change in options.set))
    for name in options.parts:
        if rows := list(PARTS[name](runner, tasks)):
            print(f"## {name}\n\n{format_scores(rows)}", flush=True)


if __name__ == "__main__":
    main()

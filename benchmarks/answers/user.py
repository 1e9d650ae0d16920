"""A simulated user, who takes each label from the name of the image's directory."""

import csv
import json
import shutil
import sys
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

import biat_tsc
from benchmarks.accuracy.scores import compute_h_score
from benchmarks.accuracy.tasks import Task
from benchmarks.answers.trust import RunScore
from biat_tsc.data.classes import OOD_LABEL
from biat_tsc.labeling.active_learner import ROUND_SIZE, ActiveLearner
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.runs.predictions import ACCEPT, UNKNOWN


class SimulatedUser:
    """Reads the scores from predictions.csv and results.json."""

    def __init__(
        self, task: Task, directory: Path, overrides: dict[str, Any], includes_ood: bool = False
    ):
        directory.mkdir()
        self.task, self.directory, self.overrides = task, directory, overrides
        self.target = task.write_open_set_list(directory) if includes_ood else task.target
        self.initial_run = directory / "initial"
        self.classes = self._run_adapt(self.initial_run)

    def get_true_label(self, path: str) -> str:
        is_ood = Path(path).is_relative_to(self.task.ood_directory)
        return OOD_LABEL if is_ood else Path(path).parent.name

    def annotate_run(self, count: int, noise: float = 0) -> Path:
        """Returns a copy of the initial run after `count` annotations, `noise` of them wrong.

        As on the labeling page, they are made in rounds, and the run is updated once.
        """
        run, rng = self.directory / f"{count} annotations, noise {noise}", np.random.default_rng(0)
        shutil.copytree(self.initial_run, run)
        learner = ActiveLearner(RunDirectory(run))
        is_wrong = iter(rng.permutation(count) < round(noise * count))
        for start in range(0, count, ROUND_SIZE):
            for query in biat_tsc.suggest(run, min(ROUND_SIZE, count - start)):
                label = self.get_true_label(query.path)
                if next(is_wrong):
                    label = str(rng.choice([x for x in self.classes if x != label]))
                index = learner.snapshot.names.index(query.path)
                learner.store.add_annotations([learner.target.create_annotation(index, label)])
        self._run_adapt(run)
        return run

    def score_run(self, run: Path) -> RunScore:
        """The accuracy is over all target images, or it is the H-score if some are OOD."""
        with (run / "predictions.csv").open(newline="") as file:
            rows = [(x["path"], x["label"], x["status"]) for x in csv.DictReader(file)]
        paths, labels, statuses = np.array(rows, object).T
        true_labels = np.array([*map(self.get_true_label, paths)], object)
        is_correct = labels == true_labels
        accuracy = 100 * float(is_correct.mean())
        if OOD_LABEL in true_labels:
            labels[statuses == UNKNOWN] = OOD_LABEL
            accuracy = compute_h_score(labels, true_labels, OOD_LABEL)
        learner = ActiveLearner(RunDirectory(run))
        annotated = compress(learner.snapshot.names, learner.load_annotations().is_annotated)
        is_accepted = (statuses == ACCEPT) & ~np.isin(paths, [*annotated])
        results = json.loads((run / "results.json").read_text())
        claims = results["estimated_accuracy"], results["accuracy_interval"], results["verdict"]
        counts = int(is_accepted.sum()), int(is_correct[is_accepted].sum())
        return RunScore(accuracy, *claims, *counts)

    def _run_adapt(self, run: Path) -> list[str]:
        overrides = {"report": False, "eval_every": sys.maxsize} | self.overrides
        return biat_tsc.adapt(self.task.source, self.target, workdir=run, config=overrides).classes

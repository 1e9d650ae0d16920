"""The report's figures and their captions. A `plot_` function yields none if it has no data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

from biat_tsc.reporting import charts
from biat_tsc.reporting.report_data import ReportData

MAX_CLASSES = 40  # In a chart with a row for each.
UNPLOTTED_KEYS = ("step", "steps_per_second")

type Records = Sequence[Mapping[str, Any]]


class Figure(NamedTuple):
    name: str  # Of its file.
    title: str
    caption: str
    svg: Markup

    @property
    def is_wide(self) -> bool:
        return f'viewBox="0 0 {charts.WIDTH} ' not in self.svg


def plot_accuracy(records: Records) -> Iterator[Figure]:
    """Plots the accuracies in metrics.jsonl. For TSC, these are its Figs. 3 and 4."""
    has_teacher = any("teacher_accuracy" in record for record in records)
    names = {
        "accuracy": "student" if has_teacher else "test",
        "teacher_accuracy": "teacher",
        "winner_accuracy": "winning pseudo-label",
        "validation_accuracy": "validation",
    }
    curves = {name: _extract_curve(records, key) for key, name in names.items()}
    if series := {name: curve for name, curve in curves.items() if curve}:
        caption = "In the target domain. Test labels are not used for training or selection."
        yield Figure("accuracy", "Accuracy", caption, charts.draw_curves(series, "step", "percent"))


def plot_metrics(records: Records) -> Iterator[Figure]:
    """Plots each other metric, such as a loss term, in a figure of its own."""
    for key in dict.fromkeys(key for record in records for key in record):
        if key not in UNPLOTTED_KEYS and not key.endswith("accuracy"):
            svg = charts.draw_curves({key: _extract_curve(records, key)}, "step", height=120)
            yield Figure(f"curve-{key}", key.replace("_", " "), "", svg)


def _extract_curve(records: Records, key: str) -> list[tuple[float, float]]:
    return [(record["step"], record[key]) for record in records if key in record]


def plot_features(
    data: ReportData, classes: Sequence[str], sources: Sequence[str]
) -> Iterator[Figure]:
    """Plots the domains before and after adaptation, and the target by class (TSC's Fig. 5)."""
    projections, domains = data["layouts"], [*(sources if sources[1:] else ["source"]), "target"]
    domains_title = "The domains" if sources[1:] else "The two domains"
    output = "student" if "teacher" in projections else "classes"
    for key, name, title in (
        ("before", "before", "Before adaptation" if "after" in projections else domains_title),
        ("after", "after", "After adaptation"),
        ("teacher", "teacher", "The teacher's classes"),
        ("output", output, "The student's classes" if "teacher" in projections else "Classes"),
    ):
        if projection := projections.get(key):
            by_domain = key in ("before", "after")
            groups = np.array(projection["groups"])
            caption = f"t-SNE of {projection['of']} for {len(groups)} "
            caption += "images." if by_domain else f"target images, by {data['classes_are']} class."
            order = np.random.default_rng(0).permutation(len(groups))  # No group hides another.
            names = domains if by_domain else classes
            svg = charts.draw_scatter(np.array(projection["points"])[order], groups[order], names)
            yield Figure(f"features-{name}", title, caption, svg)


def plot_class_distribution(data: ReportData, classes: Sequence[str]) -> Iterator[Figure]:
    """Plots the predicted class distribution, beside those of the source and the test labels."""
    counts = {name: np.array(x) for name, x in data["counts"].items() if any(x)}
    if "predicted" not in counts:  # Every image is out of distribution.
        return
    shown = np.argsort(-counts["predicted"], kind="stable")[:MAX_CLASSES]
    names = {"predicted": "predicted", "source": "in the source", "test": "in the test labels"}
    names["before"] = "source-only"
    series = {names[name]: (100 * x / x.sum())[shown].tolist() for name, x in counts.items()}
    caption = f"Of {counts['predicted'].sum():,} target images."
    if len(shown) < len(classes):
        caption += f" These are the {len(shown)} largest of {len(classes):,} classes."
    if unpredicted_count := np.count_nonzero(counts["predicted"] == 0):
        caption += f" Classes never predicted: {unpredicted_count:,}."
    svg = charts.draw_bars([classes[n] for n in shown.tolist()], series)
    yield Figure("shares", "Predicted class distribution", caption, svg)


def plot_confusion(cells: Sequence[Sequence[int]], classes: Sequence[str]) -> Iterator[Figure]:
    """Plots the confusion matrix, whose nonzero `cells` are [true, predicted, count]."""
    if not cells:
        return
    true, predicted, count = np.array(cells).T
    error_order = np.argsort(-count * (true != predicted), kind="stable")
    involved = [*np.c_[true, predicted][error_order].flat, *range(len(classes))]
    shown = np.sort(list(dict.fromkeys(involved))[:MAX_CLASSES])
    is_shown = np.isin(true, shown) & np.isin(predicted, shown)
    counts = np.zeros((len(shown), len(shown)), int)
    rows, columns = shown.searchsorted(true[is_shown]), shown.searchsorted(predicted[is_shown])
    counts[rows, columns] = count[is_shown]
    caption = f"Of {count.sum():,} test images, shaded by their fraction of the true class."
    if len(shown) < len(classes):
        caption += f" These are the {len(shown)} most confused of {len(classes):,} classes."
    totals = np.bincount(true, count, len(classes))[shown]
    svg = charts.draw_confusion_matrix([classes[n] for n in shown.tolist()], counts, totals)
    yield Figure("confusion", "Confusion", caption, svg)


def plot_adversarial_examples(data: ReportData) -> Iterator[Figure]:
    """Plots BiAT's Fig. 3."""
    if rows := data["adversarial"]:
        headings = ("source", "AT", "AAT", "E-VAT", "target", "AT's r", "AAT's r", "E-VAT's r")
        caption = (
            "At the last step, AT perturbs the source image to raise HNet's loss and AAT to lower "
            "TNet's; E-VAT perturbs the target image to change its prediction most. The last "
            "three columns show each perturbation r, amplified."
        )
        svg = charts.draw_image_grid(headings, rows)
        yield Figure("adversarial", "AT, AAT and E-VAT", caption, svg)

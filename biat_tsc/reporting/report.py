"""Renders a run's report.html. If the run has its report.json, this needs no data and no JAX."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jinja2

from biat_tsc.config.data_paths import split_paths
from biat_tsc.config.fields import flatten_config, parse_embedding_dim
from biat_tsc.data.names import format_names
from biat_tsc.reporting import charts, figures
from biat_tsc.reporting.report_data import load_report_data
from biat_tsc.runs.directory import REPORT_DATA_FILE, REPORT_FILE, RESULTS_FILE, RunDirectory
from biat_tsc.utils.errors import UserError

if TYPE_CHECKING:
    from biat_tsc.pipelines.results import Outcome

PROVENANCE_KEYS = ("images", "devices", "versions", "split_hash", "weights_hash")

log = logging.getLogger(__name__)


def write_report(outcome: "Outcome", directory: RunDirectory) -> None:
    """Writes the report of a run that has just finished. All hosts must call it.

    The results are already saved, so a failure is logged as a warning and not raised.
    """
    from biat_tsc.utils import devices

    try:
        if not load_report_data(directory):
            _save_report_data(outcome, directory)
        if devices.is_leader():
            write_page(directory)
    except Exception as error:
        log.warning("The results are saved, but not %s: %r", REPORT_FILE, error)


def rebuild_report(
    directory: RunDirectory, path_overrides: Mapping[str, Any]
) -> list[figures.Figure]:
    """Writes a stored run's report again. If report.json is missing or stale, reopens the run.

    Args:
        directory: The run's.
        path_overrides: New values of the config fields that hold paths.

    Returns:
        The page's figures.

    Raises:
        UserError: If `path_overrides` are given but do not lead to the run's data. Without them,
            missing data only leaves the features and images off the page.
    """
    metadata = directory.load_metadata()
    if not load_report_data(directory):
        from biat_tsc.features.build import build_encoder
        from biat_tsc.pipelines.run import reopen_run

        try:
            outcome = reopen_run(directory, path_overrides)
            inputs, experiment = outcome.inputs, outcome.experiment
            if inputs.metadata.split_hash != metadata.split_hash:
                raise UserError("Its images have changed.")
            if not experiment.network.backbone.is_empty:  # The page shows the pretrained features.
                experiment = replace(experiment, encoder=build_encoder(experiment.config))
            inputs = replace(inputs, experiment=experiment)
            _save_report_data(replace(outcome, inputs=inputs), directory)
        except UserError as error:
            if path_overrides:
                raise
            message = "The run's data is missing, so the page has no features or images: %s"
            log.warning(message, error)
    return write_page(directory)


def write_page(directory: RunDirectory) -> list[figures.Figure]:
    """Renders templates/report.html from the run's files, and returns the page's figures."""
    metadata, results = directory.load_metadata(), directory.read_json(RESULTS_FILE)
    config, classes = metadata.classifier_config, metadata.classes
    metrics = directory.load_metrics()
    data, sources = load_report_data(directory), split_paths(config.data.source)
    basenames = [_get_basename(name) or "class names" for name in sources]
    source_names = basenames if len(set(basenames)) == len(basenames) else sources
    sections = {
        "Classes": [*figures.plot_class_distribution(data, classes)] if data else [],
        "Features": [*figures.plot_features(data, classes, source_names)] if data else [],
        "Training": [*figures.plot_accuracy(metrics), *figures.plot_metrics(metrics)],
        "Adversarial examples": [*figures.plot_adversarial_examples(data)] if data else [],
    }
    sections["Classes"] += figures.plot_confusion(results["confusion"], classes)
    page = _load_template().render(
        config=config,
        is_fine_tuned=bool(metadata.fine_tuned),
        classes=classes,
        results=results,
        data=data,
        figures=sections,
        source_names=source_names,
        embedding_dim=parse_embedding_dim(config.model.backbone),
        provenance={key: results[key] for key in PROVENANCE_KEYS},
    )
    directory.write(REPORT_FILE, charts.replace_invalid_characters(page))
    return [figure for section in sections.values() for figure in section]


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("biat_tsc.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    filters = environment.filters
    filters.update(thousands="{:,}".format, percent="{:.0%}".format, repr=repr)
    filters.update(basename=_get_basename, flatten=flatten_config, list_names=format_names)
    return environment.get_template("report.html")


def _get_basename(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2] or path


def _save_report_data(outcome: "Outcome", directory: RunDirectory) -> None:
    from biat_tsc.reporting.collect import collect_report_data

    if data := collect_report_data(outcome, directory):
        directory.write(REPORT_DATA_FILE, json.dumps(data))

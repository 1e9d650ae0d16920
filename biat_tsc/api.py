"""The Python interface. Slow imports are deferred, so that invalid arguments fail quickly."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from biat_tsc import methods
from biat_tsc.config.data_paths import relocate_data_paths
from biat_tsc.config.defaults import default_config
from biat_tsc.config.fields import Config, apply_overrides, validate_config
from biat_tsc.config.loading import derive_from_run, load_preset
from biat_tsc.data.names import has_embedding_suffix
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.paths import resolve_path

if TYPE_CHECKING:
    from biat_tsc.inference.classifier import Classifier
    from biat_tsc.labeling.active_learner import Suggestion
    from biat_tsc.pipelines.results import Outcome

type Location = str | os.PathLike[str]
# A `Location`; images or embeddings, maybe paired with labels; a table; or a dataset.
type Data = Any


def load_config(spec: Location, overrides: Mapping[str, Any] | None = None) -> Config:
    """Builds and validates a configuration.

    A Python file defines `get_config(method)`. It may also define `refine(config)`, which sets
    the fields that depend on the domains or the backbone, and `RECIPES`, the values of `recipe`
    that `refine` implements.

    Args:
        spec: A run's config.json; or a preset's name or a Python file, optionally followed by
            `:METHOD`.
        overrides: Values by dotted field name, which take precedence over `refine`. Overriding
            only one of `data.resize` and `data.crop` scales the other in proportion.

    Returns:
        The configuration, as an `ml_collections.ConfigDict`.

    Raises:
        UserError: If `spec` does not exist, or if a field is unknown or has an invalid value.
    """
    spec, overrides = os.fspath(spec), dict(overrides or {})
    if not spec.endswith(".json"):
        config = load_preset(spec, overrides)
    elif (path := resolve_path(spec)).exists():
        from biat_tsc.runs.directory import extract_config, read_config_file

        config = derive_from_run(extract_config(read_config_file(path)), path, overrides)
    else:
        raise UserError(f"There is no file {spec}.")
    validate_config(config)
    return config


def train(config: ConfigDict | Location, workdir: Location) -> dict[str, Any]:
    """Trains a configuration, or resumes its run from the latest checkpoint.

    Args:
        config: A configuration, or a `spec` for `load_config`.
        workdir: The run's directory, local or `gs://`.

    Returns:
        The contents of the run's results.json.

    Raises:
        UserError: If the configuration or the data is invalid, or if `workdir` holds another run.
    """
    if isinstance(config, str | os.PathLike):
        config = load_config(config)
    return _run_and_report(config, workdir).results


def build_adapt_config(
    source: Location | Sequence[Location] | None,
    target: Location,
    labeled: Location | None = None,
    test: Location | None = None,
    overrides: Mapping[str, Any] | None = None,
    precision: float | str | None = None,
    classes: Any = None,
    workdir: Location | None = None,
) -> Config:
    """Returns the preset `adapt` with the paths and the settings of a call to `adapt`."""
    paths = {"source": source, "target": target, "labeled": labeled, "test": test}
    data = {f"data.{role}": path for role, path in paths.items() if path}
    # An override of None does not clear a data set that was passed as an argument.
    fields = {k: v for k, v in (overrides or {}).items() if not (v is None and k in data)}
    if classes is not None:
        from biat_tsc.data.class_descriptions import parse_classes

        names, descriptions = zip(*parse_classes(classes).items(), strict=True)
        fields |= {"data.classes": names, "data.descriptions": descriptions * any(descriptions)}
    fields = _inherit_fields(data | fields, workdir)
    if not fields.get("data.source"):
        if not fields.get("data.classes"):
            raise UserError("`adapt` needs a source before the target, or else --classes=NAMES.")
        fields = {"method": "zero_shot"} | fields
    config = load_config("adapt", fields)
    can_use_vlm = config.model.large_teacher and not has_embedding_suffix(config.data.target)
    if config.method == "zero_shot" and not can_use_vlm:
        raise UserError(
            "Without a source, the vision-language model matches the class names to the target, "
            "so it needs images, not embeddings, and model.large_teacher=true."
        )
    if precision is None:
        return config
    if not methods.is_labeler(name := methods.get_sections(config.method)[0]):
        raise UserError(f"precision applies to a labeler, such as committee, not to {name}.")
    return load_config("adapt", fields | {f"{name}.precision": precision})


def _inherit_fields(fields: dict[str, Any], workdir: Location | None) -> dict[str, Any]:
    """If the source is an earlier run, adds its encoders and its class descriptions."""
    from biat_tsc.runs.source_file import find_inherited_fields

    paths = {name: x for name, x in fields.items() if name in ("data.source", "data.root")}
    inherited = find_inherited_fields(apply_overrides(default_config(), paths).data, workdir)
    return inherited | fields | ({"data.source": ""} if "data.source" in inherited else {})


def adapt(
    source: Data | list[Data] = None,
    target: Data = None,
    *,
    workdir: Location,
    classes: Location | Sequence[str] | Mapping[str, str] | None = None,
    labeled: Data = None,
    test: Data = None,
    precision: float | None = None,
    config: Mapping[str, Any] | None = None,
) -> "Classifier":
    """Adapts a classifier from a labeled source domain to an unlabeled target domain.

    Each dataset is a path; images or embeddings, or a tuple of those and their labels; a pandas
    table; or a Hugging Face dataset. Repeating a call resumes the run. With new annotations in
    `labeled`, or new target images, it updates the run.

    Args:
        source: The labeled dataset, or a list of them for multi-source adaptation. An earlier
            run's directory gives source-free adaptation, and None with `classes` zero-shot.
        target: The dataset to label.
        workdir: The run's directory, which receives predictions.csv, results.json and report.html.
        classes: Class names, descriptions by name, or a CSV of `name,description`. With a source,
            the descriptions replace its class names in the vision-language model's prompts.
        labeled: Annotations of a few target images.
        test: Labeled images that are used only to measure the accuracy.
        precision: The required fraction of correct labels among the accepted ones. The default is
            0.95. It applies only to a labeler, such as the default method.
        config: Overrides of the preset `adapt`, by dotted field name.

    Returns:
        The adapted classifier. Its `results` hold the verdict and the estimated accuracy.

    Raises:
        UserError: If an argument or the data is invalid, or if `workdir` holds another run.
    """
    from biat_tsc.runs.directory import RunDirectory
    from biat_tsc.runs.inputs import InputWriter

    if not isinstance(workdir, str | os.PathLike):
        raise UserError(f"`workdir` must be a path, not {type(workdir).__name__}.")
    if not isinstance(config, Mapping | ConfigDict | None):
        raise UserError(f"`config` must be a dict of fields, not {type(config).__name__}.")
    fields = dict(config or {})
    root = apply_overrides(default_config(), {"data.root": fields.get("data.root")}).data.root
    with InputWriter(RunDirectory(workdir), root) as inputs:
        sources = inputs.write_sources(source)
        roles = {"target": target, "labeled": labeled, "test": test}
        paths = {role: inputs.write_input(data, role) for role, data in roles.items()}
        settings = build_adapt_config(
            sources,
            **paths,
            overrides=fields,
            precision=precision,
            classes=classes,
            workdir=workdir,
        )
        return _run_and_report(settings, workdir).build_standalone_classifier(RunDirectory(workdir))


def suggest(workdir: Location, count: int | None = None, audit: bool = False) -> list["Suggestion"]:
    """Selects unannotated target images to annotate next.

    Args:
        workdir: The directory of a finished run of `adapt`.
        count: The maximum number of images. The default is 10, or 60 for an audit.
        audit: Whether to sample at random instead of selecting the most informative images. The
            sample is saved in the run, and its annotations measure the accuracy.

    Returns:
        The suggestions, in the order in which to annotate them.

    Raises:
        UserError: If `count` is not a positive integer, if the run is unfinished or did not use a
            labeler, or if its images are missing or have changed.
    """
    from biat_tsc.labeling.active_learner import suggest_images
    from biat_tsc.runs.directory import RunDirectory

    return [suggestion for suggestion, _ in suggest_images(RunDirectory(workdir), count, audit)]


def sort(
    workdir: Location,
    output: Location,
    link: bool = False,
    images: Location | Sequence[Location] | None = None,
    model: str = "auto",
) -> Path:
    """Copies images into a directory for each class, `review` and `unknown`. No original changes.

    For the run's target, annotations and edits of predictions.csv override the predictions.

    Args:
        workdir: The directory of a finished run.
        output: A new or empty local directory, outside the source and the target.
        link: Whether to create symbolic links instead of copies.
        images: A new batch to sort instead of the target: files, directories or lists.
        model: The model for those images, as for `load`.

    Returns:
        The path of `output`.

    Raises:
        UserError: If the run is unfinished, if `output` is unsuitable or lacks free space, or if
            an image is missing or has changed.
    """
    from biat_tsc.labeling import sorting
    from biat_tsc.runs.directory import RunDirectory

    if images is None:
        return sorting.sort_target(RunDirectory(workdir), output, link)
    paths = [images] if isinstance(images, str | os.PathLike) else list(images)
    return sorting.sort_batch(
        RunDirectory(workdir), paths, output, link, lambda: load(workdir, model).stream(paths)
    )


def load(workdir: Location, model: str = "auto") -> "Classifier":
    """Loads the classifier of a finished run. It needs none of the run's images.

    Args:
        workdir: The run's directory, or one that `Classifier.save` has written.
        model: The model for new images: "fast", "accurate", or "auto" for the run's default.

    Returns:
        The classifier, with its weights in memory.

    Raises:
        UserError: If `workdir` holds no finished run, if its weights are damaged, or if it lacks
            `model`.
    """
    from biat_tsc.inference.classifier import Classifier

    return Classifier.load(workdir, model)


def evaluate(workdir: Location, config: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Restores a run's checkpoint and scores it on the test images.

    Args:
        workdir: The run's directory.
        config: New values of the fields that hold paths, such as `data.test`, for data that has
            moved or for other test data.

    Returns:
        Results with the keys of results.json. For data other than the run's, `verdict`,
        `estimated_accuracy` and `accuracy_interval` are None, and `reasons` and `audit` are absent.

    Raises:
        UserError: If the run has no checkpoint, if `config` sets a field that is not a path, or if
            the data's classes differ from the run's.
    """
    from biat_tsc.pipelines.run import reopen_run
    from biat_tsc.runs.directory import RunDirectory

    directory = RunDirectory(workdir)
    metadata = directory.load_metadata()
    overrides = relocate_data_paths(metadata.config.data, directory.path) | dict(config or {})
    outcome = reopen_run(directory, overrides)
    is_same_data = outcome.inputs.metadata.split_hash == metadata.split_hash
    return outcome.results if is_same_data else outcome.compute_results_on_other_data()


def _run_and_report(config: ConfigDict, workdir: Location) -> "Outcome":
    from biat_tsc.pipelines import run_pipeline
    from biat_tsc.runs.directory import RunDirectory

    outcome = run_pipeline(config, directory := RunDirectory(workdir))
    if config.report:
        from biat_tsc.reporting.report import write_report

        write_report(outcome, directory)
    return outcome

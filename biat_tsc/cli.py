"""The commands of `biat-tsc` and their parser. Each handler's docstring is its help text."""

import argparse
import contextlib
import json
import logging
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from biat_tsc import api
from biat_tsc.config.fields import Config
from biat_tsc.reporting.console import format_summary
from biat_tsc.runs.directory import PREDICTIONS_FILE, REPORT_FILE, RunDirectory
from biat_tsc.sweeps.tables import TABLES
from biat_tsc.utils import __version__, cache
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.paths import annotate_write_errors

type Handler = Callable[[argparse.Namespace], None]

OVERRIDE_PREFIX = "--config."

log = logging.getLogger("biat_tsc")


def run_train_command(args: argparse.Namespace) -> None:
    """Train, or resume, a preset, a file or a run's config.json. This is the default command."""
    _train_and_print(api.load_config(args.config, args.overrides), args.workdir)


def run_adapt_command(args: argparse.Namespace) -> None:
    """Label the images of TARGET, from the labeled ones of each SOURCE or from class names."""
    domains = [*args.source, args.target, *args.later_paths]
    paths = domains[:-1], domains[-1], args.labeled, args.test
    config = api.build_adapt_config(
        *paths, args.overrides, args.precision or None, args.classes, args.workdir
    )
    _train_and_print(config, args.workdir)


def run_suggest_command(args: argparse.Namespace) -> None:
    """Print the most informative target images to annotate, as CSV."""
    from biat_tsc.labeling.active_learner import suggest_images, write_suggestions

    suggestions = suggest_images(RunDirectory(args.workdir), args.count, args.audit)
    write_suggestions(suggestions, sys.stdout)


def run_label_command(args: argparse.Namespace) -> None:
    """Annotate target images in a browser. Ctrl-C ends the session and updates the run."""
    from biat_tsc.labeling.server import serve_page
    from biat_tsc.runs import archive

    directory = RunDirectory(args.workdir)
    if config := serve_page(directory, args.port):
        with contextlib.chdir(archive.load_working_directory(directory)):
            _train_and_print(config, str(directory.path))


def run_sort_command(args: argparse.Namespace) -> None:
    """Copy, or link, the target or a new batch into directories by class, review and unknown."""
    print(api.sort(args.workdir, args.output, args.link, args.images or None, args.model))


def run_eval_command(args: argparse.Namespace) -> None:
    """Restore a run's checkpoint, score every test image and print the result as JSON."""
    _print_json(api.evaluate(args.workdir, args.overrides))


def run_predict_command(args: argparse.Namespace) -> None:
    """Print a label for each image, or each embedding in an .npz, as CSV, and then a summary."""
    from biat_tsc.runs.predictions import write_csv

    if missing := [path for path in args.images if not Path(path).exists()]:
        raise UserError(f"{missing[0]} does not exist.")
    if args.summary and (args.summary.is_dir() or not args.summary.absolute().parent.is_dir()):
        raise UserError(f"--summary must be a file in an existing directory, not {args.summary}.")
    from biat_tsc.inference.classifier import Classifier
    from biat_tsc.inference.summary import format_batch_summary

    classifier = Classifier.load(args.workdir, args.model, lazy=True)
    write_csv(
        classifier.stream_into(summary := classifier.create_summary(), args.images), sys.stdout
    )
    sys.stdout.flush()  # Before what follows on standard error.
    log.info("%s", format_batch_summary(values := summary.to_json()))
    if args.summary:
        with annotate_write_errors(args.summary):
            args.summary.write_text(json.dumps(values, indent=2) + "\n")


def run_export_command(args: argparse.Namespace) -> None:
    """Write a run's classifier as ONNX, as a jax.export program and as safetensors."""
    from biat_tsc.inference.export import export_classifier

    output = args.output or f"{args.workdir}/export"
    print(export_classifier(args.workdir, output, args.model, args.onnx_only, args.int8))


def run_report_command(args: argparse.Namespace) -> None:
    """Write a run's report.html again, and its figures as SVG files."""
    from biat_tsc.reporting.report import rebuild_report

    directory = RunDirectory(args.workdir)
    figures = rebuild_report(directory, args.overrides)
    print(directory.path / REPORT_FILE)
    for figure in figures if args.figures else ():
        print(_save_svg(RunDirectory(args.figures), figure.name, figure.svg))


def run_sweep_command(args: argparse.Namespace) -> None:
    """Run a table of one of the papers, or of the demo, over seeds. Finished runs are skipped."""
    from biat_tsc.sweeps.sweep import run_sweep

    table = TABLES[args.name].select_cells(args.methods, args.tasks)
    arguments = table, RunDirectory(args.workdir), args.seeds, args.overrides, args.shard
    if args.dry_run:
        from biat_tsc.sweeps.dry_run import describe_sweep

        for line in describe_sweep(*arguments):
            print(line, flush=True)
        return
    run_sweep(*arguments)
    log.info("Print it with: biat-tsc table %s --workdir=%s", args.name, shlex.quote(args.workdir))


def run_table_command(args: argparse.Namespace) -> None:
    """Print a sweep's mean ± standard deviation, beside the paper's results."""
    from biat_tsc.sweeps.scores import FORMATS, collect_scores, plot_scores

    directory = RunDirectory(args.workdir)
    if not directory.path.exists():
        raise UserError(f"{directory.path} does not exist: `biat-tsc sweep` creates it.")
    scores = collect_scores(TABLES[args.name], directory, args.methods, args.tasks)
    print(FORMATS[args.format](scores), end="")
    if svg := plot_scores(scores):
        log.info("The figure is %s", _save_svg(directory, args.name, svg))


def run_cache_command(args: argparse.Namespace) -> None:
    """List or clear the cache of decoded images, features and compiled steps."""
    if args.action == "clear":
        cache.clear_cache()
    for directory, size in cache.get_cache_sizes().items():
        print(f"{size / 1e6:10.1f} MB  {directory}")


def print_results(results: Mapping[str, Any], workdir: str, file_names: Sequence[str]) -> None:
    """Prints the scalar results as JSON, and then logs the summary, on the leader host only.

    On a terminal, the summary of a run with a verdict replaces the JSON.
    """
    from biat_tsc.utils import devices

    if not devices.is_leader():
        return
    if not (results["verdict"] and sys.stdout.isatty()):
        _print_json({k: v for k, v in results.items() if not isinstance(v, dict | list)})
    if results["verdict"]:
        log.info("%s", format_summary(results, workdir, file_names))
    else:
        log.info("The run is in %s", workdir)


def _train_and_print(config: Config, workdir: str | None) -> None:
    from biat_tsc.runs.resume_checks import get_default_workdir

    workdir = workdir or get_default_workdir(config)
    results, file_names = api.train(config, workdir), [PREDICTIONS_FILE]
    # A failure to write the report is only a warning.
    if config.report and RunDirectory(workdir).has_file(REPORT_FILE):
        file_names.insert(0, REPORT_FILE)
    print_results(results, workdir, file_names)


def _save_svg(directory: RunDirectory, name: str, svg: str) -> str:
    directory.path.mkdir(parents=True, exist_ok=True)
    directory.write(file := f"{name.replace('/', '-')}.svg", svg)
    return str(directory.path / file)


def _print_json(value: Any) -> None:
    from biat_tsc.utils import devices

    if devices.is_leader():
        print(json.dumps(value, indent=2), flush=True)  # Before what follows on standard error.


def _parse_count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a count, such as 3, not {text!r}")
    return int(text)


def _parse_shard(text: str) -> slice:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"must be I/N with I from 0 to N - 1, not {text!r}")
    return slice(int(match[1]), None, int(match[2]))


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")

    def add_option(self, flag: str, metavar: str, help: str, **settings: Any) -> None:
        self.add_argument(flag, metavar=metavar, help=help, **settings)


def build_parser() -> Parser:
    parser = Parser(
        prog="biat-tsc",
        description="Domain adaptation for image classifiers. Without a command it trains: "
        "biat-tsc --config=demo:biat --workdir=RUN",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add_command(
        name: str,
        handler: Handler,
        workdir: str = "required",
        overrides: bool = False,
        model: bool = False,
    ) -> Parser:
        summary = handler.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(handler=handler, takes_overrides=overrides, plugin=[])
        if overrides:
            command.epilog = "--config.FIELD=VALUE sets a field, such as --config.seed=1."
        if model:
            text = "the model for new images; auto is the run's default"
            command.add_argument(
                "--model", choices=("auto", "fast", "accurate"), default="auto", help=text
            )
        if handler is not run_cache_command:
            text = "a Python file that registers a method or a backbone of your own"
            command.add_option("--plugin", "FILE", text, action="append")
        if workdir:
            is_required = workdir == "required"
            command.add_option("--workdir", "RUN", "the run's directory", required=is_required)
        return command

    command = add_command("train", run_train_command, workdir="optional", overrides=True)
    text = "a name, such as demo; a .py file; or a run's config.json"
    command.add_option("--config", "PRESET[:METHOD]", text, required=True)

    command = add_command("adapt", run_adapt_command, workdir="optional", overrides=True)
    text = "class directories, a list, a CSV, an .npz, or an earlier run; none with --classes"
    command.add_argument("source", nargs="*", metavar="SOURCE", help=text)
    command.add_argument("target", metavar="TARGET", help="the same, or any directory of images")
    text = "a,b,c or a CSV of name,description: the classes, or descriptions of the source's"
    command.add_option("--classes", "NAMES", text)
    command.add_option("--labeled", "FILE", "labels of a few target images")
    command.add_option("--precision", "P", "of the accepted labels; default 0.95")
    command.add_option("--test", "DIR", "labeled images that are only scored")

    command = add_command("suggest", run_suggest_command)
    command.add_option("--count", "N", "default: 10; 60 for an audit", type=_parse_count)
    command.add_argument("--audit", action="store_true", help="sample at random, for an audit")
    command = add_command("label", run_label_command)
    command.add_option("--port", "N", "default: any free port", type=_parse_count, default=0)
    command = add_command("sort", run_sort_command, model=True)
    command.add_argument("images", nargs="*", metavar="IMAGE_OR_DIR", help="default: the target")
    command.add_option("--output", "DIR", "a new or empty directory", required=True)
    command.add_argument("--link", action="store_true", help="make symbolic links, not copies")

    add_command("eval", run_eval_command, overrides=True)
    command = add_command("predict", run_predict_command, model=True)
    command.add_argument("images", nargs="+", metavar="IMAGE_OR_DIR")
    command.add_option("--summary", "FILE", "write the counts and the drift as JSON", type=Path)
    command = add_command("report", run_report_command, overrides=True)
    command.add_option("--figures", "DIR", "where to write the figures; default: nowhere")
    command = add_command("export", run_export_command, model=True)
    command.add_option("--output", "DIR", "default: RUN/export")
    command.add_argument("--onnx-only", action="store_true", help="omit the other formats")
    command.add_argument("--int8", action="store_true", help="quantize the ONNX file's weights")

    def add_table_command(name: str, handler: Handler, overrides: bool = False) -> Parser:
        command = add_command(name, handler, workdir="", overrides=overrides)
        command.add_argument("name", metavar="NAME", choices=TABLES, help=", ".join(TABLES))
        command.add_option("--workdir", "DIR", "the sweep's directory", required=True)
        for flag, text in (
            ("--methods", "rows of the table, any other methods, or all"),
            ("--tasks", "columns, such as A-W, or W-A:3 for 3 shots"),
        ):
            command.add_option(flag, "NAME", text, nargs="+", default=())
        return command

    command = add_table_command("sweep", run_sweep_command, overrides=True)
    command.add_option("--seeds", "N", "default: 3", type=_parse_count, default=3)
    text = "every Nth run, from run I ≥ 0"
    command.add_option("--shard", "I/N", text, type=_parse_shard, default="0/1")
    text = "only list the runs, what is missing, and the hours"
    command.add_argument("--dry-run", action="store_true", help=text)
    command = add_table_command("table", run_table_command)
    command.add_argument("--format", choices=("markdown", "csv", "latex"), default="markdown")
    command = add_command("cache", run_cache_command, workdir="")
    command.add_argument("action", nargs="?", choices=("list", "clear"))
    return parser


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Returns the arguments, with the command's `handler` and the `--config.FIELD` `overrides`."""
    arguments, fields, remaining = [], {}, iter(argv)
    for argument in remaining:
        if argument.startswith(OVERRIDE_PREFIX):
            field, equals, value = argument.removeprefix(OVERRIDE_PREFIX).partition("=")
            fields[field] = value if equals else next(remaining, "")
        else:
            arguments.append(argument)
    arguments = arguments or ["--help"]
    if arguments[0].startswith("-") and arguments[0] not in ("-h", "--help", "--version"):
        arguments.insert(0, "train")
    parser = build_parser()
    args, unparsed = parser.parse_known_args(arguments, argparse.Namespace(overrides=fields))
    # SOURCE is optional, so argparse takes a first path that an option follows as TARGET.
    args.later_paths = unparsed
    if unparsed and (
        args.handler is not run_adapt_command or any(x.startswith("-") for x in unparsed)
    ):
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    if fields and not args.takes_overrides:
        raise UserError(f"{arguments[0]} takes no {OVERRIDE_PREFIX}FIELD.")
    return args

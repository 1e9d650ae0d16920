"""A sweep's dry run: its runs, its missing data and weights, and its estimated duration.

It writes no run, and downloads no images and no weights.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from etils import epath
from ml_collections import ConfigDict

from biat_tsc import methods
from biat_tsc.config.fields import MissingWeightsError, get_default_weights
from biat_tsc.data.benchmarks import catalog, download
from biat_tsc.data.benchmarks.catalog import BENCHMARKS, Benchmark
from biat_tsc.data.splits import load_splits
from biat_tsc.features import vlm
from biat_tsc.models import RANDOM_WEIGHTS, hub
from biat_tsc.runs.directory import CHECKPOINT_DIRECTORY, RESULTS_FILE, RunDirectory
from biat_tsc.sweeps.grid import Fields, Run, Scenario, Table
from biat_tsc.sweeps.runtime_estimation import DataSizes, Profiler
from biat_tsc.sweeps.sweep import check_stored_config, plan_runs
from biat_tsc.utils import devices
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.paths import is_remote

WILL_DOWNLOAD = "the sweep will download"


class PlannedRun(NamedTuple):
    run: Run
    config: ConfigDict
    state: str  # "finished", "begun", "to do" or "refused".
    start_step: int = 0
    detail: str = ""


def describe_sweep(
    table: Table,
    workdir: RunDirectory,
    seed_count: int,
    overrides: Fields,
    shard: slice = slice(None),
) -> Iterator[str]:
    """Yields the lines to print, for the arguments of `run_sweep`. The slow timing is last."""
    missing = []
    try:
        runs = plan_runs(table, seed_count, overrides)
    except MissingWeightsError as error:
        missing.append(str(error))
        runs = plan_runs(table, seed_count, {**overrides, "model.weights": RANDOM_WEIGHTS})
    devices.initialize_devices()
    planned = [_inspect_run(run, config, workdir) for run, config in runs[shard]]
    yield from (f"{x.state:9} {x.run.name}{x.detail}" for x in planned)
    counts = (f"{count} {state}" for state, count in Counter(x.state for x in planned).items())
    yield f"\n{_format_run_count(planned)}: {', '.join(counts)}."
    if not (remaining := [x for x in planned if x.state in ("begun", "to do")]):
        return

    sizes: dict[Scenario, DataSizes] = {}
    for scenario, data in {x.run.scenario: x.config.data for x in remaining}.items():
        size, problems = _inspect_data(data)
        sizes |= {scenario: size} if size else {}
        missing += problems
    missing += (problem for x in remaining for problem in _list_missing_weights(x.config))
    yield "\n- ".join(["\nMissing:", *dict.fromkeys(missing)]) if missing else "Nothing is missing."
    yield from _estimate_duration(remaining, sizes)


def _inspect_run(run: Run, config: ConfigDict, workdir: RunDirectory) -> PlannedRun:
    directory = run.get_directory(workdir)
    try:
        check_stored_config(directory, config)
    except UserError as error:
        return PlannedRun(run, config, "refused", detail=f": {error}")
    if directory.has_file(RESULTS_FILE):
        return PlannedRun(run, config, "finished")
    names = directory.list_names(CHECKPOINT_DIRECTORY)
    if step := max((int(x) for x in names if x.isdecimal()), default=0):
        return PlannedRun(run, config, "begun", step, f": at step {step:,} of {config.num_steps:,}")
    return PlannedRun(run, config, "to do")


def _estimate_duration(runs: list[PlannedRun], sizes: dict[Scenario, DataSizes]) -> Iterator[str]:
    """Each row is timed once per preset, since those runs differ only in their images."""
    if not (runs := [x for x in runs if x.run.scenario in sizes]):
        yield "\nThere is no estimate without the images."
        return
    groups: dict[tuple[str, str], list[PlannedRun]] = {}
    for planned in runs:
        groups.setdefault((planned.run.row.name, planned.run.scenario.preset), []).append(planned)
    yield f"\n{'Row':16} {'Preset':14} {'Runs':>5} {'Seconds per step':>16}   Time"
    profiler, total = Profiler(), 0.0
    extraction_by_domain = {}  # Each domain is extracted only once.
    for (row, preset), group in groups.items():
        timings = profiler.measure_timings(group[0].config, sizes[group[0].run.scenario])
        seconds = 0.0
        for run, config, _, start_step, _ in group:
            data, size = config.data, sizes[run.scenario]
            seconds += timings.estimate_seconds(config, size, start_step)
            for domain, count in ((data.source, size.source), (data.target, size.target)):
                extraction_by_domain[data.dataset, domain] = count * timings.extraction_seconds
        duration = _format_duration(seconds)
        yield f"{row:16} {preset:14} {len(group):5} {timings.step_seconds:16.4f}   {duration}"
        total += seconds
    if (extraction := sum(extraction_by_domain.values())) >= 1:
        yield f"Feature extraction adds {_format_duration(extraction)}, unless it is cached."
    machine = "{count} × {kind}".format(**devices.describe_devices())
    duration = _format_duration(total + extraction)
    yield f"\nAbout {duration} for {_format_run_count(runs)} on {machine}."
    if any(x.config.patience for x in runs):
        yield "That is if none stops early because its validation accuracy stops improving."


def _format_run_count(planned_runs: Sequence[PlannedRun]) -> str:
    return "1 run" if len(planned_runs) == 1 else f"{len(planned_runs):,} runs"


def _format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    if seconds < 7200:
        return f"{seconds / 60:.0f} minutes"
    days = f" ({seconds / 86400:,.1f} days)" if seconds > 2 * 86400 else ""
    return f"{seconds / 3600:,.1f} hours{days}"


def _inspect_data(data: ConfigDict) -> tuple[DataSizes | None, list[str]]:
    """Returns a scenario's sizes if they are known, and a message for each missing input."""
    published = None
    if benchmark := BENCHMARKS.get(data.dataset):
        source, target = (benchmark.sizes[name] for name in (data.source, data.target))
        published = DataSizes(len(benchmark.classes), source, target, target)
        root = data.root or str(catalog.get_default_root(benchmark))
        domains = [x for x in (data.source, data.target) if not _is_extracted(benchmark, x, root)]
        if domains:  # Opening them would download or extract gigabytes.
            problems = [_list_missing_archives(benchmark, domain, root) for domain in domains]
            return published, [*chain(*problems)]
    try:
        splits = load_splits(data, seed=0)
    except (UserError, OSError) as error:
        return published, [str(error)]
    sample_counts = map(len, [splits.source, splits.target, splits.test])
    return DataSizes(len(splits.classes), *sample_counts), []


def _list_missing_weights(config: ConfigDict) -> Iterator[str]:
    model = config.model
    required: dict[str, tuple[str, ...]]
    required = {model.weights or get_default_weights(model.backbone): hub.WEIGHTS_FILES}
    if model.large_teacher and methods.uses_vlm(config.method):
        required[model.large_teacher_weights or vlm.REPOSITORY] = vlm.FILES[:1]
    for source, names in required.items():
        if source != RANDOM_WEIGHTS and not hub.find_local_file(source, *names):
            is_repository = hub.is_repository(source)
            remedy = f"{WILL_DOWNLOAD} them" if is_repository else "there is no such file"
            yield f"The weights {source}: {remedy}."


def _is_extracted(benchmark: Benchmark, domain: str, root: str) -> bool:
    path = Path(root).expanduser()
    return not is_remote(root) and bool(catalog.find_extracted_directory(benchmark, domain, path))


def _list_missing_archives(benchmark: Benchmark, domain: str, root: str) -> Iterator[str]:
    from biat_tsc.data.builders import BUILDERS  # It imports TFDS, which only benchmarks need.

    root_path, builder = epath.Path(root).expanduser(), BUILDERS[benchmark.name]
    records = download.get_root_directory(root_path) / "tfds" / builder.name / domain
    info_file = records / str(builder.VERSION) / "dataset_info.json"
    if info_file.exists() or download.find_archive(benchmark, domain, root_path):
        return
    archive, homepage = benchmark.archive.format(domain=domain), benchmark.homepage
    remedy = f"get {archive} from {homepage}, and pass its directory as --config.data.root"
    if archive in benchmark.archive_urls or download.get_mirror_url():
        remedy = f"{WILL_DOWNLOAD} {archive}"
    yield f"The {domain} images of {benchmark.name} are not in {root}: {remedy}."

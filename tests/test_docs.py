"""The manual's examples run, as do those of earlier manuals, and its reference is current."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest

from biat_tsc.config.defaults import default_config
from biat_tsc.config.fields import flatten_config
from biat_tsc.main import run
from tests.helpers import (
    ROOT,
    format_flags,
    make_tiny_arguments,
    parse_csv,
    read_code_blocks,
    read_csv_by_stem,
    reset_plugins,
)

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]
SHORT_RUN = {"model.backbone": "small", "data.resize": 8, "data.crop": 8, "num_steps": 60}
SHORT_RUN |= {"batch_size": 16, "model.large_teacher": False}

# From docs/extending.md as released. Users have copied it, so it must never be updated.
RELEASED_EXAMPLE = """\
# coral.py
from dataclasses import dataclass

import jax.numpy as jnp

from biat_tsc import load_config
from biat_tsc.methods import register
from biat_tsc.methods.base import Method
from biat_tsc.methods.losses import cross_entropy


@register("coral")
@dataclass(frozen=True, kw_only=True)
class CORAL(Method):
    weight: float = 1.0

    def loss(self, model, batch):
        labeled, target = model.both_domains(batch)
        source = batch.source_of(labeled)
        gap = jnp.cov(source.features.T) - jnp.cov(target.features.T)
        return {
            "cross_entropy": cross_entropy(labeled.logits, batch.labels).mean(),
            "coral": self.weight * jnp.mean(gap**2) / 4,
        }


def get_config(method="coral"):
    return load_config(f"demo:{method}")
"""


def read_current_example():
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)[0]


@pytest.mark.parametrize("version", ["released", "current"])
def test_manual_example_of_a_method_is_short_and_trains_as_a_teacher(
    version, domains_root, tmp_path, capsys, request
):
    request.addfinalizer(reset_plugins)
    code = RELEASED_EXAMPLE if version == "released" else read_current_example()
    assert len(code.splitlines()) < 40
    (tmp_path / "coral.py").write_text(code)
    arguments = make_tiny_arguments(domains_root, tmp_path / "run", coral__weight=10)[1:]

    assert run([f"--config={tmp_path / 'coral.py'}:tsc_coral", *arguments]) == 0

    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])["coral"] > 0
    assert json.loads((tmp_path / "run/config.json").read_text())["coral"] == {"weight": 10}
    (tmp_path / "coral.py").unlink()
    reset_plugins()
    capsys.readouterr()
    assert run(["eval", f"--workdir={tmp_path / 'run'}"]) == 0
    assert "teacher_accuracy" in capsys.readouterr().out


def test_every_field_is_documented():
    manual = (ROOT / "docs/configuration.md").read_text()
    assert [field for field in flatten_config(default_config()) if f"`{field}`" not in manual] == []


def run_manual_commands(script):
    """Runs each `biat-tsc` line of `script`, with overrides that shorten `adapt`."""
    for _, command, *arguments in map(shlex.split, script.splitlines()):
        flags = format_flags(SHORT_RUN) if command == "adapt" else []
        assert run([command, *arguments, *flags]) == 0


def test_manual_example_of_a_labeler_adapts_and_suggests(
    domains_root, tmp_path, monkeypatch, capsys, request
):
    request.addfinalizer(reset_plugins)
    monkeypatch.chdir(tmp_path)
    Path("studio").symlink_to(domains_root / "day")
    Path("field").symlink_to(domains_root / "night")
    (_, code), (_, script) = read_code_blocks("Adding a labeler")
    Path("prototypes.py").write_text(code)
    adapt_command, suggest_command = script.splitlines()

    run_manual_commands(adapt_command)

    results = json.loads(Path("run/results.json").read_text())
    assert results["accuracy"] > 90 and results["verdict"] != "good"
    assert json.loads(Path("run/config.json").read_text())["prototypes"]["temperature"] == 0.05
    reset_plugins()
    capsys.readouterr()
    run_manual_commands(suggest_command)
    assert len(parse_csv(capsys.readouterr().out)) == 10


def test_tutorial_adapts_sorts_and_predicts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(read_code_blocks("Generate the data")[0][1], {})

    for heading in ("Adapt", "Sort", "Predict"):
        capsys.readouterr()
        run_manual_commands(read_code_blocks(heading)[0][1])

    assert len(parse_csv(capsys.readouterr().out)) == 5
    assert len(read_csv_by_stem("run/predictions.csv")) == 150
    assert len(list(Path("sorted").glob("*/*.png"))) == 150
    assert Path("run/report.html").exists()


def test_api_page_is_up_to_date():
    expected = runpy.run_path(str(ROOT / "docs/generate_api.py"))["render_page"]()
    actual = (ROOT / "docs/api.md").read_text("utf-8")
    assert actual == expected, "Run `python docs/generate_api.py`."


def read_prose(page):
    """Returns the text of `page` without its fenced code blocks."""
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text("utf-8"))


def list_anchors(page):
    """Returns the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.*)$", read_prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_to_files_and_headings():
    links = [
        (page, page.parent / (path or page.name), anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", read_prose(page))
    ]
    broken = [
        f"{page.name} -> {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert links and broken == []

"""A run's report page and figures."""

import base64
import csv
import io
import json
import logging
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

from biat_tsc import main, train
from biat_tsc.reporting import charts, collect, figures
from biat_tsc.reporting.collect import compute_tsne
from tests import helpers

NAMES = {"red": '<img src=x onerror="1">', "green": "=$\\frac{1}$ & co", "blue": "青い猫"}
SVG = "{http://www.w3.org/2000/svg}"


class ParsedPage(HTMLParser):
    def __init__(self, workdir):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed((workdir / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"

    def list_values(self, attribute):
        return [attributes[attribute] for _, attributes in self.elements if attribute in attributes]


def decode_data_uri(uri):
    return np.array(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))), float)


def list_svg_texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).iter(SVG + "text")]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A moved `tsc_biat` run with unusual class names and a corrupt image. Its data is deleted."""
    root = tmp_path_factory.mktemp("report")
    data = helpers.write_domains(root / "data")
    (data / "night" / "red" / "<script>broken.png").write_bytes(b"no image")
    for directory in list(data.glob("*/*")):
        directory.rename(directory.with_name(NAMES[directory.name]))
    fields = {"report": True, "biat__power_steps": 1, "biat__epsilon": 0.3}
    fields |= {f"biat__{term}_weight": 0 for term in ("at", "aat", "evat", "mme")}  # Faster.
    train(helpers.make_tiny_config(data, "tsc_biat", **fields), root / "run")
    shutil.rmtree(data)
    return (root / "run").rename(root / "moved")


def test_page_shows_the_run(finished_run):
    page, results = (
        ParsedPage(finished_run),
        json.loads((finished_run / "results.json").read_text()),
    )
    assert set(page.list_values("id")) >= {
        *(f"features-{name}" for name in ("before", "after", "teacher", "student")),
        *("accuracy", "curve-cross_entropy", "shares", "confusion", "adversarial"),
    }
    for expected in (
        f"accuracy on 21 test images\n{results['accuracy']:.1f}%",
        f"its teacher's accuracy\n{results['teacher_accuracy']:.1f}%",
        "num_steps is 6",
        "winning pseudo-label",
        "<script>broken.png",
    ):
        assert expected in page.text


def test_names_are_escaped_and_nothing_is_fetched(finished_run):
    page = ParsedPage(finished_run)
    assert all(name in page.text for name in NAMES.values())
    assert not page.list_values("onerror")
    assert not {"script", "link"} & {tag for tag, _ in page.elements}
    sources = page.list_values("src") + page.list_values("href")
    assert sources
    assert all(source.startswith("data:image/") for source in sources)


def test_gallery_holds_the_extremes_of_each_class_with_their_own_thumbnails(finished_run):
    with (finished_run / "predictions.csv").open(encoding="utf-8") as file:
        records = list(csv.DictReader(file))
    gallery = json.loads((finished_run / "report.json").read_text())["gallery"]
    assert gallery
    for name, (most_confident, least_confident) in gallery.items():
        ranked = sorted(float(r["confidence"]) for r in records if r["label"].lstrip("'") == name)
        shown = most_confident + least_confident
        assert (shown[0][2], shown[-1][2]) == (ranked[-1], ranked[0])
        assert len({path for _, path, *_ in shown}) == len(shown)
        for image, path, _, true_label in shown:
            color = ("red", "green", "blue")[decode_data_uri(image).mean((0, 1)).argmax()]
            assert path.rpartition("/")[2].startswith(color)
            assert (true_label or name) == NAMES[color]


def test_adversarial_examples_lie_near_their_originals(finished_run):
    rows = json.loads((finished_run / "report.json").read_text())["adversarial"]
    assert rows.keys() == set(NAMES.values())
    for row in rows.values():
        source, at, aat, evat, target = map(decode_data_uri, row[:5])
        for example, original, other in ((at, source, target), (aat, source, target)):
            assert 2 < np.abs(example - original).mean() < np.abs(example - other).mean()
        assert 2 < np.abs(evat - target).mean() < np.abs(evat - source).mean()


def test_report_needs_neither_the_data_nor_jax_and_writes_the_figures(finished_run, tmp_path):
    before = (finished_run / "report.html").read_bytes()
    (finished_run / "report.html").unlink()
    arguments = ["report", f"--workdir={finished_run}", f"--figures={tmp_path}/new"]
    _, imports = helpers.wait_for_process(
        helpers.start_process(*arguments, PYTHONPROFILEIMPORTTIME="1")
    )
    assert (finished_run / "report.html").read_bytes() == before
    assert "biat_tsc.reporting" in imports
    assert "jax" not in imports
    files = {file.stem: file.read_text("utf-8") for file in (tmp_path / "new").iterdir()}
    assert files.keys() == set(ParsedPage(finished_run).list_values("id"))
    assert all(list_svg_texts(svg) for svg in files.values())
    assert {NAMES["green"], NAMES["blue"]} <= set(list_svg_texts(files["confusion"]))


def test_failed_report_loses_nothing_and_can_be_written_later(
    domains_root, tmp_path, monkeypatch, caplog
):
    flat_directory, workdir = tmp_path / "flat", tmp_path / "run"
    flat_directory.mkdir()
    for image in domains_root.glob("night/*/*"):
        shutil.copy(image, flat_directory)
    config = helpers.make_tiny_config(
        domains_root, report=True, data__target=flat_directory, data__shots=0
    )
    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING):
        patch.setattr(collect, "compute_tsne", lambda features: 1 / 0)
        assert train(config, workdir)["step"] == 6
    assert "not report.html" in caplog.text
    assert (workdir / "predictions.csv").exists()

    moved = flat_directory.rename(tmp_path / "elsewhere")
    assert main.run(["report", f"--workdir={workdir}"]) == 0
    assert "stored no sample" in ParsedPage(workdir).text
    assert main.run(["report", f"--workdir={workdir}", f"--config.data.target={moved}"]) == 0
    page = ParsedPage(workdir)
    assert "no test labels" in page.text
    assert "by predicted class" in page.text
    assert not {"confusion", "accuracy", "adversarial"} & set(page.list_values("id"))

    (workdir / ".predictions.csv").write_text(
        "as after a longer run"
    )  # The old sample is not shown.
    assert main.run(["report", f"--workdir={workdir}"]) == 0
    assert "stored no sample" in ParsedPage(workdir).text


def test_report_refuses_a_directory_without_a_run(tmp_path, capsys):
    assert main.run(["report", f"--workdir={tmp_path}"]) == 2
    assert "is not a run directory" in capsys.readouterr().err


def test_charts_stay_small_for_many_classes_and_steps():
    classes = [f"class {n}" for n in range(1000)]
    cells = [[n, n, 90] for n in range(1000)] + [[n, (n + 7) % 1000, 1] for n in range(1000)]
    [confusion] = figures.plot_confusion([*cells, [998, 3, 55]], classes)
    assert "<title>class 998 → class 3: 55</title>" in confusion.svg
    [distribution] = figures.plot_class_distribution(
        {"counts": {"predicted": list(range(1000)), "test": []}}, classes
    )
    assert list_svg_texts(distribution.svg)[0] == "class 999"
    [curve] = figures.plot_metrics([{"step": n, "loss": 1 / n} for n in range(1, 50_000)])
    assert max(len(figure.svg) for figure in (confusion, distribution, curve)) < 100_000


@pytest.mark.parametrize("values", [[5.0], [0.0, 0.0], [100.0, 100.0], [-1e-9, 2e-9], [-3.0, 1e12]])
def test_any_curve_lies_within_its_axes(values):
    svg = ElementTree.fromstring(charts.draw_curves({"a": list(enumerate(values, 1))}, "step"))
    *grid_lines, curve = (path.get("d")[1:].split("L") for path in svg.iter(SVG + "path"))
    levels = [float(rule[0].split()[1]) for rule in grid_lines]
    heights = [float(point.split()[1]) for point in curve]
    assert 2 <= len(set(levels)) <= 8
    assert np.sign(heights[0] - heights[-1]) == np.sign(values[-1] - values[0])


def test_names_invalid_in_xml_still_give_a_valid_file():
    svg = charts.draw_bars(["bell\x07", "bytes\udcff", "long " * 50], {"predicted": [1, 2, 3]})
    assert list_svg_texts(svg.encode())[:4:2] == ["bell\ufffd", "bytes\ufffd"]


def test_tsne_preserves_neighborhoods():
    digits = load_digits().data[:600]
    assert trustworthiness(digits, compute_tsne(digits), metric="cosine") > 0.98
    for degenerate in (np.ones((1, 3)), np.eye(2), np.eye(6), np.zeros((40, 2)), np.ones((9, 1))):
        points = compute_tsne(degenerate)
        assert points.shape == (len(degenerate), 2)
        assert np.isfinite(points).all()

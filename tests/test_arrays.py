"""Embeddings, in-memory data and several sources, including the manual's examples."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image

import biat_tsc
from biat_tsc import UserError, api, main
from biat_tsc.utils.errors import RunInterrupted
from tests import helpers
from tests.helpers import capture_user_error, format_flags, parse_csv, read_code_blocks
from tests.vectors import SHORT_RUN, make_embeddings

SMALL = {"model.backbone": "small", "data.resize": 8, "data.crop": 8, "method": "supervised"}
SMALL |= SHORT_RUN
SUPERVISED = SHORT_RUN | {"method": "supervised"}
(X, Y), (TARGET, TARGET_LABELS) = make_embeddings(0), make_embeddings(1)


def run_manual_section(heading, fields, monkeypatch):
    """Runs the code under `heading`, with the overrides `fields`. Returns its variables."""
    scope = {}
    with monkeypatch.context() as patch:
        patch.setattr(biat_tsc, "adapt", lambda *data, **k: api.adapt(*data, **k, config=fields))
        for language, text in read_code_blocks(heading):
            if language == "python":
                exec(text, scope)
            for _, *arguments in map(shlex.split, text.splitlines() if language == "sh" else []):
                assert main.run(arguments + format_flags(fields) * (arguments[0] == "adapt")) == 0
    return scope


def read_predictions(workdir="run"):
    return parse_csv(Path(workdir, "predictions.csv").read_text())


def make_image_table(directory):
    files = sorted(Path(directory).glob("*/*.png"))
    return pd.DataFrame({"path": map(str, files), "label": [file.parent.name for file in files]})


@pytest.fixture(autouse=True)
def working_directory(domains_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(domains_root / "day", "studio")
    shutil.copytree(domains_root / "night", "field")
    np.savez("studio.npz", embeddings=X, labels=Y)
    np.savez("field.npz", embeddings=TARGET, labels=TARGET_LABELS)


def test_embeddings_are_adapted_predicted_scored_reported_and_exported(capsys, monkeypatch):
    scope = run_manual_section("Embeddings and arrays", SHORT_RUN, monkeypatch)

    stdout = capsys.readouterr().out
    assert stdout.endswith(Path("run/predictions.csv").read_text())
    assert [row["path"] for row in read_predictions()] == [
        f"field.npz/{n}" for n in range(len(TARGET))
    ]
    results = biat_tsc.evaluate("run")
    assert results["accuracy"] > 95 and results["verdict"] != "good"
    model, probabilities = biat_tsc.load("run"), scope["probabilities"]
    np.testing.assert_array_equal(
        model.predict_proba(TARGET), probabilities
    )  # From memory as from files.
    np.testing.assert_allclose(model.predict_proba(list(TARGET[:2])), probabilities[:2], atol=1e-5)
    np.testing.assert_array_equal(model.embed(TARGET[0]), TARGET[:1])
    assert model.predict(TARGET[:1] * np.nan)[0].label is None

    assert main.run(["report", "--workdir=run"]) == main.run(["export", "--workdir=run"]) == 0
    page = Path("run/report.html").read_text()
    assert "<img" not in page and "t-SNE of the given embeddings" in page
    session = onnxruntime.InferenceSession("run/export/classifier.onnx")
    expected = helpers.compute_export_probabilities(model, TARGET)
    np.testing.assert_allclose(session.run(None, {"embeddings": TARGET})[0], expected, atol=1e-5)

    for invalid_input in (TARGET[:, 1:], "field", Image.new("RGB", (8, 8)), b"\xff\xd8"):
        with pytest.raises(UserError, match="takes embeddings of width 12"):
            model.predict(invalid_input)
    for command in (["label"], ["sort", "--output=sorted"]):
        assert "was given embeddings" in capture_user_error(capsys, *command, "--workdir=run")


def test_suggested_rows_are_annotated_by_name_or_by_embedding():
    def adapt(**inputs):
        return biat_tsc.adapt((X, Y), TARGET, workdir="run", config=SHORT_RUN, **inputs)

    adapt()
    [suggestion] = biat_tsc.suggest("run", 1)
    row = int(suggestion.path.removeprefix("target/"))
    adapt(labeled=pd.DataFrame({"path": [suggestion.path], "label": [suggestion.runner_up]}))
    assert read_predictions()[row]["label"] == suggestion.runner_up

    model = adapt(labeled=(TARGET[[row - 1]], ["unknown"]))
    assert model.results["answers"] == 2 and model.predict(TARGET[row - 1])[0].status == "unknown"
    assert biat_tsc.evaluate("run/earlier/1")["answers"] == 0
    with pytest.raises(UserError, match="'target/99', which is not in the target"):
        adapt(labeled={"path": ["target/99"], "label": [0]})


def test_embeddings_that_name_their_images_are_sorted():
    Path("photos").mkdir()
    for path in (paths := [f"photos/{n}.jpg" for n in range(len(TARGET))]):
        Path(path).write_text(path)
    np.savez("field.npz", features=TARGET, paths=paths)
    biat_tsc.adapt("studio.npz", "field.npz", workdir="run", config=SUPERVISED)

    biat_tsc.sort("run", "sorted")
    for row in read_predictions():
        assert Path("sorted", row["label"], Path(row["path"]).name).read_text() == row["path"]


def test_annotated_rows_are_not_scored_and_non_finite_ones_are_reported():
    non_finite = np.where(np.arange(len(TARGET))[:, None] == 7, np.inf, TARGET)
    labeled = TARGET[:3], TARGET_LABELS[:3]
    model = biat_tsc.adapt(
        (X, Y), (non_finite, TARGET_LABELS), labeled=labeled, workdir="run", config=SUPERVISED
    )
    assert model.results["images"]["test"] == len(TARGET) - 4
    assert list(model.results["unreadable"]) == ["target/7"]


def test_run_from_memory_resumes_after_its_directory_moves():
    def adapt(workdir, source=(X, Y)):
        return biat_tsc.adapt(source, (TARGET, TARGET_LABELS), workdir=workdir, config=SUPERVISED)

    with helpers.request_stop_after(1), pytest.raises(RunInterrupted):
        adapt("run")
    shutil.move(shutil.copytree("run", "copy"), "moved")
    resumed = adapt("run")
    shutil.rmtree("run/inputs")
    assert main.run(["--config=moved/config.json", "--workdir=moved"]) == 0
    helpers.assert_same_arrays(
        *(helpers.load_final_arrays(Path.cwd() / x) for x in ("moved", "run"))
    )

    shutil.move("moved", "again")
    assert biat_tsc.evaluate("again")["accuracy"] == resumed.results["accuracy"]
    before = helpers.read_directory("again")
    with pytest.raises(UserError, match="holds another run"):
        adapt("again", (X + 1, Y))
    assert helpers.read_directory("again") == before


def test_images_in_memory_give_the_same_run_as_their_files(monkeypatch):
    make_image_table("studio").to_csv("studio.csv", index=False)
    target_table, names = make_image_table("field"), ["red", "green", "blue"]
    features = datasets.Features(photo=datasets.Image(), kind=datasets.ClassLabel(names=names))
    columns = {"photo": target_table["path"], "kind": target_table["label"].map(names.index)}
    datasets.Dataset.from_dict(columns, features).save_to_disk("field_dataset")

    scope = run_manual_section("Images in memory", SMALL, monkeypatch)

    pixels = np.stack([Image.open(path) for path in target_table["path"]])
    files = biat_tsc.adapt("studio", "field", workdir="files", config=SMALL)
    biat_tsc.adapt("studio", (pixels, target_table["label"]), workdir="array", config=SMALL)
    expected = files.predict_proba("field")
    for workdir in ("run", "pillow", "array"):
        assert biat_tsc.evaluate(workdir)["split_hash"] == files.results["split_hash"]
        assert [row["label"] for row in read_predictions(workdir)] == list(target_table["label"])
    for inputs in (target_table, scope["field"], pixels):
        np.testing.assert_array_equal(scope["model"].predict_proba(inputs), expected)
    assert len(list(biat_tsc.sort("array", "sorted").glob("red/*.png"))) == 8
    assert main.run(["report", "--workdir=array"]) == 0
    assert "<img" in Path("array/report.html").read_text()


def test_images_in_memory_are_suggested_and_annotated(shared_project):
    images = [Image.open(file) for file in sorted((shared_project / "night").rglob("*.png"))]
    fields = SMALL | {"method": "committee", "model.large_teacher": False}
    biat_tsc.adapt(shared_project / "day", images, workdir="memory", config=fields)
    [suggestion] = biat_tsc.suggest("memory", 1)

    annotation = [Image.open(suggestion)], [suggestion.runner_up]
    model = biat_tsc.adapt(
        shared_project / "day", images, labeled=annotation, workdir="memory", config=fields
    )
    assert model.results["answers"] == 1
    assert model.predict(images[int(Path(suggestion).name[:6])])[0].label == suggestion.runner_up


def test_image_of_any_mode_keeps_its_pixels():
    photo = Image.open("field/red/red0.png").resize((16, 9))
    rotated = photo.copy()
    rotated.getexif()[0x112] = 6
    images = [rotated, *map(photo.convert, ("P", "LA", "CMYK", "YCbCr", "1"))]
    images += [photo.convert("L").convert(mode) for mode in ("I", "F")]
    model = biat_tsc.adapt("studio", images, workdir="run", config=SMALL)
    copies = [row["path"] for row in read_predictions()]
    np.testing.assert_array_equal(model.embed(copies), model.embed(images))


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (b"studio", "field", "`source` cannot be bytes"),
        ("studio", 7, "`target` cannot be int"),
        ("studio", [b"\xff\xd8"], "in `target`, not bytes"),
        ("studio", [], "`target` is empty"),
        ([X, Y], TARGET, "`source1` needs labels"),
        ((X, Y[1:]), TARGET, "a label for each of the 60 rows"),
        ((X, np.eye(3)[Y]), TARGET, r"not an array of shape \(60, 3\)"),
        ((X, Y), [[1.0], [1.0, 2.0]], "differ in length"),
        ((X, Y), TARGET[:, 1:], "width 12, and target/0 among embeddings of width 11"),
        ((X, Y), "field", "one kind of data"),
        ("studio", np.zeros((2, 8, 8, 3)), "must be uint8"),
        (pd.DataFrame({"a": ["x"], "b": ["y"]}), "field", "the columns 'a', 'b', and none"),
        (pd.DataFrame({"path": ["x.jpg"], "label": [0]}), "field", "Row 0 .* is not a file"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"a": [1]})), "field", "splits"),
        (["studio", "./studio"], "field", "given twice"),
        ([], "field", "needs a source before the target"),
    ],
)
def test_invalid_input_is_reported_and_leaves_no_directory(source, target, message):
    with pytest.raises(UserError, match=message):
        biat_tsc.adapt(source, target, workdir="run")
    assert not Path("run").exists()


def test_embeddings_file_is_validated(capsys):
    def capture_error(*flags, **arrays):
        np.savez("odd.npz", **arrays)
        return capture_user_error(capsys, "adapt", "odd.npz", "field.npz", "--workdir=run", *flags)

    assert "Python objects" in capture_error(embeddings=X, labels=Y.astype(object))
    assert "no `labels` among its arrays ('embeddings')" in capture_error(embeddings=X)
    assert "no `embeddings`" in capture_error(vectors=X, labels=Y)
    assert "a different path" in capture_error(x=X, y=Y, paths=["a.jpg"] * len(X))
    assert "to embeddings_12" in capture_error("--config.model.backbone=small", x=X, y=Y)
    assert "needs images" in capture_error("--config.model.large_teacher=true", x=X, y=Y)


def test_two_sources_that_each_lack_a_class_cover_all_classes(monkeypatch):
    shutil.copytree("studio", "web")
    for name in ("studio/red", "web/blue"):
        shutil.rmtree(name)
    Path("web/green").rename("web/Green")
    for n in range(4):
        Path(f"studio/green/green{n}.png").unlink()
        Path(f"web/Green/green{7 - n}.png").unlink()

    run_manual_section("Several sources", SMALL | {"report": True}, monkeypatch)

    results = biat_tsc.evaluate("run")
    assert results["accuracy"] == 100 and list(results["class_accuracy"]) == list(helpers.CLASSES)
    assert results["sources"] == [{"images": 12, "lacks": [name]} for name in ("red", "blue")]
    assert "studio + web → field" in Path("run/report.html").read_text()
    stored = json.loads(Path("run/config.json").read_text())
    assert stored["data"]["source"] == [str(Path(x).absolute()) for x in ("studio", "web")]
    with pytest.raises(UserError, match="would find each image twice"):
        biat_tsc.sort("run", "web/sorted")

    model = biat_tsc.adapt(
        [make_image_table("studio"), "web"], "field", workdir="python", config=SMALL
    )
    assert model.results["split_hash"] == results["split_hash"]
    assert main.run(["--config=python/config.json"]) == 0
    Path("web/Green/green0.png").rename("studio/green/green0.png")
    with pytest.raises(UserError, match="other images"):  # The same ones, in another source.
        biat_tsc.adapt(["studio", "web"], "field", workdir="run", config=SMALL)


def test_lists_with_different_class_numbers_are_matched_by_directory():
    for file, names in (("a.txt", ["blue", "green"]), ("b.txt", ["green", "red"])):
        lines = (
            f"{x} {n}\n" for n, name in enumerate(names) for x in Path("studio", name).iterdir()
        )
        Path(file).write_text("".join(lines))
    model = biat_tsc.adapt(["a.txt", "b.txt"], "field", workdir="run", config=SMALL)
    assert model.classes == list(helpers.CLASSES) and model.results["accuracy"] == 100


def test_importing_the_package_imports_nothing_heavy():
    heavy_modules = {"jax", "sklearn", "pandas", "datasets", "PIL"}
    code = f"import sys, biat_tsc; sys.exit(bool({heavy_modules} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=helpers.ROOT)

"""A path whose contents changed after the run is never given another image's label."""

import contextlib
import csv
import io
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

import biat_tsc
from biat_tsc import UserError
from biat_tsc.labeling.active_learner import ActiveLearner
from biat_tsc.labeling.server import Session, create_app
from biat_tsc.main import run
from biat_tsc.reporting import report
from biat_tsc.runs.directory import RunDirectory
from tests.helpers import read_csv_by_stem, read_directory, run_adapt
from tests.projects import (
    TARGET,
    adapt_embeddings,
    assert_eval_agrees,
    find_image,
    list_corrections,
    read_labels,
    read_results,
    swap_names,
    write_annotations,
)

pytestmark = pytest.mark.usefixtures("project")


def fill_in_suggestion(label):
    """Writes round.csv from `suggest`, and returns the path that it names."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert run(["suggest", "--workdir=run", "--count=1"]) == 0
    [row] = csv.DictReader(io.StringIO(output.getvalue()))
    Path("round.csv").write_text(f"{','.join(row)}\n{','.join((row | {'label': label}).values())}")
    return Path(row["path"])


@pytest.fixture(params=["current", "without manifest"])
def any_format(request):
    if request.param == "without manifest":
        Path("run/target_manifest.json").unlink(missing_ok=True)


@pytest.mark.usefixtures("any_format")
def test_sort_and_suggest_refuse_swapped_names():
    swap_names(find_image("blue0"), find_image("red0"))
    with pytest.raises(UserError, match=r"blue0.png', '.*red0.png' have changed"):
        biat_tsc.sort("run", "out")
    assert not Path("out").exists()
    with pytest.raises(UserError, match="have changed"):
        biat_tsc.suggest("run", 200)


@pytest.mark.usefixtures("any_format")
def test_touched_reencoded_and_moved_files_still_work(project, monkeypatch):
    os.utime(find_image("blue0"), (0, 0))
    Image.open(find_image("red0")).save(find_image("red0"), compress_level=0)
    monkeypatch.chdir(
        shutil.copytree(project, project.with_name("moved"), copy_function=shutil.copy)
    )
    shutil.rmtree(project)
    assert (
        len(read_directory(biat_tsc.sort("run", "out"))) == len(biat_tsc.suggest("run", 200)) == 96
    )


def test_sort_verifies_a_run_of_any_method():
    run_adapt("--config.method=supervised", workdir="other")
    swap_names(find_image("blue0"), find_image("red0"))
    with pytest.raises(UserError, match="have changed"):
        biat_tsc.sort("other", "out")
    run_adapt("--config.method=supervised", workdir="other")
    assert (biat_tsc.sort("other", "out") / "blue/red0.png").exists()


def test_page_neither_shows_nor_annotates_a_changed_file():
    learner = ActiveLearner(RunDirectory("run"))
    client = create_app(Session(learner), "secret", pytest.fail).test_client()
    row = learner.snapshot.names.index(str(find_image("blue0")))
    swap_names(find_image("blue0"), find_image("red0"))
    image_response = client.get(f"/image/{row}?token=secret")
    annotation_response = client.post("/answer?token=secret", json={"row": row, "label": "red"})
    assert (
        image_response.status_code == annotation_response.status_code == 400
        and "changed" in annotation_response.json["error"]
    )
    assert not Path("run/answers.csv").exists()


def test_list_from_suggest_follows_its_renamed_image():
    suggested = fill_in_suggestion("unknown")
    other = find_image("red0" if suggested.stem != "red0" else "red1")
    swap_names(suggested, other)
    run_adapt("--labeled=round.csv")
    assert {k: x["label"] for k, x in read_csv_by_stem("run/answers.csv").items()} == {
        other.stem: "unknown"
    }
    assert_eval_agrees()


def test_reused_list_does_not_annotate_another_image_at_its_path():
    run_adapt(flag := write_annotations({"blue0": "green"}))
    swap_names(find_image("blue0"), find_image("red0"))
    for _ in range(2):
        run_adapt(flag)
        assert (read_labels()["blue0"], read_labels()["red0"], read_results()["answers"]) == (
            "red",
            "green",
            1,
        )
    assert read_results()["images"]["shots"] == 0
    assert_eval_agrees()


def test_list_older_than_a_swap_is_refused(capsys):
    flag = write_annotations({"blue0": "green"})
    os.utime("answers.csv", (0, 0))
    swap_names(find_image("blue0"), find_image("red0"))
    before = read_directory("run")
    run_adapt(flag, status=2)
    assert "old contents or the new" in capsys.readouterr().err and read_directory("run") == before


def test_swap_does_not_turn_a_copy_of_the_predictions_into_corrections():
    for name in ("blue", "red"):  # Outside class directories, a swap changes no test label.
        find_image(f"{name}0").rename(f"night/{name}0.png")
    run_adapt()
    shutil.copy("run/predictions.csv", "unedited.csv")
    swap_names(find_image("blue0"), find_image("red0"))
    run_adapt()
    assert list_corrections("unedited.csv") == {}


def test_report_shows_no_image_that_changed_during_the_run(monkeypatch, caplog):
    after_run = report.write_report

    def swap_then_report(*args):
        swap_names("night/blue", "night/red")
        for old, new in (("blue", "red"), ("red", "blue")):
            for file in list(Path("night", old).iterdir()):
                file.rename(file.with_name(file.name.replace(new, old)))
        after_run(*args)

    monkeypatch.setattr(report, "write_report", swap_then_report)
    run_adapt("--config.report=true")
    assert "changed during the run" in caplog.text and not Path("run/report.json").exists()


def test_reordered_embeddings_keep_their_annotations():
    shutil.rmtree("run")
    adapt_embeddings(TARGET)
    Path("rows.csv").write_text("path,label\nfield.npz/0,2\nfield.npz/1,0\n")
    expected = adapt_embeddings(TARGET, "rows.csv").metadata.annotations
    for _ in range(2):
        assert adapt_embeddings(TARGET[::-1], "rows.csv").metadata.annotations == expected

    index = int(fill_in_suggestion("unknown").name)
    Path("new.csv").write_text("path,label\nfield.npz/7,1\n")
    with pytest.raises(UserError, match="old contents or the new"):
        adapt_embeddings(TARGET, "new.csv")
    with pytest.raises(UserError, match="have changed"):
        biat_tsc.suggest("run")
    annotations = adapt_embeddings(TARGET, "round.csv").metadata.annotations
    assert (
        len(annotations) == 3
        and read_csv_by_stem("run/answers.csv")[str(59 - index)]["label"] == "unknown"
    )


def test_images_named_by_embeddings_are_verified():
    shutil.rmtree("run")
    paths = sorted(map(str, Path("night").rglob("*.png")))[: len(TARGET)]
    adapt_embeddings(TARGET, paths=paths)
    biat_tsc.sort("run", "unchanged")
    swap_names(paths[0], paths[1])
    with pytest.raises(UserError, match="have changed"):
        biat_tsc.sort("run", "out")

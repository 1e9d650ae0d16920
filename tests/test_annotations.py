"""`suggest`, and `adapt` with annotations: a run is updated in place and loses nothing."""

import csv
import io
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageOps

import biat_tsc
from biat_tsc.annotations.prediction_diff import find_corrections
from biat_tsc.main import run
from biat_tsc.runs.directory import RunDirectory
from tests.helpers import read_csv_by_stem, read_directory, run_adapt
from tests.projects import (
    assert_eval_agrees,
    edit_predictions,
    find_image,
    read_labels,
    read_results,
    write_annotations,
)

pytestmark = pytest.mark.usefixtures("project")


def get_true_label(path):
    prefix = Path(path).stem.rstrip("0123456789")
    return "unknown" if prefix in ("yellow", "striped") else prefix


def write_true_annotations(suggestions):
    return write_annotations({Path(x.path).stem: get_true_label(x.path) for x in suggestions})


def test_annotated_suggestions_are_not_suggested_again(capsys):
    suggested = []
    for count in (3, 200):
        capsys.readouterr()
        assert run(["suggest", "--workdir=run", f"--count={count}"]) == 0
        rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
        assert {row["label"] for row in rows} == {""}
        suggested += [row["path"] for row in rows]
        with Path("filled.csv").open("w") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(row | {"label": get_true_label(row["path"])} for row in rows)
        run_adapt("--labeled=filled.csv")

    assert sorted(suggested) == sorted(map(str, Path("night").rglob("*.png")))
    assert biat_tsc.suggest("run") == [] and read_results()["estimated_accuracy"] == 100
    assert read_labels() == {Path(path).stem: get_true_label(path) for path in suggested}


def test_few_annotations_relabel_similar_images():
    assert read_labels()["red9"] == "red" and read_labels()["yellow9"] != "Yellow"
    annotations = {f"yellow{n}": "Yellow" for n in range(3)} | {
        f"red{n}": "unknown" for n in range(8)
    }

    run_adapt(write_annotations(annotations))

    changed_labels = {
        label for stem, label in read_labels().items() if stem.startswith(("yellow", "red"))
    }
    assert changed_labels == {"Yellow", "unknown"} and read_labels()["green0"] == "green"
    unseen = Image.open(find_image("yellow9")).rotate(90)
    assert biat_tsc.load("run").predict(unseen)[0].label == "Yellow"
    assert_eval_agrees()


def test_misspelled_class_is_reported_and_removed_once_corrected(caplog):
    run_adapt(write_annotations({"green0": "gren"}))
    assert "'gren' is a new class. If that is a typo, the nearest name is 'green'" in caplog.text
    run_adapt(write_annotations({"green0": "Green"}))
    assert biat_tsc.load("run").classes == ["blue", "green", "red"]


def test_images_outside_the_target_can_define_a_new_class():
    for prefix, label in (("yellow", "yellow"), ("striped", "unknown")):
        Path("few", label).mkdir(parents=True)
        for n in range(4):
            ImageOps.mirror(Image.open(find_image(f"{prefix}{n}"))).save(f"few/{label}/{n}.png")
    run_adapt("--labeled=few")
    assert (read_labels()["yellow9"], read_labels()["striped9"]) == ("yellow", "unknown")


def test_update_archives_the_old_version_and_keeps_every_annotation():
    before = read_labels()
    shutil.copy(find_image("blue0"), "night/copy.png")
    run_adapt(write_annotations({"blue0": "red"}))
    run_adapt(write_annotations({"green0": "unknown"}), "--config.report=true")
    Path("answers.csv").unlink()
    Path("night/blue").rename("night/moved")
    run_adapt()

    rows = read_csv_by_stem("run/predictions.csv")
    assert [rows["blue0"][k] for k in ("label", "confidence", "status")] == [
        "red",
        "1.0000",
        "accept",
    ]
    assert [read_labels()[x] for x in ("copy", "green0", "red0")] == ["red", "unknown", "red"]
    assert biat_tsc.load("run").predict(find_image("blue0"))[0].label == "red"
    assert read_labels("run/earlier/1") == before
    assert biat_tsc.load("run/earlier/1").predict(find_image("blue0"))[0].label == "blue"
    assert not {"blue0", "copy", "green0"} & {Path(x).stem for x in biat_tsc.suggest("run", 200)}


def test_repeated_annotations_update_nothing_and_a_deleted_line_withdraws_one():
    flag = write_annotations({"blue0": "red", "blue1": "blue"})
    for flags in ([flag], [flag], [], ["--labeled=run/answers.csv"]):
        run_adapt(*flags)
    assert [x.name for x in Path("run/earlier").iterdir()] == ["1"]

    annotations_path = Path("run/answers.csv")
    annotations_path.write_text(
        re.sub(r".*blue0.*\n", "", annotations_path.read_text()).replace(",", ";"), "utf-8-sig"
    )
    run_adapt()
    assert read_labels()["blue0"] == "blue" and read_results()["answers"] == 1
    shutil.rmtree("run/earlier/1")
    run_adapt(write_annotations({"red0": "red"}))
    assert sorted(x.name for x in Path("run/earlier").iterdir()) == ["2", "3"]


def test_list_written_over_the_stored_annotations_only_adds_to_them():
    run_adapt(write_annotations({"blue0": "red"}))
    Path("run/answers.csv").write_text(
        f"path,label\n{find_image('red0')},green\n{find_image('red1')},\n"
    )
    run_adapt()
    assert (read_labels()["blue0"], read_labels()["red0"], read_results()["answers"]) == (
        "red",
        "green",
        2,
    )
    assert list(read_csv_by_stem("run/earlier/answers.csv")) == ["red0", "red1"]


def test_annotation_does_not_transfer_to_another_image_at_its_path(caplog):
    run_adapt(write_annotations({"blue0": "red"}))
    Image.open(find_image("green0")).rotate(90).save(find_image("blue0"))
    run_adapt()
    assert read_labels()["blue0"] == "green" and "changed or are missing" in caplog.text
    assert "blue0" in read_csv_by_stem("run/answers.csv")


def test_edited_predictions_are_never_overwritten_silently(caplog):
    edited = edit_predictions("blue0", "red")
    run_adapt()
    assert Path("run/predictions.csv").read_text() == edited and "not overwriting it" in caplog.text
    run_adapt("--config.num_steps=160")
    assert Path("run/earlier/predictions.csv").read_text() == edited
    edited = edit_predictions("blue1", "red")
    run_adapt("--precision=0.9")
    assert Path("run/earlier/1/predictions.csv").read_text() == edited
    assert "earlier/predictions.csv." in caplog.text and "earlier/1/predictions.csv." in caplog.text


SAVE_FORMATS = {
    "unchanged": lambda text: text,
    "three columns": lambda text: re.sub(r"(,[^,\n]*){3}\n", "\n", text),
    "a title, and capitals": lambda text: "Checked\n" + text.replace("path,label", "Path,Label"),
    "decimal commas": lambda text: text.replace(",", ";").replace(";0.", ";0,"),
    "absolute paths": lambda text: text.replace("night/", f"{Path.cwd()}/night/"),
    "some rows": lambda text: re.sub(r".*(red|green)\d+\.png.*\n", "", text),
}


@pytest.mark.parametrize("save_format", SAVE_FORMATS)
@pytest.mark.parametrize("file", ["run/predictions.csv", "checked.csv"])
def test_only_corrections_in_edited_predictions_become_annotations(file, save_format):
    Path(file).write_text(SAVE_FORMATS[save_format](edit_predictions("blue0", "red")))
    actual = find_corrections(Path(file), RunDirectory("run"))
    assert [(Path(annotation.path).stem, annotation.label) for annotation in actual] == [
        ("blue0", "red")
    ]


def test_copy_of_the_predictions_is_compared_with_its_own_version():
    Path("first.csv").write_text(edit_predictions("blue0", "red"))
    for file in ("run/predictions.csv", "run/predictions.csv", "first.csv"):
        run_adapt(f"--labeled={file}")
        assert (
            list(read_csv_by_stem("run/answers.csv")) == ["blue0"]
            and read_labels()["blue0"] == "red"
        )
    run_adapt("--labeled=first.csv", workdir="elsewhere", status=2)
    run_adapt(
        "--labeled=run/predictions.csv", "--config.method=ntsc", workdir="elsewhere", status=2
    )

    text = re.sub(
        r"(blue1\.png.*?)(accept|review)", r"\1unknown", edit_predictions("blue0", "blue")
    )
    Path("second.csv").write_text(text)
    run_adapt("--labeled=second.csv")
    assert (read_labels()["blue0"], read_labels()["blue1"], read_results()["answers"]) == (
        "blue",
        "unknown",
        2,
    )


def test_old_list_does_not_undo_a_later_annotation():
    run_adapt(flag := write_annotations({"blue0": "red"}))
    annotations_path = Path("run/answers.csv")
    annotations_path.write_text(annotations_path.read_text().replace(",red,", ",blue,"))
    for _ in range(2):
        run_adapt(flag)
        assert read_labels()["blue0"] == "blue"
    run_adapt(write_annotations({"blue0": "green"}))
    assert read_labels()["blue0"] == "green"


def test_annotations_follow_renamed_images():
    run_adapt(write_annotations({"blue0": "red"}))
    first, second = find_image("blue0"), find_image("blue1")
    temporary = first.rename("spare")
    second.rename(first)
    temporary.rename(second)
    run_adapt(write_annotations({"blue0": "green"}))
    run_adapt()
    assert (read_labels()["blue0"], read_labels()["blue1"]) == ("green", "red")


def test_ood_annotation_differs_from_a_class_named_unknown():
    for domain in ("day", "night"):
        Path(domain, "green").rename(Path(domain, "unknown"))
    run_adapt(write_annotations({"red0": "unknown", "striped0": "none of these"}), workdir="other")
    rows = read_csv_by_stem("other/predictions.csv")
    assert (rows["red0"]["label"], rows["red0"]["status"]) == ("unknown", "accept")
    assert rows["striped0"]["status"] == "unknown"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("{0},red\n{0},blue", "has two annotations"),
        ("{0},rouge\n{1},bleu\nnight/red/red2.png,vert", "'rouge' is not among"),
        ("{0},red\n{1},2", "'2' is not among"),
        ("{0},red\n{1},red blue", "several labels"),
        ("path,label\n{0},\n{1},", "No image in"),
        ("path,likeliest,runner_up\n{0},red,blue\n{1},red,blue", "seems to be the label"),
    ],
)
def test_ambiguous_annotations_are_refused_and_change_nothing(lines, message, capsys):
    before = read_directory("run")
    Path("answers.csv").write_text(lines.format(find_image("red0"), find_image("red1")))
    run_adapt("--labeled=answers.csv", status=2)
    assert message in capsys.readouterr().err and read_directory("run") == before


def test_update_with_another_source_is_refused(capsys):
    Image.open("day/red/red0.png").rotate(90).save("day/red/red0.png")
    before = read_directory("run")
    run_adapt(write_annotations({"blue0": "blue"}), status=2)
    assert "holds another run" in capsys.readouterr().err and read_directory("run") == before


def test_update_interrupted_while_archiving_is_resumed(monkeypatch):
    before, flag = read_labels(), "--labeled=run/predictions.csv"
    edit_predictions("blue0", "red")
    path_class = type(RunDirectory("run").path)
    rename = path_class.rename

    def rename_until_model(path, destination):
        if path.name == "model.safetensors":
            raise KeyboardInterrupt
        return rename(path, destination)

    with monkeypatch.context() as patch:
        patch.setattr(path_class, "rename", rename_until_model)
        run_adapt(flag, status=130)
    run_adapt(flag)
    assert read_labels()["blue0"] == "red" and read_labels("run/earlier/1") == before | {
        "blue0": "red"
    }
    assert biat_tsc.load("run/earlier/1").results["answers"] == 0


def test_only_annotations_of_a_random_sample_form_an_audit(caplog):
    run_adapt(write_true_annotations(biat_tsc.suggest("run", 25)))
    assert read_results()["audit"] is None

    audited = biat_tsc.suggest("run", 40, audit=True)
    assert audited == biat_tsc.suggest("run", 40, audit=True)
    queried = biat_tsc.suggest("run", 5)
    assert not set(audited) & set(queried)
    run_adapt(write_true_annotations(audited + queried), "--precision=0.6")

    audit = read_results()["audit"]
    assert (audit["images"], read_results()["answers"]) == (40, 70)
    assert audit["interval"][0] < read_results()["estimated_accuracy"] <= audit["interval"][1]
    assert_eval_agrees()
    assert run(["--config=run/config.json", "--workdir=again"]) == 0
    assert (read_results("again")["audit"], read_labels("again")) == (audit, read_labels())
    accepted_count = read_results()["statuses"]["accept"]
    run_adapt("--precision=0.999")
    annotated_count = sum(
        row["label"] != "unknown" for row in read_csv_by_stem("run/answers.csv").values()
    )
    # The audit found no error, so the model's threshold for that precision stands.
    assert accepted_count > read_results()["statuses"]["accept"] >= annotated_count

    find_image(Path(biat_tsc.suggest("run", 1)[0]).stem).unlink()
    shutil.copy("day/red/red0.png", "night/new.png")
    run_adapt()
    assert read_results()["audit"] is None and "Discarding the audit sample" in caplog.text


@pytest.mark.parametrize("count", [12, 30])
def test_audit_annotations_are_not_trained_on(count):
    before = read_labels()
    audited = {Path(x).stem: "blue" for x in biat_tsc.suggest("run", count, audit=True)}
    run_adapt(write_annotations(audited))
    assert read_labels() == before | audited
    assert (
        (read_results()["estimated_accuracy"] < 55)
        == bool(read_results()["audit"])
        == (count >= 20)
    )


def test_other_methods_use_annotations_as_shots_and_refuse_suggest(capsys):
    flag = write_annotations({"blue0": "red", "yellow0": "yellow", "striped0": "unknown"})
    run_adapt(flag, "--config.method=ntsc", workdir="other")
    rows = read_csv_by_stem("other/predictions.csv")
    assert [rows[x]["label"] for x in ("blue0", "yellow0", "green0")] == ["red", "yellow", "green"]
    assert read_results("other")["images"]["shots"] == 2
    assert run(["suggest", "--workdir=other"]) == 2 and "committee" in capsys.readouterr().err

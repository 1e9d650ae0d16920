"""No edit, truncation or concurrent command loses or changes an annotation silently."""

import re
import shutil
from pathlib import Path

import pytest

import biat_tsc
from biat_tsc.annotations.store import AnnotationStore
from biat_tsc.data.classes import Classes
from biat_tsc.data.readers.lists import index_list_file
from biat_tsc.labeling import server
from biat_tsc.labeling.active_learner import ActiveLearner
from biat_tsc.main import run
from biat_tsc.pipelines import adapt as adapt_pipeline
from biat_tsc.pipelines import run as run_pipeline
from biat_tsc.runs.directory import RunDirectory
from tests.helpers import read_csv_by_stem, run_adapt
from tests.projects import (
    edit_predictions,
    find_image,
    list_corrections,
    read_labels,
    read_results,
    write_annotations,
)

pytestmark = pytest.mark.usefixtures("project")

ANNOTATIONS_PATH = Path("run/answers.csv")
HEADER = "path,label,fingerprint,listed\n"
ANNOTATIONS = {"blue0": "red", "blue1": "red", "green0": "blue", "red0": "green"}


def store_annotations(annotations, workdir="run"):
    """Stores `annotations`, by image stem, as the labeling page does."""
    learner = ActiveLearner(RunDirectory(workdir))
    indices = {Path(name).stem: index for index, name in enumerate(learner.snapshot.names)}
    learner.store.add_annotations(
        [
            learner.target.create_annotation(indices[stem], label)
            for stem, label in annotations.items()
        ]
    )


def load_annotations(workdir="run"):
    return {
        Path(x.path).stem: x.label
        for x in AnnotationStore(RunDirectory(workdir)).load_annotations()
    }


def read_label_column(file):
    return {stem: row["label"] for stem, row in read_csv_by_stem(file).items()}


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nfingerprints/0.png,red\n",
        "path,label,note\nnight/0.png,red,a Fingerprint\n",
        "path,label,fingerprint\nnight/0.png,red,whorl\n",
        "path,label,likeliest,runner_up,fingerprint\nnight/0.png,red,red,blue,\n",
    ],
)
def test_list_that_mentions_fingerprints_does_not_replace_the_annotations(text):
    store_annotations(ANNOTATIONS)
    ANNOTATIONS_PATH.write_text(text)
    store_annotations({"red1": "red"})
    assert load_annotations() == ANNOTATIONS | {"0": "red", "red1": "red"}
    assert Path("run/earlier/answers.csv").read_text() == text


def test_deleted_lines_are_counted_and_archived(caplog):
    run_adapt(write_annotations(ANNOTATIONS))
    ANNOTATIONS_PATH.write_text("".join(ANNOTATIONS_PATH.read_text().splitlines(keepends=True)[:2]))
    run_adapt()
    assert "withdraws 3 and changes 0 of 4 annotations" in caplog.text
    assert read_label_column("run/earlier/2/answers.csv") == ANNOTATIONS
    run_adapt("--labeled=run/earlier/2/answers.csv")
    assert load_annotations() == ANNOTATIONS and read_results()["answers"] == 4


@pytest.mark.parametrize("remove_lines", [Path.unlink, lambda x: x.write_text(HEADER)])
def test_withdrawn_annotations_are_backed_up_if_no_version_holds_them(remove_lines, caplog):
    store_annotations(ANNOTATIONS)
    remove_lines(ANNOTATIONS_PATH)
    store_annotations({"red1": "red"})
    assert load_annotations() == {"red1": "red"} and "withdraws 4" in caplog.text
    assert read_label_column("run/earlier/answers.csv") == ANNOTATIONS


def test_file_truncated_within_a_line_loses_no_annotation():
    store_annotations(ANNOTATIONS)
    text = ANNOTATIONS_PATH.read_text()
    for length in (n for n in range(len(text)) if "\n" not in text[max(n - 1, 0) : n + 1]):
        ANNOTATIONS_PATH.write_text(text[:length])
        assert load_annotations() == ANNOTATIONS, length


def test_edit_survives_a_list_written_over_the_file():
    store_annotations({"blue0": "red"})
    ANNOTATIONS_PATH.write_text(ANNOTATIONS_PATH.read_text().replace(",red,", ",green,"))
    run_adapt()
    ANNOTATIONS_PATH.write_text(f"path,label\n{find_image('red0')},red\n")
    assert load_annotations() == {"blue0": "green", "red0": "red"}

    ANNOTATIONS_PATH.unlink()  # As in an earlier release's archive, or a saved classifier.
    Path("run/.answers.csv").unlink()
    assert load_annotations() == {"blue0": "green"}


def test_copied_line_gets_the_fingerprint_of_its_own_image():
    store_annotations({"blue0": "red"})
    text = ANNOTATIONS_PATH.read_text()
    ANNOTATIONS_PATH.write_text(text + text.splitlines()[1].replace("blue0", "blue1") + "\n")
    store_annotations({"blue1": "green"})
    assert sorted(ActiveLearner(RunDirectory("run")).load_labels().values()) == ["green", "red"]
    assert load_annotations() == {"blue0": "red", "blue1": "green"}


def test_classes_that_differ_only_in_punctuation_stay_distinct(capsys):
    for old, new in (("blue", "A"), ("green", "A-")):
        Path("day", old).rename(Path("day", new))
    shutil.rmtree("run")
    run_adapt()
    edit_predictions("blue0", "A-")
    assert list_corrections("run/predictions.csv") == {"blue0": "A-"}
    assert (biat_tsc.sort("run", "out") / "A-/blue0.png").exists()

    Path("both.csv").write_text(f"{find_image('red0')},A\n{find_image('red0')},A-\n")
    run_adapt("--labeled=both.csv", status=2)
    assert "two annotations" in capsys.readouterr().err


def test_lists_distinguish_classes_that_differ_only_in_punctuation():
    for label in ("A", "A-"):
        Path("grades", label).mkdir(parents=True)
        shutil.copy(find_image("red0"), f"grades/{label}/0.png")
    Path("grades/list.csv").write_text("0.png,A\n0.png,A-\n")
    image_index = index_list_file(Path("grades/list.csv"))
    assert [
        Path(image_index.storage.names[index]).parent.name for index in image_index.indices
    ] == [
        "A",
        "A-",
    ]

    numeric_classes = Classes(["0", "1"], {"A": "0", "A-": "1"})
    assert numeric_classes.encode_labels(image_index).tolist() == [0, 1]
    Path("grades/first.csv").write_text("0.png,A\n")
    assert Classes.from_sources([index_list_file(Path("grades/first.csv")), image_index]).names == (
        "A",
        "A-",
    )


def test_old_corrections_do_not_undo_a_later_annotation():
    Path("checked.csv").write_text(edit_predictions("blue0", "red"))
    run_adapt("--labeled=checked.csv")
    store_annotations({"blue0": "green"})
    assert list_corrections("checked.csv") == {}


def test_statuses_of_another_precision_are_not_corrections():
    for file in (Path("run/predictions.csv"), Path("run/.predictions.csv")):
        file.write_text(file.read_text().replace("review", "accept"))  # As in a verified run.
    shutil.copytree(shutil.copytree("run", "copy"), "run/earlier/1")
    for file in (Path("run/predictions.csv"), Path("run/.predictions.csv")):
        file.write_text(file.read_text().replace("accept", "review"))  # As a higher precision does.
    assert "accept" in Path("copy/predictions.csv").read_text()
    shutil.copy("copy/predictions.csv", "unedited.csv")
    assert list_corrections("unedited.csv") == {}


def test_corrections_are_recovered_after_a_longer_run_replaces_the_predictions():
    for file in (Path("run/predictions.csv"), Path("run/.predictions.csv")):
        # Ten more steps hardly change a confidence; a much longer run changes them all.
        file.write_text(re.sub(r"(png,\w+),[\d.]+", r"\1,0.1234", file.read_text()))
    edit_predictions("blue0", "red")
    run_adapt("--config.num_steps=160")
    assert list_corrections("run/earlier/predictions.csv") == {"blue0": "red"}


def test_unusual_edits_of_the_predictions_are_applied_or_refused():
    file = Path("run/predictions.csv")
    text = file.read_text()
    file.write_text(re.sub(r"(blue0\.png),\w+,(.*?),\w+", r"\1,,\2,unknown", text))
    assert list_corrections(file) == {"blue0": "none of these"}
    for edited, message in (
        (text[: text.index("blue0.png,") + 12], "truncated"),
        (text + f"{find_image('blue0')},red\n{find_image('blue0')},green\n", "two corrections"),
    ):
        file.write_text(edited)
        with pytest.raises(biat_tsc.UserError, match=message):
            list_corrections(file)


def test_repeated_run_prefers_a_new_list_to_the_stored_annotations():
    run_adapt(write_annotations({"blue0": "red", "blue1": "red"}))
    write_annotations({"blue0": "green"}, "new.csv")
    assert run(["--config=run/config.json", "--config.data.labeled=new.csv", "--workdir=two"]) == 0
    assert load_annotations("two") == {"blue0": "green", "blue1": "red"}


@pytest.mark.parametrize("workdir", ["run", "new"])
def test_command_that_finishes_just_before_the_lock_is_acquired_is_not_lost(workdir, monkeypatch):
    acquire_lock = run_pipeline.lock_directory

    def run_other_command_first(directory):
        monkeypatch.setattr(run_pipeline, "lock_directory", acquire_lock)
        run_adapt(write_annotations({"blue0": "red"}, "other.csv"), workdir=workdir)
        return acquire_lock(directory)

    monkeypatch.setattr(run_pipeline, "lock_directory", run_other_command_first)
    run_adapt(write_annotations({"red0": "green"}), workdir=workdir)
    assert (read_labels(workdir)["blue0"], read_labels(workdir)["red0"]) == ("red", "green")


def test_adapt_does_not_overwrite_concurrent_annotations_of_the_page(monkeypatch):
    store_annotations({"blue0": "red"})
    Path("night/blue").rename("night/moved")  # So that `adapt` has the line's path to rewrite.
    extract_features = adapt_pipeline.extract_features

    def load_while_annotating(*args, **kwargs):
        store_annotations({"blue0": "green"})
        return extract_features(*args, **kwargs)

    monkeypatch.setattr(adapt_pipeline, "extract_features", load_while_annotating)
    run_adapt()
    assert load_annotations() == {"blue0": "green"}


def test_page_does_not_undo_a_concurrent_update(monkeypatch):
    stale_learner = ActiveLearner(RunDirectory("run"))

    class Server:
        def serve_forever(self):
            shutil.copy("day/red/red0.png", find_image("red9"))
            run_adapt("--config.checkpoint_every=149")
            store_annotations({"blue0": "red"})

    monkeypatch.setattr(server, "make_server", lambda *args, **kwargs: Server())
    assert server.serve_page(RunDirectory("run"), 0).checkpoint_every == 149

    biat_tsc.suggest("run", 30, audit=True)
    audit_text = Path("run/audit.json").read_text()
    with pytest.raises(biat_tsc.UserError, match="has changed"):
        stale_learner.select_audit_queries(stale_learner.load_annotations(), 2)
    assert Path("run/audit.json").read_text() == audit_text

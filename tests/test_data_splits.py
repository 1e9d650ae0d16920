"""From directories and lists to a run's source, shots, target, validation and test sets."""

import re
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest

from biat_tsc.config.defaults import default_config
from biat_tsc.data.dataset import UNLABELED
from biat_tsc.data.splits import load_splits
from biat_tsc.runs.predictions import Prediction, write_csv
from biat_tsc.utils.errors import UserError
from tests.standins import write_classes, write_image

REPOSITORY = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(Path("source"), ("cat", "dog", "sea lion"))
    write_classes(Path("target"), ("cat", "dog", "sea lion"), per_class=6)


def load_test_splits(seed=0, **fields):
    data = default_config().data
    data.update({"source": "source", "target": "target", **fields})
    return load_splits(data, seed)


def get_labels(splits, name):
    dataset = getattr(splits, name)
    return dict(
        zip(dataset.names, (splits.classes[label] for label in dataset.labels), strict=True)
    )


def test_target_labels_appear_only_in_test():
    splits = load_test_splits()
    assert splits.classes == ("cat", "dog", "sea lion")
    assert (splits.target.labels == UNLABELED).all()
    assert splits.test.table is splits.target.table
    assert get_labels(splits, "test") == {
        name: Path(name).parent.name for name in splits.target.names
    }
    assert (len(splits.source), len(splits.shots), len(splits.validation)) == (9, 0, 0)


def test_directory_has_the_same_cache_keys_in_any_role_and_as_a_list():
    forward, backward = load_test_splits(), load_test_splits(source="target", target="source")
    assert forward.target.table.compute_cache_keys() == backward.source.table.compute_cache_keys()
    Path("list.txt").write_text("\n".join(reversed(forward.target.names)))
    listed = load_test_splits(target="list.txt").target
    assert listed.table.compute_cache_keys() == forward.target.table.compute_cache_keys()
    assert listed.names == forward.target.names[::-1]


def test_wrapper_directories_and_system_files_are_not_classes():
    write_classes(Path("amazon/images"))
    for name in ("images/cat/kittens/0.jpg", "images/.cache/0.jpg", "__MACOSX/0.jpg", "cover.jpg"):
        write_image(Path("amazon", name))
    Path("amazon/images/empty").mkdir()
    splits = load_test_splits(source="amazon", target="amazon")
    assert splits.classes == ("cat", "dog")
    assert get_labels(splits, "source")["amazon/images/cat/kittens/0.jpg"] == "cat"
    assert splits.notes == ("amazon/cover.jpg: skipped because it has no label (1 in all).",)


@pytest.mark.parametrize("names", [("1.jpg", "2.jpg"), ("may/1.jpg", "june/3/2.jpg", "cat/3.jpg")])
def test_a_flat_or_arbitrarily_nested_target_is_not_scored(names):
    for name in names:
        write_image(Path("wild", name))
    splits = load_test_splits(target="wild")
    assert (len(splits.target), len(splits.test)) == (len(names), 0)


def test_unknown_target_directories_are_reported_and_their_images_kept():
    write_image(Path("target/unsorted/0.jpg"))
    write_image(Path("target/monday/dog/0.jpg"))
    splits = load_test_splits()
    assert (len(splits.target), len(splits.test)) == (20, 19)
    assert "'unsorted' is not among" in splits.notes[0]


def test_names_match_across_case_spacing_punctuation_and_unicode_form():
    names = ("C", "C++", "café", "sea lion", "कल", "काल")
    write_classes(Path("a"), names, 1)
    write_classes(
        Path("b"), ("c", "c++", unicodedata.normalize("NFD", "CAFÉ"), "Sea-Lion", "काल."), 1
    )
    actual = get_labels(load_test_splits(source="a", target="b"), "test")
    assert sorted(actual.values()) == ["C", "C++", "café", "sea lion", "काल"]


def test_an_ambiguous_or_unknown_class_is_refused():
    write_classes(Path("a"), ("ab c", "a bc"), 1)
    write_classes(Path("b"), ("abc",), 1)
    write_classes(Path("b"), ("a bc",), 1)
    with pytest.raises(UserError, match="'abc' could be any of 'a bc', 'ab c'"):
        load_test_splits(source="a", test="b")
    Path("labels.csv").write_text("target/cat/0.jpg,cat\ntarget/dog/0.jpg,wolf\n")
    with pytest.raises(UserError, match=r"labels\.csv, line 2: the class 'wolf' is not among"):
        load_test_splits(test="labels.csv")


def test_numeric_label_overrides_the_directory():
    write_classes(Path("a"), "012")
    write_classes(Path("cam"), "012")
    Path("fixes.csv").write_text("cam/0/0.jpg,2\ncam/1/0.jpg,1\n")
    splits = load_test_splits(source="a", target="cam", labeled="fixes.csv")
    assert get_labels(splits, "shots") == {"cam/0/0.jpg": "2", "cam/1/0.jpg": "1"}
    assert "labels the directory '0' 2, and the source labels it 0" in splits.notes[0]

    Path("days.csv").write_text(
        f"{write_image(Path('day1/x.jpg'))},0\n{write_image(Path('day2/y.jpg'))},1"
    )
    assert load_test_splits(source="days.csv").classes == ("0", "1")


def test_numbers_and_directories_are_matched_as_a_fallback():
    Path("source.txt").write_text("source/cat/0.jpg 1\nsource/dog/0.jpg 0\n")
    Path("target.txt").write_text("target/cat/0.jpg 5\ntarget/dog/0.jpg 6\n")
    assert list(get_labels(load_test_splits(target="target.txt"), "test").values()) == [
        "cat",
        "dog",
    ]
    actual = get_labels(load_test_splits(source="source.txt"), "test")
    assert (actual["target/cat/3.jpg"], actual["target/dog/3.jpg"], len(actual)) == ("1", "0", 12)

    write_classes(Path("a"), "123", 1)
    Path("from0.txt").write_text("a/1/0.jpg 0\na/2/0.jpg 1\na/3/0.jpg 2\n")
    assert list(get_labels(load_test_splits(source="from0.txt", target="a"), "test").values()) == [
        "0",
        "1",
        "2",
    ]


def test_labeled_target_files_share_its_storage_and_are_not_scored():
    Path("few.csv").write_text(f"{Path('target/dog/1.jpg').resolve()},dog\ntarget/dog/2.jpg,Dog\n")
    splits = load_test_splits(labeled="few.csv", shots=3)
    assert splits.shots.table is splits.target.table
    assert get_labels(splits, "shots") == {"target/dog/1.jpg": "dog", "target/dog/2.jpg": "dog"}
    assert len(splits.target) == 18
    assert set(splits.target.names) - set(splits.test.names) == set(splits.shots.names)


@pytest.mark.parametrize("test", ["", "target"])
def test_labeled_copies_are_not_scored(test):
    Path("few/dog").mkdir(parents=True)
    shutil.copy("target/dog/4.jpg", "few/dog/renamed.jpg")
    splits = load_test_splits(labeled="few", test=test)
    assert get_labels(splits, "shots") == {"few/dog/renamed.jpg": "dog"}
    assert set(splits.target.names) - set(splits.test.names) == {"target/dog/4.jpg"}


def test_validation_is_held_out_of_the_labels_and_leaves_each_class_a_shot():
    write_classes(write_classes(Path("few"), ["cat"], 4), ["dog"], 1)
    splits = load_test_splits(labeled="few", validation=2)
    assert sorted(get_labels(splits, "shots").values()) == ["cat", "cat", "dog"]
    assert list(get_labels(splits, "validation").values()) == ["cat", "cat"]
    assert len(load_test_splits(validation=2).validation) == 0


def test_shots_are_seeded():
    splits = load_test_splits(shots=2, validation=1)
    assert sorted(splits.shots.labels) == [0, 0, 1, 1, 2, 2]
    assert sorted(splits.validation.labels) == [0, 1, 2]
    assert splits.target.names == splits.test.names
    assert sorted(
        [*splits.shots.indices, *splits.validation.indices, *splits.test.indices]
    ) == list(range(18))
    assert load_test_splits(shots=2, validation=1).shots.names == splits.shots.names
    assert load_test_splits(seed=1, shots=2, validation=1).shots.names != splits.shots.names
    assert set(load_test_splits(shots=1).shots.names) < set(splits.shots.names)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"root": ".", "target": "tagret"}, "Did you mean 'target'.*source, target"),
        ({"target": "nowhere"}, "no directory or list 'nowhere'"),
        ({"target": ""}, "data.target is empty"),
        ({"source": "source/cat"}, "at least two classes"),
        ({"test": "target/cat"}, "No image in 'target/cat' has a label"),
        ({"target": "target/cat", "shots": 1}, "Set data.labeled"),
        ({"shots": 4, "validation": 2}, "6 images of 'cat'"),
        ({"splits": "lists"}, "data.splits holds the lists of a data.dataset"),
        ({"dataset": "office"}, "Did you mean 'office31'"),
        ({"dataset": "office31", "source": "amazom"}, "Choose from: amazon, dslr, webcam"),
    ],
)
def test_invalid_data_fields_are_refused(fields, message):
    with pytest.raises(UserError, match=message):
        load_test_splits(**fields)


def test_train_and_test_directories_are_not_classes():
    write_classes(Path("whole/train"))
    write_classes(Path("whole/test"))
    with pytest.raises(UserError, match="'test', 'train', which are not classes"):
        load_test_splits(source="whole")


@pytest.mark.parametrize(
    ("subdirectories", "message"),
    [
        (("seg_train", "seg_test"), "'seg_test', 'seg_train', which are not classes"),
        (("amazon/images", "webcam"), "share the subdirectories 'cat', 'dog'"),
    ],
)
@pytest.mark.parametrize("target", ["target", "whole"])
def test_splits_and_domains_are_not_classes(subdirectories, message, target):
    for name in subdirectories:
        write_classes(Path("whole", name))
    with pytest.raises(UserError, match=message):
        load_test_splits(source="whole", target=target)


@pytest.mark.parametrize(
    ("subdirectories", "target"),
    [(("images",), "flat"), (("train", "test"), "flat"), (("may", "june"), "target")],
)
def test_classes_may_share_subdirectories_that_are_not_classes(subdirectories, target):
    write_image(Path("flat/0.jpg"))
    for name in ("cat", "dog"):
        write_classes(Path("whole", name), subdirectories)
    assert load_test_splits(source="whole", target=target).classes == ("cat", "dog")


def test_other_roles_inside_the_source_are_not_classes(caplog):
    write_image(Path("source/new/0.jpg"))
    write_classes(Path("source/few"), ["dog"])
    with caplog.at_level("INFO", "biat_tsc"):
        splits = load_test_splits(target="source/new", labeled="./source/few")
    assert (splits.classes, len(splits.source)) == (("cat", "dog", "sea lion"), 9)
    assert "3 classes: cat (3), dog (3), sea lion (3)." in caplog.text


def write_labels(*cells, separator=",", header=""):
    images = [write_image(Path(f"pile/{n}.jpg")) for n in range(len(cells))]
    lines = [f"{image}{separator}{cell}" for image, cell in zip(images, cells, strict=True)]
    Path("labels.txt").write_text("\n".join([header, *lines]))
    return "labels.txt"


@pytest.mark.parametrize("placeholder", ["NA", "nan", "#N/A", "NULL", "-1", "-1.0", "<NA>"])
@pytest.mark.parametrize("role", ["source", "labeled"])
def test_placeholder_is_not_a_label(placeholder, role):
    splits = load_test_splits(**{role: write_labels("cat", placeholder, "dog")})
    assert placeholder not in splits.classes
    assert len(splits.source if role == "source" else splits.shots) == 2
    assert "line 3: skipped because it has no label" in splits.notes[-1]


@pytest.mark.parametrize(
    "names", [("-1", "0", "1"), ("Na", "None"), ("grade 0", "grade 1"), ("dog", "hot dog")]
)
def test_unusual_names_can_be_classes(names):
    assert load_test_splits(source=write_labels(*names, separator=" ")).classes == names


def test_predictions_file_is_a_valid_list_for_any_class_names():
    names = ("-1", "=a", "NA")
    write_classes(Path("a"), names, 1)
    predictions = [
        Prediction(str(write_image(Path(f"-{n}.jpg"))), c, 1.0) for n, c in enumerate(names)
    ]
    with Path("predictions.csv").open("w") as file:
        write_csv([*predictions, Prediction(str(write_image(Path("corrupt.jpg"))))], file)
    splits = load_test_splits(source="a", labeled="predictions.csv")
    assert get_labels(splits, "shots") == {
        prediction.path: prediction.label for prediction in predictions
    }


@pytest.mark.parametrize(
    "cell", ["cat dog", "dog|cat", '"cat, dog"', '"{""choices"":[""cat"",""dog""]}"']
)
def test_several_labels_in_a_cell_are_refused(cell):
    with pytest.raises(UserError, match=r"line 4: .* looks like several labels"):
        load_test_splits(source=write_labels("cat", "dog", cell))


@pytest.mark.parametrize("folds", [("0", "1"), ("train", "test")])
def test_a_fold_is_not_part_of_the_label(folds):
    cells = [f"{name} {fold}" for name in ("cat", "dog") for fold in folds]
    with pytest.raises(UserError, match="one label and another column"):
        load_test_splits(source=write_labels(*cells, separator=" "))
    with_header = write_labels(*cells, separator=" ", header="path label fold")
    assert load_test_splits(source=with_header).classes == ("cat", "dog")
    assert (
        len(
            load_test_splits(source=write_labels(*(f'"{c}"' for c in cells), separator=" ")).classes
        )
        == 4
    )


def test_target_label_column_is_found_by_the_source_classes_or_a_note_is_added():
    header = "photo,site,species"
    splits = load_test_splits(target=write_labels("north,cat", "south,dog", header=header))
    assert list(get_labels(splits, "test").values()) == ["cat", "dog"]

    splits = load_test_splits(target=write_labels("north,wolf", "south,fox", header=header))
    assert (len(splits.target), len(splits.test)) == (2, 0)
    assert re.search("labels are not used.*any of 'site', 'species'", splits.notes[0])
    with pytest.raises(UserError, match="any of 'site', 'species'"):
        load_test_splits(source="labels.txt")
    assert "labels are not used" in load_test_splits(target=write_labels("wolf", "fox")).notes[0]


def test_flat_directory_takes_its_labels_from_its_metadata():
    write_labels("cat", "dog")
    Path("pile/metadata.jsonl").write_text(
        '{"file_name": "0.jpg", "label": 0}\n{"file_name": "1.jpg", "label": 1}\n'
    )
    assert get_labels(load_test_splits(source="pile"), "source") == {
        "pile/0.jpg": "0",
        "pile/1.jpg": "1",
    }


def test_a_single_image_is_a_target():
    splits = load_test_splits(target="target/cat/0.jpg")
    assert (splits.target.names, len(splits.test)) == (["target/cat/0.jpg"], 0)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("a.zip", "Extract it"), ("a.tar.gz", "Extract it"), ("a.h5", "arrays"), ("a.xlsx", "CSV")],
)
def test_file_that_is_not_a_list_is_refused_with_advice(name, advice):
    Path(name).write_bytes(b"PK\3\4\xff")
    with pytest.raises(UserError, match=f"{name} .*{advice}"):
        load_test_splits(target=name)


def test_directory_data_imports_neither_tfds_nor_jax():
    code = (
        "from tests.test_data_splits import load_test_splits; load_test_splits();"
        "assert not {'jax', 'tensorflow_datasets'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.append({str(REPOSITORY)!r}); {code}"],
        check=True,
    )

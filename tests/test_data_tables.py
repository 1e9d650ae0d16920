"""Label files as competitions, annotation tools and data frames write them."""

import csv
import io
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from biat_tsc.data.readers.lists import index_list_file
from biat_tsc.utils.errors import UserError

PETS = [("a1.jpg", "cat"), ("a2.jpg", "dog"), ("a3.jpg", "cat")]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "up/per/data").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "up/per/data")


def create_files(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.touch()


def write_and_list(text, name="labels.csv"):
    Path(name).write_text(text, "utf-8", newline="")
    return index_list_file(Path(name))


def parse_table(text, name="labels.csv"):
    image_index = write_and_list(text, name)
    assert not image_index.label_error
    names = [image_index.storage.names[index] for index in image_index.indices]
    return [(name, label) for name, (label,) in zip(names, image_index.labels, strict=True)]


@pytest.mark.parametrize(
    "text",
    [
        "id,label\na1,cat\na2,dog\na3,cat",
        "a1,cat\na2,dog\na3,cat",
        "a1 cat\na2 dog\na3 cat",
        "filename, cat, dog\na1.jpg, 1, 0\na2.jpg, 0, 1\na3.jpg, 1, 0",
        ",image_id,cat,dog,fox\n0,a1,1.0,0.0,0\n1,a2,0.0,1.0,0\n2,a3,1.0,0.0,0",
        "file;cat;dog\na1.jpg;TRUE;\na2.jpg;;TRUE\na3.jpg;TRUE;FALSE",
        "file,cat,dog,by\na1.jpg,1.0e+00,nan,me\na2.jpg,0.0e+00,1,me\na3.jpg,1,0,me",
        "nr,photo,animal\n1,a1.jpg,cat\n2,a2.jpg,dog\n3,a3.jpg,cat",
        "key,photo,animal,by\n71,a1.jpg,cat,me\n5,a2.jpg,dog,me\n19,a3.jpg,cat,me",
        "a1.jpg,cat,0.9,train\na2.jpg,dog,0.8,test\na3.jpg,cat,0.9,train",
        "0,a1.jpg,cat,640,480\n1,a2.jpg,dog,640,360\n2,a3.jpg,cat,320,360",
        "label path\ncat a1.jpg\ndog a2.jpg\ncat a3.jpg",
        'path,label,note\na1.jpg,cat,"two\nlines"\na2.jpg,dog,\na3.jpg,cat,',
        "path,label,confidence,status,runner_up,unknown\n"
        "a1.jpg,cat,0.9,accept,dog,0\na2.jpg,dog,0.5,review,cat,0\na3.jpg,cat,0.1,unknown,dog,1",
        "annotator,choice,id,image,lead_time\n1,cat,7,/data/upload/2/0a1b2c3d-a1.jpg,1.5\n"
        "1,dog,8,/data/local-files/?d=a2.jpg,2.5\n1,cat,9,/data/upload/2/a1b2c3d4-a3.jpg,3",
    ],
)
def test_every_layout_gives_the_same_entries(text):
    create_files("a1.jpg", "a2.jpg", "a3.jpg", "a1.txt")
    assert parse_table(text) == PETS


@pytest.mark.parametrize("directory", ["{}", "train", "train/{}", "images", "JPEGImages"])
@pytest.mark.parametrize("suffix", ["", ".jpg"])
def test_bare_names_are_found_under_their_label_or_beside_the_list(directory, suffix):
    expected = [(f"{directory.format(label)}/{name}", label) for name, label in PETS]
    create_files(*dict(expected), "test/b1.jpg")
    assert parse_table(f"id,breed\na1{suffix},cat\na2{suffix},dog\na3{suffix},cat") == expected


def test_labels_and_row_numbers_are_not_mistaken_for_image_names():
    create_files("0.png", "1.png", "2.png")
    assert parse_table(",label,name\n0,1,2\n1,0,0\n2,0,1") == [
        ("2.png", "1"),
        ("0.png", "0"),
        ("1.png", "0"),
    ]


def test_header_selects_the_separator_if_every_label_contains_another():
    create_files("a1.jpg", "a2.jpg")
    text = "Class\tFile name\ncat, tabby\ta1.jpg\ndog, pug\ta2.jpg"
    assert parse_table(text) == [("a1.jpg", "cat, tabby"), ("a2.jpg", "dog, pug")]


def test_directory_named_like_the_list_takes_precedence(caplog):
    create_files("0.jpg", "train/0.jpg", "test/0.jpg")
    assert parse_table("0.jpg,cat", "train.csv") == [("train/0.jpg", "cat")]
    assert "as 'train/0.jpg', not '0.jpg'" in caplog.text
    Path("0.jpg").unlink()
    assert parse_table("0.jpg,cat", "test_labels.csv") == [("test/0.jpg", "cat")]
    with pytest.raises(UserError, match=r"could be 'test/0.jpg' or 'train/0.jpg'"):
        parse_table("0.jpg,cat")


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("id,label\ngone,dog\na2,cat", "labels.csv", "line 2: there is no file 'gone'"),
        ("gone,cat\na2,cat", "labels.csv", "line 1: there is no file 'gone'"),
        ("id,label\na1,dog", "labels.csv", "line 2: 'a1' could be any of 'a1.jpg', 'a1.png'"),
        ('{"file_name": "~\\u0000.jpg"}', "metadata.jsonl", "line 1: there is no file"),
        ("id,label\nb1,dog", "labels.csv", "names no images.*data.root"),
        ('{"file_name": "a1.jpg"}\n[1]', "metadata.jsonl", "line 2: not a JSON object"),
    ],
)
def test_errors_name_the_line(text, name, message):
    create_files("a1.jpg", "a1.png", "a2.jpg")
    with pytest.raises(UserError, match=message):
        parse_table(text, name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,cat,dog\na1.jpg,1,0\na2.jpg,1,1", "line 3: 'cat', 'dog' are marked together"),
        ("path,score\na1.jpg,1\na2.jpg,2", "none of 'score' seems to be the label"),
        ("a1.jpg cat 0\na2.jpg dog 0", "one label and another column"),
        ("a1.jpg,2,north\na2.jpg,5,south", "any of '2', 'north'"),
        ("a1.jpg,cat\na2.jpg,cat,dog", "any of 'cat', 'dog'"),
    ],
)
def test_ambiguous_labels_are_not_guessed(text, message):
    create_files("a1.jpg", "a2.jpg")
    image_index = write_and_list(text)
    assert message in image_index.label_error and image_index.labels == [("",), ("",)]


def format_delimited(rows, separator, quoting, ending):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, quoting=quoting, lineterminator=ending).writerows(rows)
    return file.getvalue()


def make_one_hot_rows(pairs):
    names = sorted({label for _, label in pairs})
    return [["filename", *names], *([p, *(int(n == label) for n in names)] for p, label in pairs)]


TABLES = {
    "plain": lambda pairs: pairs,
    "headed": lambda pairs: [("path", "label"), *pairs],
    "label first": lambda pairs: [("Class", "File name"), *(pair[::-1] for pair in pairs)],
    "ids": lambda pairs: [("id", "label"), *((path[:-4], label) for path, label in pairs)],
    "indexed": lambda pairs: [("", "photo", "kind"), *((n, *p) for n, p in enumerate(pairs))],
    "extra columns": lambda pairs: [(*pair, 0.25, "train") for pair in pairs],
    "one-hot": make_one_hot_rows,
}
TEXTS = {
    "spaced.txt": lambda pairs: "".join(f"{path} {label}\n" for path, label in pairs),
    "metadata.jsonl": lambda pairs: "".join(
        json.dumps({"file_name": path, "label": label}) + "\n" for path, label in pairs
    ),
}
NAMES = st.text("abé猫 ,;'\"._-", max_size=5).map(lambda middle: f"x{middle}y")


@pytest.mark.parametrize("layout", [*TABLES, *TEXTS])
@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(
    names=st.lists(NAMES, min_size=2, max_size=6, unique=True),
    classes=st.lists(NAMES.map(lambda n: " ".join(n.split())), min_size=2, max_size=3, unique=True),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_any_table_round_trips_through_any_layout(
    layout, names, classes, separator, quoting, ending
):
    pairs = [(f"{name}{n}.jpg", classes[n % len(classes)]) for n, name in enumerate(names)]
    if layout in TEXTS:
        name, text = layout, TEXTS[layout](pairs)
    else:
        name, text = (
            "labels.csv",
            format_delimited(TABLES[layout](pairs), separator, quoting, ending),
        )
    directory = Path(tempfile.mkdtemp(dir="."), "a/b")
    create_files(*(directory / path for path, _ in pairs))
    assert parse_table(text, directory / name) == [
        (str(directory / path), label) for path, label in pairs
    ]

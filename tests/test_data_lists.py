"""List and CSV files in the formats that users save."""

import unicodedata
from pathlib import Path

import pytest

from biat_tsc.data.readers.lists import index_list_file
from biat_tsc.utils.errors import UserError
from tests.standins import write_image

A, B = "pets/my cat, asleep.jpg", "pets/café.JPG"
EXPECTED = [(A, "tabby cat"), (B, "dog")]


@pytest.fixture
def parse_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (A, B, "pets/bare", "cat/1.jpg", "dog/1.jpg", "dog/2.jpg"):
        write_image(Path(name))

    def parse_list(text, encoding="utf-8"):
        Path("list.csv").write_bytes(text.encode(encoding))
        image_index = index_list_file(Path("list.csv"))
        names = [image_index.storage.names[index] for index in image_index.indices]
        return [(name, label[0]) for name, label in zip(names, image_index.labels, strict=True)]

    return parse_list


@pytest.mark.parametrize(
    "text",
    [
        f"{A} tabby cat\n{B} dog\n",
        f"\ufeff{A}   tabby cat \r\n\r\n  {B}\tdog",
        f"{A} tabby cat\r{B} dog\r",
        f'# My pets\n"{A}" "tabby cat"\n# {A} dog\n{B} dog\n',
        f"path label\n{A} tabby cat\n{B} dog\n",
        f'"{A}",tabby cat\n{B},dog',
        f'path,label\n"{A}", tabby cat\n,\n{B} , dog\n',
        f'"Photo","Animal"\n"{A}","tabby cat"\n"{B}","dog"\n',
        f"sep=;\nMy pets;\n\nFile name;Class;\n{A};tabby cat;\n{B};dog;\n",
        f"{A}\ttabby cat\n{B}\t\tdog\n",
        f"tabby cat|{A}\ndog|{B}\n",
        f',label,path,confidence\n0,tabby cat,"{A}",0.9\n1,dog,{B},0.8\n',
        f'id,path,species\n7,"{A}",tabby cat\n8,{B},dog\n',
        f"path;label\n{A};tabby cat\npath;label\n{B};dog\n{B};dog\n",
        f"{A} tabby cat\n{B} dog\n".replace("/", "\\"),
        unicodedata.normalize("NFD", f"./{A} tabby cat\n./{B} dog\n"),
        f"/home/someone/{A} tabby cat\n/home/someone/{B} dog\n",
        f"C:\\Users\\someone\\{A} tabby cat\nC:\\Users\\someone\\{B} dog\n",
    ],
)
def test_every_form_gives_the_same_entries(parse_list, text):
    assert parse_list(text) == EXPECTED


@pytest.mark.parametrize(
    "text", [f"{A}\n{B} dog\n", f'path,label\n"{A}"\n{B},dog', f"{A};\n{B};dog"]
)
def test_lines_without_labels(parse_list, text):
    assert parse_list(text) == [(A, ""), (B, "dog")]


@pytest.mark.parametrize("text", [f"{A}\n{B}\n", f'path\n"{A}"\n{B}\n'])
def test_paths_alone(parse_list, text):
    assert parse_list(text) == [(A, ""), (B, "")]


def test_one_entry_under_a_header(parse_list):
    assert parse_list(f"path;label\n{B};guide\N{NO-BREAK SPACE}dog") == [(B, "guide dog")]


def test_image_without_an_extension_is_not_mistaken_for_a_header(parse_list):
    assert parse_list(f"pets/bare cat\n{B} dog\n") == [("pets/bare", "cat"), (B, "dog")]


def test_numeric_label_is_kept_whatever_the_directory(parse_list):
    assert parse_list("cat/1.jpg 1\ndog/1.jpg 0\n") == [("cat/1.jpg", "1"), ("dog/1.jpg", "0")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{B} dog\n\npets/gone.jpg cat\n", "line 3: there is no file 'pets/gone.jpg'"),
        (f"pets/gone.jpg cat\n{B} dog\n", "line 1: there is no file 'pets/gone.jpg'"),
        (f"{B},dog\ntotal,1\n", "line 2: there is no file 'total'"),
        (f"{B},dog\n,1\n", "line 2: no image is named"),
        (f'{B},"dog\ncat/1.jpg,cat"\n', "line 1: the label spans"),
        (f"path,label\n{B},dog,large\n", "line 2: more columns than the header"),
        (f'path,label\n{B},"dog\ncat/1.jpg,cat\n', "line 2: a quotation mark"),
        ("path,label\n", "names no images"),
        ("", "names no images"),
    ],
)
def test_errors_name_the_file_and_the_line(parse_list, text, message):
    with pytest.raises(UserError, match=f"list.csv.*{message}"):
        parse_list(text)


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1)])
def test_other_encodings_are_refused(parse_list, encoding, line):
    with pytest.raises(UserError, match=f"line {line}: not UTF-8"):
        parse_list(f"{A} cat\n{B} dog\n", encoding)

"""Finding the images in a directory, and detecting a changed file."""

import os
import shutil
import time

import pytest

from biat_tsc.data.decoding.formats import UnreadableImageError
from biat_tsc.data.readers.directories import FileStorage, find_images, read_image
from biat_tsc.utils.errors import UserError
from tests.standins import write_image


def list_images(directory):
    return [path.relative_to(directory).as_posix() for path in find_images(directory)]


def test_images_are_sorted_and_system_files_are_skipped(tmp_path):
    images = ["a b/1.JPG", "a.png", "a/deep/er.jpeg", "a/no extension", "a/wrong.txt", "b.webp"]
    for name in [
        *images,
        ".hidden.jpg",
        "a/._1.jpg",
        "__MACOSX/a/1.jpg",
        ".git/1.jpg",
        "Thumbs.db",
    ]:
        write_image(tmp_path / name)
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("BMW, P1 and others")
    os.mkfifo(tmp_path / "pipe")
    assert list_images(tmp_path) == images == sorted(images)


def test_links_are_followed_except_to_ancestors(tmp_path):
    for name in ("data/a/1.jpg", "elsewhere/2.jpg", "sibling/3.jpg"):
        write_image(tmp_path / name)
    links = {"a/loop": "..", "a/above": "../..", "itself": "itself", "b": "../elsewhere"}
    for link, destination in links.items():
        (tmp_path / "data" / link).symlink_to(destination)
    assert list_images(tmp_path / "data") == ["a/1.jpg", "b/2.jpg"]


def test_directory_scan_is_lazy(tmp_path):
    for name in ("a/1.jpg", "b/1.jpg"):
        write_image(tmp_path / name)
    iterator = find_images(tmp_path)
    next(iterator)
    late = write_image(tmp_path / "b/2.jpg")
    assert late in list(iterator)


def test_broken_link_is_listed_and_unreadable(tmp_path):
    (tmp_path / "gone.jpg").symlink_to("nowhere")
    storage = FileStorage([str(path) for path in find_images(tmp_path)])
    assert storage.compute_cache_keys() != FileStorage([]).compute_cache_keys()
    with pytest.raises(UnreadableImageError, match="missing"):
        storage.read(0)


def test_broken_link_to_a_class_directory_is_an_error(tmp_path):
    write_image(tmp_path / "cat/1.jpg")
    (tmp_path / "St. Bernard").symlink_to("/unmounted/dogs")
    with pytest.raises(UserError, match="Bernard is a link to /unmounted/dogs"):
        list_images(tmp_path)


@pytest.mark.parametrize("name", ["a.NEF", "a.dng", "a.svg"])
def test_raw_and_vector_files_are_listed_and_not_read_as_thumbnails(name, tmp_path):
    write_image(tmp_path / name)
    assert list_images(tmp_path) == [name]
    with pytest.raises(UnreadableImageError, match="convert it"):
        read_image(tmp_path / name)


def test_other_files_are_counted_in_one_warning(tmp_path, caplog):
    for name in ("a.mp4", "b.mp4", "c.pdf", "labels.csv"):
        (tmp_path / name).write_text("no image")
    assert list_images(tmp_path) == []
    (warning,) = caplog.messages
    assert "3 in all" in warning and "a.mp4" in warning and "c.pdf" in warning


def test_cache_key_depends_on_the_contents_and_not_the_path_spelling(tmp_path, monkeypatch):
    image = write_image(tmp_path / "a/1.jpg")
    (tmp_path / "link").symlink_to("a")
    monkeypatch.chdir(tmp_path)
    before = FileStorage([str(image)]).compute_cache_keys()
    assert FileStorage(["link/1.jpg"]).compute_cache_keys() == before

    shutil.copy2(image, "old")
    time.sleep(0.02)  # File times tick every few milliseconds.
    image.write_bytes(image.read_bytes()[::-1])
    shutil.copystat("old", image)
    assert FileStorage([str(image)]).compute_cache_keys() != before

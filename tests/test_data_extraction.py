"""What extraction learns from the pixels: a dataset's scale, blank images and duplicates."""

import shutil
import types
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from biat_tsc.data.readers import directories
from biat_tsc.data.splits import load_splits
from biat_tsc.features.build import build_encoder
from biat_tsc.features.extraction import extract_splits
from biat_tsc.utils.errors import UserError
from tests.helpers import make_tiny_config, write_domains

RAMP = np.linspace(0, 1, 100).reshape(10, 10)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_domains(tmp_path, images_per_class=2))


def extract_features(**fields):
    config = make_tiny_config(Path(), **{"data__shots": 0} | fields)
    return extract_splits(load_splits(config.data, 0), build_encoder(config))


def test_only_uncached_images_need_free_space(tmp_path, monkeypatch):
    monkeypatch.setenv("BIAT_TSC_CACHE", str(tmp_path / "cache"))
    extract_features()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
    assert len(extract_features().source) == 6
    with pytest.raises(UserError, match=r"for the prepared images.* BIAT_TSC_CACHE"):
        extract_features(data__resize=12)


def write_16_bit_image(name, max_value):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((max_value * RAMP).astype(np.uint16)).save(name)


def get_max_values(dataset):
    return {dataset.names[n]: dataset.take(np.array([n])).max() for n in range(len(dataset))}


def test_high_bit_depth_images_follow_their_datasets_scale_through_the_cache(monkeypatch):
    write_16_bit_image("raw/a.png", 1023)
    write_16_bit_image("raw/b.png", 512)
    assert get_max_values(extract_features(data__target="raw").target) == {
        "raw/a.png": 255,
        "raw/b.png": 128,
    }

    write_16_bit_image("raw/c.png", 4095)
    expected = {"raw/a.png": 64, "raw/b.png": 32, "raw/c.png": 255}
    assert get_max_values(extract_features(data__target="raw").target) == expected
    monkeypatch.setattr(directories, "read_image", lambda path: pytest.fail(f"{path} was read"))
    assert get_max_values(extract_features(data__target="raw").target) == expected


def test_shots_use_the_targets_scale_and_the_source_keeps_its_own():
    write_16_bit_image("raw/a.png", 4095)
    write_16_bit_image("few/red/a.png", 1023)
    write_16_bit_image("day/red/raw.png", 1023)
    splits = extract_features(data__target="raw", data__labeled="few")
    assert get_max_values(splits.shots) == {"few/red/a.png": 64}
    assert get_max_values(splits.source)["day/red/raw.png"] == 255


def test_blank_images_are_reported_in_every_run():
    Image.new("RGB", (9, 9), "olive").save("night/red/flat.png")
    write_16_bit_image("night/red/bright.png", 65535)
    write_16_bit_image("night/red/faint.png", 200)
    for _ in range(2):
        (note,) = extract_features().notes
        assert "blank" in note and "(2 in all): night/red/faint.png, night/red/flat.png." in note


def test_source_images_are_not_scored():
    Image.open("day/red/red0.png").save("night/red/copy.bmp")
    splits = extract_features()
    assert (len(splits.target), len(splits.test)) == (7, 6)
    assert "unscored (1 of 7), such as night/red/copy.bmp" in splits.notes[0]


def test_image_in_two_classes_is_reported():
    shutil.copy("day/red/red0.png", "day/blue/again.png")
    (note,) = extract_features().notes
    assert "day/blue/again.png as 'blue' and day/red/red0.png as 'red'" in note


def test_many_unreadable_images_get_one_warning(caplog):
    for n in range(50):
        Path(f"night/red/{n}.svg").write_text("<svg/>")
    assert len(extract_features().unreadable) == 50
    (warning,) = caplog.messages
    assert "(50 in all): night/red/0.svg (" in warning and warning.count(".svg") == 3


def test_a_class_with_no_readable_image_is_an_error():
    Path("day/violet").mkdir()
    Path("day/violet/1.CR2").write_bytes(b"raw")
    with pytest.raises(UserError, match="no readable image of 'violet'"):
        extract_features()

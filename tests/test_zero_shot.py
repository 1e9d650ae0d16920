"""`adapt --classes`: the zero-shot labeler, class descriptions, and their files."""

from pathlib import Path

import numpy as np
import pytest

import biat_tsc
from biat_tsc.data.class_descriptions import parse_classes
from biat_tsc.features.vlm import VLMEncoder
from biat_tsc.labelers.base import LabelerInputs, VLMFeatures
from biat_tsc.labelers.zero_shot import ZeroShot
from biat_tsc.ops.statistics import compute_cosine_similarities
from tests.deployment import FIELDS, add_vlm, list_manual_commands, run_command
from tests.helpers import capture_user_error, format_flags, parse_csv, write_domains
from tests.projects import read_results

COLORS = ("red", "green", "blue")


@pytest.fixture
def prompts(tmp_path, monkeypatch):
    """Writes `studio/` and `field/`. The VLM understands color names, and records each text."""
    monkeypatch.chdir(write_domains(tmp_path, 12))
    Path("day").rename("studio")
    Path("night").rename("field")
    texts = []

    def embed_colors(vlm, classes):
        texts.extend(classes)
        colors = np.uint8([[25 + 150 * (color in text) for color in COLORS] for text in classes])
        images = np.broadcast_to(colors[:, None, None], (len(colors), 224, 224, 3))
        return np.concatenate([vlm.build_image_encoder()(image[None]) for image in images])

    monkeypatch.setattr(VLMEncoder, "embed_class_names", embed_colors)
    return texts


def test_labeler_corrects_biased_names_and_labels_images_outside_the_subset():
    rng, labels = np.random.default_rng(0), np.arange(240) % 4
    means, vlm_means = rng.normal(size=(2, 4, 32))
    target, vlm = (np.float32(x[labels] + rng.normal(size=(240, 32))) for x in (means, vlm_means))
    text = np.float32(vlm_means + 2.5 * rng.normal(size=vlm_means.shape))
    inputs = LabelerInputs(tuple("abcd"), target, None, None)
    subset = ZeroShot().select_vlm_subset(inputs, 120)

    features = VLMFeatures(subset, None, None, vlm[subset.target], text)
    result = ZeroShot().infer_labels(inputs._replace(vlm=features))

    assert np.mean(compute_cosine_similarities(vlm, text).argmax(1) == labels) < 0.85
    assert np.mean(result.probabilities.argmax(1)[120:] == labels[120:]) > 0.95


def test_manual_example_accepts_nothing_until_it_is_annotated(prompts, vlm_directory, capsys):
    adapt, suggest = list_manual_commands("Zero-shot")
    run_command(adapt, fields := add_vlm(vlm_directory) | {"report": True})

    results = read_results()
    assert results["accuracy"] == 100 and results["images"]["source"] == 0
    assert results["verdict"] != "good" and results["statuses"]["accept"] == 0
    assert "the class names describe these images" in results["reasons"][0]
    assert "class names → field" in Path("run/report.html").read_text()
    assert biat_tsc.evaluate("run") | {"target": "field/"} == results

    capsys.readouterr()
    run_command(suggest, {})
    paths = [row["path"] for row in parse_csv(capsys.readouterr().out)]
    Path("labels.csv").write_text("".join(f"{x},{Path(x).parent.name}\n" for x in paths))
    run_command([*adapt, "--labeled=labels.csv"], fields)
    assert read_results()["statuses"]["accept"] >= read_results()["answers"] == 10
    assert not any("Nothing shows" in reason for reason in read_results()["reasons"])

    model = biat_tsc.adapt("run", "field", workdir="next", config=add_vlm(vlm_directory))
    assert model.classes == list(COLORS) and model.results["method"] == "zero_shot"


def test_descriptions_reach_the_vlm_and_update_the_run(prompts, vlm_directory):
    [adapt] = list_manual_commands("Class descriptions")
    run_command(adapt, fields := add_vlm(vlm_directory))
    assert prompts == ["a blue square", "a green square", "a red square"]

    prompts.clear()
    options = {"workdir": "run", "config": fields}
    biat_tsc.adapt("studio", "field", classes={"Red": "red paint"}, **options)
    assert prompts == ["blue", "green", "red paint"] and Path("run/earlier/1").exists()
    with pytest.raises(biat_tsc.UserError, match="describes 'pink', which is not among"):
        biat_tsc.adapt("studio", "field", classes={"pink": "pink paint"}, **options)


@pytest.mark.parametrize(
    "text",
    [
        'name,description\nK1,"small, furry"\nK2,\n',
        "\ufeffName;Description\r\nK1;small, furry\r\n\r\nK2;\r\n",
        "K1,small, furry\nK2\n",
        "Classes, 2027\nsep=;\nname;description\nK1;small, furry\nK2\n",
        "K1\tsmall, furry\nK2\t\n",
        'id,description,name\n0,"small, furry",K1\n1,,K2\n',
    ],
)
def test_class_file_is_read_as_spreadsheets_and_editors_save_it(text, tmp_path):
    (file := tmp_path / "classes.csv").write_bytes(text.encode())
    assert parse_classes(str(file)) == {"K1": "small, furry", "K2": ""}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["field"], "needs a source before the target, or else --classes"),
        (["--classes=red", "field"], "at least two names"),
        (["--classes=red,,blue", "field"], "has an empty name"),
        (["--classes=red,blue,Red", "field"], "names 'red' twice"),
        (["--classes=absent.csv", "field"], "Cannot read the list 'absent.csv'"),
        (["--classes=red,blue", "field.npz"], "needs images, not embeddings"),
        (["--classes=red,blue", "studio", "field"], "pass a CSV of `name,description`"),
    ],
)
def test_invalid_classes_are_refused_before_a_run_is_created(arguments, message, prompts, capsys):
    flags = format_flags(FIELDS | {"model.large_teacher": True})
    assert message in capture_user_error(capsys, "adapt", *arguments, "--workdir=run", *flags)
    assert not Path("run").exists()

"""The commands and the Python interface, end to end."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
import tqdm.std
import transformers
from PIL import Image

import biat_tsc
from biat_tsc.main import run
from biat_tsc.models.backbone import make_backbone
from biat_tsc.training import loop
from biat_tsc.utils import logs
from tests.helpers import (
    CLASSES,
    ROOT,
    make_tiny_arguments,
    parse_csv,
    read_directory,
    start_process,
    wait_for_process,
)

SMALL = {"model.backbone": "small", "model.freeze": "none", "data.resize": 8, "data.crop": 8}
SMALL |= {"method": "supervised", "num_steps": 40, "batch_size": 8, "report": False}
SMALL_FLAGS = [f"--config.{field}={value}" for field, value in SMALL.items()]

USE_EXPORT = """
import json, sys
import jax, numpy as np
from PIL import Image
about = json.load(open("classifier.json"))
size = (about["preprocessing"]["resize"],) * 2
images = np.stack([Image.open(f).resize(size, Image.BILINEAR) for f in sys.argv[1:]])
p = jax.export.deserialize(bytearray(open("classifier.jaxexport", "rb").read())).call(images)
assert "biat_tsc" not in sys.modules
print(json.dumps([[about["classes"][row.argmax()], float(row.max())] for row in np.asarray(p)]))
"""


def capture_stdout(capsys, *arguments):
    capsys.readouterr()
    assert run(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def test_training_writes_the_run_directory_and_eval_reproduces_the_score(
    domains_root, tmp_path, capsys
):
    arguments = make_tiny_arguments(
        domains_root, tmp_path / "run", "tsc_cdan", num_steps=60, eval_every=20
    )
    printed = json.loads(wait_for_process(start_process(*arguments))[0])
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")

    results = json.loads((moved / "results.json").read_text())
    assert json.loads(capture_stdout(capsys, "eval", f"--workdir={moved}")) == results
    logged = json.loads((moved / "metrics.jsonl").read_text().splitlines()[-1])
    for name in ("accuracy", "teacher_accuracy"):
        assert printed[name] == results[name] == logged[name] > 90
    assert b"teacher_accuracy" in next(moved.glob("events.*")).read_bytes()
    predictions = parse_csv((moved / "predictions.csv").read_text())
    is_correct = [row["path"].split("/")[-2] == row["label"] for row in predictions]
    assert 100 * np.mean(is_correct) == pytest.approx(results["accuracy"])


def test_validation_selects_the_step_and_early_stopping_ends_the_run(
    domains_root, tmp_path, monkeypatch
):
    scores = iter([50.0, 70.0, 60.0, 65.0])
    compute_accuracy = loop.compute_accuracy

    def fake_validation_accuracy(predicted, labels):
        is_validation = len(labels) == len(CLASSES)
        return next(scores) if is_validation else compute_accuracy(predicted, labels)

    monkeypatch.setattr(loop, "compute_accuracy", fake_validation_accuracy)
    fields = {"selection": "validation", "data__validation": 1, "patience": 2, "num_steps": 100}
    for _ in range(2):  # A run that has stopped stays stopped.
        assert run(make_tiny_arguments(domains_root, tmp_path, **fields)) == 0

    results = biat_tsc.evaluate(tmp_path)
    logged = {r["step"]: r for r in map(json.loads, (tmp_path / "metrics.jsonl").open())}
    assert (results["step"], results["validation_accuracy"], max(logged)) == (4, 70, 8)
    assert results["accuracy"] == logged[4]["accuracy"]


def test_adapt_labels_a_flat_directory_and_predict_needs_no_source(
    domains_root, tmp_path, capsys, caplog
):
    source, target = shutil.copytree(domains_root / "day", tmp_path / "source"), tmp_path / "target"
    (source / "red").rename(source / "=red()")
    target.mkdir()
    for file in (domains_root / "night").rglob("*.png"):
        shutil.copy(file, target)
    (target / "corrupt.png").write_bytes((target / "red0.png").read_bytes()[:60])

    capture_stdout(capsys, "adapt", source, target, f"--workdir={tmp_path / 'run'}", *SMALL_FLAGS)
    shutil.rmtree(source)
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")

    results = json.loads((moved / "results.json").read_text())
    assert results["accuracy"] is None and list(results["unreadable"]) == [
        str(target / "corrupt.png")
    ]
    assert "corrupt.png" in caplog.text
    stored = parse_csv((moved / "predictions.csv").read_text())
    labels = {row["path"].split("/")[-1]: row["label"] for row in stored}
    assert len(labels) == 25
    assert (labels["corrupt.png"], labels["blue3.png"], labels["red3.png"]) == (
        "",
        "blue",
        "'=red()",
    )
    repeated = parse_csv(capture_stdout(capsys, "predict", target, f"--workdir={moved}"))
    assert [(r["path"], r["label"]) for r in repeated] == [(r["path"], r["label"]) for r in stored]


def test_python_interface_takes_files_images_and_arrays(domains_root, tmp_path):
    model = biat_tsc.adapt(
        domains_root / "day", domains_root / "night", workdir=tmp_path, config=SMALL
    )
    files = [domains_root / f"night/{name}/{name}0.png" for name in CLASSES]
    images = [Image.open(file) for file in files]

    assert model.results["accuracy"] > 90
    for inputs in (files, images, np.stack(images)):
        assert tuple(p.label for p in biat_tsc.load(tmp_path).predict(inputs)) == CLASSES
    assert [p.label for p in model.predict(np.array(images[1]))] == ["green"]
    with pytest.raises(biat_tsc.UserError, match="uint8"):
        model.predict(np.zeros((8, 8, 3)))


def test_classifier_embeds_gives_probabilities_and_saves(domains_root, tmp_path):
    model = biat_tsc.adapt(
        domains_root / "day", domains_root / "night", workdir=tmp_path / "run", config=SMALL
    )
    (tmp_path / "corrupt.png").write_bytes(b"no image")
    files = [
        domains_root / "night/red/red0.png",
        tmp_path / "corrupt.png",
        domains_root / "day/blue/blue0.png",
    ]
    model.save(tmp_path / "copy")

    p, embeddings = biat_tsc.load(tmp_path / "copy").predict_proba(files), model.embed(files)

    assert p.shape == (3, 3) and embeddings.shape == (3, 128)
    assert np.isnan(p[1]).all() and np.isnan(embeddings[1]).all()
    for row, (_, label, confidence) in zip(p[::2], model.predict(files[::2]), strict=True):
        assert (model.classes[row.argmax()], row.max()) == (label, pytest.approx(confidence))
    head = model.weights["head"]["params"]["kernel"]
    cosines = embeddings[0] @ head / np.linalg.norm(embeddings[0]) / np.linalg.norm(head, axis=0)
    np.testing.assert_allclose(np.log(p[0] / p[0, 0]), 10 * (cosines - cosines[0]), atol=1e-3)
    biat_tsc.adapt(
        domains_root / "night", domains_root / "day", workdir=tmp_path / "other", config=SMALL
    )
    with pytest.raises(biat_tsc.UserError, match="holds another run"):
        model.save(tmp_path / "other")


@pytest.mark.parametrize(("backbone", "freeze"), [("resnet18", "layer3"), ("dinov2_small", "all")])
def test_export_predicts_the_same_without_this_package(
    backbone, freeze, domains_root, tmp_path, capsys
):
    torch.manual_seed(0)
    if backbone == "resnet18":
        weights = tmp_path / "weights.safetensors"
        safetensors.torch.save_file(torchvision.models.resnet18().state_dict(), weights)
    else:
        config = transformers.Dinov2Config(**make_backbone(backbone).transformers_config)
        transformers.Dinov2Model(config).save_pretrained(weights := tmp_path / "weights")
    fields = {"model.backbone": backbone, "model.freeze": freeze, "model.weights": weights}
    fields |= {"data.resize": 42, "data.crop": 42, "num_steps": 3, "model.precision": "float32"}
    fields |= {"model.bottleneck": 0, "model.head": "linear", "optimizer.learning_rate": 0.001}
    biat_tsc.adapt(
        domains_root / "day",
        domains_root / "night",
        workdir=tmp_path / "run",
        config=SMALL | fields,
    )
    weights.rename(tmp_path / "gone")
    files = sorted((domains_root / "night").rglob("*0.png"))
    expected = biat_tsc.load(tmp_path / "run").predict(files)

    export = capture_stdout(capsys, "export", f"--workdir={tmp_path / 'run'}").strip()

    command = [sys.executable, "-c", USE_EXPORT, *files]
    predictions = json.loads(subprocess.check_output(command, cwd=export))
    assert predictions == [[p.label, pytest.approx(p.confidence, abs=1e-3)] for p in expected]

    preprocessing = json.loads((tmp_path / "run/export/classifier.json").read_text())[
        "preprocessing"
    ]
    pixels = np.stack([Image.open(f).resize((42, 42), Image.BILINEAR) for f in files]) / 255
    x = (
        torch.tensor((pixels - preprocessing["mean"]) / preprocessing["std"])
        .float()
        .permute(0, 3, 1, 2)
    )
    if backbone == "resnet18":
        reference = torchvision.models.resnet18().eval()
        reference.fc = torch.nn.Identity()
        reference.load_state_dict(safetensors.torch.load_file(f"{export}/model.safetensors"))
        features = reference(x)
    else:
        features = transformers.AutoModel.from_pretrained(export)(x).pooler_output
    head = safetensors.torch.load_file(f"{export}/head.safetensors")
    confidence = (features @ head["head.weight"].T + head["head.bias"]).softmax(1).amax(1)
    assert confidence.tolist() == pytest.approx([p.confidence for p in expected], abs=1e-3)


def test_export_expands_the_home_directory_and_replaces_only_an_export(
    domains_root, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    model = biat_tsc.adapt(
        domains_root / "day", domains_root / "night", workdir="~/run", config=SMALL
    )
    assert [model.results[key] for key in ("source", "target", "crop")] == [
        *(str(domains_root / domain) for domain in ("day", "night")),
        8,
    ]
    for flags in ([], [], ["--output=~/elsewhere"]):
        capture_stdout(capsys, "export", "--workdir=~/run", *flags)
    assert {path.name for path in tmp_path.iterdir()} == {"run", "elsewhere"}
    assert (tmp_path / "run/export/classifier.json").exists()

    (foreign_directory := tmp_path / "theirs").mkdir()
    (foreign_directory / "classifier.json").write_text('{"labels": ["cat"]}')
    (foreign_directory / "model.safetensors").write_text("a year of training")
    before = read_directory(foreign_directory)
    assert run(["export", "--workdir=~/run", f"--output={foreign_directory}"]) == 2
    assert read_directory(foreign_directory) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config=demo:biatt", "Did you mean 'biat'?"),
        ("--config=dmo", "Choose from: adapt, demo"),
        ("--config=absent.py", "There is no file absent.py"),
        ("--config=demo --config.data.sorce=x", "Did you mean 'data.source'?"),
        ("--config=demo --config.biat.epsilom=1", "Did you mean 'biat.epsilon'?"),
        ("--config=demo:dann --config.biat.epsilon=1", "Choose from: dann"),
        ("--config=demo --config.num_steps=many", "must be an integer"),
        ("--config=demo --config.batch_size=0", "must be above 0"),
        ("--config=demo --config.biat.power_steps=0", "power_steps"),
        ("--config=adapt --config.committee.precision=95", "must be at most 1"),
        ("--config=adapt --config.model.large_teacher_images=5", "must be 40 or more"),
        ("--config=demo --config.model.freeze=layer9", "conv1, conv2"),
        ("--config=demo --config.data.target=handwriten", "Did you mean 'handwritten'?"),
        ("--config=demo:biat --config.data.shots=0", "needs some labeled target images"),
        ("--config=office_home", "needs its pretrained weights as a file"),
        ("predict nothing.png", "nothing.png does not exist"),
        ("eval", "is not a run directory"),
        ("trian", "invalid choice"),
    ],
)
def test_invalid_command_gets_one_error_message(arguments, message, tmp_path, capsys):
    assert run([*arguments.split(), f"--workdir={tmp_path / 'run'}"]) == 2
    output, errors = capsys.readouterr()
    assert message in errors and not output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", ["--config=demo:x", "--config=demo --config.data.sorce=x"])
def test_invalid_command_does_not_import_jax(flags):
    code = f"import sys, biat_tsc.main as m; m.run({flags.split()}); print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False\n"


def test_estimate_excludes_a_slow_first_item(monkeypatch):
    clock, bars, estimates, create_bar = [0.0], [], [], logs.create_progress_bar

    def record_bar(*arguments, **options):
        bars.append(create_bar(*arguments, **options))
        return bars[-1]

    monkeypatch.setattr(tqdm.std, "time", lambda: clock[0])
    monkeypatch.setattr(logs, "create_progress_bar", record_bar)
    for index in logs.track_progress(range(10), "Training", 10, " steps"):
        if index == 5:
            estimates.append(str(bars[0]))
        clock[0] += 1 if index else 600

    assert "5/10 [00:04<00:05" in estimates[0]
    assert bars[0].n == 10

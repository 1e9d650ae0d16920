"""Each measurement of one task, through the public interface."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import biat_tsc
from benchmarks.accuracy.tasks import Row, Task
from benchmarks.deployment.corruptions import CORRUPTIONS, write_corrupted
from biat_tsc.data.dataset import Dataset
from biat_tsc.data.decoding import decode_image
from biat_tsc.features.encoder import ImageEncoder
from biat_tsc.features.vlm import VLMEncoder
from biat_tsc.inference.classifier import Classifier
from biat_tsc.inference.export import ONNX_FILE, export_classifier
from biat_tsc.inference.inputs import encode_items
from biat_tsc.ops.statistics import compute_cosine_similarities
from biat_tsc.runs.predictions import ACCEPT, STATUSES, Prediction

HELD_OUT_FRACTION, SMALL_TARGET = 0.3, 100
BATCH_SIZE, BATCH_COUNT, CORRUPTED_COUNT, HARMFUL_DROP = 50, 20, 64, 15
EXPORTED_COUNT = 200
OVERRIDES = {"report": False}


@dataclass(frozen=True)
class Measurements:
    """Runs are kept in `directory`, so that the measurements share them."""

    task: Task
    directory: Path

    def measure_new_images(self) -> Iterator[Row]:
        held_out = self._images.select(slice(self._target_sizes[0], None))
        for count in self._target_sizes:
            results, predictions = self._adapt(count).results, {}
            new_images = results["new_images"]
            row: Row = {"target": f"{count:,}", "the run's labels": results["accuracy"]}
            for name, model in new_images["models"].items():
                classifier = biat_tsc.load(self._get_workdir(count), name)
                predictions[name] = classifier.predict(held_out.names)
                row[name] = self._score(predictions[name], held_out).mean()
                row[f"{name}: estimate"] = model["estimated_accuracy"]
            scores = self._score(predictions[default := new_images["default"]], held_out)
            is_accepted = np.array([x.status == ACCEPT for x in predictions[default]])
            yield row | {
                "default": default,
                "predict": scores.mean(),
                "estimate": new_images["estimated_accuracy"],
                "accepted": 100 * is_accepted.mean(),
                "right": scores[is_accepted].mean() if is_accepted.any() else None,
                "by SigLIP": 100 * new_images["models"]["accurate"]["vlm_fraction"],
            }

    def measure_zero_shot(self) -> Iterator[Row]:
        """Plain SigLIP has the same prompts, and embeds every image."""
        options: dict[str, Any] = {"workdir": self.directory / "zero-shot", "config": OVERRIDES}
        model = biat_tsc.adapt(None, self.task.target, classes=self._classes, **options)
        vlm, files = VLMEncoder.from_config(model.metadata.config.model), self._images.names
        embeddings = encode_items(
            [*map(Path, files)], vlm.build_image_encoder(), model.metadata.scales
        )
        labels = compute_cosine_similarities(
            embeddings, vlm.embed_class_names(self._classes)
        ).argmax(1)
        yield {"plain SigLIP": 100 * np.mean(labels == self._images.labels)} | _describe_run(model)

    def measure_source_free(self) -> Iterator[Row]:
        """The earlier run learned from a copy of the source, which is deleted."""
        earlier = self._get_workdir(self._target_sizes[0])
        self._adapt(self._target_sizes[0])
        for count in (len(self._images), *self._target_sizes[1:]):
            expected = self._adapt(count).results["accuracy"]
            workdir, target = self.directory / f"source-free-{count}", self._write_target(count)
            model = biat_tsc.adapt(earlier, target, workdir=workdir, config=OVERRIDES)
            yield {"target": f"{count:,}", "with the source": expected} | _describe_run(model)

    def measure_drift(self) -> Iterator[Row]:
        """A batch is harmful if its accuracy is `HARMFUL_DROP` under that of the clean images."""
        self._adapt(count := self._target_sizes[0])
        if len(clean := self._images.select(slice(count, None))) < CORRUPTED_COUNT:
            return
        model, rng = biat_tsc.load(self._get_workdir(count), "fast"), np.random.default_rng(0)
        originals = clean.select(slice(-CORRUPTED_COUNT, None))
        pools = {"clean": (clean.names, clean)}
        for name in CORRUPTIONS:
            pools[name] = write_corrupted(originals.names, name, self.directory), originals
        for domain in sorted(set(self.task.target.parent.glob("*/")) - {self.task.target}):
            if not domain.name.startswith("extra_"):
                images = Task(self.task.source, domain).load_splits().test
                pools[domain.name] = images.names, images
        baseline = self._score(model.predict(clean.names), clean).mean()
        for name, (files, images) in pools.items():
            for _ in range(BATCH_COUNT if len(files) >= BATCH_SIZE else 0):
                indices, summary = rng.permutation(len(files))[:BATCH_SIZE], model.create_summary()
                predictions = [*model.stream_into(summary, [files[n] for n in indices])]
                scores = self._score(predictions, images.select(indices))
                is_accepted = np.array([x.status == ACCEPT for x in predictions])
                yield {
                    "kind": name.split()[0]
                    if name in ("clean", *CORRUPTIONS)
                    else "another domain",
                    "is_harmful": bool(scores.mean() <= baseline - HARMFUL_DROP),
                    "is_flagged": summary.to_json()["drift"],
                    "accepted": int(is_accepted.sum()),
                    "wrongly accepted": int(np.sum(is_accepted & (scores == 0))),
                }

    def measure_export(self) -> Iterator[Row]:
        """Returns the percentage of held-out images with `predict`'s label and status."""
        self._adapt(count := self._target_sizes[0])
        workdir, files = self._get_workdir(count), self._images.names[count:][:EXPORTED_COUNT]
        for name in ("fast", "accurate"):
            model = biat_tsc.load(workdir, name)
            assert isinstance(model.encoder, ImageEncoder)
            steps = model.encoder.preprocessing
            pixels = [
                decode_image(Path(x).read_bytes(), steps.resize, steps.resample) for x in files
            ]
            in_float32 = replace(model, encoder=replace(model.encoder, int8=False))
            expected = {"int8": model.predict(files), "float32": in_float32.predict(files)}
            row: Row = {"model": name}
            for kind in ("float32", "int8"):
                output = export_classifier(
                    workdir, self.directory / "export", name, True, kind == "int8"
                )
                session = onnxruntime.InferenceSession(output / ONNX_FILE)
                outputs = [
                    session.run(["probabilities", "status"], {"images": x[None]}) for x in pixels
                ]
                actual = [(model.classes[p.argmax()], STATUSES[status[0]]) for p, status in outputs]
                row[f"{kind} MB"] = (output / ONNX_FILE).stat().st_size / 1e6
                for other in dict.fromkeys([kind, "int8"]):
                    pairs = zip(expected[other], actual, strict=True)
                    matches = [(x.label, x.status) == y for x, y in pairs]
                    row[f"{kind} against {other}"] = 100 * np.mean(matches)
            yield row

    @cached_property
    def _images(self) -> Dataset:
        """The target's labeled images, shuffled."""
        images = self.task.load_splits().test
        return images.select(np.random.default_rng(0).permutation(len(images)))

    @cached_property
    def _classes(self) -> tuple[str, ...]:
        return self.task.load_splits().classes

    @property
    def _target_sizes(self) -> list[int]:
        count = len(self._images) - round(HELD_OUT_FRACTION * len(self._images))
        return [count, SMALL_TARGET] if count > SMALL_TARGET else [count]

    def _get_workdir(self, count: int) -> Path:
        return self.directory / f"run-{count}"

    def _write_target(self, count: int) -> Path:
        images, file = self._images.take_first(count), self.directory / f"target-{count}.csv"
        pairs = zip(images.names, images.labels, strict=True)
        file.write_text("".join(f"{Path(x).absolute()},{self._classes[n]}\n" for x, n in pairs))
        return file

    def _adapt(self, count: int) -> Classifier:
        """Adapts to the first `count` images, from a temporary copy of the source."""
        if not ((workdir := self._get_workdir(count)) / "results.json").exists():
            source = shutil.copytree(
                self.task.source, self.directory / "source", dirs_exist_ok=True
            )
            biat_tsc.adapt(source, self._write_target(count), workdir=workdir, config=OVERRIDES)
            shutil.rmtree(source)
        return biat_tsc.load(workdir, "fast")

    def _score(self, predictions: Sequence[Prediction], images: Dataset) -> np.ndarray:
        pairs = zip(predictions, images.labels, strict=True)
        return 100.0 * np.array([x.label == self._classes[n] for x, n in pairs])


def _describe_run(model: Classifier) -> Row:
    results = model.results
    return {
        "accuracy": results["accuracy"],
        "estimate": results["estimated_accuracy"],
        "verdict": results["verdict"],
        "accepted": f"{results['statuses'][ACCEPT]:,}",
    }

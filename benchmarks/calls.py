"""Prints the duration in seconds of Python API calls and of the labeling page's requests."""

import argparse
import itertools
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import biat_tsc
from biat_tsc.data.readers.directories import find_images
from biat_tsc.runs.directory import RunDirectory

BATCH_SIZE, QUERY_COUNT = 32, 30

type Times = dict[str, float]


def time_call(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_api(source: Path, target: Path, workdir: Path) -> Times:
    from biat_tsc.estimator import AdaptiveClassifier

    times = {"`load`, with its imports": time_call(lambda: biat_tsc.load(workdir))}
    model, files = biat_tsc.load(workdir), [*find_images(source), *find_images(target)]
    arrays = [np.asarray(Image.open(file).convert("RGB")) for file in files[-BATCH_SIZE:]]
    times["`predict` of the first new image"] = time_call(lambda: model.predict(arrays[0]))
    per_image = time_call(lambda: [model.predict(array) for array in arrays]) / BATCH_SIZE
    times["`predict` of one new image after another"] = per_image
    per_image = time_call(lambda: model.predict(arrays)) / BATCH_SIZE
    times[f"`predict` of {BATCH_SIZE} at once, for each"] = per_image
    times[f"`embed` of {len(files):,} cached files"] = time_call(lambda: model.embed(files))

    x, estimator = model.embed(files), AdaptiveClassifier()
    y = np.array([file.parent.name if file.is_relative_to(source) else "-1" for file in files])
    estimator.fit(x, y).predict(x)
    times["The estimator's `fit` on those, again"] = time_call(lambda: estimator.fit(x, y))
    times["Its `predict` of them all"] = time_call(lambda: estimator.predict(x))
    estimator.predict(x[:1])
    times["Its `predict` of one"] = time_call(lambda: estimator.predict(x[:1]))
    return times


def time_labeling_page(workdir: Path) -> Times:
    """Uses a copy of the run, since it writes annotations."""
    from biat_tsc.labeling.active_learner import ActiveLearner
    from biat_tsc.labeling.server import Session, create_app

    with tempfile.TemporaryDirectory() as root:
        learner = ActiveLearner(RunDirectory(shutil.copytree(workdir, Path(root, "run"))))
        client = create_app(Session(learner), "token", lambda: None).test_client()
        state: dict[str, Any] = {}

        def send_request(route: str, **body: Any) -> None:
            method = "POST" if body else "GET"
            response = client.open(f"{route}?token=token", method=method, json=body or None)
            assert response.status_code == 200, response.text
            state.update(response.json or {})

        def send_annotation() -> None:
            query = state["question"]
            send_request("/answer", row=query["row"], label=Path(query["path"]).parent.name)

        send_request("/next", audit=False)
        requests = [lambda: send_request(f"/image/{state['question']['row']}"), send_annotation]
        times = [*map(time_call, itertools.islice(itertools.cycle(requests), 2 * QUERY_COUNT))]
    return {
        "The labeling page: its slowest image": max(times[::2]),
        "Its median annotation": float(np.median(times[1::2])),
        "Its slowest annotation": max(times[1::2]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("domains", nargs=2, type=Path, help="the source's and target's directories")
    parser.add_argument("--workdir", type=Path, required=True, help="their finished run")
    options = parser.parse_args()
    source, target = options.domains
    print(
        json.dumps(time_api(source, target, options.workdir) | time_labeling_page(options.workdir))
    )


if __name__ == "__main__":
    main()

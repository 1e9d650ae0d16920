"""Stores finished networks in the run, so that an update or a resumed run reuses them."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from biat_tsc.features import build
from biat_tsc.features.encoder import Encoder
from biat_tsc.inference import serialization
from biat_tsc.models.weights import hash_tensors
from biat_tsc.runs.directory import (
    CHECKPOINT_DIRECTORY,
    FINE_TUNING_DIRECTORY,
    FINE_TUNING_RESULT_FILE,
    FineTunedBackbone,
    RunDirectory,
)
from biat_tsc.utils import devices
from biat_tsc.utils.errors import UserError

type Arrays = Mapping[str, Any]  # Nested. "backbone" holds the tensors, by PyTorch's names.


def load_or_train(
    run: RunDirectory, step_name: str, key: bytes, train: Callable[[RunDirectory], Arrays]
) -> Arrays:
    """Returns the stored result of a step, or else that of `train`. All hosts must call it.

    Args:
        run: The run's directory.
        step_name: The run keeps only the latest result of each step.
        key: The hash of all that determines the result.
        train: Trains or resumes in the directory that it is given.
    """
    directory = RunDirectory(run.path / FINE_TUNING_DIRECTORY / f"{step_name}-{key.hex()[:16]}")
    result = _read_result(directory)
    devices.sync_hosts("fine-tuning result read")
    if result is None:
        result = train(directory)
        if devices.is_leader():
            arrays = flatten_dict(dict(result), sep="/")
            directory.write_arrays(FINE_TUNING_RESULT_FILE, arrays, fsync=True)
            (directory.path / CHECKPOINT_DIRECTORY).rmtree()
            for other in _list_results(run, step_name):
                if other.path != directory.path:
                    other.path.rmtree()
    return result


def find_result(run: RunDirectory, step_name: str) -> Arrays | None:
    """Returns the stored result of a step, under any key."""
    return next(filter(None, map(_read_result, _list_results(run, step_name))), None)


def restore_backbone(directory: RunDirectory) -> tuple[FineTunedBackbone, Encoder]:
    """Returns the stored run's. If its copy of the weights is damaged, it uses the original."""
    metadata = directory.load_metadata()
    assert metadata.fine_tuned
    try:
        return metadata.fine_tuned, serialization.load_encoder(directory, metadata)
    except UserError:
        for result in map(_read_result, _list_results(directory)):
            if result and hash_tensors(result["backbone"]) == metadata.encoder_hash:
                arguments = metadata.classifier_config, result["backbone"], metadata.encoder_hash
                return metadata.fine_tuned, build.build_encoder(*arguments)
        raise


def _list_results(run: RunDirectory, step_name: str = "[a-z]+") -> list[RunDirectory]:
    """Omits any other directory, which a user may have put there."""
    names = run.list_names(FINE_TUNING_DIRECTORY)
    matches = (x for x in names if re.fullmatch(f"{step_name}-[0-9a-f]{{16}}", x))
    return [RunDirectory(run.path / FINE_TUNING_DIRECTORY / name) for name in matches]


def _read_result(directory: RunDirectory) -> Arrays | None:
    arrays = directory.find_arrays(FINE_TUNING_RESULT_FILE)
    return None if arrays is None else unflatten_dict(arrays, sep="/")

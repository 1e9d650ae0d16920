"""Orbax checkpoints. They hold unsharded arrays, so they load on any number of devices."""

import contextlib
import logging
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from biat_tsc.methods.base import State
from biat_tsc.models.network import Weights
from biat_tsc.runs.migration import migrate_checkpoint_arrays
from biat_tsc.utils import devices, errors
from biat_tsc.utils.errors import RunInterrupted, TransientError, UserError
from biat_tsc.utils.paths import check_free_space, is_remote

MAX_TO_KEEP = 2  # The older one is the fallback if the latest is damaged.

log = logging.getLogger(__name__)


@dataclass
class Selection:
    """The state of model selection: the selected step, and the classifiers' weights at it."""

    step: int = 0
    validation_accuracy: float | None = None
    stale_count: int = 0  # The number of validations since `step`, for early stopping.
    classifiers: dict[str, Weights] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's contents, on the host."""

    step: int
    arrays: dict[str, np.ndarray]  # By their stored keys.
    selection: Selection
    attachments: Mapping[str, Any]  # Nested arrays that a pipeline stores beside the state.

    def build_state(self, shapes: State) -> State:
        """Returns the stored state, given a pytree of its shapes. Empty arrays are not stored."""

        def get_array(path: Any, leaf: Any) -> np.ndarray:
            return self.arrays[_format_key(path)] if leaf.size else np.zeros(leaf.shape, leaf.dtype)

        return jax.tree.map_with_path(get_array, shapes)


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """Orbax would pass `step` to the sync point, to which the loop passes a call count."""
        return False


class CheckpointStore:
    """Saves and loads a run's checkpoints. It is a context manager.

    All hosts must make the same calls. Each holds the whole state, so only the leader writes.
    Orbax is not told of the other hosts: after a failed write it would wait minutes at barriers.

    Args:
        directory: Holds one subdirectory for each step.
        read_only: Whether to leave `directory` unchanged. It must then exist.
    """

    def __init__(self, directory: epath.Path, read_only: bool = False):
        self.directory, self._is_writer = directory, devices.is_leader() and not read_only
        if read_only and not directory.exists():
            raise UserError(f"{directory.parent} holds no checkpoint yet.")
        processes = ocp.options.MultiprocessingOptions(active_processes={jax.process_index()})
        options = ocp.CheckpointManagerOptions(
            max_to_keep=MAX_TO_KEEP,
            read_only=not self._is_writer,
            create=False,
            cleanup_tmp_directories=self._is_writer,
            multiprocessing_options=processes,
        )
        with devices.run_on_leader_first(), _translate_errors(f"Cannot open {directory}"):
            if self._is_writer:  # Some Orbax releases reject `create` with `active_processes`.
                directory.mkdir(parents=True, exist_ok=True)
            self.manager = _Manager(directory, options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        # Any other exception may be local to this host, which must then not wait for the others.
        is_collective = exception_type in (None, RunInterrupted)
        barrier = devices.run_on_leader_first() if is_collective else contextlib.nullcontext()
        with barrier, self._translate_write_errors():
            self.manager.close()

    def save(
        self, step: int, state: State, selection: Selection, attachments: Mapping[str, Any] = {}
    ) -> Checkpoint:
        """Copies the arrays to the host, and writes them in the background.

        Raises:
            UserError: If an array is not finite, or if this or the previous write fails.
        """
        arrays = {_format_key(path): x for path, x in jax.tree.leaves_with_path(state) if x.size}
        arrays |= flatten_dict({"selected": selection.classifiers, **attachments}, sep="/")
        arrays = jax.device_get(arrays)
        for name, x in arrays.items():
            if not np.isfinite(x).all():
                raise UserError(
                    f"Training stopped at step {step}: {name} is not finite. "
                    "The last checkpoint is kept; try a lower optimizer.learning_rate."
                )
        record = {
            "step": selection.step,
            "validation_accuracy": selection.validation_accuracy,
            "stale": selection.stale_count,
        }
        if self._is_writer:
            self._write_step(step, arrays, record)
        return _parse_checkpoint(step, arrays, record)

    def _write_step(self, step: int, arrays: dict[str, np.ndarray], record: dict[str, Any]) -> None:
        contents = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(arrays),
            record=ocp.args.JsonSave({"selection": record, "checksum": _compute_checksum(arrays)}),
        )
        with self._translate_write_errors():
            self.manager.wait_until_finished()
            # Orbax would detect a full disk in a background thread, and print many tracebacks.
            required_bytes = sum(x.nbytes for x in arrays.values()) + 2**20
            if not is_remote(self.directory):
                check_free_space(Path(self.directory), required_bytes, "a checkpoint", "--workdir")
            self.manager.save(step, args=contents, force=True)

    def load_latest(self) -> Checkpoint | None:
        """Returns the latest intact checkpoint, if any. A writer renames later, damaged ones.

        Raises:
            UserError: If every checkpoint is damaged, or if the hosts read different steps.
        """
        with devices.run_on_leader_first():
            checkpoint = self._find_latest_intact()
        if not devices.is_equal_across_hosts(checkpoint.step if checkpoint else 0):
            raise TransientError(
                f"The hosts read different checkpoints in {self.directory}. All must share it."
            )
        return checkpoint

    def _find_latest_intact(self) -> Checkpoint | None:
        with _translate_errors(f"Cannot list {self.directory}"):
            self.manager.reload()  # The leader may have renamed some.
        steps = sorted(self.manager.all_steps(), reverse=True)
        for index, step in enumerate(steps):
            try:
                checkpoint = self._load_step(step)
            except Exception as error:  # Damage raises the errors of several libraries.
                if errors.is_transient(error):
                    with _translate_errors(f"Cannot read checkpoint {step} in {self.directory}"):
                        raise
                log.warning("Checkpoint %d is damaged (%s)", step, type(error).__name__)
                continue
            if index and self._is_writer:
                with self._translate_write_errors():
                    self._rename_damaged(steps[:index])
            return checkpoint
        if steps and devices.is_leader():  # Another host gets here only if the leader read one.
            raise UserError(
                f"Every checkpoint in {self.directory} is damaged. Move it away to start again."
            )
        return None

    def _load_step(self, step: int) -> Checkpoint:
        items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), record=ocp.args.JsonRestore())
        stored = self.manager.restore(step, args=items)
        arrays, record = stored["arrays"], stored["record"]
        if _compute_checksum(arrays) != record["checksum"]:
            raise ValueError("The arrays do not match their checksum.")
        return _parse_checkpoint(step, migrate_checkpoint_arrays(arrays), record["selection"])

    def _rename_damaged(self, steps: list[int]) -> None:
        for step in steps:
            destination = self.directory / f"damaged-{step}.old"
            destination.rmtree(missing_ok=True)
            (self.directory / str(step)).rename(destination)
        self.manager.reload()

    def _translate_write_errors(self) -> contextlib.AbstractContextManager[None]:
        prefix = f"Cannot write a checkpoint to {self.directory}"
        return _translate_errors(prefix, " Earlier ones are intact.")


@contextlib.contextmanager
def _translate_errors(prefix: str, suffix: str = "") -> Iterator[None]:
    """Re-raises any exception as this package's permanent or transient error, in one line."""
    try:
        yield
    except Exception as error:  # TensorStore reports a full disk as a ValueError.
        reason = str(error).partition(" [")[0].rstrip(".")
        raise errors.get_error_type(error)(f"{prefix}: {reason}.{suffix}") from error


def _parse_checkpoint(step: int, arrays: dict[str, Any], record: dict[str, Any]) -> Checkpoint:
    attachments = unflatten_dict(arrays, sep="/")
    del attachments["state"]
    classifiers = attachments.pop("selected", {})
    values = record["step"], record["validation_accuracy"], record["stale"]
    return Checkpoint(step, arrays, Selection(*values, classifiers), attachments)


def _format_key(path: Any) -> str:
    return "state/" + jax.tree_util.keystr(path, simple=True, separator="/")


def _compute_checksum(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, checksum)
    return checksum

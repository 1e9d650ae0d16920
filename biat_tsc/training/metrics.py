"""Writes a run's metrics to metrics.jsonl and to TensorBoard events."""

import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from clu import metrics

from biat_tsc.runs.directory import EVENTS_PREFIX, METRICS_FILE, RunDirectory
from biat_tsc.utils import devices
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.paths import annotate_write_errors, is_remote
from biat_tsc.utils.plugins import block_import

# tensorboardX would spend seconds importing these, for one type annotation and for its uploads.
with block_import("torch"), block_import("boto3"), block_import("google.cloud.storage"):
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary

FLUSH_INTERVAL_SECONDS = 10  # A flush rewrites the files, since cloud storage cannot append.


class MetricWriter:
    """Averages the steps' logs and records them. It is a context manager; only the leader writes.

    Args:
        directory: The run's directory.
        start_step: The step from which the run resumes. Later stored records are discarded.
    """

    def __init__(self, directory: RunDirectory, start_step: int):
        self._directory = directory
        self._records = [x for x in directory.load_metrics() if x["step"] <= start_step]
        self._pending: list[dict[str, jax.Array]] = []
        # tensorboardX's own uploads would end the run at the first failure.
        self._staging = tempfile.TemporaryDirectory() if is_remote(directory.path) else None
        prefix = f"{self._staging.name if self._staging else directory.path}/{EVENTS_PREFIX}"
        # SummaryWriter's thread would die on a full disk, and the run would then hang.
        self._events = EventsWriter(prefix, f".{start_step}") if devices.is_leader() else None
        # This makes TensorBoard discard the steps that a killed run took after its checkpoint.
        self._write_event(start_step + 1, session_log=SessionLog(status=SessionLog.START))
        self._record_time = self._flush_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.flush()
        if self._events:
            with annotate_write_errors(self._directory.path):
                self._events.close()
        if self._staging:
            self._staging.cleanup()

    def add(self, logs: dict[str, jax.Array]) -> None:
        """Buffers a step's values on the device, since reading them now would block."""
        self._pending.append(logs)

    def pop_means(self, step: int) -> dict[str, float]:
        """Returns the means over the buffered steps, the last of which is `step`, and their rate.

        Raises:
            UserError: If a value is not finite. It names the first such step and its terms.
        """
        pending, self._pending = self._pending, []
        terms = {name: np.array([logs[name] for logs in pending]) for name in pending[0]}
        # Shape (terms, steps).
        is_finite = np.array([np.isfinite(x).reshape(len(x), -1).all(1) for x in terms.values()])
        if not is_finite.all():
            index = int(is_finite.all(0).argmin())
            names = ", ".join(itertools.compress(terms, ~is_finite[:, index]))
            raise UserError(
                f"Training stopped at step {step - len(pending) + index + 1}: the loss is not "
                f"finite in {names}. The last checkpoint is kept; "
                "try a lower optimizer.learning_rate."
            )
        rate = len(pending) / (time.monotonic() - self._record_time)
        return {k: float(_compute_mean(x)) for k, x in terms.items()} | {"steps_per_second": rate}

    def record_scalars(self, step: int, values: dict[str, Any]) -> None:
        """Adds a line to metrics.jsonl and an event. The files are flushed periodically."""
        self._records.append({"step": step, **values})
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write_event(step, summary=Summary(value=scalars))
        self._record_time = time.monotonic()
        if self._record_time - self._flush_time > FLUSH_INTERVAL_SECONDS:
            self.flush()

    def format_loss(self) -> str:
        """Returns the latest recorded cross-entropy, for the progress bar."""
        loss = self._records[-1].get("cross_entropy") if self._records else None
        return "" if loss is None else f"cross_entropy={loss:.3f}"

    def flush(self) -> None:
        if self._events:
            with annotate_write_errors(self._directory.path):
                self._events.flush()
            for file in Path(self._staging.name).iterdir() if self._staging else ():
                self._directory.write(file.name, file.read_bytes())
            lines = (json.dumps(record) + "\n" for record in self._records)
            self._directory.write(METRICS_FILE, "".join(lines))
        self._flush_time = time.monotonic()

    def _write_event(self, step: int, **contents: Any) -> None:
        if self._events:
            with annotate_write_errors(self._directory.path):
                self._events.write_event(Event(step=step, wall_time=time.time(), **contents))


@jax.jit
def _compute_mean(values: jax.Array) -> jax.Array:
    return metrics.Average.from_model_output(values).compute()

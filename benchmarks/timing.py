"""The entry point of a measured subprocess, and the timer that all implementations use."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

ROUND_COUNT = 3


def dispatch_task(tasks: dict[str, Any]) -> None:
    """Runs the command line `TASK ARGUMENTS_AS_JSON`, and prints the result as JSON."""
    print(json.dumps(tasks[sys.argv[1]](**json.loads(sys.argv[2]))))


def time_calls(
    call: Callable[[], Any], wait: Callable[[], Any], seconds: float, brief: bool = False
) -> dict[str, Any]:
    """Returns the median duration of `call` as `seconds`, with the details of the measurement.

    Args:
        call: It may only enqueue its work.
        wait: Blocks until the enqueued work is done.
        seconds: The approximate total duration of the timed rounds.
        brief: Whether to warm up with a single call, for calls that take many seconds.
    """

    def time_round(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return time.perf_counter() - start

    count, start = 1, time.perf_counter()
    time_round(1)  # The first call compiles, or at least loads its kernels.
    if not brief:
        time_round(1)  # The second may capture a graph.
        while time_round(count) < seconds / ROUND_COUNT / 2:
            count *= 2
    result: dict[str, Any] = {"warm_up_seconds": time.perf_counter() - start}
    rounds: list[float] = []
    with record_gpu_utilization(result):
        while not rounds or (len(rounds) < ROUND_COUNT and sum(rounds) < seconds):
            rounds.append(time_round(count))
    per_call = [duration / count for duration in rounds]
    return result | {
        "seconds": statistics.median(per_call),
        "rounds": per_call,
        "calls_a_round": count,
    }


@contextlib.contextmanager
def record_gpu_utilization(result: dict[str, Any]) -> Iterator[None]:
    """Adds the GPU's utilization to `result` as `busy`, if the process has a GPU."""
    if not (gpu := os.environ.get("CUDA_VISIBLE_DEVICES")):
        yield
        return
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with subprocess.Popen(["nvidia-smi", f"--id={gpu}", *query], stdout=subprocess.PIPE) as smi:
        try:
            yield
        finally:
            smi.terminate()
        if samples := [int(word) for word in smi.communicate()[0].split() if word.isdigit()]:
            result["busy"] = statistics.mean(samples) / 100

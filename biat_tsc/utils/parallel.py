"""Thread pools, and limits on BLAS threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from threadpoolctl import threadpool_limits


def get_cpu_count() -> int:
    """Returns the number of CPUs that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def limit_blas_threads() -> threadpool_limits:
    """Returns a context that limits the BLAS libraries loaded so far to one thread.

    BLAS threads synchronize at every column. On small matrices that gains nothing on an idle
    machine, and turns 20 ms into seconds when another process is busy.
    """
    return threadpool_limits(1, "blas")


def run_with_one_lapack_thread[Result](function: Callable[..., Result], *args: Any) -> Result:
    """Runs a jitted `function` to completion within `limit_blas_threads`."""
    import jax
    import scipy.linalg  # noqa: F401 - XLA would load its LAPACK only after the limit was set.

    with limit_blas_threads():
        return jax.block_until_ready(function(*args))


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Iterator[Result]:
    """Maps `function` over `items` on threads, in order, at most `2 * worker_count` items ahead."""
    executor = ThreadPoolExecutor(worker_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)

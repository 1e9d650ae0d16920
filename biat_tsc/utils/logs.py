"""Logging and progress bars on standard error."""

import itertools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm import tqdm


def create_progress_bar(description: str, **options: Any) -> tqdm:
    """Returns a tqdm bar. It refreshes rarely when redirected, since a file keeps every update."""
    return tqdm(desc=description, mininterval=0.1 if sys.stderr.isatty() else 10, **options)


def configure_logging(level: int) -> None:
    """Shows this package's records from `level` up, and other packages' warnings."""
    handler = logging.StreamHandler()  # Orbax logs routine events as absl warnings.
    handler.addFilter(lambda record: record.name != "absl" or record.levelno >= logging.ERROR)
    logging.getLogger().addHandler(handler)
    logging.getLogger("biat_tsc").setLevel(level)


def track_progress[Item](
    items: Iterable[Item],
    description: str,
    total: int,
    unit: str,
    initial: int = 0,
    get_postfix: Callable[[], str] = str,
    disable: bool = False,
) -> Iterator[Item]:
    """Yields `items` under a progress bar that starts once the first has been processed.

    The first item usually waits for a compilation, which would inflate the estimated time.
    """
    iterator = iter(items)
    yield from itertools.islice(iterator, 1)
    options = {"total": total, "unit": unit, "initial": initial + 1, "disable": disable}
    with create_progress_bar(description, **options) as bar:
        for item in iterator:
            try:
                yield item
            finally:  # The consumer may leave the loop after its last item.
                bar.set_postfix_str(get_postfix(), refresh=False)
                bar.update()

"""Compares what runs claim (verdict, estimate, interval, acceptance) with their true accuracy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.table import format_table

MIN_GOOD_ACCURACY, MIN_ACCEPTED_COUNT = 80, 20


class RunScore(NamedTuple):
    """Accuracies are in percent. Annotated images count in them, but not as accepted."""

    accuracy: float
    estimate: float
    interval: tuple[float, float]
    verdict: str
    accepted_count: int
    correct_count: int  # Of the accepted images.

    def format_cells(self) -> list[str]:
        accepted = f"{self.accepted_count:,}"
        if self.accepted_count:
            accepted += f" ({100 * self.correct_count / self.accepted_count:.1f})"
        estimate = "{:.0f} ({:.0f}–{:.0f})".format(self.estimate, *self.interval)
        return [f"{self.accuracy:.1f}", estimate, self.verdict, accepted]


def summarize_runs(scores: Sequence[RunScore]) -> str:
    good = [x for x in scores if x.verdict == "good"]
    precisions = [
        100 * x.correct_count / x.accepted_count
        for x in scores
        if x.accepted_count >= MIN_ACCEPTED_COUNT
    ]
    accepted_count = max(sum(x.accepted_count for x in scores), 1)
    values = {
        "runs": len(scores),
        f"good, but under {MIN_GOOD_ACCURACY}": sum(x.accuracy < MIN_GOOD_ACCURACY for x in good),
        "accepted images that are right": 100
        * sum(x.correct_count for x in scores)
        / accepted_count,
        f"the same, in the worst run with {MIN_ACCEPTED_COUNT} or more": min(
            precisions, default=np.nan
        ),
        "intervals that hold the accuracy": sum(
            x.interval[0] <= x.accuracy <= x.interval[1] for x in scores
        ),
        "mean width of a good run's": np.mean([np.ptp(x.interval) for x in good] or [np.nan]),
    }
    return format_table(["", "value"], ([name, f"{x:.3g}"] for name, x in values.items()))

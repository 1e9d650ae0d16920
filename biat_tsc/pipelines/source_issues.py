"""Reports the source's wrong labels: source_issues.csv, and the note that points to it."""

import io
import logging

import numpy as np

from biat_tsc.features.extraction import FeatureSplits
from biat_tsc.labelers.label_noise import SCORE_THRESHOLD, SourceIssues
from biat_tsc.runs.archive import archive_file
from biat_tsc.runs.directory import SOURCE_ISSUES_FILE, RunDirectory, encode_text
from biat_tsc.runs.predictions import write_table

COLUMNS = ("path", "label", "suggested_label", "score")

log = logging.getLogger(__name__)


def describe_source_issues(issues: SourceIssues | None) -> list[str]:
    """Returns a note for results.json, unless no label is flagged."""
    if not issues or not (flagged_count := np.sum(issues.scores > SCORE_THRESHOLD)):
        return []
    return [
        f"Some source labels are probably wrong ({flagged_count:,} of {len(issues.scores):,}), and "
        f"the labeler left out {issues.is_excluded.sum():,} of them. {SOURCE_ISSUES_FILE} lists "
        "them first."
    ]


def write_source_issues(
    directory: RunDirectory, issues: SourceIssues, splits: FeatureSplits
) -> None:
    """Writes a row for each source sample, by descending score, and logs the note."""
    names, labels, classes = splits.source.names, splits.source.labels, splits.classes
    rows = (
        (names[n], classes[labels[n]], classes[issues.suggested_labels[n]], float(issues.scores[n]))
        for n in np.argsort(-issues.scores, kind="stable")
    )
    write_table(COLUMNS, rows, text := io.StringIO())
    table = encode_text(text.getvalue())
    if directory.read_optional(SOURCE_ISSUES_FILE) not in (None, table):  # It may hold edits.
        path = archive_file(directory, SOURCE_ISSUES_FILE)
        log.info("The previous %s differs, and is archived as %s.", SOURCE_ISSUES_FILE, path)
    directory.write(SOURCE_ISSUES_FILE, table)
    for note in describe_source_issues(issues):
        log.warning("%s", note)

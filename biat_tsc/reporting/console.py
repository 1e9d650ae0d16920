"""The summary of a run that `adapt` prints. It imports no JAX."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from biat_tsc.data.names import has_embedding_suffix
from biat_tsc.runs.predictions import REVIEW, format_status_counts
from biat_tsc.utils.paths import is_remote


def format_summary(results: Mapping[str, Any], workdir: str, file_names: Sequence[str]) -> str:
    """Returns the verdict, the counts, the paths to open and the next command.

    Args:
        results: The contents of results.json, with a verdict.
        workdir: The run's directory, as the user spelled it.
        file_names: The files in it to point to.
    """
    counts, target = results["statuses"], results["target"]
    unreadable = f"; {len(results['unreadable']):,} unreadable" if results["unreadable"] else ""
    lines = [
        f"Verdict: {results['verdict']}",
        *(f"- {reason}" for reason in results["reasons"]),
        f"Images: {format_status_counts(counts)}; {results['answers']:,} annotated{unreadable}",
    ]
    if new_images := results.get("new_images"):
        lines += _describe_models(new_images)
    if (accuracy := results["accuracy"]) is not None:
        test_count = results["images"]["test"]
        lines.append(f"Measured accuracy: {accuracy:.1f}% on {test_count:,} labeled test images")
    lines += [f"Open: {workdir.rstrip('/')}/{name}" for name in file_names]
    if counts[REVIEW] and not target.startswith("tfds:"):
        # The labeling page needs image files and a local run directory.
        command = "suggest" if has_embedding_suffix(target) or is_remote(workdir) else "label"
        lines.append(f"Next: biat-tsc {command} --workdir={shlex.quote(workdir)}")
    return "\n".join(lines)


def _describe_models(new_images: Mapping[str, Any]) -> Iterator[str]:
    for name, model in new_images["models"].items():
        cost = f"{model['megabytes']:,.0f} MB"
        if fraction := model["vlm_fraction"]:
            cost += f"; the slower SigLIP runs on {fraction:.0%} of the images"
        default = ", the default" * (
            name == new_images["default"] and len(new_images["models"]) > 1
        )
        accuracy = model["estimated_accuracy"]
        yield f"New images: about {accuracy:.0f}% right with --model={name} ({cost}){default}"

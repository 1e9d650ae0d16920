"""Whole runs: `train` for the papers' methods, and `adapt` for labelers."""

from ml_collections import ConfigDict

from biat_tsc import methods
from biat_tsc.pipelines import adapt, train
from biat_tsc.pipelines.results import Outcome
from biat_tsc.pipelines.run import StaleInputsError
from biat_tsc.runs.directory import RunDirectory


def run_pipeline(config: ConfigDict, directory: RunDirectory) -> Outcome:
    """Runs `adapt` if `config.method` is a labeler or has one as its teacher, or else `train`."""
    uses_labeler = methods.is_labeler(methods.get_sections(config.method)[0])
    pipeline = adapt.adapt if uses_labeler else train.train
    try:
        return pipeline(config, directory)
    except StaleInputsError:  # The run exists now, so the second attempt reads it under its lock.
        return pipeline(config, directory)

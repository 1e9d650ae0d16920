"""Runs the commands of docs/deployment.md on small models."""

import shlex
from pathlib import Path

from biat_tsc.main import run
from tests.helpers import format_flags, read_code_blocks

FIELDS = {"model.backbone": "small", "data.resize": 8, "data.crop": 8, "num_steps": 150}
FIELDS |= {"batch_size": 16, "model.large_teacher": False, "report": False}


def add_vlm(vlm_directory):
    return FIELDS | {"model.large_teacher": True, "model.large_teacher_weights": vlm_directory}


def list_manual_commands(heading):
    """Returns the arguments of each command under `heading`, and writes its CSV as classes.csv."""
    blocks = dict(read_code_blocks(heading))
    if "csv" in blocks:
        Path("classes.csv").write_text(blocks["csv"])
    return [shlex.split(line)[1:] for line in blocks["sh"].splitlines()]


def run_command(arguments, fields):
    assert run([*arguments, *format_flags(fields) * (arguments[0] == "adapt")]) == 0

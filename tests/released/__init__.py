"""Runs and exports that earlier releases wrote. write_archive.py describes the archives."""

import json
import tarfile
from pathlib import Path

DIRECTORY = Path(__file__).parent
# The commits whose archive write_archive.py wrote, oldest first. The last wrote format 3, and
# the others format 2.
FORMAT_2_RELEASES = ("450dad5", "76665f1", "edba30f")
RELEASES = (*FORMAT_2_RELEASES, "c0b2034")


def extract_archive(name, directory):
    with tarfile.open(DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


def read_command(directory, run_name):
    """The command line that wrote a run, for use in the extracted `directory`."""
    return json.loads((directory / "commands.json").read_text())[run_name]

"""Installs the wheel as a user would, with no pins and no extras, and runs the default `adapt`.

`make test` runs this apart from pytest, because it downloads packages and pretrained weights. It is
the only check of tokenizers 1.x, which transformers excludes from the test environment.
"""

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from biat_tsc.features.vlm import REPOSITORY
from biat_tsc.models import siglip
from biat_tsc.models.hub import resolve_file
from biat_tsc.models.siglip import tokenize_texts
from tests.helpers import CLASSES, ROOT, read_csv_by_stem, write_domains

IMAGES_PER_CLASS = 4
TEXTS = ["this is a photo of Desk Lamp.", "crème brûlée 青い猫 2", "", "truncated " * 100]
TOKENIZE = """
import json, sys
from biat_tsc.models.siglip import tokenize_texts
print(json.dumps(tokenize_texts(*json.load(sys.stdin))))
"""


def run_command(directory, *arguments, stdin=None):
    """Returns the standard output of a command that cannot import from the checkout."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["BIAT_TSC_CACHE"] = str(directory / "cache")
    options = {"cwd": directory, "env": environment, "stdout": subprocess.PIPE, "text": True}
    return subprocess.run(arguments, input=stdin, check=True, **options).stdout


def install_wheel(directory):
    """Returns the `bin` directory of a new virtual environment that holds the wheel."""
    pip = sys.executable, "-m", "pip", "--quiet"
    run_command(directory, *pip, "wheel", "--no-deps", "--wheel-dir=dist", ROOT)
    [wheel] = directory.glob("dist/*.whl")
    venv.create(directory / "venv", symlinks=True)
    run_command(directory, *pip, "--python=venv/bin/python", "install", "--no-compile", wheel)
    return directory / "venv/bin"


def check_default_adapt(directory, command):
    write_domains(directory, IMAGES_PER_CLASS)
    run_command(directory, command, "adapt", "day", "night", "--workdir=run")

    labels = {
        name: row["label"]
        for name, row in read_csv_by_stem(directory / "run/predictions.csv").items()
    }
    expected = {f"{name}{index}": name for name in CLASSES for index in range(IMAGES_PER_CLASS)}
    assert labels == expected, labels
    assert json.loads((directory / "run/config.json").read_text())["model"]["large_teacher"]
    assert (directory / "run/report.html").is_file()


def check_token_ids(directory, python):
    """The wheel's tokenizers must give the IDs that the test environment's gives."""
    arguments = str(resolve_file(REPOSITORY, "tokenizer.json")), TEXTS, siglip.SEQUENCE_LENGTH
    token_ids = json.loads(
        run_command(directory, python, "-c", TOKENIZE, stdin=json.dumps(arguments))
    )
    assert token_ids == tokenize_texts(*arguments), token_ids
    assert {len(row) for row in token_ids} == {siglip.SEQUENCE_LENGTH}


def main():
    with tempfile.TemporaryDirectory(prefix="biat_tsc-wheel-") as name:
        directory = Path(name)
        bin_directory = install_wheel(directory)
        check_default_adapt(directory, bin_directory / "biat-tsc")
        check_token_ids(directory, bin_directory / "python")
    print("The installed wheel ran the default `adapt`.")


if __name__ == "__main__":
    main()

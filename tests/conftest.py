"""Every test gets a private cache, no network, and one CPU device unless it starts a process."""

import contextlib
import os
import shutil
import tempfile

import numpy as np
import pytest

from tests import helpers

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The tests compile many programs and run them briefly. Unoptimized code compiles 7 times faster.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_opt_preset=FAST_COMPILE"
)
if "PYTEST_XDIST_WORKER" not in os.environ:  # Workers inherit it, and share compiled programs.
    _cache = tempfile.TemporaryDirectory(prefix="biat_tsc-tests-")
    os.environ["BIAT_TSC_CACHE"] = _cache.name


@pytest.fixture(scope="session")
def domains_root(tmp_path_factory):
    """A read-only directory with the domains `day/` and `night/`."""
    return helpers.write_domains(tmp_path_factory.mktemp("domains"))


@pytest.fixture(scope="session")
def shared_project(tmp_path_factory):
    """A read-only directory with `day/`, `night/` and the `run/` of `adapt` between them."""
    root = helpers.write_open_set_domains(tmp_path_factory.mktemp("project"))
    with contextlib.chdir(root):
        helpers.run_adapt()
    return root


@pytest.fixture
def project(shared_project, tmp_path, monkeypatch):
    """A writable copy of `shared_project`, as the current directory."""
    from biat_tsc.runs.directory import WORKING_DIRECTORY_FILE

    root = shutil.copytree(shared_project, tmp_path / "project")
    config_path = root / "run/config.json"
    config_path.write_text(config_path.read_text().replace(str(shared_project), str(root)))
    (root / "run" / WORKING_DIRECTORY_FILE).write_text(str(root))
    monkeypatch.chdir(root)
    return root


@pytest.fixture(scope="module")
def vlm_directory(tmp_path_factory):
    """A SigLIP with no blocks and random weights."""
    import jax
    import safetensors.numpy
    import tokenizers

    from biat_tsc.models import siglip
    from biat_tsc.models.weights import to_torch

    directory, words = tmp_path_factory.mktemp("siglip"), ["</s>", "<unk>", *helpers.CLASSES]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(directory / "tokenizer.json"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(siglip, "TEXT_BLOCK_COUNT", 0)
        patch.setattr(siglip, "VOCABULARY_SIZE", len(words))
        patch.setattr(siglip.SigLIP, "stages", ("embeddings", "pool"))
        tensors = {}
        for tower, x in (
            (siglip.SigLIP(), np.zeros((1, 224, 224, 3), "f")),
            (siglip.TextTower(), np.zeros((1, siglip.SEQUENCE_LENGTH), "i")),
        ):
            tensors |= to_torch(jax.jit(tower.init, static_argnums=2)(jax.random.key(0), x, False))
        safetensors.numpy.save_file(tensors, directory / "model.safetensors")
        yield directory

"""Hugging Face revisions, against a fake hub whose main branch moves."""

import re
import shutil

import pytest
import safetensors.numpy

from biat_tsc import UserError, api, load_config, models
from biat_tsc.features.build import build_encoder
from biat_tsc.features.vlm import REPOSITORY as VLM_REPOSITORY
from biat_tsc.models.hub import resolve_file
from tests.helpers import make_tiny_config

WEIGHTS_FILE = "model.safetensors"
FIRST_COMMIT, SECOND_COMMIT = "1" * 40, "2" * 40
DEFAULT_REPOSITORIES = [
    entry.weights for entry in models._BUILT_IN.values() if "/" in entry.weights
]


class FakeHub:
    """Replaces `hf_hub_download`, and writes the same cache layout."""

    def __init__(self, cache_directory):
        self.cache_directory = cache_directory
        self.main_commit, self.contents_by_commit, self.is_reachable = FIRST_COMMIT, {}, True

    def download(self, repository, name, revision="main"):
        if not self.is_reachable:
            raise ConnectionError(repository)
        commit = self.main_commit if revision == "main" else revision
        directory = self.cache_directory / f"models--{repository.replace('/', '--')}"
        (file := directory / "snapshots" / commit / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(self.contents_by_commit.get(commit, b""))
        if revision == "main":
            (directory / "refs").mkdir(exist_ok=True)
            (directory / "refs/main").write_text(commit)
        return str(file)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path / "hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(hub.cache_directory))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", hub.download)
    return hub


@pytest.mark.parametrize("repository", [*DEFAULT_REPOSITORIES, VLM_REPOSITORY])
def test_a_default_model_is_pinned_to_a_commit(repository, hub):
    hub.download(repository, WEIGHTS_FILE)
    file = resolve_file(repository, WEIGHTS_FILE)
    assert re.fullmatch("[0-9a-f]{40}", file.parent.name) and file.parent.name != hub.main_commit

    hub.is_reachable = False
    assert resolve_file(repository, WEIGHTS_FILE) == file


def test_a_cache_of_another_commit_still_works_offline(hub):
    cached_file = hub.download(VLM_REPOSITORY, WEIGHTS_FILE)
    hub.is_reachable = False
    assert str(resolve_file(VLM_REPOSITORY, WEIGHTS_FILE)) == cached_file
    with pytest.raises(UserError, match=SECOND_COMMIT):
        resolve_file(f"{VLM_REPOSITORY}@{SECOND_COMMIT}", WEIGHTS_FILE)


def test_a_new_host_resumes_with_the_runs_commit_after_main_moves(hub, domains_root, tmp_path):
    tensors = build_encoder(make_tiny_config(domains_root, model__freeze="all")).tensors
    for scale, commit in enumerate([FIRST_COMMIT, SECOND_COMMIT], start=1):
        scaled_tensors = {name: scale * value for name, value in tensors.items()}
        hub.contents_by_commit[commit] = safetensors.numpy.save(scaled_tensors)
    fields = {"model__weights": "owner/model", "model__freeze": "all"}
    fields |= {"model__bundle_frozen": False}
    workdir = tmp_path / "run"
    first_results = api.train(make_tiny_config(domains_root, num_steps=1, **fields), workdir)

    hub.main_commit = SECOND_COMMIT
    shutil.rmtree(hub.cache_directory)
    results = api.train(make_tiny_config(domains_root, num_steps=2, **fields), workdir)
    assert (results["step"], results["weights_hash"]) == (2, first_results["weights_hash"])

    shutil.rmtree(hub.cache_directory)
    assert api.evaluate(workdir)["weights"] == f"owner/model@{FIRST_COMMIT}"
    assert load_config(workdir / "config.json").model.weights == f"owner/model@{FIRST_COMMIT}"

import json
from unittest.mock import MagicMock

import pytest
from huggingface_hub import constants, errors

from stateline.errors import ModelLoadError
from stateline.loading import hub
from stateline.loading.files import ModelFiles

NAME = "someone/tiny"
COMMIT = "0123456789" * 4


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder of a model whose config alone is cached in `tmp_path`, with no network."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--someone--tiny"
    folder = repository / "snapshots" / COMMIT
    folder.mkdir(parents=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return folder


def test_a_cached_model_opens_offline(tmp_path, snapshot):
    (snapshot / "pytorch_model.bin").touch()
    files = ModelFiles.open(NAME, download_dir=str(tmp_path))
    assert files.config == {"model_type": "llama"}
    assert [path.name for path in files.weight_files("auto")] == ["pytorch_model.bin"]


def test_what_is_not_cached_is_explained_offline(tmp_path, snapshot):
    with pytest.raises(ModelLoadError, match=r"isn't fully cached.*HF_HUB_OFFLINE"):
        ModelFiles.open("someone/other", download_dir=str(tmp_path))
    files = ModelFiles.open(NAME, download_dir=str(tmp_path))
    with pytest.raises(ModelLoadError, match=r"isn't fully cached.*HF_HUB_OFFLINE"):
        files.weight_files("auto")


def test_one_copy_of_the_weights_is_downloaded_from_the_same_commit(
    tmp_path, snapshot, monkeypatch
):
    index = json.dumps({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}})
    wanted = {"model.safetensors.index.json": index, "a.safetensors": "", "b.safetensors": ""}
    published = wanted | {"consolidated.safetensors": "", "pytorch_model.bin": ""}

    def download(name, filename, revision, cache_dir):
        assert (name, revision, cache_dir) == (NAME, COMMIT, str(tmp_path))
        if filename not in published:
            raise errors.RemoteEntryNotFoundError("404", response=MagicMock())
        (snapshot / filename).write_text(published[filename])

    monkeypatch.setattr(hub, "hf_hub_download", download)
    ModelFiles.open(NAME, download_dir=str(tmp_path)).weight_files("auto")
    assert {path.name for path in snapshot.iterdir()} == {"config.json", *wanted}


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError("403", response=MagicMock()), "is gated.*HF_TOKEN"),
        (errors.RepositoryNotFoundError("404", response=MagicMock()), "Check the spelling"),
        (errors.RevisionNotFoundError("404", response=MagicMock()), "has no revision 'v9'"),
        (OSError(28, "No space left on device"), "No space left on device.*has room"),
    ],
)
def test_a_failed_download_names_the_remedy(monkeypatch, error, message):
    monkeypatch.setattr(hub, "snapshot_download", MagicMock(side_effect=error))
    with pytest.raises(ModelLoadError, match=message):
        ModelFiles.open(NAME, revision="v9")


@pytest.mark.hub
def test_opening_a_hub_model_fetches_no_weights(tmp_path):
    files = ModelFiles.open("HuggingFaceTB/SmolLM2-135M-Instruct", download_dir=str(tmp_path))
    assert files.config["architectures"] == ["LlamaForCausalLM"]
    assert (files.folder / "tokenizer.json").is_file()
    assert {path.suffix for path in files.folder.rglob("*")} <= {".json", ".txt", ".jinja"}


@pytest.mark.hub
def test_a_format_that_the_hub_model_lacks_is_named():
    files = ModelFiles.open("HuggingFaceTB/SmolLM2-135M-Instruct")
    with pytest.raises(ModelLoadError, match="no weights for load_format='pt'"):
        files.weight_files("pt")

import json
import shutil
from unittest.mock import MagicMock

import pytest
from huggingface_hub import constants, errors

from stateline.config.arguments import check_arguments
from stateline.errors import ModelLoadError
from stateline.frontend.tokenization.tokenizer_files import load_tokenizer
from stateline.loading import hub
from stateline.loading.files import ModelFiles
from tests.frontend.tiny_tokenizers import BOS, CHAT_TEMPLATE, write_byte_tokenizer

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


def list_in_repository(snapshot, *uncached):
    """Writes the listing that the hub's client caches, of the snapshot's files and these."""
    if not hasattr(errors, "IncompleteSnapshotError"):
        pytest.skip("this huggingface_hub caches no listing")
    names = [*uncached, *(path.name for path in snapshot.iterdir())]
    listing = {"format_version": 1, "files": {name: {"size": 1, "blob_id": "0"} for name in names}}
    trees = snapshot.parents[1] / "trees"
    trees.mkdir()
    (trees / f"{COMMIT}.json").write_text(json.dumps(listing))


def open_with_tokenizer(cache):
    files = ModelFiles.open(NAME, download_dir=str(cache))
    return files, load_tokenizer(check_arguments(NAME, {}), files)


def test_redundant_files_need_not_be_cached(tmp_path, snapshot):
    write_byte_tokenizer(snapshot)
    (snapshot / "model.safetensors").touch()
    redundant = ["vocab.json", "merges.txt", "tokenizer.model", "chat_template.json"]
    list_in_repository(snapshot, *redundant, "pytorch_model.bin.index.json")
    files, tokenizer = open_with_tokenizer(tmp_path)
    assert tokenizer.encode("hi", add_special_tokens=True) == [BOS, *b"hi"]
    assert tokenizer.pretrained.chat_template == CHAT_TEMPLATE
    assert files.weight_files("auto") == [snapshot / "model.safetensors"]
    assert files.snapshot.fetch("preprocessor_config.json") is None


@pytest.mark.parametrize(
    "name",
    ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"],
)
def test_a_file_that_changes_the_output_must_be_cached(tmp_path, snapshot, name):
    (write_byte_tokenizer(snapshot) / name).unlink(missing_ok=True)
    list_in_repository(snapshot, name)
    with pytest.raises(ModelLoadError, match=f"isn't fully cached: it needs {name}"):
        _ = open_with_tokenizer(tmp_path)[0].generation_config


def test_a_config_that_is_not_cached_is_not_called_absent(tmp_path, snapshot):
    list_in_repository(snapshot)
    (snapshot / "config.json").unlink()
    with pytest.raises(ModelLoadError, match="isn't fully cached"):
        _ = ModelFiles.open(NAME, download_dir=str(tmp_path)).config


@pytest.mark.parametrize("offline", [False, True])
def test_a_rank_reads_the_weights_from_its_own_cache(tmp_path, snapshot, monkeypatch, offline):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    files = ModelFiles.open(NAME)  # the engine's, which it sends to its ranks
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "rank"))
    own = tmp_path / "rank" / snapshot.relative_to(tmp_path)
    own.mkdir(parents=True)
    published = {"model.safetensors.index.json": '{"weight_map": {"x": "a"}}', "a": ""}

    def download(name, filename, revision, cache_dir):
        if filename not in published:
            raise errors.RemoteEntryNotFoundError("404", response=MagicMock())
        (own / filename).write_text(published[filename])
        return str(own / filename)

    if offline:
        for filename in published:
            download(NAME, filename, COMMIT, None)
    else:
        monkeypatch.setattr(hub, "hf_hub_download", download)
    assert files.weight_files("auto") == [own / "a"]


def test_a_damaged_cached_file_is_named_with_the_command_that_replaces_it(tmp_path, snapshot):
    file = write_byte_tokenizer(snapshot) / "tokenizer.json"
    file.write_bytes(file.read_bytes()[:200])
    command = (
        f"hf download {NAME} tokenizer.json --revision {COMMIT} --cache-dir {tmp_path} --force"
    )
    with pytest.raises(ModelLoadError, match=f"tokenizer.json is not valid JSON.*{command}"):
        open_with_tokenizer(tmp_path)


@pytest.mark.parametrize("has_config", [False, True])
def test_a_repository_with_only_gguf_is_named(tmp_path, snapshot, monkeypatch, has_config):
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: ["README.md", "Q4/tiny.gguf"])
    files = ModelFiles.open(NAME, download_dir=str(tmp_path))
    if not has_config:
        shutil.rmtree(snapshot)  # with no small file to download, the client makes no folder
    with pytest.raises(ModelLoadError, match=f"{NAME} is in GGUF"):
        load_tokenizer(check_arguments(NAME, {}), files)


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
        return str(snapshot / filename)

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

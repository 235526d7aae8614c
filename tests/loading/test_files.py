import json
import math
import subprocess
import sys

import pytest

from stateline import LLM, ModelLoadError
from stateline.loading.files import ModelFiles


def folder_with(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return ModelFiles.open(str(folder))


def index_of(*shards):
    return json.dumps({"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}})


@pytest.mark.parametrize("infinity", ["Infinity", '{"__float__": "Infinity"}'])
def test_both_spellings_of_infinity_load(tmp_path, infinity):
    files = folder_with(tmp_path, {"config.json": f'{{"time_step_limit": [0.0, {infinity}]}}'})
    assert files.config == {"time_step_limit": [0.0, math.inf]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_loads(tmp_path, encoding):
    files = folder_with(tmp_path, {"config.json": '{\r\n"name": "é"\r\n}'.encode(encoding)})
    assert files.config == {"name": "é"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"a": 1,\n}', "config.json is not valid JSON .*line [23]"),
        ("", "config.json is not valid JSON"),
        (b'{"a": "\xe9"}', "config.json is not valid JSON"),
        ("version https://git-lfs.github.com/spec/v1\n", "config.json is a Git LFS pointer"),
        ("[1]", "config.json must hold a JSON object"),
    ],
)
def test_a_broken_config_is_named(tmp_path, content, message):
    with pytest.raises(ModelLoadError, match=message):
        _ = folder_with(tmp_path, {"config.json": content}).config


def test_a_tokenizer_folder_opens_without_a_config(tmp_path):
    files = folder_with(tmp_path, {"tokenizer.json": "{}"})
    assert files.folder == tmp_path
    assert files.generation_config == {}
    with pytest.raises(ModelLoadError, match=r"has no config\.json"):
        _ = files.config


def test_the_generation_config_is_read(tmp_path):
    files = folder_with(tmp_path, {"generation_config.json": '{"eos_token_id": [2, 7]}'})
    assert files.generation_config == {"eos_token_id": [2, 7]}


def test_the_home_folder_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "model").mkdir()
    assert ModelFiles.open("~/model").folder == tmp_path / "model"


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ModelLoadError, match="Give the folder"):
        ModelFiles.open(str(tmp_path / "model.safetensors"))


def test_a_gguf_file_is_named(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for name in (tmp_path / "model.gguf", "someone/tiny-GGUF:Q4_K_M"):
        with pytest.raises(ModelLoadError, match=r"is in GGUF.*safetensors model"):
            LLM(name)


@pytest.mark.parametrize("beside", [{}, {"config.json": '{"model_type": "llama"}'}])
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tiny.Q8_0.gguf": "GGUF"}, "is in GGUF"),
        (
            {"adapter_config.json": '{"base_model_name_or_path": "someone/base"}'},
            "is an adapter for someone/base.*merge_and_unload",
        ),
    ],
)
def test_a_folder_in_another_format_is_named(tmp_path, files, beside, message):
    opened = folder_with(tmp_path, files | beside)
    with pytest.raises(ModelLoadError, match=message):
        LLM(tmp_path)
    with pytest.raises(ModelLoadError, match=message):
        opened.weight_files("auto")


@pytest.mark.parametrize(
    ("processor", "expected"), [('{"image_processor": {"age": "new"}}', "new"), ("{}", "old")]
)
def test_the_newer_format_of_image_processor_wins(tmp_path, processor, expected):
    files = {"preprocessor_config.json": '{"age": "old"}', "processor_config.json": processor}
    assert folder_with(tmp_path, files).image_processor_config == {"age": expected}


def test_shards_without_their_index_are_named(tmp_path):
    with pytest.raises(ModelLoadError, match="but not the index"):
        folder_with(tmp_path, {"model-00001-of-00002.safetensors": ""}).weight_files("auto")


def test_a_broken_link_is_not_taken_for_an_absent_file(tmp_path):
    (tmp_path / "generation_config.json").symlink_to("../../blobs/0")
    with pytest.raises(ModelLoadError, match=r"is a link to \.\./\.\./blobs/0, which is missing"):
        _ = ModelFiles.open(str(tmp_path)).generation_config


@pytest.mark.parametrize("name", ["", "/no/such/folder", "./missing", "two words"])
def test_a_mistyped_path_is_not_taken_for_a_hub_name(name):
    with pytest.raises(ModelLoadError, match="neither a folder nor a hub name"):
        ModelFiles.open(name)


@pytest.mark.parametrize(
    ("load_format", "expected"),
    [
        ("auto", ["a.safetensors", "b.safetensors"]),
        ("safetensors", ["a.safetensors", "b.safetensors"]),
        ("pt", ["pytorch_model.bin"]),
    ],
)
def test_one_copy_of_the_weights_is_chosen(tmp_path, load_format, expected):
    names = ["a.safetensors", "b.safetensors", "consolidated.safetensors", "pytorch_model.bin"]
    index = index_of("b.safetensors", "a.safetensors", "b.safetensors")
    files = folder_with(
        tmp_path, dict.fromkeys(names, "") | {"model.safetensors.index.json": index}
    )
    assert [path.name for path in files.weight_files(load_format)] == expected


def test_the_format_asked_for_is_the_only_one_tried(tmp_path):
    files = folder_with(tmp_path, {"pytorch_model.bin": ""})
    with pytest.raises(ModelLoadError, match=r"no weights for load_format='safetensors'.*dummy"):
        files.weight_files("safetensors")


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (index_of("a.safetensors", "b.safetensors"), "lacks 1 of the 2 files.*b.safetensors"),
        (index_of("../a.safetensors"), "not a file in the model's folder"),
        (index_of("/a.safetensors"), "not a file in the model's folder"),
        (index_of(3), "not a file in the model's folder"),
        ("{}", "has no weight_map"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, index, message):
    files = folder_with(tmp_path, {"model.safetensors.index.json": index, "a.safetensors": ""})
    with pytest.raises(ModelLoadError, match=message):
        files.weight_files("auto")


def test_opening_files_imports_neither_torch_nor_transformers():
    code = (
        f"import sys; sys.path = {sys.path!r}; import stateline.loading.files; "
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

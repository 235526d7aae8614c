import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stateline import LLM, InvalidArgumentError, ModelLoadError, SamplingParams
from tests.checkpoints import edit_config, random_prompts
from tests.engine.parity import assert_matches_oracle, make_llm, scored
from tests.frontend.tiny_model import TINY, tokens_that_end
from tests.frontend.tiny_tokenizers import EOS, write_byte_tokenizer
from tests.loading.test_leftovers import write_shards


def folder_with(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def start(folder, files, **arguments):
    """The files are beside a sound config, unless they replace it."""
    return make_llm(folder_with(folder, {"config.json": json.dumps(TINY)} | files), **arguments)


def assert_loads_as(source, folder, **arguments):
    llm = make_llm(folder, **arguments)
    assert_matches_oracle(source, llm.generate(random_prompts(9), scored(1), use_tqdm=False))


def index_of(*shards):
    return json.dumps({"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}})


@pytest.mark.parametrize("infinity", ["Infinity", '{"__float__": "Infinity"}'])
def test_both_spellings_of_infinity_load(checkpoint, tmp_path, infinity):
    folder = shutil.copytree(checkpoint("mamba2"), tmp_path / "model")
    config = edit_config(folder, time_step_limit=[0.0, "here"]) / "config.json"
    config.write_text(config.read_text().replace('"here"', infinity))
    assert_loads_as(checkpoint("mamba2"), folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(tmp_path, encoding):
    config = '{\r\n"architectures": ["Modèle"]\r\n}'.encode(encoding)
    with pytest.raises(ModelLoadError, match="doesn't run Modèle"):
        start(tmp_path, {"config.json": config})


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
        start(tmp_path, {"config.json": content})


def test_a_tokenizer_folder_opens_without_a_config(checkpoint, tmp_path):
    llm = LLM(checkpoint("llama"), write_byte_tokenizer(tmp_path), device="cpu")
    assert llm.get_tokenizer().eos_token_id == EOS
    with pytest.raises(ModelLoadError, match=r"has no config\.json"):
        LLM(tmp_path)


def test_the_generation_config_is_read_if_there_is_one(tmp_path):
    llm = start(tmp_path, {}, load_format="dummy")
    assert llm.get_default_sampling_params() == SamplingParams()
    files = {"generation_config.json": '{"eos_token_id": [2, 7]}'}
    assert tokens_that_end(start(tmp_path, files, load_format="dummy"), range(9)) == {2, 7}


def test_the_home_folder_is_expanded(checkpoint, monkeypatch):
    folder = checkpoint("llama")
    monkeypatch.setenv("HOME", str(folder.parent))
    assert_loads_as(folder, f"~/{folder.name}")


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ModelLoadError, match="Give the folder"):
        LLM(tmp_path / "model.safetensors")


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
    folder_with(tmp_path, files | beside)
    with pytest.raises(ModelLoadError, match=message):
        LLM(tmp_path)
    with pytest.raises(ModelLoadError, match=message):
        start(tmp_path, files)


@pytest.mark.parametrize(
    ("processor", "read"),
    [('{"image_processor": {"image_std": [0, 1, 1]}}', "image_std"), ("{}", "do_pad")],
)
def test_the_newer_format_of_image_processor_wins(checkpoint, tmp_path, processor, read):
    """Each file has a setting that can't be followed, so the refusal says which was read."""
    files = {"preprocessor_config.json": '{"do_pad": false}', "processor_config.json": processor}
    folder = folder_with(shutil.copytree(checkpoint("mllama"), tmp_path / "model"), files)
    with pytest.raises(ModelLoadError, match=read):
        make_llm(folder)


def test_shards_without_their_index_are_named(tmp_path):
    with pytest.raises(ModelLoadError, match="but not the index"):
        start(tmp_path, {"model-00001-of-00002.safetensors": ""})


def test_a_broken_link_is_not_taken_for_an_absent_file(tmp_path):
    (tmp_path / "generation_config.json").symlink_to("../../blobs/0")
    with pytest.raises(ModelLoadError, match=r"is a link to \.\./\.\./blobs/0, which is missing"):
        start(tmp_path, {}, load_format="dummy")


@pytest.mark.parametrize("name", ["/no/such/folder", "./missing", "two words"])
def test_a_mistyped_path_is_not_taken_for_a_hub_name(name):
    with pytest.raises(ModelLoadError, match="neither a folder nor a hub name"):
        LLM(name)


def test_an_empty_name_is_not_taken_for_the_current_folder():
    with pytest.raises(InvalidArgumentError, match="model must be a non-empty string"):
        LLM("")


@pytest.mark.parametrize("load_format", ["auto", "safetensors", "pt"])
def test_one_copy_of_the_weights_is_chosen(checkpoint, tmp_path, load_format):
    """The other copies hold another model, so reading one would be an error or a wrong answer."""
    source = checkpoint("llama")
    shutil.copy(source / "config.json", tmp_path)
    right = load_file(source / "model.safetensors")
    wrong = {name: -tensor for name, tensor in right.items()}
    pickled, sharded = (right, wrong) if load_format == "pt" else (wrong, right)
    torch.save(pickled, tmp_path / "pytorch_model.bin")
    save_file(wrong, tmp_path / "consolidated.safetensors")
    write_shards(tmp_path, sharded, shards=2)
    assert_loads_as(source, tmp_path, load_format=load_format)


def test_the_format_asked_for_is_the_only_one_tried(tmp_path):
    with pytest.raises(ModelLoadError, match=r"no weights for load_format='safetensors'.*dummy"):
        start(tmp_path, {"pytorch_model.bin": ""}, load_format="safetensors")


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
    with pytest.raises(ModelLoadError, match=message):
        start(tmp_path, {"model.safetensors.index.json": index, "a.safetensors": ""})

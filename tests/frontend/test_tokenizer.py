import json

import pytest

from stateline import ModelLoadError
from tests.frontend.tiny_model import encode, forcing, llm_in, tokens_that_end
from tests.frontend.tiny_tokenizers import (
    BOS,
    END_OF_TURN,
    EOS,
    write_byte_tokenizer,
    write_sentencepiece,
)


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.model.v3"])
def test_a_bare_sentencepiece_file_encodes_as_sentencepiece_does(tmp_path, name):
    reference = write_sentencepiece(tmp_path / name)
    llm, text = llm_in(tmp_path), "the quick fox\n  said 🦊"
    assert encode(llm, text) == reference.encode(text, add_bos=True)
    assert tokens_that_end(llm, range(5)) == {reference.eos_id()}
    assert llm.generate("a", forcing(reference.piece_to_id("[INST]")))[0].outputs[0].text == ""


def test_a_bare_tokenizer_json_is_read_as_written(tmp_path):
    write_byte_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    assert encode(llm_in(tmp_path), "hi") == [BOS, *b"hi"]


def test_another_folder_can_supply_the_tokenizer(tmp_path):
    other = write_byte_tokenizer(tmp_path / "other")
    assert llm_in(tmp_path, tokenizer=other).get_tokenizer().eos_token_id == EOS


def test_a_native_mamba_checkpoint_uses_gpt_neox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where a folder of that name stands in for the hub
    write_byte_tokenizer(tmp_path / "EleutherAI" / "gpt-neox-20b")
    assert (
        llm_in(tmp_path, {"d_model": 64, "ssm_cfg": {"layer": "Mamba2"}})
        .get_tokenizer()
        .eos_token_id
        == EOS
    )


def test_missing_files_name_the_remedy(tmp_path):
    with pytest.raises(ModelLoadError, match=r"no tokenizer files.*skip_tokenizer_init"):
        llm_in(tmp_path)


def test_a_truncated_file_names_the_remedy(tmp_path):
    file = write_byte_tokenizer(tmp_path) / "tokenizer.json"
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(ModelLoadError, match=r"Can't load the tokenizer.*tokenizer="):
        llm_in(tmp_path)


def test_a_folders_own_code_is_never_run(tmp_path):
    file = write_byte_tokenizer(tmp_path) / "tokenizer_config.json"
    remote = {"auto_map": {"AutoTokenizer": [None, "custom.Custom"]}}
    file.write_text(json.dumps(json.loads(file.read_text()) | remote))
    (tmp_path / "custom.py").write_text("raise SystemExit('the code ran')")
    assert llm_in(tmp_path, trust_remote_code=True).get_tokenizer().eos_token_id == EOS


@pytest.mark.parametrize(
    ("configured", "expected"),
    [
        (None, {EOS}),
        (END_OF_TURN, {EOS, END_OF_TURN}),
        ([EOS, END_OF_TURN], {EOS, END_OF_TURN}),
        (ord("#"), {EOS}),
        ([-1, 256], {EOS}),
    ],
)
def test_eos_is_the_tokenizers_and_the_configs_special_ids(tmp_path, configured, expected):
    config = {"model_type": "any", "eos_token_id": configured}
    llm = llm_in(write_byte_tokenizer(tmp_path), config, vocab_size=256)
    assert tokens_that_end(llm, [0, ord("#"), BOS, EOS, END_OF_TURN]) == expected


def test_a_lone_space_is_ordinary_text_and_so_no_eos(tmp_path):
    space = write_sentencepiece(tmp_path / "tokenizer.model").piece_to_id("▁")
    llm = llm_in(tmp_path, {"model_type": "any", "eos_token_id": space})
    assert llm.generate("a", forcing(space, max_tokens=2))[0].outputs[0].text == "  "


def test_without_a_tokenizer_the_configs_are_trusted(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3, 999]}')
    llm = llm_in(tmp_path, {"eos_token_id": 2}, skip_tokenizer_init=True)
    assert tokens_that_end(llm, range(5)) == {2, 3}


def test_a_tokenizer_loads_beside_a_config_that_transformers_would_reject(tmp_path):
    write_byte_tokenizer(tmp_path)
    config = {"model_type": "minimind", "num_hidden_layers": 2, "layer_types": ["linear", "full"]}
    llm = llm_in(tmp_path, config, hf_overrides={"layer_types": None})
    assert encode(llm, "hi") == [BOS, *b"hi"]

import json

import pytest

from stateline import ModelLoadError
from stateline.frontend.generation_config import find_eos_token_ids
from tests.frontend.tiny_tokenizers import (
    BOS,
    END_OF_TURN,
    EOS,
    load_from,
    write_byte_tokenizer,
    write_sentencepiece,
)


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.model.v3"])
def test_a_bare_sentencepiece_file_encodes_as_sentencepiece_does(tmp_path, name):
    reference = write_sentencepiece(tmp_path / name)
    tokenizer = load_from(tmp_path)
    text = "the quick fox\n  said 🦊"
    assert tokenizer.encode(text, add_special_tokens=True) == reference.encode(text, add_bos=True)
    assert tokenizer.eos_token_id == reference.eos_id()
    assert not tokenizer.is_ordinary_text(reference.piece_to_id("[INST]"))


def test_a_bare_tokenizer_json_is_read_as_written(tmp_path):
    write_byte_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    assert load_from(tmp_path).encode("hi", add_special_tokens=True) == [BOS, *b"hi"]


def test_another_folder_can_supply_the_tokenizer(tmp_path):
    other = write_byte_tokenizer(tmp_path / "other")
    assert load_from(tmp_path, tokenizer=other).eos_token_id == EOS


def test_a_native_mamba_checkpoint_uses_gpt_neox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where a folder of that name stands in for the hub
    write_byte_tokenizer(tmp_path / "EleutherAI" / "gpt-neox-20b")
    assert load_from(tmp_path, {"d_model": 64, "ssm_cfg": {"layer": "Mamba2"}}).eos_token_id == EOS


def test_missing_files_name_the_remedy(tmp_path):
    with pytest.raises(ModelLoadError, match=r"no tokenizer files.*skip_tokenizer_init"):
        load_from(tmp_path)


def test_a_truncated_file_names_the_remedy(tmp_path):
    file = write_byte_tokenizer(tmp_path) / "tokenizer.json"
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(ModelLoadError, match=r"Can't load the tokenizer.*tokenizer="):
        load_from(tmp_path)


def test_a_folders_own_code_is_never_run(tmp_path):
    file = write_byte_tokenizer(tmp_path) / "tokenizer_config.json"
    remote = {"auto_map": {"AutoTokenizer": [None, "custom.Custom"]}}
    file.write_text(json.dumps(json.loads(file.read_text()) | remote))
    (tmp_path / "custom.py").write_text("raise SystemExit('the code ran')")
    assert load_from(tmp_path, trust_remote_code=True).eos_token_id == EOS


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
def test_eos_is_the_tokenizers_and_the_configs_special_ids(byte_tokenizer, configured, expected):
    assert find_eos_token_ids([{}, {"eos_token_id": configured}], byte_tokenizer, 256) == expected


def test_a_lone_space_is_ordinary_text(piece_tokenizer):
    assert piece_tokenizer.is_ordinary_text(piece_tokenizer.backend.token_to_id("▁"))


def test_without_a_tokenizer_the_configs_are_trusted():
    assert find_eos_token_ids([{"eos_token_id": 2}, {"eos_token_id": [3, 999]}], None, 256) == {
        2,
        3,
    }


def test_a_tokenizer_loads_beside_a_config_that_transformers_would_reject(tmp_path):
    write_byte_tokenizer(tmp_path)
    config = {"model_type": "minimind", "num_hidden_layers": 2, "layer_types": ["linear", "full"]}
    assert load_from(tmp_path, config).encode("hi", add_special_tokens=True) == [BOS, *b"hi"]

"""Each key of generation_config.json is obeyed, reported or refused, or changes no answer."""

import json

import pytest
from transformers import GenerationConfig

from stateline import InvalidArgumentError, ModelLoadError, SamplingParams
from tests.frontend.tiny_model import llm_in, tokens_that_end
from tests.frontend.tiny_tokenizers import train_chat_tokenizer, write_byte_tokenizer

OBEYED = [
    ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
    ({"do_sample": True, "temperature": 0.6}, {"temperature": 0.6}),
    ({"top_p": 0.9, "top_k": 5, "min_p": 0.1}, {"top_p": 0.9, "top_k": 5, "min_p": 0.1}),
    ({"repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
    ({"presence_penalty": 1.5}, {"presence_penalty": 1.5}),
    ({"max_new_tokens": 9, "min_new_tokens": 3}, {"max_tokens": 9, "min_tokens": 3}),
    ({"min_new_tokens": 30}, {"max_tokens": 30, "min_tokens": 30}),
    ({"num_return_sequences": 2}, {"n": 2}),
    ({"stop_strings": ["\n\n"]}, {"stop": ["\n\n"]}),
    ({"suppress_tokens": [3, 9999]}, {"logit_bias": {3: -100}}),
    ({"bad_words_ids": [[3], [4]], "eos_token_id": 4}, {"logit_bias": {3: -100}}),
    ({"sequence_bias": [[[3], 2.5]]}, {"logit_bias": {3: 2.5}}),
]
REPORTED = {
    "num_beams": 4, "penalty_alpha": 0.6, "dola_layers": "high", "constraints": [1],
    "force_words_ids": [[1]], "no_repeat_ngram_size": 3, "encoder_no_repeat_ngram_size": 3,
    "encoder_repetition_penalty": 2, "min_length": 5, "max_length": 20, "typical_p": 0.5,
    "top_h": 0.4, "epsilon_cutoff": 0.1, "eta_cutoff": 0.1, "guidance_scale": 2,
    "forced_eos_token_id": 2, "exponential_decay_length_penalty": [5, 1.1],
    "begin_suppress_tokens": [1], "bad_words_ids": [[1, 2]], "sequence_bias": [[[1, 2], 1.0]],
}  # fmt: skip
REFUSED = {"watermarking_config": {"bias": 2.0}, "token_healing": True, "max_time": 5.0}
# Parts of the names of keys for beams, special tokens, speed and what `generate` returns.
ELSEWHERE = (
    "beam", "diversity_penalty", "length_penalty", "early_stopping", "_token_id", "assistant",
    "lookbehind", "lookup", "matching_ngram", "speculation", "mtp", "cache", "compile", "batching",
    "low_memory", "chunk_size", "output_", "return_dict", "renormalize", "invalid_values",
    "version", "_from_model_config",
)  # fmt: skip


@pytest.fixture(scope="module")
def llm_with(tmp_path_factory):
    folder = write_byte_tokenizer(tmp_path_factory.mktemp("settings"))

    def start(settings):
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return llm_in(folder)

    return start


def test_every_key_of_transformers_is_accounted_for():
    known = {*REPORTED, *REFUSED, *(key for settings, _ in OBEYED for key in settings)}
    others = GenerationConfig().to_dict().keys() - known
    assert not [key for key in others if not any(part in key for part in ELSEWHERE)]


@pytest.mark.parametrize(("settings", "expected"), OBEYED)
def test_settings_are_obeyed(llm_with, caplog, settings, expected):
    assert llm_with(settings).get_default_sampling_params() == SamplingParams(**expected)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("key", REPORTED)
def test_rules_of_search_get_a_warning(llm_with, caplog, key):
    assert llm_with({key: REPORTED[key]}).get_default_sampling_params() == SamplingParams()
    assert f"{key}={REPORTED[key]}" in caplog.text


@pytest.mark.parametrize(
    ("key", "value"), [*REFUSED.items(), ("do_sample", "no"), ("bad_words_ids", ["a"])]
)
def test_other_settings_are_refused_by_name(llm_with, key, value):
    with pytest.raises(ModelLoadError, match=rf"generation_config\.json.*{key}"):
        llm_with({key: value}).generate("Hi")


def test_an_added_token_that_isnt_special_can_be_an_eos(tmp_path):
    tokenizer = train_chat_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    tag, letter = tokenizer.convert_tokens_to_ids(["</tool_call>", "a"])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [tag, letter]}))
    assert tokens_that_end(llm_in(tmp_path), [tag, letter]) == {tag}


def test_the_generation_config_can_be_replaced_and_overridden(tmp_path, caplog):
    folder, other = write_byte_tokenizer(tmp_path / "model"), tmp_path
    own = {"do_sample": False, "top_k": 5, "eos_token_id": 300}
    (folder / "generation_config.json").write_text(json.dumps(own))
    with pytest.raises(InvalidArgumentError, match=r"a folder with a generation_config\.json"):
        llm_in(folder, generation_config=other)
    (other / "generation_config.json").write_text('{"top_p": 0.5}')

    def defaults(**arguments):
        return llm_in(folder, **arguments).get_default_sampling_params()

    assert defaults(generation_config=other) == SamplingParams(top_p=0.5)
    warmer = defaults(override_generation_config={"temperature": 0.7, "temprature": 1})
    assert warmer == SamplingParams(temperature=0.7, top_k=5)
    assert "temprature has no effect" in caplog.text
    neutral = llm_in(folder, generation_config="vllm")
    assert neutral.get_default_sampling_params() == SamplingParams()
    assert tokens_that_end(neutral, [300, 301]) == {300}

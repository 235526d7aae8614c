"""Each key of generation_config.json is obeyed, reported or refused, or changes no answer."""

import pytest
from transformers import GenerationConfig

from stateline import ModelLoadError, SamplingParams
from stateline.frontend.generation_config import (
    default_sampling_params,
    find_eos_token_ids,
    over_defaults,
    warn_of_unapplied_settings,
)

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


def test_every_key_of_transformers_is_accounted_for():
    known = {*REPORTED, *REFUSED, *(key for settings, _ in OBEYED for key in settings)}
    others = GenerationConfig().to_dict().keys() - known
    assert not [key for key in others if not any(part in key for part in ELSEWHERE)]


@pytest.mark.parametrize(("settings", "expected"), OBEYED)
def test_settings_are_obeyed(byte_tokenizer, caplog, settings, expected):
    assert default_sampling_params(settings, 256, byte_tokenizer) == SamplingParams(**expected)
    warn_of_unapplied_settings(settings, {}, 128, byte_tokenizer)
    assert not caplog.messages


@pytest.mark.parametrize("key", REPORTED)
def test_rules_of_search_get_a_warning(byte_tokenizer, caplog, key):
    settings = {key: REPORTED[key]}
    warn_of_unapplied_settings(settings, {}, 128, byte_tokenizer)
    assert f"{key}={REPORTED[key]}" in caplog.text
    assert default_sampling_params(settings, 256, byte_tokenizer) == SamplingParams()


@pytest.mark.parametrize(
    ("key", "value"), [*REFUSED.items(), ("do_sample", "no"), ("bad_words_ids", ["a"])]
)
def test_other_settings_are_refused_by_name(key, value):
    with pytest.raises(ModelLoadError, match=rf"generation_config\.json.*{key}"):
        default_sampling_params({key: value}, 256, None)


def test_a_default_gives_way_to_the_request():
    defaults = SamplingParams(min_tokens=10, stop="\n", logit_bias={1: -100, 2: -100})
    assert over_defaults(defaults, stop="", logit_bias={}) == defaults
    assert over_defaults(defaults, max_tokens=2, stop=".", logit_bias={2: 1}) == SamplingParams(
        min_tokens=2, max_tokens=2, stop=".", logit_bias={1: -100, 2: 1}
    )


def test_an_added_token_that_isnt_special_can_be_an_eos(chat_tokenizer):
    tag, letter = map(chat_tokenizer.backend.token_to_id, ["</tool_call>", "a"])
    assert find_eos_token_ids([{"eos_token_id": [tag, letter]}], chat_tokenizer, 999) == {tag}

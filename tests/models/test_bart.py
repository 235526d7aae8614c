"""BART beyond the suite: its configs, and the published weights."""

import math
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from stateline import LLM, SamplingParams
from tests.checkpoints import random_prompts
from tests.encoders import bart_oracle, write_bart
from tests.engine.parity import assert_matches, make_llm, scored
from tests.internals import build
from tests.models.configs import assert_refused

ARTICLES = [
    "The town council voted on Tuesday to rebuild the harbour wall, which was breached twice "
    "during last winter's storms. The work will cost 4.2 million pounds and take eighteen months. "
    "Fishermen welcomed the decision, but said that closing the east quay during construction "
    "would force them to land their catch twenty miles away. The council has promised to pay for "
    "the extra fuel. Work begins in March.",
    "Astronomers have found water vapour around a planet 120 light years from Earth. The planet "
    "is twice the size of ours, and circles a cool red star once every month. The team, which "
    "used a space telescope, warned that the finding is no evidence of life.",
]


@pytest.mark.slow
@pytest.mark.hub
def test_greedy_summaries_equal_those_of_transformers():
    from transformers import BartForConditionalGeneration

    name = "facebook/bart-large-cnn"
    llm = LLM(name, dtype="float32", max_num_seqs=2, kv_cache_memory_bytes=2**29)
    results = llm.generate(ARTICLES, SamplingParams(temperature=0, max_tokens=80))
    tokenizer = llm.get_tokenizer()
    del llm

    oracle = BartForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    greedy = {"num_beams": 1, "no_repeat_ngram_size": 0, "min_length": 0, "max_length": 82}
    oracle.generation_config.update(**greedy, forced_eos_token_id=None)
    for article, result in zip(ARTICLES, results, strict=True):
        (expected,) = oracle.generate(**tokenizer(article, return_tensors="pt")).tolist()
        (output,) = result.outputs
        assert result.prompt_token_ids + output.token_ids == expected
        assert output.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert output.finish_reason == "stop"


def test_a_checkpoint_saved_without_its_head(checkpoint, tmp_path):
    """As facebook/bart-base is. The head is the embedding, so nothing is missing."""
    from transformers import BartModel

    BartModel.from_pretrained(checkpoint("bart")).save_pretrained(tmp_path)
    (prompt,) = random_prompts(20)
    (result,) = make_llm(tmp_path).generate(prompt, scored(5), use_tqdm=False)
    assert_matches(partial(bart_oracle, checkpoint("bart"), prompt), result)


def test_dummy_weights_run_when_cut_short(checkpoint):
    llm = make_llm(checkpoint("bart"), load_format="dummy", hf_overrides={"num_hidden_layers": 1})
    (result,) = llm.generate({"prompt_token_ids": [5, 6]}, scored(2), False)
    assert math.isfinite(result.outputs[0].cumulative_logprob)


def test_each_stacks_own_depth_wins_over_a_stored_num_hidden_layers():
    config = {"model_type": "bart", "num_hidden_layers": 12, "decoder_layers": 6}
    decoder = build(config).decoder
    assert (len(decoder.encoder.blocks), len(decoder.blocks)) == (12 * 2, 1 + 6 * 3)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("activation_function", "relu"),
        ("tie_word_embeddings", False),
        ("normalize_before", True),
        ("static_position_embeddings", True),
        ("decoder_attention_heads", 7),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(key, value):
    assert_refused({"model_type": "bart", key: value}, key)


def test_a_stored_logit_bias_counts_and_an_absent_one_is_zero(tmp_path):
    def first_token():
        (result,) = make_llm(tmp_path).generate(random_prompts(5), scored(1), use_tqdm=False)
        return result.outputs[0].token_ids[0]

    path = write_bart(tmp_path) / "model.safetensors"
    tensors, unbiased = load_file(path), first_token()
    bias = tensors.pop("final_logits_bias")
    save_file(tensors, path)
    assert first_token() == unbiased
    bias[0, unbiased - 1] = 50
    save_file(tensors | {"final_logits_bias": bias}, path)
    assert first_token() == unbiased - 1

"""Mllama beyond the suite: other engines' faults, its own image token, and its configs."""

import math
from functools import partial

import pytest

from tests.checkpoints import VOCAB_SIZE
from tests.encoders import IMAGE, mllama_oracle, picture, write_mllama
from tests.engine.parity import FAST_PATHS, assert_matches, make_llm, scored
from tests.internals import build, summary
from tests.models.configs import assert_refused

MLLAMA = {"model_type": "mllama"}


def prompt(token_ids, *images):
    return {"prompt_token_ids": token_ids, "multi_modal_data": {"image": list(images)}}


def check(llm, folder, prompts):
    for given, result in zip(prompts, llm.generate(prompts, scored(4), False), strict=True):
        assert_matches(partial(mllama_oracle, folder, given), result)


@pytest.mark.parametrize("path", FAST_PATHS)
def test_a_text_request_ahead_of_an_image_request(checkpoint, path):
    prompts = [prompt([5, 6, 7]), prompt([IMAGE, 5, 6, 7], picture(30, 20)), prompt([8])]
    check(make_llm(checkpoint("mllama"), path), checkpoint("mllama"), prompts)


@pytest.mark.parametrize("budget", [1, 2])
@pytest.mark.parametrize("path", FAST_PATHS)
def test_chunks_may_cut_anywhere_among_images(checkpoint, path, budget):
    given = prompt([IMAGE, 5, 6, IMAGE, 7, 8], picture(10, 10), picture(40, 9, seed=1))
    llm = make_llm(checkpoint("mllama"), path, max_num_batched_tokens=budget)
    check(llm, checkpoint("mllama"), [given])


def test_an_image_changes_what_follows_it_and_nothing_before(checkpoint):
    prompts = [prompt([5, 6, 7, IMAGE, 8], picture(20, 20, seed)) for seed in (0, 1)]
    llm = make_llm(checkpoint("mllama"))
    one, other = (llm.generate(given, scored(1), False)[0].prompt_logprobs for given in prompts)
    assert one[:4] == other[:4]
    assert abs(one[4][8].logprob - other[4][8].logprob) > 0.01


@pytest.mark.parametrize("path", FAST_PATHS)
def test_an_image_token_beyond_the_head_is_impossible_and_unpenalised(tmp_path, path):
    folder = write_mllama(tmp_path, image_token=VOCAB_SIZE)
    given = prompt([5, VOCAB_SIZE, 6], picture(30, 20))
    (result,) = make_llm(folder, path).generate(given, scored(1, repetition_penalty=1.5), False)
    expected = mllama_oracle(folder, given, [5, VOCAB_SIZE])[1, 6].item()
    assert result.prompt_logprobs[1][VOCAB_SIZE].logprob == -math.inf
    assert result.prompt_logprobs[2][6].logprob == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("layers", "images"), [(1, 0), (2, 1)])
def test_dummy_weights_run_when_cut_short(checkpoint, layers, images):
    overrides = {"num_hidden_layers": layers}
    llm = make_llm(checkpoint("mllama"), load_format="dummy", hf_overrides=overrides)
    given = prompt([IMAGE] * images + [5], *[picture(30, 20)] * images)
    (result,) = llm.generate(given, scored(2), False)
    assert math.isfinite(result.outputs[0].cumulative_logprob)


def test_absent_keys_take_the_defaults_of_transformers():
    from transformers import MllamaConfig

    spelled_out = MllamaConfig().to_dict()
    assert summary(MLLAMA) == summary(spelled_out)
    assert build(MLLAMA).decoder.encoder.config == build(spelled_out).decoder.encoder.config


def test_a_nested_override_keeps_the_rest_of_its_section():
    config = MLLAMA | {"text_config": {"vocab_size": 128_255}}
    decoder = build(config, {"text_config": {"num_hidden_layers": 2}}).decoder
    assert (len(decoder.blocks), decoder.vocab_size) == (4, 128_255)


@pytest.mark.parametrize("section", ["text_config", "vision_config"])
def test_a_mistyped_nested_override_is_refused(section):
    assert_refused(
        MLLAMA,
        f"hf_overrides sets {section}.num_layers,",
        {section: {"num_layers": 2, "eos_token_id": 1}},
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text_config": {"sliding_window": -1}}, "text_config.sliding_window"),
        ({"text_config": {"tie_word_embeddings": True}}, "tied head"),
        ({"vision_config": {"hidden_act": "quick_gelu"}}, "vision_config.hidden_act"),
        ({"vision_config": {"supported_aspect_ratios": [[1, 1]]}}, "supported_aspect_ratios"),
        ({"vision_config": {"num_hidden_layers": 4}}, "intermediate_layers_indices"),
        ({"vision_config": {"vision_output_dim": 1280}}, "vision_output_dim must be 7680"),
        ({"vision_config": {"image_size": 450}}, "not a multiple of patch_size"),
        ({"image_token_index": 128_264}, "beyond the embedding"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(changes, message):
    assert_refused(MLLAMA | changes, message)

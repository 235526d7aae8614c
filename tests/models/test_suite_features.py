"""Every architecture against its oracle with reuse and speculation, alone and together."""

from functools import partial

import pytest
import torch

from tests.engine.parity import (
    FAST_PATHS,
    FEW_TOKENS,
    ON_GPU,
    TRITON,
    assert_matches,
    counters,
    draft_model,
    make_llm,
    ngrams,
    scored,
)
from tests.families import families
from tests.internals import engine_of, preempt_at, submit

pytestmark = pytest.mark.parametrize("kind", families())

# A model that drafts for itself is right, except where a penalty that it doesn't know decides.
PENALISED = {"presence_penalty": 1.0, "repetition_penalty": 2.0}


def speculation(method, folder):
    return {"ngram": ngrams(), "draft_model": draft_model(folder), None: None}[method]


def continued(prompt, result, tail):
    """The next turn: the prompt, its answer and some more."""
    token_ids = {"prompt_token_ids": result.prompt_token_ids + result.outputs[0].token_ids + tail}
    if result.encoder_prompt_token_ids:
        source = {"prompt_token_ids": result.encoder_prompt_token_ids}
        return {"encoder_prompt": source, "decoder_prompt": token_ids}
    return prompt | token_ids


@pytest.fixture
def converse(checkpoint, kind):
    """Two turns of several prompts, held to the oracle. Returns the second turn's results."""
    family = families()[kind]

    def generate(llm, prompts, tokens, tolerance):
        options = [FEW_TOKENS, PENALISED, FEW_TOKENS][: len(prompts)]
        params = [scored(tokens, prompt_logprobs=None, **each) for each in options]
        results = llm.generate(prompts, params, use_tqdm=False)
        for prompt, result in zip(prompts, results, strict=True):
            assert_matches(partial(family.oracle, checkpoint(kind), prompt), result, tolerance)
        return results

    def two_turns(llm, lengths=(41, 9, 20), tokens=21, tolerance=1e-3):
        prompts = family.prompts(*lengths)
        results = generate(llm, prompts, tokens, tolerance)
        later = [continued(*turn, [8, 9, 5]) for turn in zip(prompts, results, strict=True)]
        return generate(llm, later, tokens // 2, tolerance)

    return two_turns


def assert_some_drafts_were_accepted(llm):
    counted = counters(llm)
    assert 0 < counted["spec_decode_num_accepted_tokens"] <= counted["spec_decode_num_draft_tokens"]


def slow_on_the_cpu(path):
    return pytest.param(*path.values, id=path.id, marks=path.marks or pytest.mark.slow)


@pytest.mark.parametrize("path", [slow_on_the_cpu(path) for path in FAST_PATHS[:2]])
@pytest.mark.parametrize("method", [None, "ngram", "draft_model"])
def test_each_alone(checkpoint, kind, path, method, converse):
    folder = checkpoint(kind)
    config = speculation(method, folder)
    llm = make_llm(folder, path, speculative_config=config, enable_prefix_caching=not method)
    for result in converse(llm):
        history = len(result.prompt_token_ids) - 3
        assert result.num_cached_tokens == (0 if method else history - 1)
    if method:
        assert_some_drafts_were_accepted(llm)


@pytest.mark.parametrize("path", FAST_PATHS[:2])
@pytest.mark.parametrize("method", ["ngram", pytest.param("draft_model", marks=pytest.mark.slow)])
def test_together_with_preemptions_and_aborts(checkpoint, kind, path, method, converse):
    folder = checkpoint(kind)
    config = speculation(method, folder)
    llm = make_llm(folder, path, speculative_config=config, max_num_batched_tokens=23)
    # These leave in the middle of the prompts and answers that then follow.
    engine = engine_of(llm)
    for steps in (1, 6):
        prompts = families()[kind].prompts(41, 9, 20)
        sequence_ids = submit(llm, prompts, scored(21, prompt_logprobs=None, **FEW_TOKENS))
        for _ in range(steps):
            engine.step()
        engine.abort(sequence_ids)
        while engine.has_work:
            engine.step()

    preempt_at(llm, [10, 20])
    assert all(result.num_cached_tokens for result in converse(llm))
    assert counters(llm)["num_preemptions"] == 2 and counters(llm)["kv_cache_usage_perc"] == 0
    assert_some_drafts_were_accepted(llm)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the other tests run these kernels on the GPU")
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_triton(checkpoint, kind, method, converse):
    """The whole engine in Triton's interpreter."""
    config = speculation(method, checkpoint(kind)) | {"num_speculative_tokens": 2}
    llm = make_llm(checkpoint(kind), TRITON, speculative_config=config)
    (result,) = converse(llm, lengths=[14], tokens=7)
    assert counters(llm)["spec_decode_num_draft_tokens"]
    assert result.num_cached_tokens or result.encoder_prompt_token_ids


@pytest.mark.gpu
def test_bfloat16_is_right_to_rounding(checkpoint, kind, converse):
    llm = make_llm(checkpoint(kind), TRITON, speculative_config=ngrams(), dtype="bfloat16")
    converse(llm, tolerance=torch.bfloat16)
    assert_some_drafts_were_accepted(llm)

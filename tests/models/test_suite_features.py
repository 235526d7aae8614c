"""Every architecture against its oracle over two turns. tests/together mixes the features."""

from functools import partial

import pytest
import torch

from tests.checkpoints import with_every_expert
from tests.engine.parity import (
    CPP,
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

pytestmark = pytest.mark.parametrize("kind", families())

# A model that drafts for itself is right, except where a penalty that it doesn't know decides.
PENALISED = {"presence_penalty": 1.0, "repetition_penalty": 2.0}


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

    def generate(llm, prompts, tokens, tolerance, folder):
        options = [FEW_TOKENS, PENALISED, FEW_TOKENS][: len(prompts)]
        params = [scored(tokens, prompt_logprobs=None, **each) for each in options]
        results = llm.generate(prompts, params, use_tqdm=False)
        for prompt, result in zip(prompts, results, strict=True):
            assert_matches(
                partial(family.oracle, folder or checkpoint(kind), prompt), result, tolerance
            )
        return results

    def two_turns(llm, lengths=(41, 9, 20), tokens=21, tolerance=1e-3, folder=None):
        prompts = family.prompts(*lengths)
        results = generate(llm, prompts, tokens, tolerance, folder)
        later = [continued(*turn, [8, 9, 5]) for turn in zip(prompts, results, strict=True)]
        return generate(llm, later, tokens // 2, tolerance, folder)

    return two_turns


@pytest.mark.parametrize(
    "path", [pytest.param(CPP, id="cpp", marks=pytest.mark.slow), FAST_PATHS[1]]
)
def test_a_second_turn_resumes_at_the_end_of_the_first(checkpoint, kind, path, converse):
    for result in converse(make_llm(checkpoint(kind), path)):
        history = len(result.prompt_token_ids) - 3
        assert result.num_cached_tokens == history - 1


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the other tests run these kernels on the GPU")
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_triton(checkpoint, kind, method, converse):
    """The whole engine in Triton's interpreter."""
    config = ngrams(2) if method == "ngram" else draft_model(checkpoint(kind), 2)
    llm = make_llm(checkpoint(kind), TRITON, speculative_config=config)
    (result,) = converse(llm, lengths=[14], tokens=7)
    assert counters(llm)["spec_decode_num_draft_tokens"]
    assert result.num_cached_tokens or result.encoder_prompt_token_ids


@pytest.mark.gpu
def test_bfloat16_is_right_to_rounding(checkpoint, kind, converse, tmp_path):
    folder = with_every_expert(checkpoint(kind), tmp_path)
    llm = make_llm(folder, TRITON, speculative_config=ngrams(), dtype="bfloat16")
    converse(llm, tolerance=torch.bfloat16, folder=folder)
    assert counters(llm)["spec_decode_num_accepted_tokens"]

"""Holds a split model to the same model on one rank."""

import pytest

from tests.checkpoints import random_prompts
from tests.engine.parity import make_llm, scored

PROMPTS = random_prompts(1, 21, 6)
BUDGET = {"max_num_batched_tokens": 16}  # so that a prompt takes two steps
TOKENS = 5  # so that a state is folded while decoding, and read again


def scores(llm, prompts, tokens=TOKENS):
    """The tokens, and every log-probability by prompt, position and token."""
    results = llm.generate(prompts, scored(tokens), use_tqdm=False)
    logprobs = {
        (index, position, token): entry.logprob
        for index, result in enumerate(results)
        for position, entries in enumerate(result.prompt_logprobs[1:] + result.outputs[0].logprobs)
        for token, entry in entries.items()
    }
    return [result.outputs[0].token_ids for result in results], logprobs


def assert_same_as_whole(llm, folder, prompts=PROMPTS, tokens=TOKENS, **arguments):
    token_ids, logprobs = scores(llm, prompts, tokens)
    whole = make_llm(folder, **BUDGET | arguments)
    expected_ids, expected_logprobs = scores(whole, prompts, tokens)
    assert token_ids == expected_ids
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-4)

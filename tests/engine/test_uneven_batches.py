"""A long sequence among short ones gets more of split-KV's programs, in graphs and with drafts."""

import pytest

from tests.engine.parity import (
    FEW_TOKENS,
    TRITON,
    assert_matches_oracle,
    make_llm,
    ngrams,
    scored,
)


@pytest.mark.gpu
@pytest.mark.parametrize("speculation", [None, ngrams(3)], ids=["plain", "drafts"])
def test_each_sequence_matches_the_oracle(checkpoint, monkeypatch, speculation):
    monkeypatch.setattr("stateline.kernels.triton.attention._LONG_CONTEXT", 0)
    monkeypatch.setattr("stateline.kernels.triton.attention._PROGRAMS_TO_FILL_A_GPU", 32)
    llm = make_llm(checkpoint("bamba"), TRITON, speculative_config=speculation)
    lengths = [3, 200, 5, 1, 9, 4, 2, 130, 6, 7, 3]
    prompts = [{"prompt_token_ids": [5 + at * at % 7 for at in range(n)]} for n in lengths]
    params = [scored(8 + 2 * index, **FEW_TOKENS) for index in range(len(prompts))]
    assert_matches_oracle(checkpoint("bamba"), llm.generate(prompts, params, use_tqdm=False))

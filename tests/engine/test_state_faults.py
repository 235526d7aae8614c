"""Faults in recurrent state that other engines have shipped."""

import pytest

from tests.checkpoints import random_prompts
from tests.engine.parity import FAST_PATHS, assert_matches_oracle, make_llm, scored
from tests.internals import engine_of, record_steps, submit

pytestmark = pytest.mark.parametrize("path", FAST_PATHS)


@pytest.fixture
def model(checkpoint):
    return checkpoint("bamba")


def logprobs(result):
    return [
        {token: entry.logprob for token, entry in at.items()} for at in result.outputs[0].logprobs
    ]


def test_stale_state(model, path):
    llm, (a, b) = make_llm(model, path), random_prompts(40, 5)
    first, _, again = (llm.generate(p, scored(12), use_tqdm=False)[0] for p in (b, a, b))
    assert logprobs(first) == logprobs(again)


def test_a_first_token_alone_starts_from_zeros(model, path):
    """A one-token prompt, and a budget that leaves a new request one token."""
    llm = make_llm(model, path, max_num_batched_tokens=7)
    llm.generate(random_prompts(20, 20, 20), scored(9), use_tqdm=False)  # leaves states behind
    steps = record_steps(llm)
    results = llm.generate(random_prompts(1, 5, 10, seed=1), scored(9), use_tqdm=False)
    assert [len(chunk.token_ids) for chunk in steps[0].chunks] == [1, 5, 1]
    assert_matches_oracle(model, results)


def test_padding_aliases_no_live_row(model, path):
    """Graphs pad five rows to eight, and then three to four."""
    llm = make_llm(model, path, max_num_seqs=5)
    params = [scored(length) for length in (24, 4, 24, 4, 24)]
    assert_matches_oracle(model, llm.generate(random_prompts(*[6] * 5), params, use_tqdm=False))


@pytest.mark.parametrize("budget", [63, 65, 129])
def test_packed_prompts_split_anywhere(model, path, budget):
    llm = make_llm(model, path, max_num_batched_tokens=budget)
    steps = record_steps(llm)
    results = llm.generate(random_prompts(63, 130, 64, 65), scored(5), use_tqdm=False)
    assert any(step.decode_rows and step.chunks for step in steps), "no step was mixed"
    assert_matches_oracle(model, results)


def test_the_convolution_carries_over_between_chunks(model, path):
    """Chunks of three tokens are shorter than the convolution."""
    llm = make_llm(model, path, max_num_batched_tokens=3)
    assert_matches_oracle(model, llm.generate(random_prompts(29), scored(2), use_tqdm=False))


def test_leftover_bits_of_a_float32_state_do_not_reach_half_precision_kv(model, path):
    arguments = {"dtype": "float16", "mamba_ssm_cache_dtype": "float32"}
    fresh, used, prompt = (
        make_llm(model, path, **arguments),
        make_llm(model, path, **arguments),
        300,
    )
    earlier, later = record_steps(used), random_prompts(prompt, seed=1)
    used.generate(random_prompts(*[17] * 6), scored(2), use_tqdm=False)
    were_state = {page for new in earlier[0].new_sequences for page in new.state_pages}
    earlier.clear()

    (result,), (expected,) = (
        llm.generate(later, scored(9), use_tqdm=False) for llm in (used, fresh)
    )

    assert were_state.intersection(earlier[0].kv_pages[0].pages)
    assert logprobs(result) == logprobs(expected)
    assert_matches_oracle(model, [result], 2**-6)


def test_a_client_that_leaves_leaks_nothing(model, path):
    """One is decoding, one is in the middle of its prompt, and one is still queued."""
    llm = make_llm(model, path, max_num_seqs=2, max_num_batched_tokens=16)
    engine, steps = engine_of(llm), record_steps(llm)
    sequence_ids = submit(llm, random_prompts(4, 200, 9), scored(500))
    engine.step()
    assert len(steps) == 2, "two steps should be in flight"
    assert (engine.stats().running, engine.stats().waiting) == (2, 1)

    engine.abort(sequence_ids)
    while engine.has_work:
        assert engine.step() == []

    assert len(steps) == 2 and engine.stats().arena_usage == 0
    assert_matches_oracle(model, llm.generate(random_prompts(11), scored(3), use_tqdm=False))

"""Pipeline parallelism while it runs: full stages, and every feature across them."""

import re

import pytest

from stateline import SamplingParams, StructuredOutputsParams
from tests.api.text_model import write_text_model
from tests.checkpoints import random_prompts
from tests.engine.parity import (
    FEW_TOKENS,
    assert_matches_oracle,
    counters,
    draft_model,
    make_llm,
    ngrams,
    scored,
)
from tests.internals import engine_of, preempt_at, record_steps


def token_ids(results):
    return [result.outputs[0].token_ids for result in results]


def test_each_stage_has_a_batch_of_its_own(checkpoint, split_llm):
    llm = split_llm(checkpoint("bamba"), 1, pipeline_parallel_size=3)
    scheduler, flights = engine_of(llm).scheduler, []
    update = scheduler.update_from_output
    scheduler.update_from_output = lambda out: flights.append([*scheduler.in_flight]) or update(out)
    llm.generate(random_prompts(*[4] * 9), scored(6), use_tqdm=False)

    assert [len(members) for members in flights[len(flights) // 2]] == [3, 3, 3]
    for flight in flights:
        members = [sequence for step in flight for sequence in step]
        assert len(members) == len(set(members))


def test_a_small_budget_holds_with_more_sequences_than_it(checkpoint, split_llm):
    folder = checkpoint("bamba")
    llm = split_llm(folder, 1, pipeline_parallel_size=2, max_num_batched_tokens=2)
    steps = record_steps(llm)
    assert_matches_oracle(folder, llm.generate(random_prompts(*[2] * 7), scored(5), use_tqdm=False))
    assert max(len(s.decode_rows) + sum(len(c.token_ids) for c in s.chunks) for s in steps) == 2


@pytest.mark.parametrize(("method", "tensor", "stages"), [("ngram", 1, 3), ("draft_model", 1, 2)])
def test_with_reuse_speculation_and_preemption(checkpoint, split_llm, method, tensor, stages):
    folder, prompts = checkpoint("bamba"), random_prompts(41, 9, 20)
    options = FEW_TOKENS if method == "ngram" else {}  # a draft model knows of no bias
    params = scored(12, prompt_logprobs=None, presence_penalty=0.5, **options)
    expected = token_ids(make_llm(folder).generate(prompts, params, use_tqdm=False))
    config = ngrams() if method == "ngram" else draft_model(folder)
    llm = split_llm(folder, tensor, pipeline_parallel_size=stages, speculative_config=config)
    preempt_at(llm, [26])
    for _ in range(2):
        results = llm.generate(prompts, params, use_tqdm=False)
        assert token_ids(results) == expected
        assert_matches_oracle(folder, results)
    counted = counters(llm)
    assert results[0].num_cached_tokens == 40 and counted["num_preemptions"] == 1
    assert counted["spec_decode_num_accepted_tokens"] and counted["kv_cache_usage_perc"] == 0


@pytest.mark.parametrize("speculation", [None, ngrams()])
def test_with_a_grammar(checkpoint, split_llm, tmp_path, speculation):
    folder, form = write_text_model(checkpoint("bamba"), tmp_path), "(ab|cd){6}"
    grammar = StructuredOutputsParams(regex=form)
    params = SamplingParams(seed=0, max_tokens=20, structured_outputs=grammar)
    arguments = {"skip_tokenizer_init": False, "speculative_config": speculation}
    whole, split = (
        [result.outputs[0].text for result in llm.generate(["ab", "cd", "x"], params, False)]
        for llm in (
            make_llm(folder, **arguments),
            split_llm(folder, 1, pipeline_parallel_size=2, **arguments),
        )
    )
    assert split == whole and all(re.fullmatch(form, text) for text in split)

"""Each sampling parameter, through the engine, against the oracle's logits."""

from collections import Counter

import pytest
import torch

from stateline import SamplingParams
from tests.checkpoints import random_prompts
from tests.engine.parity import FAST_PATHS, assert_matches_oracle, counters, make_llm, scored
from tests.internals import layout_of
from tests.oracle import load_oracle, oracle_logprobs

(PROMPT,) = random_prompts(30)


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("bamba")


@pytest.fixture(scope="module", params=FAST_PATHS)
def llm(request, model):
    return make_llm(model, request.param)


def generate(llm, params):
    """Beside a request with other settings, which must not leak into this one."""
    other = SamplingParams(max_tokens=9, presence_penalty=2, logit_bias={5: 9}, top_k=2)
    return llm.generate([PROMPT, PROMPT], [other, params], use_tqdm=False)[1].outputs


def oracle_rows(model, output):
    prompt = PROMPT["prompt_token_ids"]
    return oracle_logprobs(model, [*prompt, *output.token_ids[:-1]])[len(prompt) - 1 :]


def greedy_with_penalties(model, prompt, params):
    oracle, output = load_oracle(model), []
    for _ in range(params.max_tokens):
        logits = oracle(torch.tensor([prompt + output])).logits[0, -1].detach()
        for token, bias in (params.logit_bias or {}).items():
            logits[token] += bias
        for token in {*prompt, *output}:
            logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token, count in Counter(output).items():
            logits[token] -= params.frequency_penalty * count + params.presence_penalty
        output.append(int(logits.argmax()))
    return output


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 0.6},
        {"frequency_penalty": 0.7, "logit_bias": {3: 5.0, 4: 4.0}},
        {"presence_penalty": -1.5},
        {"repetition_penalty": 1.4, "presence_penalty": 0.5, "logit_bias": {7: 6.0}},
    ],
    ids=lambda options: "+".join(options),
)
def test_penalties_and_biases(llm, model, options):
    params = scored(16, **options)
    (output,) = generate(llm, params)
    assert list(output.token_ids) == greedy_with_penalties(
        model, PROMPT["prompt_token_ids"], params
    )
    assert output.token_ids != generate(llm, scored(16))[0].token_ids


def test_penalties_survive_preemption(model):
    layout = layout_of(make_llm(model))
    pages = 2 * layout.sequence_pages(1) + 2
    llm = make_llm(model, kv_cache_memory_bytes=pages * layout.page_bytes)
    params = scored(40, frequency_penalty=0.3, repetition_penalty=0.8, logit_bias={3: 4.0})
    prompts = random_prompts(4, 6)
    results = llm.generate(prompts, params, use_tqdm=False)
    assert counters(llm)["num_preemptions"] > 0
    expected = greedy_with_penalties(model, prompts[1]["prompt_token_ids"], params)
    assert list(results[1].outputs[0].token_ids) == expected


def test_logprobs_and_ranks_come_before_temperature_and_penalties(llm, model):
    (output,) = generate(llm, scored(12, temperature=1.7, seed=0, presence_penalty=2, logprobs=2))
    for token, entries, row in zip(
        output.token_ids, output.logprobs, oracle_rows(model, output), strict=True
    ):
        assert set(entries) == {token, *row.topk(2).indices.tolist()}
        for reported, entry in entries.items():
            assert entry.logprob == pytest.approx(row[reported].item(), abs=1e-3)
            assert entry.rank == (row > row[reported]).sum() + 1


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({"top_k": 3}, lambda p, token: (p > p[token]).sum() < 3),
        ({"top_p": 0.2}, lambda p, token: p[p > p[token]].sum() < 0.2),
        ({"min_p": 0.5}, lambda p, token: p[token] >= 0.5 * p.max()),
    ],
    ids=["top_k", "top_p", "min_p"],
)
def test_filters(llm, model, options, allowed):
    (output,) = generate(llm, scored(40, temperature=1, seed=1, **options))
    steps = list(zip(oracle_rows(model, output).exp(), output.token_ids, strict=True))
    assert all(allowed(p, token) for p, token in steps)
    assert any(token != p.argmax() for p, token in steps)


def test_a_seed_repeats_whatever_the_batch_and_choices_differ(llm):
    params = SamplingParams(n=3, seed=-(2**70), max_tokens=10)
    alone = [output.token_ids for output in llm.generate(PROMPT, params, use_tqdm=False)[0].outputs]
    assert alone == [output.token_ids for output in generate(llm, params)]
    assert len({tuple(token_ids) for token_ids in alone}) == 3


def test_the_engines_seed_repeats_a_run_but_not_a_request(model):
    def two_requests():
        llm = make_llm(model, seed=5)
        return [generate(llm, SamplingParams(max_tokens=10))[0].token_ids for _ in range(2)]

    first, second = two_requests()
    assert first != second
    assert [first, second] == two_requests()


def test_min_tokens_holds_back_a_stop_token_for_just_that_long(llm):
    params = scored(20, min_tokens=6, stop_token_ids=[9], logit_bias={9: 100.0})
    (output,) = generate(llm, params)
    assert list(output.token_ids).index(9) == 6 == len(output.token_ids) - 1
    assert (output.finish_reason, output.stop_reason) == ("stop", 9)


def test_each_request_gets_its_own_number_of_logprobs(llm, model):
    params = [scored(3, logprobs=count, prompt_logprobs=count) for count in (1, 200, 1)]
    results = llm.generate([PROMPT] * 3, params, use_tqdm=False)
    assert [len(result.outputs[0].logprobs[0]) for result in results] == [1, 200, 1]
    assert_matches_oracle(model, results)


@pytest.mark.parametrize("options", [{"temperature": 1e39}, {"repetition_penalty": 1e-39}])
def test_values_that_float32_cannot_hold_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SamplingParams(**options)


def test_logprob_token_ids_are_reported_with_their_ranks(llm, model):
    asked = [7, 3, 120]
    (output,) = generate(llm, SamplingParams(max_tokens=3, seed=1, logprob_token_ids=asked))
    rows = oracle_rows(model, output)
    for token, entries, row in zip(output.token_ids, output.logprobs, rows, strict=True):
        assert list(entries) == list(dict.fromkeys([token, *asked]))
        for token_id, entry in entries.items():
            assert entry.logprob == pytest.approx(row[token_id].item(), abs=1e-3)
            assert entry.rank == (row > row[token_id]).sum() + 1

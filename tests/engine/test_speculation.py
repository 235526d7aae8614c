"""Speculation changes nothing but the number of steps."""

import itertools
import re
from collections import Counter
from functools import cache
from importlib.util import find_spec

import pytest
import torch

from stateline import (
    InvalidArgumentError,
    SamplingParams,
    StructuredOutputsParams,
    UnsupportedArgumentError,
)
from stateline.engine.adaptive_speculation import AdaptiveSpeculation
from stateline.protocol.worker_messages import ModelRunnerOutput
from tests.api.text_model import write_text_model
from tests.checkpoints import random_prompts, write_checkpoint
from tests.engine.parity import (
    CPP,
    FAST_PATHS,
    FEW_TOKENS,
    assert_matches_oracle,
    counters,
    draft_model,
    make_llm,
    ngrams,
    scored,
)
from tests.families import families
from tests.frontend.tiny_tokenizers import write_sentencepiece
from tests.internals import engine_of, record_steps
from tests.oracle import oracle_logprobs

on_both_paths = pytest.mark.parametrize("path", FAST_PATHS[:2])
ALLOWED = list(FEW_TOKENS["logit_bias"])


def answers(llm, prompts, params):
    results = llm.generate(prompts, params, use_tqdm=False)
    choices = [choice for result in results for choice in result.outputs]
    return [(it.token_ids, it.text, it.finish_reason, it.stop_reason) for it in choices]


def accepted(llm):
    return counters(llm)["spec_decode_num_accepted_tokens"]


@on_both_paths
def test_every_parameter_holds_inside_accepted_drafts(checkpoint, tmp_path, path):
    """A model that drafts for itself has nearly all of its drafts accepted."""
    folder = write_text_model(checkpoint("bamba"), tmp_path)
    plain, llm = (
        make_llm(folder, path, skip_tokenizer_init=False, speculative_config=config)
        for config in (None, draft_model(folder, 4))
    )
    ((free, *_),) = answers(plain, "One two", SamplingParams(temperature=0, max_tokens=12))
    letters = {"temperature": 1, "seed": 0, "logit_bias": dict.fromkeys(b"abc", 50)}
    form = "(ab|cd){5}x{9}"
    cases = [
        *({"max_tokens": count} for count in range(1, 8)),
        *({"stop_token_ids": [token]} for token in free[1:6]),
        {"stop_token_ids": [free[2]], "min_tokens": 4},
        {"stop_token_ids": [*range(200, 220), free[3]]},
        {"frequency_penalty": 2.0, **letters},
        {"presence_penalty": 2.0, "repetition_penalty": 1.5},
        {"stop": "ab", **letters},
    ]
    if has_grammars := path is CPP or find_spec("llguidance"):  # a GPU host may lack it
        cases.append({"structured_outputs": StructuredOutputsParams(regex=form), "max_tokens": 30})
    params = [SamplingParams(**{"temperature": 0, "max_tokens": 20, **case}) for case in cases]
    ours, expected = (answers(it, ["One two"] * len(cases), params) for it in (llm, plain))
    assert ours == expected and accepted(llm) > len(cases)
    assert not has_grammars or re.fullmatch(form, ours[-1][1])


@on_both_paths
@pytest.mark.parametrize("kind", ["bamba", "qwen3_next", "jamba"])
def test_accepted_drafts_and_then_a_step_with_none(checkpoint, kind, path):
    folder = checkpoint(kind)
    llm = make_llm(folder, path, speculative_config=draft_model(folder, 8))
    widths = itertools.cycle([9, 1, 9, 9, 1, 1])
    engine_of(llm).scheduler._query_len = lambda rows: next(widths) if rows else 1
    assert_matches_oracle(folder, llm.generate(random_prompts(5, 12), scored(45), use_tqdm=False))
    assert accepted(llm) > 40


@on_both_paths
@pytest.mark.parametrize("kind", ["bamba", "qwen3_next", "jamba"])
def test_drafts_across_a_boundary_of_the_scans_chunks(checkpoint, kind, path):
    folder = checkpoint(kind)
    llm = make_llm(folder, path, speculative_config=draft_model(folder, 4))
    assert_matches_oracle(folder, llm.generate(random_prompts(61, 63), scored(9), use_tqdm=False))
    assert accepted(llm) == 12


@on_both_paths
def test_one_token_chunks_beside_a_speculating_request(checkpoint, path):
    folder = checkpoint("bamba")
    llm = make_llm(folder, path, speculative_config=ngrams(4), max_num_batched_tokens=10)
    steps = record_steps(llm)
    params = [scored(tokens, **FEW_TOKENS) for tokens in (30, 6, 6)]
    assert_matches_oracle(folder, llm.generate(random_prompts(10, 6, 1), params, use_tqdm=False))
    assert (5, [1, 1]) in [(s.query_len, [len(c.token_ids) for c in s.chunks]) for s in steps]
    assert accepted(llm)


@on_both_paths
@pytest.mark.parametrize(
    ("target", "draft"),
    [("llama", "mamba2"), ("mamba2", "llama"), ("bamba", "qwen3_next"), ("mllama", "bamba")],
)
def test_any_kind_drafts_for_any_other(checkpoint, target, draft, path):
    plain, llm = (
        make_llm(checkpoint(target), path, speculative_config=config)
        for config in (None, draft_model(checkpoint(draft)))
    )
    prompts = families()[target].prompts(21, 9, 14)
    params = [SamplingParams(temperature=0), *[SamplingParams(**FEW_TOKENS)] * 2]
    assert answers(llm, prompts, params) == answers(plain, prompts, params)
    assert counters(llm)["spec_decode_num_draft_tokens"]


@on_both_paths
def test_samples_keep_the_targets_distribution(checkpoint, path):
    """Pearson's test on the 27 ways to draw three tokens. The second is always drafted."""
    folder, prompt, draws = checkpoint("llama"), [5, 6, 7, 7, 6, 5, 5, 7], 1024
    llm = make_llm(folder, path, speculative_config=ngrams(2), max_num_seqs=128)
    params = SamplingParams(n=draws, max_tokens=3, ignore_eos=True, **FEW_TOKENS)
    counts = Counter(tuple(it[0]) for it in answers(llm, {"prompt_token_ids": prompt}, params))

    statistic, oracle = 0, cache(lambda *begun: oracle_logprobs(folder, [*prompt, *begun]))
    for outcome in itertools.product(ALLOWED, repeat=3):
        chances = oracle(*outcome[:2])[-3:, ALLOWED].softmax(1)
        expected = draws * chances[range(3), torch.tensor(outcome) - ALLOWED[0]].prod()
        statistic += (counts[outcome] - expected) ** 2 / expected
    assert statistic < 54.05  # which 26 degrees of freedom pass once in a thousand times
    assert 0 < accepted(llm) < counters(llm)["spec_decode_num_draft_tokens"]


def share_of_speculation(backoff, tokens, seconds, steps=400):
    """A plain step takes one second."""
    chosen = 0
    for _ in range(steps):
        if backoff.should_speculate(1):
            backoff.observe(
                ModelRunnerOutput({0: [0] * tokens}, num_drafts={0: 4}, seconds=seconds)
            )
            chosen += 1
        else:
            backoff.observe(ModelRunnerOutput({0: [0]}, seconds=1.0))
    return chosen / steps


def test_backing_off_and_coming_back():
    backoff = AdaptiveSpeculation(5)
    assert share_of_speculation(backoff, tokens=1, seconds=1.5) < 0.1
    assert share_of_speculation(backoff, tokens=4, seconds=1.5) > 0.75


def test_only_adaptive_speculation_backs_off(checkpoint):
    folder, drafted = checkpoint("bamba"), {}
    for adaptive in (None, False):  # it is on by default
        llm = make_llm(folder, speculative_config=draft_model(folder, adaptive=adaptive))
        assert_matches_oracle(folder, llm.generate(random_prompts(9), scored(41), use_tqdm=False))
        drafted[adaptive] = accepted(llm)
    assert drafted[None] < drafted[False] == 30


@pytest.mark.parametrize(
    ("config", "error", "cause"),
    [
        ({"method": "eagle", "num_speculative_tokens": 1}, UnsupportedArgumentError, "'eagle'"),
        (ngrams(9), InvalidArgumentError, "more than the 8 drafts"),
        ({"method": "ngram"}, InvalidArgumentError, "num_speculative_tokens"),
        (ngrams(prompt_lookup_min=4), InvalidArgumentError, "prompt_lookup_min"),
        (ngrams(quantization="fp8"), UnsupportedArgumentError, "quantization"),
        ("ngram", InvalidArgumentError, "a dict"),
    ],
)
def test_a_config_that_cannot_work_is_refused(checkpoint, config, error, cause):
    with pytest.raises(error, match=cause):
        make_llm(checkpoint("llama"), speculative_config=config)


def test_a_draft_with_more_tokens_is_refused(checkpoint, tmp_path):
    draft = write_checkpoint("llama", tmp_path, vocab_size=300)
    with pytest.raises(InvalidArgumentError, match="a vocabulary of 300 tokens"):
        make_llm(checkpoint("llama"), speculative_config=draft_model(draft))


def test_a_draft_with_as_many_but_other_tokens_is_refused(checkpoint, tmp_path):
    target = write_text_model(checkpoint("llama"), tmp_path / "target")
    draft = write_checkpoint("llama", tmp_path / "draft")
    write_sentencepiece(draft / "tokenizer.model")
    with pytest.raises(InvalidArgumentError, match=r"In the draft model's tokenizer, id 0 is"):
        make_llm(target, skip_tokenizer_init=False, speculative_config=draft_model(draft))

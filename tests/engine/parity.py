"""Holds an engine's log-probabilities to the oracle's."""

from functools import partial
from math import ceil

import pytest
import torch

from stateline import LLM, SamplingParams
from tests.internals import poison
from tests.oracle import oracle_logprobs

ON_GPU = torch.cuda.is_available()
TORCH = {"device": "cpu", "kernels": "torch"}
CPP = {"device": "cpu", "kernels": "cpp"}  # what a CPU runs by default
TRITON = {"kernels": "triton"}  # with graphs on a GPU, and in the interpreter without one
# The interpreter is too slow for most tests, so it has a few of its own.
FAST_PATHS = [
    pytest.param(CPP, id="cpp"),
    pytest.param(TRITON, id="triton-graphs", marks=pytest.mark.gpu),
    pytest.param({**TRITON, "enforce_eager": True}, id="triton-eager", marks=pytest.mark.gpu),
]
# With three tokens to choose from, n-grams recur, and about a third of their drafts are right.
FEW_TOKENS = {"temperature": 1, "seed": 0, "logit_bias": {5: 50, 6: 50, 7: 50}}
ENOUGH_FOR_A_MEAN = 10  # tokens


def make_llm(model, path=CPP, **arguments):
    """An engine whose free memory is NaN in every dtype."""
    defaults = {
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "max_num_seqs": 12,
        "max_num_batched_tokens": 512,
        "kv_cache_memory_bytes": 4 * 2**20,
    }
    llm = LLM(model, **{**defaults, **path, **arguments})
    poison(llm)
    return llm


def counters(llm):
    return {metric.name.removeprefix("vllm:"): metric.value for metric in llm.get_metrics()}


def ngrams(drafts=4, **options):
    lookup = {"prompt_lookup_min": 1, "prompt_lookup_max": 3, "adaptive": False, **options}
    return {"method": "ngram", "num_speculative_tokens": drafts, **lookup}


def draft_model(folder, drafts=3, **options):
    given = {"model": folder, "num_speculative_tokens": drafts, "adaptive": False, **options}
    return {"method": "draft_model", **given}


def scored(max_tokens, **options):
    defaults = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 3, "ignore_eos": True}
    return SamplingParams(max_tokens=max_tokens, **{**defaults, **options})


def worst_error(tolerance):
    """`tolerance` is a bound, or a 16-bit dtype whose rounding decides it.

    In either dtype, the worst of some 450 tokens is off by 5 to 30 epsilons, by architecture. The
    bound is twice that. In bfloat16 it comes to 0.5, and a wrong token's logits are off by 1 to 3.
    """
    return 64 * torch.finfo(tolerance).eps if isinstance(tolerance, torch.dtype) else tolerance


def assert_logprobs_match(rows, result, choice, tolerance=1e-3, rerouted=0.0):
    """Check every reported token, and that the top ones are the top.

    `rows` are the oracle's. In 16 bits a near-tie may send a token to another expert, which looks
    like any other error. So a share of the tokens, `rerouted`, counts only towards the mean.
    """
    prompt = result.prompt_token_ids
    tokens, scored_prompt = prompt + choice.token_ids, result.prompt_logprobs or [None]
    reported = [*enumerate(scored_prompt), *enumerate(choice.logprobs or [], len(prompt))][1:]
    assert choice.logprobs is None or len(choice.logprobs) == len(choice.token_ids)
    assert not (result.prompt_logprobs and choice.token_ids) or len(scored_prompt) == len(prompt)
    errors = []
    for position, entries in reported:
        assert tokens[position] in entries
        ours = torch.tensor([entry.logprob for entry in entries.values()])
        row = rows[position - 1].float()
        errors.append(torch.cat([ours - row[list(entries)], (ours.max() - row.max())[None]]).abs())
    too_large = [each.max() for each in errors if not each.max() <= worst_error(tolerance)]
    assert len(too_large) <= ceil(rerouted * len(errors)), too_large
    if isinstance(tolerance, torch.dtype) and len(errors) >= ENOUGH_FOR_A_MEAN:
        assert torch.cat(errors).mean() < 8 * torch.finfo(tolerance).eps


def assert_matches(oracle, result, tolerance=1e-3, rerouted=0.0):
    (output,) = result.outputs
    assert output.logprobs, "the request asked for no log-probabilities"
    rows = oracle([*result.prompt_token_ids, *output.token_ids[:-1]])
    assert_logprobs_match(rows, result, output, tolerance, rerouted)


def assert_matches_oracle(model, results, tolerance=1e-3):
    for result in results:
        assert_matches(partial(oracle_logprobs, model), result, tolerance)

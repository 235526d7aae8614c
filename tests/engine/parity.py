"""Holds an engine's log-probabilities to the oracle's."""

from functools import partial

import pytest
import torch

from stateline import LLM, SamplingParams
from tests.internals import poison
from tests.oracle import oracle_logprobs

ON_GPU = torch.cuda.is_available()
TORCH = {"device": "cpu", "kernels": "torch"}
TRITON = {"kernels": "triton"}  # with graphs on a GPU, and in the interpreter without one
# The interpreter is too slow for most tests, so it has a few of its own.
FAST_PATHS = [
    pytest.param(TORCH, id="torch"),
    pytest.param(TRITON, id="triton-graphs", marks=pytest.mark.gpu),
    pytest.param({**TRITON, "enforce_eager": True}, id="triton-eager", marks=pytest.mark.gpu),
]
# With three tokens to choose from, n-grams recur, and about a third of their drafts are right.
FEW_TOKENS = {"temperature": 1, "seed": 0, "logit_bias": {5: 50, 6: 50, 7: 50}}


def make_llm(model, path=TORCH, **arguments):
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


def assert_matches(oracle, result, tolerance=1e-3):
    """Every reported token, in the prompt and the output, and that the top ones are the top."""
    (output,) = result.outputs
    tokens = [*result.prompt_token_ids, *output.token_ids]
    first = 1 if result.prompt_logprobs else len(result.prompt_token_ids)
    reported = [*(result.prompt_logprobs or [None])[1:], *output.logprobs]
    errors, rows = [], oracle(tokens[:-1])[first - 1 :]
    for token, entries, row in zip(tokens[first:], reported, rows, strict=True):
        assert token in entries
        ours, row = torch.tensor([entry.logprob for entry in entries.values()]), row.float()
        errors += [*(ours - row[list(entries)]), ours.max() - row.max()]
    errors = torch.stack(errors).abs()
    if isinstance(tolerance, torch.dtype):
        # Rounding may send a token to another expert, so the bound is on the mean. Logits have a
        # spread of one, so a wrong result is off by about that much.
        assert errors.mean() < 8 * torch.finfo(tolerance).eps
    else:
        assert errors.max() <= tolerance


def assert_matches_oracle(model, results, tolerance=1e-3):
    for result in results:
        assert_matches(partial(oracle_logprobs, model), result, tolerance)

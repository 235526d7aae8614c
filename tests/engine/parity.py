"""Holds an engine's log-probabilities to the oracle's."""

import random

import pytest
import torch

from stateline import LLM, SamplingParams
from tests.checkpoints import VOCAB_SIZE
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


def engine_of(llm):
    return llm._driver._engine


@torch.inference_mode()
def poison(llm):
    engine_of(llm).worker.runner.forward.arena.bytes.fill_(0xFF)


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [{"prompt_token_ids": rng.choices(range(VOCAB_SIZE), k=length)} for length in lengths]


def scored(max_tokens, **options):
    defaults = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 3, "ignore_eos": True}
    return SamplingParams(max_tokens=max_tokens, **{**defaults, **options})


def assert_matches_oracle(model, results, tolerance=1e-3):
    """Every reported token, in the prompt and the output, and that the top ones are the top."""
    for result in results:
        (output,) = result.outputs
        tokens = [*result.prompt_token_ids, *output.token_ids]
        reported = [*result.prompt_logprobs[1:], *output.logprobs]
        expected = oracle_logprobs(model, tokens[:-1])
        for token, entries, row in zip(tokens[1:], reported, expected, strict=True):
            assert token in entries
            ours = torch.tensor([entry.logprob for entry in entries.values()])
            torch.testing.assert_close(ours, row[list(entries)], atol=tolerance, rtol=0)
            torch.testing.assert_close(ours.max(), row.max(), atol=tolerance, rtol=0)

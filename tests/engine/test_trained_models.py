"""Trained models' perplexities: as their training code recorded, and with 8-bit memory."""

import math
import os
import subprocess
from pathlib import Path

import pytest

from benchmarks import decoded_perplexity
from stateline import LLM, SamplingParams
from tests.engine.parity import FAST_PATHS

TEXT_COMMIT = "b2993fe"  # the text is this project's source, as it was then
PASSAGES, LENGTH = 16, 2048

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("STATELINE_SHARED" not in os.environ, reason="needs STATELINE_SHARED"),
]


def git(*arguments):
    run = subprocess.run(["git", *arguments], capture_output=True, text=True)
    if run.returncode:
        pytest.skip("needs the repository's history")
    return run.stdout


@pytest.fixture(scope="module")
def text():
    names = git("ls-tree", "-r", "--full-tree", "--name-only", TEXT_COMMIT, "src").split()
    paths = sorted(Path(name) for name in names if name.endswith(".py"))
    return git("show", *(f"{TEXT_COMMIT}:{path}" for path in paths))


def perplexity(folder, text, count=PASSAGES, **arguments):
    llm = LLM(folder, **arguments, max_model_len=4096, kv_cache_memory_bytes=2**29)
    token_ids = llm.get_tokenizer().backend_tokenizer.encode(text).ids
    passages = [token_ids[index * LENGTH :][:LENGTH] for index in range(count)]
    prompts = [{"prompt_token_ids": passage} for passage in passages]
    results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    logprobs = [
        entries[token].logprob
        for passage, result in zip(passages, results, strict=True)
        for token, entries in zip(passage[1:], result.prompt_logprobs[1:], strict=True)
    ]
    return math.exp(-sum(logprobs) / len(logprobs))


@pytest.mark.parametrize("path", FAST_PATHS[:2])
@pytest.mark.parametrize(("name", "recorded"), [("qwen3.5", 10.148), ("nemotron-h", 10.761)])
def test_perplexity(text, name, recorded, path):
    folder = Path(os.environ["STATELINE_SHARED"]) / "trained" / name
    dtype = "float32" if path["kernels"] == "cpp" else "bfloat16"
    assert perplexity(folder, text, **path, dtype=dtype) == pytest.approx(recorded, abs=0.002)


def largest_rise_when_decoded(model, text, settings, passages):
    found = {}
    for setting in ("default", *settings):
        dtypes = {"dtype": "float32", **decoded_perplexity.SETTINGS[setting]}
        found[setting] = decoded_perplexity.perplexity(model, text, passages, LENGTH, **dtypes)
    print(model, found)
    return max(found[setting] for setting in settings) / found["default"] - 1


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h"])
def test_8_bit_memory_costs_under_one_percent(text, name):
    folder = Path(os.environ["STATELINE_SHARED"]) / "trained" / name
    assert largest_rise_when_decoded(folder, text, ["fp8", "int8"], passages=2) < 0.01


@pytest.mark.hub
def test_fp8_kv_costs_smollm2_under_two_percent(text):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert largest_rise_when_decoded(model, text, ["fp8"], passages=1) < 0.02

"""Split models as users start them, with a process for each rank."""

from itertools import product

import psutil
import pytest
import torch

from stateline import LLM, InvalidArgumentError
from tests.checkpoints import write_checkpoint
from tests.engine.parity import (
    CPP,
    TRITON,
    assert_matches_oracle,
    counters,
    draft_model,
    ngrams,
    scored,
)
from tests.executor.ranks import ranks_under
from tests.families import families
from tests.parallel.comparison import BUDGET, PROMPTS, assert_same_as_whole

SETTINGS = BUDGET | {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 4 * 2**20,
}
IN_CI = {("mllama", "pipeline")}  # tests/executor splits a Bamba the other way
NORMS = {
    "whole groups": {"mamba_n_groups": 2},
    "one group": {"mamba_n_groups": 1},
    "3 groups": {"mamba_n_groups": 3, "mamba_n_heads": 12, "hidden_size": 96},
}


def check(folder, prompts=PROMPTS, path=CPP, tensor=2, tokens=10, stages=1, **more):
    for package in ("msgspec", "zmq"):
        pytest.importorskip(package)
    sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}
    before = set(ranks_under(psutil.Process()))
    llm = LLM(folder, **sizes, **SETTINGS, **path, **more)
    assert len(set(ranks_under(psutil.Process())) - before) == tensor * stages
    assert_same_as_whole(llm, folder, prompts, tokens)
    return llm


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        pytest.param(*case, marks=() if case in IN_CI else pytest.mark.slow)
        for case in product(families(), ["tensor", "pipeline"])
    ],
)
def test_every_architecture_on_two_ranks(checkpoint, kind, way):
    sizes = {"tensor": 2} if way == "tensor" else {"tensor": 1, "stages": 2}
    check(checkpoint(kind), families()[kind].prompts(1, 21, 6), **sizes)


@pytest.mark.slow
@pytest.mark.parametrize(("tensor", "stages"), [(2, 2), (4, 1), (1, 4)])
def test_four_ranks_with_reuse_and_speculation(checkpoint, tensor, stages):
    folder = checkpoint("bamba")
    llm = check(folder, tensor=tensor, stages=stages, speculative_config=draft_model(folder))
    (result,) = llm.generate(PROMPTS[1], scored(10, prompt_logprobs=None), use_tqdm=False)
    assert_matches_oracle(folder, [result])
    assert result.num_cached_tokens and counters(llm)["spec_decode_num_accepted_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("tensor", [2, 4])
@pytest.mark.parametrize("norm", NORMS)
def test_the_gated_norms(tmp_path, norm, tensor):
    check(write_checkpoint("bamba", tmp_path, **NORMS[norm]), tensor=tensor)


def test_an_impossible_split_is_refused_at_start_up(checkpoint):
    with pytest.raises(InvalidArgumentError, match="The sizes that can are 1, 2, 4;"):
        LLM(checkpoint("bamba"), tensor_parallel_size=3, **SETTINGS, **CPP)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test runs these kernels on the GPU")
@pytest.mark.parametrize("kind", ["bamba", "jamba", "qwen3_next"])
def test_the_triton_kernels_in_the_interpreter(checkpoint, tmp_path, kind):
    folder = three_groups(tmp_path) if kind == "bamba" else checkpoint(kind)
    check(folder, PROMPTS[::2], TRITON, tokens=4)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["zamba2", "mllama"])
def test_stages_that_share_a_card_replay_graphs(checkpoint, monkeypatch, caplog, kind):
    monkeypatch.setenv("STATELINE_SHARE_GPU", "1")
    prompts = families()[kind].prompts(1, 21, 6)
    with caplog.at_level("INFO", "stateline"):
        check(checkpoint(kind), prompts, TRITON, tensor=1, stages=3, speculative_config=ngrams())
    assert "CUDA graphs" in caplog.text


@pytest.mark.gpu
def test_two_ranks_share_a_card_over_gloo(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("STATELINE_SHARE_GPU", "1")
    with caplog.at_level("INFO", "stateline"):
        check(three_groups(tmp_path), path=TRITON)
    assert "triton kernels, eagerly" in caplog.text


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("norm", NORMS)
def test_nccl_in_cuda_graphs(tmp_path, caplog, norm):
    with caplog.at_level("INFO", "stateline"):
        check(write_checkpoint("bamba", tmp_path, **NORMS[norm]), path=TRITON)
    assert "over NCCL" in caplog.text and "CUDA graphs" in caplog.text


def three_groups(folder):
    return write_checkpoint("bamba", folder, **NORMS["3 groups"])

"""Every architecture against its oracle: alone and batched, at any budget, under preemption."""

from functools import partial

import pytest
import torch

from stateline.kernels.cpp import CppKernels
from stateline.kernels.interface.basic import SplitKPartials
from tests import as_on_hopper
from tests.checkpoints import count_experts, with_every_expert
from tests.engine.parity import (
    FAST_PATHS,
    ON_GPU,
    TORCH,
    TRITON,
    assert_matches,
    counters,
    make_llm,
    scored,
)
from tests.families import COVERING, families, slow_unless
from tests.internals import preempt_at

# Chunking is written once for each kind of memory: three recurrences, KV, and two kinds of encoder.
BY_MEMORY = ("bamba", "bart", "jamba", "mllama", "qwen3_next")
every_kind = pytest.mark.parametrize("kind", families())


def kinds_on(paths, quick):
    """Every architecture on every path. On the CPU, only the `quick` ones aren't slow."""
    return [
        pytest.param(
            kind,
            *path.values,
            id=f"{path.id}-{kind}",
            marks=path.marks or slow_unless(kind in quick),
        )
        for path in paths
        for kind in families()
    ]


@pytest.fixture
def run(checkpoint, kind):
    """Generates from prompts of the given lengths, and holds the results to the oracle."""
    family = families()[kind]

    def generate_and_check(llm, lengths, params, tolerance=1e-3, folder=None, rerouted=0.0):
        prompts = family.prompts(*lengths)
        results = llm.generate(prompts, params, use_tqdm=False)
        for prompt, result in zip(prompts, results, strict=True):
            oracle = partial(family.oracle, folder or checkpoint(kind), prompt)
            assert_matches(oracle, result, tolerance, rerouted)

    return generate_and_check


@pytest.mark.parametrize(
    ("kind", "path"), kinds_on([pytest.param(TORCH, id="torch"), *FAST_PATHS], quick=COVERING)
)
def test_alone(checkpoint, kind, path, run):
    run(make_llm(checkpoint(kind), path), [70], scored(20))


def check_batched(llm_with, budget, long, run):
    params = [scored(length) for length in (20, 11, 1, 18, 2, 9, 12)]
    run(
        llm_with(max_num_batched_tokens=budget, max_num_seqs=5),
        [1, long[0], 2, long[1], 9, 17, 8],
        params,
    )


@every_kind
@pytest.mark.parametrize("path", FAST_PATHS)
def test_batched(checkpoint, kind, path, run):
    check_batched(partial(make_llm, checkpoint(kind), path), 100, [131, 64], run)


@pytest.mark.parametrize(
    ("budget", "long"),
    [(2, [33, 4]), (7, [131, 64]), pytest.param(2, [131, 64], marks=pytest.mark.slow)],
    ids=["2", "7", "2-long"],
)
@pytest.mark.parametrize(("kind", "path"), kinds_on(FAST_PATHS, quick=BY_MEMORY))
def test_batched_at_a_small_budget(checkpoint, kind, path, budget, long, run):
    check_batched(partial(make_llm, checkpoint(kind), path), budget, long, run)


@pytest.mark.parametrize(("kind", "path"), kinds_on(FAST_PATHS, quick=COVERING))
def test_preempted(checkpoint, kind, path, run):
    llm = make_llm(checkpoint(kind), path, max_num_batched_tokens=16, enable_prefix_caching=False)
    preempt_at(llm, [5, 12])
    run(llm, [10, 3, 14], scored(20))
    assert counters(llm)["num_preemptions"] == 2 and counters(llm)["kv_cache_usage_perc"] == 0
    if window := llm.facts.sliding_window:  # in the prompt and in the answer, both far past it
        preempt_at(llm, [2 * window, 3 * window + 5])
        run(llm, [3, 3 * window], scored(20))
        assert counters(llm)["num_preemptions"] == 4


@every_kind
@pytest.mark.parametrize("split_k", [False, True])
def test_blocks_that_are_fused_as_on_hopper(checkpoint, kind, split_k, run, monkeypatch):
    def leave_partials(residual, x, weight):
        product = CppKernels.linear(x, weight, None)
        return SplitKPartials(torch.stack((product + 1, -torch.ones_like(product))))

    as_on_hopper.fuse(monkeypatch)
    if split_k:
        monkeypatch.setattr(CppKernels, "linear_add", staticmethod(leave_partials))
    params = [scored(tokens, prompt_logprobs=None) for tokens in (4, 2)]  # so one ends alone
    run(make_llm(checkpoint(kind)), [9, 3], params)


@every_kind
@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the other tests run these kernels on the GPU")
def test_triton(checkpoint, kind, run):
    """The whole engine in Triton's interpreter."""
    llm = make_llm(checkpoint(kind), TRITON, max_num_batched_tokens=7)
    run(llm, [6, 9], [scored(4), scored(2)])
    if window := llm.facts.sliding_window:  # in chunks that are longer than it
        llm = make_llm(checkpoint(kind), TRITON, max_num_batched_tokens=window + 5)
        run(llm, [3 * window + 1], scored(3))


@every_kind
@pytest.mark.parametrize("path", FAST_PATHS[:2])
def test_bfloat16_is_right_to_rounding(checkpoint, kind, path, run, tmp_path):
    """Routing sends up to 1 token in 100 past the bound, so models with experts run twice."""
    runs = [(checkpoint(kind), 0.0)]
    if count_experts(checkpoint(kind)):
        runs = [(checkpoint(kind), 0.1), (with_every_expert(checkpoint(kind), tmp_path), 0.0)]
    for folder, rerouted in runs:
        llm = make_llm(folder, path, dtype="bfloat16", max_num_batched_tokens=50)
        run(llm, [70, 3], scored(20), torch.bfloat16, folder, rerouted)


@every_kind
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [
        ("triton", "float32", 1e-3),
        ("torch", "float32", 1e-3),
        ("xformers", "float32", 1e-3),
        ("flash_attn", "float16", torch.float16),  # it has no float32
    ],
)
def test_attention_backends(checkpoint, kind, run, tmp_path, backend, dtype, tolerance):
    folder = (
        checkpoint(kind) if dtype == "float32" else with_every_expert(checkpoint(kind), tmp_path)
    )
    arguments = {"attention_backend": backend, "dtype": dtype, "max_num_batched_tokens": 50}
    run(make_llm(folder, TRITON, **arguments), [70, 3, 30], scored(10), tolerance, folder)

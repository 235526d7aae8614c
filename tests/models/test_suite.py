"""Every architecture against its oracle: alone and batched, at any budget, under preemption."""

import json
import shutil
from functools import partial

import pytest
import torch

from stateline.kernels.interface.basic import SplitKPartials
from stateline.kernels.torch import TorchKernels
from tests.checkpoints import edit_config
from tests.engine.parity import (
    FAST_PATHS,
    ON_GPU,
    TRITON,
    assert_matches,
    counters,
    make_llm,
    scored,
)
from tests.families import families
from tests.internals import preempt_at

pytestmark = pytest.mark.parametrize("kind", families())


@pytest.fixture
def run(checkpoint, kind):
    """Generates from prompts of the given lengths, and holds the results to the oracle."""
    family = families()[kind]

    def generate_and_check(llm, lengths, params, tolerance=1e-3, folder=None):
        prompts = family.prompts(*lengths)
        results = llm.generate(prompts, params, use_tqdm=False)
        for prompt, result in zip(prompts, results, strict=True):
            assert_matches(
                partial(family.oracle, folder or checkpoint(kind), prompt), result, tolerance
            )

    return generate_and_check


@pytest.mark.parametrize("path", FAST_PATHS)
def test_alone(checkpoint, kind, path, run):
    run(make_llm(checkpoint(kind), path), [70], scored(20))


@pytest.mark.parametrize("budget", [2, 7, 100])
@pytest.mark.parametrize("path", FAST_PATHS)
def test_batched(checkpoint, kind, path, budget, run):
    llm = make_llm(checkpoint(kind), path, max_num_batched_tokens=budget, max_num_seqs=5)
    params = [scored(length) for length in (20, 11, 1, 18, 2, 9, 12)]
    run(llm, [1, 131, 2, 64, 9, 17, 8], params)


@pytest.mark.parametrize("path", FAST_PATHS)
def test_preempted(checkpoint, kind, path, run):
    llm = make_llm(checkpoint(kind), path, max_num_batched_tokens=16, enable_prefix_caching=False)
    preempt_at(llm, [5, 12])
    run(llm, [10, 3, 14], scored(20))
    assert counters(llm)["num_preemptions"] == 2 and counters(llm)["kv_cache_usage_perc"] == 0


@pytest.mark.parametrize("parts", [0, 2])
def test_blocks_that_pass_on_split_k_partials(checkpoint, kind, parts, run, monkeypatch):
    """As they do on Hopper."""

    def linear_add(residual, x, weight):
        product = TorchKernels.linear(x, weight, None)
        if parts:
            return SplitKPartials(torch.stack((product + 1, -torch.ones_like(product))))
        residual += product
        return SplitKPartials(product.new_empty(0, *product.shape))

    monkeypatch.setattr(TorchKernels, "linear_add", staticmethod(linear_add))
    run(make_llm(checkpoint(kind)), [9, 3], scored(3, prompt_logprobs=None))


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the other tests run these kernels on the GPU")
def test_triton(checkpoint, kind, run):
    """The whole engine in Triton's interpreter."""
    llm = make_llm(checkpoint(kind), TRITON, max_num_batched_tokens=7)
    run(llm, [6, 9], [scored(4), scored(2)])


@pytest.mark.parametrize("path", FAST_PATHS[:2])
def test_bfloat16_is_right_to_rounding(checkpoint, kind, path, run):
    llm = make_llm(checkpoint(kind), path, dtype="bfloat16", max_num_batched_tokens=50)
    run(llm, [70, 3], scored(20), tolerance=torch.bfloat16)


def with_every_expert(folder, copy):
    """Rounding can then send no token to another expert, which would swamp attention's error."""
    config = json.loads((folder / "config.json").read_text())
    counts = [
        config[key]
        for key in ("n_routed_experts", "num_local_experts", "num_experts")
        if config.get(key)
    ]
    every = (
        {"num_experts_per_tok": counts[0], "topk_group": config.get("n_group")} if counts else {}
    )
    return edit_config(shutil.copytree(folder, copy, dirs_exist_ok=True), **every)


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

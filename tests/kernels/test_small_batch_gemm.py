"""Hopper's GEMM for a few tokens, against float64. Without a GPU, its source runs on the CPU."""

import shutil
from functools import cache

import pytest
import torch
from torch.nn import functional as F

from stateline.kernels.cuda import small_batch_gemm as module
from stateline.kernels.cuda.small_batch_gemm import small_batch_gemm, suits_small_batch_gemm
from stateline.kernels.interface.basic import NormWeights
from stateline.kernels.interface.experts import AddAndNorm, Routing, SharedMatrices
from stateline.kernels.invariant.triton_backend import InvariantTritonKernels
from stateline.kernels.triton import TritonKernels
from stateline.kernels.triton.common import is_hopper
from stateline.kernels.triton.experts import plan_experts
from tests.kernels.emulation import EmulatedKernel
from tests.kernels.harness import DEVICE, assert_close, randn
from tests.kernels.test_experts import PUBLISHED, Shape, arguments_of, mlp, one_token

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
GPU, SLOW = pytest.mark.gpu, pytest.mark.slow


@cache
def emulated(variant, device):
    return EmulatedKernel("small_batch_gemm", variant.macros())


@pytest.fixture(autouse=True)
def card(monkeypatch):
    torch.manual_seed(0)
    if DEVICE.type == "cpu":
        if not shutil.which("g++"):
            pytest.skip("needs a GPU or g++")
        monkeypatch.setattr(module, "_kernel", emulated)
        monkeypatch.setattr(module, "on_hopper", lambda device: True)
    elif not is_hopper():
        pytest.skip("only Hopper takes this kernel")


@pytest.mark.parametrize(
    ("rows", "depth", "dtype", "out_dtype"),
    [
        (21, 6176, BF16, F32),  # the last block and the last round are cut short
        pytest.param(2688, 64, F16, F16, marks=SLOW),  # blocks of 21 rows
        pytest.param(2688, 4096, BF16, BF16, marks=GPU),
        pytest.param(48, 32, F16, F16, marks=SLOW),
        pytest.param(10304, 2688, BF16, BF16, marks=GPU),
        pytest.param(4096, 14336, F16, F16, marks=GPU),
        pytest.param(248320, 1024, BF16, F32, marks=GPU),
    ],
)
def test_tokens_are_multiplied(rows, depth, dtype, out_dtype):
    weight, bias = randn(rows, depth, dtype=dtype) * depth**-0.5, randn(rows, dtype=dtype)
    for tokens in (3, 8):
        x = randn(tokens, 2 * depth, dtype=dtype)[:, depth:]
        x[1] = torch.nan  # as a graph's padding may be
        y, real = small_batch_gemm(x, weight, bias, out_dtype), [0, *range(2, tokens)]
        assert y.dtype == out_dtype
        assert_close(y[real], x[real].double() @ weight.double().T + bias, out_dtype)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (Shape(64, 32, 7, Routing(5, True), shared="gated"), F16),
        pytest.param(Shape(96, 32, 7, Routing(2, True), False, "plain"), F16, marks=SLOW),
        pytest.param(PUBLISHED["nemotron"], BF16, marks=GPU),
        pytest.param(PUBLISHED["qwen3-next"], BF16, marks=GPU),
    ],
)
@pytest.mark.parametrize("tokens", [2, 7])
def test_the_shared_expert_is_computed_with_the_others(shape, dtype, tokens):
    x, logits, routing, weights, shared = arguments_of(shape, tokens, dtype)
    logits[:, 3] += 9  # so that one block serves every token
    width, inner = shape.width, 2 * shape.inner
    up = randn(inner * (1 + shape.gated), width, dtype=dtype) * width**-0.5
    down = randn(width, inner, dtype=dtype) * inner**-0.5
    matrices = SharedMatrices(up, down, shared.gate)
    assert TritonKernels.takes_shared_matrices(x, weights, matrices)
    assert not InvariantTritonKernels.takes_shared_matrices(x, weights, matrices)

    residual, scale = torch.zeros(tokens, width, device=DEVICE), randn(width, dtype=dtype)
    then = AddAndNorm(residual, NormWeights(scale, None, eps=0.1, offset=0.0, centred=False))
    normed = TritonKernels.add_experts_and_norm(x, logits, routing, weights, matrices, then)
    shared = shared._replace(output=mlp(x.double().T, up, down, weights.activation).T)
    total = torch.stack([one_token(i, x, logits, routing, weights, shared) for i in range(tokens)])
    assert_close(residual, total, dtype)
    assert_close(normed, F.rms_norm(total, (width,), scale.double(), eps=0.1), dtype)


@SLOW
def test_two_ranks_experts_add_up():
    x, logits, routing, weights, _ = arguments = arguments_of(
        Shape(64, 32, 6, Routing(3, True)), 5, F16
    )
    y = 0
    for held in (slice(0, 3), slice(3, 6)):
        own = weights._replace(
            up=weights.up[held], down=weights.down[held], first_expert=held.start
        )
        assert plan_experts(x, routing, 6, own).as_small_batch
        y += TritonKernels.run_experts(x, logits, routing, own, None)
    assert_close(y, torch.stack([one_token(token, *arguments) for token in range(5)]), F16)


@GPU
def test_chained_layers_read_their_own_routing():
    """In a graph, each layer's routing lies where the last one's did, and is read early."""
    x, _, routing, weights, _ = arguments_of(PUBLISHED["qwen3-next"], 4, BF16)
    layers = [(x, randn(4, 512), routing, weights, None) for _ in range(12)]
    expected = []
    for layer in layers:
        expected.append(TritonKernels.run_experts(*layer))
        torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = [TritonKernels.run_experts(*layer) for layer in layers]
    for _ in range(20):
        graph.replay()
        assert torch.stack(found).equal(torch.stack(expected))


def test_it_takes_only_a_few_tokens_in_whole_and_aligned_steps():
    x, weight = randn(9, 72, dtype=F16), randn(5, 64, dtype=F16)
    assert suits_small_batch_gemm(x[:8, 8:], weight)
    assert not suits_small_batch_gemm(x[:, 8:], weight)
    assert not suits_small_batch_gemm(x[:1, 8:], weight)
    assert not suits_small_batch_gemm(x[:2, 1:65], weight)
    assert not suits_small_batch_gemm(x[:2, :32], weight[:, :32])
    assert not suits_small_batch_gemm(x[:2], randn(5, 72, dtype=F16))
    assert not suits_small_batch_gemm(x[:2, 8:].float(), weight.float())

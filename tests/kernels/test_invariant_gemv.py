"""The GEMV that sums in a GEMM's order. Without a GPU, its source runs on the CPU."""

import shutil
from functools import cache

import pytest
import torch

from stateline.kernels.cuda import mma_gemv
from stateline.kernels.interface.experts import Routing
from stateline.kernels.invariant import gemm
from stateline.kernels.triton.common import is_hopper
from stateline.kernels.triton.experts import UNSORTED, ExpertsPlan, run_plan
from tests.kernels.emulation import EmulatedKernel
from tests.kernels.harness import DEVICE, assert_close, randn
from tests.kernels.test_experts import Shape, arguments_of, one_token

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@cache
def emulated(variant, device):
    return EmulatedKernel("mma_gemv", variant.macros())


@pytest.fixture(autouse=True)
def card(monkeypatch):
    torch.manual_seed(0)
    if DEVICE.type == "cpu":
        if not shutil.which("g++"):
            pytest.skip("needs a GPU or g++")
        monkeypatch.setattr(mma_gemv, "_kernel", emulated)
    elif not is_hopper():
        pytest.skip("only Hopper takes this kernel")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "depth", "dtype", "out_dtype"),
    [(48, 96, F16, F16), (32, 320, BF16, F32), (16, 4608, BF16, BF16)],
)
def test_one_token_is_multiplied(rows, depth, dtype, out_dtype):
    x, weight = randn(1, 2 * depth, dtype=dtype)[:, depth:], randn(rows, depth, dtype=dtype)
    bias = randn(rows, dtype=dtype)
    y = mma_gemv.mma_gemv(x, weight, bias, out_dtype)
    assert y.dtype == out_dtype
    assert_close(y, x.double() @ weight.double().T + bias, out_dtype)


@pytest.mark.slow
@pytest.mark.parametrize("gated", [True, False])
def test_two_ranks_experts_add_up(gated):
    shape = Shape(64, 96, 6, Routing(3, renormalise=True), gated)
    x, logits, routing, weights, _ = arguments = arguments_of(shape, 2, F16)
    plan, y = ExpertsPlan(UNSORTED, as_mma_gemvs=True), 0
    for held in (slice(0, 3), slice(3, 6)):
        own = weights._replace(
            up=weights.up[held], down=weights.down[held], first_expert=held.start
        )
        y += run_plan(plan, x, logits, routing, own, None)
    assert_close(y, torch.stack([one_token(token, *arguments) for token in range(2)]), F16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("shape", [(256, 2048), (2048, 4096), (12352, 2048), (2688, 1856)])
def test_it_sums_in_the_gemms_order(shape, dtype):
    x, weight = randn(130, shape[1], dtype=dtype), randn(*shape, dtype=dtype)
    together = gemm.logits(x, weight)
    for token in (0, 77):
        assert torch.equal(mma_gemv.mma_gemv(x[token, None], weight, None, F32)[0], together[token])


def test_it_takes_only_whole_and_aligned_operands():
    x, weight = randn(1, 72, dtype=F16), randn(32, 64, dtype=F16)
    assert mma_gemv.suits_mma_gemv(x[:, 8:], weight)
    assert not mma_gemv.suits_mma_gemv(x[:, 1:65], weight)
    assert not mma_gemv.suits_mma_gemv(x[:, 8:], weight[:24])
    assert not mma_gemv.suits_mma_gemv(x[:, :32], weight[:, :32])
    assert not mma_gemv.suits_mma_gemv(x, randn(32, 72, dtype=F16))
    assert not mma_gemv.suits_mma_gemv(x[:, 8:].float(), weight.float())

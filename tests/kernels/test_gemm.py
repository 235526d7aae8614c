"""The GEMMs that are tuned for Hopper, against float64."""

import pytest
import torch

from stateline.kernels.triton.common import Tiling, is_hopper
from stateline.kernels.triton.gemm import gemm_add_residual, linear_add, logits, split_k_gemm
from stateline.kernels.triton.skinny_gemm import skinny_gemm, skinny_tiling
from tests.kernels.harness import DEVICE, DTYPES, assert_close, randn

pytestmark = [
    pytest.mark.parametrize("dtype", DTYPES[1:]),
    pytest.mark.skipif(DEVICE.type == "cuda" and not is_hopper(), reason="needs Hopper"),
]

# Tokens, rows and width: one for each tiling.
PUBLISHED = [
    (5, 4096, 14336),
    (48, 4096, 8192),
    (20, 16768, 4096),
    (64, 18560, 4096),
    (33, 28672, 4096),
]


def operands(tokens, rows, width, dtype):
    torch.manual_seed(0)
    x = randn(tokens, 2 * width, dtype=dtype)[:, width:]
    weight = (randn(rows, width) * width**-0.5).to(dtype)
    return x, weight, x.double() @ weight.double().T


@pytest.mark.parametrize(
    ("shape", "tiling"),
    [
        ((2, 70, 24), Tiling(16, 64, 512, 4, 4)),
        ((16, 130, 512), Tiling(16, 64, 512, 4, 4)),
        ((37, 64, 600), Tiling(64, 128, 256, 8, 3)),
        *(
            pytest.param(shape, skinny_tiling(*shape[:2]), marks=pytest.mark.gpu)
            for shape in PUBLISHED
        ),
    ],
)
def test_skinny_gemm(dtype, shape, tiling):
    x, weight, product = operands(*shape, dtype)
    bias = randn(len(weight), dtype=dtype)
    assert_close(skinny_gemm(x, weight, None, tiling)[0], product, dtype)
    assert_close(skinny_gemm(x, weight, bias, tiling)[0], product + bias, dtype)


@pytest.mark.parametrize("width", [24, 256, 600])  # the second part is empty, whole, or cut short
def test_skinny_gemm_with_split_k(dtype, width):
    x, weight, product = operands(19, 70, width, dtype)
    parts = skinny_gemm(x, weight, None, Tiling(32, 64, 256, 4, 3, split_k=2))
    assert len(parts) == 2
    assert_close(parts.double().sum(0), product, dtype)


def test_a_routers_logits(dtype, monkeypatch):
    monkeypatch.setattr("stateline.kernels.triton.gemm.is_hopper", lambda: True)
    x, weight, expected = operands(3, 10, 600, dtype)
    assert_close(logits(x, weight), expected, torch.float32)


def test_split_k_gemm(dtype):
    x, weight, product = operands(5, 70, 96, dtype)
    assert_close(split_k_gemm(x, weight).double().sum(0), product, dtype)


def test_gemm_add_residual(dtype):
    x, weight, product = operands(5, 70, 96, dtype)
    residual = randn(5, 70, dtype=dtype)
    expected = residual + product
    assert gemm_add_residual(residual, x, weight).shape == (0, 5, 70)
    assert_close(residual, expected, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("float32_residual", [False, True])
@pytest.mark.parametrize(("tokens", "parts"), [(1, 0), (8, 1), (9, 2), (64, 2), (250, 2), (999, 0)])
def test_each_way_to_add_to_the_residual(dtype, float32_residual, tokens, parts):
    x, weight, product = operands(tokens, 4096, 8192, dtype)
    residual = randn(tokens, 4096, dtype=torch.float32 if float32_residual else dtype)
    expected = residual + product
    left = linear_add(residual, x, weight).parts
    assert len(left) == parts
    assert_close(residual + left.double().sum(0), expected, dtype)

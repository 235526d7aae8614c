"""The products that stand in for cuBLAS's on Hopper, against float64."""

import pytest
import torch
from torch.nn import functional as F

from stateline.kernels.triton.activated_product import activated_product
from stateline.kernels.triton.common import is_hopper
from stateline.kernels.triton.products import thin_product
from tests.kernels.harness import DEVICE, DTYPES, assert_close, randn

pytestmark = [
    pytest.mark.parametrize("dtype", DTYPES[1:]),
    pytest.mark.skipif(DEVICE.type == "cuda" and not is_hopper(), reason="needs Hopper"),
]


def operands(tokens, rows, width, dtype):
    torch.manual_seed(0)
    x = randn(tokens, 2 * width, dtype=dtype)[:, width:]
    weight = (randn(rows, width) * width**-0.5).to(dtype)
    return x, weight, x.double() @ weight.double().T


@pytest.mark.parametrize("shape", [(2, 70, 24), (16, 130, 512), (5, 64, 600)])
def test_thin_product(dtype, shape):
    x, weight, product = operands(*shape, dtype)
    bias = randn(len(weight), dtype=dtype)
    assert_close(thin_product(x, weight, None), product, dtype)
    assert_close(thin_product(x, weight, bias), product + bias, dtype)


@pytest.mark.parametrize(
    "shape",
    [(130, 272, 72), (2100, 32, 8), pytest.param((5000, 18432, 3072), marks=pytest.mark.gpu)],
)
def test_activated_product(dtype, shape):
    x, weight, product = operands(*shape, dtype)
    gate, up = product.chunk(2, dim=1)
    assert_close(activated_product(x, weight, "silu", True), F.silu(gate) * up, dtype)
    assert_close(activated_product(x, weight, "relu2", False), product.relu() ** 2, dtype)

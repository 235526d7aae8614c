"""The product that stands in for cuBLAS's on Hopper, against float64."""

import pytest
import torch

from stateline.kernels.triton.common import is_hopper
from stateline.kernels.triton.products import Tiling, thin_product, thin_tiling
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


@pytest.mark.parametrize(
    ("shape", "tiling"),
    [
        ((2, 70, 24), Tiling(16, 256, 4)),
        ((16, 130, 512), Tiling(16, 256, 4)),
        ((37, 64, 600), Tiling(64, 128, 3)),
        *(
            pytest.param(shape, thin_tiling(*shape), marks=pytest.mark.gpu)
            for shape in [(5, 4096, 14336), (64, 18560, 4096), (40, 16768, 4096), (48, 4096, 8192)]
        ),
    ],
)
def test_thin_product(dtype, shape, tiling):
    x, weight, product = operands(*shape, dtype)
    bias = randn(len(weight), dtype=dtype)
    assert_close(thin_product(x, weight, None, tiling), product, dtype)
    assert_close(thin_product(x, weight, bias, tiling), product + bias, dtype)

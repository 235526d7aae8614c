"""The GEMV with the operations that it takes in, against float64."""

import pytest
import torch
from torch.nn import functional as F

from stateline.kernels.interface.basic import NormWeights
from stateline.kernels.triton.gemv import gemv_add_residual, norm_gemv
from tests.kernels.harness import DTYPES, assert_close, randn

pytestmark = [
    pytest.mark.parametrize("dtype", DTYPES),
    pytest.mark.parametrize(
        ("rows", "width"),
        [(22, 70), (18, 1100), pytest.param(2050, 8200, marks=pytest.mark.gpu)],
    ),
]
AFTERWARDS = {
    (None, False): lambda y: y,
    ("relu2", False): lambda y: y.relu() ** 2,
    ("silu", True): lambda y: F.silu(y.chunk(2, 1)[0]) * y.chunk(2, 1)[1],
}


def matrix(rows, width, dtype):
    torch.manual_seed(0)
    return (randn(rows, width) * width**-0.5).to(dtype)


@pytest.mark.parametrize(("activation", "gated"), AFTERWARDS)
def test_with_a_norm_and_an_activation(dtype, rows, width, activation, gated):
    weight, x, scale = matrix(rows, width, dtype), 30 * randn(1, width), randn(width, dtype=dtype)
    norm = NormWeights(scale, None, eps=50.0, offset=1.0, centred=False)
    normed = F.rms_norm(x.double(), [width], scale.double() + 1, norm.eps)
    expected = AFTERWARDS[activation, gated](normed @ weight.double().T)
    assert_close(norm_gemv(x, norm, weight, activation, gated), expected, dtype)


@pytest.mark.parametrize("prefetches", [False, True])
def test_with_the_residual_add(dtype, rows, width, prefetches):
    weight, x, residual = matrix(rows, width, dtype), randn(1, width, dtype=dtype), randn(1, rows)
    expected = residual + x.double() @ weight.double().T
    gemv_add_residual(residual, x, weight, weight.clone() if prefetches else None)
    assert_close(residual, expected, dtype)

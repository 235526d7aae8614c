"""LFM2's gated convolution, LFM3's gate for each head, and the epsilon of LFM2's router."""

import pytest
import torch
from torch.nn import functional as F

from stateline.kernels.interface.basic import ConvGates
from stateline.kernels.interface.experts import ExpertWeights, Routing
from stateline.layers.recurrent import CausalConv
from tests.kernels.harness import (
    DRAFTED,
    DTYPES,
    FORMS,
    Harness,
    assert_close,
    kernels_of,
    randn,
)

pytestmark = pytest.mark.parametrize("form", FORMS)


@pytest.mark.parametrize(
    ("taps", "dtype"),
    [
        (3, DTYPES[1]),
        pytest.param(7, torch.float32, marks=pytest.mark.slow),
        pytest.param(7, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_a_gated_convolution_remembers_its_gated_inputs(form, taps, dtype):
    torch.manual_seed(0)
    window = CausalConv("", 24, taps, bias=True).window
    harness = Harness(form, [window], dtype, schedule=[(1, 67, 5), *DRAFTED[3:6]])
    projected = harness.inputs(3 * 24, dtype=dtype)
    weight, bias = randn(taps, 24, dtype=dtype), randn(24, dtype=dtype)
    b, c, x = projected.double().chunk(3, 2)
    padded = F.pad(b * x, (0, 0, taps - 1, 0))
    expected = c * ((padded.unfold(1, taps, 1) * weight.T).sum(-1) + bias)
    for sizes in harness.schedule:
        (step, at), tiles = harness.step(sizes), harness.arena.tiles[window]
        b, c, x = projected[at].chunk(3, 1)
        y = harness.kernels.causal_conv(x, weight, bias, tiles, step, ConvGates(b, c))
        harness.assert_close(y, expected[at], dtype)


def test_a_heads_channels_share_a_gate(form):
    gates, heads = randn(5, 3), randn(5, 3, 24)
    gated = kernels_of(form).activate(gates, "sigmoid", heads.flatten(1))
    assert_close(gated, (heads.double() * gates.sigmoid()[..., None]).flatten(1), torch.float32)


def test_a_routers_epsilon_joins_the_sum_of_its_scores(form):
    torch.manual_seed(0)
    x, logits = randn(3, 16), randn(3, 4) - 14  # scores of about the epsilon's size
    weights = ExpertWeights(randn(4, 32, 16), randn(4, 16, 16), "silu", None)
    routing = Routing(2, renormalise=True, score="sigmoid")
    plain, damped = (
        kernels_of(form).run_experts(x, logits, routing._replace(eps=eps), weights, None)
        for eps in (0.0, 1e-6)
    )
    total = logits.double().sigmoid().topk(2).values.sum(1, keepdim=True)
    assert_close(damped, plain * total / (total + 1e-6), torch.float32)

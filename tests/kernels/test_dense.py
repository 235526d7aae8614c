"""The norms and gates, against float64."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from stateline.kernels.interface.basic import NormWeights, SplitKPartials, parts_of
from tests.kernels.harness import DTYPES, FORMS_WITH_CPP, assert_close, kernels_of, randn

pytestmark = [
    pytest.mark.parametrize("dtype", DTYPES),
    pytest.mark.parametrize("form", FORMS_WITH_CPP),
]
WIDTH, EPS = 1200, 0.05


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normalised(x, groups):
    parts = x.chunk(groups, dim=1)
    return torch.cat([part / (part.square().mean(1, True) + EPS).sqrt() for part in parts], dim=1)


@pytest.mark.parametrize("parts", [(), (0,), (2,)])
@pytest.mark.parametrize("float32_residual", [False, True])
def test_residual_norm(form, dtype, float32_residual, parts):
    x, weight = randn(*parts, 5, WIDTH, dtype=dtype), randn(WIDTH, dtype=dtype)
    residual = randn(5, WIDTH, dtype=torch.float32 if float32_residual else dtype)
    x = SplitKPartials(x) if parts else x
    total = 0.25 * parts_of(x).double().sum(0) + residual.double()
    y = kernels_of(form).add_norm(x, 0.25, residual, NormWeights(weight, None, EPS, 0.0, False))
    assert y.dtype == dtype
    assert_close(y, normalised(total, 1) * weight, dtype)
    assert_close(residual, total, residual.dtype)


def test_layer_norm_with_an_offset_and_no_residual(form, dtype):
    x, (weight, bias) = (randn(5, 2 * WIDTH) + 2).to(dtype)[:, WIDTH:], randn(2, WIDTH, dtype=dtype)
    y = kernels_of(form).add_norm(x, 1, None, NormWeights(weight, bias, EPS, 1.0, True))
    assert_close(
        y, F.layer_norm(x.double(), [WIDTH], 1 + weight.double(), bias.double(), EPS), dtype
    )


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "relu2", "sigmoid"])
def test_activations(form, dtype, name):
    x, factor = randn(5, 2 * WIDTH, dtype=dtype).chunk(2, dim=1)
    others = {"relu2": lambda x: x.relu() ** 2, "gelu_tanh": partial(F.gelu, approximate="tanh")}
    expected = (others.get(name) or getattr(F, name))(x.double())
    assert_close(kernels_of(form).activate(x, name, None), expected, dtype)
    assert_close(kernels_of(form).activate(x, name, factor), expected * factor, dtype)


@pytest.mark.parametrize("half", [36, 4])
def test_heads_are_rotated_in_place(form, dtype, half):
    qkv, turns = randn(5, 15, 72, dtype=dtype), randn(5, half)
    expected = qkv.double()
    first, second = expected[:, :10, :half], expected[:, :10, half : 2 * half]
    turned = torch.complex(first, second) * (1j * turns[:, None].double()).exp()
    first[:], second[:] = turned.real, turned.imag
    kernels_of(form).rotate(qkv[:, :10], torch.stack((turns.cos(), turns.sin()), dim=1))
    assert_close(qkv, expected, dtype)


@pytest.mark.parametrize(("tokens", "rank"), [(1, 128), (70, 8)])
def test_a_gate_with_an_adapter(form, dtype, tokens, rank):
    x, low_rank = randn(tokens, 2 * 72 + rank, dtype=dtype).split([2 * 72, rank], dim=1)
    lora_b = randn(2 * 72, rank, dtype=dtype) / rank**0.5
    gate, up = (x + low_rank.double() @ lora_b.double().T).chunk(2, dim=1)
    y = kernels_of(form).adapted_gate(x, low_rank, lora_b, "gelu")
    assert_close(y, F.gelu(gate) * up, dtype)


@pytest.mark.parametrize("groups", [1, 3, 12])
@pytest.mark.parametrize("mode", ["gate first", "norm first", "gate only"])
def test_gated_norm(form, dtype, mode, groups):
    growing = torch.linspace(0.2, 3, 2 * WIDTH, device=randn(1).device)  # so that groups differ
    x, gate = (randn(5, 2 * WIDTH) * growing).to(dtype).chunk(2, dim=1)
    weight, opening = randn(WIDTH, dtype=dtype), F.silu(gate.double())
    expected = {
        "gate first": normalised(x * opening, groups) * weight,
        "norm first": normalised(x.double(), groups) * weight * opening,
        "gate only": x * opening,
    }[mode]
    y = kernels_of(form).gated_rms_norm(
        x, gate, None if mode == "gate only" else weight, groups, EPS, mode == "norm first"
    )
    assert_close(y, expected, dtype)


def test_a_norm_with_a_sigmoid_gate_or_none(form, dtype):
    (x, gate), weight = randn(2, 5, WIDTH, dtype=dtype), randn(WIDTH, dtype=dtype)
    norm, expected = kernels_of(form).gated_rms_norm, normalised(x.double(), 3) * weight
    assert_close(norm(x, None, weight, 3, EPS, True), expected, dtype)
    y = norm(x, gate, weight, 3, EPS, True, activation="sigmoid")
    assert_close(y, expected * gate.double().sigmoid(), dtype)


def test_without_a_weight_a_norm_only_adds(form, dtype):
    x, residual = randn(2, 5, WIDTH, dtype=dtype)
    expected = residual.double() + x
    y = kernels_of(form).add_norm(x, 1, residual, NormWeights(None, None, EPS, 0.0, False))
    assert_close(y, expected, dtype)
    assert torch.equal(y, residual) and y.data_ptr() != residual.data_ptr()


@pytest.mark.parametrize("tokens", [1, 5])
def test_gemms(form, dtype, tokens):
    x, weight = randn(tokens, WIDTH, dtype=dtype), randn(70, WIDTH, dtype=dtype)
    bias, product = randn(70, dtype=dtype) * 30, x.double() @ weight.double().T
    assert_close(
        kernels_of(form).linear(x, kernels_of(form).pack(weight), bias), product + bias, dtype
    )
    assert_close(kernels_of(form).linear(x, weight, None), product, dtype)
    logits = kernels_of(form).logits(x, weight)
    assert logits.dtype == torch.float32
    assert_close(logits, product, dtype)


@pytest.mark.parametrize("tokens", [1, 3, 17])
def test_a_few_rows_are_added_to_their_columns(form, dtype, tokens):
    x, weight = randn(tokens, 600, dtype=dtype)[:, 300:], randn(4, 300, dtype=dtype) / 17
    y, columns = randn(tokens, 40, dtype=dtype), torch.tensor([2, 3, 30, 39], device=x.device)
    expected = y.double().index_add(1, columns, x.double() @ weight.double().T)
    kernels_of(form).linear_into(y, columns, x, weight)
    assert_close(y, expected, dtype)

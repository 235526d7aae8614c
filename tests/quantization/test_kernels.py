"""GEMMs with FP8 matrices, against float64."""

import pytest
import torch

from stateline.kernels import Context
from stateline.kernels.interface.experts import Routing
from stateline.kernels.interface.fp8 import FP8, Fp8Matrix
from stateline.kernels.torch import fp8 as torch_fp8
from stateline.kernels.torch.fp8 import dequantize, quantize
from stateline.kernels.triton import fp8 as triton_fp8
from stateline.quantization.fp8 import Fp8Method
from tests.kernels.harness import DEVICE, DTYPES, FORMS, assert_close, kernels_of, randn
from tests.kernels.test_experts import PUBLISHED, SMALL, Shape, arguments_of, one_token

KERNELS = {"torch": torch_fp8, "triton": triton_fp8}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def scaled(plain, block=None, quantize_inputs=False):
    """A matrix of about `plain`'s size, with scales that all differ."""
    block = block or plain.shape[-1]
    values, scales = quantize(plain)
    scales = scales * (0.5 + torch.rand(*plain.shape[:-1], -(-plain.shape[-1] // block))).to(DEVICE)
    return Fp8Matrix(values, scales, block, quantize_inputs)


def exact(matrix):
    scales = matrix.scales.repeat_interleave(matrix.group_size, -1)[..., : matrix.shape[-1]]
    return matrix.values.float().mul_(scales)


def relative_error(actual, expected):
    return ((actual.double() - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("form", FORMS)
def test_every_number_is_dequantized_exactly(form):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    values = codes.to(DEVICE).view(FP8)[:, None]
    matrix = Fp8Matrix(values, torch.ones(254, 1, device=DEVICE), 1)
    y = KERNELS[form].linear(torch.ones(1, 1, device=DEVICE), matrix, None)
    assert torch.equal(y.T, values.float())
    assert torch.equal(dequantize(matrix, torch.float32), values.float())


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize(
    ("width", "block"), [(1200, None), (5, None), (1200, 128), (72, 12)], ids=str
)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_gemms_with_plain_inputs(form, dtype, width, block, tokens):
    x, matrix = randn(tokens, 2 * width, dtype=dtype)[:, width:], scaled(randn(38, width), block)
    bias, product = randn(38, dtype=dtype) * width**0.5, x.double() @ exact(matrix).double().T
    assert_close(KERNELS[form].linear(x, matrix, None), product, dtype)
    assert_close(KERNELS[form].linear(x, matrix, bias), product + bias, dtype)


def test_a_large_matrix_is_dequantized_in_parts():
    x, matrix, bias = randn(3, 2048), scaled(randn(1100, 2048), 128), randn(1100)
    y = KERNELS["torch"].linear(x, matrix, bias)
    assert_close(y, x.double() @ exact(matrix).double().T + bias, torch.float32)


@pytest.mark.parametrize("form", FORMS)
def test_each_token_has_its_own_scale(form, fp8_card):
    sizes = torch.tensor([1e-3, 1, 1e3, 0], device=DEVICE)[:, None]
    x = (randn(4, 600) * sizes).half()[:, 300:]
    values, scales = KERNELS[form].quantize(x)
    assert values.float().abs().amax(1).tolist() == [448, 448, 448, 0]
    # Three bits of mantissa, and the least step is 2**-9.
    error = (values.float() * scales - x).abs()
    assert (error <= x.abs() / 16 + scales * 2**-10).all()


@pytest.mark.parametrize(("tokens", "rows"), [(3, 48), (70, 38), slow(1100, 10)])
@pytest.mark.parametrize("block", [None, 64])
def test_gemms_with_quantized_inputs(fp8_card, block, tokens, rows):
    """Each number of tokens takes another size of tile. On a GPU, 48 rows suit cuBLAS."""
    kernels, matrix = KERNELS["triton"], scaled(randn(rows, 160), block, quantize_inputs=True)
    x, bias = (randn(tokens, 160) * randn(tokens, 1)).half(), randn(rows, dtype=torch.float16)
    values, scales = kernels.quantize(x)
    expected = (values.double() * scales) @ exact(matrix).double().T + bias
    # A card's FP8 GEMMs keep about 13 bits as they add up.
    assert relative_error(kernels.linear(x, matrix, bias), expected) < 2e-3


@pytest.mark.parametrize(("hopper", "cuda"), [(False, "13.0"), (True, "12.8")])
def test_float16_is_right_where_torch_writes_bfloat16_bits(fp8_card, monkeypatch, hopper, cuda):
    def faulty_scaled_mm(x, matrix, x_scales, scales, bias, out_dtype, use_fast_accum):
        return ((x.float() * x_scales) @ (matrix.float() * scales)).bfloat16().view(out_dtype)

    kernels, matrix = KERNELS["triton"], scaled(randn(48, 160), quantize_inputs=True)
    x = randn(3, 160, dtype=torch.float16)
    monkeypatch.setattr(torch, "_scaled_mm", faulty_scaled_mm)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr("stateline.kernels.triton.fp8.is_hopper", lambda: hopper, raising=False)
    expected = x.double() @ exact(matrix).double().T
    assert relative_error(kernels.linear(x, matrix, None), expected) < 0.04


def check_experts(form, shape, tokens, dtype, block=None, quantize_inputs=False):
    x, logits, routing, weights, shared = arguments_of(shape, tokens, dtype)
    up, down = (scaled(plain, block, quantize_inputs) for plain in (weights.up, weights.down))
    kernels, method = kernels_of(form), Fp8Method(block, quantize_inputs)
    stacks = {
        name: method.as_experts({"weight": m.values, "scales": m.scales}, m.shape, Context(kernels))
        for name, m in {"up": up, "down": down}.items()
    }
    y = kernels.run_experts(x, logits, routing, weights._replace(**stacks), shared)
    weights = weights._replace(up=exact(up), down=exact(down))
    checked = list(range(tokens - 1, -1, -1 - tokens // 12))
    expected = [one_token(token, x, logits, routing, weights, shared) for token in checked]
    return y[checked], torch.stack(expected)


@pytest.mark.parametrize(("tokens", "block"), [(1, None), (9, None), (3, 32)])
@pytest.mark.parametrize("shape", ["softmax", "groups"])
@pytest.mark.parametrize("form", FORMS)
def test_experts_with_plain_inputs(form, shape, tokens, block):
    assert_close(*check_experts(form, SMALL[shape], tokens, torch.float32, block), torch.float32)


@pytest.mark.parametrize(("tokens", "block"), [(40, None), slow(130, 32)])
def test_experts_with_quantized_inputs(fp8_card, tokens, block):
    shape = Shape(64, 80, 4, Routing(2, renormalise=True))
    error = relative_error(*check_experts("triton", shape, tokens, torch.float16, block, True))
    assert 0.01 < error < 0.1  # three roundings of about 3% each


@pytest.mark.gpu
@pytest.mark.parametrize("block", [None, 128])
@pytest.mark.parametrize("tokens", [1, 3, 256, 4096])
def test_experts_of_a_published_shape(tokens, block):
    results = check_experts("triton", PUBLISHED["granite"], tokens, torch.bfloat16, block, True)
    assert relative_error(*results) < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("block", [None, 128])
@pytest.mark.parametrize("tokens", [1, 7, 1000])
def test_a_graph_holds_a_gemm_of_a_published_shape(tokens, block):
    run = KERNELS["triton"].linear
    x, matrix = randn(tokens, 14336, dtype=torch.bfloat16), scaled(randn(4096, 14336), block, True)
    run(x, matrix, None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(x, matrix, None)
    x.normal_()
    graph.replay()
    assert relative_error(y, x.double() @ exact(matrix).double().T) < 0.04

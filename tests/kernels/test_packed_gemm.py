"""The Triton backend's GEMMs with packed matrices, against float64.

Without a GPU the CUDA kernel is emulated, which checks its arithmetic, its indices and its waits.
"""

import shutil
from functools import cache, partial
from itertools import product

import pytest
import torch

from stateline.kernels.cuda import packed_gemm, packed_tilings
from stateline.kernels.interface.experts import QuantizedExperts, Routing
from stateline.kernels.interface.packed import CODE_BITS, FP4_VALUES, PackedMatrix, scratch_bytes
from stateline.kernels.triton import packed
from stateline.worker.startup.device import make_kernels
from tests.kernels.emulation import EmulatedKernel
from tests.kernels.harness import DEVICE, assert_close, kernels_of, randn
from tests.kernels.test_experts import PUBLISHED, SMALL, Shape, arguments_of, one_token

# An encoding, the size of a group, and whether there are zero points.
SCHEMES = {
    "int4": ("int4", 128, False),
    "int4-zeros": ("int4", 32, True),
    "int4-rows": ("int4", 32768, True),
    "int8": ("int8", 128, False),
    "int8-zeros": ("int8", 16, True),
    "nvfp4": ("fp4", 16, False),
    "mxfp4": ("fp4", 32, False),
}
BF16, FP16 = torch.bfloat16, torch.float16


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow if DEVICE.type == "cpu" else ())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@cache
def emulated(variant, device):
    return EmulatedKernel("packed_gemm", variant.fitted().macros())


@pytest.fixture
def card(request, monkeypatch):
    """Choose tilings as for a Hopper card or for another, and run them here."""
    hopper = request.param == "hopper"
    if DEVICE.type == "cpu":
        if not shutil.which("g++"):
            pytest.skip("needs a GPU or g++")
        monkeypatch.setattr(packed_gemm, "_kernel", emulated)
        monkeypatch.setattr(packed, "_unpacks_in_registers", lambda device, dtype: True)
    elif hopper and not packed_tilings.is_hopper():
        pytest.skip("needs a Hopper GPU")
    if hopper or DEVICE.type == "cpu":
        monkeypatch.setattr(packed_gemm, "shared_memory", lambda: (227 if hopper else 99) * 1024)
    monkeypatch.setattr(packed_tilings, "is_hopper", lambda: hopper)


def random_matrix(scheme, shape, dtype):
    """Return a repacked matrix of every code and many scales, and its weights in float32."""
    (encoding, group_size, has_zeros), (*stack, rows, width) = SCHEMES[scheme], shape
    padded, bits = (*stack, rows + -rows % 16, width + -width % 64), CODE_BITS[encoding]
    groups = *padded[:-1], -(-padded[-1] // group_size)
    draw = partial(torch.randint, dtype=torch.uint8, device=DEVICE)
    codes, zeros = draw(0, 2**bits, padded), draw(0, 2**bits, groups) if has_zeros else None

    def by_column(values):
        return values[..., torch.arange(padded[-1], device=DEVICE) // group_size].float()

    if encoding == "fp4":
        scales, values = draw(190, 248, groups), torch.tensor(FP4_VALUES, device=DEVICE)
        weights = torch.cat((values, -values))[codes.int()]
        weights *= by_column((scales.short() << 7).view(torch.float16))
    else:
        scales = (randn(*groups) / 50).to(dtype)
        weights = codes.float() - (by_column(zeros) if has_zeros else 2 ** (bits - 1))
        weights *= by_column(scales)
    weights = weights[..., :rows, :width]
    row_scales = (0.5 + torch.rand(*stack, rows, device=DEVICE)) / weights.std() / width**0.5
    codes = codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4
    matrix = PackedMatrix(encoding, group_size, codes, scales, zeros, row_scales)
    packed.repack(matrix)
    return matrix, weights.mul_(row_scales[..., None])


def check_linear(scheme, tokens, rows, width, dtype, out_dtype=None):
    matrix, weights = random_matrix(scheme, (rows, width), dtype)
    x, bias = randn(tokens, 2 * width, dtype=dtype)[:, width:], randn(rows, dtype=dtype)
    y = packed.linear(x, matrix, bias, out_dtype or dtype)
    assert y.dtype == (out_dtype or dtype)
    assert_close(y, x.double() @ weights.double().T + bias, dtype)


def check_experts(scheme, shape, tokens, dtype, first=0):
    """The experts before `first` are another rank's, and so count as zeros."""
    x, logits, routing, weights, shared = arguments_of(shape, tokens, dtype)
    stacks, exact = {"first_expert": first}, {}
    for name in ("up", "down"):
        size = getattr(weights, name)[first:].shape
        matrices, held = random_matrix(scheme, size, dtype)
        exact[name] = torch.cat([held.new_zeros(first, *size[1:]), held])
        multiply = partial(lambda of, x, gemm: packed.grouped_gemm(x, of, gemm), matrices)
        stacks[name] = QuantizedExperts(size, None, multiply)
    run = partial(kernels_of("triton").run_experts, x, logits, routing, weights._replace(**stacks))
    y, checked = run(shared), list(range(tokens - 1, -1, -1 - tokens // 12))
    plain = weights._replace(**exact)
    expected = [one_token(token, x, logits, routing, plain, shared) for token in checked]
    assert_close(y[checked], torch.stack(expected), dtype)
    return y, partial(run, shared)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_dequantizing_undoes_the_repacking(scheme):
    matrices, weights = random_matrix(scheme, (2, 21, 300), torch.float32)
    unpacked = packed.dequantize(matrices, range(21), 300, torch.float32)
    torch.testing.assert_close(unpacked, weights, rtol=1e-6, atol=0)


def test_a_large_matrix_is_dequantized_in_parts(monkeypatch):
    monkeypatch.setattr("stateline.kernels.interface.packed._DEQUANTIZED_AT_ONCE", 20000)
    monkeypatch.setattr(packed, "_REPACKED_AT_ONCE", 5000)
    check_linear("int4-zeros", 3, 290, 72, torch.float32)
    assert scratch_bytes(290, 72, 4) == 256 * 72 * 4


def test_float32_experts_are_dequantized():
    check_experts("nvfp4", SMALL["softmax"], 3, torch.float32)


@pytest.mark.parametrize(
    ("card", "scheme", "tokens", "dtype"),
    [
        ("other", "int8-zeros", 1, FP16),
        ("hopper", "nvfp4", 40, BF16),
        *(slow("other", scheme, 3, dtype) for scheme in SCHEMES for dtype in (BF16, FP16)),
        *(slow("hopper", scheme, 70, FP16) for scheme in SCHEMES),
        *(
            slow(card, "int4", tokens, BF16)
            for card in ("hopper", "other")
            for tokens in (1, 8, 9, 17, 33, 65, 130, 300)
        ),
    ],
    indirect=["card"],
    ids=str,
)
def test_gemms_of_awkward_sizes(card, scheme, tokens, dtype):
    """The pipeline goes round, and no side is a whole number of blocks."""
    check_linear(scheme, tokens, 44, 1000 if tokens > 16 else 5000, dtype)


@pytest.mark.parametrize(
    ("card", "tiling"),
    [slow("hopper", each) for each in packed_tilings._WGMMA_TILINGS],
    indirect=["card"],
)
def test_every_tiling_for_many_tokens(card, tiling, monkeypatch):
    monkeypatch.setattr(packed, "dense_tiling", lambda tokens, rows: tiling)
    check_linear("int4-zeros", 130, 270, 1100, BF16)


@pytest.mark.parametrize("card", [slow("other")], indirect=True)
@pytest.mark.parametrize(("rows", "width"), [(3, 5), (301, 100)])
def test_logits_of_unaligned_sizes(card, rows, width):
    check_linear("nvfp4", 2, rows, width, BF16, torch.float32)


@pytest.mark.parametrize(
    ("card", "scheme", "shape", "tokens"),
    [
        ("other", "int4-zeros", SMALL["softmax"], 5),
        *(slow("other", "nvfp4", shape, tokens) for shape in SMALL.values() for tokens in (1, 9)),
        *(
            slow(card, "int8", Shape(32, 144, 4, Routing(2, renormalise=True)), tokens)
            for card in ("hopper", "other")
            for tokens in (40, 300)
        ),
    ],
    indirect=["card"],
)
def test_each_token_gets_its_packed_experts(card, scheme, shape, tokens):
    check_experts(scheme, shape, tokens, FP16)


@pytest.mark.parametrize("card", [slow("other")], indirect=True)
@pytest.mark.parametrize("tokens", [1, 9])
def test_another_ranks_packed_experts_add_nothing(card, tokens):
    check_experts("int4-zeros", Shape(32, 48, 4, Routing(3, renormalise=True)), tokens, FP16, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 7, 16, 30, 64, 100, 256, 700, 5000])
@pytest.mark.parametrize(("rows", "width"), [(5120, 17408), (34816, 5120), (2688, 3712)])
@pytest.mark.parametrize("scheme", ["int4", "int8-zeros", "nvfp4"])
def test_a_graph_holds_a_gemm_of_a_published_shape(scheme, rows, width, tokens):
    matrix, weights = random_matrix(scheme, (rows, width), BF16)
    x, graph = randn(tokens, width, dtype=BF16), torch.cuda.CUDAGraph()
    packed.linear(x, matrix, None, BF16)
    with torch.cuda.graph(graph):
        y = packed.linear(x, matrix, None, BF16)
    x.normal_()
    graph.replay()
    assert_close(y, x.double() @ weights.double().T, BF16)
    assert torch.equal(y, packed.linear(x, matrix, None, BF16))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3, 64, 512, 4096])
@pytest.mark.parametrize(("shape", "scheme"), [("nemotron", "nvfp4"), ("granite", "int4-zeros")])
@pytest.mark.parametrize("first", [0, 16], ids=["all", "a rank's half"])
def test_experts_of_a_published_shape_are_right_and_repeatable(shape, scheme, tokens, first):
    y, again = check_experts(scheme, PUBLISHED[shape]._replace(count=32), tokens, BF16, first)
    assert torch.equal(y, again())


@pytest.mark.slow
@pytest.mark.parametrize("card", ["hopper", "other"], indirect=True)
def test_the_invariant_tilings_sum_in_one_order(card):
    (matrix, weights), x = random_matrix("int4-zeros", (40, 600), FP16), randn(70, 600, dtype=FP16)
    gemm = make_kernels("triton", batch_invariant=True).linear
    whole, *parts = (packed.linear(x[:n], matrix, None, torch.float32, gemm) for n in (70, 20, 1))
    assert_close(whole, x.double() @ weights.double().T, FP16)
    assert all(torch.equal(part, whole[: len(part)]) for part in parts)


@pytest.mark.parametrize("hopper", [True, False])
def test_no_format_makes_an_invariant_tiling_shallower(monkeypatch, hopper):
    monkeypatch.setattr(packed_gemm, "shared_memory", lambda: (227 if hopper else 99) * 1024)
    monkeypatch.setattr(packed_tilings, "is_hopper", lambda: hopper)
    for scheme, tokens in product(SCHEMES.values(), (1, 17, 65, 4096)):
        tiling = packed_tilings.invariant_tiling(tokens)
        fitted = packed_gemm.GemmVariant(tiling, *scheme, BF16, BF16).fitted().tiling
        assert (fitted.depth_warps, fitted.fragments) == (2, 2)

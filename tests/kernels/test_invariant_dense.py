"""The batch-invariant GEMMs give a token the same bits among any others, and the right ones.

NumPy multiplies for Triton's interpreter, in an order of its own, so there only values are checked.
"""

from functools import partial

import pytest
import torch

from stateline.kernels import Context
from stateline.kernels.interface.basic import NormWeights
from stateline.kernels.interface.experts import AddAndNorm, QuantizedExperts
from stateline.kernels.invariant import gemm
from stateline.kernels.invariant.tma_gemm import suits_tma, tma_gemm
from stateline.kernels.lora_batch import LoRABatch
from stateline.kernels.triton import fp8, packed
from stateline.kernels.triton.common import is_hopper
from stateline.quantization.fp8 import Fp8Method
from stateline.worker.startup.device import make_kernels
from tests.kernels.harness import DEVICE, DTYPES, assert_close, randn
from tests.kernels.test_experts import PUBLISHED, SMALL, arguments_of
from tests.kernels.test_lora import make_lora, random_slots
from tests.kernels.test_packed_gemm import random_matrix
from tests.quantization.test_kernels import exact, scaled

BF16, ON_GPU, gpu = torch.bfloat16, DEVICE.type == "cuda", pytest.mark.gpu
NATIVE = make_kernels("triton" if ON_GPU else "cpp", batch_invariant=True)
TRITON = make_kernels("triton", batch_invariant=True)
TOKENS = 2100 if ON_GPU else 70


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_in_any_batch(compute, tokens=TOKENS):
    """`compute` takes a slice of the tokens. Return its result for all of them."""
    whole = compute(slice(tokens))
    assert whole.isfinite().all()
    for size in (1, 2, 3, 7, 16, 17, 40, 64, 130, 300, 600):
        if size < tokens:
            own = slice(first := (tokens - size) // 16 * 8, first + size)
            assert torch.equal(compute(own), whole[own]), f"{size} tokens differ"
    return whole


@pytest.mark.parametrize("dtype", [torch.float32, BF16, pytest.param(torch.float16, marks=gpu)])
@pytest.mark.parametrize(
    ("rows", "width"),
    [(37, 200), pytest.param(4096, 14336, marks=gpu), pytest.param(18560, 2048, marks=gpu)],
)
def test_a_gemm(rows, width, dtype):
    x, weight = randn(TOKENS, 2 * width, dtype=dtype)[:, width:], randn(rows, width, dtype=dtype)
    bias, product = randn(rows, dtype=dtype), x.double() @ weight.double().T
    y = assert_same_in_any_batch(lambda own: NATIVE.linear(x[own], weight, bias))
    assert_close(y, product + bias, dtype)
    logits = assert_same_in_any_batch(lambda own: NATIVE.logits(x[own], weight))
    assert logits.dtype == torch.float32
    assert_close(logits, product, torch.float16)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(("tokens", "width"), [(3, 72), (70, 256)])
def test_the_triton_gemm_is_right(tokens, width, dtype):
    x, weights = randn(tokens, 2, width, dtype=dtype), randn(2, width, 37, dtype=dtype).mT
    expected = torch.einsum("thi,hoi->tho", x.double(), weights.double())
    assert_close(TRITON.linear_by_head(x, weights), expected, dtype)
    bias = randn(37, dtype=dtype)
    assert_close(TRITON.linear(x[:, 1], weights[1], bias), expected[:, 1] + bias, dtype)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_gemm_for_each_head(transposed):
    x, weights = randn(TOKENS, 4, 128, dtype=BF16), randn(4, 128, 128, dtype=BF16)
    weights = weights.mT if transposed else weights
    y = assert_same_in_any_batch(lambda own: NATIVE.linear_by_head(x[own], weights))
    assert_close(y, torch.einsum("thi,hoi->tho", x.double(), weights.double()), BF16)


@gpu
def test_every_tiling_sums_in_one_order():
    x, weight = randn(300, 4096, dtype=BF16), randn(512, 4096, dtype=BF16)
    tilings = {tiling for tilings in gemm.TILINGS.values() for tiling in tilings}
    first, *others = (gemm.multiply(x, weight, None, torch.float32, it) for it in tilings)
    assert all(torch.equal(first, other) for other in others)
    assert torch.equal(gemm.multiply(x, weight, None, BF16, gemm.LARGEST), first.to(BF16))


@pytest.mark.skipif(ON_GPU and not is_hopper(), reason="needs Hopper's TMA")
def test_the_tma_gemm_is_right():
    x, weight = randn(130, 144, dtype=torch.float16)[:, 72:], randn(72, 72, dtype=torch.float16)
    out, bias = x.new_empty(130, 72), randn(72, dtype=torch.float16)
    assert suits_tma(x, weight, out) and not suits_tma(x[:, 1:])
    tma_gemm(out, x, weight, bias, gemm.TILINGS[2**31][1])
    assert_close(out, x.double() @ weight.double().T + bias, torch.float16)


@pytest.mark.parametrize("vocab_size", [101, pytest.param(50277, marks=gpu)])
def test_log_softmax(vocab_size):
    logits = 5 * randn(20, vocab_size)
    whole = NATIVE.log_softmax(logits)
    assert all(torch.equal(NATIVE.log_softmax(logits[[n]])[0], whole[n]) for n in range(20))
    logits[:, 3:90] = -torch.inf
    torch.testing.assert_close(TRITON.log_softmax(logits[:2]), logits[:2].log_softmax(1))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu2", "sigmoid"])
def test_activations(activation):
    x, factor = 3 * randn(TOKENS, 13), randn(TOKENS, 26)
    y = assert_same_in_any_batch(lambda own: NATIVE.activate(x[own], activation, factor[own]))
    assert_close(y, make_kernels("torch").activate(x, activation, factor).double(), torch.float32)


def run_experts(x, logits, routing, weights, shared, own):
    shared = shared and shared._replace(output=shared.output[own])
    return NATIVE.run_experts(x[own], logits[own], routing, weights, shared)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *((name, torch.float32) for name in SMALL),
        *(pytest.param(name, BF16, marks=gpu) for name in ("nemotron", "qwen3-next")),
    ],
)
def test_experts(shape, dtype):
    tokens = 5000 if ON_GPU else TOKENS
    shape = SMALL.get(shape) or PUBLISHED[shape]._replace(count=96)
    arguments = arguments_of(shape, tokens, dtype)
    y = assert_same_in_any_batch(partial(run_experts, *arguments), tokens)
    error = (y - make_kernels("torch").run_experts(*arguments)).float().norm() / y.float().norm()
    assert error < (0.02 if dtype == BF16 else 1e-5)


@gpu
@pytest.mark.parametrize("name", ["nemotron", "qwen3-next"])
def test_experts_with_the_next_norm(name):
    shape = PUBLISHED[name]._replace(count=96)
    x, logits, routing, weights, shared = arguments_of(shape, TOKENS, BF16)
    residual = randn(*x.shape)
    norm = NormWeights(randn(shape.width, dtype=BF16), None, eps=1e-6, offset=1.0, centred=False)

    def compute(own):
        then = AddAndNorm(residual[own].clone(), norm)
        own_shared = shared and shared._replace(output=shared.output[own])
        y = NATIVE.add_experts_and_norm(x[own], logits[own], routing, weights, own_shared, then)
        return torch.cat((y.float(), then.residual), dim=1)

    assert_same_in_any_batch(compute)


@gpu
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu2"])
def test_experts_activations(activation):
    shape = PUBLISHED["qwen3-next"]._replace(count=32)
    x, logits, routing, weights, shared = arguments_of(shape, 64, torch.float16)
    compute = partial(
        run_experts, x, logits, routing, weights._replace(activation=activation), shared
    )
    assert torch.equal(torch.cat([compute(slice(n, n + 1)) for n in range(64)]), compute(slice(64)))


@gpu
@pytest.mark.parametrize(("block", "quantize_inputs"), [(None, True), (128, True), (None, False)])
def test_fp8(block, quantize_inputs):
    x, matrix = randn(TOKENS, 2048, dtype=BF16), scaled(randn(768, 2048), block, quantize_inputs)
    y = assert_same_in_any_batch(lambda own: fp8.linear(x[own], matrix, None, NATIVE.linear))
    assert (y - x.double() @ exact(matrix).double().T).norm() < 0.04 * y.double().norm()


@gpu
@pytest.mark.parametrize("scheme", ["int8-zeros", "nvfp4"])
def test_packed_weights(scheme):
    x, (matrix, plain) = randn(TOKENS, 2048, dtype=BF16), random_matrix(scheme, (768, 2048), BF16)
    y = assert_same_in_any_batch(lambda at: packed.linear(x[at], matrix, None, BF16, NATIVE.linear))
    assert_close(y, x.double() @ plain.double().T, BF16)


@gpu
@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
def test_quantized_experts(scheme):
    def quantize(plain):
        if scheme == "fp8":
            matrix = scaled(plain, quantize_inputs=True)
            tensors = {"weight": matrix.values, "scales": matrix.scales}
            return Fp8Method().as_experts(tensors, plain.shape, Context(NATIVE))
        matrices, _ = random_matrix(scheme, plain.shape, BF16)
        return QuantizedExperts(
            plain.shape, None, lambda x, it: packed.grouped_gemm(x, matrices, it)
        )

    shape = PUBLISHED["qwen3-next"]._replace(count=32)
    x, logits, routing, weights, shared = arguments_of(shape, TOKENS, BF16)
    weights = weights._replace(up=quantize(weights.up), down=quantize(weights.down))
    assert_same_in_any_batch(partial(run_experts, x, logits, routing, weights, shared))


def with_slots(lora, own):
    return lora._replace(batch=LoRABatch(lora.batch.slots[own], {}))


def test_adapters():
    x, weight = randn(TOKENS, 1024, dtype=BF16), randn(96, 1024, dtype=BF16) / 32
    lora = make_lora(random_slots(TOKENS), 1024, (64, 32), BF16)
    y = assert_same_in_any_batch(lambda at: NATIVE.lora_linear(x[at], weight, with_slots(lora, at)))
    plain = make_kernels("torch").lora_linear(x, weight, with_slots(lora, slice(None)))
    assert_close(y, plain.double(), BF16)


@gpu
def test_adapters_on_experts():
    shape, slots = PUBLISHED["qwen3-next"]._replace(count=32), random_slots(TOKENS)
    x, logits, routing, weights, shared = arguments_of(shape, TOKENS, BF16)
    up = make_lora(slots, shape.width, (shape.inner,) * 2, BF16, experts=32)
    down = make_lora(slots, shape.inner, (shape.width,), BF16, experts=32)

    def compute(own):
        adapted = weights._replace(up_lora=with_slots(up, own), down_lora=with_slots(down, own))
        return run_experts(x, logits, routing, adapted, shared, own)

    assert_same_in_any_batch(compute)

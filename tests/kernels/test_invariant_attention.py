"""Batch-invariant attention gives the same bits in prefill, decoding and verifying.

One sequence is read whole, and then by rows that each cut it into steps in a way of their own.
"""

import pytest
import torch
from triton.language import constexpr

from stateline.cache.specs import CrossSpec, KVSpec
from stateline.kernels.invariant import attention
from stateline.kernels.kv_format import dequantize_kv, quantize_kv
from stateline.layers.attention import AttentionConfig, PagedAttention
from tests.kernels.harness import DEVICE, PADDED, Drafted, Harness, assert_close, randn

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
ON_GPU, gpu, slow = DEVICE.type == "cuda", pytest.mark.gpu, pytest.mark.slow
FORMS = ["triton"] if ON_GPU else ["cpp", pytest.param("triton", marks=slow)]
# Decoding and drafts come just before, across and just after a multiple of 64.
PAST = 2048 if ON_GPU else 128
STEPS = [(PAST - 3, 5), (1, PAST + 2), Drafted((9, 3), (4, 4)), (1, 1), (10, 0)]
LENGTH = PAST + 12

pytestmark = pytest.mark.usefixtures("dots_in_order")


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    """The interpreter gets several runs of keys, and more runs than splits, from a short past."""
    torch.manual_seed(0)
    if not ON_GPU:
        monkeypatch.setattr(attention, "RUN", 64)
        monkeypatch.setattr(attention, "SPLITS", constexpr(2))


def same_on_every_schedule(form, spec, dtype, run, fp8_kv, schedules, prepare=None, **options):
    """`run` takes the harness, a step and its tokens' positions. Return the whole sequence's."""
    whole = None
    for schedule in schedules:
        harness = Harness(
            form, [spec], dtype, None, schedule, fp8_kv=fp8_kv, batch_invariant=True, **options
        )
        if prepare:
            prepare(harness)
        for sizes in schedule:
            step, (_, positions) = harness.step(sizes)
            y = run(harness, step, positions)[harness.real]
            whole = y if whole is None else whole
            assert torch.equal(y, whole[positions[harness.real]]), f"the step {sizes} differs"
    return whole


def schedules(length=LENGTH, steps=STEPS):
    """On a GPU, the last is a batch that is too large for split-KV."""
    crowd = [(length - 9,) * 70, (1,) * 70, Drafted(*[(5, 2)] * 70)]
    return [[(length,)], steps, *[crowd] * (ON_GPU and length == LENGTH)]


def attend(query, keys, values, scale):
    """One token's heads, in float64."""
    grouped = query.double().unflatten(0, (keys.shape[1], -1))
    weights = (torch.einsum("kgd,tkd->kgt", grouped, keys.double()) * scale).softmax(2)
    return torch.einsum("kgt,tkd->kgd", weights, values.double()).flatten(0, 1)


def check_causal(form, dtype, sizes, window=None, fp8_kv=False, length=LENGTH, steps=STEPS):
    (heads, kv_heads, size), layer = (
        sizes,
        PagedAttention(AttentionConfig(0, *sizes, window=window)),
    )
    qkv = randn(length + 9, heads + 2 * kv_heads, size, dtype=dtype)

    def run(harness, step, positions):
        return layer(qkv[positions].flatten(1), step)

    whole = same_on_every_schedule(form, layer.kv, dtype, run, fp8_kv, schedules(length, steps))
    stored = qkv[:length].double()
    if fp8_kv:
        stored[:, heads:] = dequantize_kv(*quantize_kv(qkv[:length, heads:], None), F32)
    for token in (0, 63, length // 2, length - 1):
        seen = stored[max(token + 1 - (window or length), 0) : token + 1, heads:]
        expected = attend(stored[token, :heads], *seen.chunk(2, dim=1), size**-0.5)
        assert_close(whole[token].view(heads, -1), expected, BF16 if fp8_kv else dtype)


@pytest.mark.parametrize(
    ("dtype", "window", "fp8_kv"),
    [(F32, None, False), (F32, 70, False), pytest.param(F16, 21, True, marks=slow)],
)
@pytest.mark.parametrize("form", FORMS)
def test_causal(form, dtype, window, fp8_kv):
    check_causal(form, dtype, (6, 2, 16), window, fp8_kv)


@gpu
@pytest.mark.parametrize(
    ("sizes", "window", "fp8_kv"),
    [
        ((32, 8, 128), None, False),
        ((16, 2, 256), None, False),
        ((8, 8, 160), None, False),
        ((16, 4, 128), 700, False),
        ((16, 4, 128), None, True),
    ],
)
def test_published_heads(sizes, window, fp8_kv):
    check_causal("triton", BF16, sizes, window, fp8_kv)


@slow
@pytest.mark.parametrize(("sizes", "padded"), PADDED)
def test_a_graphs_padding_changes_nothing(sizes, padded):
    layer, qkv, results = PagedAttention(AttentionConfig(0, 2, 1, 16)), randn(4, 64), []
    for shape in (None, padded):
        harness = Harness("triton", [layer.kv], F32, schedule=[sizes], batch_invariant=True)
        step, _ = harness.step(sizes, shape)
        results.append(layer(qkv[: len(step.positions)], step)[: sum(sizes)])
    assert torch.equal(*results)


@gpu
def test_more_runs_than_splits():
    steps = [(17000,), (1,), Drafted((9, 4)), (15,)]
    check_causal("triton", BF16, (1, 1, 128), length=17020, steps=steps)


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=gpu)])
@pytest.mark.parametrize("form", FORMS)
def test_cross(form, dtype):
    spec, count = CrossSpec(2, 64), PAST + 22
    query, (keys, values) = (
        randn(LENGTH + 9, 4, 64, dtype=dtype),
        randn(2, count, 2, 64, dtype=dtype),
    )
    ranges = torch.tensor([(0, 0), (0, 33), (20, count)], dtype=torch.int32, device=DEVICE)
    seen = ranges[torch.bucketize(torch.arange(len(query)), torch.tensor([2, 40]))]

    def store(harness):
        arena, key = harness.arena, torch.arange(count, device=DEVICE)
        page_tokens = arena.layout.cross_page_tokens
        for pages in arena.cross_table:
            arena.cross[spec].store((pages[key // page_tokens], key % page_tokens), keys, values)

    def run(harness, step, positions):
        step.cross_ranges[:], step.cross_ranges_cpu[:] = seen[positions], seen[positions].cpu()
        return step.kernels.attention.cross(query[positions], step.arena.cross[spec], 0.1, step)

    whole = same_on_every_schedule(form, spec, dtype, run, False, schedules(), store, encoded=count)
    assert_close(whole[-1], attend(query[LENGTH - 1], keys[20:], values[20:], 0.1), dtype)
    assert not whole[:3].any()


@pytest.mark.parametrize(
    ("dtype", "shape", "fp8_kv"),
    [
        (F32, (3, 48, 8), False),
        *(pytest.param(BF16, (32, 512, 64), fp8_kv, marks=gpu) for fp8_kv in (False, True)),
    ],
)
@pytest.mark.parametrize("form", FORMS)
def test_latents(form, dtype, shape, fp8_kv):
    heads, *sizes = shape
    spec = KVSpec(1, sizes[0], value_size=sizes[1])
    queries = [randn(LENGTH + 9, heads, size, dtype=dtype) for size in sizes]
    cached = [randn(LENGTH + 9, size, dtype=dtype) for size in sizes]

    def run(harness, step, positions):
        kv, (query, shared_query) = step.arena.kv[spec], (it[positions] for it in queries)
        step.kernels.store_latents(*(it[positions] for it in cached), kv, step)
        return step.kernels.attend_to_latents(query, shared_query, kv, 0.05, step)

    assert same_on_every_schedule(form, spec, dtype, run, fp8_kv, schedules()[:2]).isfinite().all()

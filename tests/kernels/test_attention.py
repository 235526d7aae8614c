"""RoPE, the KV write and paged attention, against dense float64."""

from random import Random
from types import SimpleNamespace

import pytest
import torch

from stateline.cache.specs import CrossSpec, KVSpec
from stateline.kernels.interface.attention import HeadNorms
from stateline.kernels.step import Span
from stateline.kernels.triton.split_kv import deal_rows
from stateline.layers.rope import Rope, RopeAngles
from tests.kernels.harness import (
    DEVICE,
    DRAFTED,
    DTYPES,
    FORMS_WITH_CPP,
    Drafted,
    Harness,
    assert_close,
    kernels_of,
    randn,
)

FEW_STEPS = [(1, 70, 5), (1, 1, 66), (3, 60, 1)]


@pytest.fixture
def few_splits(monkeypatch):
    """A small batch has 32 KV splits, and the interpreter takes its time over the empty ones."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr("stateline.kernels.triton.attention._MAX_SPLITS", 4)


def dense_attention(qkv, heads, frequencies, window=torch.inf):
    qkv, half = qkv.double(), len(frequencies)
    kv_heads, length = (qkv.shape[2] - heads) // 2, qkv.shape[1]
    positions = torch.arange(length, device=DEVICE)
    angles = positions[:, None, None] * torch.tensor(frequencies, device=DEVICE).double()
    pairs = torch.complex(qkv[..., :half], qkv[..., half : 2 * half]) * torch.exp(1j * angles)
    rotated = torch.cat((pairs.real, pairs.imag, qkv[..., 2 * half :]), dim=-1)
    keys, values = (
        tensor.repeat_interleave(heads // kv_heads, dim=2)
        for tensor in (rotated[:, :, heads:-kv_heads], qkv[:, :, -kv_heads:])
    )
    scores = torch.einsum("sqhd,skhd->shqk", rotated[:, :, :heads], keys) * qkv.shape[3] ** -0.5
    distances = positions[:, None] - positions
    weights = scores.masked_fill((distances < 0) | (distances >= window), -torch.inf).softmax(-1)
    return torch.einsum("shqk,skhd->sqhd", weights, values)


def check_attention(
    form, dtype, heads, kv_heads, head_size, half, normed=False, backend=None, **options
):
    torch.manual_seed(0)
    spec = KVSpec(kv_heads, head_size)
    harness = Harness(form, [KVSpec(1, 8), spec], dtype, **options)
    frequencies = tuple(2.0 ** -(index % 12) for index in range(half))
    qkv = harness.inputs(heads + 2 * kv_heads, head_size, dtype=dtype)
    exact, norms = qkv.double(), None
    if normed:
        norms = HeadNorms(*(randn(head_size, dtype=dtype) / 4 for _ in range(2)), 0.1, 1.0)
        for part, weight in zip(
            exact.split([heads, kv_heads, kv_heads], 2), norms[:2], strict=False
        ):
            part *= (1 + weight.double()) / (part.square().mean(-1, True) + 0.1).sqrt()
    expected = dense_attention(exact, heads, frequencies)
    harness.kernels = kernels_of(form, backend)

    for sizes in harness.schedule:
        step, at = harness.step(sizes)
        angles = RopeAngles(Rope(frequencies)).to(DEVICE)(step.positions) if half else None
        kv = harness.arena.kv[spec]
        query = harness.kernels.rope_and_store(qkv[at], norms, angles, kv, step)
        harness.assert_close(
            harness.kernels.attention.causal(query, kv, head_size**-0.5, step), expected[at], dtype
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_grouped_queries_with_half_of_each_head_rotated(form, dtype, few_splits):
    check_attention(form, dtype, heads=4, kv_heads=2, head_size=16, half=4, schedule=FEW_STEPS)


@pytest.mark.parametrize(("heads", "head_size"), [(2, 16), (6, 128)], ids=["whole", "in parts"])
@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_each_draft_sees_only_those_before_it(form, heads, head_size, few_splits):
    schedule = [(30, 2, 15), *DRAFTED[3:5]]
    check_attention(form, torch.float16, heads, 1, head_size, 4, schedule=schedule)


@pytest.mark.parametrize("half", [0, 12])
@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_odd_sizes(form, half):
    check_attention(form, torch.float32, 3, 1, 24, half, schedule=[(9, 1), (1, 20)])


@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_pages_past_two_to_the_31_elements(form):
    first_page = 2**32 // (16 * 2 * (8 + 16) * 2) + 1
    check_attention(form, torch.float16, 2, 1, 16, 8, schedule=[(20,), (1,)], first_page=first_page)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "schedule",
    [[(700, 3), (1, 1), (300, 900), (1, 1)], [tuple(range(1, 81)), (1,) * 80], DRAFTED],
    ids=["split", "whole", "drafts"],
)
def test_bambas_shape(schedule):
    check_attention("triton", torch.bfloat16, 32, 8, 128, 32, schedule=schedule)


@pytest.mark.parametrize("head_size", [128, 256])
@pytest.mark.parametrize(
    "schedule",
    [
        pytest.param([(70,), (1,)], marks=pytest.mark.slow),
        pytest.param([(900, 3), (1, 1)], marks=pytest.mark.gpu),
    ],
)
def test_a_small_batch_that_may_grow_long(schedule, head_size, monkeypatch, few_splits):
    monkeypatch.setattr("stateline.kernels.triton.attention._LONG_CONTEXT", 0)
    monkeypatch.setattr("stateline.kernels.triton.attention.is_hopper", lambda: True)
    check_attention("triton", torch.float16, 8, 4, head_size, 4, schedule=schedule)


@pytest.fixture
def a_large_batch(monkeypatch, request):
    """With this many splits to a row of the grid."""
    monkeypatch.setattr("stateline.kernels.triton.attention._LONG_CONTEXT", 0)
    monkeypatch.setattr("stateline.kernels.triton.attention._split_keys", lambda *_: request.param)


@pytest.mark.parametrize("a_large_batch", [(1, 16, 0), (2, 16, 0)], indirect=True)
def test_long_sequences_among_short_ones(a_large_batch):
    drafted = Drafted((2, 1), (9, 3), (1, 1), (3, 3), (4, 1), (1, 1), (1, 1))
    schedule = [(1, 100, 1, 2, 60, 1, 1), (1,) * 7, drafted]
    check_attention("triton", torch.float16, 2, 1, 16, 4, schedule=schedule)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(32, 2, 128), (16, 2, 256), (8, 8, 160)], ids=str)
@pytest.mark.parametrize("short", [7, 30, 130, 300])
def test_long_sequences_in_a_large_batch(heads, short, monkeypatch):
    monkeypatch.setattr("stateline.kernels.triton.attention._LONG_CONTEXT", 0)
    prompts = (3,) * short + (290, 1, 60)
    drafted = Drafted(*[(3, 2)] * len(prompts))
    schedule = [prompts, (1,) * len(prompts), drafted]
    check_attention("triton", torch.bfloat16, *heads, 32, schedule=schedule)


@pytest.mark.parametrize(("count", "longest"), [(1, 700), (5, 700), (140, 700), (140, 2**24)])
def test_rows_are_dealt_by_length(count, longest):
    rng = Random(count)
    lengths = [rng.choice([0, 1, 9, 40, 40, 500]) for _ in range(count - 1)] + [longest]
    spans = [Span(0, 0, min(length, 1), 0, 0, length - 1) for length in lengths]
    spans = torch.tensor(spans, dtype=torch.int32, device=DEVICE)
    rows = deal_rows(SimpleNamespace(spans=spans, single_token_spans=count)).tolist()
    for span, length in enumerate(lengths):
        owned = 1 + min(length * (len(rows) - count) // sum(lengths), 31)
        own = {at: row for at, row in enumerate(rows) if row[0] == span and row[2]}
        second = rows[span][3]
        assert list(own) == [span, *range(second, second + owned - 1)]
        assert [row[1:3] for row in own.values()] == [[n, owned] for n in range(owned)]


@pytest.mark.parametrize("head_size", [160, 224, pytest.param(256, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_wide_heads_with_norms(form, head_size, few_splits):
    check_attention(form, torch.float16, 2, 2, head_size, 32, normed=True, schedule=[(70,), (1,)])


BACKENDS = [
    ("torch", None),
    ("triton", None),
    ("triton", "torch"),
    pytest.param("triton", "flash_attn", marks=pytest.mark.gpu),
    pytest.param("triton", "xformers", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("form", "backend"), BACKENDS[2:])
def test_backends_without_a_page_table(form, backend, few_splits):
    schedule = [(1, 70, 5), (9, 1, 66)]
    check_attention(form, torch.float16, 4, 2, 16, 4, backend=backend, schedule=schedule)


def unmasked(query, keys, values):
    keys, values = (kv.double().repeat_interleave(2, dim=1) for kv in (keys, values))
    weights = torch.einsum("qhd,khd->hqk", query.double(), keys).mul(0.2).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, values)


@pytest.mark.parametrize(("form", "backend"), BACKENDS)
def test_encoder_attention(form, backend):
    torch.manual_seed(0)
    kernels = kernels_of(form, backend)
    query, keys, values = randn(150, 8, 80, dtype=torch.float16).split([4, 2, 2], dim=1)
    attended = kernels.attention.encoder(query[:133], keys, values, 0.2)
    assert_close(attended, unmasked(query[:133], keys, values), torch.float16)


@pytest.mark.parametrize("fp8_kv", [False, True], ids=["16 bits", "fp8"])
@pytest.mark.parametrize(("form", "backend"), BACKENDS)
def test_each_token_sees_its_own_range_of_the_encoders_keys(form, backend, fp8_kv, few_splits):
    torch.manual_seed(0)
    spec, dtype = CrossSpec(2, 16), torch.float16
    specs = [KVSpec(3, 16), spec]
    harness = Harness(form, specs, dtype, schedule=[(1, 1, 70)], encoded=150, fp8_kv=fp8_kv)
    harness.kernels = kernels_of(form, backend)
    stored, page_tokens = harness.arena.cross[spec], harness.arena.layout.cross_page_tokens
    keys, values = randn(2, 3, 150, 2, 16, dtype=dtype)
    key = torch.arange(150, device=DEVICE)
    slots = harness.arena.cross_table[:, key // page_tokens], key % page_tokens
    stored.store(slots, keys, values)
    keys, values = stored.gather(slots, torch.float32) if fp8_kv else (keys, values)
    ranges = [(0, 0), (20, 150), *[(0, 0)] * 3, (0, 33), *[(0, 90)] * 40, *[(90, 150)] * 26]
    step, (rows, _) = harness.step((1, 1, 70))
    step.cross_ranges_cpu[:] = ranges
    step.cross_ranges[:] = torch.tensor(ranges)
    query = randn(72, 4, 16, dtype=dtype)

    attended = harness.kernels.attention.cross(query, stored, 0.2, step).split(1)

    for token, (row, (first, end)) in enumerate(zip(rows, ranges, strict=True)):
        if first == end:
            assert not attended[token].any()
        else:
            expected = unmasked(query[token, None], keys[row, first:end], values[row, first:end])
            assert_close(attended[token], expected, dtype)

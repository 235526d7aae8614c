"""RoPE, the KV write and paged attention, against dense float64."""

import pytest
import torch

from stateline.cache.layout import KVSpec
from stateline.layers.rope import Rope, RopeAngles
from tests.kernels.harness import DEVICE, DTYPES, FORMS, Harness, assert_close

FEW_STEPS = [(1, 70, 5), (1, 1, 66), (3, 60, 1)]


def dense_attention(qkv, heads, frequencies):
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
    weights = scores.masked_fill(positions > positions[:, None], -torch.inf).softmax(-1)
    return torch.einsum("shqk,skhd->sqhd", weights, values)


def check_attention(form, dtype, heads, kv_heads, head_size, half, **options):
    torch.manual_seed(0)
    spec = KVSpec(kv_heads, head_size)
    harness = Harness(form, [KVSpec(1, 8), spec], dtype, **options)
    frequencies = tuple(2.0 ** -(index % 12) for index in range(half))
    qkv = harness.inputs(heads + 2 * kv_heads, head_size, dtype=dtype)
    expected = dense_attention(qkv, heads, frequencies)

    for sizes in harness.schedule:
        step, at = harness.step(sizes)
        angles = RopeAngles(Rope(frequencies)).to(DEVICE)(step.positions) if half else None
        kv = harness.arena.kv[spec]
        query = harness.kernels.rope_and_store(qkv[at], None, angles, kv, step)
        assert_close(
            harness.kernels.attention(query, kv, head_size**-0.5, step), expected[at], dtype
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_grouped_queries_with_half_of_each_head_rotated(form, dtype):
    check_attention(form, dtype, heads=4, kv_heads=2, head_size=16, half=4, schedule=FEW_STEPS)


@pytest.mark.parametrize("half", [0, 12])
@pytest.mark.parametrize("form", FORMS)
def test_odd_sizes(form, half):
    check_attention(form, torch.float32, 3, 1, 24, half, schedule=[(9, 1), (1, 20)])


@pytest.mark.parametrize("form", FORMS)
def test_pages_past_two_to_the_31_elements(form):
    first_page = 2**32 // (16 * 2 * (8 + 16) * 2) + 1
    check_attention(form, torch.float16, 2, 1, 16, 8, schedule=[(20,), (1,)], first_page=first_page)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "schedule",
    [[(700, 3), (1, 1), (300, 900), (1, 1)], [tuple(range(1, 81)), (1,) * 80]],
    ids=["split", "whole"],
)
def test_bambas_shape(schedule):
    check_attention("triton", torch.bfloat16, 32, 8, 128, 32, schedule=schedule)

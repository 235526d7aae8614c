"""Hopper's attention kernel: on the card if there is one, and else its source in emulation."""

import shutil
import struct
from functools import cache

import pytest
import torch

from stateline.cache.specs import KVSpec
from stateline.kernels.cuda import prefill_attention
from stateline.kernels.triton.attention_work import list_chunks
from stateline.kernels.triton.common import is_hopper
from stateline.worker.input_batch import BatchShape
from tests.kernels import test_fp8_kv
from tests.kernels.emulation import EmulatedKernel
from tests.kernels.harness import DEVICE, Harness
from tests.kernels.test_attention import check_attention, dense_attention

BF16, FP16 = torch.bfloat16, torch.float16
slow = pytest.mark.slow if DEVICE.type == "cpu" else lambda test: test


@cache
def emulated(variant, device):
    return EmulatedKernel("prefill_attention", variant.macros())


def emulated_map(address, shape, strides, box):
    return struct.pack("15q8x", address, *shape, *strides, *box)


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    """Run the kernel here, and fail if the portable one runs in its place."""
    if DEVICE.type == "cpu":
        if not shutil.which("g++"):
            pytest.skip("needs a GPU or g++")
        monkeypatch.setattr(prefill_attention, "on_hopper", lambda device: True)
        monkeypatch.setattr(prefill_attention, "sm_count", lambda device: 2)
        monkeypatch.setattr(prefill_attention, "_tensor_map", emulated_map)
        monkeypatch.setattr(prefill_attention, "_kernel", emulated)
    elif not is_hopper():
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr("stateline.kernels.triton.attention.attend_multi_token", None)


def attend(harness, spec, qkv, sizes, padded=None):
    """Check one step, whose padding gets the first tokens again."""
    step, at = harness.step(sizes, padded)
    tokens, kv = len(at[0]), harness.arena.kv[spec]
    given = qkv[at][torch.arange(len(step.token_ids)) % tokens]
    query = harness.kernels.rope_and_store(given, None, None, kv, step)
    expected = dense_attention(qkv, query.shape[1], ())[at]
    for _ in range(2):  # layers share a work list
        attended = harness.kernels.attention.causal(query, kv, qkv.shape[3] ** -0.5, step)
        harness.assert_close(attended[:tokens], expected, qkv.dtype)
        attended.fill_(torch.nan)


def test_the_work_list_has_the_longest_first_and_no_padding():
    pasts, sizes = (1000, 0, 60, 7), (30, 64 * 70, 5, 1)
    harness = Harness("torch", [KVSpec(1, 8)], FP16, schedule=[pasts, sizes])
    harness.progress.lengths[:] = torch.tensor(pasts)
    step, _ = harness.step(sizes, BatchShape(4600, 1, 5, 80))

    (taken, count, *_), *chunks = list_chunks(step).tolist()

    expected = [[2, 1 - 60, 60, end] for end in (64, 65)]
    expected += [[0, 6 - 1000, 1000, end] for end in (1024, 1030)]
    expected += [[1, 36, 0, 64 * n] for n in range(1, 71)]
    assert taken == 0
    assert chunks[:count] == sorted(expected, key=lambda chunk: -chunk[3])


def test_a_padded_step_with_spans_that_end_inside_a_page():
    torch.manual_seed(0)
    spec = KVSpec(1, 128)
    harness = Harness("triton", [KVSpec(1, 8), spec], FP16, schedule=[(3, 21)])
    attend(harness, spec, harness.inputs(4, 128, dtype=FP16), (3, 21), BatchShape(32, 0, 3, 4))


@slow
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"), [(4, 2, 128), (3, 1, 128), (2, 1, 256)]
)
def test_chunks_over_several_blocks_of_keys(heads, kv_heads, head_size):
    schedule = [(1, 140, 5), (70, 130, 1)]
    check_attention("triton", FP16, heads, kv_heads, head_size, 4, schedule=schedule)


@slow
@pytest.mark.parametrize("growth", [5.5, 30], ids=["within the slack", "past it"])
def test_scores_that_grow_with_each_block_of_keys(growth):
    torch.manual_seed(0)
    spec = KVSpec(1, 128)
    harness = Harness("triton", [spec], FP16, schedule=[(300,)])
    qkv = harness.inputs(4, 128, dtype=FP16)
    qkv[:, :, :2, 0], qkv[:, :, 2, 0] = 128**0.5, torch.arange(300) // 128 * growth
    attend(harness, spec, qkv, (300,))


@slow
def test_fp8_kv_through_its_dequantized_copy(monkeypatch):
    monkeypatch.setattr("stateline.kernels.triton.kv._LONG_SPAN", 8)
    test_fp8_kv.check_attention("triton", FP16, 2, 1, 128, [(3, 1, 17), (15, 1, 4)])


@slow
def test_pages_of_64_tokens_past_four_gibibytes(monkeypatch):
    monkeypatch.setattr("stateline.cache.layout._PAGE_TOKEN_CHOICES", (64,))
    first_page = 2**32 // (64 * 2 * (8 + 128) * 2) + 1
    check_attention("triton", FP16, 2, 1, 128, 8, schedule=[(150,)], first_page=first_page)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [(32, 2, 128), (16, 2, 256), (24, 4, 256), (24, 8, 128)],
    ids=["nemotron", "qwen", "qwen-27b", "minitron"],
)
def test_published_shapes(shape):
    """The first two use clusters, which the emulation lacks."""
    check_attention("triton", BF16, *shape, 32, schedule=[(700, 3, 1), (1, 1, 64), (300, 900, 2)])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32, 2, 128), (6, 3, 128), (16, 2, 256)])
def test_many_short_tiles_give_the_same_bits_each_time(shape):
    """The producer runs furthest ahead of short tiles, so a race would show here."""
    (heads, kv_heads, size), sizes = shape, tuple(range(2, 200, 3))
    spec = KVSpec(kv_heads, size)
    harness = Harness("triton", [KVSpec(1, 8), spec], BF16, schedule=[sizes])
    (step, at), kv = harness.step(sizes), harness.arena.kv[spec]
    qkv = harness.inputs(heads + 2 * kv_heads, size, dtype=BF16)[at]
    query = harness.kernels.rope_and_store(qkv, None, None, kv, step)
    first = harness.kernels.attention.causal(query, kv, size**-0.5, step)
    for _ in range(500):
        assert torch.equal(harness.kernels.attention.causal(query, kv, size**-0.5, step), first)

"""Attention within a sliding window, against dense float64."""

import pytest
import torch

from stateline.cache.specs import KVSpec, TileSpec
from stateline.kernels.kv_format import dequantize_kv, quantize_kv
from stateline.layers.attention import AttentionConfig, PagedAttention
from tests.kernels.harness import DRAFTED, DTYPES, FORMS, PADDED, Harness, kernels_of
from tests.kernels.test_attention import dense_attention, few_splits  # noqa: F401

pytestmark = pytest.mark.usefixtures("few_splits")
slow = pytest.mark.slow
# Spans that are shorter and longer than a window, from none and from a full one, beside decoding.
STEPS = [(1, 70, 5), (1, 1, 30), (40, 3, 1), (1, 1, 1)]


def check(form, dtype, window, schedule, sizes=(2, 1, 16), others=(), backend=None, **options):
    torch.manual_seed(0)
    heads, kv_heads, head_size = sizes
    layer = PagedAttention(AttentionConfig(0, *sizes, window=window))
    harness = Harness(form, [*others, layer.kv], dtype, schedule=schedule, **options)
    harness.kernels = kernels_of(form, backend)
    qkv = harness.inputs(heads + 2 * kv_heads, head_size, dtype=dtype)
    stored = qkv.double()
    if options.get("fp8_kv"):
        stored[:, :, heads:] = dequantize_kv(*quantize_kv(qkv[:, :, heads:], None), torch.float32)
    expected = dense_attention(stored, heads, (), window).flatten(2)
    for each in schedule:
        step, at = harness.step(each)
        harness.assert_close(layer(qkv[at].flatten(1), step), expected[at], dtype)


@pytest.mark.parametrize("window", [21, pytest.param(1, marks=slow), pytest.param(16, marks=slow)])
@pytest.mark.parametrize("form", FORMS)
def test_spans_of_any_length(form, window):
    check(form, torch.float32, window, STEPS)


@slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_a_window_of_several_chunks_beside_other_memory(form, dtype):
    others = [KVSpec(5, 16), TileSpec(3, (4, 8), "state")]  # so a page holds 40 tokens
    check(form, dtype, 170, [(330, 3), (1, 1), (130, 250), (1, 1)], (4, 2, 16), others)


@pytest.mark.parametrize("window", [16, pytest.param(3, marks=slow)])
@pytest.mark.parametrize("form", FORMS)
def test_drafts_that_are_taken_back_overwrite_no_key_in_the_window(form, window):
    check(form, torch.float16, window, [(45, 7, 29), *DRAFTED[3:6]])


@pytest.mark.parametrize("sizes", [(4, 2, 16), pytest.param((3, 3, 80), marks=slow)])
@pytest.mark.parametrize("form", FORMS)
def test_fp8_keys_are_rounded_alike_in_their_own_step_and_later(form, sizes):
    check(form, torch.float32, 9, [(20, 1), (1, 12), (3, 1)], sizes, fp8_kv=True)


def test_another_backend_leaves_windows_to_the_paged_kernel():
    check("torch", torch.float32, 21, STEPS, backend="torch")


@pytest.mark.parametrize(("sizes", "padded"), PADDED)
def test_padding_changes_no_live_window(sizes, padded):
    layer = PagedAttention(AttentionConfig(0, 2, 1, 16, window=5))
    harness = Harness("triton", [layer.kv], torch.float32, schedule=[(8,) * 5])
    arena = harness.arena
    arena.bytes.view(torch.float32).normal_()
    harness.progress.lengths.fill_(20)
    before = arena.bytes.clone()
    step, _ = harness.step(sizes, padded)
    assert (
        layer(harness.inputs(64, dtype=torch.float32)[0, :4], step)[: sum(sizes)].isfinite().all()
    )
    changed = (arena.bytes != before).any(1)[arena.window_table].any(1)
    assert changed.tolist() == [size > 0 for size in sizes]


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_kv", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [
        [(900, 3), (1, 1), (300, 700), (1, 1)],
        [tuple(range(261, 341)), (1,) * 80],
        [(300, 250, 255), *DRAFTED],
    ],
    ids=["split", "whole", "drafts"],
)
def test_lfm3s_shape(schedule, fp8_kv):
    check("triton", torch.bfloat16, 256, schedule, (16, 4, 128), fp8_kv=fp8_kv)

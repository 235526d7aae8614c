"""FP8 keys and values: how they are rounded, and attention over them against dense float64."""

import pytest
import torch

from stateline.cache.specs import KVSpec
from stateline.kernels import kv_format
from stateline.kernels.interface.attention import HeadNorms
from stateline.kernels.triton.kv import as_words, dequantize_for_prefill
from stateline.layers.rope import Rope, RopeAngles
from tests.kernels.harness import (
    DEVICE,
    DRAFTED,
    DTYPES,
    FORMS,
    WIDE_DTYPES,
    Harness,
    kernels_of,
    magnitudes,
    randn,
)
from tests.kernels.test_attention import BACKENDS, dense_attention, few_splits  # noqa: F401

pytestmark = pytest.mark.usefixtures("few_splits")


def stored(harness, kv, rows, positions):
    """The values and scales of [token, key or value, head, channel], by PyTorch's own FP8."""
    page_tokens = harness.arena.layout.page_tokens
    slots = harness.arena.kv_table[rows, positions // page_tokens], positions % page_tokens
    values = torch.stack((kv.keys[slots], kv.values[slots]), 1).view(torch.float8_e4m3fn).double()
    return torch.cat((values[..., ::2], values[..., 1::2]), -1), kv.scales[slots].mT[..., None]


def store(form, keys_and_values, fixed_scales=None, fp8_kv=True, norms=None, half=0):
    tokens, _, heads, head_size = keys_and_values.shape
    spec = KVSpec(heads, head_size)
    harness = Harness(form, [spec], keys_and_values.dtype, schedule=[(tokens,)], fp8_kv=fp8_kv)
    (step, at), kv = harness.step((tokens,)), harness.arena.kv[spec]
    qkv = torch.cat((keys_and_values[:, 0], *keys_and_values.unbind(1)), 1)
    angles = RopeAngles(Rope((0.5,) * half)).to(DEVICE)(step.positions) if half else None
    harness.kernels.rope_and_store(qkv, norms, angles, kv, step, fixed_scales)
    if fp8_kv:
        return stored(harness, kv, *at)
    return torch.stack(kv.gather((step.kv_slots // 16, step.kv_slots % 16), qkv.dtype), 1)


def assert_rounded_once(values, scales, exact):
    """Within half a step of E4M3, which has 3 bits after the point and steps of at least 2**-9."""
    assert ((values * scales - exact).abs() <= exact.abs() / 16 + scales / 2**10).all()


@pytest.mark.parametrize("form", FORMS)
def test_each_head_fills_fp8s_range_whatever_its_size(form):
    torch.manual_seed(0)
    exact = randn(5, 2, 3, 24) * magnitudes(5, 2, 3, 1, spread=20) / 2**8
    exact[0, 0, 0] = 0
    values, scales = store(form, exact)
    assert_rounded_once(values, scales, exact)
    assert values.abs().amax(-1).flatten().tolist() == [0] + [448] * 29


@pytest.mark.parametrize("form", FORMS)
def test_keys_are_rounded_after_their_norm_and_rope(form):
    torch.manual_seed(0)
    given, norms = randn(3, 2, 2, 16), HeadNorms(randn(16), randn(16), 0.1, 1.0)
    exact = store(form, given, fp8_kv=False, norms=norms, half=4)
    assert_rounded_once(*store(form, given, norms=norms, half=4), exact)


@pytest.mark.parametrize("form", FORMS)
def test_a_checkpoints_scales_round_as_pytorch_does_and_saturate(form):
    every = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (every[1:] + every[:-1]) / 2
    sizes = torch.cat((every, ties, ties * 1.001, torch.tensor([465, 1e4, 3e37, 1e-9, torch.inf])))
    scaled = torch.cat((sizes, -sizes)).view(-1, 1, 1, 128).expand(-1, 2, 1, -1).to(DEVICE)
    fixed = torch.tensor([0.25, 2], device=DEVICE)
    values, scales = store(form, scaled * fixed[:, None, None], fixed)
    assert (scales == fixed[:, None, None]).all()
    assert torch.equal(values, scaled.clamp(-448, 448).to(torch.float8_e4m3fn).double())


@pytest.mark.parametrize("form", FORMS)
def test_an_outlier_saturates_within_float16s_range(form):
    exact = randn(2, 2, 1, 16)
    exact[0, :, :, 3], exact[1, :, :, 3] = torch.inf, -1e30
    values, scales = store(form, exact, torch.zeros(2, device=DEVICE))
    assert (values * scales).half().isfinite().all()
    assert (values * scales)[..., 3].flatten().tolist() == [57344] * 2 + [-57344] * 2


def check_attention(form, dtype, heads, kv_heads, head_size, schedule, backend=None, gains=None):
    """The oracle reads what was stored, so the kernels are held to `dtype`'s own rounding."""
    torch.manual_seed(0)
    spec = KVSpec(kv_heads, head_size)
    harness = Harness(form, [KVSpec(1, 8), spec], dtype, schedule=schedule, fp8_kv=True)
    kernels, kv = kernels_of(form, backend), harness.arena.kv[spec]
    qkv = harness.inputs(heads + 2 * kv_heads, head_size, dtype=dtype)
    if gains:
        gains(*qkv.split([heads, kv_heads, kv_heads], 2))
    rounded = qkv.double()
    for sizes in schedule:
        step, at = harness.step(sizes)
        query = kernels.rope_and_store(qkv[at], None, None, kv, step)
        rows, positions = (each[harness.real] for each in at)
        values, scales = stored(harness, kv, rows, positions)
        rounded[rows, positions, heads:] = (values * scales).flatten(1, 2)
        attended = kernels.attention.causal(query, kv, head_size**-0.5, step)
        harness.assert_close(attended, dense_attention(rounded, heads, ())[at], dtype)


@pytest.mark.parametrize(("form", "backend"), BACKENDS)
def test_every_backend_attends_to_what_was_stored(form, backend):
    check_attention(form, torch.float16, 2, 1, 16, [(1, 20), (9, 1)], backend)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_drafts_with_a_head_of_several_slices(dtype):
    check_attention("triton", dtype, 4, 2, 80, [(2, 2, 1), DRAFTED[3]])


@pytest.mark.parametrize("dtype", [*WIDE_DTYPES, torch.float16])
def test_tokens_far_apart_in_size(dtype):
    """The operands are float16, so each factor must stay outside them."""
    far = 2.0**12 if dtype == torch.float16 else 2.0**24

    def gains(query, keys, values):
        query *= far
        keys /= far
        values *= magnitudes(*values.shape[:3], 1, spread=4) / far**0.5

    check_attention("triton", dtype, 2, 1, 32, [(12,), (1,)], gains=gains)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_long_spans_read_a_dequantized_copy(dtype, monkeypatch):
    monkeypatch.setattr("stateline.kernels.triton.kv._LONG_SPAN", 8)
    check_attention("triton", dtype, 2, 2, 24, [(3, 1, 17), (15, 1, 4)])


def test_only_long_spans_that_fit_are_copied(monkeypatch):
    def is_copied(*sizes):
        spec = KVSpec(1, 16)
        harness = Harness("torch", [spec], torch.float16, schedule=[sizes], fp8_kv=True)
        harness.arena.bytes.zero_()
        kv, (step, _) = as_words(harness.arena.kv[spec]), harness.step(sizes)
        return dequantize_for_prefill(kv, torch.float16, step)[0].scales is None

    monkeypatch.setattr(kv_format, "PREFILL_SCRATCH_BYTES", 128 * 2 * 16 * 2)
    assert [is_copied(1, 127), is_copied(1, 128), is_copied(1, 129)] == [False, True, False]
    monkeypatch.setattr(kv_format, "PREFILL_SCRATCH_BYTES", 320 * 2 * 16 * 2)
    assert [is_copied(16, 304), is_copied(17, 304)] == [True, False]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "schedule",
    [[(700, 3), (1, 1), (300, 900), (70, 9), (1, 1)], [tuple(range(1, 81)), (1,) * 80], DRAFTED],
    ids=["split", "whole", "drafts"],
)
@pytest.mark.parametrize("shape", [(24, 8, 128), (16, 2, 256)], ids=["minitron", "qwen"])
def test_published_shapes(shape, schedule):
    check_attention("triton", torch.bfloat16, *shape, schedule)

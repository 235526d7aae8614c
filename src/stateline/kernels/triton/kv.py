"""Moves keys and values, and converts them to and from the FP8 of `kernels/kv_format.py`."""

from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, target_info, tensor

from stateline.kernels import kv_format
from stateline.kernels.arena import PagedKV
from stateline.kernels.step import SPAN_OFFSET, Step
from stateline.kernels.triton.common import power_of_two
from stateline.kernels.triton.spans import load_span

_FP8_MAX = constexpr(kv_format.FP8_MAX)
_LEAST_SCALE = constexpr(kv_format.LEAST_SCALE)
_MOST_SCALE = constexpr(kv_format.MOST_SCALE)
_LONG_SPAN = 128  # tokens
_SPANS_AT_ONCE = constexpr(32)


def as_words(kv: PagedKV) -> PagedKV:
    """FP8 KV as the kernels load it: two channels to an int16, and two scales to an int32."""
    if kv.scales is None:
        return kv
    keys, values = kv.keys.view(torch.int16), kv.values.view(torch.int16)
    return PagedKV(keys, values, kv.scales.view(torch.int32))


@triton.jit
def quantize_heads(heads: tensor, fixed_scales: tensor) -> tl.tuple:
    """The bytes of float32 [head, channel], and the bits of each head's bfloat16 scale.

    It needs no FP8 instruction, so cards before sm_89 run it too.
    """
    scales = tl.max(tl.abs(heads), 1, keep_dims=True) / _FP8_MAX
    scales = tl.where(fixed_scales > 0, fixed_scales, scales)
    scale_bits = _round_off(tl.minimum(tl.maximum(scales, _LEAST_SCALE), _MOST_SCALE), 16)
    sizes = tl.abs(heads) / (scale_bits << 16).to(tl.float32, bitcast=True)
    # The factor turns float32's exponents into E4M3's, the subnormal ones too.
    stored = _round_off(tl.minimum(sizes, _FP8_MAX) * 2.0**-120, 20)
    return tl.where(heads < 0, stored | 0x80, stored).to(tl.uint8), scale_bits.to(tl.int16)


@triton.jit
def _round_off(sizes: tensor, BITS: constexpr) -> tensor:
    """A float32's bits without the lowest BITS, rounded to nearest even."""
    bits = sizes.to(tl.int32, bitcast=True)
    return (bits + ((bits >> BITS) & 1) + ((1 << (BITS - 1)) - 1)) >> BITS


@triton.jit
def load_kv_scales(pairs: tensor, real: tensor) -> tl.tuple:
    """The keys' scales and the values', in float32."""
    words = tl.load(pairs, real, 0)
    of_keys, of_values = words << 16, words >> 16 << 16
    return of_keys.to(tl.float32, bitcast=True), of_values.to(tl.float32, bitcast=True)


@triton.jit
def unpack_halves(words: tensor) -> tl.tuple:
    """The channels that these words hold of a head's first half and its second, in float16."""
    if target_info.cuda_capability_geq(8, 9):
        code: constexpr = """{ .reg .b32 paired; .reg .b16 low, high;
            prmt.b32 paired, $2, $2, 0x3120; mov.b32 {low, high}, paired;
            cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }"""
        first, second = tl.inline_asm_elementwise(
            code, "=r,=r,r", [words], (tl.float16, tl.float16), is_pure=True, pack=2
        )
    else:  # in a float16's places, the bits are 1/256 of the value
        first = ((words << 8 >> 1) & ~0x407F).to(tl.float16, bitcast=True) * 256
        second = ((words >> 1) & ~0x407F).to(tl.float16, bitcast=True) * 256
    return first, second


def dequantize_for_prefill(kv: PagedKV, dtype: torch.dtype, step: Step) -> tuple[PagedKV, Tensor]:
    """Return the KV and the page table that a step's multi-token spans should read.

    Attention converts FP8 again for each head and each chunk of queries. So long spans get a copy
    in the model's dtype, if it fits. A graph is captured with empty spans, and never has one.
    """
    table, spans = step.arena.kv_table, step.spans_cpu[step.single_token_spans :]
    sizes, starts = spans[:, SPAN_OFFSET.size], spans[:, SPAN_OFFSET.start]
    _, page_tokens, heads, half = kv.keys.shape
    counts = -(-(starts + sizes) // page_tokens)
    shape = (int(counts.sum()), 2, page_tokens, heads, 2 * half)
    room = kv_format.PREFILL_SCRATCH_BYTES // dtype.itemsize
    if sizes.mean() < _LONG_SPAN or prod(shape) > room:
        return kv, table
    # All the room is taken each time, so that the profile run counts it.
    pages = table.new_empty(room, dtype=dtype)[: prod(shape)].view(shape)
    new_table = torch.empty_like(table)
    _dequantize_pages[(int(counts.max()), heads, len(spans))](
        *kv, table, pages, new_table, table.shape[1], step.spans, step.single_token_spans,
        kv.keys.stride(0), page_tokens, heads, half, power_of_two(half),
    )  # fmt: skip
    return PagedKV(*pages.unbind(1)), new_table


@triton.jit(do_not_specialize=["table_width", "first_span"])
def _dequantize_pages(
    keys: tensor, values: tensor, scales: tensor, table: tensor, pages: tensor, new_table: tensor,
    table_width: tensor, spans: tensor, first_span: tensor,
    PAGE_STRIDE: constexpr, PAGE_TOKENS: constexpr, HEADS: constexpr, HALF: constexpr,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """A program takes one head of one page. Each span's pages follow those of the one before."""
    index, head, span = tl.program_id(0), tl.program_id(1), first_span + tl.program_id(2)
    row, _, size, start = load_span(spans, span)
    if index * PAGE_TOKENS >= start + size:
        return
    page = tl.load(table + row * table_width + index).to(tl.int64)
    new_page = index
    for first in range(first_span, span, _SPANS_AT_ONCE):
        earlier = first + tl.arange(0, _SPANS_AT_ONCE)
        sizes, starts = load_span(spans, tl.minimum(earlier, span))[2:]
        new_page += tl.sum(tl.where(earlier < span, tl.cdiv(starts + sizes, PAGE_TOKENS), 0))
    tl.store(new_table + row * table_width + index, new_page)

    token, word = tl.arange(0, PAGE_TOKENS)[:, None], tl.arange(0, BLOCK)[None, :]
    real = index * PAGE_TOKENS + token < start + size
    factors = load_kv_scales(scales + page * (PAGE_STRIDE // 2) + head * PAGE_TOKENS + token, real)
    stored, within = (keys, values), (token * HEADS + head) * HALF
    for kind in tl.static_range(2):
        words = tl.load(stored[kind] + page * PAGE_STRIDE + within + word, word < HALF)
        halves = unpack_halves(words)
        target = pages + ((new_page * 2 + kind) * (PAGE_TOKENS * HEADS * HALF) + within) * 2 + word
        for half in tl.static_range(2):
            tl.store(target + half * HALF, halves[half] * factors[kind], real & (word < HALF))


def keep_staged(staged: PagedKV, kept: PagedKV, step: Step) -> None:
    """Copy a step's staged KV into its window pages. Both are as `as_words` gives them."""
    assert step.window_slots
    _, page_tokens, heads, width = kept.keys.shape
    _keep_staged[(len(staged.keys),)](
        *staged, *kept, step.window_slots.kept, staged.keys.stride(0), kept.keys.stride(0),
        page_tokens, heads, heads * width, power_of_two(heads), power_of_two(heads * width),
    )  # fmt: skip


@triton.jit
def _keep_staged(
    staged_keys: tensor, staged_values: tensor, staged_scales: tensor,
    keys: tensor, values: tensor, scales: tensor, slots: tensor,
    STAGED_STRIDE: constexpr, PAGE_STRIDE: constexpr, PAGE_TOKENS: constexpr,
    HEADS: constexpr, WIDTH: constexpr, BLOCK_HEADS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    page, place, channel = slot // PAGE_TOKENS, slot % PAGE_TOKENS, tl.arange(0, BLOCK)
    source, target = token * STAGED_STRIDE + channel, page * PAGE_STRIDE + place * WIDTH + channel
    real = channel < WIDTH
    tl.store(keys + target, tl.load(staged_keys + source, real), real)
    tl.store(values + target, tl.load(staged_values + source, real), real)
    if scales is not None:
        head = tl.arange(0, BLOCK_HEADS)
        pairs = tl.load(staged_scales + token * (STAGED_STRIDE // 2) + head, head < HEADS)
        at = scales + page * (PAGE_STRIDE // 2) + head * PAGE_TOKENS + place
        tl.store(at, pairs, head < HEADS)

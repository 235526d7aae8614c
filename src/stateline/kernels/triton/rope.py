"""Normalises and rotates queries in place, and keys on their way into the arena."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.arena import PagedKV
from stateline.kernels.interface.attention import HeadNorms
from stateline.kernels.step import Step
from stateline.kernels.triton.common import ceil_div, power_of_two
from stateline.kernels.triton.kv import quantize_heads
from stateline.kernels.triton.pdl import issue_loads, let_next_start, wait_for_inputs, with_pdl

_HEADS_TO_A_PROGRAM = 8


def rotate(heads: Tensor, angles: Tensor) -> None:
    (tokens, count, head_size), half = heads.shape, angles.shape[2]
    _rotate[(tokens, ceil_div(count, _HEADS_TO_A_PROGRAM))](
        heads, angles, heads.stride(0), count, head_size, half, power_of_two(half),
        _HEADS_TO_A_PROGRAM,
    )  # fmt: skip


def rope_and_store(
    qkv: Tensor,
    norms: HeadNorms | None,
    angles: Tensor | None,
    kv: PagedKV,
    step: Step,
    fixed_scales: Tensor | None = None,
) -> Tensor:
    tokens, all_heads, head_size = qkv.shape
    _, page_tokens, kv_heads, _ = kv.keys.shape
    heads, half = all_heads - 2 * kv_heads, 0 if angles is None else angles.shape[2]
    _rope_and_store[(tokens, ceil_div(all_heads, _HEADS_TO_A_PROGRAM))](
        qkv, *(norms or (None, None, 0.0, 0.0)), angles, step.kv_slots,
        *kv, fixed_scales,
        qkv.stride(0), kv.keys.stride(0), page_tokens,
        heads, kv_heads, head_size, half, power_of_two(head_size), _HEADS_TO_A_PROGRAM,
        **with_pdl(),
    )  # fmt: skip
    return qkv[:, :heads]


@triton.jit
def _rotate(
    heads: tensor, angles: tensor, STRIDE: constexpr, HEADS: constexpr, D: constexpr,
    HALF: constexpr, BLOCK_HALF: constexpr, BLOCK_HEADS: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    d = tl.arange(0, BLOCK_HALF)[None, :]
    at, real = heads + token * STRIDE + head * D + d, (head < HEADS) & (d < HALF)
    angle = angles + token * (2 * HALF) + d
    cos, sin = tl.load(angle, d < HALF, 0.0), tl.load(angle + HALF, d < HALF, 0.0)
    first = tl.load(at, real, 0.0).to(tl.float32)
    second = tl.load(at + HALF, real, 0.0).to(tl.float32)
    tl.debug_barrier()  # warps may hold copies of an element, and all read before one writes
    tl.store(at, first * cos - second * sin, real)
    tl.store(at + HALF, second * cos + first * sin, real)


@triton.jit
def _rope_and_store(
    qkv: tensor, query_norm: tensor, key_norm: tensor, eps: tensor, OFFSET: constexpr,
    angles: tensor, kv_slots: tensor, keys: tensor, values: tensor,
    scales: tensor, fixed_scales: tensor,
    STRIDE: constexpr, PAGE_STRIDE: constexpr, PAGE_TOKENS: constexpr,
    HEADS: constexpr, KV_HEADS: constexpr, D: constexpr, HALF: constexpr,
    BLOCK_D: constexpr, BLOCK_HEADS: constexpr,
) -> None:  # fmt: skip
    let_next_start()
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(kv_slots + token).to(tl.int64)
    if slot < 0:
        return
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    real, is_value = (head < HEADS + 2 * KV_HEADS) & (d < D), head >= HEADS + KV_HEADS
    at = qkv + token * STRIDE + head * D + d
    turns, in_first = d < 2 * HALF, d < HALF
    away = tl.where(in_first, HALF, -HALF)
    # A decoding step waits on this kernel's latency, so all its loads come first.
    if query_norm is not None:
        weight = _norm_weight(query_norm, key_norm, head < HEADS, d, d < D)
        partner_weight = _norm_weight(query_norm, key_norm, head < HEADS, d + away, turns)
    wait_for_inputs()
    given = tl.load(at, real, 0.0)
    if HALF:
        angle = angles + token * (2 * HALF) + d % HALF
        cos, sin = tl.load(angle), tl.load(angle + HALF)
        partner = tl.load(at + away, real & turns, 0.0)
        issue_loads()

    x = given.to(tl.float32)
    if query_norm is not None:
        shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)
        x *= shrink * (weight + OFFSET)
    if HALF:
        partner = partner.to(tl.float32)
        if query_norm is not None:
            partner *= shrink * (partner_weight + OFFSET)
        x = tl.where(turns, x * cos + partner * tl.where(in_first, -sin, sin), x)
        tl.debug_barrier()  # every partner is read before a query is overwritten
    if HALF or query_norm is not None:
        tl.store(at, x, real & (head < HEADS))

    if scales is not None:
        fixed = 0.0 if fixed_scales is None else tl.load(fixed_scales + is_value.to(tl.int32))
        x, scale = quantize_heads(tl.where(is_value, given.to(tl.float32), x), fixed)
        given, d = x, d % (D // 2) * 2 + d // (D // 2)
        kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
        scales = scales.to(tl.pointer_type(tl.int16)) + slot // PAGE_TOKENS * (PAGE_STRIDE // 2)
        pair = scales + (kv_head * PAGE_TOKENS + slot % PAGE_TOKENS) * 2
        tl.store(pair + is_value.to(tl.int32), scale, (kv_head >= 0) & (kv_head < KV_HEADS))
    place = slot // PAGE_TOKENS * PAGE_STRIDE + slot % PAGE_TOKENS * (KV_HEADS * D) + d
    tl.store(keys + place + (head - HEADS) * D, x, real & (head >= HEADS) & ~is_value)
    tl.store(values + place + (head - HEADS - KV_HEADS) * D, given, real & is_value)


@triton.jit
def _norm_weight(
    query_norm: tensor, key_norm: tensor, is_query: tensor, d: tensor, real: tensor
) -> tensor:
    weight = tl.where(
        is_query, tl.load(query_norm + d, real, 0.0), tl.load(key_norm + d, real, 0.0)
    )
    return weight.to(tl.float32)

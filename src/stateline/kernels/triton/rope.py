"""Rotates queries in place, and keys on their way into the arena."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.arena import PagedKV
from stateline.kernels.step import Step
from stateline.kernels.triton.common import ceil_div, power_of_two

_HEADS_TO_A_PROGRAM = 8


def rope_and_store(qkv: Tensor, angles: Tensor | None, kv: PagedKV, step: Step) -> Tensor:
    tokens, all_heads, head_size = qkv.shape
    _, page_tokens, kv_heads, _ = kv.keys.shape
    heads, half = all_heads - 2 * kv_heads, 0 if angles is None else angles.shape[2]
    _rope_and_store[(tokens, ceil_div(all_heads, _HEADS_TO_A_PROGRAM))](
        qkv, angles, step.kv_slots, *kv, qkv.stride(0), kv.keys.stride(0), page_tokens,
        heads, kv_heads, head_size, half, power_of_two(head_size), _HEADS_TO_A_PROGRAM,
    )  # fmt: skip
    return qkv[:, :heads]


@triton.jit
def _rope_and_store(
    qkv: tensor, angles: tensor, kv_slots: tensor, keys: tensor, values: tensor,
    STRIDE: constexpr, PAGE_STRIDE: constexpr, PAGE_TOKENS: constexpr,
    HEADS: constexpr, KV_HEADS: constexpr, D: constexpr, HALF: constexpr,
    BLOCK_D: constexpr, BLOCK_HEADS: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(kv_slots + token).to(tl.int64)
    if slot < 0:
        return
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    real, is_value = (head < HEADS + 2 * KV_HEADS) & (d < D), head >= HEADS + KV_HEADS
    at = qkv + token * STRIDE + head * D + d
    x = tl.load(at, real, 0.0)

    if HALF:
        turns, in_first = d < 2 * HALF, d < HALF
        angle = angles + token * (2 * HALF) + d % HALF
        cos, sin = tl.load(angle), tl.load(angle + HALF)
        partner = tl.load(at + tl.where(in_first, HALF, -HALF), real & turns, 0.0)
        rotated = x * cos + partner * tl.where(in_first, -sin, sin)
        x = tl.where(turns & ~is_value, rotated.to(x.dtype), x)
        tl.debug_barrier()  # every partner is read before a query is overwritten
        tl.store(at, x, real & (head < HEADS))

    place = slot // PAGE_TOKENS * PAGE_STRIDE + slot % PAGE_TOKENS * (KV_HEADS * D) + d
    tl.store(keys + place + (head - HEADS) * D, x, real & (head >= HEADS) & ~is_value)
    tl.store(values + place + (head - HEADS - KV_HEADS) * D, x, real & is_value)

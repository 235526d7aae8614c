"""A chunk's products of queries and keys, where each key channel has a decay of its own (KDA).

Such decays must go into a dot's operands. Dividing each key by its decay since the chunk's start
would overflow. So the chunk is halved again and again, and a pair's decay is split at the cut that
parts it: no factor exceeds 1, and each level of halving is a dot over the whole chunk.

Logs of decays are summed by dots too, with a mask. Differences of running sums would lose a small
decay that follows a large one.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import LOG2_E, SCAN_CHUNK, dot
from stateline.kernels.triton.delta_net_ring import load_channel_decays

LEVELS = constexpr(SCAN_CHUNK.value.bit_length() - 1)


@cache
def cut_masks(device: torch.device, model_dtype: torch.dtype) -> Tensor:
    """[level, token, other]: whether the other token lies between this one and its cut.

    A level cuts blocks of 2 << level tokens in half. An extra one cuts at the chunk's start.
    The dtype is the dots': no operand leaves the range of float16, which is finer than bfloat16.
    """
    other = torch.arange(SCAN_CHUNK.value, device=device)
    token, level = other[:, None], torch.arange(LEVELS.value + 1, device=device)[:, None, None]
    cut = ((token >> level | 1) << level) % SCAN_CHUNK.value
    between = (other <= token) != (other < cut)
    return between.float() if model_dtype == torch.float32 else between.half()


@triton.jit
def weigh_by_channel(
    queries: tensor, keys: tensor, query_scale: tensor, key_scale: tensor, dt: tensor,
    a_log: tensor, dt_bias: tensor, masks: tensor, decayed: tensor, chunk_decay: tensor,
    head: tensor, real: tensor, final: tensor, K: constexpr,
) -> tl.tuple:  # fmt: skip
    """Each scaled query times what is left of the keys, and each scaled key times the scaled keys.

    `dt` and `decayed` point to the tokens' rows. The latter gets the scaled queries and keys as
    they read the state before the chunk, and the keys as they are after its `final` tokens.
    `chunk_decay` gets what is left of that state by then.
    """
    DTYPE: constexpr = masks.dtype.element_ty
    own = tl.sum(queries.to(tl.float32) * keys, 1) * query_scale
    queries = (queries * query_scale[:, None]).to(DTYPE)
    keys = (keys * key_scale[:, None]).to(DTYPE)
    t, k, length = tl.arange(0, SCAN_CHUNK), tl.arange(0, keys.shape[1])[None, :], 1 / key_scale
    inside = real[:, None] & (k < K)
    steps = (load_channel_decays(dt, a_log, dt_bias, head, k, inside, K) * LOG2_E).to(DTYPE)

    up_to, to_fold = _load_mask(masks, LEVELS), tl.where(final[:, None], steps, 0.0)
    tl.store(chunk_decay + k, tl.exp2(tl.sum(to_fold.to(tl.float32), 0, keep_dims=True)), k < K)
    at_fold = keys * _decay(1 - up_to, to_fold)
    tl.store(decayed + 2 * K + k, at_fold * tl.where(final, length, 0.0)[:, None], inside)
    since_start = _decay(up_to, steps)
    tl.store(decayed + k, queries * since_start, inside)
    tl.store(decayed + K + k, keys * since_start, inside)

    scores = tl.zeros((SCAN_CHUNK, SCAN_CHUNK), DTYPE)
    overlaps = tl.zeros((SCAN_CHUNK, SCAN_CHUNK), DTYPE)
    for level in tl.range(LEVELS, num_stages=1 if DTYPE.is_fp32() else 2):
        decay = _decay(_load_mask(masks, level), steps)
        # A key that a higher level's cut parts from the token is wrong until that level.
        at_cut, parted = keys * decay, t[None, :] < t[:, None] >> level << level
        scores = tl.where(parted, dot(queries * decay, tl.trans(at_cut)).to(DTYPE), scores)
        overlaps = tl.where(parted, dot(at_cut, tl.trans(at_cut)).to(DTYPE), overlaps)
    return tl.where(t[:, None] == t[None, :], own[:, None], scores * length[None, :]), overlaps


@triton.jit
def _decay(mask: tensor, steps: tensor) -> tensor:
    return tl.exp2(dot(mask, steps)).to(steps.dtype)


@triton.jit
def _load_mask(masks: tensor, level: tensor) -> tensor:
    t = tl.arange(0, SCAN_CHUNK)
    return tl.load(masks + (level * SCAN_CHUNK + t[:, None]) * SCAN_CHUNK + t[None, :])

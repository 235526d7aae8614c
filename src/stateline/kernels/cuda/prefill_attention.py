"""Launches prefill_attention.cu: causal attention for multi-token spans on Hopper."""

import struct
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from stateline.kernels.arena import PagedKV
from stateline.kernels.cuda.card import on_hopper, sm_count
from stateline.kernels.step import SCAN_CHUNK

if TYPE_CHECKING:
    from stateline.kernels.cuda.nvrtc import CudaKernel

_ARGUMENTS = struct.Struct("128s128s128s3Pif32x")  # the kernel's `Arguments`
_BARRIER_BYTES = 256  # and all else in the kernel's `Shared`, which checks this
_ATOM = 64  # channels: a row of the 128-byte swizzle


class AttentionTiling(NamedTuple):
    """How the kernel divides its work."""

    keys: int  # to a block
    stages: int  # each holds one block's keys, or its values
    queries_in_registers: bool  # which leaves more of shared memory's bandwidth to the keys
    consumers: int  # heads to a thread block
    cluster: int = 1  # thread blocks that share their keys


# By the head's size, fastest first. The card is at its power limit, so sharing a copy pays.
_TILINGS = {
    128: (
        AttentionTiling(80, 8, False, consumers=3),
        AttentionTiling(128, 6, True, consumers=2, cluster=2),
        AttentionTiling(128, 6, True, consumers=2),
    ),
    256: (
        AttentionTiling(80, 4, False, consumers=2, cluster=2),
        AttentionTiling(80, 4, False, consumers=2),
    ),
}


class AttentionVariant(NamedTuple):
    """All that the kernel is compiled for."""

    tiling: AttentionTiling
    heads: int
    kv_heads: int
    head_size: int
    page_tokens: int
    dtype: torch.dtype

    def macros(self) -> dict[str, object]:
        tiling, bfloat16 = self.tiling, self.dtype == torch.bfloat16
        scores, totals = tiling.keys // 2, self.head_size // 2
        return {
            **{name.upper(): int(value) for name, value in tiling._asdict().items()},
            "HEADS": self.heads,
            "KV_HEADS": self.kv_heads,
            "D": self.head_size,
            "PAGE_TOKENS": self.page_tokens,
            "SHARED_BYTES": self.shared_bytes,
            "BFLOAT16": int(bfloat16),
            "HALF": '"bf16"' if bfloat16 else '"f16"',
            "SCORES_SHAPE": f'"m64n{tiling.keys}k16"',
            "SCORES_SUMS(sums)": _sums(scores),
            "SCORES_OPERANDS": _operands(scores, 4),
            "SCORES_FLAG": f'"%{scores + 5}"',
            "SHARED_SCORES_OPERANDS": _operands(scores, 1),
            "SHARED_SCORES_FLAG": f'"%{scores + 2}"',
            "TOTALS_SHAPE": f'"m64n{self.head_size}k16"',
            "TOTALS_SUMS(sums)": _sums(totals),
            "TOTALS_OPERANDS": _operands(totals, 4),
        }

    @property
    def shared_bytes(self) -> int:
        tiling = self.tiling
        heads = tiling.stages * tiling.keys + tiling.consumers * SCAN_CHUNK
        return heads * self.head_size * 2 + _BARRIER_BYTES


def _sums(count: int) -> str:
    return ", ".join(f'"+f"(sums[{index}])' for index in range(count))


def _operands(sums: int, first: int) -> str:
    """A wgmma's sums, its first operand in so many registers, and its second."""
    names = [f"%{index}" for index in range(sums + first + 1)]
    a = names[sums] if first == 1 else f"{{{', '.join(names[sums:-1])}}}"
    return f'"{{{", ".join(names[:sums])}}}, {a}, {names[-1]}"'


def hopper_tiling(query: Tensor, kv: PagedKV) -> AttentionTiling | None:
    """Choose a tiling. None if the kernel isn't for this card, dtype or shape of heads."""
    if not on_hopper(query.device) or query.element_size() != 2 or kv.scales is not None:
        return None
    group, tilings = query.shape[1] // kv.keys.shape[2], _TILINGS.get(query.shape[2], ())
    return next((it for it in tilings if group % (it.consumers * it.cluster) == 0), None)


def prefill_attention(
    query: Tensor, kv: PagedKV, table: Tensor, out: Tensor, scale: float, work: Tensor,
    tiling: AttentionTiling,
) -> None:  # fmt: skip
    """Write the multi-token spans' rows of `out`.

    `scale` is for a softmax in base 2, and `work` is from `list_chunks`.
    """
    (tokens, heads, head_size), (pages, page_tokens, kv_heads, _) = query.shape, kv.keys.shape
    atoms, token_bytes = head_size // _ATOM, 2 * kv.keys.stride(1)
    of_queries = _tensor_map(
        query.data_ptr(),
        (_ATOM, tokens, atoms, heads, 1),
        (2 * query.stride(0), 2 * _ATOM, 2 * head_size, 2 * query.stride(0)),
        (_ATOM, SCAN_CHUNK, atoms, tiling.consumers, 1),
    )
    # A box is 16 tokens of one head of one page.
    of_keys, of_values = (
        _tensor_map(
            stored.data_ptr(),
            (_ATOM, 8, kv_heads * atoms, page_tokens // 8, pages),
            (token_bytes, 2 * _ATOM, 8 * token_bytes, 2 * stored.stride(0)),
            (_ATOM, 8, atoms, 2, 1),
        )
        for stored in (kv.keys, kv.values)
    )
    pointers = (tensor.data_ptr() for tensor in (table, work, out))
    arguments = _ARGUMENTS.pack(of_queries, of_keys, of_values, *pointers, table.stride(0), scale)
    tiles = (len(work) - 1) * heads // tiling.consumers
    blocks = min(tiles, sm_count(query.device) // tiling.cluster * tiling.cluster)
    variant = AttentionVariant(tiling, heads, kv_heads, head_size, page_tokens, query.dtype)
    _kernel(variant, query.device).launch((blocks, 1, 1), arguments)


def _tensor_map(address: int, *sizes: tuple[int, ...]) -> bytes:
    from stateline.kernels.cuda.nvrtc import tensor_map  # its bindings are slow to import

    return tensor_map(address, *sizes)


@cache
def _kernel(variant: AttentionVariant, device: torch.device) -> "CudaKernel":
    from stateline.kernels.cuda.nvrtc import CudaKernel

    threads = 128 * (1 + variant.tiling.consumers)
    return CudaKernel("prefill_attention", variant.macros(), threads, variant.shared_bytes)

"""Programmatic dependent launch (PDL): on Hopper, a kernel starts while the one before finishes.

At batch 1 this keeps the memory busy with the next weight while the small kernels run.

A kernel that is launched `with_pdl()` calls `let_next_start` and then `wait_for_inputs`. Before
that wait it may write nothing, and read only what is older than the step's first layer: weights,
spans, page tables, and its own layer's memory. At least one of its programs must reach the wait,
or the next kernel's wait would not cover the earlier kernels. So no launch may be all padding.
A kernel that waits before it calls `let_next_start` lets the next one read its inputs early too.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language import target_info

_PIECE = tl.constexpr(2**14)  # bytes to a bulk prefetch
_PREFETCHERS = 128  # programs


@cache
def with_pdl() -> dict[str, Any]:
    hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
    return {"launch_pdl": hopper}


@triton.jit
def let_next_start() -> None:
    if target_info.cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_inputs() -> None:
    if target_info.cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_wait()


@triton.jit
def issue_loads() -> None:
    """Start all the loads above before the arithmetic below, so that their latencies overlap.

    To save registers, ptxas would start each just before its use. It moves arithmetic across a
    barrier, but not across a loop, so this is a loop that never repeats.
    """
    if target_info.cuda_capability_geq(9, 0):
        code: tl.constexpr = """{ .reg .pred never; again: mov.u32 $0, %smid;
            setp.eq.u32 never, $0, -1; @never nanosleep.u32 0; @never bra again; }"""
        tl.inline_asm_elementwise(code, "=r,~{memory}", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch(lines: tl.tensor) -> None:
    """Ask the L2 cache for the 128 bytes at each address, without waiting for them."""
    if target_info.cuda_capability_geq(9, 0):
        code: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l", [lines], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_weights(
    weights: tl.tensor, size: tl.tensor, program: tl.tensor, programs: tl.tensor
) -> None:
    """Have TMA bring one program's share of `size` bytes, a multiple of 16, into the L2 cache."""
    if target_info.cuda_capability_geq(9, 0):
        code: tl.constexpr = """{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;
            @first cp.async.bulk.prefetch.L2.global [$1], $2; }"""
        for done in range(program * _PIECE, size, programs * _PIECE):
            piece = weights.to(tl.pointer_type(tl.int8)) + done, tl.minimum(size - done, _PIECE)
            tl.inline_asm_elementwise(code, "=&r,l,r", piece, tl.int32, is_pure=False, pack=1)


def bytes_to_prefetch(weights: torch.Tensor | None, most: int) -> int:
    """How much of the start of `weights` suits `prefetch_weights`."""
    if weights is None or weights.data_ptr() % 16:
        return 0
    return min(weights.nbytes, most) // 16 * 16


def start_prefetch(weights: torch.Tensor, most: int) -> None:
    """Launch a kernel that only prefetches the start of `weights`."""
    _prefetch_only[(_PREFETCHERS,)](weights, bytes_to_prefetch(weights, most), num_warps=1)


@triton.jit(do_not_specialize=["size"])
def _prefetch_only(weights: tl.tensor, size: tl.tensor) -> None:
    prefetch_weights(weights, size, tl.program_id(0), tl.num_programs(0))

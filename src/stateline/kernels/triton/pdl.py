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
def prefetch(lines: tl.tensor) -> None:
    """Ask the L2 cache for the 128 bytes at each address, without waiting for them."""
    if target_info.cuda_capability_geq(9, 0):
        code: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l", [lines], tl.int32, is_pure=False, pack=1)

"""How packed_gemm.cu is cut into blocks and warps. benchmarks/packed_gemm.py times the choices.

Only an H100 was timed. Other cards get tilings that need neither wgmma nor its shared memory.
"""

from functools import cache
from typing import NamedTuple

from stateline.kernels.interface.packed import FRAGMENT_ROWS
from stateline.kernels.triton.common import ceil_div, is_hopper, power_of_two

_SMS = 132  # of an H100
_STRIPS_TO_A_WARP = 4  # at most


class WarpTiling(NamedTuple):
    """The kernel's macros of these names."""

    tokens: int
    row_warps: int
    strips: int
    depth_warps: int
    fragments: int
    stages: int  # at most: as many as fit
    wgmma: bool = False

    @property
    def rows(self) -> int:
        return self.row_warps * self.strips * FRAGMENT_ROWS


_WGMMA_TILINGS = (
    WarpTiling(64, 4, 1, 2, 2, 4, wgmma=True),
    WarpTiling(64, 8, 1, 2, 2, 4, wgmma=True),
    WarpTiling(64, 12, 1, 1, 2, 4, wgmma=True),
    WarpTiling(128, 4, 1, 2, 2, 3, wgmma=True),
    WarpTiling(128, 4, 2, 2, 1, 4, wgmma=True),
    WarpTiling(128, 12, 1, 1, 2, 4, wgmma=True),
    WarpTiling(128, 8, 2, 1, 1, 4, wgmma=True),
)


def dense_tiling(tokens: int, rows: int) -> WarpTiling | None:
    """None: with so many tokens, it is faster to dequantize the matrix for cuBLAS.

    The choice is that of a power of two, so that the warm-up compiles every one.
    """
    if is_hopper():
        return _hopper_tiling(min(power_of_two(tokens), 1024), rows) if tokens <= 1536 else None
    if tokens == 1:
        return WarpTiling(1, 1, 2, 4, 2, 5)
    if tokens <= 32:
        return WarpTiling(power_of_two(tokens, least=8), 1, 3, 4, 1, 4)
    return WarpTiling(64, 4, 2, 1, 2, 3) if tokens <= 512 else None


def invariant_tiling(tokens: int) -> WarpTiling:
    """All of these share the depth among warps alike, so they sum it in one order.

    They fit in shared memory in every format, or `GemmVariant.fitted` would share it otherwise.
    """
    if tokens <= 16:
        return WarpTiling(16, 2, 1, 2, 2, 6)
    if not is_hopper():
        return WarpTiling(32, 4, 1, 2, 2, 3)
    return _WGMMA_TILINGS[0 if tokens <= 64 else 1]


def grouped_tiling(tokens: int) -> WarpTiling:
    """Choose for the experts' tiles of so many tokens."""
    if tokens == 1:
        return WarpTiling(1, 1, 2, 4, 1, 3)
    if tokens <= 16:
        return WarpTiling(16, 2, 4, 2, 1, 5)
    if is_hopper():
        return WarpTiling(tokens, tokens // 16, 2, 1, 1, 4, wgmma=True)
    return WarpTiling(tokens, tokens // 16, 128 // tokens, 1, 1, 4)


@cache
def _hopper_tiling(tokens: int, rows: int) -> WarpTiling:
    if tokens > 32:
        return min(_WGMMA_TILINGS, key=lambda tiling: _estimated_time(tiling, tokens, rows))
    # With few rows, each SM gets one block, whose many warps split the depth.
    strips = ceil_div(rows, _SMS * FRAGMENT_ROWS)
    few_rows = strips <= _STRIPS_TO_A_WARP
    if tokens == 1:
        return WarpTiling(1, 1, 1, 8, 4, 3) if few_rows else WarpTiling(1, 1, 2, 4, 2, 5)
    if tokens <= 16:
        return WarpTiling(max(tokens, 8), *((1, strips, 8) if few_rows else (2, 2, 4)), 2, 3)
    return WarpTiling(32, 1, strips, 4, 2, 4) if few_rows else WarpTiling(32, 4, 1, 2, 2, 4, True)


def _estimated_time(tiling: WarpTiling, tokens: int, rows: int) -> int:
    """Waves of blocks, times a block's cost. Each side costs a little more than its length."""
    blocks = ceil_div(tokens, tiling.tokens) * ceil_div(rows, tiling.rows)
    return ceil_div(blocks, _SMS) * (tiling.rows + 50) * (tiling.tokens + 64)

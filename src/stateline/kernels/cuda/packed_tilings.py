"""How packed_gemm.cu is cut into blocks and warps, by the number of tokens."""

from typing import NamedTuple

from stateline.kernels.interface.packed import FRAGMENT_ROWS
from stateline.kernels.triton.common import ceil_div, is_hopper, power_of_two


class WarpTiling(NamedTuple):
    """The kernel's macros of these names."""

    tokens: int
    row_warps: int
    strips: int
    depth_warps: int
    fragments: int
    stages: int
    blocks_to_an_sm: int = 1  # the least for which there must be registers
    wgmma: bool = False

    @property
    def rows(self) -> int:
        return self.row_warps * self.strips * FRAGMENT_ROWS

    def tiles(self, tokens: int) -> int:
        return ceil_div(tokens, self.tokens)


def dense_tiling(tokens: int, rows: int) -> WarpTiling | None:
    """None: there are so many tokens that cuBLAS is faster, even after dequantizing."""
    if tokens > 1024:
        return None
    return grouped_tiling(1 if tokens == 1 else min(power_of_two(tokens, 16), 128))


def grouped_tiling(tokens: int) -> WarpTiling:
    if tokens == 1:
        return WarpTiling(1, 1, 2, 8, 1, 4)
    if tokens <= 16:
        return WarpTiling(16, 2, 2, 4, 1, 4)
    if is_hopper():
        return WarpTiling(tokens, 8, 1, 1, 2, 4, wgmma=True)
    return WarpTiling(tokens, 4, 2, 1, 1, 4)

"""What the kernels share: the card's limits, a state's tiles, and a few functions."""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, target_info, tensor

from stateline.cache import layout
from stateline.kernels import step

SCAN_CHUNK = constexpr(step.SCAN_CHUNK)
SCAN_BLOCK = constexpr(step.SCAN_BLOCK)
FOLD = constexpr(step.FOLD)
# The most ring entries that wait to be folded, and also the smallest side of a `tl.dot`.
RING_BLOCK = constexpr(16)
LOG2_E = constexpr(1.4426950408889634)
_ALIGNMENT = constexpr(layout.ALIGNMENT)


class Tiling(NamedTuple):
    """How a GEMM is cut into programs, and how each is launched."""

    tokens: int  # to a program: BLOCK_M
    columns: int  # of the result, which are rows of the weight: BLOCK_N
    depth_bytes: int  # of an input row at a time: BLOCK_K, in bytes
    warps: int
    stages: int
    split_k: int = 1  # parts of the depth, each with programs and a partial result of its own


@cache
def shared_memory() -> int:
    """A program's bytes of shared memory. An unknown GPU, or the interpreter, gets the least."""
    target = target_info.current_target()
    return {80: 163, 90: 227, 100: 227}.get(target.arch if target else 0, 99) * 1024


def stages_that_fit(wanted: int, stage_bytes: int) -> int:
    """Cap `num_stages` for a loop that loads `stage_bytes` a turn, to fit in shared memory."""
    return max(min(wanted, shared_memory() // stage_bytes), 1)


@cache
def is_hopper() -> bool:
    """Whether the GPU is sm_90, the only generation on which some configurations were timed."""
    target = target_info.current_target()
    return target is not None and target.arch == 90


def power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


def dot_width(size: int) -> int:
    """The smallest side of a `tl.dot` that covers `size`."""
    return power_of_two(size, least=16)


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


@triton.jit
def find_tile(
    arena: tensor, pages: tensor, slot: tensor, SIZE: constexpr, PAGE_BYTES: constexpr
) -> tensor:
    """The address of a tile of SIZE elements."""
    return find_tiles(arena, pages, slot, 1, SIZE, PAGE_BYTES)[0]


@triton.jit
def find_tiles(
    arena: tensor, pages: tensor, slot: tensor, COUNT: constexpr, SIZE: constexpr,
    PAGE_BYTES: constexpr,
) -> tl.tuple:  # fmt: skip
    """Look up COUNT neighbouring tiles, which lie in at most two pages, ahead of a loop.

    This works out their `TilePlacement` again, so that it is known at compile time.
    """
    ITEM: constexpr = arena.dtype.element_ty.primitive_bitwidth // 8
    STRIDE: constexpr = (SIZE * ITEM + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT // ITEM
    PAGE: constexpr = PAGE_BYTES // ITEM
    PER_PAGE: constexpr = PAGE // STRIDE
    if not isinstance(COUNT, tl.tensor):  # it may also be known only at run time
        tl.static_assert(COUNT <= PER_PAGE + 1)
    first_page = tl.load(pages + slot // PER_PAGE).to(tl.int64)
    last_page = tl.load(pages + (slot + COUNT - 1) // PER_PAGE).to(tl.int64)
    first = arena + (first_page * PAGE + slot % PER_PAGE * STRIDE)
    jump = (last_page - first_page) * PAGE - PER_PAGE * STRIDE
    return first, STRIDE, -(slot % PER_PAGE) + PER_PAGE, jump


@triton.jit
def nth_tile(tiles: tl.tuple, index: tensor) -> tensor:
    """The address of one of the tiles that `find_tiles` has looked up."""
    first, stride, in_first_page, jump = tiles
    return first + (tl.where(in_first_page > index, 0, jump) + index * stride)


@triton.jit
def only_if(condition: tensor, mask: tensor) -> tensor:
    """`mask & condition` for a scalar condition, which the interpreter takes for an integer."""
    return (mask & condition) != 0


@triton.jit
def dot(left: tensor, right: tensor, total: tensor | None = None) -> tensor:
    """`tl.dot`, without its default of rounding float32 operands to TF32."""
    if left.dtype == tl.float32:
        return tl.dot(left, right, total, input_precision="ieee")
    else:  # noqa: RET505 (Triton compiles what follows an early return)
        return tl.dot(left, right, total)


@triton.jit
def silu(x: tensor) -> tensor:
    return x / (1 + tl.exp2(x * -LOG2_E))


@triton.jit
def activation_of(x: tensor, ACTIVATION: constexpr) -> tensor:
    if ACTIVATION == "silu":
        y = silu(x)
    elif ACTIVATION == "gelu":
        y = x * (0.5 + 0.5 * tl.erf(x * 0.5**0.5))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        y = x * tl.sigmoid((x + x * x * x * 0.044715) * 1.5957691216057308)
    elif ACTIVATION == "relu2":
        y = x * tl.maximum(x, 0.0)
    else:
        y = tl.sigmoid(x)
    return y


@triton.jit
def softplus(x: tensor) -> tensor:
    small = tl.exp(-tl.abs(x))
    # log(1 + small) loses the digits of a small argument, and its series does not.
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
    return tl.maximum(x, 0) + tl.where(small < 0.03, series, tl.log(1 + small))

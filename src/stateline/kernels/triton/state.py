"""Loads and stores a folded state, in any format of `kernels/state_format.py`, and copies pages.

A tile has ROWS rows of COLUMNS values. `scales` points to its first row's scale, or is None.
`row` is a column of indices, and `column` a row of them.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels import state_format
from stateline.kernels.arena import Tiles
from stateline.kernels.triton.common import ceil_div, dot, only_if, power_of_two

_MANTISSA_BITS = constexpr(state_format.MANTISSA_BITS)
_ROW_EXPONENT = constexpr(state_format.ROW_EXPONENT)
_INT8_MAX = constexpr(state_format.INT8_MAX)
_LEAST_INT8_SCALE = constexpr(state_format.LEAST_INT8_SCALE)
_LOW_PART = constexpr(128)  # an int8 operand's second part counts in these fractions of its first
_EXPONENT_OF_ONE = constexpr(127)
_WORDS_TO_A_PROGRAM = 4096


def tile_arguments(memory: Sequence[Tiles]) -> list[Tensor | int | None]:
    """A pointer and a first slot for the state, for its scales, and for each ring."""
    state, *rings = memory
    arguments: list[Tensor | int | None] = []
    for tiles in (state, state.scales, *rings):
        arguments += (None, 0) if tiles is None else (tiles.slots, tiles.first_slot)
    return arguments


def state_columns(state: Tiles) -> int:
    """The side of a `tl.dot` that covers a row of the state. In int8 it is at least 32."""
    return power_of_two(state.slots.shape[3], least=32 if state.slots.itemsize == 1 else 16)


@triton.jit
def load_state(
    tile: tensor, scales: tensor, row: tensor, column: tensor, written: tensor,
    ROWS: constexpr, COLUMNS: constexpr,
) -> tensor:  # fmt: skip
    """Some rows of a tile in float32, or zeros if it has not been `written`."""
    in_rows = only_if(written, row < ROWS)
    stored = tl.load(tile + (row * COLUMNS + column), in_rows & (column < COLUMNS), 0)
    return dequantize(stored.to(tl.float32), load_scales(scales, row, in_rows))


@triton.jit
def store_state(
    tile: tensor, scales: tensor, row: tensor, column: tensor, state: tensor,
    ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Store some whole rows of a tile. `state` must be zero past COLUMNS."""
    if scales is not None:
        state, stored_scales = quantize_state(state, tile.dtype.element_ty)
        tl.store(scales + row, stored_scales, row < ROWS)
    tl.store(tile + (row * COLUMNS + column), state, (row < ROWS) & (column < COLUMNS))


@triton.jit
def quantize_state(state: tensor, DTYPE: constexpr) -> tl.tuple:
    """Float32 rows in int8 or float16, and each one's scale as it is stored."""
    if DTYPE.is_int8():
        stored_scales = _int8_scales(state)
        values = _to_int8(state * (1 / stored_scales))
    else:
        values, exponents = _to_float16(state)
        stored_scales = exponents.to(tl.uint8)
    return values, stored_scales


@triton.jit
def load_scales(scales: tensor, row: tensor, mask: tensor) -> tensor:
    """Each row's scale as it is stored, or that of 1 if the state has no scales."""
    one = tl.full((), _EXPONENT_OF_ONE, tl.int32)
    return one if scales is None else tl.load(scales + row, mask, 0)


@triton.jit
def dequantize(values: tensor, stored_scales: tensor) -> tensor:
    """Apply row scales. This is apart from `load_scales` so that work can hide that load."""
    if stored_scales.dtype != tl.float32:
        stored_scales = _scale_of(stored_scales.to(tl.int32))
    return values * stored_scales


@triton.jit
def as_operand(vectors: tensor, scales: tensor) -> tl.tuple:
    """Convert 16-bit rows to a scaled state's own format. Return them, and each one's scale.

    The state can then go from shared memory to the tensor cores with no conversion. In int8 the
    rows come in two parts, which together keep 15 bits.
    """
    if scales is None or vectors.dtype == tl.float32:
        operand, scale = vectors, tl.full((vectors.shape[0], 1), 1.0, tl.float32)
    elif scales.dtype.element_ty == tl.float32:
        scale = _int8_scales(vectors.to(tl.float32))
        exact = vectors.to(tl.float32) * (1 / scale)
        high = _to_int8(exact)
        operand = tl.join(high, _to_int8((exact - high.to(tl.float32)) * _LOW_PART))
        scale /= _LOW_PART
    else:
        operand, exponents = _to_float16(vectors.to(tl.float32))
        scale = _scale_of(exponents)
    return operand, scale


@triton.jit
def times_operand(state: tensor, operand: tensor) -> tensor:
    """Each stored row of a state times each row of what `as_operand` made, in float32."""
    if operand.dtype == tl.int8:
        high, low = tl.split(operand)
        product = tl.dot(state, tl.trans(high)) * _LOW_PART + tl.dot(state, tl.trans(low))
    else:
        product = dot(state.to(operand.dtype), tl.trans(operand))
    return product.to(tl.float32)


@triton.jit
def _int8_scales(values: tensor) -> tensor:
    return tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True) / _INT8_MAX, _LEAST_INT8_SCALE)


@triton.jit
def _to_int8(values: tensor) -> tensor:
    """Round to nearest. The sum's lowest bits are the integer, and a GPU's own cast is slow."""
    return (values + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _to_float16(values: tensor) -> tl.tuple:
    """Float16 values, and the exponent of each row's scale."""
    largest = tl.max(tl.abs(values), 1, keep_dims=True).to(tl.int32, bitcast=True)
    exponents = tl.maximum((largest >> _MANTISSA_BITS) - _ROW_EXPONENT, 1)
    inverse = _scale_of(-exponents + _EXPONENT_OF_ONE * 2)
    return (values * inverse).to(tl.float16), exponents


@triton.jit
def _scale_of(exponents: tensor) -> tensor:
    return (exponents << _MANTISSA_BITS).to(tl.float32, bitcast=True)


def copy_pages(pages: Tensor, moves: Tensor) -> None:
    """Save or restore all of a step's snapshots in one launch."""
    words = pages.view(torch.int32)
    grid = len(moves), ceil_div(words.shape[1], _WORDS_TO_A_PROGRAM)
    _copy_pages[grid](words, moves, words.shape[1], _WORDS_TO_A_PROGRAM, num_warps=8)


@triton.jit
def _copy_pages(pages: tensor, moves: tensor, WORDS: constexpr, BLOCK: constexpr) -> None:
    move = moves + 2 * tl.program_id(0)
    source, target = tl.load(move), tl.load(move + 1)
    word = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(pages + source * WORDS + word, word < WORDS)
    tl.store(pages + target * WORDS + word, words, word < WORDS)

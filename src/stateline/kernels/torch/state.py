"""Reads and writes a folded state, in any format of `kernels/state_format.py`, and copies pages."""

import torch
from torch import Tensor

from stateline.kernels.arena import Tiles
from stateline.kernels.state_format import INT8_MAX, LEAST_INT8_SCALE, MANTISSA_BITS, ROW_EXPONENT
from stateline.kernels.torch.spans import SpanGroup


def read_state(tiles: Tiles, group: SpanGroup) -> Tensor:
    """Float32 [sequence, tile, row, column]. A sequence that has folded nothing gets zeros."""
    state = tiles.gather(group.state_pages).float()
    if tiles.scales is not None:
        state *= _scale_of(tiles.scales.gather(group.state_pages))[:, 0, :, :, None]
    for index, span in enumerate(group.spans):
        if not span.folded:
            state[index] = 0
    return state


def write_state(tiles: Tiles, state_pages: Tensor, state: Tensor) -> None:
    """Store float32 [sequence, tile, row, column] in those sequences' pages."""
    if tiles.scales is not None:
        state, scales = _quantize(state, tiles.slots.dtype)
        tiles.scales.slots[tiles.scales.index(state_pages)] = scales[:, None]
    tiles.slots[tiles.index(state_pages)] = state.to(tiles.slots.dtype)


def round_state(tiles: Tiles, state: Tensor) -> Tensor:
    """What `read_state` would return, had this state been written to these tiles."""
    if tiles.scales is None:
        return state.to(tiles.slots.dtype).float()
    values, scales = _quantize(state, tiles.slots.dtype)
    return values.float() * _scale_of(scales)[..., None]


def _quantize(state: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Float32 rows in int8 or float16, and each one's scale as it is stored."""
    largest = state.abs().amax(-1)
    if dtype == torch.int8:
        scales = (largest / INT8_MAX).clamp_(min=LEAST_INT8_SCALE)
        return (state / scales[..., None]).round_().to(dtype), scales
    exponents = largest.view(torch.int32) >> MANTISSA_BITS
    scales = (exponents - ROW_EXPONENT).clamp_(min=1).to(torch.uint8)
    return (state / _scale_of(scales)[..., None]).to(dtype), scales


def _scale_of(stored: Tensor) -> Tensor:
    if stored.dtype == torch.float32:
        return stored
    return (stored.int() << MANTISSA_BITS).view(torch.float32)


def copy_pages(pages: Tensor, moves: Tensor) -> None:
    for source, target in moves.tolist():
        pages[target] = pages[source]

"""Sends each span to the Mamba-2 kernel for its size."""

from typing import Any

import torch
from torch import Tensor

from stateline.kernels.interface.mamba2 import Mamba2Memory, Mamba2Weights
from stateline.kernels.step import CHUNK, Step
from stateline.kernels.triton.common import ceil_div, dot_width, is_hopper, power_of_two
from stateline.kernels.triton.mamba2_decode import COLUMNS, decode
from stateline.kernels.triton.mamba2_prefill import DECAY_ROWS, fill_ring, prepare_decays, scan
from stateline.kernels.triton.mamba2_verify import verify
from stateline.kernels.triton.overlap import overlapped

VERIFY = {"num_warps": 4}
_HEADS_TO_PREPARE = 32
_PROGRAMS_TO_FILL_A_GPU = 256


def mamba2_scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    weights: Mamba2Weights,
    memory: Mamba2Memory,
    step: Step,
) -> Tensor:
    y = x.new_empty(x.shape)
    (_, heads, head_size), (_, groups, state_size) = x.shape, b.shape
    layout = step.arena.layout
    tiles = [value for tiles in memory for value in (tiles.slots, tiles.first_slot)]
    arguments = (
        x,
        b,
        c,
        y,
        weights.a_log,
        weights.skip,
        step.spans,
        step.arena.state_table,
        *tiles,
    )
    sizes: dict[str, Any] = {
        "STATE_PAGES": layout.state_pages,
        "PAGE_BYTES": layout.page_bytes,
        "X_STRIDE": x.stride(0),
        "B_STRIDE": b.stride(0),
        "H": heads,
        "G": groups,
        "P": head_size,
        "N": state_size,
        "BLOCK_P": dot_width(head_size),
        "BLOCK_N": dot_width(state_size),
        "RING": step.ring_entries,
    }
    raw_dt = (dt, weights.dt_bias, *weights.dt_limits, dt.stride(0))

    short = step.short_count
    if short and step.width > 1:
        verify[(heads, short)](*arguments, *raw_dt, **sizes, **VERIFY, **overlapped())
    elif short:
        block = _heads_to_a_program(short, heads // groups, memory)
        decode[(heads // block, short)](
            *arguments,
            *raw_dt,
            HEADS=block,
            **sizes,
            **_decode_config(block, memory),
            **overlapped(),
        )
    if step.long_count:
        blocks = step.blocks.shape[0]
        decays = x.new_empty(blocks, heads, DECAY_ROWS.value, CHUNK, dtype=torch.float32)
        prepare_decays[(blocks, ceil_div(heads, _HEADS_TO_PREPARE))](
            decays, weights.a_log, step.spans, step.blocks, *raw_dt, heads, _HEADS_TO_PREPARE
        )
        grid = (heads, step.long_count)
        scan[grid](*arguments, decays, short, **sizes, **_scan_config(b))
        # Apart from the scan, since all of a group's heads must first have read its old entries.
        block = _heads_to_a_program(_PROGRAMS_TO_FILL_A_GPU, heads // groups, memory)
        fill_ring[(heads // block, step.long_count)](
            *arguments, short, *raw_dt, HEADS=block, **sizes
        )
    return y


def _decode_config(heads: int, memory: Mamba2Memory) -> dict[str, int]:
    """Two deep programs to an SM beat three shallow ones, where each has many large tiles."""
    slots = memory.checkpoint.slots
    tile_bytes = slots.stride(1) * slots.itemsize
    deep = heads == COLUMNS.value and tile_bytes == 2**14 and is_hopper()
    return {"num_warps": 4, "STAGES": 5 if deep else 3, "maxnreg": 255 if deep else 168}


def _scan_config(b: Tensor) -> dict[str, int]:
    """A third stage is faster for a state of 64 channels, and much slower for one of 128."""
    return {"num_warps": 4, "num_stages": 3 if b.shape[2] * b.itemsize <= 128 else 2}


def _heads_to_a_program(sequences: int, heads_in_group: int, memory: Mamba2Memory) -> int:
    """Heads of one group share work on B and C, but a small batch needs every program it has."""
    heads = len(memory.x.page_index)
    in_two_pages = min(tiles.slots.shape[1] for tiles in (memory.checkpoint, memory.x)) + 1
    wanted = min(power_of_two(sequences) * heads // _PROGRAMS_TO_FILL_A_GPU, in_two_pages)
    block = COLUMNS.value
    while block > 1 and (block > wanted or heads_in_group % block):
        block //= 2
    return block

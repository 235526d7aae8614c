"""Launches the Mamba-2 kernels: decode or verify for single-token spans, and else the scan."""

from typing import Any

import torch
from torch import Tensor

from stateline.kernels.cuda.scans import hopper_mamba2, suits_mamba2
from stateline.kernels.interface.recurrent import Mamba2Memory, Mamba2Weights
from stateline.kernels.step import SCAN_CHUNK, Step
from stateline.kernels.triton.common import (
    RING_BLOCK,
    ceil_div,
    dot_width,
    is_hopper,
    power_of_two,
    stages_that_fit,
)
from stateline.kernels.triton.mamba2_decode import COLUMNS, decode
from stateline.kernels.triton.mamba2_float32 import decode_float32
from stateline.kernels.triton.mamba2_prefill import DECAY_ROWS, fill_ring, prepare_decays, scan
from stateline.kernels.triton.mamba2_verify import verify
from stateline.kernels.triton.pdl import with_pdl
from stateline.kernels.triton.state import state_columns, tile_arguments

_HEADS_TO_PREPARE = 32
_PROGRAMS_TO_FILL_A_GPU = 256
_ELEMENTS_TO_FOUR_WARPS = 64 * 128  # of a state; a fold of more would spill their registers
# The fastest stages and registers for a program with many heads, by a tile's bytes.
_HOPPER_DECODE = {2**13: (3, 128), 2**14: (4, 255)}
_HOPPER_INT8_DECODE = {2**13: (4, 255)}
_FLOAT32_ROWS, _FLOAT32_COLUMNS = 64, 128  # the most of a float32 state to a program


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
    tables, tiles = (step.spans, step.arena.state_table), tile_arguments(memory)
    arguments = (x, b, c, y, weights.a_log, weights.skip, *tables, *tiles)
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
        "BLOCK_N": state_columns(memory.state),
        "RING": step.ring_entries,
    }
    raw_dt = (dt, weights.dt_bias, *weights.dt_limits, dt.stride(0))

    singles = step.single_token_spans
    if singles and step.query_len == 1 and _suits_float32_kernel(x, memory):
        its_sizes = {name: size for name, size in sizes.items() if name != "BLOCK_P"}
        decode_float32[(ceil_div(head_size, _FLOAT32_ROWS), heads, singles)](
            x, b, c, y, weights.a_log, weights.skip, *tables, *tiles[:2], *tiles[-6:], *raw_dt,
            ROWS=_FLOAT32_ROWS, **its_sizes, maxnreg=128, **with_pdl(),
        )  # fmt: skip
    elif singles:
        verifies = step.query_len > 1  # a head then takes longer, so a program gets half as many
        block = heads_to_a_program(ceil_div(singles, 1 + verifies), heads // groups, memory)
        kernel, config = verify if verifies else decode, _decode_config(block, memory, verifies)
        kernel[(heads // block, singles)](
            *arguments, *raw_dt, HEADS=block, **sizes, **config, **with_pdl()
        )
    if step.multi_token_spans:
        work, chunks = step.scan_chunk_indices, step.scan_chunk_indices.shape[0]
        decays = x.new_empty(chunks, heads, DECAY_ROWS.value, SCAN_CHUNK, dtype=torch.float32)
        prepare_decays[(chunks, ceil_div(heads, _HEADS_TO_PREPARE))](
            decays, weights.a_log, step.spans, work, *raw_dt, heads, _HEADS_TO_PREPARE
        )
        if suits_mamba2(x, b, c):
            hopper_mamba2(x, b, c, decays, weights, memory, y, step)
        else:
            config = _scan_config(x, b)
            grid = (heads, step.multi_token_spans, ceil_div(head_size, config["ROWS"]))
            scan[grid](*arguments, decays, singles, **sizes, **config)
        # A launch of its own, since all of a group's heads must first have read its old entries.
        block = heads_to_a_program(_PROGRAMS_TO_FILL_A_GPU, heads // groups, memory)
        fill_ring[(heads // block, step.multi_token_spans)](
            x, b, *tables, singles, *tiles[-6:], *raw_dt, HEADS=block, **sizes
        )
    return y


def _suits_float32_kernel(x: Tensor, memory: Mamba2Memory) -> bool:
    states = memory.state.slots
    return states.itemsize == 4 and x.itemsize == 2 and states.shape[3] <= _FLOAT32_COLUMNS


def _decode_config(heads: int, memory: Mamba2Memory, verifies: bool) -> dict[str, int]:
    """Choose the launch options. `maxnreg` decides how many programs share an SM."""
    states, ring = memory.state.slots, memory.x.slots
    rows, columns = map(dot_width, states.shape[2:])
    tile_bytes = rows * columns * states.itemsize
    stages, warps, registers = 3, 4, 168
    if rows * columns > _ELEMENTS_TO_FOUR_WARPS:
        warps, registers = 8, 255
    elif heads == COLUMNS.value and is_hopper():
        tuned = _HOPPER_INT8_DECODE if states.dtype == torch.int8 else _HOPPER_DECODE
        stages, registers = tuned.get(tile_bytes, (stages, registers))
    elif verifies and 2 * heads == COLUMNS.value and is_hopper():
        registers = 255
    stage_bytes = tile_bytes + rows * RING_BLOCK.value * ring.itemsize
    stages = stages_that_fit(stages, stage_bytes)
    return {"num_warps": warps, "STAGES": stages, "maxnreg": registers}


def _scan_config(x: Tensor, b: Tensor) -> dict[str, int]:
    """A third stage is faster for a state of 64 channels, and much slower for one of 128."""
    if x.dtype == torch.float32:  # every operand is in shared memory, so a whole head may not fit
        return {"ROWS": 16, "num_warps": 4, "num_stages": 1}
    rows, columns = dot_width(x.shape[2]), dot_width(b.shape[2])
    stage_bytes = SCAN_CHUNK * (rows + 2 * columns) * x.itemsize  # x, B and C
    stages = stages_that_fit(3 if columns * b.itemsize <= 128 else 2, stage_bytes)
    return {"ROWS": rows, "num_warps": 4, "num_stages": stages}


def heads_to_a_program(sequences: int, heads_in_group: int, memory: Mamba2Memory) -> int:
    """Heads of one group share work on B and C, but a small batch needs every program it has."""
    heads = len(memory.x.page_index)
    in_two_pages = min(tiles.slots.shape[1] for tiles in (memory.state, memory.x)) + 1
    wanted = min(power_of_two(sequences) * heads // _PROGRAMS_TO_FILL_A_GPU, in_two_pages)
    block = COLUMNS.value
    while block > 1 and (block > wanted or heads_in_group % block):
        block //= 2
    return block

"""Launches the Gated DeltaNet kernels: decode or verify for single-token spans, else the scan."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stateline.kernels.interface.recurrent import DeltaNetInputs, DeltaNetMemory, DeltaNetWeights
from stateline.kernels.step import SCAN_CHUNK, Step
from stateline.kernels.triton.common import ceil_div, is_hopper, power_of_two
from stateline.kernels.triton.delta_net_channels import cut_masks
from stateline.kernels.triton.delta_net_decode import MAX_STRIPS, decode
from stateline.kernels.triton.delta_net_prefill import (
    MATRICES,
    VECTORS,
    fill_ring,
    scan,
    solve_chunks,
)
from stateline.kernels.triton.delta_net_verify import verify
from stateline.kernels.triton.pdl import with_pdl
from stateline.kernels.triton.state import state_columns, tile_arguments


class _Tuning(NamedTuple):
    decode: dict[str, Any]
    verify: dict[str, Any]
    solve: dict[str, Any]
    scan: dict[str, Any]


_SIXTEEN_BITS = _Tuning(
    decode={"ROWS": 16, "STAGES": 3, "num_warps": 1},
    verify={"ROWS": 16, "num_warps": 1},
    solve={"num_warps": 4, "maxnreg": 128},
    scan={"ROWS": 64, "STAGES": 2, "num_warps": 4},
)
# Float32 dots don't run on tensor cores, so they need more threads to fit in registers.
_FLOAT32 = _Tuning(
    decode={"ROWS": 16, "STAGES": 2, "num_warps": 8},
    verify={"ROWS": 16, "num_warps": 4},
    solve={"num_warps": 16},
    scan={"ROWS": 16, "STAGES": 1, "num_warps": 8},
)
_PROGRAMS_TO_FILL_A_GPU = 1024


def delta_net_scan(
    inputs: DeltaNetInputs, weights: DeltaNetWeights, memory: DeltaNetMemory, step: Step
) -> Tensor:
    query, key, value, beta, dt = inputs
    (tokens, heads), value_size, layout = beta.shape, value.shape[2], step.arena.layout
    y = value.new_empty(tokens, heads, value_size)
    gates, by_channel = (weights.a_log, weights.dt_bias), dt.dim() == 3
    tuning = _tuning(y.dtype, by_channel)
    tables = (step.spans, step.arena.state_table)
    tiles = tile_arguments(memory)
    sizes = {
        "STATE_PAGES": layout.state_pages,
        "PAGE_BYTES": layout.page_bytes,
        "Q_STRIDE": query.stride(0),
        "K_STRIDE": key.stride(0),
        "V_STRIDE": value.stride(0),
        "BETA_STRIDE": beta.stride(0),
        "DT_STRIDE": dt.stride(0),
        "H": heads,
        "QH": query.shape[1],
        "KH": key.shape[1],
        "VH": value.shape[1],
        "K": key.shape[2],
        "V": value_size,
        "BLOCK_K": state_columns(memory.state),
        "RING": step.ring_entries,
        "BY_CHANNEL": by_channel,
        "MAX_BETA": weights.max_beta,
    }

    def sizes_of(kernel: Any) -> dict[str, Any]:
        return {name: size for name, size in sizes.items() if name in kernel.arg_names}

    singles = step.single_token_spans
    if singles and step.query_len > 1:
        verify[(ceil_div(value_size, tuning.verify["ROWS"]), heads, singles)](
            *inputs, y, *gates, *tables, *tiles, **sizes, **tuning.verify, **with_pdl()
        )
    elif singles:
        all_strips = ceil_div(value_size, tuning.decode["ROWS"])
        strips = _strips_to_a_program(singles, heads, all_strips)
        decode[(ceil_div(all_strips, strips), heads, singles)](
            *inputs, y, *gates, *tables, *tiles, STRIPS=strips, **sizes, **tuning.decode,
            **with_pdl(),
        )  # fmt: skip
    if spans := step.multi_token_spans:
        chunks = step.scan_chunk_indices.shape[0] * heads
        matrices = y.new_empty(chunks, MATRICES.value, SCAN_CHUNK, SCAN_CHUNK)
        factors = key.shape[2] if by_channel else VECTORS.value * SCAN_CHUNK
        vectors = y.new_empty(chunks, factors, dtype=torch.float32)
        decayed = y.new_empty(tokens, heads, 3, key.shape[2]) if by_channel else None
        masks = cut_masks(y.device, y.dtype) if by_channel else None
        solved = matrices, vectors, decayed
        solve_chunks[(chunks,)](
            query, key, beta, dt, *gates, step.spans, step.scan_chunk_indices, *solved, masks,
            **sizes_of(solve_chunks), **tuning.solve,
        )  # fmt: skip
        scan[(ceil_div(value_size, tuning.scan["ROWS"]), heads, spans)](
            query, key, value, y, *solved, *tables, singles, *tiles,
            **sizes_of(scan), **tuning.scan,
        )  # fmt: skip
        # A launch of its own, since several of the scan's programs read each of the old entries.
        fill_ring[(heads, spans)](
            key, dt, *gates, *tables, singles, *tiles[-4:], **sizes_of(fill_ring)
        )
    return y


def _tuning(dtype: torch.dtype, by_channel: bool) -> _Tuning:
    if dtype == torch.float32:
        return _FLOAT32
    if not by_channel:
        return _SIXTEEN_BITS
    # The scan's operands leave room for one program on an SM, which then takes a whole head.
    scan = {"ROWS": 128, "STAGES": 2, "num_warps": 8} if is_hopper() else _SIXTEEN_BITS.scan
    return _SIXTEEN_BITS._replace(solve={"num_warps": 4}, scan=scan)


def _strips_to_a_program(sequences: int, heads: int, strips_in_head: int) -> int:
    """A head's strips share work on the ring, but a small batch needs every program it has."""
    wanted = power_of_two(sequences) * heads * strips_in_head // _PROGRAMS_TO_FILL_A_GPU
    return min(power_of_two(max(wanted, 1)), strips_in_head, MAX_STRIPS.value)

"""Launches the Gated DeltaNet kernels: decode or verify for single-token spans, else the scan."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stateline.kernels.cuda.scans import FUSED_TAPS, hopper_delta_net, suits_delta_net
from stateline.kernels.interface.recurrent import (
    DeltaNetInputs,
    DeltaNetLayer,
    DeltaNetMemory,
    DeltaNetWeights,
)
from stateline.kernels.step import SCAN_CHUNK, Step
from stateline.kernels.triton.common import ceil_div, is_hopper, power_of_two
from stateline.kernels.triton.conv import causal_conv
from stateline.kernels.triton.delta_net_channels import cut_masks
from stateline.kernels.triton.delta_net_decode import MAX_STRIPS, decode
from stateline.kernels.triton.delta_net_prefill import (
    MATRICES,
    VECTORS,
    fill_ring,
    prepare_gates,
    scan,
    solve_chunks,
)
from stateline.kernels.triton.delta_net_verify import verify
from stateline.kernels.triton.dense import gated_rms_norm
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
_HEADS_TO_PREPARE = 16
# Fewer of the scan's blocks leave most SMs idle, and a separate convolution can use them all.
_FEWEST_BLOCKS_TO_CONVOLVE = 96


def delta_net_scan(
    inputs: DeltaNetInputs, weights: DeltaNetWeights, memory: DeltaNetMemory, step: Step
) -> Tensor:
    call = _DeltaNetCall(inputs, weights, memory, step)
    y = inputs.value.new_empty(*inputs.beta.shape, inputs.value.shape[2])
    if step.single_token_spans:
        call.decode(y)
    if step.multi_token_spans:
        call.scan(y)
        call.fill_ring()
    return y


def scan_delta_net_layer(
    qkv: Tensor, beta: Tensor, dt: Tensor, layer: DeltaNetLayer, step: Step
) -> Tensor | None:
    if not suits_delta_net(qkv, dt, layer):
        return None
    taps, window, weights, memory, norm = layer
    heads, key_heads = beta.shape[1], len(memory.keys.page_index)
    blocks = heads * step.multi_token_spans
    convolves = len(taps) == FUSED_TAPS and blocks >= _FEWEST_BLOCKS_TO_CONVOLVE
    convolved = causal_conv(qkv, taps, None, window, step, skips_inner_chunks=convolves)
    by_head = convolved.unflatten(1, (2 * key_heads + heads, -1))
    query, key, value = by_head.split([key_heads, key_heads, heads], dim=1)
    inputs = DeltaNetInputs(query, key, value, beta, dt)
    call, out = _DeltaNetCall(inputs, weights, memory, step), norm.gate.new_empty(norm.gate.shape)
    if decoded := step.single_token_spans * step.query_len:
        call.decode(out)
        out[:decoded] = gated_rms_norm(
            out[:decoded], norm.gate, norm.weight, heads, norm.eps,
            norm_before_gate=True, activation=norm.activation,
        )  # fmt: skip
    if step.multi_token_spans:
        hopper_delta_net(inputs, qkv if convolves else None, call.prepare_gates(), layer, out, step)
        call.fill_ring()
    return out


class _DeltaNetCall:
    """The arguments that one layer's kernels share."""

    def __init__(
        self, inputs: DeltaNetInputs, weights: DeltaNetWeights, memory: DeltaNetMemory, step: Step
    ) -> None:
        query, key, value, beta, dt = self.inputs = inputs
        self.step, layout = step, step.arena.layout
        self.heads, self.value_size, self.by_channel = beta.shape[1], value.shape[2], dt.dim() == 3
        self.tuning = _tuning(value.dtype, self.by_channel)
        self.gates = weights.a_log, weights.dt_bias
        self.tables = step.spans, step.arena.state_table
        self.tiles = tile_arguments(memory)
        self.sizes = {
            "STATE_PAGES": layout.state_pages,
            "PAGE_BYTES": layout.page_bytes,
            "Q_STRIDE": query.stride(0),
            "K_STRIDE": key.stride(0),
            "V_STRIDE": value.stride(0),
            "BETA_STRIDE": beta.stride(0),
            "DT_STRIDE": dt.stride(0),
            "H": self.heads,
            "QH": query.shape[1],
            "KH": key.shape[1],
            "VH": value.shape[1],
            "K": key.shape[2],
            "V": self.value_size,
            "BLOCK_K": state_columns(memory.state),
            "RING": step.ring_entries,
            "BY_CHANNEL": self.by_channel,
            "MAX_BETA": weights.max_beta,
        }

    def decode(self, y: Tensor) -> None:
        """Write the single-token spans' rows of `y`."""
        heads, singles, tuning = self.heads, self.step.single_token_spans, self.tuning
        arguments = *self.inputs, y, *self.gates, *self.tables, *self.tiles
        if self.step.query_len > 1:
            verify[(ceil_div(self.value_size, tuning.verify["ROWS"]), heads, singles)](
                *arguments, **self.sizes, **tuning.verify, **with_pdl()
            )
        else:
            all_strips = ceil_div(self.value_size, tuning.decode["ROWS"])
            strips = _strips_to_a_program(singles, heads, all_strips)
            decode[(ceil_div(all_strips, strips), heads, singles)](
                *arguments, STRIPS=strips, **self.sizes, **tuning.decode, **with_pdl()
            )

    def scan(self, y: Tensor) -> None:
        """Write the multi-token spans' rows of `y`."""
        query, key, value, beta, dt = self.inputs
        step, heads, tuning, by_channel = self.step, self.heads, self.tuning, self.by_channel
        chunks = step.scan_chunk_indices.shape[0] * heads
        matrices = y.new_empty(chunks, MATRICES.value, SCAN_CHUNK, SCAN_CHUNK)
        factors = key.shape[2] if by_channel else VECTORS.value * SCAN_CHUNK
        vectors = y.new_empty(chunks, factors, dtype=torch.float32)
        decayed = y.new_empty(len(y), heads, 3, key.shape[2]) if by_channel else None
        masks = cut_masks(y.device, y.dtype) if by_channel else None
        solved = matrices, vectors, decayed
        solve_chunks[(chunks,)](
            query, key, beta, dt, *self.gates, step.spans, step.scan_chunk_indices, *solved, masks,
            **self._sizes_of(solve_chunks), **tuning.solve,
        )  # fmt: skip
        scan[(ceil_div(self.value_size, tuning.scan["ROWS"]), heads, step.multi_token_spans)](
            query, key, value, y, *solved, *self.tables, step.single_token_spans, *self.tiles,
            **self._sizes_of(scan), **tuning.scan,
        )  # fmt: skip

    def prepare_gates(self) -> Tensor:
        inputs, work = self.inputs, self.step.scan_chunk_indices
        shape = len(work), self.heads, VECTORS.value, SCAN_CHUNK
        vectors = inputs.dt.new_empty(shape, dtype=torch.float32)
        prepare_gates[(len(work), ceil_div(self.heads, _HEADS_TO_PREPARE))](
            inputs.beta, inputs.dt, *self.gates, self.step.spans, work, vectors,
            HEADS=_HEADS_TO_PREPARE, **self._sizes_of(prepare_gates), **with_pdl(),
        )  # fmt: skip
        return vectors

    def fill_ring(self) -> None:
        """A launch of its own, since several of a scan's programs read each of the old entries."""
        inputs, step = self.inputs, self.step
        fill_ring[(self.heads, step.multi_token_spans)](
            inputs.key, inputs.dt, *self.gates, *self.tables, step.single_token_spans,
            *self.tiles[-4:], **self._sizes_of(fill_ring),
        )  # fmt: skip

    def _sizes_of(self, kernel: Any) -> dict[str, Any]:
        return {name: size for name, size in self.sizes.items() if name in kernel.arg_names}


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

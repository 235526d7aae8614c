"""Launches delta_net_scan.cu and mamba2_scan.cu, Hopper's kernels for multi-token spans."""

import struct
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from stateline.kernels import state_format
from stateline.kernels.arena import Tiles
from stateline.kernels.cuda.card import on_hopper
from stateline.kernels.interface.recurrent import (
    L2_EPS,
    DeltaNetInputs,
    DeltaNetLayer,
    Mamba2Memory,
    Mamba2Weights,
)
from stateline.kernels.step import Step

if TYPE_CHECKING:
    from stateline.kernels.cuda.nvrtc import CudaKernel

_SCAN_ARGUMENTS = struct.Struct("128s" * 3 + "7P" + "P3i4x" * 5 + "16x")  # `ScanArguments`
_DELTA_NET_ARGUMENTS, _MAMBA2_ARGUMENTS = struct.Struct("128s2Pq2Pf20x"), struct.Struct("2P48x")
FUSED_TAPS = 4  # of a convolution that the scan can apply
_SQUARE = 64, 64  # the box that TMA copies
_THREADS, _SHARED_BYTES = 512, 223 * 1024
_CHANNELS = 128  # of a key, and of a block's values
_PIECE = 16  # bytes move at a time
_STORED_TYPES = {
    torch.float32: "Float32",
    torch.bfloat16: "Bfloat16",
    torch.float16: "Float16",
    torch.int8: "Int8",
}


class ScanVariant(NamedTuple):
    """All that a kernel is compiled for."""

    name: str
    dtype: torch.dtype
    state_dtype: torch.dtype
    heads: tuple[int, ...]  # of the state, queries, keys and values
    strides: tuple[int, ...]  # between tokens: of queries, keys, values and any gate
    value_size: int
    ring: int
    state_pages: int
    page_bytes: int

    def macros(self) -> dict[str, object]:
        bfloat16 = self.dtype == torch.bfloat16
        heads = "HEADS", "QUERY_HEADS", "KEY_HEADS", "VALUE_HEADS"
        strides = "QUERY_STRIDE", "KEY_STRIDE", "VALUE_STRIDE", "GATE_STRIDE"
        return {
            **dict(zip(heads, self.heads, strict=True)),
            **dict(zip(strides, self.strides, strict=False)),
            "TAPS": FUSED_TAPS,
            "ROWS": self.value_size,
            "RING": self.ring,
            "STATE_PAGES": self.state_pages,
            "PAGE_BYTES": self.page_bytes,
            "STATE": _STORED_TYPES[self.state_dtype],
            "IS_SCALED": int(self.state_dtype in (torch.float16, torch.int8)),
            "SCALE": "Int8Scale" if self.state_dtype == torch.int8 else "Exponent",
            "ROW_EXPONENT": state_format.ROW_EXPONENT,
            "INT8_LIMIT": state_format.INT8_MAX,
            "LEAST_SCALE": f"{state_format.LEAST_INT8_SCALE}f",
            "L2_EPS": f"{L2_EPS}f",
            "THREADS": _THREADS,
            "SHARED_BYTES": _SHARED_BYTES,
            "BFLOAT16": int(bfloat16),
            "HALF": '"bf16"' if bfloat16 else '"f16"',
            # Inline PTX has no loop over its operands.
            "SUMS(use, sums)": ", ".join(f"use(sums[{index}])" for index in range(32)),
            "SUM_OPERANDS": f'"{{{", ".join(f"%{index}" for index in range(32))}}}"',
        }


def suits_delta_net(qkv: Tensor, dt: Tensor, layer: DeltaNetLayer) -> bool:
    """Whether the card is Hopper, and the layer like Qwen's: heads of 128, with one decay each."""
    is_plain = dt.dim() == 2 and layer.weights.max_beta == 1 and layer.norm.activation == "silu"
    fits = layer.memory.state.slots.shape[2:] == (_CHANNELS, _CHANNELS)
    return is_plain and fits and _can_move(qkv, layer.norm.gate)


def suits_mamba2(x: Tensor, b: Tensor, c: Tensor) -> bool:
    """Whether the card is Hopper, and the heads are 64 by 128, in pairs that share a group."""
    fits = 2 * x.shape[2] == b.shape[2] == _CHANNELS and x.shape[1] // b.shape[1] % 2 == 0
    return fits and _can_move(x, b, c)


def hopper_delta_net(
    inputs: DeltaNetInputs, unconvolved: Tensor | None, factors: Tensor, layer: DeltaNetLayer,
    out: Tensor, step: Step,
) -> None:  # fmt: skip
    """Write the multi-token spans' rows of `out`, their states, and their updates in the ring.

    If the projection is given `unconvolved`, `inputs` need not have the spans' inner chunks.
    """
    (gate, norm, eps, _), qkv = layer.norm, inputs[:3]
    inner: Sequence[Tensor] = qkv
    conv = 0, 0, 0
    if unconvolved is not None:
        inner = unconvolved.split([it.shape[1] * _CHANNELS for it in qkv], dim=1)
        conv = unconvolved.data_ptr(), layer.taps.data_ptr(), unconvolved.stride(0) // 2
    own = _DELTA_NET_ARGUMENTS.pack(_describe(gate), *conv, gate.data_ptr(), norm.data_ptr(), eps)
    _launch("delta_net_scan", (*qkv, gate), inner, factors, layer.memory, out, step, own)


def hopper_mamba2(
    x: Tensor, b: Tensor, c: Tensor, factors: Tensor, weights: Mamba2Weights,
    memory: Mamba2Memory, out: Tensor, step: Step,
) -> None:  # fmt: skip
    """Write the multi-token spans' rows of `out`, and their states."""
    own = _MAMBA2_ARGUMENTS.pack(weights.a_log.data_ptr(), weights.skip.data_ptr())
    _launch("mamba2_scan", (c, b, x), (c, b, x), factors, memory, out, step, own)


def _launch(
    name: str, inputs: Sequence[Tensor], inner: Sequence[Tensor], factors: Tensor,
    memory: Sequence[Tiles], out: Tensor, step: Step, own_arguments: bytes,
) -> None:  # fmt: skip
    """`inner` are the queries, keys and values that the spans' inner chunks are read from."""
    qkv, (state, *rings), layout = inputs[:3], memory, step.arena.layout
    heads, value_size = factors.shape[1], qkv[2].shape[2]
    variant = ScanVariant(
        name, out.dtype, state.slots.dtype, (heads, *(it.shape[1] for it in qkv)),
        tuple(it.stride(0) for it in inputs), value_size, step.ring_entries,
        layout.state_pages, layout.page_bytes,
    )  # fmt: skip
    tensors = *qkv, out, factors, step.spans[step.single_token_spans :], step.arena.state_table
    tiles = (field for it in (state, state.scales, *rings) for field in _fields_of(it))
    common = _SCAN_ARGUMENTS.pack(*map(_describe, inner), *map(Tensor.data_ptr, tensors), *tiles)
    grid = heads * value_size // _CHANNELS, step.multi_token_spans, 1
    _kernel(variant, out.device).launch(grid, common + own_arguments)


def _describe(tokens: Tensor) -> bytes:
    shape, stride = (prod(tokens.shape[1:]), len(tokens)), tokens.stride(0) * tokens.itemsize
    return _tensor_map(tokens.data_ptr(), shape, (stride,), _SQUARE)


def _tensor_map(address: int, *sizes: tuple[int, ...]) -> bytes:
    from stateline.kernels.cuda.nvrtc import tensor_map  # its bindings are slow to import

    return tensor_map(address, *sizes)


def _can_move(*inputs: Tensor) -> bool:
    are_aligned = not any((it.data_ptr() | it.stride(0) * it.itemsize) % _PIECE for it in inputs)
    return are_aligned and inputs[0].itemsize == 2 and on_hopper(inputs[0].device)


def _fields_of(tiles: Tiles | None) -> tuple[int, int, int, int]:
    if tiles is None:
        return 0, 0, 0, 0
    slots = tiles.slots
    return slots.data_ptr(), tiles.first_slot, slots.shape[1], slots.stride(1) * slots.itemsize


@cache
def _kernel(variant: ScanVariant, device: torch.device) -> "CudaKernel":
    from stateline.kernels.cuda.nvrtc import CudaKernel  # its bindings are slow to import

    return CudaKernel(variant.name, variant.macros(), _THREADS, _SHARED_BYTES)

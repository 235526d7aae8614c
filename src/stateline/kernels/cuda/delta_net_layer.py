"""Launches delta_net_layer.cu, Hopper's kernel for one token of a Gated DeltaNet layer."""

import struct
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from stateline.cache.layout import ALIGNMENT
from stateline.kernels.interface.basic import Activation
from stateline.kernels.interface.recurrent import L2_EPS, DeltaNetLayer
from stateline.kernels.step import FOLD, UNDO, Step

if TYPE_CHECKING:
    from stateline.kernels.cuda.nvrtc import CudaKernel

_ARGUMENTS = struct.Struct("11P" + "Pq" * 5 + "f4x")  # the kernel's `Arguments`
CHANNELS = 128  # of a key, and of a value
_THREADS = CHANNELS
_MOST_BLOCKS_IN_REGISTERS = 256  # so many run at once


class LayerVariant(NamedTuple):
    """All that the kernel is compiled for."""

    dtype: torch.dtype
    strides: tuple[int, ...]  # between tokens: of qkv, the gate, beta and dt
    heads: int
    key_heads: int
    taps: int
    window: int  # entries, as is the next
    ring: int
    max_beta: int
    activation: Activation
    state_pages: int
    page_bytes: int
    in_registers: bool  # else the state is in shared memory

    def macros(self) -> dict[str, object]:
        fields = self._asdict()
        bfloat16 = fields.pop("dtype") == torch.bfloat16
        strides = "QKV_STRIDE", "GATE_STRIDE", "BETA_STRIDE", "DT_STRIDE"
        return {
            **dict(zip(strides, fields.pop("strides"), strict=True)),
            "IN_REGISTERS": int(fields.pop("in_registers")),
            **{name.upper(): value for name, value in fields.items()},
            "ENTRIES": self.entries,
            "THREADS": _THREADS,
            "SHARED_BYTES": self.shared_bytes,
            "ALIGNMENT": ALIGNMENT,
            "L2_EPS": f"{L2_EPS}f",
            "BFLOAT16": int(bfloat16),
            "HALF": '"bf16"' if bfloat16 else '"f16"',
        }

    @property
    def entries(self) -> int:
        """The most entries that wait to be folded. Only a ring for drafts is longer."""
        return FOLD if self.ring == FOLD + UNDO else 2 * FOLD

    @property
    def shared_bytes(self) -> int:
        """At least the size of the kernel's `Shared`, which checks this."""
        rows = 2 * self.entries + 3 + (0 if self.in_registers else CHANNELS)
        return rows * CHANNELS * torch.float32.itemsize


def hopper_delta_net_layer(
    qkv: Tensor, beta: Tensor, dt: Tensor, layer: DeltaNetLayer, step: Step
) -> Tensor:
    (gate, norm, eps, activation), (a_log, dt_bias, max_beta) = layer.norm, layer.weights
    inputs, layout = (qkv, gate, beta, dt), step.arena.layout
    heads, spans = beta.shape[1], step.single_token_spans
    variant = LayerVariant(
        qkv.dtype, tuple(it.stride(0) for it in inputs), heads, len(layer.memory.keys.page_index),
        len(layer.taps), layer.window.slots.shape[2], step.ring_entries, max_beta, activation,
        layout.state_pages, layout.page_bytes, heads * spans <= _MOST_BLOCKS_IN_REGISTERS,
    )  # fmt: skip
    out = gate.new_empty(gate.shape)
    tensors = *inputs, layer.taps, norm, a_log, dt_bias, out, step.spans, step.arena.state_table
    fields = [0 if it is None else it.data_ptr() for it in tensors]
    for tiles in (layer.window, *layer.memory):
        fields += tiles.slots.data_ptr(), tiles.first_slot
    _kernel(variant, out.device).launch((heads, spans, 1), _ARGUMENTS.pack(*fields, eps))
    return out


@cache
def _kernel(variant: LayerVariant, device: torch.device) -> "CudaKernel":
    from stateline.kernels.cuda.nvrtc import CudaKernel  # its bindings are slow to import

    return CudaKernel("delta_net_layer", variant.macros(), _THREADS, variant.shared_bytes)

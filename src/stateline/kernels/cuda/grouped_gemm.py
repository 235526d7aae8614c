"""Launches grouped_gemm.cu, the experts' grouped GEMM for Hopper."""

import struct
from functools import cache
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

from stateline.kernels.cuda.card import sm_count
from stateline.kernels.interface.basic import Activation
from stateline.kernels.interface.experts import ExpertWeights
from stateline.kernels.triton.experts_routing import COUNT_STRIDE, Choices

if TYPE_CHECKING:
    from stateline.kernels.cuda.nvrtc import CudaKernel

_ARGUMENTS = struct.Struct("128s128s5P3i12x")  # the kernel's `Arguments`
_THREADS = 384
_ROWS, _STEP = 128, 64  # a stage's weights
_CHUNK = 16  # tokens
_PIECE = 8  # elements move 16 bytes at a time
# Between a layer's two GEMMs, the rows may be sorted by expert.
RowOrder = Literal["by_choice", "writes_sorted", "reads_sorted"]


class Pipeline(NamedTuple):
    tokens: int  # the most in a tile
    stages: int
    # Whether most weights are read once. Otherwise blocks claim their tiles as they go, which
    # keeps those that share an operand together in time, so that the L2 cache serves them.
    streams: bool
    cluster: int = 1  # blocks that share their loads


class GroupedVariant(NamedTuple):
    """All that the kernel is compiled for."""

    pipeline: Pipeline
    dtype: torch.dtype
    depth: int
    outputs: int
    choices_to_a_row: int
    activation: Activation | None
    gated: bool
    order: RowOrder = "by_choice"

    def macros(self) -> dict[str, object]:
        pipeline, bfloat16 = self.pipeline, self.dtype == torch.bfloat16
        return {
            **{name.upper(): int(value) for name, value in pipeline._asdict().items()},
            "EVICTION": '"evict_first"' if pipeline.streams else '"evict_normal"',
            "SHARED_BYTES": self.shared_bytes,
            "DEPTH": self.depth,
            "OUTPUTS": self.outputs,
            "CHOICES_TO_A_ROW": self.choices_to_a_row,
            "ACTIVATION": self.activation or "identity",
            "GATED": int(self.gated),
            "READS_SORTED": int(self.order == "reads_sorted"),
            "WRITES_SORTED": int(self.order == "writes_sorted"),
            "COUNT_STRIDE": COUNT_STRIDE,
            "BFLOAT16": int(bfloat16),
            "HALF": '"bf16"' if bfloat16 else '"f16"',
            "EVERY_WGMMA": " ".join(map(_define_wgmma, range(_CHUNK, pipeline.tokens + 1, _CHUNK))),
        }

    @property
    def shared_bytes(self) -> int:
        """At least the size of the kernel's `Shared`, which checks this."""
        return self.pipeline.stages * (_ROWS + self.pipeline.tokens) * _STEP * 2 + 17 * 1024


def suits_hopper_gemm(x: Tensor, weights: ExpertWeights) -> bool:
    """Whether the tokens are aligned 16-bit rows, and both GEMMs' depths are whole steps."""
    is_aligned = x.stride(0) % _PIECE == 0 and x.storage_offset() % _PIECE == 0
    are_whole = all(size % _STEP == 0 and size >= _ROWS for size in weights.down.shape[1:])
    return x.itemsize == 2 and is_aligned and are_whole


def hopper_grouped_gemm(
    x: Tensor, matrices: Tensor, choices: Choices, variant: GroupedVariant
) -> Tensor:
    counts, members = choices.counts, choices.members
    assert counts is not None and members is not None
    out = x.new_empty(choices.experts.numel(), variant.outputs)
    claims = None if variant.pipeline.streams else counts.new_zeros(1)
    pointers = (0 if it is None else it.data_ptr() for it in (x, out, counts, members, claims))
    sizes = len(matrices), len(choices.experts), x.stride(0) // _PIECE
    kernel, blocks = _kernel(variant, x.device)
    sorted_x = _describe_sorted(x) if variant.order == "reads_sorted" else b""
    maps = _describe(matrices, variant), sorted_x
    kernel.launch((blocks, 1, 1), _ARGUMENTS.pack(*maps, *pointers, *sizes))
    return out


def _define_wgmma(tokens: int) -> str:
    """Inline PTX has no loop over its operands."""
    count = tokens // 2
    registers = ", ".join(f"%{index}" for index in range(count))
    sums = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    operands = f'"{{{registers}}}", "%{count}, %{count + 1}", "%{count + 2}"'
    return f"DEFINE_WGMMA({tokens}, {operands}, {sums})"


def _describe(matrices: Tensor, variant: GroupedVariant) -> bytes:
    """A box is a block's share of a stage's weights.

    A gate is a matrix of its own to TMA, so that one box can hold its rows and their partners.
    """
    from stateline.kernels.cuda.nvrtc import tensor_map

    parts, row_bytes = 1 + variant.gated, variant.depth * matrices.itemsize
    shape = variant.depth, variant.outputs, len(matrices) * parts
    strides = row_bytes, row_bytes * variant.outputs
    box = (_ROWS // parts, parts) if variant.pipeline.cluster == 1 else (_ROWS // 2, 1)
    return tensor_map(matrices.data_ptr(), shape, strides, (_STEP, *box))


def _describe_sorted(x: Tensor) -> bytes:
    from stateline.kernels.cuda.nvrtc import tensor_map

    strides = x.stride(0) * x.itemsize, x.nbytes
    return tensor_map(x.data_ptr(), (x.shape[1], len(x), 1), strides, (_STEP, _CHUNK, 1))


@cache
def _kernel(variant: GroupedVariant, device: torch.device) -> tuple["CudaKernel", int]:
    """Return the kernel and its number of blocks, which is one for each SM."""
    from stateline.kernels.cuda.nvrtc import CudaKernel  # its bindings are slow to import

    kernel = CudaKernel("grouped_gemm", variant.macros(), _THREADS, variant.shared_bytes)
    return kernel, sm_count(device) - sm_count(device) % variant.pipeline.cluster

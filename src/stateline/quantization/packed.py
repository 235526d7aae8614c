"""Integer and FP4 weights, which stay packed and multiply 16-bit activations.

A reader gives a stored matrix these tensors, unpadded, and each with a row for each of its rows:

    weight      the codes, as bytes
    scales      [row, group]: floats, or E5M3 for FP4
    zeros       uint8, like `scales`, unless the codes are symmetric
    row_scales  [row, 1], for FP4
    positions   [row, column], under activation order: a column's place when sorted by group
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import gcd
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stateline.distributed import Group
from stateline.kernels import Context, Kernels
from stateline.kernels.interface.packed import (
    CODE_BITS,
    FRAGMENT_COLUMNS,
    FRAGMENT_ROWS,
    SMALLEST_GROUP,
    Encoding,
    PackedKernels,
    PackedMatrix,
    scratch_bytes,
)
from stateline.kernels.torch import packed as torch_packed
from stateline.quantization import codes
from stateline.quantization.quant_method import (
    CutGroupError,
    QuantMethod,
    Rows,
    Scratch,
    Tensors,
    TensorSpec,
)

if TYPE_CHECKING:
    from stateline.kernels.triton.experts import GroupedGemm


@dataclass(frozen=True)
class PackedMethod(QuantMethod):
    """Keeps scales for every row, so that projections with different global scales fuse.

    Under activation order a group's columns lie anywhere. They are sorted by group as they load,
    and `apply` gathers its input in that order, so the kernels know nothing of it.
    """

    encoding: Encoding
    group_size: int | None  # the columns that share a stored scale; None: the whole row
    has_zeros: bool = False
    order_hash: int | None = None  # tells activation orders apart; None: the columns are in order
    columns: range = range(0)  # `shard` sets these two
    width: int = 0

    @property
    def name(self) -> str:
        if self.encoding == "fp4":
            return "NVFP4" if self.group_size == codes.NVFP4_GROUP else "MXFP4"
        return self.encoding

    @property
    def bits(self) -> int:
        return CODE_BITS[self.encoding]

    @property
    def symmetric_zero(self) -> int:
        return 2 ** (self.bits - 1)

    def groups(self, width: int) -> int:
        """Count the stored scales of a row."""
        return -(-width // (self.group_size or width))

    def declare(self, shape: tuple[int, ...], dtype: torch.dtype) -> Mapping[str, TensorSpec]:
        *stack, rows, _ = shape
        padded_rows = (*stack, _round_up(rows, FRAGMENT_ROWS))
        columns = _round_up(self._held_width, FRAGMENT_COLUMNS)
        by_group = (*padded_rows, -(-columns // self._held_group))
        specs = {
            "weight": TensorSpec((*padded_rows, columns * self.bits // 8), torch.uint8),
            "scales": TensorSpec(by_group, torch.uint8 if self.encoding == "fp4" else dtype),
            "row_scales": TensorSpec((*stack, rows), torch.float32),
        }
        if self.has_zeros:
            specs["zeros"] = TensorSpec(by_group, torch.uint8)
        if self.order_hash is not None:
            specs["order"] = TensorSpec((*stack, self._held_width), torch.int32)
        return specs

    def shard(self, columns: range, width: int) -> "PackedMethod":
        held = replace(self, columns=columns, width=width)
        if held._held_group < SMALLEST_GROUP:
            raise CutGroupError(
                f"each rank's {len(columns)} columns would cut its groups of {self.group_size} "
                f"into pieces of under {SMALLEST_GROUP}"
            )
        return held

    def shard_tensors(self, stored: Tensors, columns: range) -> Tensors:
        return self.shard(columns, self._width_of(stored))._cut(stored)

    def merged(self, methods: Sequence[QuantMethod]) -> "PackedMethod | None":
        packed = [method for method in methods if isinstance(method, PackedMethod)]
        if len(packed) < len(methods) or len({each.encoding == "fp4" for each in packed}) > 1:
            return None
        orders = tuple(each.order_hash or 0 for each in packed)
        return PackedMethod(
            max(packed, key=lambda each: each.bits).encoding,
            gcd(*(each.group_size or 0 for each in packed)) or None,
            any(each.has_zeros for each in packed),
            hash(orders) if any(each.order_hash is not None for each in packed) else None,
        )

    def convert(self, stored: Tensors, method: QuantMethod) -> Tensors:
        assert isinstance(method, PackedMethod)
        width, stored = method._width_of(stored), dict(stored)
        if self.has_zeros and not method.has_zeros:
            zeros = torch.full_like(stored["scales"], method.symmetric_zero, dtype=torch.uint8)
            stored["zeros"] = zeros
        if shift := self.symmetric_zero - method.symmetric_zero:
            stored["weight"] = codes.unpack(stored["weight"], method.bits) + shift
            stored |= {"zeros": stored["zeros"] + shift} if self.has_zeros else {}
        if self.order_hash is not None and method.order_hash is None:
            stored["positions"] = torch.arange(width).expand(*stored["weight"].shape[:-1], -1)
        starts = torch.arange(0, width, self.group_size or width)
        return stored | _of_groups(stored, starts // (method.group_size or width))

    def quantize(self, values: Tensor, group: Group) -> Tensors:
        """Whole rows are rounded, so that every sharding gives the same model."""
        whole, size = group.all_gather(values), self.group_size or self.width
        if self.encoding == "fp4":
            stored = codes.round_to_fp4(whole, size)
        else:
            stored = codes.round_to_integers(whole, self.bits, size, self.has_zeros)
        if self.order_hash is not None:
            stored["positions"] = torch.arange(self.width, device=whole.device)
        return self._cut(stored)

    def dequantize(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        width = self._width_of(tensors)
        whole = replace(self, order_hash=None).shard(range(width), width)
        if self.order_hash is None:
            return torch_packed.dequantize(whole._matrix(whole._cut(tensors)), dtype)
        by_group = whole._matrix(self.shard_tensors(tensors, range(width)))
        return torch_packed.dequantize(by_group, dtype)[..., _positions(tensors)]

    def load(self, tensors: Tensors, rows: Rows, loaded: Tensors) -> None:
        for name, target in tensors.items():
            source = loaded[name].to(target)
            if name == "order":  # all of a matrix's rows share it
                target[rows[: target.dim() - 1]] = source
            elif name == "row_scales":
                target[rows] = source
            else:
                target[..., : tensors["row_scales"].shape[-1], : source.shape[-1]][rows] = source

    def repack(self, tensors: Tensors, kernels: Kernels) -> None:
        _kernels(kernels.name).repack(self._matrix(tensors))

    def undo_repack(self, tensors: Tensors, kernels: Kernels) -> None:
        _kernels(kernels.name).undo_repack(self._matrix(tensors))

    @property
    def can_requantize(self) -> bool:
        return self.order_hash is None  # all rows share the order of the columns

    def apply(self, tensors: Tensors, x: Tensor, bias: Tensor | None, context: Context) -> Tensor:
        return self._linear(tensors, x, bias, x.dtype, context)

    def apply_head(self, tensors: Tensors, x: Tensor, context: Context) -> Tensor:
        return self._linear(tensors, x, None, torch.float32, context)

    def apply_grouped(self, tensors: Tensors, x: Tensor, gemm: "GroupedGemm") -> Tensor:
        from stateline.kernels.triton.packed import grouped_gemm

        if self.order_hash is not None:  # each choice gets a row, in the order of its expert
            experts = gemm.choices.experts.reshape(len(x), gemm.choices_to_a_row)
            orders = tensors["order"].long()[experts]
            x = x[:, None].expand(-1, gemm.choices_to_a_row, -1).gather(2, orders).flatten(0, 1)
            gemm = gemm._replace(choices_to_a_row=1)
        return grouped_gemm(x, self._matrix(tensors), gemm)

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype) -> Scratch:
        gathered = 0 if self.order_hash is None else self._held_width
        if len(shape) > 2:
            return Scratch(gathered * (dtype.itemsize + torch.int64.itemsize))
        rows = scratch_bytes(shape[0], self._held_width, dtype.itemsize) if shape[0] else 0
        return Scratch(gathered * dtype.itemsize, rows)

    def describe_gemm(self, backend: str, device: torch.device, dtype: torch.dtype) -> str:
        if backend != "triton":
            return super().describe_gemm(backend, device, dtype)
        from stateline.kernels.triton.packed import describe

        return describe(device, dtype)

    @cached_property
    def _held_group(self) -> int:
        """The kernels' group: a power of two that never spans two stored groups."""
        if self.group_size is None:
            return max(FRAGMENT_COLUMNS, 1 << (len(self.columns) - 1).bit_length())
        size = self.group_size
        if len(self.columns) < self.width:
            size = gcd(size, len(self.columns)) if self.order_hash is None else SMALLEST_GROUP
        return size & -size

    @property
    def _held_width(self) -> int:
        """Under activation order a shard has a part of any group, and each part is padded."""
        count = len(self.columns)
        if self.order_hash is None or count == self.width:
            return count
        most = count + self.groups(self.width) * (SMALLEST_GROUP - 1)
        return min(most - most % SMALLEST_GROUP, _round_up(self.width, SMALLEST_GROUP))

    def _width_of(self, stored: Tensors) -> int:
        return stored["weight"].shape[-1] * 8 // self.bits

    def _cut(self, stored: Tensors) -> Tensors:
        """Turn some stored rows into this shard's tensors, without their padding."""
        held = self._in_order(stored) if self.order_hash is None else self._sorted(stored)
        ones = torch.ones_like(stored["scales"][..., :1], dtype=torch.float32)
        row_scales = stored.get("row_scales", ones)
        if self.group_size is None:
            held["scales"], row_scales = ones, stored["scales"].float()
        return held | {"row_scales": row_scales[..., 0]}

    def _in_order(self, stored: Tensors) -> Tensors:
        first, last, per_byte = self.columns[0], self.columns[-1], 8 // self.bits
        weight = stored["weight"][..., first // per_byte : last // per_byte + 1]
        if first % per_byte:
            weight = codes.pack(codes.unpack(weight, self.bits)[..., 1:], self.bits)
            weight = weight[..., : -(-len(self.columns) // per_byte)]
        size = self.group_size or self.width
        groups: slice | Tensor = slice(first // size, last // size + 1)
        if self.group_size and self._held_group < size:
            groups = torch.arange(first, last + 1, self._held_group) // size
        return {"weight": weight, **_of_groups(stored, groups)}

    def _sorted(self, stored: Tensors) -> Tensors:
        """Sort the columns by group, and pad each group's part with codes whose value is zero."""
        own, size = slice(self.columns.start, self.columns.stop), self._held_group
        positions, order = _positions(stored)[own].sort()
        groups = positions // (self.group_size or self.width)
        counts = groups.bincount()
        padding = -counts % size
        places = (
            torch.arange(len(order), device=order.device) + (padding.cumsum(0) - padding)[groups]
        )
        held = _of_groups(stored, torch.repeat_interleave((counts + padding) // size))
        zeros = torch.full_like(held["scales"], self.symmetric_zero, dtype=torch.uint8)
        padded = held.get("zeros", zeros).repeat_interleave(size, -1)[..., : self._held_width]
        padded[..., places] = codes.unpack(stored["weight"], self.bits)[..., own][..., order]
        inputs = order.new_zeros(self._held_width).index_copy_(0, places, order)
        return held | {"weight": codes.pack(padded, self.bits), "order": inputs}

    def _linear(
        self, tensors: Tensors, x: Tensor, bias: Tensor | None, dtype: torch.dtype, context: Context
    ) -> Tensor:
        if self.order_hash is not None:
            x = x.index_select(1, tensors["order"])
        kernels = _kernels(context.kernels.name)
        return kernels.linear(x, self._matrix(tensors), bias, dtype, context.invariant_gemm)

    def _matrix(self, tensors: Tensors) -> PackedMatrix:
        return PackedMatrix(
            self.encoding,
            self._held_group,
            tensors["weight"],
            tensors["scales"],
            tensors.get("zeros"),
            tensors["row_scales"],
        )


NVFP4 = PackedMethod("fp4", codes.NVFP4_GROUP)
MXFP4 = PackedMethod("fp4", codes.MXFP4_GROUP)


@cache
def _kernels(backend: str) -> PackedKernels:
    if backend != "triton":
        return torch_packed
    from stateline.kernels.triton import packed  # Triton is not installed on every platform

    return packed


def _of_groups(stored: Tensors, groups: slice | Tensor) -> Tensors:
    return {name: stored[name][..., groups] for name in ("scales", "zeros") if name in stored}


def _positions(stored: Tensors) -> Tensor:
    positions = stored["positions"]
    return positions[(0,) * (positions.dim() - 1)]


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple

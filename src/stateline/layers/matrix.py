"""A weight that is only multiplied by, and so may be kept in 8 bits, or on the host."""

from collections.abc import Mapping
from math import gcd, prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stateline.distributed import Group, Shard
from stateline.kernels.interface.fp8 import ScaledMatrix
from stateline.layers.weight import Weight


class WideRows(NamedTuple):
    """The part of an 8-bit matrix that its checkpoint left unquantised. It is zero in `data`."""

    rows: Tensor
    data: Tensor


class Matrix(Weight):
    """Its last dimension runs over the inputs, which it calls columns."""

    # The segments in 8 bits, and how many of a row's columns share a scale in each. None: all.
    narrow: Mapping[str, int | None] = {}
    narrow_inputs = True
    on_host = False
    ranks = Group()  # those that hold the other columns

    # The loader sets these three for an 8-bit matrix.
    scales: Tensor
    block: int
    wide: WideRows | None = None

    def quantise(self, narrow: Mapping[str, int | None], narrow_inputs: bool = True) -> None:
        self.narrow, self.narrow_inputs = narrow, narrow_inputs

    def keep_columns(self, shard: Shard, ranks: Group) -> None:
        self.keep(shard, dim=len(self.shape) - 1)
        self.ranks = ranks

    @property
    def columns(self) -> range:
        if self.shard_dim < len(self.shape) - 1:
            return range(self.shape[-1])
        (run,) = self.shard.runs
        return run

    def scaled(self) -> ScaledMatrix:
        return ScaledMatrix(self.data, self.scales, self.block, self.narrow_inputs)

    def choose_block(self) -> int:
        """The most columns that can share a scale here. A rank's may start inside a block."""
        blocks, columns = set(filter(None, self.narrow.values())), self.columns
        if not blocks:
            return len(columns)
        return gcd(*blocks, len(columns) if len(columns) < self.whole_shape[-1] else 0)

    def wide_places(self) -> list[int]:
        """The rows of `data` that hold the other segments, before it is arranged."""
        return sorted(
            row
            for name, first_row, rows in self.stored_rows()
            if name not in self.narrow
            for _, (place, *_) in self.pieces(first_row, rows)
            for row in range(place.start, place.stop)
        )

    def data_bytes(self, model_dtype: torch.dtype) -> int:
        """The part of `nbytes` that can be on the host."""
        return prod(self.shape) if self.narrow else super().nbytes(model_dtype)

    def nbytes(self, model_dtype: torch.dtype) -> int:
        if not self.narrow:
            return super().nbytes(model_dtype)
        *rows, width = self.shape
        scales = prod(rows) * -(-width // self.choose_block()) * torch.float32.itemsize
        return prod(self.shape) + scales + len(self.wide_places()) * width * model_dtype.itemsize


class ExpertMatrices(Matrix):
    """One kernel reads them all, so they are in 8 bits only if all are stored so."""

    def quantise(self, narrow: Mapping[str, int | None], narrow_inputs: bool = True) -> None:
        super().quantise(narrow if len(narrow) == len(self.segments) else {}, narrow_inputs)

    def by_expert(self, count: int) -> Tensor | ScaledMatrix:
        values = self.data.view(count, -1, self.shape[-1])
        if not self.narrow:
            return values
        scales = self.scales.view(*values.shape[:2], -1)
        return ScaledMatrix(values, scales, self.block, self.narrow_inputs)


def matrices_of(module: nn.Module) -> list[Matrix]:
    return [child for child in module.modules() if isinstance(child, Matrix)]

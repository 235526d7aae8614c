"""Fills an 8-bit matrix a piece at a time, so that it is never whole in 16 bits."""

from math import prod

import torch
from torch import Tensor

from stateline.kernels.interface.fp8 import FP8
from stateline.kernels.torch.fp8 import quantise
from stateline.layers.matrix import Matrix, WideRows

_QUANTISED_AT_ONCE = 1 << 24  # elements


def allocate(matrix: Matrix, home: torch.device, device: torch.device, dtype: torch.dtype) -> None:
    (*rows, width), matrix.block = matrix.shape, matrix.choose_block()
    matrix.data = torch.zeros(matrix.shape, dtype=torch.uint8, device=home).view(FP8)
    runs = -(-width // matrix.block)
    matrix.scales = torch.ones(*rows, runs, dtype=torch.float32, device=device)
    if places := matrix.wide_places():
        data = torch.empty(len(places), width, dtype=dtype, device=device)
        matrix.wide = WideRows(torch.tensor(places, device=device), data)


def quantise_into(matrix: Matrix, first_row: int, rows: Tensor) -> None:
    """`rows` lie from `first_row` in the whole stack. Ranks that share them call this together."""
    at_once = max(1, _QUANTISED_AT_ONCE // prod(rows.shape[1:]))
    for first in range(0, len(rows), at_once):
        part = rows[first : first + at_once]
        for index, place in matrix.pieces(first_row + first, len(part)):
            own = part[index].to(matrix.scales.device)
            # The scale is that of the whole row, so that every split gives the same model.
            largest = matrix.ranks.all_gather(own.abs().amax(-1, keepdim=True).float())
            values, scales = quantise(own, largest.amax(-1, keepdim=True))
            matrix.data[place].copy_(values)
            matrix.scales[place[: own.dim() - 1]] = scales


def copy_into(
    matrix: Matrix, first_row: int, values: Tensor, scales: Tensor, block: int | None
) -> None:
    """`scales` has a row for each of `values`, and a column for each `block` of its columns."""
    runs = [column // block if block else 0 for column in matrix.columns[:: matrix.block]]
    for index, place in matrix.pieces(first_row, len(values)):
        matrix.data[place].copy_(values[index])
        without_columns = slice(values.dim() - 1)
        matrix.scales[place[without_columns]].copy_(scales[index[without_columns]][..., runs])


def keep_wide(matrix: Matrix, first_row: int, rows: Tensor) -> None:
    for index, (place, *_) in matrix.pieces(first_row, len(rows)):
        assert matrix.wide
        first = int((matrix.wide.rows < place.start).sum())
        matrix.wide.data[first : first + place.stop - place.start].copy_(rows[index])


def arrange(matrix: Matrix) -> None:
    assert matrix.arrange
    order = matrix.arrange(torch.arange(matrix.shape[0], device=matrix.scales.device))
    matrix.data = matrix.data.view(torch.uint8)[order.to(matrix.data.device)].view(FP8)
    matrix.scales = matrix.scales[order]
    if matrix.wide:
        matrix.wide = matrix.wide._replace(rows=order.argsort()[matrix.wide.rows])

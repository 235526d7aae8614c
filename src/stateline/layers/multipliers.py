"""Constant multipliers on a linear layer's input and outputs, as models trained with muP have."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stateline.kernels import Context
from stateline.layers.linear import Linear
from stateline.layers.matrix import Matrix
from stateline.layers.weight import Weight
from stateline.quantization.quant_method import QuantMethod, Tensors


def multiply(
    linear: Linear,
    of_outputs: Sequence[float],
    *,
    widths: Sequence[int] | None = None,
    of_input: float = 1.0,
) -> None:
    """Give each part of a new layer's outputs a multiplier. By default a part is a projection."""
    if of_input == 1 and set(of_outputs) == {1}:
        return
    parts = list(zip(widths or linear.weight.segments.values(), of_outputs, strict=True))
    linear.weight = _MultipliedMatrix(linear.weight, [(n, by * of_input) for n, by in parts])
    if linear.bias:
        linear.bias = _MultipliedWeight(linear.bias, parts)


class _MultipliedWeight(Weight):
    """A weight whose rows are multiplied as it is loaded, so that a step pays nothing."""

    def __init__(self, plain: Weight, parts: Sequence[tuple[int, float]]) -> None:
        assert not plain.arrange
        super().__init__(plain.segments, *plain.shape[1:], dummy=plain.dummy)
        self.multiplied_parts = parts  # each one's rows and multiplier

    def load(self, name: str, first_row: int, method: QuantMethod, stored: Tensors) -> None:
        super().load(name, first_row, method, stored)
        multipliers = self._own_multipliers().to(self.data.device)
        for _, target in self.pieces(first_row, len(stored["weight"])):
            self.data[target].movedim(0, -1).mul_(multipliers[target[0]])

    def multipliers(self, first_row: int, rows: int) -> Tensor:
        every = torch.cat([torch.full((count,), float(by)) for count, by in self.multiplied_parts])
        return every[first_row : first_row + rows]

    def _own_multipliers(self) -> Tensor:
        """One for each of this rank's rows."""
        every = self.multipliers(0, self.whole_shape[0])
        if self.shard_dim:
            return every
        return every[[row for held in self.shard.ranges for row in held]]


class _MultipliedMatrix(_MultipliedWeight, Matrix):
    """Quantized rows can't be multiplied without requantizing them, so their outputs are."""

    def load(self, name: str, first_row: int, method: QuantMethod, stored: Tensors) -> None:
        kind = Matrix if self.quantized else _MultipliedWeight
        kind.load(self, name, first_row, method, stored)

    def finish_loading(self) -> None:
        if self.quantized:
            self.register_buffer("of_outputs", self._own_multipliers().to(self._device))

    def linear(self, x: Tensor, bias: Tensor | None, context: Context) -> Tensor:
        if not self.quantized:
            return super().linear(x, bias, context)
        y = super().linear(x, None, context).mul_(self.get_buffer("of_outputs"))
        return y if bias is None else y.add_(bias)

"""A parameter, declared by the names under which checkpoints store it."""

from collections.abc import Callable, Mapping
from math import prod

import torch
from torch import Tensor, nn

Filler = Callable[[Tensor, torch.Generator], Tensor]


def uniform(low: float, high: float) -> Filler:
    return lambda tensor, generator: tensor.uniform_(low, high, generator=generator)


class Weight(nn.Module):
    """One or more stored tensors, stacked along their first dimension.

    `segments` maps each stored name to its number of rows, and `rest` is the shape of a row.
    `arrange` turns the stack, once it is loaded, into the order that the kernels want.
    Nothing is allocated until the loader sets `data`, so a model can be sized from its config.
    """

    data: Tensor

    def __init__(
        self,
        segments: Mapping[str, int],
        *rest: int,
        dtype: torch.dtype | None = None,
        dummy: Filler | None = None,
        arrange: Callable[[Tensor], Tensor] | None = None,
        optional: bool = False,
    ) -> None:
        super().__init__()
        self.segments = dict(segments)
        self.shape = (sum(segments.values()), *rest)
        self.dtype = dtype  # None: the model's
        self.arrange = arrange
        self.optional = optional  # zero if the checkpoint lacks it
        bound = (3 / prod(rest)) ** 0.5  # a product with such a matrix keeps its input's scale
        self.dummy = dummy or uniform(-bound, bound)

    def nbytes(self, model_dtype: torch.dtype) -> int:
        return prod(self.shape) * (self.dtype or model_dtype).itemsize


def weights_of(module: nn.Module) -> list[Weight]:
    """Every weight under `module`, and a shared one once."""
    return [child for child in module.modules() if isinstance(child, Weight)]

"""What a format implements for its matrices, and the method of those that aren't quantized."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from stateline.distributed import Group
from stateline.errors import InvalidArgumentError
from stateline.kernels import Context, Kernels
from stateline.kernels.interface.experts import QuantizedExperts

if TYPE_CHECKING:
    from stateline.kernels.triton.experts import GroupedGemm

# A matrix in some format. "weight" holds its values, and is what offload moves. The rest are the
# format's own, such as scales and zero points. In a stack of experts, each runs over experts first.
Tensors = dict[str, Tensor]
Rows = tuple[int | slice | Tensor, ...]  # an index into all of a matrix's dimensions but the last


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Scratch(NamedTuple):
    """The bytes that a GEMM allocates beside its input and its output."""

    per_token: int = 0  # among experts, for each of a token's choices
    fixed: int = 0


class CutGroupError(Exception):
    """A shard would cut the columns that share a scale. The text says how."""


class QuantMethod(ABC):
    """Declares, shards, loads and multiplies by a matrix in one format.

    A method is an immutable value, such as a frozen dataclass, and the tensors are passed to it.
    Fused projections share their tensors and their GEMM if their methods are equal.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """What the log calls this format."""

    @abstractmethod
    def declare(self, shape: tuple[int, ...], dtype: torch.dtype) -> Mapping[str, TensorSpec]:
        """Describe the tensors of a matrix [..., output, input], in a model that runs in `dtype`.

        They start as zeros, and a row that is never loaded must multiply as zeros.
        """

    def shard(self, columns: range, width: int) -> "QuantMethod":
        """Return the method for only these of `width` columns, or raise `CutGroupError`."""
        return self

    @abstractmethod
    def shard_tensors(self, stored: Tensors, columns: range) -> Tensors:
        """Cut some whole rows of a checkpoint down to `columns`, for the method from `shard`."""

    def merged(self, methods: Sequence["QuantMethod"]) -> "QuantMethod | None":
        """Return one method that holds exactly what each of a stack's does, if there is one."""
        return self if all(method == self for method in methods) else None

    def convert(self, stored: Tensors, method: "QuantMethod") -> Tensors:
        """Restate a checkpoint's rows, which are in one of the methods that this one `merged`."""
        raise NotImplementedError

    @abstractmethod
    def quantize(self, values: Tensor, group: Group) -> Tensors:
        """Quantize some rows. The ranks of `group` hold their other columns, and call this too."""

    @abstractmethod
    def dequantize(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        """Return a checkpoint's matrix plain, for a layer that can't keep it in this format."""

    def load(self, tensors: Tensors, rows: Rows, loaded: Tensors) -> None:
        """Copy the result of `shard_tensors` or `quantize` into `rows` of `tensors`, in place.

        A format overrides this if it pads, or has a tensor that all rows share.
        """
        for name, target in tensors.items():
            source = loaded[name].to(target)
            if target.itemsize == 1:  # not every such dtype can be indexed
                target, source = target.view(torch.uint8), source.view(torch.uint8)
            target[rows] = source

    def repack(self, tensors: Tensors, kernels: Kernels) -> None:  # noqa: B027
        """Reorder the loaded tensors, in place. Afterwards only these kernels can read them."""

    def undo_repack(self, tensors: Tensors, kernels: Kernels) -> None:  # noqa: B027
        """The inverse of `repack`, so that new weights can be loaded."""

    @property
    def can_requantize(self) -> bool:
        """Whether `quantize` can replace some rows of a loaded matrix, and leave the rest right."""
        return True

    @abstractmethod
    def apply(self, tensors: Tensors, x: Tensor, bias: Tensor | None, context: Context) -> Tensor:
        """Return x @ matrix.T + bias, in the dtype of `x`."""

    def apply_head(self, tensors: Tensors, x: Tensor, context: Context) -> Tensor:
        """Return x @ matrix.T in float32."""
        return self.apply(tensors, x, None, context).float()

    def apply_into(
        self, tensors: Tensors, x: Tensor, y: Tensor, columns: Tensor, context: Context
    ) -> None:
        """Add x @ matrix.T to these `columns` of `y`."""
        y.index_add_(1, columns, self.apply(tensors, x, None, context))

    def apply_grouped(self, tensors: Tensors, x: Tensor, gemm: "GroupedGemm") -> Tensor:
        """Run the Triton backend's grouped GEMM over a stack of experts."""
        raise InvalidArgumentError(
            f"Experts in {self.name} have no Triton kernel. Pass kernels='torch' (slower)."
        )

    def as_experts(
        self, tensors: Tensors, shape: tuple[int, ...], context: Context
    ) -> Tensor | QuantizedExperts:
        """Return a stack of experts as `Kernels.run_experts` takes it."""

        def apply_one(x: Tensor, expert: int) -> Tensor:
            own = {name: tensor[expert] for name, tensor in tensors.items()}
            return self.apply(own, x, None, context)

        return QuantizedExperts(shape, apply_one, partial(self.apply_grouped, tensors))

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype) -> Scratch:
        """Say what multiplying by a matrix of this shape allocates on a GPU, for `plan`."""
        return Scratch()

    def describe_gemm(self, backend: str, device: torch.device, dtype: torch.dtype) -> str:
        """Say how `apply` will multiply, for the log."""
        return "dequantized for use"


class UnquantizedMethod(QuantMethod):
    """A plain matrix, in the model's dtype."""

    name = "the model's dtype"

    def declare(self, shape: tuple[int, ...], dtype: torch.dtype) -> Mapping[str, TensorSpec]:
        return {"weight": TensorSpec(shape, dtype)}

    def shard_tensors(self, stored: Tensors, columns: range) -> Tensors:
        return {"weight": stored["weight"][..., columns.start : columns.stop]}

    def quantize(self, values: Tensor, group: Group) -> Tensors:
        return {"weight": values}

    def dequantize(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        return tensors["weight"]  # not cast: a rank reads only its own part of a mapped file

    def apply(self, tensors: Tensors, x: Tensor, bias: Tensor | None, context: Context) -> Tensor:
        return context.kernels.linear(x, tensors["weight"], bias)

    def apply_head(self, tensors: Tensors, x: Tensor, context: Context) -> Tensor:
        return context.kernels.logits(x, tensors["weight"])

    def apply_into(
        self, tensors: Tensors, x: Tensor, y: Tensor, columns: Tensor, context: Context
    ) -> None:
        context.kernels.linear_into(y, columns, x, tensors["weight"])

    def as_experts(self, tensors: Tensors, shape: tuple[int, ...], context: Context) -> Tensor:
        return tensors["weight"]


UNQUANTIZED = UnquantizedMethod()

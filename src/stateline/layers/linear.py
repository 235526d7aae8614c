"""The linear layer, and its column-parallel and row-parallel forms."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from stateline.distributed import Group, Shard
from stateline.kernels import Context
from stateline.kernels.interface.basic import Activation, NormGemv, NormWeights
from stateline.layers.matrix import Matrix
from stateline.layers.weight import Weight, uniform
from stateline.quantization.quant_method import UNQUANTIZED


class DeferredNorm(NamedTuple):
    """A layer's input of one token, before its norm. The input projection's GEMV applies that."""

    token: Tensor
    norm: NormWeights
    norm_gemv: NormGemv

    def project(
        self, projection: "Linear", activation: Activation | None = None, gated: bool = False
    ) -> Tensor:
        return self.norm_gemv(self.token, self.norm, projection.weight.data, activation, gated)


LayerInput = Tensor | DeferredNorm


class Linear(nn.Module):
    """Projections of one input, fused into one GEMM. `outputs` maps their names to their sizes.

    `arrange` reorders the outputs, given a tensor whose first dimension runs over them.
    """

    def __init__(
        self,
        width: int,
        outputs: Mapping[str, int],
        bias: bool = False,
        arrange: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        weights = {f"{name}.weight": rows for name, rows in outputs.items()}
        biases = {f"{name}.bias": rows for name, rows in outputs.items()}
        self.weight = Matrix(weights, width, arrange=arrange)
        self.bias = Weight(biases, dummy=uniform(-0.1, 0.1), arrange=arrange) if bias else None
        self.adds_bias = True
        self.combine: Callable[[Tensor], Tensor] | None = None  # with the other ranks' results

    def make_column_parallel(
        self, shard: Shard, arrange: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """Compute only `shard` of the outputs, which need an `arrange` of their own."""
        for weight in filter(None, (self.weight, self.bias)):
            weight.keep(shard)
            weight.arrange = arrange

    def make_row_parallel(self, shard: Shard, group: Group) -> None:
        """Take only `shard` of the inputs, and sum the ranks' results."""
        self.weight.keep_columns(shard, group)
        self.adds_bias, self.combine = group.is_first, group.all_reduce

    def split_alone(self, group: Group) -> None:
        """Become column-parallel and gather the outputs, if they divide and aren't reordered."""
        outputs = self.weight.whole_shape[0]
        if outputs % group.size == 0 and not self.weight.arrange:
            self.make_column_parallel(Shard.even(outputs, group))
            self.combine = group.all_gather

    @property
    def dense_weight(self) -> Tensor | None:
        """The matrix, if this layer is only an unquantized GEMM: no bias and no collective.

        A shortcut that multiplies by it in place of calling the layer gets the same result, once
        it has added `context.lora_for(self.weight)`.
        """
        weight = self.weight
        is_plain = weight.method is UNQUANTIZED and not (self.bias or self.combine)
        return weight.data if is_plain else None

    def forward(self, x: LayerInput, context: Context) -> Tensor:
        if isinstance(x, DeferredNorm):
            return x.project(self)
        bias = self.bias.data if self.bias and self.adds_bias else None
        matrix: Any = self._modules["weight"]  # `self.weight` is as slow as the rest of this call
        lora = context.lora and context.lora_for(matrix)
        if lora and (weight := self.dense_weight) is not None:
            return context.kernels.lora_linear(x, weight, lora)
        add_lora = lora and context.kernels.start_lora(x, lora)
        y = matrix.linear(x, bias, context)
        if add_lora:
            add_lora(y)
        return self.combine(y) if self.combine else y

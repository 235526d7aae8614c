from collections.abc import Callable, Mapping

from torch import Tensor, nn

from stateline.kernels import Context, Kernels
from stateline.layers.weight import Weight, uniform


class Linear(nn.Module):
    """Projections of one input, as one product. `outputs` maps each one's name to its width.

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
        self.weight = Weight(weights, width, arrange=arrange)
        self.bias = Weight(biases, dummy=uniform(-0.1, 0.1), arrange=arrange) if bias else None

    def pack(self, kernels: Kernels) -> None:
        """From here on, only `kernels.linear` can read the weight."""
        self.weight.data = kernels.pack(self.weight.data)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return context.kernels.linear(x, self.weight.data, self.bias.data if self.bias else None)

from collections.abc import Mapping

from torch import Tensor, nn

from stateline.kernels import Step
from stateline.layers.weight import Weight, uniform


class Linear(nn.Module):
    """Projections of one input, as one product. `outputs` maps each one's name to its width."""

    def __init__(self, width: int, outputs: Mapping[str, int], bias: bool = False) -> None:
        super().__init__()
        self.weight = Weight({f"{name}.weight": rows for name, rows in outputs.items()}, width)
        biases = {f"{name}.bias": rows for name, rows in outputs.items()}
        self.bias = Weight(biases, dummy=uniform(-0.1, 0.1)) if bias else None

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return step.kernels.linear(x, self.weight.data, self.bias.data if self.bias else None)

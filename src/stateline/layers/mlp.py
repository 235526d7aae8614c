from torch import Tensor, nn

from stateline.kernels import Step
from stateline.layers.linear import Linear


class GatedMLP(nn.Module):
    """The SwiGLU feed-forward layer."""

    def __init__(self, name: str, width: int, inner: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_up = Linear(width, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, bias)
        self.down = Linear(inner, {f"{name}.down_proj": width}, bias)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        gate, up = self.gate_up(x, step).chunk(2, dim=1)
        return self.down(step.kernels.silu_gate(up, gate), step)

from torch import Tensor, nn

from stateline.kernels import Step
from stateline.layers.weight import Weight, uniform


class RMSNorm(nn.Module):
    """Adds a block's output to the residual stream, and normalises the sum."""

    def __init__(self, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.weight = Weight({f"{name}.weight": width}, dummy=uniform(0.5, 1.5))
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor, step: Step) -> Tensor:
        return step.kernels.add_rms_norm(x, residual, self.weight.data, self.eps)


class GatedRMSNorm(nn.Module):
    """Gates by SiLU and normalises each group of channels. With no `name`, it only gates."""

    def __init__(
        self, name: str | None, width: int, groups: int, eps: float, norm_before_gate: bool
    ) -> None:
        super().__init__()
        self.weight = Weight({f"{name}.weight": width}, dummy=uniform(0.5, 1.5)) if name else None
        self.groups = groups
        self.eps = eps
        self.norm_before_gate = norm_before_gate

    def forward(self, x: Tensor, gate: Tensor, step: Step) -> Tensor:
        weight = self.weight.data if self.weight else None
        return step.kernels.gated_rms_norm(
            x, gate, weight, self.groups, self.eps, self.norm_before_gate
        )

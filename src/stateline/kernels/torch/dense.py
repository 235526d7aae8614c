"""Operations that treat every token alike."""

from torch import Tensor
from torch.nn import functional as F


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def logits(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight).float()


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (_normalise(residual.add_(x).float(), eps) * weight).to(x.dtype)


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, groups: int, eps: float, norm_before_gate: bool
) -> Tensor:
    if weight is None:
        return silu_gate(x, gate)
    opening = F.silu(gate.float())
    y = x.float() if norm_before_gate else x * opening
    y = _normalise(y.unflatten(1, (groups, -1)), eps).flatten(1).mul_(weight)
    return (y * opening if norm_before_gate else y).to(x.dtype)


def silu_gate(x: Tensor, gate: Tensor) -> Tensor:
    return F.silu(gate).mul_(x)


def _normalise(x: Tensor, eps: float) -> Tensor:
    return x * x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()

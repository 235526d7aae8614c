"""Norms and activations."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.interface.basic import (
    Activation,
    Gemm,
    NormWeights,
    SplitKPartials,
    WiderGroups,
    parts_of,
)

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square_(),
    "sigmoid": F.sigmoid,
}


def add_norm(
    x: Tensor | SplitKPartials, x_scale: float, residual: Tensor | None, weights: NormWeights
) -> Tensor:
    if residual is None:
        assert isinstance(x, Tensor)
        total, dtype = (x * x_scale).float(), x.dtype
    else:
        for part in (parts := parts_of(x)):
            residual.add_(part, alpha=x_scale)
        total, dtype = residual.float(), parts.dtype
    if weights.weight is None:
        return total.to(dtype, copy=True)
    if weights.centred:
        total = total - total.mean(-1, keepdim=True)
    scale = weights.weight.float() + weights.offset if weights.offset else weights.weight
    y = _normalise(total, weights.eps).mul_(scale)
    return (y if weights.bias is None else y.add_(weights.bias)).to(dtype)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    groups: int,
    eps: float,
    norm_before_gate: bool,
    wider: WiderGroups | None = None,
    activation: Activation = "silu",
) -> Tensor:
    if weight is None:
        assert gate is not None
        return activate(gate, activation, x)
    opening = 1 if gate is None else _ACTIVATIONS[activation](gate.float())
    y = (x.float() if norm_before_gate else x.float() * opening).unflatten(1, (groups, -1))
    if wider:
        y = y * (wider.total(y.square().sum(2)) / wider.width + eps).rsqrt_()[..., None]
    else:
        y = _normalise(y, eps)
    y = y.flatten(1).mul_(weight)
    return (y * opening if norm_before_gate else y).to(x.dtype)


def activate(x: Tensor, activation: Activation, factor: Tensor | None) -> Tensor:
    y = _ACTIVATIONS[activation](x)
    if factor is not None and factor.shape != y.shape:
        y = y.repeat_interleave(factor.shape[1] // y.shape[1], dim=1)
    return y if factor is None else y.mul_(factor)


def adapted_gate(x: Tensor, low_rank: Tensor, lora_b: Tensor, activation: Activation) -> Tensor:
    gate, up = x.addmm(low_rank, lora_b.T).chunk(2, dim=1)
    return activate(gate, activation, up)


class DenseOps(NamedTuple):
    """What the experts are made of, which the batch-invariant backend replaces."""

    linear: Gemm
    activate: Callable[[Tensor, Activation, Tensor | None], Tensor]


PLAIN_OPS = DenseOps(F.linear, activate)


def _normalise(x: Tensor, eps: float) -> Tensor:
    return x * x.norm(dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()

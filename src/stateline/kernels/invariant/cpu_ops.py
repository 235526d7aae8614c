"""The CPU's GEMM, attention and activations. The first two are in cpp/invariant.cpp.

PyTorch's `silu`, `gelu` and `sigmoid` round differently at the end of each thread's share of a
tensor. Its `exp` and `erf` don't, so the activations are made from those.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from stateline.kernels.cpp.fields import address, rows
from stateline.kernels.cpp.library import kernel
from stateline.kernels.interface.basic import Activation, WiderGroups
from stateline.kernels.torch import dense


def sigmoid(x: Tensor) -> Tensor:
    return x.neg().exp_().add_(1).reciprocal_()


_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * (0.5 + 0.5 * (x * 0.5**0.5).erf_()),
    "gelu_tanh": lambda x: x * sigmoid((x + x * x * x * 0.044715) * 1.5957691216057308),
    "relu2": lambda x: x * x.relu(),
    "sigmoid": sigmoid,
}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _gemm(x, weight, bias, x.dtype)


def logits(x: Tensor, weight: Tensor) -> Tensor:
    return _gemm(x, weight, None, torch.float32)


def linear_by_head(x: Tensor, weights: Tensor) -> Tensor:
    return torch.stack([linear(*pair, None) for pair in zip(x.unbind(1), weights, strict=True)], 1)


def _gemm(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    given = x.shape[-1], x.dtype, x.dtype if bias is None else bias.dtype
    if given != (weight.shape[1], weight.dtype, weight.dtype):  # C++ checks nothing
        raise ValueError(f"Can't multiply {x.dtype} {x.shape} by {weight.dtype} {weight.shape}.")
    y = torch.empty(*x.shape[:-1], len(weight), dtype=dtype)
    x, weight = (it if it.stride(1) == 1 else it.contiguous() for it in (x.flatten(0, -2), weight))
    kernel("invariant", "gemm", x.dtype, dtype)(
        torch.get_num_threads(), len(x), *weight.shape, *rows(x), *rows(weight), address(bias),
        y.data_ptr(),
    )  # fmt: skip
    return y


def sdpa(
    query: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """As the PyTorch backend's. The keys that a token sees are consecutive."""
    (spans, tokens, heads, head_size), (_, count, kv_heads, _) = query.shape, keys.shape
    ranges = torch.zeros(spans, tokens, 2, dtype=torch.int64)
    if visible is None:
        ranges[..., 1] = torch.arange(1, tokens + 1) if causal else count
    else:
        ranges[..., 0] = visible[:, 0].byte().argmax(2)
        ranges[..., 1] = ranges[..., 0] + visible[:, 0].sum(2)
    operands = [each.contiguous() for each in (query, keys, values, ranges)]
    y = torch.empty_like(operands[0])
    kernel("invariant", "attention", query.dtype, query.dtype)(
        torch.get_num_threads(), spans, tokens, count, heads, kv_heads, head_size,
        *map(address, operands), float(scale), y.data_ptr(),
    )  # fmt: skip
    return y


def activate(x: Tensor, activation: Activation, factor: Tensor | None) -> Tensor:
    y = _ACTIVATIONS[activation](x.float())
    if factor is not None:
        y = (y[..., None] * factor.unflatten(1, (y.shape[1], -1))).flatten(1)
    return y.to(x.dtype)


def adapted_gate(x: Tensor, low_rank: Tensor, lora_b: Tensor, activation: Activation) -> Tensor:
    gate, up = (x + logits(low_rank, lora_b)).chunk(2, dim=1)
    return activate(gate, activation, up).to(x.dtype)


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
    opening = 1 if gate is None else _ACTIVATIONS[activation](gate.float())
    y = x.float() if norm_before_gate else x.float() * opening
    if weight is not None:
        y = dense.gated_rms_norm(y, None, weight, groups, eps, True, wider)
    return (y * opening if norm_before_gate else y).to(x.dtype)


OPS = dense.DenseOps(linear, activate)

"""The GEMV, norms and SwiGLU of dense.cpp. Other cases go to PyTorch."""

import torch
from torch import Tensor

from stateline.kernels.cpp.fields import address, has_rows, rows
from stateline.kernels.cpp.library import kernel
from stateline.kernels.interface.basic import Activation, NormWeights, SplitKPartials, WiderGroups
from stateline.kernels.torch import dense, gemm

_MOST_TOKENS = 4  # of a GEMV; with more, the arithmetic outlasts reading the weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _suits_gemv(x, weight) and (bias is None or bias.dtype is x.dtype):
        return _gemv(x, weight, bias, x.dtype)
    return gemm.linear(x, weight, bias)


def linear_add(residual: Tensor, x: Tensor, weight: Tensor) -> SplitKPartials:
    return SplitKPartials(linear(x, weight, None)[None])


def logits(x: Tensor, weight: Tensor) -> Tensor:
    if _suits_gemv(x, weight):
        return _gemv(x, weight, None, torch.float32)
    return gemm.logits(x, weight)


def _suits_gemv(x: Tensor, weight: Tensor) -> bool:
    few = x.shape[0] <= _MOST_TOKENS and not weight.is_mkldnn
    return few and has_rows(x, x) and has_rows(weight, x)


def _gemv(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    tokens, (outputs, width) = x.shape[0], weight.shape
    y = torch.empty(tokens, outputs, dtype=dtype)
    kernel("dense", "gemv", x.dtype, dtype)(
        torch.get_num_threads(), tokens, outputs, width, *rows(x), *rows(weight), address(bias),
        y.data_ptr(),
    )  # fmt: skip
    return y


def add_norm(
    x: Tensor | SplitKPartials, x_scale: float, residual: Tensor | None, weights: NormWeights
) -> Tensor:
    if isinstance(x, SplitKPartials) and x.parts.shape[0] == 1:  # as `linear_add` leaves them
        x = x.parts[0]
    if weights.weight is None or isinstance(x, SplitKPartials):
        return dense.add_norm(x, x_scale, residual, weights)
    if not (has_rows(x, weights.weight) and _adds_to(x, residual)):
        return dense.add_norm(x, x_scale, residual, weights)
    y = torch.empty(x.shape, dtype=x.dtype)
    kernel("dense", "add_norm", x.dtype, x.dtype if residual is None else residual.dtype)(
        torch.get_num_threads(), *x.shape, *rows(x), float(x_scale), *rows(residual),
        weights.weight.data_ptr(), address(weights.bias), float(weights.eps),
        float(weights.offset), weights.centred, y.data_ptr(),
    )  # fmt: skip
    return y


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
    is_usual = activation == "silu" and not wider and gate is not None and _alike(gate, x)
    if weight is None or not (is_usual and has_rows(x, weight)):
        options = groups, eps, norm_before_gate, wider, activation
        return dense.gated_rms_norm(x, gate, weight, *options)
    y, (tokens, width) = torch.empty(x.shape, dtype=x.dtype), x.shape
    kernel("dense", "gated_rms_norm", x.dtype, x.dtype)(
        torch.get_num_threads(), tokens, groups, width // groups, *rows(x), *rows(gate),
        weight.data_ptr(), float(eps), norm_before_gate, y.data_ptr(),
    )  # fmt: skip
    return y


def activate(x: Tensor, activation: Activation, factor: Tensor | None) -> Tensor:
    if activation != "silu" or factor is None or not (has_rows(x, x) and _alike(factor, x)):
        return dense.activate(x, activation, factor)
    y = torch.empty(x.shape, dtype=x.dtype)
    kernel("dense", "swiglu", x.dtype, x.dtype)(
        torch.get_num_threads(), *x.shape, *rows(x), *rows(factor), y.data_ptr()
    )
    return y


def _alike(tensor: Tensor, x: Tensor) -> bool:
    return tensor.shape == x.shape and has_rows(tensor, x)


def _adds_to(x: Tensor, residual: Tensor | None) -> bool:
    return residual is None or (residual.shape == x.shape and has_rows(residual, residual))

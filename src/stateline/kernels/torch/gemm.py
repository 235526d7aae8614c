"""GEMMs. In float32 on a CPU, oneDNN's are two to three times as fast as torch's own."""

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.interface.basic import SplitKPartials

_TYPICAL_TOKENS = 16  # a hint for the packed layout
_UPCAST_TOKENS = 16  # from here on, converting a 16-bit weight costs less than emulating its dtype
_UPCAST_ELEMENTS = 1 << 21  # converted at once


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether the CPU has instructions for `dtype`. If not, float32 is several times faster."""
    if dtype == torch.float32 or not torch.backends.mkldnn.is_available():
        return dtype == torch.float32
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # oneDNN claims bfloat16 on any CPU with AVX-512, and emulates the instructions that it lacks.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated


def pack(weight: Tensor) -> Tensor:
    if weight.is_mkldnn or not _suits_onednn(weight):
        return weight
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_TOKENS)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _suits_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    if len(x) >= _UPCAST_TOKENS and weight.is_cpu and not cpu_multiplies(weight.dtype):
        return _linear_in_float32(x, weight, bias)
    return F.linear(x, weight, bias)


def _linear_in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y, wide = x.new_empty(*x.shape[:-1], len(weight)), x.float()
    at_once = max(1, _UPCAST_ELEMENTS // weight.shape[1])
    for first in range(0, len(weight), at_once):
        rows = slice(first, first + at_once)
        y[..., rows] = linear(
            wide, weight[rows].float(), None if bias is None else bias[rows].float()
        )
    return y


def linear_add(residual: Tensor, x: Tensor, weight: Tensor) -> SplitKPartials:
    return SplitKPartials(linear(x, weight, None)[None])


def linear_into(y: Tensor, columns: Tensor, x: Tensor, weight: Tensor) -> None:
    y.index_add_(1, columns, linear(x, weight, None))


def linear_by_head(x: Tensor, weights: Tensor) -> Tensor:
    y = x.new_empty(*x.shape[:2], weights.shape[1])
    torch.bmm(x.transpose(0, 1), weights.mT, out=y.transpose(0, 1))
    return y


def logits(x: Tensor, weight: Tensor) -> Tensor:
    return linear(x, weight, None).float()


def _suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()

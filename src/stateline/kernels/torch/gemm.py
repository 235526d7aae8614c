"""GEMMs. In float32 on a CPU, oneDNN's are two to three times as fast as torch's own."""

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.interface.basic import SplitKPartials

_TYPICAL_TOKENS = 16  # a hint for the packed layout


def pack(weight: Tensor) -> Tensor:
    if weight.is_mkldnn or not _suits_onednn(weight):
        return weight
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_TOKENS)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _suits_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def linear_add(residual: Tensor, x: Tensor, weight: Tensor) -> SplitKPartials:
    return SplitKPartials(linear(x, weight, None)[None])


def linear_into(y: Tensor, columns: Tensor, x: Tensor, weight: Tensor) -> None:
    y.index_add_(1, columns, linear(x, weight, None))


def logits(x: Tensor, weight: Tensor) -> Tensor:
    return linear(x, weight, None).float()


def _suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()

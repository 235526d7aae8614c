"""Decides where a forward pass departs from calling each layer in turn, to save time.

There are three such optimizations: fusion, multi-stream overlap and last-block pruning. Each
applies only to layers that pass `is_builtin`. That is asked in every eager step, so a hook that is
added after loading is honoured. A CUDA graph keeps what was decided at its capture.

`STATELINE_DISABLE_OPTIMIZATIONS` switches off `all`, or a list such as `fusion,pruning`.
benchmarks/optimizations.py measures each.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor, nn

from stateline.errors import InvalidArgumentError
from stateline.kernels import Step
from stateline.kernels.streams import multi_stream_linear
from stateline.layers.block import Block, ProjectedLayer, unwrapped
from stateline.layers.builtin import is_builtin
from stateline.layers.experts import Experts
from stateline.layers.linear import Linear
from stateline.layers.mlp import MLP, GatedMLP
from stateline.layers.norm import RMSNorm

SWITCH = "STATELINE_DISABLE_OPTIMIZATIONS"
OPTIMIZATIONS = ("fusion", "overlap", "pruning")

_OVERLAPPED_ROWS = range(192, 513)


def disabled_optimizations() -> frozenset[str]:
    return _parse(os.environ.get(SWITCH, ""))


def weight_to_fuse(block: nn.Module, following: nn.Module | None) -> Tensor | None:
    """Fusion: the weight of `block`'s output projection, if it may be fused with the residual add.

    That GEMM has too few outputs to fill the card at a small batch, so split-K pays, and the next
    norm sums the partials as it reads them. At a large batch, cuBLAS's epilogue does the add.
    On an H100, Minitron-4B gains 5.5% at batch 64, 3.0% at 256, 1.4% at 16 and 2.7% in prefill.
    """
    if following is None or "fusion" in disabled_optimizations():
        return None
    block, following = unwrapped(block), unwrapped(following)
    if not (isinstance(block, Block) and isinstance(following, Block)):
        return None
    layer, norm = block.layer, following.norm
    if not (isinstance(layer, ProjectedLayer) and isinstance(norm, RMSNorm)):
        return None
    fusible = is_builtin(block, layer, following, norm) and norm.input_scale == 1
    return _dense_weight(layer.output_projection) if fusible else None


def overlapped_projection(
    linear: Linear, x: Tensor, late: int, step: Step
) -> AbstractContextManager[Tensor]:
    """Multi-stream overlap: `linear(x)`, whose first `late` outputs are ready after the `with`.

    In a large decoding batch, a GEMM leaves the memory partly idle, and a recurrent layer's other
    kernels leave the tensor cores idle. So they gain from running side by side. On an H100
    at batch 256, Codestral-7B gains 1.2%, Bamba-9B nothing, and Zamba2-2.7B loses 1.6%.
    """
    wanted = _overlap_pays(step) and "overlap" not in disabled_optimizations()
    if wanted and (weight := _dense_weight(linear)) is not None:
        return multi_stream_linear(x, weight, late)
    return nullcontext(linear(x, step))


def should_prune(last_block: nn.Module) -> bool:
    """Last-block pruning: whether the last block may skip the tokens that need no logits.

    A feed-forward block treats each token alone and keeps no memory, so nothing reads the rest.
    On an H100, Minitron-4B gains 2.6% in prefill.
    """
    block = unwrapped(last_block)
    return (
        type(block) is Block
        and isinstance(block.layer, MLP | GatedMLP | Experts)
        and all(is_builtin(layer) and "memory" not in vars(layer) for layer in block.modules())
        and "pruning" not in disabled_optimizations()
    )


def _overlap_pays(step: Step) -> bool:
    """Only in a CUDA graph, where a second stream costs the host nothing."""
    rows = step.single_token_spans
    decoding = rows in _OVERLAPPED_ROWS and step.query_len == 1 and not step.multi_token_spans
    return decoding and step.spans.is_cuda and torch.cuda.is_current_stream_capturing()


def _dense_weight(layer: nn.Module) -> Tensor | None:
    """The matrix, if multiplying by it is all that a call to the layer would do."""
    return layer.dense_weight if isinstance(layer, Linear) and is_builtin(layer) else None


@cache
def _parse(setting: str) -> frozenset[str]:
    names = frozenset(setting.replace(",", " ").split())
    if unknown := names - {"all", *OPTIMIZATIONS}:
        raise InvalidArgumentError(
            f"{SWITCH} names {', '.join(sorted(unknown))}, but must be all, or some of "
            f"{', '.join(OPTIMIZATIONS)}, separated by commas."
        )
    return frozenset(OPTIMIZATIONS) if "all" in names else names

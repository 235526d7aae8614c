"""Decides where a forward pass departs from calling each layer in turn, to save time.

There are three such optimizations: fusion, deferred norms and last-block pruning. Each applies only
to layers that pass `is_builtin`. That is asked in every eager step, so a hook that is added after
loading is honoured. A CUDA graph keeps what was decided at its capture.

`STATELINE_DISABLE_OPTIMIZATIONS` switches off `all`, or those that it lists.
benchmarks/optimizations.py measures each, and one that gains under 2% isn't worth its code.
Computing Mamba-2's gate on a second stream is such a one: on an H100 it gains 1.2% at best.
"""

import os
from functools import cache

from torch import Tensor, nn

from stateline.errors import InvalidArgumentError
from stateline.kernels import Step
from stateline.kernels.interface.basic import SplitKPartials
from stateline.layers.block import Block, BlockOutput, ProjectedLayer, unwrapped
from stateline.layers.builtin import is_builtin
from stateline.layers.experts import Experts
from stateline.layers.linear import Linear
from stateline.layers.mlp import MLP, GatedMLP
from stateline.layers.norm import RMSNorm

SWITCH = "STATELINE_DISABLE_OPTIMIZATIONS"
OPTIMIZATIONS = ("fusion", "deferred_norm", "pruning")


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
    projection = layer.output_projection
    unchanged = is_builtin(block, layer, projection, following, norm) and norm.input_scale == 1
    return projection.dense_weight if unchanged and isinstance(projection, Linear) else None


def should_defer_norm(block: nn.Module, x: BlockOutput, step: Step) -> bool:
    """A deferred norm: whether a fused block's input projection may apply its norm, to one token.

    An MLP's also applies its activation. Each saves a launch, which is most of what they cost.
    """
    in_residual = isinstance(x, SplitKPartials) and x.parts.shape[:2] == (0, 1)
    if not (in_residual and step.kernels.norm_gemv) or step.lora:
        return False
    block = unwrapped(block)
    if type(block) is not Block or not isinstance(block.layer, ProjectedLayer):
        return False  # a subclass may give its norm another input
    norm, projection = block.norm, block.layer.input_projection
    return (
        not norm.centred
        and norm.weight is not None
        and projection is not None
        and is_builtin(projection)
        and projection.dense_weight is not None
        and "deferred_norm" not in disabled_optimizations()
    )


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


@cache
def _parse(setting: str) -> frozenset[str]:
    names = frozenset(setting.replace(",", " ").split())
    if unknown := names - {"all", *OPTIMIZATIONS}:
        raise InvalidArgumentError(
            f"{SWITCH} names {', '.join(sorted(unknown))}, but must be all, or some of "
            f"{', '.join(OPTIMIZATIONS)}, separated by commas."
        )
    return frozenset(OPTIMIZATIONS) if "all" in names else names

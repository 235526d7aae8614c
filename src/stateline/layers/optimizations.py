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
from stateline.kernels.interface.experts import ExpertsLayer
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
    block = unwrapped(block)
    if not (isinstance(block, Block) and isinstance(block.layer, ProjectedLayer)):
        return None
    projection = block.layer.output_projection
    unchanged = is_builtin(block, block.layer, projection) and _takes_partials(following)
    return projection.dense_weight if unchanged and isinstance(projection, Linear) else None


def should_defer_norm(block: nn.Module, x: BlockOutput, step: Step) -> bool:
    """A deferred norm: whether a fused block's input projection may apply its norm, to one token.

    An MLP's also applies its activation. Each saves a launch, which is most of what they cost.
    """
    if not (_is_one_token_in_residual(x) and step.kernels.norm_gemv) or step.lora:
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


def experts_to_fuse(
    block: nn.Module, following: nn.Module | None, x: BlockOutput, step: Step
) -> ExpertsLayer | None:
    """Fusion: a block's experts, if their kernels may take one token from residual to residual.

    Those also apply the norm, the router and the shared expert: four launches in place of eight.
    On an H200, Nemotron-3-Nano's blocks take 3% less time.
    """
    if not (_is_one_token_in_residual(x) and step.kernels.add_token_experts) or step.lora:
        return None
    block = unwrapped(block)
    if type(block) is not Block or type(block.layer) is not Experts:
        return None
    experts, norm = block.layer, block.norm
    if norm.centred or norm.weight is None or experts.group.size > 1:
        return None
    if not (is_builtin(block, experts) and _takes_partials(following)):
        return None
    layer = ExpertsLayer(experts.router.data, experts.config.routing, experts.for_kernels(step))
    shared_inner = 0
    if experts.shared:
        up, down = _matrices_of_shared(experts)
        if up is None or down is None:
            return None
        gate = experts.shared_gate.data if experts.shared_gate else None
        layer = layer._replace(shared_up=up, shared_down=down, shared_gate=gate)
        shared_inner = down.shape[1]
    return layer if layer.weights.suit_gemvs(layer.routing, shared_inner) else None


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


def _takes_partials(following: nn.Module | None) -> bool:
    """Whether fusion is on, and the block before this one may add to the residual itself."""
    if following is None or "fusion" in disabled_optimizations():
        return False
    following = unwrapped(following)
    if not (isinstance(following, Block) and isinstance(following.norm, RMSNorm)):
        return False
    return is_builtin(following, following.norm) and following.norm.input_scale == 1


def _is_one_token_in_residual(x: BlockOutput) -> bool:
    return isinstance(x, SplitKPartials) and x.parts.shape[:2] == (0, 1)


def _matrices_of_shared(experts: Experts) -> tuple[Tensor | None, Tensor | None]:
    """The shared expert's up and down, if it is a plain MLP of the routed experts' kind."""
    shared, config = experts.shared, experts.config
    if not isinstance(shared, MLP | GatedMLP) or not is_builtin(*shared.modules()):
        return None, None
    if (isinstance(shared, GatedMLP), shared.activation) != (config.gated, config.activation):
        return None, None
    up, down = shared.input_projection, shared.down
    if not (isinstance(up, Linear) and isinstance(down, Linear)):
        return None, None
    return up.dense_weight, down.dense_weight


@cache
def _parse(setting: str) -> frozenset[str]:
    names = frozenset(setting.replace(",", " ").split())
    if unknown := names - {"all", *OPTIMIZATIONS}:
        raise InvalidArgumentError(
            f"{SWITCH} names {', '.join(sorted(unknown))}, but must be all, or some of "
            f"{', '.join(OPTIMIZATIONS)}, separated by commas."
        )
    return frozenset(OPTIMIZATIONS) if "all" in names else names

"""Decides where a forward pass departs from calling each layer in turn, to save time.

They are fusion, deferred norms, prefetching, multi-stream overlap and pruning. Each changes only
layers that pass `is_builtin`. That is asked in every eager step, so a hook that is added after
loading is honoured. A CUDA graph keeps what was decided at its capture.

`STATELINE_DISABLE_OPTIMIZATIONS` switches off `all`, or those that it lists.
benchmarks/optimizations.py measures each, and one that gains under 2% isn't worth its code.
Computing Mamba-2's gate on a second stream is such a one: on an H100 it gains 1.2% at best.
"""

import os
from functools import cache, partial

from torch import Tensor, nn

from stateline.errors import InvalidArgumentError
from stateline.kernels import Step
from stateline.kernels.interface.basic import SplitKPartials
from stateline.kernels.interface.experts import ExpertsLayer, SharedMatrices
from stateline.layers.attention import Attention
from stateline.layers.block import (
    Block,
    BlockOutput,
    FusedForward,
    ParallelLayers,
    ProjectedLayer,
    unwrapped,
)
from stateline.layers.builtin import is_builtin
from stateline.layers.experts import Experts
from stateline.layers.fused_blocks import (
    with_deferred_norm,
    with_fused_experts,
    with_fused_projection,
    with_next_norm,
    with_overlap,
    with_pruned_attention,
)
from stateline.layers.linear import Linear
from stateline.layers.mlp import MLP, GatedMLP
from stateline.layers.norm import RMSNorm

SWITCH = "STATELINE_DISABLE_OPTIMIZATIONS"
OPTIMIZATIONS = ("fusion", "deferred_norm", "prefetch", "overlap", "pruning")
FEWEST_TOKENS_TO_PRUNE = 1024  # from attention, where pruning takes more launches
_WIDEST_TO_PREFETCH = 2048  # hidden size


def disabled_optimizations() -> frozenset[str]:
    return _parse(os.environ.get(SWITCH, ""))


def fused_form(
    block: nn.Module, following: nn.Module | None, x: BlockOutput, step: Step
) -> FusedForward | None:
    """A form of `block` that adds to the residual itself, or is pruned, if one applies to `x`.

    An output projection has too few outputs to fill the card at a small batch, so split-K pays, and
    the next norm sums the partials as it reads them. At a large batch, cuBLAS's epilogue does the
    add. On an H100, Minitron-4B gains 5.5% at batch 64, 3.0% at 256 and 2.7% in prefill.
    """
    block = unwrapped(block)
    if not (isinstance(block, Block) and is_builtin(block)):
        return None
    layer = block.layer
    if following is None and type(layer) is Attention and _may_prune_attention(block, layer, step):
        return partial(with_pruned_attention, block, layer)
    if not _takes_partials(following):
        return None
    if isinstance(layer, ProjectedLayer) and _is_dense(layer, layer.output_projection):
        if not _may_defer_norm(block, layer, x, step):
            return partial(with_fused_projection, block, layer)
        projections = layer.output_projection, _first_projection(following)
        upcoming = [_to_prefetch(block, it) for it in projections]
        return partial(with_deferred_norm, block, layer, upcoming)
    if experts := _experts_to_fuse(block, x, step):
        experts = experts._replace(upcoming=_to_prefetch(block, _first_projection(following)))
        return partial(with_fused_experts, block, experts)
    if type(layer) is Experts and (norm := _norm_after_experts(layer, following, step)):
        shared = None if step.lora else _matrices_of_shared(layer)
        overlaps = shared is not None and _may_overlap_shared_expert(step)
        return partial(with_next_norm, block, layer, norm, shared, overlaps)
    if pair := _layers_to_overlap(layer, step):
        return partial(with_overlap, block, *pair)
    return None


def fuses_scan(step: Step, *parts: nn.Module) -> bool:
    """Fusion: whether a scan's kernel may take the place of these `parts` of a recurrent layer."""
    is_allowed = step.multi_token_spans > 0 and not step.kernels.batch_invariant
    return is_allowed and is_builtin(*parts) and "fusion" not in disabled_optimizations()


def fuses_decode(step: Step, *parts: nn.Module) -> bool:
    """Fusion: whether one kernel may take the place of these `parts` of a recurrent layer.

    On an H100, Qwen3.5-0.8B gains 7% at batch 1, and 3% at 16 and at 256.
    """
    only_decodes = step.query_len == 1 and not step.multi_token_spans
    is_allowed = only_decodes and not step.kernels.batch_invariant
    return is_allowed and is_builtin(*parts) and "fusion" not in disabled_optimizations()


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


def _may_prune_attention(block: Block, attention: Attention, step: Step) -> bool:
    """Pruning: whether attention that only pruned blocks follow may skip tokens, but for their KV.

    On an H100, the half-depth Nemotron-3-Nano gains 16% on a prompt of 128,000 tokens.
    """
    return (
        step.reads_only_last_tokens
        and len(step.token_ids) - len(step.spans) >= FEWEST_TOKENS_TO_PRUNE
        and not attention.attend.config.window
        and type(block) is Block
        and is_builtin(*block.modules())
        and "pruning" not in disabled_optimizations()
    )


def _may_defer_norm(block: Block, layer: ProjectedLayer, x: BlockOutput, step: Step) -> bool:
    """A deferred norm: whether the layer's input projection may apply the norm, to one token.

    An MLP's also applies its activation. Each saves a launch, which is most of what they cost.
    On an H200, Qwen3.5-0.8B gains 3.2%.
    """
    return (
        step.kernels.norm_gemv is not None
        and _only_normalises_one_token(block, x, step)
        and _is_dense(layer, layer.input_projection)
        and "deferred_norm" not in disabled_optimizations()
    )


def _to_prefetch(block: Block, projection: Linear | None) -> Tensor | None:
    """Prefetching: a projection's matrix, if a kernel of `block` may start to bring it into L2.

    Memory is otherwise idle between one GEMV and the next, and while a token is routed. On an H100,
    Qwen3.5-0.8B gains 2.7%, and models that are wider than the limit gain nothing.
    """
    if block.norm.width > _WIDEST_TO_PREFETCH or "prefetch" in disabled_optimizations():
        return None
    return projection.dense_weight if isinstance(projection, Linear) else None


def _first_projection(block: nn.Module | None) -> Linear | None:
    """A block's input projection. A wrapped block has none, as its weights may be on the host."""
    layer = block.layer if isinstance(block, Block) else None
    if isinstance(layer, ProjectedLayer) and is_builtin(layer):
        return layer.input_projection
    return None


def _experts_to_fuse(block: Block, x: BlockOutput, step: Step) -> ExpertsLayer | None:
    """A block's experts, if their kernels may take one token from residual to residual.

    Those also apply the norm, the router and the shared expert: four launches in place of eight.
    On an H200, Nemotron-3-Nano's blocks take 3% less time.
    """
    experts = block.layer
    if not (step.kernels.add_token_experts and _only_normalises_one_token(block, x, step)):
        return None
    if type(experts) is not Experts or experts.group.size > 1 or not is_builtin(experts):
        return None
    routing, weights = experts.config.routing, experts.for_kernels(step)
    shared = _matrices_of_shared(experts)
    if experts.shared and not shared:
        return None
    fits = weights.suit_gemvs(routing, shared.down.shape[1] if shared else 0)
    return ExpertsLayer(experts.router.data, routing, weights, shared) if fits else None


def _norm_after_experts(
    experts: Experts, following: nn.Module | None, step: Step
) -> RMSNorm | None:
    """The following block's norm, if the kernel that sums the experts may apply it.

    That saves a prompt two passes over its tokens, and a decoding step a launch. It rounds
    otherwise than the norm's own kernel, so with `batch_invariant` every step takes it.
    """
    following = following and unwrapped(following)
    takes_gemvs = len(step.token_ids) == 1 and not step.kernels.batch_invariant
    if takes_gemvs or not step.kernels.add_experts_and_norm:
        return None
    if type(following) is not Block or experts.group.size > 1 or not is_builtin(experts):
        return None
    norm = following.norm
    return norm if norm.weight is not None and not norm.centred else None


def _may_overlap_shared_expert(step: Step) -> bool:
    """Multi-stream overlap: whether a plain shared expert may run beside the router and the rest.

    Its GEMMs, like the router's, are too small to fill the card. It changes no bit. On an H100,
    Nemotron-3-Nano gains 1% at batch 256. With `batch_invariant`, where one token takes this form
    too, Qwen3.5-35B-A3B gains 4% at batch 1.
    """
    return not step.multi_token_spans and "overlap" not in disabled_optimizations()


def _layers_to_overlap(
    layer: nn.Module, step: Step
) -> tuple[ProjectedLayer, ProjectedLayer] | None:
    """Multi-stream overlap: two parallel layers, if they may run one token side by side.

    Each is a chain of small kernels between two GEMVs, whose latency the other's reads then hide.
    On an H200, Falcon-H1 7B gains 10%, with the fusion that this allows.
    """
    if not (isinstance(layer, ParallelLayers) and is_builtin(layer)) or step.lora:
        return None
    first, second = layer.first, layer.second
    if not (isinstance(first, ProjectedLayer) and isinstance(second, ProjectedLayer)):
        return None
    overlaps = (
        len(step.token_ids) == 1
        and not step.kernels.batch_invariant  # the two are summed in another order
        and all(_is_dense(it, it.input_projection, it.output_projection) for it in (first, second))
        and "overlap" not in disabled_optimizations()
    )
    return (first, second) if overlaps else None


def _takes_partials(following: nn.Module | None) -> bool:
    """Whether fusion is on, and the block before this one may add to the residual itself."""
    if following is None or "fusion" in disabled_optimizations():
        return False
    following = unwrapped(following)
    if not (isinstance(following, Block) and isinstance(following.norm, RMSNorm)):
        return False
    return is_builtin(following, following.norm) and following.norm.input_scale == 1


def _is_dense(layer: ProjectedLayer, *projections: nn.Module | None) -> bool:
    """Whether these projections of an unchanged layer are unchanged, plain GEMMs."""
    return is_builtin(layer) and all(
        isinstance(it, Linear) and is_builtin(it) and it.dense_weight is not None
        for it in projections
    )


def _only_normalises_one_token(block: Block, x: BlockOutput, step: Step) -> bool:
    """Whether the layer's input is an RMSNorm of one token's residual, with nothing left to add."""
    in_residual = isinstance(x, SplitKPartials) and x.parts.shape[:2] == (0, 1)
    is_plain = type(block) is Block and not step.lora  # a subclass may give its norm another input
    return in_residual and is_plain and not block.norm.centred and block.norm.weight is not None


def _matrices_of_shared(experts: Experts) -> SharedMatrices | None:
    """The shared expert's matrices, if it is a plain MLP of the routed experts' kind."""
    shared, config = experts.shared, experts.config
    if not isinstance(shared, MLP | GatedMLP) or not is_builtin(*shared.modules()):
        return None
    if (isinstance(shared, GatedMLP), shared.activation) != (config.gated, config.activation):
        return None
    up, down = shared.input_projection, shared.down
    if not (isinstance(up, Linear) and isinstance(down, Linear)):
        return None
    if up.dense_weight is None or down.dense_weight is None:
        return None
    gate = experts.shared_gate.data if experts.shared_gate else None
    return SharedMatrices(up.dense_weight, down.dense_weight, gate)


@cache
def _parse(setting: str) -> frozenset[str]:
    names = frozenset(setting.replace(",", " ").split())
    if unknown := names - {"all", *OPTIMIZATIONS}:
        raise InvalidArgumentError(
            f"{SWITCH} names {', '.join(sorted(unknown))}, but must be all, or some of "
            f"{', '.join(OPTIMIZATIONS)}, separated by commas."
        )
    return frozenset(OPTIMIZATIONS) if "all" in names else names

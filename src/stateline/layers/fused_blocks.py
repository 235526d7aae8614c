"""A block's fused forms, and pruned attention. `optimizations.py` chooses among them.

Each is a `FusedForward`, once its first arguments are given. The fused ones add to the residual
themselves.
"""

from functools import partial
from typing import cast

from torch import Tensor

from stateline.kernels import Step
from stateline.kernels.interface.basic import SplitKPartials
from stateline.kernels.interface.experts import AddAndNorm, ExpertsLayer, SharedMatrices
from stateline.layers.attention import Attention
from stateline.layers.block import Block, BlockOutput, ProjectedLayer
from stateline.layers.experts import Experts
from stateline.layers.linear import DeferredNorm
from stateline.layers.norm import RMSNorm


def with_fused_projection(
    block: Block, layer: ProjectedLayer, x: BlockOutput, residual: Tensor, step: Step
) -> SplitKPartials:
    """The output projection leaves split-K partials for the next norm, or adds to the residual."""
    x = block.layer_input(x, residual, step)
    return _project_onto(residual, layer, layer.before_projection(x, step), step)


def with_deferred_norm(
    block: Block,
    layer: ProjectedLayer,
    upcoming: list[Tensor | None],
    x: BlockOutput,
    residual: Tensor,
    step: Step,
) -> SplitKPartials:
    """The input projection also applies the norm, to one token that is all in the residual.

    `upcoming` has a matrix to prefetch, or None, for each of the layer's two projections.
    """
    assert step.kernels.norm_gemv
    norm_gemv = partial(step.kernels.norm_gemv, upcoming=upcoming[0])
    x = cast(Tensor, DeferredNorm(residual, block.norm.kernel_weights(), norm_gemv))
    inner, weight = layer.before_projection(x, step), layer.output_projection.weight.data
    return step.kernels.linear_add_before(residual, inner, weight, upcoming[1])


def with_fused_experts(
    block: Block, experts: ExpertsLayer, x: BlockOutput, residual: Tensor, step: Step
) -> SplitKPartials:
    """The experts' kernels do all the work, for one token that is all in the residual."""
    assert step.kernels.add_token_experts
    step.kernels.add_token_experts(residual, block.norm.kernel_weights(), experts)
    return SplitKPartials(experts.router.new_empty(0, *residual.shape))


def with_next_norm(
    block: Block,
    experts: Experts,
    norm: RMSNorm,
    shared: SharedMatrices | None,
    overlaps: bool,
    x: BlockOutput,
    residual: Tensor,
    step: Step,
) -> SplitKPartials:
    """The kernel that sums the experts also adds to the residual, and applies the next `norm`."""
    x, then = block.layer_input(x, residual, step), AddAndNorm(residual, norm.kernel_weights())
    normed = experts.add_and_norm(x, then, shared, overlaps, step)
    return SplitKPartials(x.new_empty(0, *residual.shape), normed)


def with_pruned_attention(
    block: Block, attention: Attention, x: BlockOutput, residual: Tensor, step: Step
) -> Tensor:
    """Every token stores its KV, but only each span's last one attends, and has its right output.

    The other tokens' rows keep the layer's input, which nothing reads.
    """
    x, weight = block.layer_input(x, residual, step), attention.qkv.dense_weight
    # oneDNN's packed rows can't be sliced, and an invariant GEMM would compile for the new shape.
    if weight is None or weight.is_mkldnn or step.lora or step.kernels.batch_invariant:
        attention.store_kv(x, step)
    else:
        attention.store_kv_without_queries(x, weight, step)
    last, decoding = step.for_last_tokens()
    # The gather has no PDL, so the kernels after it may read `decoding`'s new spans early.
    return x.index_copy_(0, last, attention(x[last], decoding))


def with_overlap(
    block: Block,
    first: ProjectedLayer,
    second: ProjectedLayer,
    x: BlockOutput,
    residual: Tensor,
    step: Step,
) -> SplitKPartials:
    """The second of two parallel layers runs beside all of the first but its output projection."""
    normed = block.layer_input(x, residual, step)

    def run_second() -> SplitKPartials:
        return _project_onto(residual, second, second.before_projection(normed, step), step)

    finish_second = step.kernels.start_beside(run_second)
    inner = first.before_projection(normed, step)
    for part in finish_second().parts:  # a GEMV leaves none
        residual += part
    return _project_onto(residual, first, inner, step)


def _project_onto(residual: Tensor, layer: ProjectedLayer, x: Tensor, step: Step) -> SplitKPartials:
    weight = layer.output_projection.weight
    lora = step.lora and step.lora_for(weight)
    add_lora = lora and step.kernels.start_lora(x, lora)
    partials = step.kernels.linear_add(residual, x, weight.data)
    if add_lora:
        add_lora(partials.parts[0] if len(partials.parts) else residual)
    return partials

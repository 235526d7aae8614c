"""A mixture of experts, one expert at a time."""

import torch
from torch import Tensor

from stateline.kernels.interface.basic import Gemm
from stateline.kernels.interface.experts import (
    ExpertWeights,
    QuantizedExperts,
    Routing,
    SharedExpert,
)
from stateline.kernels.torch.dense import PLAIN_OPS, DenseOps
from stateline.kernels.torch.lora import add_expert_lora


def run_experts(
    x: Tensor,
    logits: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    shared: SharedExpert | None,
    ops: DenseOps = PLAIN_OPS,
) -> Tensor:
    chosen, shares = route(logits, routing, weights.choice_bias, ops)
    experts, order = chosen.flatten().sort(stable=True)
    used, counts = (values.tolist() for values in experts.unique_consecutive(return_counts=True))
    total = torch.zeros_like(x, dtype=torch.float32)
    for number, choices in zip(used, order.split(counts), strict=True):
        if number not in weights.held:
            continue
        expert, tokens = number - weights.first_expert, choices // routing.chosen
        hidden = multiply_by_expert(x[tokens], weights.up, expert, ops.linear)
        if weights.up_lora:
            add_expert_lora(hidden, x[tokens], weights.up_lora, expert, tokens, ops.linear)
        hidden, factor = hidden.chunk(2, dim=1) if weights.gated else (hidden, None)
        hidden = ops.activate(hidden, weights.activation, factor)
        y = multiply_by_expert(hidden, weights.down, expert, ops.linear)
        if weights.down_lora:
            add_expert_lora(y, hidden, weights.down_lora, expert, tokens, ops.linear)
        total.index_add_(0, tokens, y * shares.view(-1, 1)[choices])
    if shared and shared.gate is not None:
        total += shared.output * ops.activate(ops.linear(x, shared.gate, None), "sigmoid", None)
    elif shared:
        total += shared.output
    return total.to(x.dtype)


def multiply_by_expert(
    x: Tensor, matrices: Tensor | QuantizedExperts, expert: int, linear: Gemm
) -> Tensor:
    if isinstance(matrices, QuantizedExperts):
        return matrices.linear(x, expert)
    return linear(x, matrices[expert], None)


def route(
    logits: Tensor, routing: Routing, bias: Tensor | None, ops: DenseOps = PLAIN_OPS
) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their shares of its output."""
    scores = (
        logits.softmax(-1) if routing.score == "softmax" else ops.activate(logits, "sigmoid", None)
    )
    merit = scores if bias is None else scores + bias
    if routing.chosen_groups < routing.groups:
        grouped = merit.unflatten(1, (routing.groups, -1))
        ranked = grouped.topk(2).values.sum(-1).argsort(descending=True, stable=True)
        losers = ranked[:, routing.chosen_groups :, None].expand(-1, -1, grouped.shape[2])
        merit = grouped.scatter(1, losers, -torch.inf).flatten(1)
    chosen = merit.topk(routing.chosen).indices
    shares = scores.gather(1, chosen)
    if routing.renormalise:
        shares /= (
            shares.sum(-1, keepdim=True)
            .add_(routing.eps)
            .clamp_(min=torch.finfo(shares.dtype).tiny)
        )
    return chosen, shares * routing.scale

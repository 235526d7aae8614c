"""A mixture of experts, one expert at a time."""

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.interface.experts import (
    ExpertWeights,
    QuantizedExperts,
    Routing,
    SharedExpert,
)
from stateline.kernels.torch.dense import activate
from stateline.kernels.torch.lora import add_expert_lora


def run_experts(
    x: Tensor, logits: Tensor, routing: Routing, weights: ExpertWeights, shared: SharedExpert | None
) -> Tensor:
    chosen, shares = route(logits, routing, weights.choice_bias)
    experts, order = chosen.flatten().sort(stable=True)
    used, counts = (values.tolist() for values in experts.unique_consecutive(return_counts=True))
    total = torch.zeros_like(x, dtype=torch.float32)
    for number, choices in zip(used, order.split(counts), strict=True):
        if number not in weights.held:
            continue
        expert, tokens = number - weights.first_expert, choices // routing.chosen
        hidden = multiply_by_expert(x[tokens], weights.up, expert)
        if weights.up_lora:
            add_expert_lora(hidden, x[tokens], weights.up_lora, expert, tokens)
        hidden, factor = hidden.chunk(2, dim=1) if weights.gated else (hidden, None)
        hidden = activate(hidden, weights.activation, factor)
        y = multiply_by_expert(hidden, weights.down, expert)
        if weights.down_lora:
            add_expert_lora(y, hidden, weights.down_lora, expert, tokens)
        total.index_add_(0, tokens, y * shares.view(-1, 1)[choices])
    if shared:
        total += shared.output * (1 if shared.gate is None else F.linear(x, shared.gate).sigmoid_())
    return total.to(x.dtype)


def multiply_by_expert(x: Tensor, matrices: Tensor | QuantizedExperts, expert: int) -> Tensor:
    if isinstance(matrices, QuantizedExperts):
        return matrices.linear(x, expert)
    return F.linear(x, matrices[expert])


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their shares of its output."""
    scores = logits.softmax(-1) if routing.score == "softmax" else logits.sigmoid()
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

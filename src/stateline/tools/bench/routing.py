"""Spreads tokens over experts, and counts their choices: a step reads only the chosen experts."""

from typing import Any

import torch
from torch import Tensor, nn

from stateline.kernels import Step
from stateline.kernels.torch.experts import route
from stateline.layers.experts import Experts


@torch.inference_mode()
def spread_over_experts(worker: Any) -> None:
    """Make random weights route tokens as evenly as trained ones do.

    Random layers swamp the embedding, so all tokens would choose the same few experts. A much
    larger embedding keeps them apart.
    """
    if worker.facts.expert_parameters:
        worker.model.decoder.embedding.data.mul_(300)


class RoutingExtension:
    """A worker's extension, so that `collective_rpc` reaches ranks in other processes too."""

    runner: Any  # the worker's

    def spread_over_experts(self) -> None:
        spread_over_experts(self)

    def start_counting(self) -> None:
        """From here on, the engine is too slow to be timed."""
        forward = self.runner.forward
        forward.graphs.clear()  # a graph would skip the hooks
        self._chosen: dict[nn.Module, list[Tensor]] = {}
        for layer in forward.decoder.blocks.modules():
            if isinstance(layer, Experts):
                layer.register_forward_pre_hook(self._count)

    def shares_of_tokens(self) -> list[float]:
        """For each expert of this rank's layers, the share of the tokens that chose it."""
        shares = []
        for layer, steps in self._chosen.items():
            assert isinstance(layer, Experts)
            chosen = torch.cat(steps)
            counts = chosen.flatten().bincount(minlength=layer.config.count)
            shares += (counts / len(chosen)).tolist()
        return shares

    def _count(self, layer: nn.Module, arguments: tuple[Tensor, Step]) -> None:
        assert isinstance(layer, Experts)
        x, step = arguments
        if not step.multi_token_spans:
            logits = x.float() @ layer.router.data.float().T
            bias = layer.choice_bias.data if layer.choice_bias else None
            self._chosen.setdefault(layer, []).append(route(logits, layer.config.routing, bias)[0])

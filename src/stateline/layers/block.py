"""The usual residual block, and what the decoder may assume of one."""

from typing import Literal

from torch import Tensor, nn

from stateline.kernels import Step
from stateline.layers.attention import Attention
from stateline.layers.delta_net import GatedDeltaNet
from stateline.layers.experts import Experts, LatentExperts
from stateline.layers.linear import Linear
from stateline.layers.mamba1 import Mamba1Mixer
from stateline.layers.mamba2 import Mamba2Mixer
from stateline.layers.mlp import MLP, GatedMLP
from stateline.layers.norm import LayerNorm, RMSNorm
from stateline.layers.stock import is_all_stock, is_stock

_END_IN_A_PRODUCT = (Attention, GatedDeltaNet, GatedMLP, MLP, Mamba1Mixer, Mamba2Mixer)


class Block(nn.Module):
    """A norm and the layer that it feeds. The next norm adds the output to the residual.

    If one block `gives_terms` and the next `takes_terms`, the decoder passes the first the residual
    as `onto`. Its output is then what `Kernels.linear_onto` leaves to be added.
    """

    def __init__(self, norm: RMSNorm, layer: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.layer = layer

    @property
    def gives_terms(self) -> bool:
        return is_stock(self, Block) and is_stock(self.layer, *_END_IN_A_PRODUCT)

    @property
    def takes_terms(self) -> bool:
        stock = is_stock(self, Block) and is_stock(self.norm, RMSNorm, LayerNorm)
        return stock and self.norm.input_scale == 1

    def forward(
        self, x: Tensor, residual: Tensor | None, step: Step, onto: Tensor | None = None
    ) -> Tensor:
        x = self.norm(x, residual, step)
        return self.layer(x, step) if onto is None else self.layer(x, step, onto)


def declares(block: nn.Module | None, ability: Literal["gives_terms", "takes_terms"]) -> bool:
    """Its own class must, since a wrapper may pass on the attributes of what it wraps."""
    return hasattr(type(block), ability) and getattr(block, ability)


def is_tokenwise(module: nn.Module) -> bool:
    """A changed layer may read the step, so it doesn't count."""
    layers = Experts, GatedMLP, LatentExperts, LayerNorm, Linear, MLP, RMSNorm
    return is_all_stock(module, Block, *layers)

"""The Mamba-1 mixer (Gu and Dao, 2023)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stateline.cache.specs import TileSpec
from stateline.distributed import Group, Shard
from stateline.kernels import Context, Step
from stateline.kernels.interface.basic import NormWeights
from stateline.kernels.interface.recurrent import Mamba1Memory, Mamba1Weights
from stateline.layers.block import ProjectedLayer
from stateline.layers.linear import LayerInput, Linear
from stateline.layers.norm import RMSNorm
from stateline.layers.recurrent import CausalConv, Recurrence
from stateline.layers.weight import Weight, uniform

_CHANNELS_TO_A_TILE = 64


@dataclass(frozen=True)
class Mamba1Config:
    width: int  # the hidden size
    inner: int  # the intermediate size
    state_size: int
    dt_rank: int
    conv_size: int
    conv_bias: bool = True
    proj_bias: bool = False
    norm_eps: float | None = None  # of the RMS norms on dt, B and C; None: there are none
    norm_weights: bool = False


class Mamba1Mixer(ProjectedLayer, Recurrence):
    """A Mamba-1 layer: a projection, a short convolution, the selective scan and a gate."""

    def __init__(self, name: str, config: Mamba1Config) -> None:
        super().__init__()
        self.config = config
        inner, state_size = config.inner, config.state_size
        self.selection_widths = (config.dt_rank, state_size, state_size)

        self.in_proj = Linear(config.width, {f"{name}.in_proj": 2 * inner}, config.proj_bias)
        self.conv = CausalConv(f"{name}.conv1d", inner, config.conv_size, config.conv_bias)
        self.x_proj = Linear(inner, {f"{name}.x_proj": sum(self.selection_widths)})
        self.norms = nn.ModuleList()
        if eps := config.norm_eps:
            self.norms.extend(
                RMSNorm(f"{name}.{part}_layernorm", width, eps)
                if config.norm_weights
                else _WeightlessNorm(width, eps)
                for part, width in zip(("dt", "b", "c"), self.selection_widths, strict=True)
            )
        self.dt_proj = Linear(config.dt_rank, {f"{name}.dt_proj": inner})
        # The scan adds this bias, which is large enough that a 16-bit sum would lose dt's digits.
        self.dt_bias = Weight(
            {f"{name}.dt_proj.bias": inner}, dtype=torch.float32, dummy=uniform(-5.0, -2.0)
        )
        self.a = Weight(
            {f"{name}.A_log": inner},
            state_size,
            dtype=torch.float32,
            dummy=uniform(-2.0, 1.0),
            arrange=lambda a_log: -a_log.exp(),
        )
        self.skip = Weight({f"{name}.D": inner}, dtype=torch.float32, dummy=uniform(0.5, 1.5))
        self.out_proj = Linear(inner, {f"{name}.out_proj": config.width}, config.proj_bias)
        self._declare_memory()
        self.sharded_sizes = {"Mamba channels": config.inner}

    def shard(self, group: Group) -> None:
        channels = Shard.even(self.config.inner, group)
        self.in_proj.make_column_parallel(channels + channels)
        self.conv.keep(channels)
        self.x_proj.make_row_parallel(channels, group)  # dt, B and C depend on every channel
        self.dt_proj.make_column_parallel(channels)
        for weight in (self.dt_bias, self.a, self.skip):
            weight.keep(channels)
        self.out_proj.make_row_parallel(channels, group)
        self._declare_memory()

    def _declare_memory(self) -> None:
        inner, state_size = self.a.shape
        channels = math.gcd(inner, _CHANNELS_TO_A_TILE)
        self.memory = (
            TileSpec(inner // channels, (channels, state_size), "state"),
            self._ring(inner // channels, 2 * channels + state_size, "model"),
        )

    @property
    def input_projection(self) -> Linear:
        return self.in_proj

    def before_projection(self, hidden: LayerInput, step: Step) -> Tensor:
        x, gate = self.in_proj(hidden, step).chunk(2, dim=1)
        x = self.conv(x, step)
        selection = list(self.x_proj(x, step).split(self.selection_widths, dim=1))
        for index, norm in enumerate(self.norms):
            selection[index] = norm(selection[index], None, step)
        dt, b, c = selection
        dt = self.dt_proj(dt, step)
        weights = Mamba1Weights(self.a.data, self.dt_bias.data, self.skip.data)
        memory = Mamba1Memory(*(step.arena.tiles[spec] for spec in self.memory))
        return step.kernels.mamba1_scan(x, dt, b, c, gate, weights, memory, step)


class _WeightlessNorm(nn.Module):
    """An `RMSNorm` with no stored weight, as Falcon-Mamba applies to dt, B and C."""

    ones: Tensor

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.register_buffer("ones", torch.ones(width, dtype=torch.float32))
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor | None, context: Context) -> Tensor:
        weights = NormWeights(self.ones, None, self.eps, offset=0.0, centred=False)
        return context.kernels.add_norm(x, 1.0, residual, weights)

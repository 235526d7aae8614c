"""The Mamba-2 mixer (Dao and Gu, 2024)."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stateline.cache.specs import TileSpec
from stateline.distributed import Group, Shard
from stateline.kernels import Step
from stateline.kernels.interface.recurrent import Mamba2Memory, Mamba2Weights
from stateline.layers.block import ProjectedLayer
from stateline.layers.linear import LayerInput, Linear
from stateline.layers.norm import GatedRMSNorm
from stateline.layers.recurrent import CausalConv, Recurrence
from stateline.layers.weight import Weight, uniform


@dataclass(frozen=True)
class Mamba2Config:
    """The sizes and options of a Mamba-2 layer."""

    width: int  # the hidden size
    heads: int
    head_size: int
    state_size: int
    groups: int  # of heads that share B and C
    conv_size: int
    eps: float
    conv_bias: bool = True
    proj_bias: bool = False
    dt_limits: tuple[float, float] = (0.0, math.inf)
    normalise: bool = True
    norm_before_gate: bool = False
    output_bias: bool | None = None  # None: as `proj_bias`


class Mamba2Mixer(ProjectedLayer, Recurrence):
    """A Mamba-2 layer: a projection, a short convolution, the SSM scan and a gated norm."""

    def __init__(self, name: str, config: Mamba2Config) -> None:
        super().__init__()
        self._configure(config)
        inner, channels, heads = self.projected_widths

        def per_head(stored_name: str, low: float, high: float) -> Weight:
            segments = {f"{name}.{stored_name}": heads}
            return Weight(segments, dtype=torch.float32, dummy=uniform(low, high))

        projected = {f"{name}.in_proj": sum(self.projected_widths)}
        self.in_proj = Linear(config.width, projected, config.proj_bias)
        self.conv = CausalConv(f"{name}.conv1d", channels, config.conv_size, config.conv_bias)
        self.a_log = per_head("A_log", -2.0, 1.0)
        self.dt_bias = per_head("dt_bias", -5.0, -2.0)
        self.skip = per_head("D", 0.5, 1.5)
        norm_name = f"{name}.norm" if config.normalise else None
        self.norm = GatedRMSNorm(
            norm_name, inner, config.groups, config.eps, config.norm_before_gate
        )
        bias = config.proj_bias if config.output_bias is None else config.output_bias
        self.out_proj = Linear(inner, {f"{name}.out_proj": config.width}, bias)
        self.sharded_sizes = {"Mamba heads": config.heads}

    def shard(self, group: Group) -> None:
        config = self.config
        heads = Shard.even(config.heads, group)
        groups = Shard.serving(config.groups, config.heads, group)
        x, b = heads * config.head_size, groups * config.state_size
        self.in_proj.make_column_parallel(x + x + b + b + heads)  # the gate, x, B, C and dt
        self.conv.keep(x + b + b)
        for weight in (self.a_log, self.dt_bias, self.skip):
            weight.keep(heads)
        self.norm.keep(x, len(groups), group)
        self.out_proj.make_row_parallel(x, group)
        self._configure(replace(config, heads=len(heads), groups=len(groups)))

    def _configure(self, config: Mamba2Config) -> None:
        self.config = config
        heads, groups, state_size = config.heads, config.groups, config.state_size
        inner = heads * config.head_size
        self.convolved_widths = (inner, groups * state_size, groups * state_size)
        self.projected_widths = (inner, sum(self.convolved_widths), heads)
        self._declare_memory()

    def _declare_memory(self) -> None:
        config, heads = self.config, self.config.heads
        self.memory = (
            TileSpec(heads, (config.head_size, config.state_size), "state", allows_int8=True),
            self._ring(heads, config.head_size, "model"),  # x
            self._ring(config.groups, config.state_size, "model"),  # B
            self._ring(1, heads, self.dt_precision),
        )

    @property
    def input_projection(self) -> Linear:
        return self.in_proj

    def before_projection(self, hidden: LayerInput, step: Step) -> Tensor:
        config, tiles = self.config, step.arena.tiles
        gate, xbc, dt = self.in_proj(hidden, step).split(self.projected_widths, dim=1)
        x, b, c = self.conv(xbc, step).split(self.convolved_widths, dim=1)
        y = step.kernels.mamba2_scan(
            x.unflatten(1, (config.heads, -1)),
            b.unflatten(1, (config.groups, -1)),
            c.unflatten(1, (config.groups, -1)),
            dt,
            Mamba2Weights(self.a_log.data, self.dt_bias.data, self.skip.data, config.dt_limits),
            Mamba2Memory(*(tiles[spec] for spec in self.memory)),
            step,
        )
        return self.norm(y.flatten(1), gate, step)

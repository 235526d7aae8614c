"""Gated DeltaNet layers (Yang, Kautz and Hatamizadeh, 2024)."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stateline.cache.specs import TileSpec
from stateline.distributed import Group, Shard
from stateline.kernels import Step
from stateline.kernels.interface.recurrent import DeltaNetInputs, DeltaNetMemory, DeltaNetWeights
from stateline.layers.block import ProjectedLayer
from stateline.layers.linear import Linear
from stateline.layers.norm import RMSNorm, norm_scale
from stateline.layers.recurrent import CausalConv, ring_tiles
from stateline.layers.weight import Weight, uniform


@dataclass(frozen=True)
class DeltaNetConfig:
    width: int  # the hidden size
    heads: int  # each has a state
    key_heads: int
    key_size: int
    value_size: int
    eps: float

    def shards(self, group: Group) -> tuple[Shard, Shard]:
        """A rank's heads, and the key heads that they read."""
        return Shard.even(self.heads, group), Shard.serving(self.key_heads, self.heads, group)


class DeltaRule(nn.Module):
    """The gated delta rule and its state. `dt_bias` and `a_log` name the decay's weights."""

    def __init__(self, config: DeltaNetConfig, dt_bias: str, a_log: str | None = None) -> None:
        super().__init__()
        heads = config.heads
        self.dt_bias = Weight({dt_bias: heads}, dtype=torch.float32, dummy=uniform(-5.0, -2.0))
        self.a_log = (
            Weight({a_log: heads}, dtype=torch.float32, dummy=uniform(-2.0, 1.0)) if a_log else None
        )
        self._configure(config)

    def keep(self, heads: Shard, key_heads: Shard) -> None:
        for weight in filter(None, (self.dt_bias, self.a_log)):
            weight.keep(heads)
        self._configure(replace(self.config, heads=len(heads), key_heads=len(key_heads)))

    def _configure(self, config: DeltaNetConfig) -> None:
        self.config, heads = config, config.heads
        self.memory = (
            TileSpec(heads, (config.value_size, config.key_size), "state", allows_int8=True),
            ring_tiles(heads, config.value_size, "model"),
            ring_tiles(config.key_heads, config.key_size, "model"),
            ring_tiles(1, heads, "float32"),
        )

    def forward(self, qk: Tensor, value: Tensor, beta: Tensor, dt: Tensor, step: Step) -> Tensor:
        """Scan `qk` and `value`, each [token, channel], into [token, head, channel]."""
        config = self.config
        query, key = qk.unflatten(1, (-1, config.key_size)).tensor_split([-config.key_heads], dim=1)
        return step.kernels.delta_net_scan(
            DeltaNetInputs(query, key, value.unflatten(1, (-1, config.value_size)), beta, dt),
            DeltaNetWeights(self.a_log.data if self.a_log else None, self.dt_bias.data),
            DeltaNetMemory(*(step.arena.tiles[spec] for spec in self.memory)),
            step,
        )


class GatedDeltaNet(ProjectedLayer):
    """Qwen's layer: a projection, a short convolution, the delta rule, a norm and a gate.

    Neighbouring heads share a query and a key. An `interleaved` checkpoint stores two projections,
    each ordered by key head, where others store four.
    """

    def __init__(
        self, name: str, config: DeltaNetConfig, conv_size: int, interleaved: bool
    ) -> None:
        super().__init__()
        self._configure(config)
        self.interleaved = interleaved
        channels, values, heads, _ = self.projected_widths
        if interleaved:
            stored = {"qkvz": channels + values, "ba": 2 * heads}
        else:
            stored = {"qkv": channels, "z": values, "b": heads, "a": heads}
        outputs = {f"{name}.in_proj_{part}": rows for part, rows in stored.items()}
        arrange = partial(_separate, config) if interleaved else None
        self.in_proj = Linear(config.width, outputs, arrange=arrange)
        self.conv = CausalConv(f"{name}.conv1d", channels, conv_size, bias=False)
        self.rule = DeltaRule(config, f"{name}.dt_bias", f"{name}.A_log")
        self.norm = norm_scale(f"{name}.norm", config.value_size)
        self.norm.arrange = lambda scale: scale.repeat(heads)
        self.out_proj = Linear(values, {f"{name}.out_proj": config.width})
        self.sharded_sizes = {"DeltaNet heads": config.heads}

    def shard(self, group: Group) -> None:
        whole = self.config
        heads, key_heads = whole.shards(group)
        keys, values = key_heads * whole.key_size, heads * whole.value_size
        self.rule.keep(heads, key_heads)
        self._configure(self.rule.config)
        if self.interleaved:
            rows = _interleaved_shard(whole, heads, key_heads)
            self.in_proj.make_column_parallel(rows, partial(_separate, self.config))
        else:
            self.in_proj.make_column_parallel(keys + keys + values + values + heads + heads)
        self.conv.keep(keys + keys + values)
        self.norm.arrange = lambda scale: scale.repeat(len(heads))
        self.out_proj.make_row_parallel(values, group)

    def _configure(self, config: DeltaNetConfig) -> None:
        self.config = config
        keys, values = config.key_heads * config.key_size, config.heads * config.value_size
        self.projected_widths = (2 * keys + values, values, config.heads, config.heads)
        self.convolved_widths = (2 * keys, values)

    def before_projection(self, hidden: Tensor, step: Step) -> Tensor:
        qkv, gate, beta, dt = self.in_proj(hidden, step).split(self.projected_widths, dim=1)
        qk, value = self.conv(qkv, step).split(self.convolved_widths, dim=1)
        y = self.rule(qk, value, beta, dt, step).flatten(1)
        return step.kernels.gated_rms_norm(
            y, gate, self.norm.data, self.config.heads, self.config.eps, norm_before_gate=True
        )


class RotaryDeltaNet(ProjectedLayer):
    """MiniMind's layer: attention's projections, norms and RoPE, around the delta rule.

    Neighbouring heads share a key and a value. There is no convolution and no output gate.
    """

    def __init__(self, name: str, config: DeltaNetConfig) -> None:
        super().__init__()
        self._configure(config)
        heads, key_heads, size = config.heads, config.key_heads, config.key_size
        stored = {"q": heads * size, "k": key_heads * size, "v": key_heads * config.value_size}
        stored |= {"beta": heads, "decay": heads}
        outputs = {f"{name}.{part}_proj": rows for part, rows in stored.items()}
        self.in_proj = Linear(config.width, outputs)
        self.qk_norm = Weight(
            {f"{name}.q_norm.weight": size, f"{name}.k_norm.weight": size},
            dtype=torch.float32,
            dummy=uniform(0.5, 1.5),
            arrange=partial(_for_queries_and_keys, config),
        )
        self.rule = DeltaRule(config, f"{name}.decay_bias")
        self.norm = RMSNorm(f"{name}.out_norm", config.value_size, config.eps)
        self.out_proj = Linear(heads * config.value_size, {f"{name}.o_proj": config.width})
        self.sharded_sizes = {"DeltaNet heads": config.heads}

    def shard(self, group: Group) -> None:
        key_size, value_size = self.config.key_size, self.config.value_size
        heads, key_heads = self.config.shards(group)
        self.rule.keep(heads, key_heads)
        self._configure(self.rule.config)
        qk = (heads + key_heads) * key_size
        self.in_proj.make_column_parallel(qk + key_heads * value_size + heads + heads)
        self.qk_norm.arrange = partial(_for_queries_and_keys, self.config)
        self.out_proj.make_row_parallel(heads * value_size, group)

    def _configure(self, config: DeltaNetConfig) -> None:
        self.config = config
        heads, key_heads = config.heads, config.key_heads
        qk = (heads + key_heads) * config.key_size
        self.projected_widths = (qk, key_heads * config.value_size, heads, heads)

    def before_projection(self, hidden: Tensor, step: Step) -> Tensor:
        size, eps = self.config.key_size, self.config.eps
        qk, value, beta, dt = self.in_proj(hidden, step).split(self.projected_widths, dim=1)
        normed = F.rms_norm(qk.unflatten(1, (-1, size)), (size,), eps=eps) * self.qk_norm.data
        halves, (cos, sin) = normed.unflatten(2, (2, -1)), step.once(_rotation_of_halves)
        rotated = (halves * cos).addcmul_(halves.flip(2), sin).flatten(1).to(qk.dtype)
        y = self.rule(rotated, value, beta, dt, step)
        return self.norm(y.flatten(0, 1), None, step).view(len(y), -1)


def _for_queries_and_keys(config: DeltaNetConfig, scales: Tensor) -> Tensor:
    query, key = scales.chunk(2)
    return torch.stack([query] * config.heads + [key] * config.key_heads)


def _interleaved_shard(config: DeltaNetConfig, heads: Shard, key_heads: Shard) -> Shard:
    """The stored rows that make an interleaved projection for these heads alone."""
    neighbours, own_neighbours = config.heads // config.key_heads, len(heads) // len(key_heads)
    qk, size = Shard.all(2 * config.key_size), config.value_size
    qkvz: list[range] = []
    ba: list[range] = []
    qkvz_rows = qk.whole + 2 * neighbours * size
    for first_head in heads.ranges[0][::own_neighbours]:
        key_head, first = divmod(first_head, neighbours)
        own = Shard(neighbours, (range(first, first + own_neighbours),)).repeated(2)
        qkvz += (qk + own * size).moved(key_head * qkvz_rows)
        ba += own.moved(key_head * own.whole)
    return Shard(config.key_heads * qkvz_rows, tuple(qkvz)) + Shard(2 * config.heads, tuple(ba))


def _separate(config: DeltaNetConfig, rows: Tensor) -> Tensor:
    """De-interleave rows that are stored by key head, into all q, k, v, z, b and then a."""
    neighbours = config.heads // config.key_heads
    widths = ([config.key_size] * 2 + [neighbours * config.value_size] * 2, [neighbours] * 2)
    parts = [
        part.flatten(0, 1)
        for stored, within in zip(rows.tensor_split([-2 * config.heads]), widths, strict=True)
        for part in stored.unflatten(0, (config.key_heads, -1)).split(within, dim=1)
    ]
    return torch.cat(parts)


def _rotation_of_halves(step: Step) -> tuple[Tensor, Tensor]:
    """RoPE's factors for [token, head, half, channel]: a half's own, and its partner's."""
    assert step.rope_angles is not None
    cos, sin = step.rope_angles[:, None].split(1, dim=2)
    return cos, torch.cat((-sin, sin), dim=2)

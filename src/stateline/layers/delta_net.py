"""Gated DeltaNet layers (Yang, Kautz and Hatamizadeh, 2024)."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stateline.cache.layout import TileSpec
from stateline.kernels import Step
from stateline.kernels.interface.delta_net import DeltaNetInputs, DeltaNetMemory, DeltaNetWeights
from stateline.layers.conv import CausalConv
from stateline.layers.linear import Linear
from stateline.layers.norm import RMSNorm
from stateline.layers.ring import ring_tiles
from stateline.layers.weight import Weight, uniform


@dataclass(frozen=True)
class DeltaNetConfig:
    width: int
    heads: int  # each has a state
    key_heads: int
    key_size: int
    value_size: int
    eps: float


class DeltaRule(nn.Module):
    """The recurrence between a layer's projections, given the stored names of its decay."""

    def __init__(self, config: DeltaNetConfig, dt_bias: str, a_log: str | None = None) -> None:
        super().__init__()
        self.config = config
        heads = config.heads
        self.dt_bias = Weight({dt_bias: heads}, dtype=torch.float32, dummy=uniform(-5.0, -2.0))
        self.a_log = (
            Weight({a_log: heads}, dtype=torch.float32, dummy=uniform(-2.0, 1.0)) if a_log else None
        )
        self.memory = (
            TileSpec(heads, (config.value_size, config.key_size), "state"),
            ring_tiles(heads, config.value_size, "model"),
            ring_tiles(config.key_heads, config.key_size, "model"),
            ring_tiles(1, heads, "float32"),
        )

    def forward(self, qk: Tensor, value: Tensor, beta: Tensor, dt: Tensor, step: Step) -> Tensor:
        """`qk` and `value` are [token, channel], and the result is [token, head, channel]."""
        config = self.config
        query, key = qk.unflatten(1, (-1, config.key_size)).tensor_split([-config.key_heads], dim=1)
        return step.kernels.delta_net_scan(
            DeltaNetInputs(query, key, value.unflatten(1, (-1, config.value_size)), beta, dt),
            DeltaNetWeights(self.a_log.data if self.a_log else None, self.dt_bias.data),
            DeltaNetMemory(*(step.arena.tiles[spec] for spec in self.memory)),
            step,
        )


class GatedDeltaNet(nn.Module):
    """Qwen's layer: a projection, a short convolution, the rule, a norm and a gate.

    Neighbouring heads share a query and a key. An `interleaved` checkpoint stores two projections,
    each ordered by key head, where others store four.
    """

    def __init__(
        self, name: str, config: DeltaNetConfig, conv_size: int, interleaved: bool
    ) -> None:
        super().__init__()
        self.config = config
        heads, keys = config.heads, config.key_heads * config.key_size
        values = heads * config.value_size
        channels = 2 * keys + values
        self.projected_widths = (channels, values, heads, heads)
        self.convolved_widths = (2 * keys, values)

        if interleaved:
            stored = {"qkvz": channels + values, "ba": 2 * heads}
        else:
            stored = {"qkv": channels, "z": values, "b": heads, "a": heads}
        outputs = {f"{name}.in_proj_{part}": rows for part, rows in stored.items()}
        arrange = partial(_separate, config) if interleaved else None
        self.in_proj = Linear(config.width, outputs, arrange=arrange)
        self.conv = CausalConv(f"{name}.conv1d", channels, conv_size, bias=False)
        self.rule = DeltaRule(config, f"{name}.dt_bias", f"{name}.A_log")
        self.norm = Weight(
            {f"{name}.norm.weight": config.value_size},
            dummy=uniform(0.5, 1.5),
            arrange=lambda scale: scale.repeat(heads),
        )
        self.out_proj = Linear(values, {f"{name}.out_proj": config.width})

    def forward(self, hidden: Tensor, step: Step) -> Tensor:
        qkv, gate, beta, dt = self.in_proj(hidden, step).split(self.projected_widths, dim=1)
        qk, value = self.conv(qkv, step).split(self.convolved_widths, dim=1)
        y = self.rule(qk, value, beta, dt, step).flatten(1)
        gated = step.kernels.gated_rms_norm(
            y, gate, self.norm.data, self.config.heads, self.config.eps, norm_before_gate=True
        )
        return self.out_proj(gated, step)


class RotaryDeltaNet(nn.Module):
    """MiniMind's layer: attention's projections, norms and RoPE, with the rule for the softmax.

    Neighbouring heads share a key and a value. There is no convolution and no output gate.
    """

    def __init__(self, name: str, config: DeltaNetConfig) -> None:
        super().__init__()
        self.config = config
        heads, key_heads, size = config.heads, config.key_heads, config.key_size
        values = key_heads * config.value_size
        self.projected_widths = ((heads + key_heads) * size, values, heads, heads)

        def for_each_head(scales: Tensor) -> Tensor:
            query, key = scales.chunk(2)
            return torch.stack([query] * heads + [key] * key_heads)

        stored = {"q": heads * size, "k": key_heads * size, "v": values}
        stored |= {"beta": heads, "decay": heads}
        outputs = {f"{name}.{part}_proj": rows for part, rows in stored.items()}
        self.in_proj = Linear(config.width, outputs)
        self.qk_norm = Weight(
            {f"{name}.q_norm.weight": size, f"{name}.k_norm.weight": size},
            dtype=torch.float32,
            dummy=uniform(0.5, 1.5),
            arrange=for_each_head,
        )
        self.rule = DeltaRule(config, f"{name}.decay_bias")
        self.norm = RMSNorm(f"{name}.out_norm", config.value_size, config.eps)
        self.out_proj = Linear(heads * config.value_size, {f"{name}.o_proj": config.width})

    def forward(self, hidden: Tensor, step: Step) -> Tensor:
        size, eps = self.config.key_size, self.config.eps
        qk, value, beta, dt = self.in_proj(hidden, step).split(self.projected_widths, dim=1)
        normed = F.rms_norm(qk.unflatten(1, (-1, size)), (size,), eps=eps) * self.qk_norm.data
        halves, (cos, sin) = normed.unflatten(2, (2, -1)), step.once(_rotation_of_halves)
        rotated = (halves * cos).addcmul_(halves.flip(2), sin).flatten(1).to(qk.dtype)
        y = self.rule(rotated, value, beta, dt, step)
        return self.out_proj(self.norm(y.flatten(0, 1), None, step).view(len(y), -1), step)


def _separate(config: DeltaNetConfig, rows: Tensor) -> Tensor:
    """From each key head's q, k, v, z and then each one's b, a, to all q, all k, and so on."""
    neighbours = config.heads // config.key_heads
    widths = ([config.key_size] * 2 + [neighbours * config.value_size] * 2, [neighbours] * 2)
    parts = [
        part.flatten(0, 1)
        for stored, within in zip(rows.tensor_split([-2 * config.heads]), widths, strict=True)
        for part in stored.unflatten(0, (config.key_heads, -1)).split(within, dim=1)
    ]
    return torch.cat(parts)


def _rotation_of_halves(step: Step) -> tuple[Tensor, Tensor]:
    """RoPE's factors for [token, head, half, channel]: of each half, and of the other half."""
    assert step.rope_angles is not None
    cos, sin = step.rope_angles[:, None].split(1, dim=2)
    return cos, torch.cat((-sin, sin), dim=2)

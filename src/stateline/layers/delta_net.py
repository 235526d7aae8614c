"""Gated DeltaNet layers (Yang, Kautz and Hatamizadeh, 2024)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from stateline.cache.specs import TileSpec
from stateline.distributed import Group, Shard
from stateline.kernels import Step
from stateline.kernels.interface.basic import Activation
from stateline.kernels.interface.recurrent import (
    DeltaNetInputs,
    DeltaNetLayer,
    DeltaNetMemory,
    DeltaNetWeights,
    OutputNorm,
)
from stateline.layers.block import ProjectedLayer
from stateline.layers.linear import LayerInput, Linear
from stateline.layers.norm import norm_scale
from stateline.layers.optimizations import fuses_decode, fuses_scan
from stateline.layers.recurrent import CausalConv, Recurrence
from stateline.layers.weight import Weight, uniform

_ROW_MULTIPLE = 8  # of the projection, since cuBLAS's fast kernels need aligned rows of output


class DeltaNetNames(NamedTuple):
    """Stored layers, under the mixer's name. Queries, keys and values have one name or three."""

    qkv: Sequence[str]
    gates: Sequence[str]  # the output gate, beta and dt
    conv: Sequence[str]
    norm: str
    output: str


QWEN_NAMES = DeltaNetNames(
    ["in_proj_qkv"], ["in_proj_z", "in_proj_b", "in_proj_a"], ["conv1d"], "norm", "out_proj"
)
SEPARATE_NAMES = DeltaNetNames(  # as flash-linear-attention's layers have them
    ["q_proj", "k_proj", "v_proj"],
    ["g_proj", "b_proj", "a_proj"],
    ["q_conv1d", "k_conv1d", "v_conv1d"],
    "o_norm",
    "o_proj",
)


@dataclass(frozen=True)
class DeltaNetConfig:
    width: int  # the hidden size
    heads: int  # each has a state
    key_heads: int
    key_size: int
    value_size: int
    eps: float
    max_beta: int = 1  # 2 allows the recurrence negative eigenvalues
    decay_by_channel: bool = False  # each key channel has its own, and not only each head

    def shards(self, group: Group) -> tuple[Shard, Shard]:
        """A rank's heads, and the key heads that they read."""
        return Shard.even(self.heads, group), Shard.serving(self.key_heads, self.heads, group)


class DeltaRule(Recurrence):
    """The gated delta rule and its state. `dt_bias` and `a_log` name the decay's weights."""

    def __init__(self, config: DeltaNetConfig, dt_bias: str, a_log: str | None = None) -> None:
        super().__init__()
        heads = config.heads
        self.decays = decays = config.key_size if config.decay_by_channel else 1  # to a head
        self.dt_bias = Weight(
            {dt_bias: heads * decays}, dtype=torch.float32, dummy=uniform(-5.0, -2.0)
        )
        self.a_log = None
        if a_log:  # one for each head, which the kernels want for each decay
            rows, *rest = (1, 1, heads, 1) if config.decay_by_channel else (heads,)  # Kimi's shape
            self.a_log = Weight({a_log: rows}, *rest, dtype=torch.float32, dummy=uniform(-2.0, 1.0))
            self.a_log.arrange = lambda rates: rates.flatten().repeat_interleave(decays)
        self.config = config
        self._declare_memory()

    def keep(self, heads: Shard, key_heads: Shard) -> None:
        self.dt_bias.keep(heads * self.decays)
        if self.a_log:
            self.a_log.keep(heads, dim=2 if self.config.decay_by_channel else 0)
        self.config = replace(self.config, heads=len(heads), key_heads=len(key_heads))
        self._declare_memory()

    def _declare_memory(self) -> None:
        config, heads = self.config, self.config.heads
        decay_tiles = heads if config.decay_by_channel else 1
        self.memory = (
            TileSpec(heads, (config.value_size, config.key_size), "state", allows_int8=True),
            self._ring(heads, config.value_size, "model"),
            self._ring(config.key_heads, config.key_size, "model"),
            self._ring(decay_tiles, heads * self.decays // decay_tiles, self.dt_precision),
        )

    def forward(self, qk: Tensor, value: Tensor, beta: Tensor, dt: Tensor, step: Step) -> Tensor:
        """Scan `qk` and `value`, each [token, channel], into [token, head, channel]."""
        config = self.config
        query, key = qk.unflatten(1, (-1, config.key_size)).tensor_split([-config.key_heads], dim=1)
        inputs = DeltaNetInputs(query, key, value.unflatten(1, (-1, config.value_size)), beta, dt)
        return step.kernels.delta_net_scan(inputs, *self.for_kernels(step), step)

    def for_kernels(self, step: Step) -> tuple[DeltaNetWeights, DeltaNetMemory]:
        a_log = self.a_log.data if self.a_log else None
        memory = DeltaNetMemory(*(step.arena.tiles[spec] for spec in self.memory))
        return DeltaNetWeights(a_log, self.dt_bias.data, self.config.max_beta), memory


class GatedDeltaNet(ProjectedLayer):
    """Qwen's and OLMo's layer: a projection, a short convolution, the delta rule, a norm, a gate.

    Neighbouring heads share a query and a key. An `interleaved` checkpoint stores two projections,
    each ordered by key head, in place of those in `names`.
    """

    gate_activation: Activation = "silu"

    def __init__(
        self,
        name: str,
        config: DeltaNetConfig,
        conv_size: int,
        interleaved: bool = False,
        names: DeltaNetNames = QWEN_NAMES,
    ) -> None:
        super().__init__()
        self.config, self.interleaved = config, interleaved
        heads, keys = config.heads, config.key_heads * config.key_size
        values = heads * config.value_size
        channels = 2 * keys + values

        def qkv(parts: Sequence[str]) -> dict[str, int]:
            sizes = (keys, keys, values) if len(parts) > 1 else (channels,)
            return {f"{name}.{part}": size for part, size in zip(parts, sizes, strict=True)}

        gates = zip(names.gates, self._gate_rows(Shard.all(heads)), strict=True)
        outputs = qkv(names.qkv) | {f"{name}.{part}": len(rows) for part, rows in gates}
        if interleaved:
            outputs = {f"{name}.in_proj_qkvz": channels + values, f"{name}.in_proj_ba": 2 * heads}
        self.in_proj = Linear(config.width, outputs)
        self.conv = CausalConv(
            f"{name}.conv1d", channels, conv_size, bias=False, parts=qkv(names.conv)
        )
        self.rule = DeltaRule(config, f"{name}.dt_bias", f"{name}.A_log")
        self.norm = norm_scale(f"{name}.{names.norm}", config.value_size)
        self.out_proj = Linear(values, {f"{name}.{names.output}": config.width})
        self.sharded_sizes = {"DeltaNet heads": heads}
        self._keep(*config.shards(Group()))

    def shard(self, group: Group) -> None:
        heads, key_heads = self.config.shards(group)
        self.out_proj.make_row_parallel(heads * self.config.value_size, group)
        self._keep(heads, key_heads)

    @property
    def input_projection(self) -> Linear:
        return self.in_proj

    def before_projection(self, hidden: LayerInput, step: Step) -> Tensor:
        qkv, gate, beta, dt, _ = self.in_proj(hidden, step).split(self.projected_widths, dim=1)
        gate, dt = self._widen(gate, dt, step)
        norm = OutputNorm(gate, self.norm.data, self.config.eps, self.gate_activation)
        if not self.conv.bias and (fused := self._fused_kernel(step)):  # neither adds a bias
            window = step.arena.tiles[self.conv.window]
            layer = DeltaNetLayer(self.conv.taps.data, window, *self.rule.for_kernels(step), norm)
            if (y := fused(qkv, beta, dt, layer, step)) is not None:
                return y
        qk, value = self.conv(qkv, step).split(self.convolved_widths, dim=1)
        y, config = self.rule(qk, value, beta, dt, step).flatten(1), self.config
        return step.kernels.gated_rms_norm(
            y, gate, self.norm.data, config.heads, config.eps,
            norm_before_gate=True, activation=self.gate_activation,
        )  # fmt: skip

    def _fused_kernel(self, step: Step) -> Callable[..., Tensor | None] | None:
        if fuses_decode(step, self.conv, self.rule):
            return step.kernels.decode_delta_net_layer
        return step.kernels.scan_delta_net_layer if fuses_scan(step, self.conv, self.rule) else None

    def _gate_rows(self, heads: Shard) -> tuple[Shard, Shard, Shard]:
        """The projection's rows for these heads' output gate, beta and dt."""
        return heads * self.config.value_size, heads, heads

    def _widen(self, gate: Tensor, dt: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Finish the gates, if the projection gives only their low-rank halves."""
        return gate, dt

    def _keep(self, heads: Shard, key_heads: Shard) -> None:
        whole = self.config
        self.rule.keep(heads, key_heads)
        self.config = self.rule.config
        keys, values = key_heads * whole.key_size, heads * whole.value_size
        self.conv.keep(keys + keys + values)
        self.convolved_widths = (2 * len(keys), len(values))
        parts = (keys + keys + values, *self._gate_rows(heads))
        if self.interleaved:
            rows = _interleaved_shard(whole, heads, key_heads)
            self.in_proj.make_column_parallel(rows, partial(_separate, self.config))
        else:
            rows = reduce(add, parts)
            rows = replace(rows, padding=-len(rows) % _ROW_MULTIPLE)
            self.in_proj.make_column_parallel(rows)
        self.projected_widths = (*map(len, parts), rows.padding)
        self.norm.arrange = lambda scale: scale.repeat(len(heads))


class KimiDeltaAttention(GatedDeltaNet):
    """Kimi's layer (KDA), whose config has `decay_by_channel`.

    The decay and the output gate, which is a sigmoid, each pass through as few channels as a head.
    """

    gate_activation = "sigmoid"

    def __init__(self, name: str, config: DeltaNetConfig, conv_size: int) -> None:
        names = SEPARATE_NAMES._replace(gates=("g_a_proj", "b_proj", "f_a_proj"))
        super().__init__(name, config, conv_size, names=names)
        heads, keys, values = config.heads, config.key_size, config.value_size
        self.gate_proj = Linear(values, {f"{name}.g_b_proj": heads * values})
        self.dt_proj = Linear(keys, {f"{name}.f_b_proj": heads * keys})

    def shard(self, group: Group) -> None:
        heads, _ = self.config.shards(group)
        self.gate_proj.make_column_parallel(heads * self.config.value_size)
        self.dt_proj.make_column_parallel(heads * self.config.key_size)
        super().shard(group)

    def _gate_rows(self, heads: Shard) -> tuple[Shard, Shard, Shard]:
        return Shard.all(self.config.value_size), heads, Shard.all(self.config.key_size)

    def _widen(self, gate: Tensor, dt: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        gate, dt = self.gate_proj(gate, step), self.dt_proj(dt, step)
        return gate, dt.unflatten(1, (self.config.heads, -1))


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

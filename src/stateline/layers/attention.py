"""Self-attention: causal over the paged KV cache, and bidirectional inside an encoder."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from stateline.cache.specs import KVSpec, WindowSpec
from stateline.distributed import Group, Shard
from stateline.kernels import Context, Step
from stateline.kernels.arena import PagedKV
from stateline.kernels.interface.attention import HeadNorms, WindowedKV
from stateline.layers.block import ProjectedLayer, Shardable
from stateline.layers.linear import LayerInput, Linear
from stateline.layers.norm import norm_scale
from stateline.layers.rope import RopeAngles
from stateline.layers.weight import KVScales


@dataclass(frozen=True)
class AttentionConfig:
    """The sizes and options of an attention layer."""

    width: int  # the hidden size
    heads: int
    kv_heads: int
    head_size: int
    bias: bool = False
    scale: float | None = None  # of the scores; None is one over the root of the head size
    qk_norm_eps: float | None = None  # None: queries and keys are not normalised
    qk_norm_offset: float = 0.0
    gated: bool = False  # q_proj also gives each head a sigmoid gate for its output
    output_name: str = "o_proj"
    window: int | None = None  # a token sees only so many keys, its own included
    output_bias: bool | None = None  # None: as `bias`
    qk_norm_names: tuple[str, str] = ("q_norm", "k_norm")
    head_gate_name: str | None = None  # a projection that gives each head one sigmoid gate

    def shards(self, group: Group) -> tuple[Shard, Shard]:
        """A rank's channels of the queries, and of the keys or values that they read."""
        keys = Shard.serving(self.kv_heads, self.heads, group)
        return Shard.even(self.heads, group) * self.head_size, keys * self.head_size

    def on_rank(self, group: Group) -> "AttentionConfig":
        heads, kv_heads = (len(shard) // self.head_size for shard in self.shards(group))
        return replace(self, heads=heads, kv_heads=kv_heads)

    def gates_first(self, rows: Tensor) -> Tensor:
        """Move the gates' rows to the front. Checkpoints store each head's query, then its gate."""
        paired, kv = rows.tensor_split([2 * self.heads * self.head_size])
        query, gate = paired.unflatten(0, (self.heads, 2, -1)).unbind(1)
        return torch.cat((gate.flatten(0, 1), query.flatten(0, 1), kv))


class PagedAttention(nn.Module):
    """Causal grouped-query attention between its projections. Each instance has its own KV.

    Under `name`, a checkpoint may store scales for that KV. `rope` replaces the decoder's.
    """

    def __init__(
        self, config: AttentionConfig, name: str = "", rope: RopeAngles | None = None
    ) -> None:
        super().__init__()
        self.rope = rope
        self.scale = config.scale or config.head_size**-0.5
        self.kv_scales = KVScales(name)
        self.configure(config)

    def configure(self, config: AttentionConfig) -> None:
        self.config, sizes = config, (config.kv_heads, config.head_size)
        self.kv = WindowSpec(*sizes, config.window) if config.window else KVSpec(*sizes)
        self.memory = (self.kv,)

    def store(self, qkv: Tensor, step: Step, norms: HeadNorms | None) -> Tensor:
        """Write the keys and values into their pages, and return the queries."""
        if isinstance(self.kv, WindowSpec):
            assert step.window_slots
            return self._write(
                qkv, norms, step.arena.windows[self.kv], step, step.window_slots.kept
            )
        return self._write(qkv, norms, step.arena.kv[self.kv], step)

    def forward(self, qkv: Tensor, step: Step, norms: HeadNorms | None = None) -> Tensor:
        if isinstance(self.kv, WindowSpec):
            return self._attend_in_window(qkv, step, norms, self.kv).flatten(1)
        query, kv = self.store(qkv, step, norms), step.arena.kv[self.kv]
        return step.kernels.attention.causal(query, kv, self.scale, step).flatten(1)

    def _attend_in_window(
        self, qkv: Tensor, step: Step, norms: HeadNorms | None, spec: WindowSpec
    ) -> Tensor:
        assert step.window_slots
        kept, staged = step.arena.windows[spec], None
        if (slots := step.window_slots.staged) is None:
            query = self.store(qkv, step, norms)
        else:
            staged = kept.empty_like(len(qkv))
            query = self._write(qkv, norms, staged, step, slots)
        kv = WindowedKV(spec.window, kept, staged)
        return step.kernels.attention.windowed(query, kv, self.scale, step)

    def _write(
        self,
        qkv: Tensor,
        norms: HeadNorms | None,
        kv: PagedKV,
        step: Step,
        slots: Tensor | None = None,
    ) -> Tensor:
        qkv, fixed_scales = qkv.unflatten(1, (-1, self.config.head_size)), self.kv_scales.fixed
        angles = step.once(self.rope.of_step) if self.rope else step.rope_angles
        if slots is not None:
            step = replace(step, kv_slots=slots)
        return step.kernels.rope_and_store(qkv, norms, angles, kv, step, fixed_scales)


def drop_long_windows(model: nn.Module, max_length: int) -> None:
    """Remove the windows that no sequence can outgrow, since plain KV can share its pages."""
    for layer in model.modules():
        if isinstance(layer, PagedAttention) and (layer.config.window or 0) >= max_length:
            layer.configure(replace(layer.config, window=None))


class Attention(ProjectedLayer):
    """Self-attention with its projections. It uses its own `rope`, or the decoder's if any."""

    def __init__(self, name: str, config: AttentionConfig, rope: RopeAngles | None = None) -> None:
        super().__init__()
        self.config = config
        query_width, kv_width = config.heads * config.head_size, config.kv_heads * config.head_size
        self.gate_width = query_width * config.gated
        outputs = {
            f"{name}.q_proj": query_width + self.gate_width,
            f"{name}.k_proj": kv_width,
            f"{name}.v_proj": kv_width,
        }
        arrange = config.gates_first if config.gated else None
        self.qkv = Linear(config.width, outputs, config.bias, arrange)
        if config.qk_norm_eps:
            self.q_norm, self.k_norm = (
                norm_scale(f"{name}.{norm}", config.head_size, config.qk_norm_offset)
                for norm in config.qk_norm_names
            )
        gate = config.head_gate_name
        self.head_gate = Linear(config.width, {f"{name}.{gate}": config.heads}) if gate else None
        self.attend = PagedAttention(config, name, rope)
        bias = config.bias if config.output_bias is None else config.output_bias
        self.out = Linear(query_width, {f"{name}.{config.output_name}": config.width}, bias)
        self.sharded_sizes = {"attention heads": config.heads}

    def shard(self, group: Group) -> None:
        queries, keys = self.config.shards(group)
        if self.head_gate:
            self.head_gate.make_column_parallel(Shard.even(self.config.heads, group))
        self.config = config = self.config.on_rank(group)
        self.gate_width = len(queries) * config.gated
        arrange = config.gates_first if config.gated else None
        self.qkv.make_column_parallel(queries * (1 + config.gated) + keys + keys, arrange)
        self.attend.configure(self.attend.config.on_rank(group))
        self.out.make_row_parallel(queries, group)

    @property
    def output_projection(self) -> Linear:
        return self.out

    @property
    def input_projection(self) -> Linear | None:
        return None if self.head_gate else self.qkv

    def before_projection(self, x: LayerInput, step: Step) -> Tensor:
        qkv, norms = self.qkv(x, step), self._head_norms()
        if self.config.gated:
            gate, qkv = qkv.tensor_split([self.gate_width], dim=1)
        elif self.head_gate:
            gate = self.head_gate(x, step)
        else:
            return self.attend(qkv, step, norms)
        return step.kernels.activate(gate, "sigmoid", self.attend(qkv, step, norms))

    def store_kv(self, x: Tensor, step: Step) -> None:
        """Keep the keys and values of tokens whose outputs nobody needs."""
        self.attend.store(self.qkv(x, step)[:, self.gate_width :], step, self._head_norms())

    def store_kv_without_queries(self, x: Tensor, weight: Tensor, step: Step) -> None:
        """As `store_kv`, with only the last rows of `weight`, the projection's plain matrix."""
        rows = 2 * self.config.kv_heads * self.config.head_size
        self.attend.store(step.kernels.linear(x, weight[-rows:], None), step, self._head_norms())

    def _head_norms(self) -> HeadNorms | None:
        if not (eps := self.config.qk_norm_eps):
            return None
        return HeadNorms(self.q_norm.data, self.k_norm.data, eps, self.config.qk_norm_offset)


class BidirectionalAttention(Shardable):
    """An encoder's self-attention, which has no causal mask and no KV cache.

    Tokens from `real_count` on are padding: all see them, but they don't see one another.
    """

    def __init__(self, name: str, config: AttentionConfig) -> None:
        super().__init__()
        self.heads, self.head_size = config.heads, config.head_size
        width = config.heads * config.head_size
        outputs = {f"{name}.{part}_proj": width for part in "qkv"}
        self.qkv = Linear(config.width, outputs, config.bias)
        self.out = Linear(width, {f"{name}.{config.output_name}": config.width}, config.bias)
        self.sharded_sizes = {"attention heads in the encoder": config.heads}

    def shard(self, group: Group) -> None:
        channels = Shard.even(self.heads, group) * self.head_size
        self.qkv.make_column_parallel(channels.repeated(3))
        self.out.make_row_parallel(channels, group)

    def forward(self, x: Tensor, context: Context, real_count: int | None = None) -> Tensor:
        query, keys, values = self.qkv(x, context).unflatten(1, (3, -1, self.head_size)).unbind(1)
        attend, scale = context.kernels.attention.encoder, self.head_size**-0.5
        mixed = attend(query[:real_count], keys, values, scale)
        if real_count is not None:
            padding = attend(query[real_count:], keys[:real_count], values[:real_count], scale)
            mixed = torch.cat((mixed, padding))
        return self.out(mixed.flatten(1), context)

"""Zamba2's transformer block, which is stored once and used at several depths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stateline.distributed import Group, Shard
from stateline.kernels import Context, Step
from stateline.kernels.interface.basic import Activation, parts_of
from stateline.layers.attention import AttentionConfig, PagedAttention
from stateline.layers.block import Block, BlockOutput, Shardable
from stateline.layers.linear import Linear
from stateline.layers.norm import RMSNorm
from stateline.layers.weight import Weight, uniform


@dataclass(frozen=True)
class SharedBlockConfig:
    width: int  # the hidden size
    attention: AttentionConfig  # its input is twice as wide: the hidden state, then the embedding
    attention_adapters: bool
    mlp_width: int
    mlp_bias: bool
    activation: Activation
    rank: int  # of the adapters
    eps: float


class AdaptedLinear(nn.Module):
    """Projections that several uses share, each use with a low-rank adapter of its own.

    `adapters` names each projection's list of adapters, or is empty. Every adapter's first matrix
    is stacked below the shared weight, so a use takes only two GEMMs.
    """

    def __init__(
        self,
        width: int,
        outputs: Mapping[str, int],
        adapters: Sequence[str],
        uses: Sequence[int],
        rank: int,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.uses, self.adapter_count = uses, len(adapters)
        firsts = {f"{name}.{use}.0": rank for use in uses for name in adapters}
        self.widths = (sum(outputs.values()), sum(firsts.values()))
        self.linear = Linear(width, {**outputs, **firsts})
        if bias:
            biases = {f"{name}.bias": rows for name, rows in outputs.items()}
            self.linear.bias = Weight(biases, dummy=uniform(-0.1, 0.1), arrange=self._pad)
        seconds = {
            f"{name}.{use}.1.weight": rows
            for use in uses
            for name, rows in zip(adapters, outputs.values(), strict=False)
        }
        self.seconds = Weight(seconds, rank) if adapters else None

    def make_column_parallel(self, shard: Shard) -> None:
        """Compute only `shard` of the outputs. Every rank keeps the first matrices whole."""
        self.widths = (len(shard), self.widths[1])
        self.linear.weight.keep(shard + Shard.all(self.widths[1]))
        if self.linear.bias:
            self.linear.bias.keep(shard)
        if self.seconds:
            self.seconds.keep(shard.repeated(len(self.uses)))

    @property
    def lora_targets(self) -> list[Weight | None]:
        return [self.seconds]

    def forward(self, x: Tensor, use: int, context: Context) -> Tensor:
        if self.seconds is None:
            return self.linear(x, context)
        y, low_rank, seconds = self._factors(x, use, context)
        by_adapter = y.unflatten(1, (self.adapter_count, -1))
        if context.kernels.batch_invariant:
            by_adapter += context.kernels.linear_by_head(low_rank.transpose(0, 1), seconds)
        else:
            by_adapter.transpose(0, 1).baddbmm_(low_rank, seconds.mT)
        return y

    def gated(self, x: Tensor, use: int, activation: Activation, context: Context) -> Tensor:
        """activation(gate) * up, for one projection that holds both."""
        y, (low_rank,), (second,) = self._factors(x, use, context)
        return context.kernels.adapted_gate(y, low_rank, second, activation)

    def _factors(self, x: Tensor, use: int, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """The shared GEMM's output, and the two factors of what each adapter adds to it."""
        assert self.seconds
        y, low_rank = self.linear(x, context).split(self.widths, dim=1)
        own, by_use = self.uses.index(use), (len(self.uses), self.adapter_count, -1)
        low_rank = low_rank.unflatten(1, by_use)[:, own].transpose(0, 1)  # [adapter, token, rank]
        seconds = self.seconds.data.unflatten(0, by_use)[own]  # [adapter, output, rank]
        if lora := context.lora_for(self.seconds):  # a LoRA adapter, on top of the model's own
            for index, outputs in enumerate(y.chunk(self.adapter_count, dim=1)):
                weights = lora.weights.part(own * self.adapter_count + index)
                context.kernels.add_lora(outputs, low_rank[index], lora._replace(weights=weights))
        return y, low_rank, seconds

    def _pad(self, bias: Tensor) -> Tensor:
        return nn.functional.pad(bias, (0, self.widths[1]))  # adapters have no bias


class SharedBlock(Shardable):
    """Attention and then an MLP, with no residual stream. `uses` are its adapters' numbers."""

    def __init__(self, name: str, config: SharedBlockConfig, uses: Sequence[int]) -> None:
        super().__init__()
        self.name, self.config = name, config
        self.attention_name = f"{name}.self_attn"
        width, attention, rank = config.width, config.attention, config.rank
        heads = {"q": attention.heads, "k": attention.kv_heads, "v": attention.kv_heads}
        outputs = {f"{name}.self_attn.{p}_proj": heads[p] * attention.head_size for p in heads}
        adapters = [f"{name}.self_attn.linear_{p}_adapter_list" for p in heads]
        self.input_norm = RMSNorm(f"{name}.input_layernorm", attention.width, config.eps)
        self.qkv = AdaptedLinear(
            attention.width, outputs, adapters if config.attention_adapters else [], uses, rank
        )
        self.out = Linear(
            attention.heads * attention.head_size, {f"{name}.self_attn.o_proj": width}
        )

        gate_up, inner = f"{name}.feed_forward.gate_up_proj", config.mlp_width
        self.mlp_norm = RMSNorm(f"{name}.pre_ff_layernorm", width, config.eps)
        self.gate_up = AdaptedLinear(
            width, {gate_up: 2 * inner}, [f"{gate_up}_adapter_list"], uses, rank, config.mlp_bias
        )
        self.down = Linear(inner, {f"{name}.feed_forward.down_proj": width}, config.mlp_bias)
        self.sharded_sizes = {"attention heads": attention.heads, "MLP channels": inner}

    def shard(self, group: Group) -> None:
        queries, keys = self.config.attention.shards(group)
        self.qkv.make_column_parallel(queries + keys + keys)
        self.out.make_row_parallel(queries, group)
        channels = Shard.even(self.config.mlp_width, group)
        self.gate_up.make_column_parallel(channels + channels)
        self.down.make_row_parallel(channels, group)

    def forward(self, hidden: Tensor, use: int, attend: PagedAttention, step: Step) -> Tensor:
        assert step.embedded is not None
        x = self.input_norm(torch.cat((hidden, step.embedded), dim=1), None, step)
        context = step.for_use(use)
        x = self.out(attend(self.qkv(x, use, context), step), context)
        x = self.gate_up.gated(self.mlp_norm(x, None, step), use, self.config.activation, context)
        return self.down(x, context)


class HybridBlock(Block, Shardable):
    """A block whose norm also reads one use of a shared block. Each use has its own KV."""

    reads_embedded = True

    def __init__(
        self, name: str, shared: SharedBlock, use: int, norm: RMSNorm, layer: nn.Module
    ) -> None:
        super().__init__(norm, layer)
        self.shared = shared
        self.shared_name = f"{name}.shared_transformer"  # as transformers names this use of it
        self.use = use
        self.attend = PagedAttention(shared.config.attention, shared.attention_name)
        self.linear = Linear(shared.config.width, {f"{name}.linear": shared.config.width})
        self.sharded_sizes = shared.sharded_sizes

    def shard(self, group: Group) -> None:
        self.attend = PagedAttention(self.attend.config.on_rank(group), self.shared.attention_name)
        self.linear.split_alone(group)

    def layer_input(self, x: BlockOutput, residual: Tensor, step: Step) -> Tensor:
        """The shared block's output goes into the norm, but not into the residual."""
        for part in parts_of(x):
            residual += part
        mixed = self.linear(self.shared(residual, self.use, self.attend, step), step)
        return self.norm(mixed.add_(residual), None, step)

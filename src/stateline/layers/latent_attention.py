"""Multi-head latent attention (MLA; DeepSeek-V2, 2024), without RoPE, as Kimi-Linear has it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stateline.cache.specs import KVSpec
from stateline.distributed import Group, Shard
from stateline.kernels import Step
from stateline.kernels.lora_batch import LoRA
from stateline.layers.block import ProjectedLayer
from stateline.layers.linear import Linear
from stateline.layers.norm import RMSNorm
from stateline.layers.weight import Weight


@dataclass(frozen=True)
class LatentAttentionConfig:
    """A head's key is `key_size` channels made from the latents, and `shared_size` shared ones."""

    width: int  # the hidden size
    heads: int
    latent_size: int
    key_size: int
    shared_size: int
    value_size: int
    eps: float  # of the latents' norm


class LatentAttention(ProjectedLayer):
    """Caches only a token's latents and shared key, and never makes its keys and values.

    The matrix that would make them is absorbed: it goes into the queries, and onto the outputs.
    That reads it head by head, so it is never quantized. Every rank holds the whole cache.
    """

    def __init__(self, name: str, config: LatentAttentionConfig) -> None:
        super().__init__()
        self.config, heads, latents = config, config.heads, config.latent_size
        self.query_size = config.key_size + config.shared_size
        outputs = {
            f"{name}.q_proj": heads * self.query_size,
            f"{name}.kv_a_proj_with_mqa": latents + config.shared_size,
        }
        self.in_proj = Linear(config.width, outputs)
        self.norm = RMSNorm(f"{name}.kv_a_layernorm", latents, config.eps)
        rows = heads * (config.key_size + config.value_size)
        self.expansion = Weight({f"{name}.kv_b_proj.weight": rows}, latents)
        self.lora_targets = (self.expansion,)
        self.out_proj = Linear(heads * config.value_size, {f"{name}.o_proj": config.width})
        self.kv = KVSpec(1, latents, value_size=config.shared_size)
        self.memory = (self.kv,)
        self.sharded_sizes = {"attention heads": heads}

    def shard(self, group: Group) -> None:
        config, heads = self.config, Shard.even(self.config.heads, group)
        cached = Shard.all(config.latent_size + config.shared_size)
        self.in_proj.make_column_parallel(heads * self.query_size + cached)
        self.expansion.keep(heads * (config.key_size + config.value_size))
        self.out_proj.make_row_parallel(heads * config.value_size, group)
        self.config = replace(config, heads=len(heads))

    def before_projection(self, x: Tensor, step: Step) -> Tensor:
        config, kernels, kv = self.config, step.kernels, step.arena.kv[self.kv]
        widths = (config.heads * self.query_size, config.latent_size, config.shared_size)
        queries, latents, shared_keys = self.in_proj(x, step).split(widths, dim=1)
        kernels.store_latents(self.norm(latents, None, step), shared_keys, kv, step)

        by_head = queries.unflatten(1, (config.heads, -1))
        query, shared_query = by_head.tensor_split([config.key_size], dim=2)
        absorbed, scale = self._absorb_keys(query, step), self.query_size**-0.5
        mixed = kernels.attend_to_latents(absorbed, shared_query, kv, scale, step)
        return self._make_values(mixed, step).flatten(1)

    def _absorb_keys(self, query: Tensor, step: Step) -> Tensor:
        """Turn queries of the keys into queries of the latents."""
        y = step.kernels.linear_by_head(query, self._halves(self.expansion.data)[0].mT)
        if lora := step.lora_for(self.expansion):
            _add_lora(y, query, self._halves(lora.weights.b[:, 0])[0], lora.weights.a, lora, step)
        return y

    def _make_values(self, mixed: Tensor, step: Step) -> Tensor:
        """Turn means of the latents into means of the values."""
        y = step.kernels.linear_by_head(mixed, self._halves(self.expansion.data)[1])
        if lora := step.lora_for(self.expansion):
            second = self._halves(lora.weights.b[:, 0])[1].mT
            _add_lora(y, mixed, lora.weights.a.mT, second, lora, step)
        return y

    def _halves(self, matrix: Tensor) -> tuple[Tensor, ...]:
        """The rows for keys and for values, each as [..., head, row, column]."""
        by_head = matrix.unflatten(-2, (self.config.heads, -1))
        return by_head.tensor_split([self.config.key_size], dim=-2)


def _add_lora(y: Tensor, x: Tensor, first: Tensor, second: Tensor, lora: LoRA, step: Step) -> None:
    """Add x times two factors, each [slot, head or 1, input, output], from each token's slot.

    Every slot is multiplied, so that a graph can hold it. An unused one may hold any bits.
    """
    slots = torch.arange(1, len(first) + 1, device=x.device)
    chosen = (lora.batch.slots[:, None] == slots) & (lora.weights.ranks[1:] > 0)
    if step.kernels.batch_invariant:  # one sum over all slots would follow the adapter's slot
        for own, *factors in zip(chosen.T, first, second, strict=True):
            added = x
            for factor in factors:
                added = step.kernels.linear_by_head(added, factor.expand(y.shape[1], -1, -1).mT)
            y += added.where(own[:, None, None], 0)
        return
    low_rank = torch.einsum("thi,shir->thsr", x, first).where(chosen[:, None, :, None], 0)
    y += torch.einsum("thsr,shro->tho", low_rank, second.nan_to_num(0, 0, 0))

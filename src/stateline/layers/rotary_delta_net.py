"""MiniMind's form of Gated DeltaNet."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.distributed import Group
from stateline.kernels import Step
from stateline.layers.block import ProjectedLayer
from stateline.layers.delta_net import DeltaNetConfig, DeltaRule
from stateline.layers.linear import Linear
from stateline.layers.norm import RMSNorm
from stateline.layers.weight import Weight, uniform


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
        rotated = (halves * cos).add_(halves.flip(2) * sin).flatten(1).to(qk.dtype)
        y = self.rule(rotated, value, beta, dt, step)
        return self.norm(y.flatten(0, 1), None, step).view(len(y), -1)


def _for_queries_and_keys(config: DeltaNetConfig, scales: Tensor) -> Tensor:
    query, key = scales.chunk(2)
    return torch.stack([query] * config.heads + [key] * config.key_heads)


def _rotation_of_halves(step: Step) -> tuple[Tensor, Tensor]:
    """RoPE's factors for [token, head, half, channel]: a half's own, and its partner's."""
    assert step.rope_angles is not None
    cos, sin = step.rope_angles[:, None].split(1, dim=2)
    return cos, torch.cat((-sin, sin), dim=2)

"""A mixture of experts: a router sends each token through a few of many MLPs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stateline.distributed import Group, Shard
from stateline.kernels import Context
from stateline.kernels.interface.basic import Activation
from stateline.kernels.interface.experts import (
    AddAndNorm,
    ExpertWeights,
    PendingSharedExpert,
    Routing,
    SharedExpert,
    SharedMatrices,
)
from stateline.layers.block import Shardable
from stateline.layers.builtin import is_builtin
from stateline.layers.linear import Linear
from stateline.layers.matrix import ExpertMatrices
from stateline.layers.mlp import MLP, GatedMLP
from stateline.layers.weight import Weight, uniform


@dataclass(frozen=True)
class ExpertsConfig:
    width: int
    inner: int
    count: int
    routing: Routing
    activation: Activation = "silu"
    gated: bool = True


class ExpertNames(NamedTuple):
    """Stored tensors, under the layer's name. `{}` is an expert's number.

    A name without it holds every expert, as [expert, output, input]. If gated experts have one
    name in `up`, it stores the gate first.
    """

    router: str = "gate.weight"
    up: Sequence[str] = ("experts.{}.gate_proj.weight", "experts.{}.up_proj.weight")
    down: str = "experts.{}.down_proj.weight"
    choice_bias: str | None = None
    shared_gate: str | None = None


class Experts(Shardable):
    """A router and its experts. Every token also passes through `shared`, if there is one."""

    def __init__(
        self, name: str, config: ExpertsConfig, names: ExpertNames, shared: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.shared = shared
        count, width, inner = config.count, config.width, config.inner
        self.router = Weight({f"{name}.{names.router}": count}, width)
        self.up = _stack(name, names.up, count, inner * (1 + config.gated), width)
        self.down = _stack(name, [names.down], count, width, inner)
        bias = Weight(
            {f"{name}.{names.choice_bias}": count},
            dtype=torch.float32,
            dummy=uniform(-0.01, 0.01),
            is_buffer=True,
        )
        self.choice_bias = bias if names.choice_bias else None
        gate = Weight({f"{name}.{names.shared_gate}": 1}, width)
        self.shared_gate = gate if names.shared_gate else None
        self.group = Group()
        self.adds_shared = True
        self.is_expert_parallel = False
        self.sharded_sizes = {"channels in an expert": config.inner}

    def enable_expert_parallel(self) -> None:
        """Make `shard` give each rank whole experts."""
        self.is_expert_parallel = True
        self.sharded_sizes = {"experts": self.config.count}

    def shard(self, group: Group) -> None:
        """Every rank routes every token, and computes its part of their sums."""
        self.group = group
        if self.is_expert_parallel:
            for matrices in (self.up, self.down):
                matrices.keep_experts(Shard.even(self.config.count, group))
        else:
            self._shard_channels(group)
        shared = self.shared
        if isinstance(shared, MLP | GatedMLP) and is_builtin(*shared.modules()):
            shared.down.combine = None  # one all-reduce serves both
        else:
            self.adds_shared = group.is_first  # every rank gets its whole output

    @property
    def lora_targets(self) -> list[Weight | None]:
        return [self.router, self.up, self.down, self.shared_gate]

    def forward(self, x: Tensor, context: Context) -> Tensor:
        shared = self._shared_expert(x, context)
        logits = _logits(x, self.router, context)
        mixed = self._mix(x, logits, shared if self.adds_shared else None, context)
        return self.group.all_reduce(mixed)

    def add_and_norm(
        self,
        x: Tensor,
        then: AddAndNorm,
        matrices: SharedMatrices | None,
        overlaps: bool,
        context: Context,
    ) -> Tensor:
        """`forward` and the next norm at once, for a layer that isn't sharded.

        The routed experts' kernels may take the shared one too, if its `matrices` are given.
        Otherwise, if it `overlaps`, it runs beside them and the router.
        """
        kernels, routing, weights = context.kernels, self.config.routing, self.for_kernels(context)
        assert kernels.add_experts_and_norm
        shared: PendingSharedExpert | SharedMatrices = matrices
        if not (matrices and kernels.takes_shared_matrices(x, weights, matrices)):
            shared = (self._start_shared_expert if overlaps else self._shared_expert)(x, context)
        logits = _logits(x, self.router, context)
        return kernels.add_experts_and_norm(x, logits, routing, weights, shared, then)

    def for_kernels(self, context: Context) -> ExpertWeights:
        bias = self.choice_bias.data if self.choice_bias else None
        up, down = self.up.for_kernels(context), self.down.for_kernels(context)
        adapters = context.lora_for(self.up), context.lora_for(self.down)
        return ExpertWeights(up, down, self.config.activation, bias, self.up.held.start, *adapters)

    def _shard_channels(self, group: Group) -> None:
        """Give each rank some channels of every expert, so that any routing balances the work."""
        config = self.config
        channels = Shard.even(config.inner, group)
        rows = channels.repeated(1 + config.gated)
        if len(self.up.shape) == 3:
            self.up.keep(rows, dim=1)
        else:
            self.up.keep(rows.repeated(config.count))
        self.down.keep_columns(channels, group)

    def _shared_expert(self, x: Tensor, context: Context) -> SharedExpert | None:
        if not self.shared:
            return None
        output, gate = self.shared(x, context), self.shared_gate
        if gate and context.lora_for(gate):  # the kernel that sums the experts can't add that
            logit = _logits(x, gate, context).to(x.dtype)
            return SharedExpert(context.kernels.activate(logit, "sigmoid", output), None)
        return SharedExpert(output, gate.data if gate else None)

    def _start_shared_expert(self, x: Tensor, context: Context) -> PendingSharedExpert:
        """Memory is mostly idle while the tokens are routed, so the others are prefetched too."""

        def work() -> SharedExpert | None:
            context.kernels.prefetch_experts(len(x), self.config.routing, self.for_kernels(context))
            return self._shared_expert(x, context)

        return context.kernels.start_beside(work)

    def _mix(
        self, x: Tensor, logits: Tensor, shared: SharedExpert | None, context: Context
    ) -> Tensor:
        weights = self.for_kernels(context)
        return context.kernels.run_experts(x, logits, self.config.routing, weights, shared)


class LatentExperts(Experts):
    """Experts in a smaller, latent space. The router and the shared MLP keep the hidden size."""

    def __init__(
        self,
        name: str,
        config: ExpertsConfig,
        names: ExpertNames,
        shared: MLP,
        latent_width: int,
        bias: bool = False,
    ) -> None:
        super().__init__(name, replace(config, width=latent_width), names, shared)
        self.router = Weight(self.router.segments, config.width)
        self.to_latent = Linear(config.width, {f"{name}.fc1_latent_proj": latent_width}, bias)
        self.from_latent = Linear(latent_width, {f"{name}.fc2_latent_proj": config.width}, bias)

    def shard(self, group: Group) -> None:
        super().shard(group)
        self.from_latent.adds_bias = group.is_first  # it projects each rank's part of the sum

    def forward(self, x: Tensor, context: Context) -> Tensor:
        assert self.shared
        logits = _logits(x, self.router, context)
        latent = self._mix(self.to_latent(x, context), logits, None, context)
        mixed = self.from_latent(latent, context)
        shared = self.shared(x, context)
        return self.group.all_reduce(mixed.add_(shared) if self.adds_shared else mixed)


def _logits(x: Tensor, weight: Weight, context: Context) -> Tensor:
    logits = context.kernels.logits(x, weight.data)
    if lora := context.lora_for(weight):
        context.kernels.add_lora(logits, x, lora)
    return logits


def _stack(name: str, parts: Sequence[str], count: int, rows: int, width: int) -> ExpertMatrices:
    """Declare the experts' matrices, stored as one tensor or one by one."""
    if "{}" not in parts[0]:
        (whole,), bound = parts, (3 / width) ** 0.5
        segments = {f"{name}.{whole}": count}
        return ExpertMatrices(count, segments, rows, width, dummy=uniform(-bound, bound))
    stored = (f"{name}.{part.format(expert)}" for expert in range(count) for part in parts)
    return ExpertMatrices(count, dict.fromkeys(stored, rows // len(parts)), width)

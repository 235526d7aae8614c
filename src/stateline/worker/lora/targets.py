"""Finds the matrices that adapters may add to, from the weights that a model declares."""

import fnmatch
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import torch
from torch import nn

from stateline.config.engine import LoRAConfig
from stateline.errors import InvalidArgumentError
from stateline.kernels.lora_batch import RANK_MULTIPLE
from stateline.layers.draft_head import DraftHead
from stateline.layers.experts import Experts
from stateline.layers.linear import Linear
from stateline.layers.matrix import ExpertMatrices
from stateline.layers.shared_block import HybridBlock
from stateline.layers.weight import Weight
from stateline.models import Model
from stateline.protocol.adapters import LoRATargets, Projection

# vLLM's names for the projections that it fuses, which `lora_target_modules` may use.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}


class Target(NamedTuple):
    """One use of a matrix. Each projection that it fuses is a part, with factors of its own."""

    weight: Weight
    use: int
    names: list[str]  # of its segments, as adapters have them
    is_sparse: bool  # a stack of experts, or what routes to them

    @property
    def is_stack(self) -> bool:
        return isinstance(self.weight, ExpertMatrices)

    @property
    def parts(self) -> int:
        if not isinstance(stack := self.weight, ExpertMatrices):
            return len(self.names)
        return max(len(self.names) // stack.count, 1)

    def suffix(self, name: str) -> str:
        """Return what `lora_target_modules` calls one of its segments."""
        return "experts" if self.is_stack else name.removesuffix(".weight").rpartition(".")[2]

    def max_rank(self, name: str, config: LoRAConfig) -> int:
        if config.target_modules and self.suffix(name) not in _unfused(config.target_modules):
            return 0
        return config.max_expert_rank if self.is_stack else config.max_rank

    def slot_shapes(self, config: LoRAConfig) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of one slot's `a` and `b` on this rank. They are empty if it is left out."""
        names = self.names[: self.parts]
        rank = padded_rank(max(self.max_rank(name, config) for name in names))
        experts, outputs, inputs = (1, *self.weight.data_shape)[-3:]
        return (experts, self.parts * rank, inputs), (experts, outputs, rank)


def padded_rank(rank: int) -> int:
    return rank + -rank % RANK_MULTIPLE


def find_targets(
    layer: nn.Module, use: int = 0, renamed: tuple[str, str] = ("", "")
) -> Iterator[Target]:
    """Yield the matrix of every `Linear`, and those that other layers list as `lora_targets`.

    A draft head is left out, since it only drafts. Within a shared block, `renamed` has the prefix
    of its declared names, and the one that this `use` has.
    """
    own = [layer.weight] if isinstance(layer, Linear) else getattr(layer, "lora_targets", ())
    for weight in filter(None, own):
        names = [name.replace(*renamed, 1) for name in weight.segments]
        yield Target(weight, use, names, isinstance(layer, Experts))
    for child in layer.children():
        if isinstance(layer, HybridBlock) and child is layer.shared:
            yield from find_targets(child, layer.use, (layer.shared.name, layer.shared_name))
        elif not isinstance(child, DraftHead):
            yield from find_targets(child, use, renamed)


def slot_bytes(model: Model, config: LoRAConfig | None, dtype: torch.dtype) -> int:
    """Count the bytes of all slots, for a rank's part of the model."""
    if config is None:
        return 0
    shapes = (shape for it in find_targets(model.decoder) for shape in it.slot_shapes(config))
    return config.slots * sum(map(prod, shapes)) * dtype.itemsize


def describe_targets(model: Model, config: LoRAConfig) -> LoRATargets:
    """List what the frontend checks adapters against. The model must not be sharded yet."""
    targets = list(find_targets(model.decoder))
    _check_target_modules(targets, config)
    projections = {
        name: Projection(
            (rows, *target.weight.whole_shape[1:]), target.max_rank(name, config), target.is_stack
        )
        for target in targets
        for name, rows in zip(target.names, target.weight.segments.values(), strict=True)
    }
    stacks: dict[str, list[list[str]]] = {}
    for target in (it for it in targets if it.is_stack and len(it.weight.whole_shape) == 2):
        names, parts = target.names, target.parts
        experts = [names[first : first + parts] for first in range(0, len(names), parts)]
        stacks |= dict.fromkeys(_names_of_stack(model, target), experts)
    unloaded = [pattern for pattern in model.ignored if not fnmatch.filter(projections, pattern)]
    return LoRATargets(projections, stacks, dict(model.renamed), unloaded)


def _names_of_stack(model: Model, target: Target) -> Iterator[str]:
    """Yield what checkpoints and transformers call the experts that are declared one by one."""
    first = target.names[0]
    for suffix, parts in model.stacked.items():
        if first.endswith(own := parts[0].format(0)):
            yield first.removesuffix(own) + suffix
    module, _, projection = first.removesuffix(".weight").rpartition(".0.")
    yield f"{module}.{'gate_up_proj' if target.parts == 2 else projection}"


def _check_target_modules(targets: list[Target], config: LoRAConfig) -> None:
    suffixes = {target.suffix(name) for target in targets for name in target.names}
    for listed in config.target_modules:
        if suffixes.isdisjoint(_unfused((listed,))):
            raise InvalidArgumentError(
                f"lora_target_modules lists {listed!r}, but this model's projections are "
                f"{', '.join(sorted(suffixes))}."
            )


def _unfused(listed: tuple[str, ...]) -> set[str]:
    return {*listed, *(part for name in listed for part in _FUSED.get(name, ()))}

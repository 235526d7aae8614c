"""Shards a model for tensor and pipeline parallelism. See docs/parallelism.md."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import gcd

import torch
from torch import nn

from stateline.distributed import Group, Ranks
from stateline.errors import InvalidArgumentError
from stateline.layers.block import Shardable
from stateline.layers.builtin import is_out_of_tree
from stateline.layers.decoder import Decoder, memory_of
from stateline.layers.experts import Experts
from stateline.layers.linear import Linear
from stateline.layers.vocab_parallel import VocabParallelEmbedding
from stateline.layers.weight import Weight, weights_of
from stateline.models.base.model import Model


def shard_model(model: Model, ranks: Ranks) -> Model:
    """Cut `model` down to one rank's part, in place. This needs no running process group."""
    if ranks.tensor.size > 1:
        _shard_layers(model, ranks.tensor)
    if ranks.pipeline.size > 1:
        model = _keep_stage(model, ranks.pipeline)
    return model


def enable_expert_parallel(model: Model) -> None:
    """Make `shard_model` give each tensor-parallel rank whole experts, a draft head's too."""
    for layer in _shardable_layers(model.decoder):
        if isinstance(layer, Experts):
            layer.enable_expert_parallel()


def tensor_sizes(model: Model, most: int = 64) -> list[int]:
    """The values of tensor_parallel_size that a whole model can take."""
    common = gcd(*(count for _, count in _sharded_sizes(model)))
    return [size for size in range(1, most + 1) if common % size == 0]


def most_stages(model: Model) -> int:
    """The largest pipeline_parallel_size that a whole model can take."""
    return 1 if is_out_of_tree(model.decoder) else len(model.decoder.blocks)


def _shard_layers(model: Model, group: Group) -> None:
    if uneven := [f"{count} {what}" for what, count in _sharded_sizes(model) if count % group.size]:
        raise InvalidArgumentError(
            f"tensor_parallel_size={group.size} can't divide the {' or the '.join(uneven)} of "
            f"this {model.architecture}. The sizes that can are "
            f"{', '.join(map(str, tensor_sizes(model)))}; pipeline_parallel_size has no such limit."
        )
    for layer in _shardable_layers(model.decoder):
        layer.shard(group)
    for linear in set(_standalone_linears(model.decoder)):
        linear.split_alone(group)


def _sharded_sizes(model: Model) -> list[tuple[str, int]]:
    return sorted(
        {item for layer in _shardable_layers(model.decoder) for item in layer.sharded_sizes.items()}
    )


def _shardable_layers(decoder: Decoder) -> list[Shardable]:
    """The layers to shard, inner ones first.

    An out-of-tree layer stays whole, and so does an embedding whose table it holds, since its code
    may read the weights directly.
    """
    layers = list(decoder.modules())
    exposed = {weight for layer in filter(is_out_of_tree, layers) for weight in weights_of(layer)}
    return [
        layer
        for layer in reversed(layers)
        if isinstance(layer, Shardable)
        and not is_out_of_tree(layer)
        and not (isinstance(layer, VocabParallelEmbedding) and layer.table in exposed)
    ]


def _standalone_linears(layer: nn.Module, owned: bool = False) -> Iterator[Linear]:
    """The `Linear`s that no built-in layer shards, such as those in a plug-in's layer."""
    if type(layer) is Linear and not owned:
        yield layer
    owned = (owned or isinstance(layer, Shardable)) and not is_out_of_tree(layer)
    for child in layer.children():
        yield from _standalone_linears(child, owned)


def _keep_stage(model: Model, stage: Group) -> Model:
    """Keep the blocks and weights of this pipeline stage."""
    if is_out_of_tree(model.decoder):
        raise InvalidArgumentError(
            f"{model.architecture} has a Decoder of its own, {type(model.decoder).__name__}, which "
            "can't be cut into stages. Leave pipeline_parallel_size at 1."
        )
    if stage.size > (most := most_stages(model)):
        raise InvalidArgumentError(
            f"pipeline_parallel_size={stage.size} is more than the {most} blocks of this "
            f"{model.architecture}, and each stage needs one. The sizes from 1 to {most} work."
        )
    decoder, blocks = model.decoder, list(model.decoder.blocks)
    # A weight that several blocks use, such as a tied head, is held by each stage that needs it.
    needs = [set(weights_of(block)) for block in blocks]
    needs[0] |= {decoder.embedding, *(weights_of(decoder.encoder) if decoder.encoder else ())}
    needs[-1] |= {decoder.head, *weights_of(decoder.final_norm)}
    if decoder.logit_bias:
        needs[-1].add(decoder.logit_bias)
    if draft_head := decoder.draft_head:
        needs[-1] |= {decoder.embedding, *weights_of(draft_head)}
    stages = [slice(*ends) for ends in pairwise(_balanced_cuts(needs, stage.size))]
    own = stages[stage.rank]

    held = set().union(*needs[own])
    elsewhere = [weight for weight in weights_of(decoder) if weight not in held]
    for weight in elsewhere:
        weight.drop()
    features = memory_of(decoder.image_features) if decoder.image_features else []
    decoder.keep_stage(stage, own, passes_embedded=any(map(_reads_embedded, decoder.modules())))
    stage_memory = [memory_of(nn.ModuleList(blocks[part])) for part in stages]
    stage_memory[0] += features
    if draft_head:  # which embeds tokens too
        stage_memory[-1] += memory_of(draft_head) + features
    return replace(model, elsewhere=elsewhere, stage_memory=stage_memory)


def _reads_embedded(layer: nn.Module) -> bool:
    return getattr(layer, "reads_embedded", False) or is_out_of_tree(layer)


def _balanced_cuts(needs: Sequence[set[Weight]], stages: int) -> list[int]:
    """Choose the stages' bounds, for the fewest bytes on the fullest stage, then on the next."""
    sizes = {weight: weight.nbytes(torch.bfloat16) for weight in set().union(*needs)}
    # For each number of blocks so far: its stages' bytes, largest first, and their bounds.
    best: dict[int, tuple[list[int], list[int]]] = {0: ([], [0])}
    for _ in range(stages):
        earlier, best = best, {}
        for start, (loads, cuts) in earlier.items():
            held: set[Weight] = set()
            load = 0
            for end, needed in enumerate(needs[start:], start + 1):
                load += sum(sizes[weight] for weight in needed - held)
                held |= needed
                option = sorted([*loads, load], reverse=True), [*cuts, end]
                best[end] = min(best.get(end, option), option)
    return best[len(needs)][1]

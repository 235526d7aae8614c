"""Reads a tensor that stacks a layer's experts as one tensor for each of them.

Qwen publishes Qwen3.5's experts stacked, and transformers saves them apart.
"""

from collections.abc import Iterable, Iterator
from functools import partial

from torch import Tensor

from stateline.loading.formats import StoredTensor

# The projections in each kind of stack, in the order of an expert's rows.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def unstack_experts(stored: Iterable[StoredTensor]) -> Iterator[StoredTensor]:
    for tensor in stored:
        owner, _, kind = tensor.name.rpartition(".")
        if owner.endswith(".experts") and kind in STACKS and len(tensor.shape) == 3:
            yield from _pieces(tensor, owner, STACKS[kind])
        else:
            yield tensor


def _pieces(stack: StoredTensor, owner: str, parts: tuple[str, ...]) -> Iterator[StoredTensor]:
    def read(expert: int, index: int) -> Tensor:
        return stack.read()[expert].chunk(len(parts))[index]

    count, rows, width = stack.shape
    shape = (rows // len(parts), width)
    for expert in range(count):
        for index, part in enumerate(parts):
            name = f"{owner}.{expert}.{part}.weight"
            yield StoredTensor(name, shape, stack.dtype, partial(read, expert, index))

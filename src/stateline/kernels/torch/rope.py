"""Normalises and rotates queries and keys, and writes the KV to its pages."""

from torch import Tensor

from stateline.kernels.arena import PagedKV
from stateline.kernels.interface.attention import HeadNorms
from stateline.kernels.interface.basic import NormWeights
from stateline.kernels.step import Step
from stateline.kernels.torch.dense import add_norm


def rope_and_store(
    qkv: Tensor, norms: HeadNorms | None, angles: Tensor | None, kv: PagedKV, step: Step
) -> Tensor:
    kv_heads = kv.keys.shape[2]
    query, keys, values = qkv.tensor_split((-2 * kv_heads, -kv_heads), dim=1)
    if norms:
        for heads, weight in ((query, norms.query), (keys, norms.key)):
            weights = NormWeights(weight, None, norms.eps, norms.offset, centred=False)
            heads[:] = add_norm(heads, 1, None, weights)
    if angles is not None:
        half, (cos, sin) = angles.shape[2], angles.split(1, dim=1)
        first, second = qkv[:, :-kv_heads, :half], qkv[:, :-kv_heads, half : 2 * half]
        first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    real, slots = step.once(_kv_slots)
    kv.keys[slots], kv.values[slots] = keys[real], values[real]
    return query


def _kv_slots(step: Step) -> tuple[Tensor | slice, tuple[Tensor, Tensor]]:
    """The tokens that are no padding, and each one's page and place."""
    real = step.kv_slots >= 0 if step.query_len > 1 else slice(None)
    slots, page_tokens = step.kv_slots[real].long(), step.arena.layout.page_tokens
    return real, (slots // page_tokens, slots % page_tokens)

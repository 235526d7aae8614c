"""Turns tensors into the fields of the structs in common.h."""

from torch import Tensor

from stateline.kernels.arena import PagedKV, Tiles
from stateline.kernels.step import Step

Fields = tuple[int, ...]


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def rows(tensor: Tensor | None) -> Fields:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride(0))


def has_rows(tensor: Tensor, like: Tensor) -> bool:
    """Whether it is a matrix with contiguous rows, which has the dtype and width of `like`.

    A plug-in's layer may pass any tensor, and C++ checks nothing.
    """
    return tensor.stride()[1:] == (1,) and (
        tensor is like or (tensor.dtype is like.dtype and tensor.shape[1] == like.shape[-1])
    )


def tiles(view: Tiles | None) -> Fields:
    if view is None:
        return 0, 0, 0, 0, 0
    slots = view.slots
    return slots.data_ptr(), *slots.stride()[:2], slots.shape[1], view.first_slot


def paged_kv(kv: PagedKV) -> Fields:
    return *rows(kv.keys), *rows(kv.values), *kv.keys.shape[1:]


def kv_batch(step: Step) -> Fields:
    return step.spans.data_ptr(), len(step.spans), *rows(step.arena.kv_table)


def state_batch(step: Step) -> Fields:
    return step.spans.data_ptr(), len(step.spans), *rows(step.arena.state_table)


def only_decodes(step: Step) -> bool:
    """Whether every span has one token at most."""
    return step.query_len == 1 and not step.multi_token_spans

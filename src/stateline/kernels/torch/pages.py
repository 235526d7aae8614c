"""Copies pages of the arena, to save or restore a snapshot."""

from torch import Tensor


def copy_pages(pages: Tensor, moves: Tensor) -> None:
    for source, target in moves.tolist():
        pages[target] = pages[source]

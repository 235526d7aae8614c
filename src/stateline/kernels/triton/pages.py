"""Copies pages of the arena in one launch, to save or restore snapshots."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import ceil_div

_WORDS_TO_A_PROGRAM = 4096


def copy_pages(pages: Tensor, moves: Tensor) -> None:
    words = pages.view(torch.int32)
    grid = len(moves), ceil_div(words.shape[1], _WORDS_TO_A_PROGRAM)
    _copy_pages[grid](words, moves, words.shape[1], _WORDS_TO_A_PROGRAM, num_warps=8)


@triton.jit
def _copy_pages(pages: tensor, moves: tensor, WORDS: constexpr, BLOCK: constexpr) -> None:
    move = moves + 2 * tl.program_id(0)
    source, target = tl.load(move), tl.load(move + 1)
    word = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(pages + source * WORDS + word, word < WORDS)
    tl.store(pages + target * WORDS + word, words, word < WORDS)

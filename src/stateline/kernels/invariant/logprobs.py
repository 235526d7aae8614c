"""The GPU's log-softmax. The order of PyTorch's sum follows the alignment of each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import power_of_two

_MOST_LANES = 8192
_LOWEST = constexpr(-3e38)  # finite, so that a lane of banned tokens gives no NaN


def log_softmax(logits: Tensor) -> Tensor:
    logits = logits.contiguous()
    out, (rows, vocab_size) = torch.empty_like(logits), logits.shape
    lanes = min(power_of_two(vocab_size), _MOST_LANES)
    _log_softmax[(rows,)](logits, out, vocab_size, lanes, num_warps=max(lanes // 512, 1))
    return out


@triton.jit
def _log_softmax(logits: tensor, out: tensor, V: constexpr, LANES: constexpr) -> None:
    row, lane = tl.program_id(0).to(tl.int64) * V, tl.arange(0, LANES)
    largest, mass = tl.full((LANES,), _LOWEST, tl.float32), tl.zeros((LANES,), tl.float32)
    for first in range(0, V, LANES):
        x = tl.load(logits + row + first + lane, first + lane < V, -float("inf"))
        new_largest = tl.maximum(largest, x)
        largest, mass = new_largest, mass * tl.exp(largest - new_largest) + tl.exp(x - new_largest)
    top = tl.max(largest)
    log_mass = tl.log(tl.sum(mass * tl.exp(largest - top)))
    for first in range(0, V, LANES):
        at, real = row + first + lane, first + lane < V
        tl.store(out + at, tl.load(logits + at, real) - top - log_mass, real)

"""The adapters of a forward pass, and their factors, as kernels take them.

An adapter that is in use has a slot on the device. Slots count from 1, and 0 is for no adapter.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

RANK_MULTIPLE = 8  # ranks are padded with zeros to this, which keeps rows aligned to 16 bytes


class OutputRun(NamedTuple):
    """Neighbouring outputs of a fused matrix that belong to one of its parts."""

    part: int
    first: int
    end: int


class LoRAWeights(NamedTuple):
    """Every slot's factors for one matrix. A matrix that isn't a stack has one expert.

    A fused matrix has a part for each projection, with an `a` of its own. `b` includes the scale.
    """

    a: Tensor  # [slot - 1, expert, part * rank, input]
    b: Tensor  # [slot - 1, expert, output, rank]
    ranks: Tensor  # [slot]: how much of the rank it uses. 0 if it leaves this matrix alone
    runs: Tensor  # [run, field of OutputRun]; they cover every output
    runs_cpu: tuple[OutputRun, ...]

    def part(self, index: int) -> "LoRAWeights":
        """One of several parts of equal size, as a matrix of its own."""
        rank, (_, first, end) = self.b.shape[3], self.runs_cpu[index]
        a, b = self.a[:, :, index * rank : (index + 1) * rank], self.b[:, :, first:end]
        return LoRAWeights(a, b, self.ranks, self.runs[:1], self.runs_cpu[:1])


# A matrix, and which of its uses: a block that is shared has adapters for each.
LoRAKey = tuple[object, int]


@dataclass(frozen=True)
class LoRABatch:
    """The adapters of a forward pass."""

    slots: Tensor  # [token], or one that all tokens share
    weights: Mapping[LoRAKey, LoRAWeights]  # of the matrices that those slots may change
    use: int = 0
    # The tokens as the backend has sorted them by slot, for each number of them.
    sorted_tokens: dict[int, Any] = field(default_factory=dict)


class LoRA(NamedTuple):
    """What a forward pass's adapters add to one matrix."""

    weights: LoRAWeights
    batch: LoRABatch

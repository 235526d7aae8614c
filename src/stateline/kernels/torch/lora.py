"""LoRA, one adapter at a time."""

from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.interface.basic import Gemm
from stateline.kernels.lora_batch import LoRA, LoRAWeights


def add_lora(y: Tensor, x: Tensor, lora: LoRA, linear: Gemm = F.linear) -> None:
    slots, known = lora.batch.slots, lora.batch.sorted_tokens
    if len(x) not in known:
        known[len(x)] = _rows_by_slot(slots.expand(len(x)))
    _add(y, x, lora.weights, known[len(x)], 0, linear)


def add_expert_lora(
    y: Tensor, x: Tensor, lora: LoRA, expert: int, tokens: Tensor, linear: Gemm
) -> None:
    """As `add_lora`, for the rows of those `tokens` that chose one expert."""
    _add(y, x, lora.weights, _rows_by_slot(lora.batch.slots[tokens]), expert, linear)


def _rows_by_slot(slots: Tensor) -> dict[int, Tensor]:
    return {slot: (slots == slot).nonzero()[:, 0] for slot in slots.unique().tolist() if slot}


def _add(
    y: Tensor,
    x: Tensor,
    weights: LoRAWeights,
    rows_by_slot: dict[int, Tensor],
    expert: int,
    linear: Gemm,
) -> None:
    ranks = weights.ranks.tolist()
    for slot, rows in rows_by_slot.items():
        if ranks[slot]:
            a, b = weights.a[slot - 1, expert], weights.b[slot - 1, expert]
            low_rank = linear(x[rows], a, None).split(b.shape[1], dim=1)
            for part, first, end in weights.runs_cpu:
                y[rows, first:end] += linear(low_rank[part], b[first:end], None)

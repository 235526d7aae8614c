"""LoRA, one adapter at a time."""

from torch import Tensor

from stateline.kernels.lora_batch import LoRA, LoRAWeights


def add_lora(y: Tensor, x: Tensor, lora: LoRA) -> None:
    slots, known = lora.batch.slots, lora.batch.sorted_tokens
    if len(x) not in known:
        known[len(x)] = _rows_by_slot(slots.expand(len(x)))
    _add(y, x, lora.weights, known[len(x)], expert=0)


def add_expert_lora(y: Tensor, x: Tensor, lora: LoRA, expert: int, tokens: Tensor) -> None:
    """As `add_lora`, for the rows of those `tokens` that chose one expert."""
    _add(y, x, lora.weights, _rows_by_slot(lora.batch.slots[tokens]), expert)


def _rows_by_slot(slots: Tensor) -> dict[int, Tensor]:
    return {slot: (slots == slot).nonzero()[:, 0] for slot in slots.unique().tolist() if slot}


def _add(
    y: Tensor, x: Tensor, weights: LoRAWeights, rows_by_slot: dict[int, Tensor], expert: int
) -> None:
    ranks = weights.ranks.tolist()
    for slot, rows in rows_by_slot.items():
        if ranks[slot]:
            a, b = weights.a[slot - 1, expert], weights.b[slot - 1, expert]
            low_rank = (x[rows] @ a.T).split(b.shape[1], dim=1)
            for part, first, end in weights.runs_cpu:
                y[rows, first:end] += low_rank[part] @ b[first:end].T

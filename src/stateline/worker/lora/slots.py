"""Holds adapters on the device, each in a slot, laid out as the matrices that they add to."""

from collections.abc import Iterable
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from stateline.config.engine import LoRAConfig
from stateline.kernels.lora_batch import LoRAKey, LoRAWeights, OutputRun
from stateline.kernels.transfer import upload
from stateline.layers.decoder import Decoder
from stateline.layers.weight import Index
from stateline.protocol.adapters import Adapter, Factors
from stateline.worker.lora.targets import Target, find_targets, padded_rank

SlotWeights = dict[LoRAKey, LoRAWeights]


class AdapterSlots:
    """This rank's shard of every slot. The scheduler decides what each holds.

    A projection's `b` is cut and reordered as its matrix's rows are, and its `a` as the columns.
    So each rank adds its own part of the result, and no collective is added.
    """

    def __init__(
        self, decoder: Decoder, config: LoRAConfig, dtype: torch.dtype, device: torch.device
    ) -> None:
        targets = [it for it in find_targets(decoder) if it.slot_shapes(config)[1][-1]]
        self.targets: dict[LoRAKey, Target] = {(it.weight, it.use): it for it in targets}
        self.weights: SlotWeights = {
            key: _allocate(target, config, dtype, device) for key, target in self.targets.items()
        }
        # What each slot adapts. One that has never been loaded adds nothing, but runs every
        # kernel, as the warm-up needs.
        self._adapted: list[SlotWeights] = [{}, *[self.weights] * config.slots]

    def for_graphs(self) -> list[SlotWeights]:
        """The sets of matrices to capture graphs with: none, all but the experts', and all.

        Even an idle launch takes time, and many steps have no adapter, or none for the experts.
        """
        dense = {key: self.weights[key] for key, it in self.targets.items() if not it.is_sparse}
        return [{}, dense, self.weights] if len(dense) < len(self.weights) else [{}, dense]

    def adapted_by(self, slots: Iterable[int]) -> SlotWeights:
        return {key: it for slot in slots for key, it in self._adapted[slot].items()}

    def load(self, slot: int, adapter: Adapter) -> None:
        """Fill a slot, in order with the steps. The host doesn't wait for the copies."""
        self._adapted[slot] = {}
        for key, target in self.targets.items():
            weights, factors = self.weights[key], list(map(adapter.factors.get, target.names))
            rank = max((own.b.shape[-1] for own in factors if own), default=0)
            weights.ranks[slot].fill_(padded_rank(rank))
            if rank:
                self._adapted[slot][key] = weights
                a, b = _lay_out(target, factors, weights)
                weights.a[slot - 1].copy_(a, non_blocking=True)
                weights.b[slot - 1].copy_(b, non_blocking=True)


def _allocate(
    target: Target, config: LoRAConfig, dtype: torch.dtype, device: torch.device
) -> LoRAWeights:
    a, b = (
        torch.empty(config.slots, *shape, dtype=dtype, device=device)
        for shape in target.slot_shapes(config)
    )
    ranks, runs = a.new_zeros(config.slots + 1, dtype=torch.int32), _runs_of_parts(target)
    return LoRAWeights(a, b, ranks, upload(runs, device, np.int32), runs)


def _runs_of_parts(target: Target) -> tuple[OutputRun, ...]:
    """Find where sharding and `arrange` have put each part's rows."""
    weight = target.weight
    parts = torch.zeros(weight.data_shape[:-1], dtype=torch.int64)
    for index, (_, first_row, rows) in enumerate(weight.stored_rows()):
        for _, place in weight.pieces(first_row, rows):
            parts[place[: parts.dim()]] = index % target.parts
    parts = weight.arrange(parts) if weight.arrange else parts.view(-1, parts.shape[-1])[0]
    runs, first = [], 0
    for part, same in groupby(parts.tolist()):
        runs.append(OutputRun(part, first, first := first + len(list(same))))
    return tuple(runs)


def _lay_out(
    target: Target, factors: list[Factors | None], like: LoRAWeights
) -> tuple[Tensor, Tensor]:
    """Return one slot's `a` and `b` on the host, from the factors of the matrix's segments."""
    weight, stack, room = target.weight, target.weight.data_shape[:-2], like.b.shape[-1]
    zeros = partial(torch.zeros, dtype=like.a.dtype, pin_memory=like.a.is_cuda)
    a = zeros((*stack, target.parts, room, like.a.shape[-1]))
    b = zeros((*weight.data_shape[:-1], room))
    for index, (_, first_row, rows) in enumerate(weight.stored_rows()):
        if (own := factors[index]) is None:
            continue
        whole_a, whole_b = _tensor(own.a), _tensor(own.b).float() * own.scale
        if (multipliers := weight.multipliers(first_row, rows)) is not None:
            whole_b *= multipliers[:, None]
        rank, part = slice(whole_b.shape[-1]), index % target.parts
        for source, place in weight.pieces(first_row, rows):
            *in_stack, outputs, inputs = _every_dimension(source, weight.shape)
            *experts, own_outputs, own_inputs = _every_dimension(place, weight.data_shape)
            a[*experts, part, rank, own_inputs] = whole_a[*in_stack, :, inputs]
            b[*experts, own_outputs, rank] = whole_b[*in_stack, outputs]
    if weight.arrange:
        b.copy_(weight.arrange(b).clone())
    return a.view(like.a.shape[1:]), b.view(like.b.shape[1:])


def _every_dimension(index: Index, shape: tuple[int, ...]) -> Index:
    return *index, *[slice(None)] * (len(shape) - len(index))


def _tensor(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor

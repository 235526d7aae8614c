"""Faults that engines have had, planted in a tiny Bamba: Mamba-2, then attention, then Mamba-2.

Each changes a decoder whose weights have just been loaded.
"""

from copy import copy

import torch

from stateline.cache.manager import CacheManager
from stateline.config.arguments import check_arguments
from stateline.kernels.step import SPAN_OFFSET
from stateline.kernels.torch import mamba2
from stateline.kernels.triton import TritonKernels
from stateline.tools.verify.verification import verify
from stateline.worker.startup import placement


def run_verify(folder, dtype, *, max_tokens=8, against=None, **arguments):
    arguments = {"dtype": dtype, "device": "cpu", "skip_tokenizer_init": True, **arguments}
    others = {"other": check_arguments(folder, arguments | against).engine} if against else None
    return verify(check_arguments(folder, arguments), max_tokens=max_tokens, against=others)


def plant(monkeypatch, fault):
    load_weights = placement.load_weights

    def load_and_break(model, *arguments, **named):
        load_weights(model, *arguments, **named)
        fault(model.decoder)

    monkeypatch.setattr(placement, "load_weights", load_and_break)


def mixer(decoder, layer):
    return decoder.blocks[2 * layer].layer


def norm_ignores_groups(decoder):
    mixer(decoder, 2).norm.groups = 1


def groups_are_tiled_over_heads(decoder):
    """Head h reads group h % groups. The scan gets the heads in the order that makes it so."""
    layer = mixer(decoder, 2)
    heads = torch.arange(layer.config.heads, device=layer.skip.data.device)
    order, forward = heads.view(-1, layer.config.groups).T.flatten(), layer.forward
    back = order.argsort()

    def tiled_forward(hidden, step):
        kernels = step.kernels

        def scan(x, b, c, dt, weights, *others):
            weights = type(weights)(*(each[order] for each in weights[:3]), *weights[3:])
            return kernels.mamba2_scan(x[:, order], b, c, dt[:, order], weights, *others)[:, back]

        step.kernels = copy(kernels)
        step.kernels.mamba2_scan = scan
        output = forward(hidden, step)
        step.kernels = kernels
        return output

    layer.forward = tiled_forward


def convolution_forgets_between_chunks(decoder):
    def forget(convolution, given):
        _, step = given
        if step.multi_token_spans:
            window, rows = (
                step.arena.tiles[convolution.window],
                step.spans[step.single_token_spans :, SPAN_OFFSET.row],
            )
            at = window.index(step.arena.state_table[rows.long()].long())
            window.slots[at] = window.slots.new_zeros(())  # a graph can't hold a copy of a number

    mixer(decoder, 0).conv.register_forward_pre_hook(forget)


def wrong_rope_base(decoder):
    """100,000 for 10,000."""
    decoder.rope_angles.frequencies.pow_(1.25)


def transposed_weight(decoder):
    weight = mixer(decoder, 1).out.weight
    weight.data = weight.data.T.contiguous()


def nan_in_a_weight(decoder):
    mixer(decoder, 1).out.weight.data[0, 0] = torch.nan


def keep_stale_states(monkeypatch):
    """A new sequence starts from the state that the last owner of its pages left."""

    def read_without_clearing(tiles, group, groups):
        state = tiles.gather(group.state_pages).float().nan_to_num().clamp(-10, 10)
        return state.unflatten(1, (groups, -1))

    def as_if_folded(step, progress, prepare_inputs=TritonKernels.prepare_inputs):
        prepare_inputs(step, progress)
        step.spans[step.single_token_spans :, SPAN_OFFSET.folded].clamp_(min=1)

    monkeypatch.setattr(mamba2, "_read_state_by_group", read_without_clearing)
    monkeypatch.setattr(TritonKernels, "prepare_inputs", staticmethod(as_if_folded))


def scaled_when(is_so, factor=1.5):
    """The first layer is off in each step for which `is_so(step)`."""

    def scale(_, given, output):
        return output * factor if is_so(given[-1]) else output

    return lambda decoder: mixer(decoder, 0).register_forward_hook(scale)


def lose_cached_states(monkeypatch, only_with_drafts=False):
    """A sequence resumes from a prefix without the copy of its state."""
    restore = CacheManager.restore_snapshot

    def restore_nothing(memory, *arguments):
        copies = restore(memory, *arguments)
        return copies if only_with_drafts and not memory.layout.drafts else []

    monkeypatch.setattr(CacheManager, "restore_snapshot", restore_nothing)

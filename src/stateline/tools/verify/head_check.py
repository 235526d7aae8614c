"""Checks a draft head's drafts. A wrong head only lowers acceptance, so no output shows it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stateline.engine.core import EngineCore
from stateline.kernels import Context
from stateline.kernels.transfer import upload
from stateline.protocol.engine_messages import EngineOutput
from stateline.protocol.worker_messages import (
    EncoderInput,
    ModelRunnerOutput,
    NewSequence,
    PrefillChunk,
    SchedulerOutput,
)
from stateline.sampling_params import SamplingParams
from stateline.worker.forward_pass import ForwardPass
from stateline.worker.input_batch import InputBatch


class RecordedDrafts(NamedTuple):
    """A sequence's tokens before a step, and the drafts that the step verified."""

    token_ids: list[int]
    drafts: list[int]
    images: tuple[EncoderInput, ...] = ()


def record_drafts(core: EngineCore) -> list[RecordedDrafts]:
    """Return a list that gains each sequence's drafts, as their step ends."""
    executor, scheduler = core.executor, core.scheduler
    execute_model, update_from_output = executor.execute_model, scheduler.update_from_output
    in_flight: list[dict[int, list[int]]] = []
    recorded: list[RecordedDrafts] = []

    def execute_and_read(step: SchedulerOutput) -> None:
        execute_model(step)
        in_flight.append(executor.draft_token_ids() if step.query_len > 1 else {})

    def record_and_update(result: ModelRunnerOutput) -> list[EngineOutput]:
        by_row = in_flight.pop(0)
        for sequence in scheduler.in_flight[0]:
            if drafts := by_row.get(sequence.row):
                images = sequence.request.encoder_inputs
                recorded.append(RecordedDrafts(list(sequence.token_ids), drafts, images))
        return update_from_output(result)

    vars(executor)["execute_model"] = execute_and_read
    vars(scheduler)["update_from_output"] = record_and_update
    return recorded


@torch.inference_mode()
def draft_errors(forward: ForwardPass, recorded: list[RecordedDrafts]) -> Tensor:
    """How far each greedy draft's logit is below the best, when the head runs as in training.

    That is over the whole sequence at once, with no cache and no shift of its KV. This overwrites
    the arena, so the engine can't be used afterwards.
    """
    arena, layout, errors = forward.arena, forward.arena.layout, []
    arena.state_table[0] = torch.arange(layout.state_pages)
    arena.kv_table[0] = torch.arange(arena.kv_table.shape[1]) + layout.state_pages
    first_cross_page = layout.state_pages + arena.kv_table.shape[1]
    arena.cross_table[0] = torch.arange(arena.cross_table.shape[1]) + first_cross_page
    known = RecordedDrafts([], [])  # the sequence whose `hidden` states are at hand
    # In this order, a prefix follows its longer forms.
    for each in sorted(recorded, key=lambda each: each.token_ids, reverse=True):
        token_ids, drafts, images = each
        if len(token_ids) < 3:  # the head's input would be a single-token span
            continue
        if token_ids != known.token_ids[: len(token_ids)] or images != known.images:
            new = NewSequence(0, [], SamplingParams(), 0, [], 0, frozenset(), encoder_inputs=images)
            forward.add_sequences([new])
            hidden, known = forward.run(_batch(forward, token_ids)).clone(), each
        previous = hidden[: len(token_ids) - 1]
        for made, draft in enumerate(drafts):
            predicted = _run_head(forward, previous, token_ids[1:] + drafts[:made])[-1:]
            (logits,) = forward.decoder.logits(predicted, Context(forward.kernels))
            errors.append(float(logits.max() - logits[draft]))
            previous = torch.cat((previous, predicted))
    return torch.tensor(errors)


def _run_head(forward: ForwardPass, previous: Tensor, token_ids: list[int]) -> Tensor:
    """The tokens are a sequence's from its second on, and take the positions from 0."""
    forward.progress.lengths[0] = 0
    packed = _batch(forward, token_ids).pack()
    on_device = upload(packed.array, forward.device, np.int32)
    step = packed.step(on_device, forward.kernels, forward.arena)
    step.images = _batch(forward, token_ids, start=1).image_tokens(packed)
    forward.kernels.prepare_inputs(step, forward.progress)
    return forward.decoder.draft(previous, step)


def _batch(forward: ForwardPass, token_ids: list[int], start: int = 0) -> InputBatch:
    step = SchedulerOutput(chunks=[PrefillChunk(0, start, token_ids, False, [], 0)])
    return InputBatch(step, forward.encoder_runner)

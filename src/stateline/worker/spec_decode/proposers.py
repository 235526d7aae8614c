"""Proposers make drafts. They work on the device, as the host doesn't yet know a row's tokens."""

from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.config.engine import SpeculativeConfig
from stateline.kernels import Context
from stateline.kernels.interface.basic import SamplingRows
from stateline.kernels.transfer import upload
from stateline.protocol.worker_messages import NewSequence, PrefillChunk, SchedulerOutput
from stateline.worker.forward_pass import ForwardPass
from stateline.worker.input_batch import DraftTokens, InputBatch
from stateline.worker.sampling.sampler import row_parts

LOOKUP_WINDOW = 16384  # the most recent tokens, in which n-grams are sought
_STOP_TOKENS = 8  # known to the device; the host ends a sequence at any number


class Proposer(ABC):
    """Makes the decoding rows' drafts before each forward pass.

    It is called in steps without drafts too, so that it can keep up with every sequence.
    """

    # Whether to call `observe`. The target then computes every token's final hidden state.
    needs_hidden_states = False

    def __init__(self, target: ForwardPass) -> None:
        self.progress, self.device = target.progress, target.device
        self.vocab_size = target.decoder.vocab_size
        rows = len(self.progress.lengths)
        self.max_lengths = torch.zeros(rows, dtype=torch.int32, device=self.device)
        self.stop_token_ids = self.max_lengths.new_zeros(rows, _STOP_TOKENS)

    def propose(self, scheduler_output: SchedulerOutput) -> DraftTokens | None:
        """Return the step's drafts, or None if the scheduler has left no room for any."""
        if scheduler_output.new_sequences:
            self._add_sequences(scheduler_output.new_sequences)
        rows = upload(scheduler_output.decode_rows, self.device)
        starts, last = self.progress.lengths[rows], self.progress.last_token_ids[rows]
        if scheduler_output.query_len == 1:
            self._follow(scheduler_output, rows, starts, last)
            return None
        room = (self.max_lengths[rows] - starts - 2).clamp_(0, scheduler_output.query_len - 1)
        token_ids, counts = self._draft(scheduler_output, rows, starts, last, room)
        # Drafts end before a stop token, so the state never gets past the end of an answer.
        stops = (token_ids[:, 1:, None] == self.stop_token_ids[rows, None]).any(2)
        before_stop = (stops.cumsum(1) == 0).sum(1, dtype=torch.int32)
        return DraftTokens(token_ids, counts.minimum(before_stop))

    def observe(self, batch: InputBatch, hidden: Tensor) -> None:
        """Take in the target's final hidden state for each of the batch's tokens.

        The last stage calls this after sampling. `hidden` may be a CUDA graph's output, which the
        next step overwrites.
        """
        raise NotImplementedError

    def _add_sequences(self, new_sequences: list[NewSequence]) -> None:
        rows = upload([new.row for new in new_sequences], self.device)
        limits = np.full((len(new_sequences), 1 + _STOP_TOKENS), -1, np.int32)
        for entry, new in zip(limits, new_sequences, strict=True):
            known = [new.max_length, *islice(new.stop_token_ids, _STOP_TOKENS)]
            entry[: len(known)] = known
        on_device = upload(limits, self.device, np.int32)
        self.max_lengths[rows], self.stop_token_ids[rows] = on_device[:, 0], on_device[:, 1:]

    @abstractmethod
    def _follow(
        self, scheduler_output: SchedulerOutput, rows: Tensor, starts: Tensor, last: Tensor
    ) -> None:
        """Take in a step without drafts. Each row's `last` token is at its position in `starts`."""

    @abstractmethod
    def _draft(
        self,
        scheduler_output: SchedulerOutput,
        rows: Tensor,
        starts: Tensor,
        last: Tensor,
        room: Tensor,
    ) -> DraftTokens:
        """Take in the step, and give each row up to its `room` of drafts."""


class NgramProposer(Proposer):
    """Prompt lookup: finds the longest earlier match of a sequence's end, and proposes what
    followed it. Among equally long matches it takes the latest."""

    def __init__(self, target: ForwardPass, config: SpeculativeConfig) -> None:
        super().__init__(target)
        self.shortest, self.longest = config.shortest_ngram, config.longest_ngram
        rows, self.entries = len(self.max_lengths), LOOKUP_WINDOW + config.drafts
        self.history = self.max_lengths.new_empty(rows, self.entries)  # position p at p % entries
        self.length_bounds = np.zeros(rows, np.int64)  # keep a search as short as the host can tell

    def _add_sequences(self, new_sequences: list[NewSequence]) -> None:
        super()._add_sequences(new_sequences)
        for new in new_sequences:
            length, recent = len(new.token_ids), new.token_ids[-self.entries :]
            # An image's placeholder has no logit, so another token stands in for it.
            entries = np.roll(np.minimum(recent, self.vocab_size - 1), length - len(recent))
            self.history[new.row, : len(recent)] = upload(entries, self.device, np.int32)
            self.length_bounds[new.row] = length

    def _follow(
        self, scheduler_output: SchedulerOutput, rows: Tensor, starts: Tensor, last: Tensor
    ) -> None:
        self.history[rows, starts % self.entries] = last
        self.length_bounds[scheduler_output.decode_rows] += scheduler_output.query_len

    def _draft(
        self,
        scheduler_output: SchedulerOutput,
        rows: Tensor,
        starts: Tensor,
        last: Tensor,
        room: Tensor,
    ) -> DraftTokens:
        self._follow(scheduler_output, rows, starts, last)
        reach = min(int(self.length_bounds[scheduler_output.decode_rows].max()), LOOKUP_WINDOW)
        positions = starts[:, None] - torch.arange(reach, device=self.device)
        by_age = self.history[rows[:, None], positions % self.entries].where(positions >= 0, -1)
        by_age = F.pad(by_age, (0, self.longest), value=-1)
        ending = by_age[:, : self.longest].clamp(min=0)

        matching = by_age[:, 1:reach] == ending[:, :1]
        matched = matching.to(torch.uint8)  # how many tokens, for each distance from 1 on
        for age in range(1, self.longest):
            matching &= by_age[:, age + 1 : age + reach] == ending[:, age : age + 1]
            matched += matching
        length, nearest = matched.max(1, keepdim=True)

        # What follows a near match runs into the drafts themselves, and so repeats.
        ahead = torch.arange(1, scheduler_output.query_len, device=self.device)
        drafts = by_age.gather(1, -ahead % (nearest + 1)).clamp_(min=0)
        self.history[rows[:, None], (starts[:, None] + ahead) % self.entries] = drafts
        return DraftTokens(
            torch.cat((last[:, None], drafts), 1), room * (length[:, 0] >= self.shortest)
        )


class DraftModelProposer(Proposer):
    """Drafts with a smaller model, one forward pass for each draft.

    It samples with its target's noise, so the two agree where their distributions are close.
    """

    def __init__(self, target: ForwardPass, draft: ForwardPass, sampling: SamplingRows) -> None:
        super().__init__(target)
        self.draft = draft
        self.sampling = sampling
        self.lacks_placeholders = bool(target.encoder_runner and not draft.encoder_runner)

    def _follow(
        self, scheduler_output: SchedulerOutput, rows: Tensor, starts: Tensor, last: Tensor
    ) -> None:
        self._run(self._with_chunks(scheduler_output), rows, starts, last, after_drafts=False)

    def _draft(
        self,
        scheduler_output: SchedulerOutput,
        rows: Tensor,
        starts: Tensor,
        last: Tensor,
        room: Tensor,
    ) -> DraftTokens:
        decoding, token_ids = SchedulerOutput(decode_rows=scheduler_output.decode_rows), [last]
        for made in range(scheduler_output.query_len - 1):
            hidden = self._run(decoding, rows, starts + room.clamp(max=made), last, made > 0)
            # A row that has no more room computes its last token again.
            last = self._draw(hidden, rows).where(room > made, last)
            token_ids.append(last)
        # Should every draft be accepted, the last one has to be in this model's memory too.
        self._run(self._with_chunks(scheduler_output), rows, starts + room, last, after_drafts=True)
        return DraftTokens(torch.stack(token_ids, 1), room)

    def _run(
        self,
        scheduler_output: SchedulerOutput,
        rows: Tensor,
        starts: Tensor,
        token_ids: Tensor,
        after_drafts: bool,
    ) -> Tensor:
        progress = self.draft.progress
        progress.lengths[rows], progress.last_token_ids[rows] = starts, token_ids
        return self.draft.run(InputBatch(scheduler_output, self.draft.encoder_runner, after_drafts))

    def _draw(self, hidden: Tensor, rows: Tensor) -> Tensor:
        kernels, drawn = self.draft.kernels, []
        for part in row_parts(len(rows)):
            logits = self.draft.decoder.logits(hidden[part], Context(kernels))
            drawn.append(kernels.sample(logits, rows[part], self.sampling, self.draft.progress))
        return torch.cat(drawn).clamp_(min=0)  # if it failed, any draft will do

    def _with_chunks(self, scheduler_output: SchedulerOutput) -> SchedulerOutput:
        """The step as the draft model runs it: one token for each decoding row, and the chunks."""
        chunks = scheduler_output.chunks
        if self.lacks_placeholders:
            chunks = list(map(self._without_placeholders, chunks))
        return SchedulerOutput(decode_rows=scheduler_output.decode_rows, chunks=chunks)

    def _without_placeholders(self, chunk: PrefillChunk) -> PrefillChunk:
        return replace(chunk, token_ids=[min(id_, self.vocab_size - 1) for id_ in chunk.token_ids])

"""Proposers make drafts. They work on the device, as the host doesn't yet know a row's tokens."""

from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from stateline.config.engine import SpeculativeConfig
from stateline.kernels import Context
from stateline.kernels.interface.basic import SamplingRows
from stateline.kernels.interface.drafts import DraftLimits, DraftTokens, NgramTable
from stateline.kernels.transfer import upload
from stateline.protocol.worker_messages import NewSequence, PrefillChunk, SchedulerOutput
from stateline.worker.forward_pass import ForwardPass
from stateline.worker.input_batch import InputBatch
from stateline.worker.sampling.sampler import row_parts

LOOKUP_WINDOW = 16384  # the most recent tokens, in which n-grams are sought
_STOP_TOKENS = 8  # known to the device; the host ends a sequence at any number


class Proposer(ABC):
    """Makes the decoding rows' drafts before each forward pass."""

    def __init__(self, target: ForwardPass) -> None:
        self.kernels, self.progress, self.device = target.kernels, target.progress, target.device
        self.vocab_size = target.decoder.vocab_size
        like = self.progress.lengths
        self.limits = DraftLimits(torch.zeros_like(like), like.new_zeros(len(like), _STOP_TOKENS))

    def add_sequences(self, new_sequences: list[NewSequence]) -> None:
        rows = upload([new.row for new in new_sequences], self.device)
        limits = np.full((len(new_sequences), 1 + _STOP_TOKENS), -1, np.int32)
        for entry, new in zip(limits, new_sequences, strict=True):
            known = [new.max_length, *islice(new.stop_token_ids, _STOP_TOKENS)]
            entry[: len(known)] = known
        on_device = upload(limits, self.device, np.int32)
        self.limits.max_lengths[rows] = on_device[:, 0]
        self.limits.stop_token_ids[rows] = on_device[:, 1:]

    @abstractmethod
    def propose(self, scheduler_output: SchedulerOutput) -> DraftTokens:
        """Return the drafts of a step whose query length has room for them."""

    @abstractmethod
    def follow(self, scheduler_output: SchedulerOutput) -> None:
        """Take in a step without drafts, to keep up with its sequences."""

    def _trimmed(self, drafts: DraftTokens, rows: Tensor) -> DraftTokens:
        counts = self.kernels.trim_drafts(drafts, rows, self.limits, self.progress)
        return DraftTokens(drafts.token_ids, counts)


class NgramProposer(Proposer):
    """Prompt lookup: proposes what followed an earlier match of a sequence's end."""

    def __init__(self, target: ForwardPass, config: SpeculativeConfig) -> None:
        super().__init__(target)
        like, self.entries = self.progress.lengths, LOOKUP_WINDOW + config.drafts
        history = like.new_zeros(len(like), self.entries)
        self.table = NgramTable(history, LOOKUP_WINDOW, config.shortest_ngram, config.longest_ngram)

    def add_sequences(self, new_sequences: list[NewSequence]) -> None:
        super().add_sequences(new_sequences)
        for new in new_sequences:
            length, recent = len(new.token_ids), new.token_ids[-self.entries :]
            # An image's placeholder has no logit, so another token stands in for it.
            entries = np.roll(np.minimum(recent, self.vocab_size - 1), length - len(recent))
            self.table.history[new.row, : len(recent)] = upload(entries, self.device, np.int32)

    def propose(self, scheduler_output: SchedulerOutput) -> DraftTokens:
        rows = upload(scheduler_output.decode_rows, self.device)
        query_len = scheduler_output.query_len
        drafts = self.kernels.lookup_ngrams(self.table, rows, self.progress, query_len)
        return self._trimmed(drafts, rows)

    def follow(self, scheduler_output: SchedulerOutput) -> None:
        rows, progress = upload(scheduler_output.decode_rows, self.device), self.progress
        entries = progress.lengths[rows] % self.entries
        self.table.history[rows, entries] = progress.last_token_ids[rows]


class DraftModelProposer(Proposer):
    """Drafts with a smaller model, one forward pass for each draft.

    It samples with its target's noise, so the two agree where their distributions are close.
    """

    def __init__(self, target: ForwardPass, draft: ForwardPass, sampling: SamplingRows) -> None:
        super().__init__(target)
        self.draft = draft
        self.sampling = sampling
        self.lacks_placeholders = bool(target.encoder_runner and not draft.encoder_runner)

    def propose(self, scheduler_output: SchedulerOutput) -> DraftTokens:
        rows = upload(scheduler_output.decode_rows, self.device)
        starts, last = self.progress.lengths[rows], self.progress.last_token_ids[rows]
        most = scheduler_output.query_len - 1
        room = (self.limits.max_lengths[rows] - starts - 2).clamp_(0, most)
        decoding, token_ids = SchedulerOutput(decode_rows=scheduler_output.decode_rows), [last]
        for made in range(most):
            hidden = self._run(decoding, rows, starts + room.clamp(max=made), last, made > 0)
            # A row that has no more room computes its last token again.
            last = self._draw(hidden, rows).where(room > made, last)
            token_ids.append(last)
        # Should every draft be accepted, the last one has to be in this model's memory too.
        self._run(self._with_chunks(scheduler_output), rows, starts + room, last, after_drafts=True)
        return self._trimmed(DraftTokens(torch.stack(token_ids, 1), room), rows)

    def follow(self, scheduler_output: SchedulerOutput) -> None:
        rows = upload(scheduler_output.decode_rows, self.device)
        starts, last = self.progress.lengths[rows], self.progress.last_token_ids[rows]
        self._run(self._with_chunks(scheduler_output), rows, starts, last, after_drafts=False)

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

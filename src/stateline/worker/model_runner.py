"""Runs one step: updates the device's tables, runs the forward pass, and samples."""

import numpy as np
from torch import Tensor

from stateline.config.engine import LogprobsMode, SpeculativeConfig
from stateline.kernels import Arena, Kernels
from stateline.kernels.interface.drafts import DraftTokens
from stateline.kernels.transfer import upload
from stateline.layers.decoder import Decoder
from stateline.protocol.worker_messages import (
    GrammarBitmask,
    PageAssignment,
    PageCopies,
    SchedulerOutput,
)
from stateline.worker.cuda_graphs import decode_shapes, mixed_shapes
from stateline.worker.forward_pass import ForwardPass
from stateline.worker.input_batch import InputBatch
from stateline.worker.lora.slots import AdapterSlots
from stateline.worker.pending_output import PendingOutput
from stateline.worker.sampling.sampler import Sampler
from stateline.worker.spec_decode.head_proposer import DraftHeadProposer
from stateline.worker.spec_decode.proposers import DraftModelProposer, NgramProposer, Proposer
from stateline.worker.spec_decode.rejection_sampler import RejectionSampler
from stateline.worker.startup.sizing import Limits

_MOST_VERIFIED_IN_A_GRAPH = 1024  # tokens; with more, the device is slower than the launches


class ModelRunner:
    """Turns each `SchedulerOutput` into work on the device, and never waits for that work.

    A sequence's length and last token stay on the device, so the next step can be launched before
    the host has seen this one's tokens.
    """

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        arena: Arena,
        speculation: SpeculativeConfig | None = None,
        draft: Decoder | None = None,
        logprobs_mode: LogprobsMode = "raw_logprobs",
        adapters: AdapterSlots | None = None,
    ) -> None:
        self.kernels, self.arena, self.device = kernels, arena, arena.bytes.device
        self.forward = forward = ForwardPass(decoder, kernels, arena, adapters=adapters)
        self.forwards = [forward]  # and then a draft model's
        self.sampler = Sampler(decoder, kernels, forward.progress, logprobs_mode)
        self.rejection_sampler = RejectionSampler(self.sampler)
        self.proposer: Proposer | None = None
        if draft:
            self.forwards.append(ForwardPass(draft, kernels, arena, is_draft=True))
            self.proposer = DraftModelProposer(forward, self.forwards[1], self.sampler.sampling)
        elif decoder.draft_head:
            self.proposer = DraftHeadProposer(forward, self.sampler.sampling)
        elif speculation and not speculation.draft_head and decoder.pp_group.is_first:
            self.proposer = NgramProposer(forward, speculation)
        # A pipeline's last stage drafts after it samples, or the first would have to wait for it.
        self.drafts_ahead = bool(
            speculation and speculation.draft_head and decoder.pp_group.size > 1
        )
        self._times_steps = bool(speculation and speculation.adaptive)
        self._awaiting_sampling: tuple[Tensor, InputBatch, PendingOutput] | None = None

    def execute_model(self, scheduler_output: SchedulerOutput) -> None:
        """Launch the forward pass. `sample_tokens` must follow before the next one."""
        output = PendingOutput(self.device, timed=self._times_steps and not scheduler_output.chunks)
        self._update_page_tables(scheduler_output)
        self._copy_pages(scheduler_output.restores)
        for forward in self.forwards:
            forward.add_sequences(scheduler_output.new_sequences)
        self.sampler.add_sequences(scheduler_output.new_sequences)
        if self.proposer and scheduler_output.new_sequences:
            self.proposer.add_sequences(scheduler_output.new_sequences)
        if scheduler_output.last_tokens:
            self.forward.set_last_tokens(scheduler_output.decode_rows, scheduler_output.last_tokens)

        batch = InputBatch(scheduler_output, self.forward.encoder_runner)
        if drafts := self._propose(scheduler_output):
            batch.drafts = drafts
            output.add_drafts(scheduler_output.decode_rows, drafts)
        self._awaiting_sampling = self.forward.run(batch), batch, output
        self._copy_pages(scheduler_output.saves)

    def draft_token_ids(self) -> dict[int, list[int]]:
        """Wait for the launched step's drafts, by row. A grammar needs them for its bitmask."""
        assert self._awaiting_sampling
        return self._awaiting_sampling[2].draft_token_ids()

    def sample_tokens(self, bitmask: GrammarBitmask | None) -> PendingOutput:
        """Launch the sampling of the last forward pass, which only the last stage has to do."""
        assert self._awaiting_sampling
        (hidden, batch, output), self._awaiting_sampling = self._awaiting_sampling, None
        if self.forward.pp_group.is_last:
            selected = batch.select_for_logits(hidden)  # in the order of its `logits_indices`
            decoded = len(batch.decode_rows) * batch.query_len
            prefilled = [chunk.row for chunk, _ in batch.chunks if chunk.samples]
            if scored := [chunk for chunk, _ in batch.chunks if chunk.targets]:
                self.sampler.score_prompts(selected[decoded + len(prefilled) :], scored, output)
            if drafts := batch.drafts:
                self.rejection_sampler.verify(selected, batch.decode_rows, drafts, bitmask, output)
                self.sampler.sample(selected[decoded:], prefilled, bitmask, output)
            else:
                self.sampler.sample(selected, batch.decode_rows + prefilled, bitmask, output)
            if batch.drafts_next:
                assert self.proposer
                next_step = SchedulerOutput(decode_rows=batch.decode_rows)
                output.add_next_drafts(batch.decode_rows, self.proposer.propose(next_step))
        output.close()
        return output

    def capture_graphs(self, limits: Limits, with_prefill: bool) -> None:
        """Capture CUDA graphs for steps that decode, that verify drafts, and small mixed ones."""
        token_budget = limits.max_num_batched_tokens
        rows = min(limits.max_num_seqs, token_budget)
        shapes = decode_shapes(rows, 1)
        if with_prefill:
            shapes += mixed_shapes(rows, limits.most_tokens, self.forward.decoder.head.shape[1])
        for forward in self.forwards:
            forward.capture_graphs(shapes)
        if 1 < (query_len := self.arena.layout.drafts + 1) <= token_budget:
            rows = min(rows, min(token_budget, _MOST_VERIFIED_IN_A_GRAPH) // query_len)
            self.forward.capture_graphs(decode_shapes(rows, query_len), query_len)
            if isinstance(self.proposer, DraftHeadProposer):
                self.proposer.capture_graphs(rows)

    def _propose(self, scheduler_output: SchedulerOutput) -> DraftTokens | None:
        """Return the step's drafts. A pipeline's first stage makes them, and hands them on."""
        if scheduler_output.query_len == 1:
            if self.proposer:
                self.proposer.follow(scheduler_output)
            return None
        if self.drafts_ahead:
            return self._upload_drafts(scheduler_output)
        pp_group = self.forward.pp_group
        if self.proposer:
            drafts = self.proposer.propose(scheduler_output)
        else:
            rows, like = len(scheduler_output.decode_rows), self.forward.progress.lengths
            drafts = DraftTokens(
                like.new_empty(rows, scheduler_output.query_len), like.new_empty(rows)
            )
            pp_group.recv(drafts, pp_group.rank - 1)
        if not pp_group.is_last:
            pp_group.send(drafts, pp_group.rank + 1)
        return drafts

    def _upload_drafts(self, step: SchedulerOutput) -> DraftTokens:
        """Take from the host what a pipeline's last stage has drafted."""
        token_ids = np.zeros((len(step.decode_rows), step.query_len), np.int32)
        for row, (_, last), drafts in zip(
            token_ids, step.last_tokens, step.draft_token_ids, strict=True
        ):
            row[: 1 + len(drafts)] = last, *drafts
        counts = list(map(len, step.draft_token_ids))
        return DraftTokens(*(upload(each, self.device, np.int32) for each in (token_ids, counts)))

    def _update_page_tables(self, scheduler_output: SchedulerOutput) -> None:
        """Write the pages that the scheduler has just assigned into the tables on the device."""
        arena, device = self.arena, self.device
        if scheduler_output.new_sequences:
            rows = upload([new.row for new in scheduler_output.new_sequences], device)
            state_pages = np.zeros((len(rows), arena.layout.state_pages), np.int32)
            for entries, new in zip(state_pages, scheduler_output.new_sequences, strict=True):
                entries[: len(new.state_pages)] = new.state_pages
            arena.state_table[rows] = upload(state_pages, device, np.int32)
        for new in scheduler_output.new_sequences:
            if new.cross_pages:
                arena.cross_table[new.row, : len(new.cross_pages)] = upload(new.cross_pages, device)
        self._assign_pages(arena.kv_table, scheduler_output.kv_pages)
        self._assign_pages(arena.state_table, scheduler_output.state_pages)

    def _assign_pages(self, table: Tensor, assignments: list[PageAssignment]) -> None:
        if assignments:
            indices: list[int] = []
            pages: list[int] = []
            for row, first_index, added in assignments:
                first = row * table.shape[1] + first_index
                indices += range(first, first + len(added))
                pages += added
            table.view(-1)[upload(indices, self.device)] = upload(pages, self.device, np.int32)

    def _copy_pages(self, copies: PageCopies) -> None:
        if copies:
            self.kernels.copy_pages(self.arena.bytes, upload(copies, self.device))

"""Runs steps over one arena."""

from torch import Tensor

from stateline.config.engine import SpeculativeConfig
from stateline.kernels import Arena, Kernels
from stateline.kernels.transfer import upload
from stateline.layers.decoder import Decoder
from stateline.protocol.worker_messages import GrammarBitmask, SchedulerOutput
from stateline.worker.cuda_graphs import decoding_shapes, mixed_shapes
from stateline.worker.forward_pass import ForwardPass
from stateline.worker.input_batch import InputBatch, Proposal
from stateline.worker.pending_output import PendingOutput
from stateline.worker.sampling.sampler import Sampler
from stateline.worker.spec_decode.proposers import DraftModelProposer, NgramProposer, Proposer
from stateline.worker.startup.sizing import Limits
from stateline.worker.tables import update_tables

_MOST_VERIFIED_IN_A_GRAPH = 1024  # tokens; with more, the device is slower than the launches


class ModelRunner:
    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        arena: Arena,
        speculation: SpeculativeConfig | None = None,
        draft: Decoder | None = None,
    ) -> None:
        self.forward = forward = ForwardPass(decoder, kernels, arena)
        self.sampler = Sampler(decoder, kernels, forward.progress)
        self.forwards = [forward]
        self.proposer: Proposer | None = None
        if draft:
            self.forwards.append(ForwardPass(draft, kernels, arena, is_draft=True))
            self.proposer = DraftModelProposer(forward, self.forwards[1], self.sampler.sampling)
        elif speculation and decoder.stage.is_first:
            self.proposer = NgramProposer(forward, speculation)
        self._times_steps = bool(speculation and speculation.adaptive)
        self._unsampled: tuple[Tensor, InputBatch, PendingOutput] | None = None

    def capture_graphs(self, limits: Limits, with_prompts: bool) -> None:
        token_budget = limits.max_num_batched_tokens
        rows = min(limits.max_num_seqs, token_budget)
        shapes = decoding_shapes(rows, 1)
        if with_prompts:
            shapes += mixed_shapes(rows, limits.most_tokens, self.forward.decoder.head.shape[1])
        for forward in self.forwards:
            forward.capture_graphs(shapes)
        width = self.forward.arena.layout.drafts + 1
        if 1 < width <= token_budget:
            tokens = min(token_budget, _MOST_VERIFIED_IN_A_GRAPH)
            self.forward.capture_graphs(decoding_shapes(min(rows, tokens // width), width), width)

    def execute_model(self, plan: SchedulerOutput) -> None:
        """Queue the forward pass alone. `sample_tokens` must follow before the next one."""
        result = PendingOutput(self.forward.device, timed=self._times_steps and not plan.chunks)
        update_tables(self.forward.arena, plan)
        self._copy(plan.restores)
        for forward in self.forwards:
            forward.admit(plan.new_sequences)
        self.sampler.admit(plan.new_sequences)
        if plan.last_tokens:
            self.forward.resume(plan.decode_rows, plan.last_tokens)
        batch = InputBatch(plan, self.forward.cross)
        if proposal := self._propose(plan):
            batch.proposal = proposal
            result.add_proposal(plan.decode_rows, proposal)
        self._unsampled = self.forward.run(batch), batch, result
        self._copy(plan.saves)

    def draft_token_ids(self) -> dict[int, list[int]]:
        """The launched step's drafts by row, which a grammar needs for its masks."""
        assert self._unsampled
        return self._unsampled[2].drafts()

    def sample_tokens(self, masks: GrammarBitmask | None) -> PendingOutput:
        assert self._unsampled
        (hidden, batch, result), self._unsampled = self._unsampled, None
        if self.forward.stage.is_last:
            self.sampler.run(batch.select_for_logits(hidden), batch, masks, result)
        result.close()
        return result

    def _propose(self, plan: SchedulerOutput) -> Proposal | None:
        """The first stage makes the drafts, and each hands them to the next."""
        stage, proposal = self.forward.stage, None
        if self.proposer:
            proposal = self.proposer.propose(plan)
        elif plan.query_len > 1:
            rows, like = len(plan.decode_rows), self.forward.progress.lengths
            proposal = Proposal(like.new_empty(rows, plan.query_len), like.new_empty(rows))
            stage.recv(proposal, stage.rank - 1)
        if proposal and not stage.is_last:
            stage.send([x.int() for x in proposal], stage.rank + 1)
        return proposal

    def _copy(self, moves: list[tuple[int, int]]) -> None:
        if moves:
            on_device = upload(moves, self.forward.device)
            self.forward.kernels.copy_pages(self.forward.arena.bytes, on_device)

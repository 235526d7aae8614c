"""Drafts with the target's own draft head (MTP)."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stateline.kernels import Progress, Step
from stateline.kernels.interface.basic import SamplingRows
from stateline.kernels.interface.drafts import DraftTokens
from stateline.kernels.step import SPAN_OFFSET
from stateline.kernels.transfer import upload
from stateline.layers.decoder import IntermediateTensors
from stateline.protocol.worker_messages import SchedulerOutput
from stateline.worker.cuda_graphs import CudaGraphs, decode_shapes
from stateline.worker.forward_pass import ForwardPass
from stateline.worker.input_batch import InputBatch, PackedBatch
from stateline.worker.sampling.sampler import row_parts
from stateline.worker.spec_decode.proposers import Proposer

_MOST_ROWS_IN_A_GRAPH = 128  # a graph keeps its logits' memory, and a larger step hides launches


class DraftHeadProposer(Proposer):
    """Runs the head once for each draft, on one token of each row, all in one CUDA graph.

    It samples with its target's noise. The KV that it writes serves only the drafts that follow:
    the target's pass writes those slots again, from its own hidden states.
    """

    def __init__(self, target: ForwardPass, sampling: SamplingRows) -> None:
        super().__init__(target)
        self.decoder, self.arena, self.sampling = target.decoder, target.arena, sampling
        self.encoder_runner = target.encoder_runner
        self.graphs: CudaGraphs | None = None

    def capture_graphs(self, most_rows: int) -> None:
        shapes = decode_shapes(min(most_rows, _MOST_ROWS_IN_A_GRAPH), 1)
        self.graphs = CudaGraphs(self._run_packed, self.device, shapes, 1, ())

    def propose(self, scheduler_output: SchedulerOutput) -> DraftTokens:
        decoding = SchedulerOutput(decode_rows=scheduler_output.decode_rows)
        batch = InputBatch(decoding, self.encoder_runner)
        if self.graphs and (shape := self.graphs.find(batch)):
            return DraftTokens(*self.graphs.replay(shape, batch, ()))
        packed = batch.pack()
        return self._run_packed(packed, upload(packed.array, self.device, np.int32), ())

    def follow(self, scheduler_output: SchedulerOutput) -> None:
        """There is nothing to do, since the target's pass keeps the head's memory."""

    def _run_packed(
        self, packed: PackedBatch, on_device: Tensor, _: IntermediateTensors
    ) -> DraftTokens:
        """The work on the device, which is what a graph captures."""
        step, drafts = packed.step(on_device, self.kernels, self.arena), self.arena.layout.drafts
        rows = step.spans[:, SPAN_OFFSET.row].long()
        # Padding has row 0, so each span samples as a row of its own, in temporary tables.
        sampling = SamplingRows(*(table[rows] for table in self.sampling))
        indices = torch.arange(len(rows), device=self.device)
        progress = Progress(self.progress.lengths.clone(), self.progress.last_token_ids, 1)
        last_positions = self.limits.max_lengths - 1

        token_ids, hidden = step.token_ids.new_empty(len(rows), drafts + 1), None
        for made in range(drafts):
            # A row has no page past its last position. Its drafts from there on are trimmed.
            progress.lengths.clamp_(max=last_positions)
            self.kernels.prepare_inputs(step := replace(step), progress)
            token_ids[:, made] = step.token_ids
            hidden = self.decoder.draft(hidden, step)
            self._draw(hidden, indices, sampling, step)
        token_ids[:, drafts] = step.token_ids
        return self._trimmed(DraftTokens(token_ids, torch.full_like(step.token_ids, drafts)), rows)

    def _draw(self, hidden: Tensor, indices: Tensor, sampling: SamplingRows, step: Step) -> None:
        """Replace the step's tokens by the next drafts. If the head fails, any token will do."""
        drawn = Progress(step.positions + 1, step.token_ids)
        for part in row_parts(len(indices)):
            logits = self.decoder.logits(hidden[part], step)
            self.kernels.sample(logits, indices[part], sampling, drawn)

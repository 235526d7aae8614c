"""One model's forward pass, as a CUDA graph or eagerly."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from stateline.kernels import Arena, Kernels, Progress
from stateline.kernels.lora_batch import LoRABatch
from stateline.kernels.step import ImageTokens
from stateline.kernels.transfer import upload
from stateline.layers.decoder import Decoder, IntermediateTensors
from stateline.protocol.worker_messages import NewSequence
from stateline.worker.cuda_graphs import CudaGraphs
from stateline.worker.encoder_runner import EncoderRunner
from stateline.worker.input_batch import BatchShape, InputBatch, PackedBatch
from stateline.worker.lora.slots import AdapterSlots, SlotWeights


class ForwardPass:
    """Runs one decoder, the target or a draft model, and keeps its `progress` in each row."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        arena: Arena,
        is_draft: bool = False,
        adapters: AdapterSlots | None = None,
    ) -> None:
        self.decoder = decoder
        self.pp_group = decoder.pp_group
        self.kernels = kernels
        self.arena = arena
        self.device = arena.bytes.device
        self.encoder_runner = EncoderRunner(decoder, kernels, arena) if decoder.encoder else None
        self.progress = Progress.of(arena, is_draft)
        self.adapters = adapters
        self.adapter_slots = np.zeros(len(arena.state_table), np.int32)  # by row
        # By query_len, each with the matrices that it runs adapters for: first none, and last all.
        self.graphs: dict[int, list[tuple[SlotWeights, CudaGraphs]]] = {}
        # Whether an eager step ends with `logits_indices` alone. A draft head needs every token.
        self.prunes = self.pp_group.is_last and not decoder.draft_head

    def capture_graphs(self, shapes: list[BatchShape], query_len: int = 1) -> None:
        intermediates = self._empty_intermediates(max(shapes).tokens)
        pool, self.graphs[query_len] = torch.cuda.graph_pool_handle(), []
        choices = self.adapters.for_graphs() if self.adapters else [SlotWeights()]
        for adapted in choices[-1:] if self.kernels.batch_invariant else choices:
            run = partial(self._run_packed, adapted)
            graphs = CudaGraphs(run, self.device, shapes, query_len, intermediates, pool)
            self.graphs[query_len].append((adapted, graphs))

    def add_sequences(self, new_sequences: list[NewSequence]) -> None:
        """Start each sequence's row at its first uncached position, and run its encoder."""
        if new_sequences:
            places = [(new.row, new.position) for new in new_sequences]
            rows, positions = upload(places, self.device).unbind(1)
            self.progress.lengths[rows] = positions.int()
        for new in new_sequences:
            if self.adapters:
                self.adapter_slots[new.row] = new.adapter_slot
                if new.adapter:
                    self.adapters.load(new.adapter_slot, new.adapter)
            if self.encoder_runner:
                self.encoder_runner.add_sequence(new, self._for_encoder(new.adapter_slot))

    def set_last_tokens(self, rows: list[int], last_tokens: list[tuple[int, int]]) -> None:
        """Take from the host what a pipeline's last stage has sampled."""
        at = upload(rows, self.device)
        positions, token_ids = upload(last_tokens, self.device, np.int32).unbind(1)
        self.progress.lengths[at], self.progress.last_token_ids[at] = positions, token_ids

    def run(self, batch: InputBatch) -> Tensor:
        """Run this stage's layers. The last stage returns the final hidden states: those of every
        token, or those of `logits_indices` if the step is pruned."""
        if received := self._empty_intermediates(batch.shape.tokens):
            self.pp_group.recv(received, self.pp_group.rank - 1)
        outputs = self._compute(batch, received)
        if not self.pp_group.is_last:
            self.pp_group.send(outputs, self.pp_group.rank + 1)
        return outputs[0]

    def _empty_intermediates(self, tokens: int) -> IntermediateTensors:
        return () if self.pp_group.is_first else self.decoder.empty_intermediates(tokens)

    def _compute(self, batch: InputBatch, received: IntermediateTensors) -> IntermediateTensors:
        adapted: SlotWeights = {}
        if self.adapters:
            batch.adapter_slots = batch.for_each_token(self.adapter_slots)
            adapted = self.adapters.adapted_by(set(self.adapter_slots[batch.rows].tolist()))
            if self.kernels.batch_invariant:  # a matrix with no adapter may take a fused kernel
                adapted = self.adapters.weights
        # No graph gathers an image's features, so that text doesn't pay for that.
        usable = [] if batch.has_image_tokens else self.graphs.get(batch.query_len, [])
        for captured, graphs in usable:
            if adapted.keys() <= captured.keys() and (shape := graphs.find(batch)):
                return graphs.replay(shape, batch, received)
        packed = batch.pack()
        on_device = upload(packed.array, self.device, np.int32)
        packed.add_drafts(on_device, batch.drafts)
        indices = batch.padded_logits_indices() if self.prunes else None
        logits_indices = upload(indices, self.device) if indices else None
        only_last = bool(indices) and batch.reads_only_last_tokens
        images = batch.image_tokens(packed)
        return self._run_packed(
            adapted, packed, on_device, received, logits_indices, only_last, images
        )

    def _for_encoder(self, slot: int) -> LoRABatch | None:
        if not (self.adapters and slot):
            return None
        return LoRABatch(upload([slot], self.device, np.int32), self.adapters.adapted_by([slot]))

    def _run_packed(
        self,
        adapted: SlotWeights,
        packed: PackedBatch,
        on_device: Tensor,
        received: IntermediateTensors,
        logits_indices: Tensor | None = None,
        reads_only_last_tokens: bool = False,
        images: ImageTokens | None = None,
    ) -> IntermediateTensors:
        """The work on the device, which is what a graph captures."""
        step = packed.step(on_device, self.kernels, self.arena)
        step.logits_indices, step.images = logits_indices, images
        step.reads_only_last_tokens = reads_only_last_tokens
        step.lora = LoRABatch(step.adapter_slots, adapted) if adapted else None
        self.kernels.prepare_inputs(step, self.progress)
        if self.pp_group.size == 1:
            return [self.decoder(step)]
        intermediates = self.decoder.advance(received or self.decoder.begin(step), step)
        return (
            [self.decoder.finish(intermediates, step)] if self.pp_group.is_last else intermediates
        )

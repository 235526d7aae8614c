"""The forward pass, and the rows on the device that it continues from."""

import numpy as np
import torch
from torch import Tensor

from stateline.kernels import Arena, Context, Kernels, Progress
from stateline.kernels.transfer import upload
from stateline.layers.decoder import Decoder
from stateline.plan import StepPlan
from stateline.worker.batch import Batch, Packed
from stateline.worker.cross_memory import CrossMemory


class Forward:
    def __init__(self, decoder: Decoder, kernels: Kernels, arena: Arena) -> None:
        self.decoder = decoder
        self.kernels = kernels
        self.arena = arena
        self.device = arena.bytes.device
        self.cross = CrossMemory(decoder, Context(kernels), arena) if decoder.encoder else None
        rows = len(arena.state_table)
        self.progress = Progress(
            *(torch.zeros(rows, dtype=torch.int32, device=self.device) for _ in Progress._fields)
        )

    def update_rows(self, plan: StepPlan) -> None:
        if plan.admissions:
            rows = upload([admission.row for admission in plan.admissions], self.device)
            pages = [admission.state_pages for admission in plan.admissions]
            self.arena.state_table[rows] = upload(pages, self.device, np.int32)
            self.progress.lengths.index_fill_(0, rows, 0)
            self.progress.folded.index_fill_(0, rows, 0)
        if self.cross:
            for admission in plan.admissions:
                self.cross.admit(admission)
        if plan.kv_pages:
            entries = [
                (row, index, page)
                for row, first_index, pages in plan.kv_pages
                for index, page in enumerate(pages, first_index)
            ]
            rows, indices, page_ids = upload(entries, self.device).unbind(1)
            self.arena.kv_table[rows, indices] = page_ids.int()

    def run(self, batch: Batch) -> Tensor:
        """The final hidden state of every token."""
        packed = batch.pack()
        return self.run_packed(packed, upload(packed.array, self.device, np.int32))

    def run_packed(self, packed: Packed, on_device: Tensor) -> Tensor:
        step = packed.step(on_device, self.kernels, self.arena)
        self.kernels.locate(step, self.progress)
        return self.decoder(step)

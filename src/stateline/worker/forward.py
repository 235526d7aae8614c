"""One model's forward pass, and the rows on the device that it continues from."""

import numpy as np
from torch import Tensor

from stateline.kernels import Arena, Context, Kernels, Progress
from stateline.kernels.transfer import upload
from stateline.layers.decoder import Decoder
from stateline.plan import Admission
from stateline.worker.batch import Batch, Packed
from stateline.worker.cross_memory import CrossMemory
from stateline.worker.graphs import DecodeGraphs


class Forward:
    def __init__(self, decoder: Decoder, kernels: Kernels, arena: Arena) -> None:
        self.decoder = decoder
        self.kernels = kernels
        self.arena = arena
        self.device = arena.bytes.device
        self.cross = CrossMemory(decoder, Context(kernels), arena) if decoder.encoder else None
        self.progress = Progress.of(arena)
        self.graphs: dict[int, DecodeGraphs] = {}  # by width

    def capture_graphs(self, most_rows: int, width: int = 1) -> None:
        self.graphs[width] = DecodeGraphs(self._run_packed, self.device, most_rows, width)

    def admit(self, admissions: list[Admission]) -> None:
        if admissions:
            places = [(admission.row, admission.position) for admission in admissions]
            rows, positions = upload(places, self.device).unbind(1)
            self.progress.lengths[rows] = positions.int()
        if self.cross:
            for admission in admissions:
                self.cross.admit(admission)

    def run(self, batch: Batch) -> Tensor:
        """The final hidden state of every token."""
        if (graphs := self.graphs.get(batch.width)) and graphs.hold(batch):
            return graphs.run(batch)
        packed = batch.pack()
        on_device = upload(packed.array, self.device, np.int32)
        packed.add_proposal(on_device, batch.proposal)
        return self._run_packed(packed, on_device)

    def _run_packed(self, packed: Packed, on_device: Tensor) -> Tensor:
        step = packed.step(on_device, self.kernels, self.arena)
        self.kernels.locate(step, self.progress)
        return self.decoder(step)

"""Steps that only decode or verify, replayed as CUDA graphs."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from stateline.kernels.transfer import staged, upload
from stateline.layers.decoder import Carry
from stateline.plan import StepPlan
from stateline.worker.batch import Batch, Packed


def batch_buckets(largest: int) -> list[int]:
    """Every power of two, and from 32 on no gap wider than a quarter."""
    buckets, size = [], 1
    while size < largest:
        buckets.append(size)
        size += size if size < 8 else max(8, 1 << size.bit_length() - 3)
    return [*buckets, largest]


@cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class DecodeGraphs:
    """Every kernel must have run before, because a capture can't compile or load one. The graphs
    hold the addresses of all that `run` uses, so that must outlive them.

    `inbox` has room for what an earlier stage of a pipeline sends, if there is one.
    """

    def __init__(
        self,
        run: Callable[[Packed, Tensor, Carry], Carry],
        device: torch.device,
        most_rows: int,
        width: int,
        inbox: Carry,
    ) -> None:
        self.inbox = inbox
        self.buckets = batch_buckets(most_rows)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()
        # Largest first, so that the others fit in its memory, and can write to its result.
        for size in reversed(self.buckets):
            packed = Batch(StepPlan(width=width)).pack(padding=size)
            graph, inputs = torch.cuda.CUDAGraph(), upload(packed.array, device, np.int32)
            with torch.cuda.stream(capture_stream(device)):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    outputs = run(packed, inputs, [x[: size * width] for x in inbox])
                    if size == most_rows:
                        self.outputs = outputs
                    else:
                        _copy_to_start(self.outputs, outputs)
                    del outputs  # the next graph can then use its memory
                finally:
                    graph.capture_end()
            self.graphs[size] = graph, inputs

    def hold(self, batch: Batch) -> bool:
        return batch.all_short and batch.short <= self.buckets[-1]

    def run(self, batch: Batch, received: Carry) -> Carry:
        size = self.buckets[bisect_left(self.buckets, batch.short)]
        graph, inputs = self.graphs[size]
        packed = batch.pack(padding=size - batch.short)
        inputs.copy_(staged(packed.array, inputs.device, np.int32), non_blocking=True)
        packed.add_proposal(inputs, batch.proposal)
        for x in self.inbox:
            x.zero_()  # the padding's residual would grow with every replay
        _copy_to_start(self.inbox, received)
        graph.replay()
        return [x[: batch.tokens] for x in self.outputs]


def _copy_to_start(targets: Carry, sources: Carry) -> None:
    for target, source in zip(targets, sources, strict=True):
        target[: len(source)] = source

"""Steps of single tokens, replayed as CUDA graphs."""

from bisect import bisect_left
from functools import cache

import numpy as np
import torch
from torch import Tensor

from stateline.kernels.transfer import staged, upload
from stateline.plan import StepPlan
from stateline.worker.batch import Batch
from stateline.worker.forward import Forward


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
    """Every kernel must have run before, because a capture can't compile or load one."""

    def __init__(self, forward: Forward, largest: int) -> None:
        self.forward = forward  # the graphs hold its tensors' addresses
        self.buckets = batch_buckets(largest)
        head = forward.decoder.head.data
        self.hidden = head.new_empty(largest, head.shape[1])
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()
        # Largest first, so that the others fit in its memory.
        for size in reversed(self.buckets):
            packed = Batch(StepPlan()).pack(padding=size)
            graph, inputs = torch.cuda.CUDAGraph(), upload(packed.array, forward.device, np.int32)
            with torch.cuda.stream(capture_stream(forward.device)):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self.hidden[:size] = forward.run_packed(packed, inputs)
                finally:
                    graph.capture_end()
            self.graphs[size] = graph, inputs

    def run(self, batch: Batch) -> Tensor:
        size = self.buckets[bisect_left(self.buckets, batch.tokens)]
        graph, inputs = self.graphs[size]
        packed = batch.pack(padding=size - batch.tokens)
        inputs.copy_(staged(packed.array, inputs.device, np.int32), non_blocking=True)
        graph.replay()
        return self.hidden[: batch.tokens]

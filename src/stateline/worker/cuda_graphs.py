"""CUDA graphs of the forward pass: for steps that decode or verify, and small mixed ones."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from stateline.kernels.step import SCAN_CHUNK
from stateline.kernels.transfer import staged, upload
from stateline.layers.decoder import IntermediateTensors
from stateline.protocol.worker_messages import SchedulerOutput
from stateline.worker.input_batch import BatchShape, InputBatch, PackedBatch

_MIXED_TOKENS = (32, 64, 128, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 3072)
# Tokens times the hidden size squared. With more, kernels take longer than their launches.
_MOST_MIXED_WORK = 1024 * 4096**2
_LEAST_MIXED_TOKENS = 512  # however wide the model is
_FEW_SINGLE_TOKEN_SPANS = 16  # a small batch gets kernel configurations of its own
_MULTI_TOKEN_SPANS = 9  # the last one stays empty
# cuBLAS tiles large batches badly in between: its GEMMs take longer for 448 rows than for 512.
_GEMM_TILE_ROWS = 128
_WHOLE_TILES_FROM = 384


def decode_shapes(most_rows: int, query_len: int) -> list[BatchShape]:
    """The batch sizes to capture: every power of two, with gaps of at most an eighth from 64 on,
    and then whole GEMM tiles."""
    sizes, size = [], 1
    while size < most_rows:
        sizes.append(size)
        least_gap = _GEMM_TILE_ROWS if size >= _WHOLE_TILES_FROM else min(size, 8)
        size += max(least_gap, (1 << size.bit_length()) // 16)
    return [BatchShape(size * query_len, size) for size in (*sizes, most_rows)]


def mixed_shapes(most_rows: int, most_tokens: int, hidden_size: int) -> list[BatchShape]:
    """The shapes to capture for steps with prefill chunks, with or without decoding rows."""
    worthwhile = max(_MOST_MIXED_WORK // hidden_size**2, _LEAST_MIXED_TOKENS)
    sizes = {min(tokens, most_tokens) for tokens in _MIXED_TOKENS if tokens <= worthwhile}
    return [
        BatchShape(
            tokens, single, _MULTI_TOKEN_SPANS, tokens // SCAN_CHUNK + 2 * _MULTI_TOKEN_SPANS
        )
        for tokens in sizes - {1}
        for single in {
            min(single, most_rows, tokens) for single in (0, _FEW_SINGLE_TOKEN_SPANS, tokens)
        }
    ]


class CudaGraphs:
    """One captured forward pass for each shape. A batch is padded to the smallest that holds it.

    Every kernel must have run before, because a capture can't compile or load one. The graphs hold
    the addresses of all that `run` uses, so that must outlive them. `intermediates` are their input
    buffers for what an earlier stage of a pipeline sends, if there is one. Graphs that share a
    memory `pool` may overwrite one another's outputs.
    """

    def __init__(
        self,
        run: Callable[[PackedBatch, Tensor, IntermediateTensors], IntermediateTensors],
        device: torch.device,
        shapes: list[BatchShape],
        query_len: int,
        intermediates: IntermediateTensors,
        pool: "torch.cuda._POOL_HANDLE | None" = None,
    ) -> None:
        self.intermediates = intermediates
        self.shapes = sorted(shapes)
        self.graphs: dict[BatchShape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool = pool or torch.cuda.graph_pool_handle()
        # Largest first, so that the others fit in its memory, and can write to its outputs.
        for shape in reversed(self.shapes):
            packed = InputBatch(SchedulerOutput(query_len=query_len)).pack(shape)
            graph, inputs = torch.cuda.CUDAGraph(), upload(packed.array, device, np.int32)
            with torch.cuda.stream(_capture_stream(device)):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    outputs = run(packed, inputs, [x[: shape.tokens] for x in intermediates])
                    if self.graphs:
                        _copy_to_start(self.outputs, outputs)
                    else:
                        self.outputs: IntermediateTensors = outputs
                    del outputs  # the next graph can then use its memory
                finally:
                    graph.capture_end()
            self.graphs[shape] = graph, inputs

    def find(self, batch: InputBatch) -> BatchShape | None:
        return next((shape for shape in self.shapes if shape.can_pad(batch.shape)), None)

    def replay(
        self, shape: BatchShape, batch: InputBatch, received: IntermediateTensors
    ) -> IntermediateTensors:
        (graph, inputs), packed = self.graphs[shape], batch.pack(shape)
        inputs.copy_(staged(packed.array, inputs.device, np.int32), non_blocking=True)
        packed.add_drafts(inputs, batch.drafts)
        for x in self.intermediates:
            x.zero_()  # the padding's residual would grow with every replay
        _copy_to_start(self.intermediates, received)
        graph.replay()
        return [x[: batch.shape.tokens] for x in self.outputs]


def _copy_to_start(targets: IntermediateTensors, sources: IntermediateTensors) -> None:
    for target, source in zip(targets, sources, strict=True):
        target[: len(source)] = source


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One serves the whole process, since cuBLAS keeps a workspace for each stream that it sees."""
    return torch.cuda.Stream(device)

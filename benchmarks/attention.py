"""Times causal attention over paged KV beside FlashAttention 3, on one layer of two models.

    python benchmarks/attention.py [--fa3 vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so]

FlashAttention 3 is timed on our pages, and on contiguous KV, where it is at its best. Each figure
is from a CUDA graph of several layers, replayed for long enough that the card's clock settles.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import torch
import typer
from torch import Tensor

from stateline.cache.layout import lay_out
from stateline.cache.specs import KVSpec
from stateline.kernels import Arena, Progress
from stateline.kernels.arena import PagedKV
from stateline.kernels.state_format import arena_dtypes
from stateline.kernels.triton import TritonKernels
from stateline.protocol.worker_messages import PrefillChunk, SchedulerOutput
from stateline.worker.input_batch import InputBatch


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int


Spans = list[tuple[int, int]]  # each sequence's past tokens, and its new ones
Layers = Callable[[], list[Tensor]]

MODELS = {"Nemotron-3-Nano": Heads(32, 2, 128), "Qwen3.5-35B-A3B": Heads(16, 2, 256)}
WORKLOADS: dict[str, Spans] = {
    "prefill 32,000": [(0, 32000)],
    "prefill 16,000 after 16,000": [(16000, 16000)],
    "prefill 16,000 after 112,000": [(112000, 16000)],
    "prefill 8 x 2,048": [(0, 2048)] * 8,
    "prefill 64 after 32,000": [(32000, 64)],
    "decode 4 x 32,000": [(32000, 1)] * 4,
    "decode 1 x 128,000": [(128000, 1)],
    "decode 32,000 and 255 x 500": [(32000, 1)] + [(500, 1)] * 255,
}
DECODE_LAYERS = 4  # so that no layer's KV is still in the L2 cache
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16


class Problem:
    """One step's queries, and random KV in pages that are in a random order."""

    def __init__(self, heads: Heads, spans: Spans, fp8_kv: bool = False) -> None:
        self.heads, self.spans = heads, sorted(spans, key=lambda span: span[1])
        self.lengths = [past + new for past, new in self.spans]
        self.decodes = all(new == 1 for _, new in spans)
        specs = [KVSpec(heads.kv, heads.size) for _ in range(DECODE_LAYERS if self.decodes else 1)]
        dtypes = arena_dtypes(DTYPE, DTYPE, fp8_kv)
        layout = lay_out(specs, {name: dtype.itemsize for name, dtype in dtypes.items()})
        counts = [layout.kv_pages(length) for length in self.lengths]
        self.arena = Arena(layout, sum(counts), len(spans), max(self.lengths), dtypes, DEVICE)
        slots = torch.arange(sum(counts) * layout.page_tokens, device=DEVICE)
        for kv in self.arena.kv.values():
            new = torch.randn(2, len(slots), heads.kv, heads.size, dtype=DTYPE, device=DEVICE)
            kv.store((slots // layout.page_tokens, slots % layout.page_tokens), *new)
        table = torch.zeros(self.arena.kv_table.shape, dtype=torch.int32)
        for row, pages in enumerate(torch.randperm(sum(counts)).split(counts)):
            table[row, : len(pages)] = pages
        self.arena.kv_table[:] = table

        chunks = [
            PrefillChunk(row, past, [0] * new, False, [], 0)
            for row, (past, new) in enumerate(self.spans)
        ]
        packed, progress = (
            InputBatch(SchedulerOutput(chunks=chunks)).pack(),
            Progress.of(self.arena),
        )
        progress.lengths[:] = torch.tensor([past for past, _ in self.spans])
        self.step = packed.step(torch.tensor(packed.array).to(DEVICE), TritonKernels(), self.arena)
        self.step.kernels.prepare_inputs(self.step, progress)
        shape = len(self.step.token_ids), heads.queries, heads.size
        self.query = torch.randn(shape, dtype=DTYPE, device=DEVICE)

    def ours(self) -> list[Tensor]:
        step, scale = replace(self.step), self.heads.size**-0.5  # with no work list yet
        attend = step.kernels.attention.causal
        return [attend(self.query, kv, scale, step) for kv in self.arena.kv.values()]

    def flash_attention_3(self, paged: bool) -> Layers:
        sizes, stored = [new for _, new in self.spans], list(self.arena.kv.values())
        options = {"cu_seqlens_q": _starts(sizes), "max_seqlen_q": max(sizes)}
        options |= {"max_seqlen_k": max(self.lengths), "softmax_scale": self.heads.size**-0.5}
        if paged:
            options |= {"page_table": self.arena.kv_table}
            options |= {"seqused_k": _starts(self.lengths).diff()}
        else:
            options |= {"cu_seqlens_k": _starts(self.lengths)}
            stored = [self.contiguous(kv) for kv in stored]
        attend = partial(torch.ops._vllm_fa3_C.fwd, **_flash_attention_defaults() | options)
        return lambda: [attend(q=self.query, k=kv.keys, v=kv.values)[0] for kv in stored]

    def contiguous(self, kv: PagedKV) -> PagedKV:
        lengths, page_tokens = torch.tensor(self.lengths), self.arena.layout.page_tokens
        rows, keys = (torch.arange(max(self.lengths)) < lengths[:, None]).to(DEVICE).nonzero().T
        slots = self.arena.kv_table[rows, keys // page_tokens].long(), keys % page_tokens
        return PagedKV(*kv.gather(slots, DTYPE))

    def describe(self, seconds: float) -> str:
        """One layer's time, and the rate of what bounds it."""
        queries, _, size = self.heads
        seconds /= len(self.arena.kv)
        if self.decodes:
            rate = f"{self.arena.bytes.numel() / DECODE_LAYERS / seconds / 1e12:4.2f} TB/s"
        else:
            pairs = sum(new * (past + (new + 1) / 2) for past, new in self.spans)
            rate = f"{pairs * queries * size * 4 / seconds / 1e12:4.0f} TFLOP/s"
        return f"{seconds * 1e6:9.1f} us {rate:12}"


def _starts(sizes: list[int]) -> Tensor:
    return torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=DEVICE)


def _flash_attention_defaults() -> dict[str, object]:
    """Every argument is required. With no number of splits, it chooses its own."""
    names = [argument.name for argument in torch.ops._vllm_fa3_C.fwd.default._schema.arguments]
    return {
        **dict.fromkeys(names),
        **dict.fromkeys(("num_splits", "sm_margin", "cp_rank"), 0),
        **dict.fromkeys(("window_size_left", "window_size_right"), -1),
        **dict.fromkeys(("is_causal", "is_rotary_interleaved"), True),
        "softcap": 0.0,
        "cp_world_size": 1,
    }


def seconds_for(layers: Layers, duration: float) -> float:
    """Replay for twice `duration`, and time the second half."""
    layers()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        layers()
        graph.capture_end()

    def replay(count: int) -> float:
        torch.cuda.synchronize()
        began = perf_counter()
        for _ in range(count):
            graph.replay()
        torch.cuda.synchronize()
        return (perf_counter() - began) / count

    count = 1 + int(duration / replay(2))
    replay(count)
    return replay(count)


def main(fa3: Path | None = None, fp8_kv: bool = False, duration: float = 0.2) -> None:
    if fa3:
        torch.ops.load_library(fa3)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for model, heads in MODELS.items():
        print(f"{model:30}{'ours':>13}{'FA3, paged':>26}{'FA3, contiguous':>26}{'difference':>24}")
        for name, spans in WORKLOADS.items():
            problem = Problem(heads, spans, fp8_kv)
            rivals = [
                problem.flash_attention_3(paged) for paged in (True, False) if fa3 and not fp8_kv
            ]
            cells = [problem.describe(seconds_for(it, duration)) for it in (problem.ours, *rivals)]
            if rivals:
                ours, theirs = problem.ours()[0].float(), rivals[0]()[0].float()
                cells.append(f"{(ours - theirs).norm() / theirs.norm():10.1e}")
            print(f"{name:30}", *cells, flush=True)


if __name__ == "__main__":
    typer.run(main)

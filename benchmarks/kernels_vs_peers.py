"""Times our Mamba-2 scan beside vLLM's, and our two delta rules beside flash-linear-attention's.

    python benchmarks/kernels_vs_peers.py [CASE...]

It needs a GPU, the package `fla-core` and, for Mamba-2, `vllm`. A figure is the time of a call's
kernels, so it leaves out the peers' Python. Both sides get the same inputs, and must agree.
"""

import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile

from stateline.cache.layout import lay_out
from stateline.cache.specs import MemorySpec
from stateline.kernels import Arena, Progress, Step
from stateline.kernels.interface.recurrent import (
    DeltaNetInputs,
    DeltaNetMemory,
    DeltaNetWeights,
    Mamba2Memory,
    Mamba2Weights,
)
from stateline.kernels.state_format import arena_dtypes
from stateline.kernels.step import FOLD
from stateline.kernels.triton import TritonKernels
from stateline.layers.delta_net import DeltaNetConfig, DeltaRule
from stateline.layers.mamba2 import Mamba2Config, Mamba2Mixer
from stateline.protocol.worker_messages import PrefillChunk, SchedulerOutput
from stateline.worker.input_batch import InputBatch

DEVICE = torch.device("cuda")
PROMPTS, LENGTH, BATCH = 8, 2048, 256
CALLS = 4 * FOLD  # so that a decoding figure has its share of folds
kernels = TritonKernels()


class Sequences:
    """One layer's memory for some sequences."""

    def __init__(self, specs: Sequence[MemorySpec], rows: int, state: torch.dtype) -> None:
        dtypes = arena_dtypes(torch.bfloat16, state)
        layout = lay_out(specs, {name: dtype.itemsize for name, dtype in dtypes.items()})
        self.arena = Arena(layout, rows * layout.state_pages, rows, 0, dtypes, DEVICE)
        self.arena.state_table.view(-1)[:] = torch.arange(rows * layout.state_pages)
        self.progress = Progress.of(self.arena)
        self.tiles = [self.arena.tiles[spec] for spec in specs]

    def step(self, tokens: int) -> Step:
        """Each sequence goes on by so many tokens."""
        starts = enumerate(self.progress.lengths.tolist())
        chunks = [PrefillChunk(row, start, [0] * tokens, False, [], 0) for row, start in starts]
        packed = InputBatch(SchedulerOutput(chunks=chunks)).pack()
        step = packed.step(torch.from_numpy(packed.array).to(DEVICE), kernels, self.arena)
        kernels.prepare_inputs(step, self.progress)
        return step


def randn(*shape: int) -> Tensor:
    return torch.randn(*shape, device=DEVICE, dtype=torch.bfloat16)


def kernel_ms(call: Callable[[], object]) -> float:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()
    return sum(event.device_time_total for event in trace.key_averages()) / CALLS / 1e3


def compare(ours: Callable[[], Tensor], peers: Callable[[], Tensor]) -> dict[str, float]:
    actual, expected = (call().flatten().float() for call in (ours, peers))
    if not (difference := float((actual - expected).norm() / expected.norm())) < 0.02:
        raise SystemExit(f"The outputs differ by {difference:.1%}.")
    return {"stateline_ms": kernel_ms(ours), "peer_ms": kernel_ms(peers), "difference": difference}


def mamba2_prefill() -> dict[str, float]:
    """At Codestral's shape."""
    from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen

    tokens, chunk, config = PROMPTS * LENGTH, 256, Mamba2Config(4096, 128, 64, 128, 8, 4, 1e-5)
    x, dt, (b, c) = randn(tokens, 128, 64), randn(tokens, 128), randn(2, tokens, 8, 128)
    a_log, dt_bias, skip = randn(3, 128).float()
    weights, out = Mamba2Weights(a_log, dt_bias - 3, skip, config.dt_limits), torch.empty_like(x)
    sequences = Sequences(Mamba2Mixer("mixer", config).memory, PROMPTS, torch.float16)
    step, memory = sequences.step(LENGTH), Mamba2Memory(*sequences.tiles)

    chunk_starts = torch.arange(0, tokens + 1, chunk, dtype=torch.int32, device=DEVICE)
    starts = chunk_starts[:: LENGTH // chunk].contiguous()
    places = starts, chunk_starts, starts[1:] // chunk - 1, chunk_starts[:-1] // LENGTH
    rates = -a_log.exp()
    options = {"D": skip, "dt_bias": weights.dt_bias, "dt_softplus": True, "state_dtype": x.dtype}

    def peers() -> Tensor:
        mamba_chunk_scan_combined_varlen(x, dt, rates, b, c, chunk, *places, out, **options)
        return out

    return compare(lambda: kernels.mamba2_scan(x, b, c, dt, weights, memory, step), peers)


class DeltaNet:
    """32 heads of 128, with a float32 state. The peer is given its gates ready-made."""

    def __init__(self, rows: int, by_channel: bool) -> None:
        config = DeltaNetConfig(4096, 32, 32, 128, 128, 1e-6, decay_by_channel=by_channel)
        specs = DeltaRule(config, "dt_bias").memory
        self.decays = (32, 128) if by_channel else (32,)
        self.rows, self.sequences = rows, Sequences(specs, rows, torch.float32)
        self.weights = DeltaNetWeights(None, randn(*self.decays).flatten().float() - 3)

    def inputs(self, tokens: int) -> tuple[DeltaNetInputs, dict[str, object]]:
        """Ours, and the peer's arguments."""
        count = self.rows * tokens
        raw_gates = randn(count, 32), randn(count, *self.decays)
        own = DeltaNetInputs(*randn(3, count, 32, 128), *raw_gates)
        q, k, v, beta, dt = (x.unflatten(0, (self.rows, tokens)) for x in own)
        log_decay = -F.softplus(dt + self.weights.dt_bias.view(self.decays))
        gates = {"beta": beta.sigmoid(), "g": log_decay}
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return own, {"q": q, "k": k, "v": v, **gates, **options}

    def run(self, inputs: DeltaNetInputs, step: Step) -> Tensor:
        memory = DeltaNetMemory(*self.sequences.tiles)
        return kernels.delta_net_scan(inputs, self.weights, memory, step)


def delta_net_prefill(by_channel: bool = False) -> dict[str, float]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    layer = DeltaNet(PROMPTS, by_channel)
    chunked = chunk_kda if by_channel else chunk_gated_delta_rule
    (own, theirs), step = layer.inputs(LENGTH), layer.sequences.step(LENGTH)
    return compare(lambda: layer.run(own, step), lambda: chunked(**theirs)[0])


def delta_net_decode(by_channel: bool = False) -> dict[str, float]:
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule
    from fla.ops.kda import fused_recurrent_kda

    layer = DeltaNet(BATCH, by_channel)
    recurrent = fused_recurrent_kda if by_channel else fused_recurrent_gated_delta_rule
    own_prompt, their_prompt = layer.inputs(2 * FOLD)
    layer.run(own_prompt, layer.sequences.step(2 * FOLD))
    state, (own, theirs) = recurrent(**their_prompt)[1], layer.inputs(1)
    steps = iter([layer.sequences.step(1) for _ in range(1 + CALLS)])
    return compare(
        lambda: layer.run(own, next(steps)), lambda: recurrent(**theirs, initial_state=state)[0]
    )


CASES: dict[str, Callable[[], dict[str, float]]] = {
    "mamba2_prefill": mamba2_prefill,
    "delta_net_prefill": delta_net_prefill,
    "delta_net_decode": delta_net_decode,
    "kimi_delta_prefill": partial(delta_net_prefill, by_channel=True),
    "kimi_delta_decode": partial(delta_net_decode, by_channel=True),
}

if __name__ == "__main__":
    chosen = sys.argv[1:] or list(CASES)
    if unknown := set(chosen) - set(CASES):
        raise SystemExit(f"{', '.join(unknown)} is none of {', '.join(CASES)}.")
    peers = ["vllm"] * ("mamba2_prefill" in chosen) + ["fla-core"]
    versions = {name: version(name) for name in ("torch", "triton", *peers)}
    with torch.inference_mode():
        figures = {name: CASES[name]() for name in chosen}
    print(json.dumps({"card": torch.cuda.get_device_name(), **versions, **figures}, indent=1))

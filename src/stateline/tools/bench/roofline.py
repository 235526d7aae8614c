"""The roofline: the best figure that a device's measured bandwidth and FLOPS allow."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stateline.protocol.worker_messages import ModelFacts
from stateline.tools.bench.workloads import Lengths, Workload

_ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}
_FOLD = 8  # tokens for each write of a state. `kernels.step` has it too, but imports torch


class Speeds(NamedTuple):
    """A device's measured memory bandwidth and GEMM throughput."""

    bytes_per_s: float  # read plus written
    flop_per_s: float


def computed_limit(
    workload: Workload, facts: ModelFacts, speeds: Speeds, routing: np.ndarray | None = None
) -> float:
    """Return the limit in the unit of the workload's figure.

    A model with experts needs `routing`: for each of them, the share of tokens that choose it.
    """
    requests = workload.requests
    inputs = sum(prompt for prompt, _ in requests)
    if workload.shared:
        return inputs / (inputs - workload.shared * max(1, len(requests) - 1))
    flop_per_s = speeds.flop_per_s * (2 if facts.has_fp8_weights and facts.device != "cpu" else 1)
    parameters = facts.block_parameters - facts.expert_parameters * _unchosen(routing, tokens=1)
    cache_seconds = sum(_cache_bytes(facts, each) for each in requests) / speeds.bytes_per_s
    arithmetic_seconds = sum(_flop(facts, parameters, each) for each in requests) / flop_per_s

    def weight_seconds(tokens: int) -> float:
        unread = facts.expert_bytes * _unchosen(routing, tokens)
        return (facts.block_bytes + facts.head_bytes - unread) / speeds.bytes_per_s

    if workload.figure == "ms_per_step":
        return 1e3 * (weight_seconds(len(requests)) + cache_seconds / (requests[0].output - 1))
    if workload.figure == "input_tok_s":
        return inputs / arithmetic_seconds
    # Full steps read the fewest weights for each token, but the longest request needs its steps.
    outputs = [output for _, output in requests]
    batch = min(len(requests), facts.max_num_seqs)
    steps = sum(outputs) / batch
    read_seconds = max(steps * weight_seconds(batch), max(outputs) * weight_seconds(1))
    # A GEMM reads its weights while it multiplies, so only the slower of the two counts.
    return sum(outputs) / (max(read_seconds, arithmetic_seconds) + cache_seconds)


def _unchosen(routing: np.ndarray | None, tokens: int) -> float:
    """Return the share of the experts that none of so many tokens is expected to choose."""
    return 0.0 if routing is None else float(np.mean((1 - routing) ** tokens))


def _cache_bytes(facts: ModelFacts, request: Lengths) -> float:
    """Return the bytes of KV, state and ring that move while a request decodes."""
    mean_context = request.prompt + request.output / 2
    kv = mean_context * facts.kv_bytes_per_token
    kv += min(mean_context, facts.sliding_window) * facts.window_bytes_per_token
    state = facts.state_bytes * (1 + 1 / _FOLD) + facts.ring_bytes / 2  # a ring is half full
    return (request.output - 1) * (state + kv)


def _flop(facts: ModelFacts, parameters: float, request: Lengths) -> float:
    """Return a request's floating-point operations, if each token meets so many `parameters`."""
    tokens = request.prompt + request.output - 1
    state_size = facts.state_bytes / _ITEM_BYTES[facts.state_dtype]
    recurrence = tokens * 2 * state_size  # an update and a read
    attention = tokens * tokens * facts.attention_width  # two GEMMs, each over half the pairs
    past_window = max(tokens - facts.sliding_window, 0)
    attention += (tokens**2 - past_window**2) * facts.window_attention_width
    head = request.output * facts.head_parameters
    skipping = request.prompt - 1  # tokens that need no logits
    pruned = skipping * (facts.pruned_parameters + skipping * facts.pruned_attention_width)
    return 2 * (tokens * parameters + recurrence + attention + head - pruned)  # a multiply, an add


def measure_speeds(device_name: str, dtype_name: str) -> Speeds:
    """Time large copies and GEMMs on the device."""
    import torch  # not at the top, where it would escape the timing of start-up

    device, dtype = torch.device(device_name), getattr(torch, dtype_name)
    synchronize = torch.get_device_module(device).synchronize
    # Large enough to overflow every cache, and to hide the launch and the wait.
    copy_bytes, side, calls = (2**30, 8192, 4) if device.type == "cuda" else (2**28, 1024, 1)
    # Many tries on a GPU, whose first ones are slow if it has just been given memory back.
    tries = 100 if device.type == "cuda" else 5

    def best_seconds(operation: Callable[[], object]) -> float:
        samples = []
        for _ in range(tries):
            synchronize(device)
            started = time.perf_counter()
            for _ in range(calls):
                operation()
            synchronize(device)
            samples.append((time.perf_counter() - started) / calls)
        return min(samples)

    source, target = both = torch.ones(2, copy_bytes // 4, dtype=torch.float32, device=device)
    # Decoding mostly reads, which can be faster than reading and writing by turns.
    copy_seconds = min(best_seconds(lambda: target.copy_(source)), best_seconds(both.sum))
    left, right, out = torch.randn(3, side, side, dtype=dtype, device=device)
    gemm_seconds = best_seconds(lambda: torch.mm(left, right.T, out=out))
    return Speeds(2 * copy_bytes / copy_seconds, 2 * side**3 / gemm_seconds)

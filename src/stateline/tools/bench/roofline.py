"""The best figure that a device's bandwidth and arithmetic allow, for each workload."""

from typing import NamedTuple

from stateline.protocol.worker_messages import ModelFacts
from stateline.tools.bench.workloads import Lengths, Workload

_ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


class Speeds(NamedTuple):
    bytes_per_s: float  # read plus written
    flop_per_s: float


def computed_limit(workload: Workload, facts: ModelFacts, speeds: Speeds) -> float:
    """Return the limit in the unit of the workload's figure."""
    requests = workload.requests
    if workload.shared:
        tokens = sum(prompt for prompt, _ in requests)
        return tokens / (tokens - workload.shared * max(1, len(requests) - 1))
    weight_bytes = (facts.block_parameters + facts.head_parameters) * _ITEM_BYTES[facts.dtype]
    weight_seconds = weight_bytes / speeds.bytes_per_s
    cache_seconds = sum(_cache_bytes(facts, each) for each in requests) / speeds.bytes_per_s
    arithmetic_seconds = sum(_flop(facts, each) for each in requests) / speeds.flop_per_s

    if workload.figure == "ms_per_step":
        return 1e3 * (weight_seconds + cache_seconds / (requests[0].output - 1))
    if workload.figure == "input_tok_s":
        return sum(prompt for prompt, _ in requests) / arithmetic_seconds
    outputs = [output for _, output in requests]
    steps = max(max(outputs), sum(outputs) / facts.max_num_seqs)
    # A matrix product reads its weights while it multiplies, so only the slower of the two counts.
    return sum(outputs) / (max(steps * weight_seconds, arithmetic_seconds) + cache_seconds)


def _cache_bytes(facts: ModelFacts, request: Lengths) -> float:
    """Each decode step reads the KV, and reads and rewrites the state. A ring moves less."""
    mean_context = request.prompt + request.output / 2
    return (request.output - 1) * (2 * facts.state_bytes + mean_context * facts.kv_bytes_per_token)


def _flop(facts: ModelFacts, request: Lengths) -> float:
    """Two operations for each multiply-add."""
    tokens = request.prompt + request.output - 1
    state_size = facts.state_bytes / _ITEM_BYTES[facts.state_dtype]
    blocks = tokens * facts.block_parameters
    recurrence = tokens * 2 * state_size  # an update and a read
    attention = tokens * tokens * facts.attention_width  # two products, each over half the pairs
    return 2 * (blocks + recurrence + attention + request.output * facts.head_parameters)
